//! `build`: stages, variables, settings, `RUN` and its mounts, and what is refused.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::bed::{Bed, Ended, lacks, wait_until};
use crate::fixture::Fixture;
use crate::registry::{Registry, lacks_registry};

/// A first stage with a shell. It takes four lines.
const BASE: &str = r#"FROM scratch AS base
COPY busybox /bin/
RUN ["/bin/busybox", "sh", "-c", "for it in sh cat ls stat; do busybox ln -s busybox /bin/$it; done"]
RUN mkdir -p /etc /tmp; chmod 1777 /tmp; echo app:x:70:80::/tmp: >/etc/passwd; echo ops:x:90: >/etc/group
"#;

impl Bed {
    /// With busybox in its working directory, which is the context.
    pub(crate) fn for_builds() -> Option<Self> {
        let bed = (!lacks(&["busybox"])).then(Self::new)?;
        fs::copy("/bin/busybox", bed.path("busybox")).unwrap();
        Some(bed)
    }

    /// Writes a Dockerfile whose `steps` follow [`BASE`].
    pub(crate) fn recipe(&self, steps: &str) {
        self.write("Dockerfile", format!("{BASE}{steps}\n"));
    }

    /// Builds the image `app`.
    #[track_caller]
    pub(crate) fn build(&self, steps: &str, flags: &str) -> Ended {
        self.recipe(steps);
        self.call(&format!("build -t app {flags} ."))
    }

    /// What `script` prints in the image `app`.
    #[track_caller]
    pub(crate) fn in_app(&self, script: &str) -> String {
        self.ok(&format!("run --from app -- sh -ec '{script}'"))
    }

    pub(crate) fn has_many_users(&self) -> bool {
        self.call("run --need many-users -- true").status == 0
    }

    fn config(&self, id: &str) -> Value {
        let read = |id: &str| -> Value {
            let path = self.path(&format!("../home/store/blobs/{}", &id["sha256:".len()..]));
            serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
        };
        read(read(id)["config"]["digest"].as_str().unwrap())
    }
}

#[test]
fn every_setting_reaches_the_image() {
    let Some(bed) = Bed::for_builds() else { return };
    let steps = r#"ARG PORT=80
        ENV A=1 PATH=/opt:$PATH
        env B ${A}2
        LABEL a="b c"
        MAINTAINER me
        WORKDIR /srv
        WORKDIR app
        EXPOSE $PORT 53/udp
        VOLUME /data
        STOPSIGNAL SIGQUIT
        HEALTHCHECK --timeout=2s CMD ["true"]
        SHELL ["/bin/sh", "-ec"]
        ONBUILD RUN false
        USER app
        CMD echo $B $PORT $(id -u) $PWD
        ENTRYPOINT ["busybox", "env"]"#;
    let id = bed.build(steps, "-t other:1 --label d=e --build-arg PORT=81").ok();
    let config = bed.config(&id);
    let expected = json!({
        "Env": ["PATH=/opt:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "A=1", "B=12"],
        "Labels": { "a": "b c", "d": "e" },
        "WorkingDir": "/srv/app",
        "ExposedPorts": { "53/udp": {}, "81/tcp": {} },
        "Volumes": { "/data": {} },
        "StopSignal": "SIGQUIT",
        "Healthcheck": { "Test": ["CMD", "true"], "Timeout": 2_000_000_000 },
        "Shell": ["/bin/sh", "-ec"],
        "OnBuild": ["RUN false"],
        "User": "app",
        "Cmd": ["/bin/sh", "-ec", "echo $B $PORT $(id -u) $PWD"],
        "Entrypoint": ["busybox", "env"],
    });
    assert_eq!((&config["config"], &config["author"]), (&expected, &json!("me")));
    let history = config["history"].as_array().unwrap();
    assert_eq!(history[8]["created_by"], "WORKDIR /srv");
    let layers = history.iter().filter(|step| step["empty_layer"].is_null()).count();
    assert_eq!(layers, config["rootfs"]["diff_ids"].as_array().unwrap().len());
    assert_eq!(bed.ok("run --from other:1"), "12 70 /srv/app");
}

#[test]
fn only_the_stages_that_the_target_needs_are_built() {
    let Some(bed) = Bed::for_builds() else { return };
    let steps = "FROM base AS tool
        ARG WORD=plain
        RUN echo $WORD >/word
        FROM 127.0.0.1:1/absent AS unneeded
        RUN --mount=type=secret,id=a,required false
        FROM base AS wanted
        COPY --from=TOOL /word /a
        COPY --from=1 /word /b
        FROM base
        RUN false";
    let built =
        bed.build(steps, "--target wanted --build-arg WORD=given --build-arg TYPO=1").exits(0);
    assert!(built.stderr.contains("TYPO") && built.stderr.contains("[10/10] COPY"), "{built:?}");
    assert_eq!(bed.in_app("cat /a /b; [ ! -e /word ]"), "given\ngiven");
    bed.build(steps, "--target wantd").fails_with("did you mean `wanted`?");
}

#[test]
fn arguments_have_their_scopes_and_a_base_image_its_triggers() {
    let Some(bed) = Bed::for_builds() else { return };
    bed.build("ENV KEPT=env\nARG GONE=arg\nCMD old\nONBUILD COPY note /", "-t 127.0.0.1:1/parent")
        .ok();
    bed.write("note", "triggered\n");
    let text = r#"ARG BASE=scratch HIDDEN=1 SHARED=${HIDDEN}2
        FROM --platform=$BUILDPLATFORM $BASE
        ARG SHARED TARGETOS
        RUN echo $KEPT $GONE $HIDDEN $SHARED $TARGETOS $HTTP_PROXY >>/note
        ENTRYPOINT ["cat", "/note"]"#;
    bed.write("elsewhere/file", text);
    let flags = "--build-arg BASE=127.0.0.1:1/parent --build-arg http_proxy=proxy";
    let image = bed.json(&format!("build --json -t app {flags} -f - . <elsewhere/file"));
    assert_eq!(bed.ok("run --from app"), "triggered\nenv 12 linux proxy");
    let config = bed.config(image["id"].as_str().unwrap());
    assert!(config["config"]["OnBuild"].is_null() && !config.to_string().contains("proxy"));
}

#[test]
fn a_base_is_pulled_if_it_is_missing_or_when_asked() {
    let Some(bed) = Bed::for_builds().filter(|_| !lacks_registry()) else { return };
    let registry = Registry::start(&bed);
    let name = registry.publish("base", &Fixture::empty().with("word", "old"));
    let steps = format!("COPY --from={name} /word /");
    bed.build(&steps, "").ok();
    registry.publish("base", &Fixture::empty().with("word", "new"));
    for (flags, word) in [("", "old"), ("--pull", "new")] {
        bed.build(&steps, flags).ok();
        assert_eq!(bed.in_app("cat /word"), word);
    }
}

#[test]
fn run_takes_every_form_and_leaves_no_process_behind() {
    let Some(bed) = Bed::for_builds() else { return };
    let steps = r#"RUN <<EOF
echo lines >/out
(while :; do echo noise >>/noise; sleep 0.01; done) &
EOF
RUN <<EOF
#!/bin/sh -e
echo script >>/out
EOF
RUN cat <<'A' >>/out && cat <<-B >>/out
$PATH
A
	$((1 + 1))
	B
RUN ! ps | grep -q '[s]leep'
USER app:ops
WORKDIR /home/app
RUN --network=none echo $(id -u):$(id -g) >mine"#;
    bed.recipe(steps);
    bed.write("Dockerfile", bed.read("Dockerfile").replace('\n', "\r\n"));
    bed.ok("build -t app .");
    assert_eq!(bed.in_app("cat /out mine"), "lines\nscript\n$PATH\n2\n70:90");
    assert!(!bed.in_app("ls -a /").contains("pinfold"));
}

#[test]
fn the_host_image_is_a_base() {
    let bed = Bed::new();
    bed.write("Dockerfile", "FROM host\nENV PATH=/opt:$PATH\nRUN ln -s /usr/bin/echo /opt/say");
    assert_eq!(bed.json("build --json -t app .")["tied_to_host"], true);
    assert_eq!(bed.in_app("say hello"), "hello");
}

#[test]
fn mounts_serve_one_step_and_stay_out_of_the_image() {
    let Some(bed) = Bed::for_builds() else { return };
    bed.write("src/a", "a\n");
    bed.write("src/secret", "");
    bed.write(".dockerignore", "src/secret");
    let steps = "FROM base
        WORKDIR /w
        RUN --mount=source=src,target=ro --mount=type=bind,src=src,dst=/rw,rw \\
            --mount=source=src/a,target=/file --mount=from=base,source=/etc,target=/other \\
            --mount=type=tmpfs,target=/scratch \\
            ! touch ro/b && ! touch /file && touch /rw/b /scratch/c \\
            && echo $(ls ro) $(cat /file /other/group) $(stat -c %a /scratch) >out
        RUN --mount=type=bind --mount=type=tmpfs,target=src/made --mount=source=src/a,target=src/made/b \\
            cmp src/a src/made/b";
    bed.build(steps, "").ok();
    assert_eq!(
        bed.in_app("cat out; ls; ls /"),
        "a a ops:x:90: 1777\nout\nbin\ndev\netc\nproc\nsys\ntmp\nw"
    );
    assert!(!bed.path("src/b").exists());
    assert_eq!(fs::read_dir(bed.path("../home/native/volumes")).unwrap().count(), 0);
    wait_until("its sandboxes are gone", || bed.ok("ls -q").is_empty());
}

#[test]
fn a_bind_mount_keeps_its_owner_and_mode() {
    let Some(bed) = Bed::for_builds() else { return };
    let owner = if bed.has_many_users() { "70:80" } else { "0:0" };
    for mode in ["700", "750"] {
        let steps = format!(
            "RUN mkdir -m {mode} /d; echo f >/f; cp /f /s; chown {owner} /d /f /s; chmod 600 /f; chmod 4755 /s
            FROM base
            RUN --mount=from=base,source=/d,target=/a stat -c %a /a >/mode
            USER app
            RUN --mount=from=base,source=/d,target=/a,rw --mount=from=base,source=/f,target=/b,rw \\
                --mount=from=base,source=/s,target=/c --mount=target=/context \\
                touch /a/new && echo g >>/b && cat /c /context/Dockerfile && stat -c %u:%g:%a /a /b >/tmp/out"
        );
        bed.build(&steps, "").ok();
        let owner = if bed.has_many_users() { owner } else { "70:80" };
        assert_eq!(
            bed.in_app("cat /mode /tmp/out"),
            format!("{mode}\n{owner}:{mode}\n{owner}:600")
        );
    }
}

#[test]
fn the_files_of_a_killed_step_are_in_the_home_until_a_prune() {
    let Some(bed) = Bed::for_builds() else { return };
    let staged = || fs::read_dir(bed.path("../home/staging")).unwrap().count();
    bed.recipe("RUN <<EOF\n#!/bin/sh\necho begun; sleep 1000\nEOF");
    let running = bed.start("build . 2>&1").until("\nbegun");
    bed.ok("prune");
    running.signal(Signal::KILL);
    running.wait();
    assert_eq!(staged(), 1);
    bed.ok("prune");
    assert_eq!(staged(), 0);
}

#[test]
fn a_step_goes_without_an_optional_secret() {
    let Some(bed) = Bed::for_builds() else { return };
    let steps = "RUN --mount=type=secret,id=a,env=A --mount=type=ssh,required=false [ ! -e /run/secrets/a ]";
    let notes = bed.build(steps, "-q").exits(0).stderr;
    assert_eq!(notes.matches("Dockerfile:5: going on without").count(), 2, "{notes}");
}

#[test]
fn a_step_that_needs_a_second_user_says_how_to_get_one() {
    let Some(bed) = Bed::for_builds().filter(|bed| !bed.has_many_users()) else { return };
    let error = bed.build("RUN chown 5:5 /tmp", "-q").exits(125).stderr;
    assert!(error.contains("needed a second user") && error.contains("hint: "), "{error}");
}

#[test]
fn a_failing_step_names_its_line_and_makes_no_image() {
    let Some(bed) = Bed::for_builds() else { return };
    let failed = bed.build("RUN echo hush\nRUN printf why; exit 3", "-q").exits(125);
    assert_eq!(failed.stderr, "why\nerror: Dockerfile:6: the command exited with code 3\n");
    bed.build(r#"RUN ["absent"]"#, "-q").fails_with("Dockerfile:5: the sandbox has no program");
    bed.build("USER absent\nRUN true", "-q").fails_with("Dockerfile:6: the sandbox has no user");
    bed.call("run --from app -- true").fails_with("no image");

    bed.recipe("RUN echo begun; sleep 1000");
    let running = bed.start("build -t app . 2>&1").until("\nbegun");
    running.signal(Signal::INT);
    running.wait().exits(130);
    wait_until("the step's sandbox is gone", || bed.ok("ls -q").is_empty());
}

#[test]
fn what_cannot_be_honoured_is_refused_before_any_step() {
    let Some(bed) = Bed::for_builds() else { return };
    for (line, words) in [
        ("FORM base", "unknown instruction"),
        ("ADD $URL /", "only RUN has a network"),
        ("LABEL pinfold.on-host=true", "pinfold's own"),
        ("COPY absent /", "there is no `absent` in the context"),
        ("COPY --from=base /a /", "not an earlier stage"),
        ("RUN --mount=type=ssh,required true", "not supported"),
        ("RUN --mount=target=. true", "cannot replace `/`"),
        ("FROM --platform=linux/s390x base", "cannot build for"),
    ] {
        let steps = format!("ENV URL=http://127.0.0.1:1/file\n{line}");
        bed.build(&steps, "").fails_with(words).complains("Dockerfile:6: ");
    }
    for line in ["FROM later", "COPY --from=later /a /", "RUN --mount=from=later,target=/a true"] {
        let steps = format!("FROM base AS first\n{line}\nFROM base AS later");
        let target = if line.starts_with("FROM") { "second" } else { "first" };
        bed.build(
            &steps.replace("FROM later", "FROM later AS second"),
            &format!("--target {target}"),
        )
        .fails_with("Dockerfile:6: `later` is not an earlier stage");
    }
    bed.build("", "--label pinfold.on-host=true").fails_with("pinfold's own");
    bed.call("build -t app absent").fails_with("cannot use `absent` as the context");
    bed.call("build -t app -f absent .").fails_with("cannot read `absent`");
    bed.build("", "-t Upper").fails_with("not a valid image name");
    bed.build("", "--memory 1").fails_with("too small");
}

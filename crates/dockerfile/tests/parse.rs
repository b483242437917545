//! Whole Dockerfiles, from text to instructions.
#![allow(clippy::unwrap_used)]

use pinfold_core::Result;
use pinfold_dockerfile::{CommandLine, Dockerfile, Instruction, Source, Statement, Variables};

const SAMPLE: &str = r#"# syntax=docker/dockerfile:1
ARG BASE=scratch
FROM --platform=$BUILDPLATFORM ${BASE} AS Build
ENV A="one two" \
# a comment

    B=$v
LABEL old style 'form'
RUN --mount=type=cache,target=/c,sharing=locked --network=none cat <<A <<-"B" >/x
1
A
	2
	B
COPY --chown=1:2 --chmod=u+x --exclude=*.o <<EOF ["x"] /d/
$v "q" \$v
EOF
ADD ["a b", "/c d"]
EXPOSE 80 53/UDP 7-8
HEALTHCHECK --interval=1m30s --retries=3 CMD true
ONBUILD RUN << EOF
#!/bin/sh
EOF
CMD ["a", "$v"]
"#;

fn evaluate(text: &str) -> Result<Vec<Instruction>> {
    let variables = Variables::from([("v".into(), "value".into())]);
    let file = Dockerfile::parse("Dockerfile", text.as_bytes())?;
    file.stages.iter().flat_map(|stage| &stage.body).map(|it| it.evaluate(&variables)).collect()
}

fn script(text: &str) -> String {
    match evaluate(text).unwrap().remove(0) {
        Instruction::Run(run) => run.command.argv(&[]).concat(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn every_shape_of_line_is_read() {
    let pairs = |it: &[(&str, &str)]| it.iter().map(|&(k, v)| (k.into(), v.into())).collect();
    let all = evaluate(SAMPLE).unwrap();
    let [
        env,
        label,
        Instruction::Run(run),
        Instruction::Copy(copy),
        Instruction::Copy(add),
        expose,
        Instruction::Healthcheck(health),
        Instruction::Onbuild(trigger),
        cmd,
    ] = &all[..]
    else {
        panic!("{all:#?}")
    };
    assert_eq!(*env, Instruction::Env(pairs(&[("A", "one two"), ("B", "value")])));
    assert_eq!(*label, Instruction::Label(pairs(&[("old", "style form")])));
    assert_eq!(run.command, CommandLine::Shell("cat <<A <<-\"B\" >/x\n1\nA\n\t2\nB".into()));
    let inline = Source::Inline { name: "EOF".into(), content: "value \"q\" $v\n".into() };
    assert_eq!(copy.sources, [inline, Source::Path("[x]".into())]);
    assert_eq!((&*add.destination, add.unpack, copy.unpack), ("/c d", true, false));
    let ports = ["80/tcp", "53/udp", "7/tcp", "8/tcp"].map(String::from);
    assert_eq!(*expose, Instruction::Expose(ports.into()));
    assert_eq!(health.numbers, [("Interval", 90_000_000_000), ("Retries", 3)]);
    assert_eq!(*cmd, Instruction::Cmd(CommandLine::Exec(vec!["a".into(), "$v".into()])));

    let file = Dockerfile::parse("Dockerfile", SAMPLE.as_bytes()).unwrap();
    let stage = &file.stages[file.stage("BUILD").unwrap()];
    assert_eq!(stage.body[3].place.to_string(), "Dockerfile:14");
    let triggered = Statement::trigger(&stage.from.place, trigger).unwrap();
    assert!(
        matches!(triggered.evaluate(&Variables::new()), Ok(Instruction::Run(it)) if it.is_script)
    );
}

#[test]
fn a_file_from_windows_means_the_same() {
    let saved = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n").replace("COPY", "copy"));
    assert_eq!(evaluate(saved.trim_end()), evaluate(SAMPLE));
    assert_eq!(script("# Escape = `\r\nfrom a\r\nrun a\\b ` \r\n c"), "a\\b  c");
    assert!(Dockerfile::parse("Dockerfile", b"# caf\xe9\nFROM a").is_ok());
}

#[test]
fn what_only_looks_special_goes_to_the_shell() {
    for text in ["echo $(( 1 << 2 )) '<<A' <<<b", "[ -e x ] # no comment", r"echo \\", "echo it's"]
    {
        assert_eq!(script(&format!("FROM a\nRUN {text}\nUSER b")), text);
    }
    assert_eq!(script("\n# escape=`\nFROM a\nRUN a `"), "a `");
}

#[test]
fn a_refusal_names_its_line() {
    for (line, words) in [
        ("RUNN x", "unknown instruction `RUNN`"),
        ("RUN", "needs an argument"),
        ("RUN [1]", "only strings"),
        ("RUN <<EOF", "never ends"),
        ("RUN --network=host x", "not supported"),
        ("RUN --security=insecure x", "not supported"),
        ("RUN --device=gpu x", "not supported"),
        ("RUN --mount=type=secret,id=a,required x", "not supported"),
        ("RUN --mount=type=ssh,required=true x", "not supported"),
        ("RUN --mount=type=secret,requird x", "`requird` on a secret mount"),
        ("RUN --mount=type=tmpfs,target=/a,size=1m x", "`size` on a tmpfs mount"),
        ("RUN --mount=type=cache,uid=me x", "must be a number"),
        ("ADD https://example.invalid/$v /", "not supported"),
        ("COPY --frm=a b c", "unknown COPY flag"),
        ("COPY --from a b c", "needs a value"),
        ("COPY --chmod=999 a b", "not a mode"),
        ("COPY a", "destination"),
        ("ENV A", "no value"),
        ("ENV A=1 2", "no value"),
        ("ENV A=${v", "missing"),
        ("EXPOSE 70000", "not a port"),
        ("STOPSIGNAL SIGNOPE", "not a signal"),
        ("SHELL bash -c", "JSON"),
        ("ONBUILD FROM a", "cannot trigger"),
        ("FROM a AS 1", "cannot name"),
        ("FROM a AS First", "earlier stage"),
    ] {
        let error = evaluate(&format!("FROM a AS first\n\n{line}\n")).unwrap_err().to_string();
        assert!(error.starts_with("Dockerfile:3: ") && error.contains(words), "{line}: {error}");
    }
    for bad in ["", "ARG a", "RUN a", "#syntax=other/frontend\nFROM a", "#escape=x\nFROM a"] {
        assert!(evaluate(bad).is_err(), "{bad}");
    }
}

#[test]
fn no_damage_to_a_file_causes_a_panic() {
    let mut random = fastrand::Rng::with_seed(2);
    let noise: Vec<char> = "\\\"'${}<-=,:/#%*[] \t\n\ré\u{a0}".chars().collect();
    for _ in 0..3000 {
        let mut text: Vec<char> = SAMPLE.chars().collect();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..text.len() - 4);
            text.splice(at..at + random.usize(..4), [noise[random.usize(..noise.len())]]);
        }
        let _ = evaluate(&String::from_iter(text));
    }
}

//! One test's place in the test internet: names and a secret of its own, and what the world saw.

use std::path::PathBuf;
use std::{env, fs};

use serde_json::Value;

use crate::bed::{Bed, Ended, Running, skip};

/// Variables for a test's scripts, and the zones that their names are in.
const NAMES: [(&str, &str); 5] =
    [("WEB", "web"), ("OTHER", "other"), ("FAR", "far"), ("SIX", "six"), ("HIDDEN", "hidden")];

pub(crate) struct Site {
    pub(crate) bed: Bed,
    /// It is in each of this test's names, and in its secret.
    pub(crate) mark: String,
    internet: PathBuf,
    variables: Vec<(String, String)>,
}

impl Site {
    pub(crate) fn new() -> Self {
        // Anywhere else, these tests' packets would leave the machine.
        let internet = env::var_os("PINFOLD_TEST_INTERNET").expect("run by tests/internet/run");
        let (bed, mark) = (Bed::new(), format!("m{:012x}", fastrand::u64(..1 << 48)));
        bed.write("probe.py", include_str!("probe.py"));
        let mut site = Self { bed, mark, internet: internet.into(), variables: Vec::new() };
        for (variable, zone) in NAMES {
            site.set(variable, &site.name(zone));
        }
        site.set("MARK", &site.mark.clone());
        site.set("TOKEN", &site.token());
        site.set("INTERNET", &site.internet.display().to_string());
        site
    }

    /// With a sandbox named `box`.
    #[track_caller]
    pub(crate) fn with_box(flags: &str) -> Self {
        let site = Self::new();
        site.create("box", flags);
        site
    }

    /// With the image `debian`, unless there is no Debian to make it from.
    pub(crate) fn with_debian() -> Option<Self> {
        let Ok(debian) = env::var("PINFOLD_TEST_DEBIAN") else {
            assert!(!env::var("CI").is_ok_and(|ci| ci == "true"), "PINFOLD_TEST_DEBIAN is not set");
            skip("PINFOLD_TEST_DEBIAN names no root filesystem archive; `scripts/test` makes one");
            return None;
        };
        let site = Self::new();
        // The mirrors that it names are not in this internet.
        let forget = "RUN cd /etc/apt; rm -f sources.list sources.list.d/* apt.conf.d/*prox*";
        site.bed.write("base/Dockerfile", format!("FROM scratch\nADD debian.tar /\n{forget}"));
        site.host(&format!("cp '{debian}' base/debian.tar; pinfold build -t debian base")).ok();
        Some(site)
    }

    /// Sets a variable for all that runs on the host.
    pub(crate) fn set(&mut self, variable: &str, value: &str) {
        self.variables.push((variable.into(), value.into()));
    }

    pub(crate) fn name(&self, zone: &str) -> String {
        format!("{}.{zone}.test", self.mark)
    }

    /// The value of `$TOKEN` on the host. Nothing in it but the mark tells it from another test's.
    pub(crate) fn token(&self) -> String {
        format!("real-key+{}", self.mark)
    }

    pub(crate) fn hello(&self, zone: &str) -> String {
        format!("hello {}", self.name(zone))
    }

    /// The sandbox gets the probe, and the variables that hold names.
    #[track_caller]
    pub(crate) fn create(&self, name: &str, flags: &str) {
        let names = NAMES.map(|(variable, _)| format!("-e {variable}=${variable}")).join(" ");
        self.ok(&format!("create --name {name} --mount .:/work -e MARK=$MARK {names} {flags}"));
    }

    pub(crate) fn start_on_host(&self, script: &str) -> Running {
        let mut command = self.bed.command("sh");
        command.env_remove("HTTPS_PROXY").envs(self.variables.iter().cloned());
        Running::start(command.args(["-ec", script]))
    }

    #[track_caller]
    pub(crate) fn host(&self, script: &str) -> Ended {
        self.start_on_host(script).wait()
    }

    #[track_caller]
    pub(crate) fn ok(&self, line: &str) -> String {
        self.host(&format!("pinfold {line}")).ok()
    }

    /// Starts a script in a sandbox, in which `probe` and `get` are commands.
    pub(crate) fn start_in(&self, sandbox: &str, script: &str) -> Running {
        let tools = r#"probe() { python3 /work/probe.py "$@"; }; get() { curl -fsS "$@"; }"#;
        let script = format!("{tools}; cd /tmp; {script}").replace('\'', r"'\''");
        self.start_on_host(&format!("exec pinfold exec {sandbox} -- sh -ec '{script}'"))
    }

    #[track_caller]
    pub(crate) fn inside(&self, script: &str) -> Ended {
        self.start_in("box", script).wait()
    }

    /// Asserts that a script fails in `box`, and that pinfold gives `reason` for it.
    #[track_caller]
    pub(crate) fn denied(&self, script: &str, reason: &str) -> Ended {
        let ended = self.inside(script);
        assert!(ended.status != 0 && ended.stderr.contains(reason), "no {reason:?}: {ended:#?}");
        ended
    }

    pub(crate) fn audit(&self, flags: &str) -> Vec<Value> {
        serde_json::from_str(&self.ok(&format!("audit box --json {flags}"))).unwrap()
    }

    /// The lines of the world's log that hold `text`.
    pub(crate) fn seen(&self, text: &str) -> Vec<String> {
        let log = fs::read_to_string(self.internet.join("log")).unwrap();
        log.lines().filter(|line| line.contains(text)).map(String::from).collect()
    }

    #[track_caller]
    pub(crate) fn assert_unseen(&self, text: &str) {
        assert_eq!(self.seen(text), [""; 0]);
    }

    #[track_caller]
    pub(crate) fn assert_seen(&self, text: &str) {
        assert!(!self.seen(text).is_empty(), "no {text:?} in {:#?}", self.seen(&self.mark));
    }

    /// Asserts that no file of pinfold's, and no command line or environment, holds `text`.
    #[track_caller]
    pub(crate) fn assert_not_on_host(&self, text: &str) {
        self.bed.write("../home/needle", text);
        let search = "{ find $PINFOLD_HOME -type f -print0; printf '%s\\0' /proc/[0-9]*/cmdline \
            /proc/[0-9]*/environ; } | xargs -0 grep -slFf $PINFOLD_HOME/needle | sed 's|.*/home/||'";
        // By the bed itself, whose commands have none of our variables.
        assert_eq!(self.bed.script(&format!("set +e; {search}")).ok(), "needle");
    }
}

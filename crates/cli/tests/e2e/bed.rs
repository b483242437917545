//! A private home and working directory for one test, and the way to call pinfold in them.

use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

use crate::traces::Traces;

/// Whether this machine is emulated.
pub(crate) fn is_slow() -> bool {
    env::var_os("PINFOLD_TEST_SLOW").is_some()
}

/// Only a failing test waits this long.
fn patience() -> Duration {
    Duration::from_secs(if is_slow() { 240 } else { 60 })
}

pub(crate) fn eventually(mut holds: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !holds() {
        if began.elapsed() > patience() {
            return false;
        }
        thread::sleep((began.elapsed() / 2).min(Duration::from_millis(200)));
    }
    true
}

#[track_caller]
pub(crate) fn wait_until(what: &str, holds: impl FnMut() -> bool) {
    assert!(eventually(holds), "gave up waiting until {what}");
}

/// Says whether a test must be skipped for want of a program. CI has them all.
pub(crate) fn lacks(programs: &[&str]) -> bool {
    let dirs = ["/usr/local/bin", "/usr/bin", "/bin"].map(Path::new);
    let Some(missing) = programs.iter().find(|it| !dirs.iter().any(|dir| dir.join(it).exists()))
    else {
        return false;
    };
    assert!(!env::var("CI").is_ok_and(|ci| ci == "true"), "{missing} is not installed");
    skip(&format!("{missing} is not installed"));
    true
}

/// Writes past the harness, which would hide what a passing test prints.
pub(crate) fn skip(reason: &str) {
    let test = thread::current();
    let _ = writeln!(std::io::stderr(), "skipped {}: {reason}", test.name().unwrap_or_default());
}

pub(crate) struct Bed {
    pub(crate) traces: Traces,
    root: TempDir,
}

impl Bed {
    pub(crate) fn new() -> Self {
        let root = tempfile::Builder::new().prefix("pinfold-test-").tempdir().unwrap();
        for dir in ["bin", "home", "work"] {
            fs::create_dir(root.path().join(dir)).unwrap();
        }
        let binary = env::var_os("PINFOLD_BIN").unwrap_or(env!("CARGO_BIN_EXE_pinfold").into());
        symlink(fs::canonicalize(binary).unwrap(), root.path().join("bin/pinfold")).unwrap();
        let bed = Self { traces: Traces::new(root.path().join("home/native")), root };
        bed.ok("ls");
        bed.traces.watch();
        bed
    }

    /// With a running sandbox named `box`.
    pub(crate) fn with_box() -> Self {
        let bed = Self::new();
        bed.ok("create --name box");
        bed
    }

    /// A path in the working directory.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.root.path().join("work").join(name)
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub(crate) fn write_program(&self, name: &str, content: &str) {
        self.write(name, content);
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// A host program, with `pinfold` on its PATH and none of the developer's settings.
    pub(crate) fn command(&self, program: &str) -> Command {
        let root = self.root.path();
        let mut command = Command::new(program);
        command.env_clear().env("PINFOLD_HOME", root.join("home")).env("HOME", root.join("home"));
        command.env("PATH", format!("{}/bin:/usr/local/bin:/usr/bin:/bin", root.display()));
        command.env("LANG", "C.UTF-8").env("SHELL", "/bin/sh");
        // No proxy at all, so a name that is missing from the store fails before any connection.
        command.env("HTTPS_PROXY", "offline://");
        command.current_dir(self.path("")).stdin(Stdio::null());
        self.traces.mark(&mut command);
        command
    }

    /// Starts pinfold with arguments and redirections as a shell reads them.
    pub(crate) fn start(&self, line: &str) -> Running {
        Running::start(self.command("sh").args(["-c", &format!("exec pinfold {line}")]))
    }

    #[track_caller]
    pub(crate) fn call(&self, line: &str) -> Ended {
        self.start(line).wait()
    }

    /// Runs a shell script on the host, which stops at its first failure.
    #[track_caller]
    pub(crate) fn script(&self, script: &str) -> Ended {
        Running::start(self.command("sh").args(["-ec", script])).wait()
    }

    #[track_caller]
    pub(crate) fn ok(&self, line: &str) -> String {
        self.call(line).ok()
    }

    #[track_caller]
    pub(crate) fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(line)).unwrap()
    }

    #[track_caller]
    pub(crate) fn state(&self, sandbox: &str) -> Value {
        self.json(&format!("inspect {sandbox} --json"))["state"].take()
    }

    /// Whether limits can be named here. The test machine checks that they can on cgroup v2.
    pub(crate) fn has_cgroups(&self) -> bool {
        let tried = self.call("run --need memory-limit -- true");
        tried.status == 0 || {
            tried.fails_with("cannot give `memory-limit`");
            false
        }
    }
}

impl Drop for Bed {
    fn drop(&mut self) {
        self.traces.kill_all();
        // An ordinary user needs pinfold to remove what belongs to the sandboxes' other users.
        let clear = "pinfold ls -q | xargs -r pinfold rm
            [ ! -d $PINFOLD_HOME/native/scratch ] || pinfold prune --all
            [ ! -d $PINFOLD_HOME/native/volumes ] || pinfold volume ls -q | xargs -r pinfold volume rm";
        let _ = self.command("sh").args(["-c", clear]).output();
    }
}

pub(crate) struct Running {
    child: Child,
    description: String,
    outputs: [NamedTempFile; 2],
}

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        let outputs = [(); 2].map(|()| NamedTempFile::new().unwrap());
        command.stdout(outputs[0].reopen().unwrap()).stderr(outputs[1].reopen().unwrap());
        let description = format!("{:?}", command.get_args().collect::<Vec<_>>());
        Self { child: command.spawn().unwrap(), description, outputs }
    }

    fn output(&self, index: usize) -> String {
        String::from_utf8_lossy(&fs::read(&self.outputs[index]).unwrap()).into_owned()
    }

    /// Waits until its standard output holds `text`.
    #[track_caller]
    pub(crate) fn until(mut self, text: &str) -> Self {
        eventually(|| self.output(0).contains(text) || self.has_ended());
        assert!(self.output(0).contains(text), "no {text:?}: {}", self.output(1));
        self
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub(crate) fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub(crate) fn wait(mut self) -> Ended {
        let ended = eventually(|| self.has_ended());
        assert!(ended, "{} hangs: {}{}", self.description, self.output(0), self.output(1));
        let status = self.child.wait().unwrap();
        Ended {
            status: status.code().unwrap_or_else(|| -status.signal().unwrap()),
            stdout: self.output(0),
            stderr: self.output(1),
            description: self.description,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Ended {
    description: String,
    /// Negative if a signal ended pinfold itself.
    pub(crate) status: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Ended {
    #[track_caller]
    pub(crate) fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "{}\n{}{}", self.description, self.stdout, self.stderr);
        self
    }

    /// Its standard output, without the last newline.
    #[track_caller]
    pub(crate) fn ok(self) -> String {
        self.exits(0).stdout.trim_end().into()
    }

    /// Asserts that it printed one error, which holds `text`, and no data.
    #[track_caller]
    pub(crate) fn complains(self, text: &str) -> Self {
        let errors = self.stderr.lines().filter(|line| line.starts_with("error:")).count();
        let clear = self.stderr.starts_with("error:") && errors == 1 && self.stdout.is_empty();
        assert!(clear && self.stderr.contains(text), "expected one error with {text:?}: {self:#?}");
        self
    }

    #[track_caller]
    pub(crate) fn fails_with(self, text: &str) -> Self {
        self.exits(125).complains(text)
    }
}

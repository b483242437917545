//! Short ways to ask questions inside a sandbox.

use pinfold::{Command, Event, Outcome, Output, Process, Sandbox};

use crate::{Checked, Stop, ensure, eventually};

/// Gives Python probes `refused(statement)`, which fails unless the statement raises an `OSError`.
const PRELUDE: &str = "
import ctypes, errno, os, resource, signal, socket, stat, sys, time
def call(name, *args):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args) == -1:
        raise OSError(ctypes.get_errno(), name)
def refused(statement, *codes):
    try:
        exec(statement, globals())
    except OSError as error:
        assert not codes or error.errno in codes, f'{statement}: {error}'
    else:
        sys.exit(f'allowed: {statement}')
";

/// What cases do with a [`Sandbox`].
#[expect(async_fn_in_trait, reason = "a case stays on one thread")]
pub trait Probe {
    /// Runs a command that must succeed, and returns its output without the last line's end.
    async fn text(&self, command: Command) -> Checked<String>;

    /// Like [`Probe::text`], for a shell script that stops at its first failure.
    async fn sh(&self, script: &str) -> Checked<String> {
        self.text(Command::shell(format!("set -e; {script}"))).await
    }

    /// Runs a shell script, however it ends.
    async fn attempt(&self, script: &str) -> Checked<Output>;

    /// Runs shell scripts that must each fail, and not for want of a program.
    async fn denies(&self, scripts: &[&str]) -> Checked {
        for script in scripts {
            let Output { outcome, .. } = self.attempt(script).await?;
            ensure!(matches!(outcome, Outcome::Exited(1..127)), "`{script}` gave {outcome:?}");
        }
        Ok(())
    }

    /// Waits until a shell script succeeds.
    async fn until(&self, script: &str) -> Checked {
        eventually(script, async || Ok(self.attempt(script).await?.success())).await
    }

    /// Skips the case unless the image has `program`.
    async fn needs(&self, program: &str) -> Checked {
        match self.attempt(&format!("command -v {program}")).await?.success() {
            true => Ok(()),
            false => Err(Stop::Skipped(format!("the image has no `{program}`"))),
        }
    }

    /// The command for a Python script, with common modules, `call` and `refused` at hand.
    async fn python_command(&self, script: &str) -> Checked<Command> {
        self.needs("python3").await?;
        Ok(Command::from(["python3", "-Suc", &format!("{PRELUDE}{script}")]))
    }

    /// Like [`Probe::text`], for such a script.
    async fn python(&self, script: &str) -> Checked<String> {
        self.text(self.python_command(script).await?).await
    }

    /// Starts a command, and waits until it has printed `ready`.
    async fn launch(&self, command: Command) -> Checked<Process>;
}

impl Probe for Sandbox {
    async fn text(&self, command: Command) -> Checked<String> {
        let script = command.argv.last().cloned().unwrap_or_default();
        let output = self.exec(command).await?;
        let (stdout, stderr) = (output.stdout_text(), output.stderr_text());
        ensure!(
            output.success(),
            "{:?} with {stdout:?} and {stderr:?}: {script:?}",
            output.outcome
        );
        Ok(stdout.trim_end().into())
    }

    async fn attempt(&self, script: &str) -> Checked<Output> {
        Ok(self.exec(Command::shell(script)).await?)
    }

    async fn launch(&self, command: Command) -> Checked<Process> {
        let mut process = self.spawn(command).await?;
        read_until(&mut process, "ready").await?;
        Ok(process)
    }
}

/// Reads output until it holds `text`, and returns all that was read.
pub async fn read_until(process: &mut Process, text: &str) -> Checked<String> {
    let mut seen = String::new();
    while !seen.contains(text) {
        match process.next().await? {
            Event::Output(_, bytes) => seen.push_str(&String::from_utf8_lossy(&bytes)),
            other => {
                return Err(Stop::failed(format!("{other:?} before {text:?}, after {seen:?}")));
            }
        }
    }
    Ok(seen)
}

//! Running the system's programs.

use std::io;
use std::path::PathBuf;
use std::process::Command;

use pinfold_core::{Error, ErrorKind, Result, system_program};

pub(crate) struct Program(PathBuf);

impl Program {
    pub(crate) fn find(name: &str, package: &str) -> Result<Self> {
        system_program(name).map(Self).ok_or_else(|| {
            Error::new(ErrorKind::Unavailable, format!("cannot prepare a kernel without `{name}`"))
                .with_hint(format!("install {package}"))
        })
    }

    /// Gives what it printed, or fails with its last complaints.
    pub(crate) fn run(
        &self,
        arguments: impl FnOnce(&mut Command) -> &mut Command,
    ) -> io::Result<String> {
        let mut command = Command::new(&self.0);
        // The rest of the environment stays, for apt's proxy. `dpkg-deb` finds `tar` by PATH.
        command.env("LC_ALL", "C").env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        let output = arguments(&mut command).output()?;
        if output.status.success() {
            return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
        }
        let said = String::from_utf8_lossy(&output.stderr);
        let mut last: Vec<_> = said.lines().filter(|line| !line.is_empty()).rev().take(3).collect();
        last.reverse();
        Err(io::Error::other(match last.is_empty() {
            true => format!("`{}` ended with {}", self.0.display(), output.status),
            false => last.join("; "),
        }))
    }
}

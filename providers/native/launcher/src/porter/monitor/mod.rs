//! The programs that hold a boundary, as far as the porter must know them.

mod disk;
mod lend;
mod memory;
mod qemu;
mod qmp;
mod rate;
mod runsc;

use std::fs;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::process::Command;

use pinfold_core::{Context, Error, Result};
use pinfold_native_plan as plan;
use rustix::fs::{OFlags, fcntl_setfl};

use super::Premises;
use crate::init::jail::place;

/// How much of a monitor's last words is kept.
const COMPLAINT: usize = 1500;

/// A monitor that is running.
pub(super) trait Monitor {
    /// Does the part of a save for which the sandbox need not stand still.
    fn prepare_save(&mut self, _dir: &Path) -> io::Result<()> {
        Ok(())
    }

    /// Whether some of its releases cannot bring back all that a workload may hold.
    fn needs_survey(&self) -> bool {
        false
    }

    /// If this is such a release, how to get a better one.
    fn upgrade(&self) -> Option<&'static str> {
        None
    }

    /// Writes into `dir` what a start needs in order to go on from here.
    fn save(&mut self, dir: &Path, with_disk: bool) -> Result<()>;

    /// Undoes any standstill that a save has left.
    fn run_on(&mut self) {}
}

/// A monitor, and the streams from and to its tenant.
pub(super) struct Started {
    pub(super) monitor: Box<dyn Monitor>,
    pub(super) input: OwnedFd,
    pub(super) output: OwnedFd,
    pub(super) complaints: Complaints,
}

/// Starts the monitor, and confines this process for good.
pub(super) fn start(premises: &Premises) -> Result<Started> {
    for entry in fs::read_dir(place::WORK).into_iter().flatten().flatten() {
        let _ = fs::remove_dir_all(entry.path()).or_else(|_| fs::remove_file(entry.path()));
    }
    let (complaints, log) = Complaints::new().context("cannot make a pipe")?;
    match &premises.enclosure.monitor {
        plan::Monitor::Runsc { program, platform } => {
            runsc::start(premises, program, platform, complaints, log)
        }
        plan::Monitor::Qemu(machine) => qemu::start(premises, machine, complaints, log),
    }
}

/// Runs a program to its end. Its own words are the error.
fn run(command: &mut Command) -> io::Result<()> {
    let output = command.env_clear().output()?;
    match output.status.success() {
        true => Ok(()),
        false => {
            let words = &output.stderr[..output.stderr.len().min(COMPLAINT)];
            Err(io::Error::other(String::from_utf8_lossy(words).trim()))
        }
    }
}

/// The end of what the monitor and its console have printed.
pub(super) struct Complaints {
    pipe: PipeReader,
    tail: Vec<u8>,
}

impl Complaints {
    fn new() -> io::Result<(Self, PipeWriter)> {
        let (pipe, log) = io::pipe()?;
        fcntl_setfl(&pipe, OFlags::NONBLOCK)?;
        Ok((Self { pipe, tail: Vec::new() }, log))
    }

    pub(super) fn drain(&mut self) {
        // What the pipe holds now, and no more: its writer may never stop.
        let _ = (&self.pipe).take(1 << 20).read_to_end(&mut self.tail);
        self.tail.drain(..self.tail.len().saturating_sub(COMPLAINT));
    }

    /// Gives an error that has no cause the monitor's words as one.
    pub(super) fn explain(&mut self, error: Error) -> Error {
        self.drain();
        match String::from_utf8_lossy(&self.tail).replace('\r', "").trim() {
            words if words.is_empty() || std::error::Error::source(&error).is_some() => error,
            words => error.with_cause(words),
        }
    }
}

impl AsFd for Complaints {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pipe.as_fd()
    }
}

//! Freezing and thawing the workload.

use std::thread::sleep;
use std::time::{Duration, Instant};

use pinfold_core::{Context, Error, ErrorKind, Result};

use crate::{Freezer, Workload, procs, sys};

const PATIENCE: Duration = Duration::from_secs(10);
const STOPPING: Duration = Duration::from_millis(500);

/// A frozen workload.
pub(crate) struct Pause {
    /// Without a freezer we use SIGSTOP, and must not wake those that the workload had stopped.
    already_stopped: Vec<i32>,
}

fn freezer(workload: &Workload) -> Option<&Freezer> {
    workload.cgroup.as_ref()?.freezer.as_ref()
}

impl Pause {
    /// Returns once nothing of the workload runs.
    pub(crate) fn begin(workload: &Workload) -> Result<Self> {
        let Some(freezer) = freezer(workload) else {
            let already_stopped =
                procs::pids().into_iter().filter(|pid| procs::stat(*pid).stopped).collect();
            let pause = Self { already_stopped };
            pause.hold(workload);
            // A signal takes a moment. One that waits in `vfork` never stops, and writes nothing.
            let began = Instant::now();
            while procs::pids().into_iter().any(|pid| procs::stat(pid).live)
                && began.elapsed() < STOPPING
            {
                sleep(Duration::from_micros(200));
            }
            return Ok(pause);
        };
        let began = Instant::now();
        freezer.set(true).context("cannot pause the sandbox")?;
        while !freezer.is_frozen().unwrap_or(false) {
            if began.elapsed() > PATIENCE {
                freezer.set(false).context("cannot resume the sandbox")?;
                return Err(Error::new(ErrorKind::Io, "cannot pause the sandbox")
                    .with_cause("a process is stuck in the kernel"));
            }
            sleep((began.elapsed() / 4).max(Duration::from_micros(50)));
            // Under cgroup v1 a process that began to wait in `vfork` just then is missed.
            freezer.set(true).context("cannot pause the sandbox")?;
        }
        Ok(Self { already_stopped: Vec::new() })
    }

    /// Stops whatever a timer has woken with SIGCONT, and says when to do so again.
    pub(crate) fn hold(&self, workload: &Workload) -> Option<Duration> {
        let stopped_some = freezer(workload).is_none() && sys::kill(-1, libc::SIGSTOP).is_ok();
        stopped_some.then_some(Duration::from_millis(100))
    }

    pub(crate) fn end(&self, workload: &Workload) -> Result<()> {
        if let Some(freezer) = freezer(workload) {
            return freezer.set(false).context("cannot resume the sandbox");
        }
        // Children first, or a shell would see its job stopped and take the terminal back.
        for pid in procs::pids().into_iter().rev().filter(|pid| !self.already_stopped.contains(pid))
        {
            let _ = sys::kill(pid, libc::SIGCONT);
        }
        Ok(())
    }
}

//! The guest's part outside a stronger boundary: holding the limits on the whole of it.

use pinfold_core::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Signal, WaitOptions, wait};

use crate::watchdog::Watchdog;
use crate::{GuardedDisk, Workload, child, sys};

/// Runs `work` in a child that is the whole workload, and returns its exit code. It is 1 if the
/// child was killed, or passed a limit. The process must have no other thread.
pub fn supervise(
    workload: &Workload,
    disks: Vec<GuardedDisk>,
    work: impl FnOnce() -> i32,
) -> Result<i32> {
    const FAILURE: &str = "cannot start the sandbox's engine";
    let children = sys::signal_fd(&[Signal::CHILD]).context(FAILURE)?;
    let birthplace = workload.cgroup.as_ref().and_then(|cgroup| cgroup.birthplace());
    let Some(child) = sys::fork(0, birthplace, workload.key).context(FAILURE)? else {
        drop((children, disks));
        let joined = child::join(workload, 1).and_then(|()| sys::block_signals(&[]));
        sys::exit(joined.map_or(1, |_| work()))
    };
    drop(work);
    let mut watchdog = Watchdog::new(disks, None);
    watchdog.stand_to();
    while watchdog.patrol(workload, |_| false).is_empty() {
        let timeout = watchdog.until_patrol().and_then(|timeout| timeout.try_into().ok());
        let _ = poll(&mut [PollFd::new(&children, PollFlags::IN)], timeout.as_ref());
        let _ = rustix::io::read(&children, &mut [0; 128]);
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if pid == child {
                return Ok(status.exit_status().unwrap_or(1));
            }
        }
    }
    Ok(1)
}

//! Finding and killing a command's whole tree, with no cgroup and no help from its parents.
//!
//! Each command gets a mark: a value of its own for a resource limit that the kernel ignores. The
//! mark survives fork, exec, `setsid` and `setuid`, and seccomp keeps the workload from changing it.

use std::io;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::{procs, sys};

/// Marks count down from here, so that a job's number gives its mark and the other way round.
const ORIGIN: u64 = 1 << 62;

/// How many times one sweep goes after the processes that were born while it ran.
const CHASES: usize = 64;

/// The limit that carries the marks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Mark {
    /// `RLIMIT_LOCKS`, which Linux has ignored since 2.4.
    Locks = libc::RLIMIT_LOCKS,
    /// `RLIMIT_RSS`, which is as idle. gVisor cannot set the other, and a machine leaves that to
    /// native sandboxes inside it.
    Resident = libc::RLIMIT_RSS,
}

static RESOURCE: AtomicU32 = AtomicU32::new(Mark::Locks as u32);

impl Mark {
    pub(crate) fn choose(self) {
        RESOURCE.store(self as u32, Relaxed);
    }

    pub(crate) fn is_chosen(self) -> bool {
        RESOURCE.load(Relaxed) == self as u32
    }
}

/// Marks the calling process as part of `job`.
pub(crate) fn mark(job: u64, key: u64) -> io::Result<()> {
    sys::set_limit(RESOURCE.load(Relaxed), ORIGIN - job, key)
}

/// The job that `pid` belongs to.
pub(crate) fn job_of(pid: i32) -> Option<u64> {
    ORIGIN.checked_sub(sys::hard_limit(pid, RESOURCE.load(Relaxed)).ok()?)
}

/// Kills every process of `job` that it finds, and returns them.
///
/// Zombies count. A chain of processes that each fork and exit leaves them for the guest to reap,
/// which it does not do meanwhile, so a sweep that finds nothing proves that the tree is gone.
pub(crate) fn sweep(job: u64) -> Vec<i32> {
    let strike = |pid: &i32| job_of(*pid) == Some(job) && sys::kill(*pid, libc::SIGKILL).is_ok();
    let mut newest = procs::newest_pid();
    let mut found: Vec<i32> = procs::pids().into_iter().filter(strike).collect();
    for _ in 0..CHASES {
        let seen = std::mem::replace(&mut newest, procs::newest_pid());
        if seen == newest {
            break;
        }
        // Probing by number is faster than any process can fork. Pids wrap around to 300.
        let first = if newest > seen { seen } else { 300 };
        found.extend((first..=newest + 8).filter(strike));
    }
    found
}

//! Making up for what gVisor does not count, enforce or send.

use std::fs;
use std::io;

use rustix::process::{self, Resource, Rlimit};

use crate::procs::{self, field};
use crate::{Mark, sys};

/// The tenant and the guest, which are root's too.
const OWN_PROCESSES: u64 = 2;

pub(crate) fn is_the_kernel() -> bool {
    Mark::Resident.is_chosen()
}

/// Its cgroups charge a fork to a controller picked at random, so the limit per user must do.
/// A process stays on the account of whoever forked it, and the leader so on root's.
pub(crate) fn limit_processes(pids: u32, is_root: bool) -> io::Result<()> {
    let pids = u64::from(pids);
    let limit = Some(if is_root { pids + OWN_PROCESSES } else { pids.saturating_sub(1) });
    Ok(process::setrlimit(Resource::Nproc, Rlimit { current: limit, maximum: limit })?)
}

/// The workload's memory. It is known only for the whole kernel, with what lies in any tmpfs.
pub(crate) fn memory() -> u64 {
    let all = field(&fs::read_to_string("/proc/meminfo").unwrap_or_default(), "AnonPages:") << 10;
    all.saturating_sub(procs::stat(procs::own_pid()).resident_bytes)
}

/// The most that each process may hold of `total`. One without its first thread shows nothing, and
/// is charged all that the others do not explain.
pub(crate) fn shares(pids: &[i32], total: u64) -> Vec<u64> {
    let stats = Vec::from_iter(pids.iter().map(|pid| procs::stat(*pid)));
    let explained = stats.iter().map(|it| it.resident_bytes).sum::<u64>() + procs::shm_bytes();
    let share = |it: &procs::Stat| match it.resident_bytes {
        0 if it.threads > 1 => total.saturating_sub(explained),
        resident => resident,
    };
    stats.iter().map(share).collect()
}

/// Whether it has a stored file open for writing. Its counters do not tell those from pipes.
pub(crate) fn can_store(pid: i32) -> bool {
    fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten().any(|entry| {
        let is_writable = || {
            let info = format!("/proc/{pid}/fdinfo/{}", entry.file_name().display());
            // The number is octal, and its last digit holds the access mode.
            !field(&fs::read_to_string(info).unwrap_or_default(), "flags:").is_multiple_of(10)
        };
        fs::read_link(entry.path()).is_ok_and(|it| it.has_root() && !it.starts_with("/dev"))
            && is_writable()
    })
}

/// Older releases tell nobody of a terminal's new size, nor us who is in its foreground.
pub(crate) fn announce_size(session: i32) {
    for pid in procs::pids().into_iter().filter(|pid| procs::stat(*pid).session == session) {
        let _ = sys::kill(pid, libc::SIGWINCH);
    }
}

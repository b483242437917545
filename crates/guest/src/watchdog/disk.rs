//! Keeping the workload out of the last free space on the host's disks.
//!
//! A disk may be full through no fault of the workload, and then it must still be able to compute,
//! and to delete. So only the commands that go on writing are killed.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::time::Duration;

use pinfold_core::units::{MIB, format_size};
use pinfold_core::{Error, ErrorKind};

use super::{LATEST, SOONEST, time_to_use};
use crate::{gvisor, procs, sweep};

/// How much of a reserve may go before anything is killed.
const ALLOWANCE: u64 = 4 * MIB;
/// A refused allocation up to this size may be tried as plain writes, which the watchdog can stop.
const SMALL_ALLOCATION: u64 = 64 * MIB;

/// A filesystem of the host's that the workload can write to.
pub struct GuardedDisk {
    /// Any file on it.
    pub file: OwnedFd,
    /// The free space to leave, in bytes.
    pub reserve: u64,
}

impl GuardedDisk {
    fn free(&self) -> u64 {
        let Ok(disk) = rustix::fs::fstatvfs(&self.file) else { return u64::MAX };
        disk.f_bavail.saturating_mul(disk.f_frsize).min(pinfold_tree::inode_room(&disk))
    }
}

struct Watched {
    disk: GuardedDisk,
    /// The free space at the last look, and at the first look that found it below the reserve.
    last: u64,
    at_breach: Option<u64>,
}

#[derive(Clone, Copy, Default)]
struct Activity {
    written: u64,
    system_time: u64,
}

pub(super) struct Disks {
    watched: Vec<Watched>,
    /// Each process's counters at the last look, kept only while some disk is below its reserve.
    counters: Option<BTreeMap<i32, Activity>>,
    /// Allocations let through since the last look, which may not show yet.
    promised: u64,
}

impl Disks {
    pub(super) fn new(disks: Vec<GuardedDisk>) -> Self {
        let watched =
            disks.into_iter().map(|disk| Watched { disk, last: 0, at_breach: None }).collect();
        Self { watched, counters: None, promised: 0 }
    }

    /// The error for an allocation of `len` bytes, if it might break into a reserve. Which disk
    /// it is for could change after we looked, so it must fit them all.
    pub(super) fn judge(&mut self, len: u64) -> Option<i32> {
        let needed = self.promised.saturating_add(len);
        if self
            .watched
            .iter()
            .all(|Watched { disk, .. }| disk.free().saturating_sub(disk.reserve) >= needed)
        {
            self.promised = needed;
            return None;
        }
        Some(if len > SMALL_ALLOCATION { libc::ENOSPC } else { libc::EOPNOTSUPP })
    }

    /// Returns the jobs to kill, and when to look again. `stores` tells the file operations that
    /// write, whose counters are as hidden as the guest's own.
    pub(super) fn patrol(&mut self, stores: impl Fn(u64) -> bool) -> (Vec<(u64, Error)>, Duration) {
        self.promised = 0;
        let (mut wait, mut shrinking) = (LATEST, None);
        for Watched { disk, last, at_breach } in &mut self.watched {
            let free = disk.free();
            let falling = free < std::mem::replace(last, free);
            wait = wait.min(match free.checked_sub(disk.reserve) {
                None if !falling && at_breach.is_some() => 5 * SOONEST,
                headroom => time_to_use(headroom.unwrap_or(0)),
            });
            *at_breach = (free < disk.reserve).then(|| at_breach.unwrap_or(0).max(free));
            if falling && at_breach.is_some_and(|first| first - free > ALLOWANCE) {
                shrinking = Some((disk.reserve, free));
            }
        }
        if self.watched.iter().all(|watched| watched.at_breach.is_none()) {
            self.counters = None;
            return (Vec::new(), wait);
        }
        let mut activity = self.activity_by_job();
        activity.iter_mut().for_each(|(job, activity)| activity.written += u64::from(stores(*job)));
        let Some((reserve, free)) = shrinking else { return (Vec::new(), wait) };
        // Directories and inodes are charged to nobody. When half of the reserve has gone and no
        // writer shows, time spent in the kernel is the only trace that is left.
        let desperate = free < reserve / 2 && activity.values().all(|job| job.written == 0);
        let reason = Error::new(ErrorKind::LimitReached, "the host's disk is nearly full")
            .with_cause(format!(
                "writers are stopped to keep its last {} free",
                format_size(reserve)
            ))
            .with_hint("free some space, or set PINFOLD_HOME to a directory on a larger disk");
        let guilty = activity
            .into_iter()
            .filter(|(_, job)| job.written > 0 || desperate && job.system_time > 0);
        (guilty.map(|(job, _)| (job, reason.clone())).collect(), wait)
    }

    /// What each job has done since the last look.
    fn activity_by_job(&mut self) -> BTreeMap<u64, Activity> {
        let count = |pid| Activity {
            written: procs::written_bytes(pid),
            system_time: procs::stat(pid).system_time,
        };
        let now: BTreeMap<i32, Activity> =
            procs::pids().into_iter().map(|pid| (pid, count(pid))).collect();
        let mut by_job = BTreeMap::<u64, Activity>::new();
        for (pid, counters) in &now {
            let (Some(earlier), Some(job)) = (&self.counters, sweep::job_of(*pid)) else {
                continue;
            };
            let before = earlier.get(pid).copied().unwrap_or_default();
            let total = by_job.entry(job).or_default();
            let written = counters.written.saturating_sub(before.written);
            if written > 0 && (!gvisor::is_the_kernel() || gvisor::can_store(*pid)) {
                total.written += written;
            }
            total.system_time += counters.system_time.saturating_sub(before.system_time);
        }
        self.counters = Some(now);
        by_job
    }
}

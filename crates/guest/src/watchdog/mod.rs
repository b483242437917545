//! The limits that the kernel does not hold: the disk's reserve and, without a cgroup, memory and
//! processes. The watchdog looks only while the workload has a process, and the more often the
//! nearer it is to a limit.

mod disk;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use pinfold_core::units::GIB;
use pinfold_core::{Error, ErrorKind};

use self::disk::Disks;
pub use self::disk::GuardedDisk;
use crate::sys::{self, Notification};
use crate::{Cgroup, Workload, gvisor, procs, sweep};

const SOONEST: Duration = Duration::from_millis(10);
const LATEST: Duration = Duration::from_secs(5);

/// When to look again at a limit that is `headroom` bytes away, for a very fast workload.
fn time_to_use(headroom: u64) -> Duration {
    Duration::from_millis(headroom / (8 * GIB / 1000)).clamp(SOONEST, LATEST)
}

pub(crate) struct Watchdog {
    disks: Disks,
    allocations: Option<OwnedFd>,
    on_duty: bool,
    /// By the real clock: a pause without a freezer is one that the workload can slip.
    next_patrol: Option<Instant>,
    own_oom_kills: u64,
    /// The last process killed for memory, which takes a while to give that back.
    victim: Option<i32>,
}

impl Watchdog {
    pub(crate) fn new(disks: Vec<GuardedDisk>, allocations: Option<OwnedFd>) -> Self {
        Self {
            disks: Disks::new(disks),
            allocations,
            on_duty: false,
            next_patrol: None,
            own_oom_kills: 0,
            victim: None,
        }
    }

    /// The workload has a process.
    pub(crate) fn stand_to(&mut self) {
        self.on_duty = true;
        self.next_patrol.get_or_insert_with(|| Instant::now() + SOONEST);
    }

    /// The workload has none.
    pub(crate) fn stand_down(&mut self) {
        self.on_duty = false;
    }

    pub(crate) fn until_patrol(&self) -> Option<Duration> {
        let next = self.next_patrol.filter(|_| self.on_duty)?;
        Some(next.saturating_duration_since(Instant::now()))
    }

    /// How many processes have been killed for memory, by the kernel or by us.
    pub(crate) fn oom_kills(&self, workload: &Workload) -> u64 {
        workload.cgroup.as_ref().and_then(Cgroup::oom_kills).unwrap_or(self.own_oom_kills)
    }

    pub(crate) fn judge_allocation(&mut self) {
        let Some(listener) = self.allocations.as_ref().map(AsFd::as_fd) else { return };
        // Either step fails only if the caller has died meanwhile.
        if let Ok(allocation) = Notification::receive(listener) {
            let refusal = self.disks.judge(allocation.arguments[3]);
            let _ = allocation.answer(listener, refusal);
        }
    }

    /// Looks, if it is time. Returns the jobs to kill, and why.
    pub(crate) fn patrol(
        &mut self,
        workload: &Workload,
        stores: impl Fn(u64) -> bool,
    ) -> Vec<(u64, Error)> {
        if self.until_patrol() != Some(Duration::ZERO) {
            return Vec::new();
        }
        let (mut offenders, mut wait) = self.disks.patrol(stores);
        if workload.cgroup.as_ref().is_none_or(|cgroup| cgroup.oom_events.is_none()) {
            let pids = procs::pids();
            let stats: Vec<_> = pids.iter().map(|pid| procs::stat(*pid)).collect();
            let resident = stats.iter().map(|stat| stat.resident_bytes).sum::<u64>();
            wait = wait.min(self.hold_memory(workload.memory, &pids, resident));
            offenders.extend(crowd(
                workload.pids,
                pids.iter().zip(stats.iter().map(|stat| stat.threads)),
            ));
        }
        self.next_patrol = Some(Instant::now() + wait);
        offenders
    }

    /// Kills the largest process if the workload is over `limit`, as the kernel would.
    fn hold_memory(&mut self, limit: u64, pids: &[i32], resident: u64) -> Duration {
        // The exact figure walks every page table, so it is left alone while the bound will do.
        let is_cheap = gvisor::is_the_kernel();
        let bound = if is_cheap { gvisor::memory() } else { resident + procs::shm_bytes() };
        self.victim.take_if(|victim| !procs::stat(*victim).live);
        if bound <= limit || self.victim.is_some() {
            return time_to_use(limit.saturating_sub(bound));
        }
        let (shares, total) = procs::memory(pids);
        if total > limit
            && let Some((_, largest)) = shares.iter().zip(pids).max()
            && sys::kill(*largest, libc::SIGKILL).is_ok()
        {
            self.own_oom_kills += 1;
            self.victim = Some(*largest);
        }
        time_to_use(limit.saturating_sub(total)).max(if is_cheap { 3 } else { 10 } * SOONEST)
    }
}

/// `RLIMIT_NPROC` counts each user apart, so a workload with many users can pass `limit`.
fn crowd<'a>(limit: u32, threads: impl Iterator<Item = (&'a i32, u64)>) -> Option<(u64, Error)> {
    let mut by_job = BTreeMap::<u64, u64>::new();
    for (job, count) in threads.filter_map(|(pid, count)| Some((sweep::job_of(*pid)?, count))) {
        *by_job.entry(job).or_default() += count;
    }
    // A workload that merely sits at its limit is left to the kernel's refusals.
    let over = by_job.values().sum::<u64>() > u64::from(limit) + u64::from(limit) / 8;
    let (job, _) = by_job.into_iter().max_by_key(|(_, count)| *count).filter(|_| over)?;
    Some((
        job,
        Error::new(
            ErrorKind::LimitReached,
            format!("the sandbox passed its limit of {limit} processes"),
        ),
    ))
}

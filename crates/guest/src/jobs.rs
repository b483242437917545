//! All jobs, the schedule of their turns, and the bounds on what is remembered.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use pinfold_core::{CommandId, Error, ErrorKind, Result};
use pinfold_wire::Reply;

use crate::job::Job;
use crate::peer::Peers;

/// Beyond this many jobs, the oldest that are over are forgotten, ids and all.
const MAX_JOBS: usize = 10_000;
/// Beyond this much in all logs, the oldest that nobody is reading are dropped.
const MAX_LOG_BYTES: usize = 64 << 20;
const PAGE: usize = 256;

struct Slot {
    job: Job,
    turn: Option<Duration>,
}

#[derive(Default)]
pub(crate) struct Jobs {
    slots: BTreeMap<u64, Box<Slot>>,
    by_id: BTreeMap<CommandId, u64>,
    by_leader: BTreeMap<i32, u64>,
    turns: BTreeSet<(Duration, u64)>,
    log_bytes: usize,
}

impl Jobs {
    pub(crate) fn insert(&mut self, number: u64, job: Job) {
        self.by_id.extend(job.label.as_ref().map(|label| (label.id.clone(), number)));
        self.by_leader.extend(job.leader.map(|leader| (leader, number)));
        self.slots.insert(number, Box::new(Slot { job, turn: None }));
        if self.slots.len() > MAX_JOBS
            && let Some((&oldest, _)) = self.slots.iter().find(|(_, slot)| slot.job.is_over())
        {
            self.forget(oldest);
        }
    }

    pub(crate) fn find(&self, id: &CommandId) -> Result<u64> {
        let missing =
            || Error::new(ErrorKind::NotFound, format!("the sandbox has no command `{id}`"));
        self.by_id.get(id).copied().ok_or_else(missing)
    }

    /// The job, which will get a turn before the server next waits.
    pub(crate) fn wake(&mut self, number: u64) -> Option<&mut Job> {
        self.schedule(number, Some(Duration::ZERO));
        self.slots.get_mut(&number).map(|slot| &mut slot.job)
    }

    pub(crate) fn stores(&self, number: u64) -> bool {
        self.slots.get(&number).is_some_and(|slot| slot.job.stores)
    }

    pub(crate) fn any_running(&self) -> bool {
        !self.by_leader.is_empty()
    }

    /// The job whose leader was `pid`.
    pub(crate) fn bereave(&mut self, pid: i32) -> Option<&mut Job> {
        let number = self.by_leader.remove(&pid)?;
        self.wake(number)
    }

    pub(crate) fn page(&self, cursor: u64) -> Reply {
        let mut slots = self.slots.range(cursor..);
        let page = slots.by_ref().filter_map(|(_, slot)| slot.job.info()).take(PAGE).collect();
        Reply::Commands(page, slots.next().map(|(number, _)| *number))
    }

    /// Gives one turn to each job that is due, and returns when the next will be.
    pub(crate) fn advance(&mut self, peers: &mut Peers, now: Duration) -> Option<Duration> {
        let due: Vec<u64> =
            self.turns.range(..=(now, u64::MAX)).map(|(_, number)| *number).collect();
        for number in due {
            let Some(Slot { job, .. }) = self.slots.get_mut(&number).map(Box::as_mut) else {
                continue;
            };
            let before = job.log_memory();
            let turn = job.advance(peers, now);
            let (after, done_with) = (job.log_memory(), job.label.is_none() && job.is_over());
            self.log_bytes = self.log_bytes + after - before;
            self.schedule(number, turn);
            if done_with {
                self.forget(number);
            } else if after > before && self.log_bytes > MAX_LOG_BYTES {
                self.evict_logs();
            }
        }
        self.turns.first().map(|(turn, _)| *turn)
    }

    fn schedule(&mut self, number: u64, turn: Option<Duration>) {
        let Some(slot) = self.slots.get_mut(&number) else { return };
        if let Some(old) = std::mem::replace(&mut slot.turn, turn) {
            self.turns.remove(&(old, number));
        }
        self.turns.extend(turn.map(|turn| (turn, number)));
    }

    fn forget(&mut self, number: u64) {
        self.schedule(number, None);
        let Some(slot) = self.slots.remove(&number) else { return };
        self.log_bytes -= slot.job.log_memory();
        slot.job.label.map(|label| self.by_id.remove(&label.id));
    }

    /// Frees a quarter of the budget at once, so that this search stays rare.
    fn evict_logs(&mut self) {
        for Slot { job, .. } in self.slots.values_mut().map(Box::as_mut) {
            if self.log_bytes <= MAX_LOG_BYTES / 4 * 3 {
                return;
            }
            self.log_bytes -= job.log_memory();
            job.evict_log();
            self.log_bytes += job.log_memory();
        }
    }
}

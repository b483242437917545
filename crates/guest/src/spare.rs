//! The next job's child, forked ahead of time.
//!
//! There is one only while the workload has no process, so nothing can see, stop or crowd it.

use std::io;
use std::time::Duration;

use crate::child::{Child, Work};

/// How long the sandbox must stay empty before a spare is made. A host that wants anything at once
/// has asked by then.
const DELAY: Duration = Duration::from_micros(500);
/// The same after the first job, which is often the only one.
const FIRST_DELAY: Duration = Duration::from_millis(20);
/// How long a spare waits in a sandbox that has been used. One in a pool waits for ever.
const PATIENCE: Duration = Duration::from_secs(2);

enum State {
    /// Until the sandbox is empty again.
    Busy,
    Due(Duration),
    Ready(Child, Option<Duration>),
    /// Until the next job.
    Unwanted,
}

pub(crate) struct Spare {
    state: State,
    jobs: u64,
}

impl Spare {
    pub(crate) fn new() -> Self {
        Self { state: State::Due(Duration::ZERO), jobs: 0 }
    }

    pub(crate) fn pid(&self) -> Option<i32> {
        if let State::Ready(child, _) = &self.state { Some(child.pid) } else { None }
    }

    /// A job is starting. Returns the spare, at `work`, if there is one and it suits.
    pub(crate) fn assign(&mut self, work: &Work) -> Option<Child> {
        self.jobs += 1;
        match std::mem::replace(&mut self.state, State::Busy) {
            State::Ready(child, _) => child.assign(work),
            _ => None,
        }
    }

    /// The workload's settings have changed, and a spare has the old ones.
    pub(crate) fn discard(&mut self) {
        if self.pid().is_some()
            && let State::Ready(child, _) = std::mem::replace(&mut self.state, State::Unwanted)
        {
            child.dismiss();
        }
    }

    /// Another would only die as this one did.
    pub(crate) fn died(&mut self) {
        self.state = State::Unwanted;
    }

    pub(crate) fn sandbox_is_empty(&mut self, now: Duration) {
        if matches!(self.state, State::Busy) {
            self.state = State::Due(now + if self.jobs > 1 { DELAY } else { FIRST_DELAY });
        }
    }

    /// Makes or dismisses the spare if it is time, and returns when that will next be.
    pub(crate) fn advance(
        &mut self,
        now: Duration,
        fork: impl FnOnce() -> io::Result<Child>,
    ) -> Option<Duration> {
        if self.deadline()? <= now {
            match std::mem::replace(&mut self.state, State::Unwanted) {
                State::Ready(child, _) => child.dismiss(),
                _ => {
                    self.state =
                        State::Ready(fork().ok()?, (self.jobs > 0).then_some(now + PATIENCE))
                }
            }
        }
        self.deadline()
    }

    fn deadline(&self) -> Option<Duration> {
        match self.state {
            State::Due(due) => Some(due),
            State::Ready(_, expiry) => expiry,
            State::Busy | State::Unwanted => None,
        }
    }
}

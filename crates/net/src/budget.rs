//! What keeps one sandbox from taking the host's, or its neighbours', share of the network.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::lock;

/// The most connections that a sandbox has open in each direction.
pub(crate) const MAX_OPEN: usize = 1024;
/// A closed connection holds one of the host's 28,000 ports for a minute. These leave it some.
pub(crate) const PER_SECOND: u32 = 200;
const BURST: u32 = 10_000;
/// A wait after each refusal, which bounds what a flood costs us.
pub(crate) const REST: Duration = Duration::from_millis(1);

/// Two sockets, and two more on the way to a proxy that speaks TLS.
const DESCRIPTORS_EACH: u64 = 4;

static OPEN_IN_PROCESS: AtomicUsize = AtomicUsize::new(0);

/// How many connections this process can hold, and still have a quarter of its descriptors.
static ROOM: LazyLock<usize> =
    LazyLock::new(|| (raise_descriptor_limit() / 4 * 3 / DESCRIPTORS_EACH) as usize);

/// Lets this process open as many files as its hard limit allows, and returns how many that is.
pub fn raise_descriptor_limit() -> u64 {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(u64::MAX).min(1 << 20);
    let current = current.unwrap_or(u64::MAX);
    let raised = Rlimit { current: Some(wanted.max(current)), maximum };
    setrlimit(Resource::Nofile, raised).map_or(current, |()| wanted)
}

/// The connections that one sandbox has in one direction.
#[derive(Clone, Default)]
pub(crate) struct Share(Arc<AtomicUsize>);

/// The right to one connection.
pub(crate) struct Ticket(Share);

impl Share {
    /// No sandbox gets more than is left for the others, so a newcomer always finds room.
    pub(crate) fn take(&self) -> Option<Ticket> {
        let held = self.0.fetch_add(1, Relaxed);
        let free = ROOM.saturating_sub(OPEN_IN_PROCESS.fetch_add(1, Relaxed));
        Some(Ticket(self.clone())).filter(|_| held < MAX_OPEN.min(free))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
        OPEN_IN_PROCESS.fetch_sub(1, Relaxed);
    }
}

/// A limit on how often something happens.
pub(crate) struct Pace {
    /// When all that has happened so far will have been paid for.
    settled: Instant,
}

impl Pace {
    pub(crate) fn new() -> Self {
        Self { settled: Instant::now() }
    }

    pub(crate) fn admit(&mut self) -> bool {
        let (now, cost) = (Instant::now(), Duration::from_secs(1) / PER_SECOND);
        let settled = self.settled.max(now) + cost;
        let is_admitted = settled <= now + cost * BURST;
        if is_admitted {
            self.settled = settled;
        }
        is_admitted
    }
}

/// Lets a flood of refusals into the audit log once a second, so that it pushes nothing out.
#[derive(Default)]
pub(crate) struct Refusals {
    last_told: Option<Instant>,
    untold: u64,
}

impl Refusals {
    /// `reason`, with the number that were passed over, if it is time for a line.
    pub(crate) fn count(&mut self, reason: String) -> Option<String> {
        if self.last_told.is_some_and(|then| then.elapsed() < Duration::from_secs(1)) {
            self.untold += 1;
            return None;
        }
        self.last_told = Some(Instant::now());
        Some(match std::mem::take(&mut self.untold) {
            0 => reason,
            untold => format!("{reason} ({untold} more were refused since the last line)"),
        })
    }
}

/// Whether a sandbox's connections, in or out, are in use.
#[derive(Clone, Default)]
pub struct Traffic {
    /// How many are, and when the last ended.
    in_use: Arc<Mutex<(usize, Option<Instant>)>>,
    /// Those to all of its ports together.
    pub(crate) visits: Share,
}

/// One use, until it is dropped.
pub(crate) struct Busy(Traffic);

impl Traffic {
    pub(crate) fn begin(&self) -> Busy {
        lock(&self.in_use).0 += 1;
        Busy(self.clone())
    }

    /// For how long none has been open.
    pub fn quiet(&self) -> Duration {
        match *lock(&self.in_use) {
            (0, last) => last.map_or(Duration::MAX, |last| last.elapsed()),
            _ => Duration::ZERO,
        }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let (open, last) = &mut *lock(&self.0.in_use);
        (*open, *last) = (*open - 1, Some(Instant::now()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn greedy_sandboxes_leave_room_for_the_next() {
        let fill = |share: Share| Vec::from_iter(std::iter::from_fn(|| share.take()));
        let held = [(); 5].map(|()| fill(Share::default()));
        assert!(held.iter().all(|it| (1..=MAX_OPEN).contains(&it.len())));
    }

    #[test]
    fn a_burst_passes_and_a_flood_does_not() {
        let mut pace = Pace::new();
        assert!((0..BURST).all(|_| pace.admit()));
        assert!(!(0..BURST).all(|_| pace.admit()));
    }
}

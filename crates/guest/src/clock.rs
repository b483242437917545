use std::time::{Duration, Instant};

/// The time for which the sandbox has run, not counting pauses.
pub(crate) struct Clock {
    banked: Duration,
    running_since: Option<Instant>,
}

impl Clock {
    pub(crate) fn start() -> Self {
        Self { banked: Duration::ZERO, running_since: Some(Instant::now()) }
    }

    pub(crate) fn now(&self) -> Duration {
        self.banked + self.running_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub(crate) fn set_running(&mut self, running: bool) {
        self.banked = self.now();
        self.running_since = running.then(Instant::now);
    }
}

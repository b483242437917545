//! The sweeper: a sandbox's time to live, and its limit on idleness.

use std::time::Duration;

use pinfold_core::units::{format_duration, now_ms};
use pinfold_core::{Activity, Feature, Lifetime, OnTimeout, Result, State};
use tokio::time::{Instant, timeout};

use super::{PATIENCE, Ward};
use crate::Notice;

/// Timers stand still while a laptop sleeps, so the clock is read at least this often.
const LONGEST_NAP: Duration = Duration::from_secs(60);
/// How often a stopped sandbox is looked for, and a failure tried again.
const RETRY: Duration = Duration::from_secs(1);
/// Less than a hundredth of a core is only timers ticking over.
const CPU_SHARE: u64 = 100;
/// CPU time is counted in steps of 10 ms, and one step proves nothing.
const MIN_CPU_MS: u64 = 20;

pub(super) struct Idleness {
    last_active: Instant,
    last_look: Instant,
    /// A time, and the CPU time by then, from which use is measured.
    baseline: (Instant, u64),
}

impl Idleness {
    pub(super) fn new() -> Self {
        let now = Instant::now();
        Self { last_active: now, last_look: now, baseline: (now, 0) }
    }

    /// A guest that does not answer is given the benefit of the doubt.
    fn observe(&mut self, activity: Option<Activity>, traffic_quiet: Duration) {
        let now = Instant::now();
        let (then, cpu_then) = self.baseline;
        let cpu_ms = activity.map_or(cpu_then, |it| it.cpu_ms);
        let share = (now - then).as_millis() as u64 / CPU_SHARE;
        let is_working = cpu_ms.saturating_sub(cpu_then) >= share.max(MIN_CPU_MS);
        // Under a short limit, light work needs several looks to add up to something.
        if is_working || share >= MIN_CPU_MS {
            self.baseline = (now, cpu_ms);
        }
        let quiet = activity.filter(|it| !it.paused && !is_working).map(|it| it.quiet);
        let quiet = quiet.unwrap_or_default();
        self.last_look = now;
        self.last_active = now - quiet.min(traffic_quiet).min(now - self.last_active);
    }

    fn until_due(&self, limit: Duration) -> Duration {
        let interval = (limit / 4).clamp(Duration::from_millis(100), LONGEST_NAP);
        let until_sample = interval.saturating_sub(self.last_look.elapsed());
        until_sample.min(limit.saturating_sub(self.last_active.elapsed()))
    }
}

impl Ward {
    pub(super) fn deadline_ms(&self) -> Option<u64> {
        self.state.deadline_ms(&self.info)
    }

    fn idle_limit(&self) -> Option<Duration> {
        self.info.spec.idle_limit().filter(|_| self.run.is_some())
    }

    pub(super) fn is_overdue(&self) -> bool {
        self.deadline_ms().is_some_and(|deadline| deadline <= now_ms())
    }

    pub(super) fn until_sweep(&self) -> Duration {
        let until = |ms: u64| ms.checked_sub(now_ms()).map(Duration::from_millis);
        let overdue =
            if self.info.state == State::Paused && self.pauses() { LONGEST_NAP } else { RETRY };
        let ttl = self.deadline_ms().map(|deadline| until(deadline).unwrap_or(overdue));
        let awake = until(self.state.awake_until_ms).unwrap_or_default();
        let idle = self.idle_limit().map(|limit| self.idleness.until_due(limit).max(awake));
        let longest = if self.run.is_some() { LONGEST_NAP } else { RETRY };
        ttl.into_iter().chain(idle).fold(longest, Duration::min)
    }

    fn pauses(&self) -> bool {
        self.info.spec.on_timeout == OnTimeout::Pause
    }

    /// Whether its time is up, and that leaves something to do.
    pub(super) fn is_due(&self) -> bool {
        self.is_overdue() && (self.run.is_some() || self.info.spec.on_timeout == OnTimeout::Destroy)
    }

    pub(super) async fn sweep(&mut self) {
        if self.is_due() {
            return self.expire("its time to live was over".into()).await;
        }
        let is_due = |limit: &Duration| self.idleness.until_due(*limit).is_zero();
        let Some(limit) = self.idle_limit().filter(is_due) else { return };
        let shared = self.sandbox.shared.clone();
        let asking = async { shared.outpost()?.activity(&shared.id).await };
        let activity = timeout(PATIENCE, asking).await.ok().and_then(Result::ok);
        self.idleness.observe(activity, self.traffic.quiet());
        if self.idleness.last_active.elapsed() >= limit && self.state.awake_until_ms <= now_ms() {
            self.idleness.last_active = Instant::now();
            self.expire(format!("it was idle for {}", format_duration(limit))).await;
        }
    }

    /// Whatever fails here is tried again at the next sweep.
    async fn expire(&mut self, reason: String) {
        let shared = self.sandbox.shared.clone();
        let (provider, mut action) = (&shared.backend.provider, self.info.spec.on_timeout);
        if self.info.spec.lifetime == Lifetime::Tied && self.state.timed_out.is_none() {
            if action != OnTimeout::Pause {
                let _ = shared.timed_out.set(self.sandbox.audit(0).await.unwrap_or_default());
            }
            shared.client.tell(&Notice::TimedOut(shared.id.clone(), reason.clone()));
        }
        if self.state.timed_out.is_none() {
            self.state.timed_out = Some(reason);
            // Even on a full disk it must end.
            let _ = self.desk.store(&self.state);
        }
        let done = match action {
            OnTimeout::Stop => provider.stop(&shared.id).await,
            OnTimeout::Pause => match provider.pause(&shared.id).await {
                // A workload that keeps its guest from obeying must not gain time by that.
                Err(_) if !provider.capabilities().meets(Feature::ProtectedGuest) => {
                    action = OnTimeout::Stop;
                    provider.stop(&shared.id).await
                }
                paused => paused,
            },
            OnTimeout::Destroy => self.sandbox.destroy().await,
        };
        match (done, action) {
            (Ok(()), OnTimeout::Pause) => self.info.state = State::Paused,
            (Ok(()), _) => (self.run, self.info.state) = (None, State::Stopped),
            (Err(_), _) => {}
        }
    }

    /// A sandbox that comes back after its time is up gets its whole time to live again.
    pub(super) fn renew(&mut self) -> Result<()> {
        let ttl = self.info.spec.ttl_ms.filter(|_| self.is_overdue());
        let fresh = ttl.map(|ttl| now_ms().saturating_add(ttl));
        if self.info.state == State::Paused {
            self.info.state = State::Running;
        }
        self.idleness.last_active = Instant::now();
        self.change(|state| {
            state.deadline_ms = fresh.or(state.deadline_ms);
            state.timed_out = None;
        })
    }

    pub(super) fn extend(&mut self, by_ms: u64) -> Result<()> {
        let later = |from: u64| from.max(now_ms()).saturating_add(by_ms);
        let deadline_ms = self.deadline_ms().map(later);
        self.change(|state| {
            state.deadline_ms = deadline_ms;
            state.awake_until_ms = state.awake_until_ms.max(later(0));
        })
    }
}

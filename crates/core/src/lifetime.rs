use std::time::Duration;

use crate::text::keywords;
use crate::{Feature, Spec};

keywords! {
    /// How long a sandbox lives.
    #[derive(Default)]
    Lifetime, "lifetime" {
        /// Until its handle is dropped or the process that made it dies.
        #[default]
        Tied = "tied",
        /// Until it is removed.
        Detached = "detached",
    }
}

keywords! {
    /// What happens to a sandbox whose time is up, or that has been idle too long.
    #[derive(Default)]
    OnTimeout, "action" {
        /// Its processes end. Its files stay, unless it is tied and they would go with its owner.
        #[default]
        Stop = "stop",
        /// It is frozen.
        Pause = "pause",
        /// It is removed with its files.
        Destroy = "destroy",
    }
}

fn millis(duration: Duration) -> u64 {
    duration.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
}

impl Spec {
    /// How long a detached sandbox may be idle, unless its spec says otherwise.
    pub const DEFAULT_IDLE: Duration = Duration::from_secs(15 * 60);

    /// Lets the sandbox outlive its handle and this process.
    pub fn detached(self) -> Self {
        Self { lifetime: Lifetime::Detached, ..self }
    }

    /// Makes it time out this long after its creation, busy or not.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl_ms: Some(millis(ttl)), ..self }
    }

    /// Makes it time out after this long with no command, connection or CPU use. Zero is never.
    pub fn idle(self, idle: Duration) -> Self {
        Self { idle_ms: Some(millis(idle)), ..self }
    }

    /// Sets what happens when it times out.
    pub fn on_timeout(self, on_timeout: OnTimeout) -> Self {
        Self { on_timeout, ..self }
    }

    /// How long it may be idle, with the default filled in.
    pub fn idle_limit(&self) -> Option<Duration> {
        let default = (self.lifetime == Lifetime::Detached).then_some(Self::DEFAULT_IDLE);
        self.idle_ms.map(Duration::from_millis).or(default).filter(|limit| !limit.is_zero())
    }

    pub(crate) fn timeout_demands(&self) -> impl Iterator<Item = Feature> + use<> {
        let is_named = self.ttl_ms.is_some()
            || self.idle_ms.is_some_and(|idle| idle > 0)
            || self.on_timeout != OnTimeout::default();
        let pause = (self.on_timeout == OnTimeout::Pause).then_some(Feature::Pause);
        is_named.then_some(Feature::Timeout).into_iter().chain(pause)
    }
}

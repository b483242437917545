//! Ending a command from outside, where the workload can keep the guest from doing so.

use std::pin::pin;
use std::time::{Duration, Instant};

use pinfold_core::{Exit, Feature, Outcome, Result};

use crate::sandbox::Shared;

/// How long a guest may keep its caller waiting after a timeout.
const GRACE: Duration = Duration::from_secs(20);
const STEP: Duration = Duration::from_secs(1);

/// The host's own count of a command's timeout.
pub(crate) struct Backstop {
    began: Instant,
    timeout: Duration,
    /// Only waiting counts, or a slow reader would be taken for a disobedient guest.
    waited: Duration,
}

impl Backstop {
    pub(crate) fn new(sandbox: &Shared, timeout: Option<Duration>) -> Option<Self> {
        let is_needed = !sandbox.backend.provider.capabilities().meets(Feature::ProtectedGuest);
        let timeout = timeout.filter(|_| is_needed && sandbox.outpost().is_ok())?;
        Some(Self { began: Instant::now(), timeout, waited: Duration::ZERO })
    }

    /// Waits for the guest. If that is long overdue, it stops the sandbox, and gives the command's end.
    pub(crate) async fn wait<T>(
        &mut self,
        sandbox: &Shared,
        answer: impl Future<Output = T>,
    ) -> Result<Result<T, Exit>> {
        let mut answer = pin!(answer);
        while self.waited < GRACE {
            let asked = Instant::now();
            let answered = tokio::time::timeout(STEP, &mut answer).await;
            if self.began.elapsed() > self.timeout {
                // A guest does not count the time for which the host keeps it still.
                let is_overdue = sandbox.outpost()?.undisturbed_for(&sandbox.id) > self.timeout;
                self.waited =
                    if is_overdue { self.waited + asked.elapsed() } else { Duration::ZERO };
            }
            if let Ok(answer) = answered {
                return Ok(Ok(answer));
            }
        }
        sandbox.backend.provider.stop(&sandbox.id).await?;
        Ok(Err(Exit { outcome: Outcome::TimedOut, duration: self.began.elapsed() }))
    }
}

//! The owner's hold on a tied sandbox.

use pinfold_core::{Lease, Remains, Result, async_trait};
use pinfold_link::Link;
use pinfold_native_plan::Keep;
use rustix::process::Signal;
use tokio::time::timeout;

use crate::dialer::Dialer;
use crate::enclosed::flush;
use crate::launcher::Warden;
use crate::lifecycle::PATIENCE;

pub(crate) struct Tie {
    pub(crate) link: Link,
    pub(crate) warden: Warden,
    pub(crate) keep: Keep,
    pub(crate) dialer: Dialer,
    /// Whether the guest is behind a second boundary, where its word is only the workload's.
    pub(crate) is_enclosed: bool,
    /// Whether the sandbox may hold writes in memory that the host is to get.
    pub(crate) must_flush: bool,
}

#[async_trait]
impl Lease for Tie {
    async fn release(mut self: Box<Self>) -> Result<Remains> {
        if self.is_enclosed {
            let link = async { Ok(self.link.clone()) };
            if !(self.must_flush && flush(link, &self.warden.process).await) {
                self.warden.process.signal(Signal::TERM);
            }
        } else if matches!(timeout(PATIENCE, self.link.shut_down()).await, Ok(Ok(()))) {
            // The guest is exiting, and the warden will notice.
            self.warden.disown();
            if self.keep == Keep::Nothing {
                return Ok(Remains::Gone);
            }
        } else {
            self.warden.process.signal(Signal::TERM);
        }
        self.warden.process.ended().await;
        let kept = self.keep != Keep::Nothing && self.dialer.home.has(&self.dialer.id);
        Ok(if kept { Remains::Kept } else { Remains::Gone })
    }
}

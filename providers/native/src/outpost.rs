//! The way in for the gateway, previews and timeouts.

use std::net::TcpStream;
use std::path::PathBuf;

use pinfold_core::{Activity, Capture, Outpost, Result, SandboxId, async_trait};
use pinfold_native_plan::layout::DESK;

use crate::{Native, network};

#[async_trait]
impl Outpost for Native {
    fn desk(&self, id: &SandboxId) -> PathBuf {
        self.home.dir(id).join(DESK)
    }

    async fn capture(&self, id: &SandboxId) -> Result<Box<dyn Capture>> {
        Ok(Box::new(network::capture(self.reach(id).await?).await?))
    }

    async fn dial(&self, id: &SandboxId, port: u16) -> Result<TcpStream> {
        network::dial(self.reach(id).await?, port).await
    }

    async fn activity(&self, id: &SandboxId) -> Result<Activity> {
        self.link(id).await?.activity().await
    }

    async fn missed_a_network(&self, id: &SandboxId) -> Result<bool> {
        Ok(self.link(id).await?.unrouted().await? > 0)
    }

    async fn ended(&self, id: &SandboxId) {
        if let Ok(mut guest) = self.reach(id).await {
            let _ = tokio::io::copy(&mut guest, &mut tokio::io::sink()).await;
        }
    }
}

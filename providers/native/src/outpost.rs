//! The way in for the gateway, previews and timeouts.

use std::net::TcpStream;
use std::path::PathBuf;
use std::time::Duration;

use pinfold_core::{Activity, Capture, Error, Outpost, Result, SandboxId, async_trait};
use pinfold_native_plan::Call;
use pinfold_native_plan::layout::{DESK, PORTER, SOCKET};
use tokio::time::timeout;

use crate::Native;
use crate::enclosed::in_time;
use crate::lifecycle::PATIENCE;
use crate::network::{self, Lender};

#[async_trait]
impl Outpost for Native {
    fn desk(&self, id: &SandboxId) -> PathBuf {
        self.home.dir(id).join(DESK)
    }

    async fn capture(&self, id: &SandboxId) -> Result<Box<dyn Capture>> {
        if self.engine.is_none() {
            return Ok(Box::new(
                network::capture(Lender::greet(self.reach(id).await?).await?).await?,
            ));
        }
        // What is sent inside comes out in the porter's namespace, and is captured there.
        let captured = network::capture(Lender::Porter(self, id)).await?;
        in_time(self.call(id, &Call::Capture)).await?;
        Ok(Box::new(captured))
    }

    async fn dial(&self, id: &SandboxId, port: u16) -> Result<TcpStream> {
        if port == pinfold_capture::PORT {
            return Err(Error::invalid(format!("a sandbox's port {port} belongs to its gateway")));
        }
        if self.engine.is_none() {
            return network::dial(Lender::greet(self.reach(id).await?).await?, port).await;
        }
        let [stream] = network::exactly(in_time(self.call(id, &Call::Dial(port))).await?.0)?;
        Ok(stream.into())
    }

    async fn activity(&self, id: &SandboxId) -> Result<Activity> {
        self.link(id).await?.activity().await
    }

    fn undisturbed_for(&self, id: &SandboxId) -> Duration {
        self.since_standstill(id)
    }

    async fn missed_a_network(&self, id: &SandboxId) -> Result<bool> {
        let asking = async { self.link(id).await?.unrouted().await };
        Ok(timeout(PATIENCE, asking).await.unwrap_or(Ok(0))? > 0)
    }

    async fn ended(&self, id: &SandboxId) {
        // A guest behind a second boundary could hang up while its sandbox lives on.
        let socket = if self.engine.is_some() { PORTER } else { SOCKET };
        if let Ok(mut stream) = self.dialer(id).reach(socket).await {
            let _ = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await;
        }
    }
}

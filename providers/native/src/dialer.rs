//! Reaching a sandbox's sockets, and saying why when that fails.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use pinfold_core::{Error, ErrorKind, Result, SandboxId, async_trait};
use pinfold_link::{Dial, Link, Transport};
use pinfold_native_plan::layout::SOCKET;
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep};

use crate::Native;
use crate::home::{Entry, Home, missing};
use crate::lifecycle::PATIENCE;

impl Native {
    pub(crate) fn dialer(&self, id: &SandboxId) -> Dialer {
        Dialer { home: self.home.clone(), id: id.clone() }
    }

    pub(crate) async fn link(&self, id: &SandboxId) -> Result<Link> {
        Link::connect(self.dialer(id)).await
    }

    pub(crate) async fn reach(&self, id: &SandboxId) -> Result<UnixStream> {
        self.dialer(id).reach(SOCKET).await
    }
}

pub(crate) fn transport(stream: UnixStream) -> Transport {
    let (reader, writer) = stream.into_split();
    Transport { reader: Box::new(reader), writer: Box::new(writer) }
}

#[derive(Clone)]
pub(crate) struct Dialer {
    pub(crate) home: Arc<Home>,
    pub(crate) id: SandboxId,
}

#[async_trait]
impl Dial for Dialer {
    async fn dial(&self) -> Result<Transport> {
        self.reach(SOCKET).await.map(transport)
    }
}

impl Dialer {
    pub(crate) async fn reach(&self, socket: &str) -> Result<UnixStream> {
        let Self { home, id } = self;
        let deadline = Instant::now() + PATIENCE;
        loop {
            let error: io::Error = match home.connect(id, socket).await {
                Ok(stream) => return Ok(stream),
                Err(error) => error,
            };
            let entry =
                home.entry(id)?.filter(|entry| entry.holder.is_some() || !entry.encoded.is_empty());
            let wrong_state =
                |state| Error::new(ErrorKind::WrongState, format!("the sandbox `{id}` {state}"));
            let start = format!("`pinfold start {id}` starts it on the files that it had");
            return Err(match entry.ok_or_else(|| missing(id))? {
                Entry { holder: Some(_), .. } if Instant::now() < deadline => {
                    sleep(Duration::from_millis(1)).await;
                    continue;
                }
                Entry { holder: Some(_), .. } => wrong_state("does not answer").with_cause(error),
                Entry { asleep: true, .. } => wrong_state("is paused")
                    .with_hint(format!("resume it with `pinfold resume {id}`")),
                Entry { stopped: true, .. } => wrong_state("is stopped").with_hint(start),
                Entry { .. } => wrong_state("was lost").with_kind(ErrorKind::Lost).with_hint(start),
            });
        }
    }
}

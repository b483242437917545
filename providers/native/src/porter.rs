//! Calls on the porter of a sandbox that has a second boundary.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use pinfold_core::{Context, Result, SandboxId};
use pinfold_native_plan::Call;
use pinfold_native_plan::layout::PORTER;
use pinfold_wire::{passing, record};
use tokio::io::AsyncWriteExt;

use crate::Native;

impl Native {
    /// Returns the descriptors that came with the answer, and the connection.
    pub(crate) async fn call(
        &self,
        id: &SandboxId,
        call: &Call,
    ) -> Result<(Vec<OwnedFd>, UnixStream)> {
        const FAILURE: &str = "the link to the sandbox broke";
        let mut stream = self.dialer(id).reach(PORTER).await?;
        stream.write_all(&record::to_bytes(call)).await.context(FAILURE)?;
        stream.readable().await.context(FAILURE)?;
        // An answer is small, and comes in one piece.
        let stream = stream.into_std().context(FAILURE)?;
        stream.set_nonblocking(false).context(FAILURE)?;
        let (answer, fds) = passing::receive::<Result<()>>(&stream).context(FAILURE)?;
        answer.map(|()| (fds.rest(), stream))
    }
}

//! The part of the contract that keeps processes, where [`Still`](crate::Still) keeps files.

use async_trait::async_trait;

use crate::{Digest, Result, SandboxId, Spec};

/// What memory is saved for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Forks, which start at once. It holds the changes to `cow` mounts too.
    Fork,
    /// A snapshot, which must survive a power cut.
    Snapshot,
}

/// A sandbox's memory. It is thrown away unless it is kept.
pub trait SavedMemory: Send + Sync {
    /// Keeps it for as long as `image` is stored, which must hold the files that go with it.
    fn keep(self: Box<Self>, image: &Digest) -> Result<()>;
}

/// A provider's saved memory. Only the provider that saved it can use it.
#[async_trait]
pub trait Memories: Send + Sync {
    /// The spec of the sandbox whose memory is kept with `image`, if there is any.
    fn saved_with(&self, image: &Digest) -> Result<Option<Spec>>;

    /// Removes what is kept with `image`. Sandboxes that started from it run on.
    async fn forget(&self, image: &Digest) -> Result<()>;

    /// Removes what is kept with images that are gone. With `caches`, also what can be made again.
    async fn sweep(&self, caches: bool) -> Result<()>;

    /// Pauses a detached sandbox, saves its memory, and ends its processes on the host.
    /// [`Provider::resume`](crate::Provider::resume) brings them back, and a stop discards them.
    async fn pause_to_disk(&self, id: &SandboxId) -> Result<()>;

    /// Whether it is paused in that way.
    fn is_on_disk(&self, id: &SandboxId) -> bool;
}

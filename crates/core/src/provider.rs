use std::sync::Arc;

use async_trait::async_trait;

use crate::{
    Capabilities, Check, Connection, Error, ErrorKind, LayerCache, Memories, Outpost, Result,
    SandboxId, SandboxInfo, Spec, State, Stats, Still, Volumes,
};

/// A sandbox that is ready for commands.
pub struct Created {
    /// The way in.
    pub connection: Arc<dyn Connection>,
    /// The owner's hold on a tied sandbox.
    pub lease: Option<Box<dyn Lease>>,
}

/// What is left of a tied sandbox after its owner let go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remains {
    /// Nothing.
    Gone,
    /// Its files, as [`Spec::keep_changes`] asked.
    Kept,
}

/// The owner's hold on a tied sandbox. Dropping it ends the sandbox.
#[async_trait]
pub trait Lease: Send + Sync {
    /// Ends the sandbox, and returns once none of its code can run. Clean-up may go on afterwards.
    async fn release(self: Box<Self>) -> Result<Remains>;
}

/// A way to get sandboxes.
///
/// The client validates each request and checks it against [`Provider::capabilities`] first, so a
/// provider never sees an option that it did not declare.
#[async_trait]
pub trait Provider: Send + Sync {
    /// What it can do for this caller on this machine. Starts nothing and costs nothing.
    fn capabilities(&self) -> &Capabilities;

    /// Finds out by trying whether it works here.
    async fn check(&self) -> Vec<Check>;

    /// A create is about to follow. Begins, without waiting, what it would need whatever its spec.
    fn prepare(&self) {}

    /// Says what is too scarce just now for a start, which then waits in the queue. `is_new` is
    /// false for a sandbox that has its files already.
    async fn shortage(&self, _spec: &Spec, _is_new: bool) -> Result<Option<String>> {
        Ok(None)
    }

    /// The sandboxes that have processes, and so count against a ceiling.
    async fn active(&self) -> Result<Vec<SandboxId>> {
        let all = self.list().await?.into_iter();
        Ok(all
            .filter(|it| !matches!(it.state, State::Stopped | State::Lost))
            .map(|it| it.id)
            .collect())
    }

    /// Makes a sandbox under `id`.
    ///
    /// A known `id` makes nothing: with the same spec this connects, and with another it is a
    /// conflict. So a request whose reply was lost is safe to repeat.
    async fn create(&self, id: &SandboxId, spec: &Spec) -> Result<Created>;

    /// Finds the sandbox whose id, or else whose name, is `reference`.
    async fn resolve(&self, reference: &SandboxId) -> Result<Option<SandboxId>>;

    /// Opens a way into a running or paused sandbox.
    async fn connect(&self, id: &SandboxId) -> Result<Arc<dyn Connection>>;

    /// Describes a sandbox.
    async fn inspect(&self, id: &SandboxId) -> Result<SandboxInfo>;

    /// Describes all of the caller's sandboxes.
    async fn list(&self) -> Result<Vec<SandboxInfo>>;

    /// Removes a sandbox, in any state, with all that it holds. One that is gone is no error.
    async fn destroy(&self, id: &SandboxId) -> Result<()>;

    /// Measures what a sandbox is using.
    async fn stats(&self, _id: &SandboxId) -> Result<Stats> {
        Err(unsupported("measure"))
    }

    /// Freezes a sandbox. Needs [`Feature::Pause`](crate::Feature::Pause).
    async fn pause(&self, _id: &SandboxId) -> Result<()> {
        Err(unsupported("pause"))
    }

    /// Thaws a sandbox. Needs [`Feature::Pause`](crate::Feature::Pause).
    async fn resume(&self, _id: &SandboxId) -> Result<()> {
        Err(unsupported("resume"))
    }

    /// Ends a sandbox's processes. A tied one keeps only what would outlive its owner.
    /// Needs [`Feature::Stop`](crate::Feature::Stop).
    async fn stop(&self, _id: &SandboxId) -> Result<()> {
        Err(unsupported("stop"))
    }

    /// Starts a stopped or lost sandbox on its files, detached.
    /// Needs [`Feature::Stop`](crate::Feature::Stop).
    async fn start(&self, _id: &SandboxId) -> Result<()> {
        Err(unsupported("start"))
    }

    /// Keeps a sandbox's files from changing, so that they can be read. Needs
    /// [`Feature::Snapshot`](crate::Feature::Snapshot) or [`Feature::Diff`](crate::Feature::Diff).
    async fn hold_still(&self, _id: &SandboxId) -> Result<Box<dyn Still>> {
        Err(unsupported("read the changes of"))
    }

    /// Present if its images come from the local store. The client then pulls them, and names the
    /// one to use in [`Spec::origin`].
    fn layer_cache(&self) -> Option<&dyn LayerCache> {
        None
    }

    /// Its saved memory. Needs [`Feature::MemorySnapshot`](crate::Feature::MemorySnapshot).
    fn memories(&self) -> Option<&dyn Memories> {
        None
    }

    /// Present if pinfold is to give its sandboxes their network, previews and timeouts.
    fn outpost(&self) -> Option<&dyn Outpost> {
        None
    }

    /// Its volumes. Needs [`Feature::Volume`](crate::Feature::Volume).
    fn volumes(&self) -> Option<&dyn Volumes> {
        None
    }
}

fn unsupported(verb: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("this provider cannot {verb} a sandbox"))
}

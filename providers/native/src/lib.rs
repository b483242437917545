//! pinfold's own sandbox engine: Linux namespaces, cgroups and seccomp, with no daemon.
//!
//! This crate is the client's side. It works out what the host allows, writes a plan, and starts
//! the embedded launcher, which does the rest. Later calls find a sandbox through its directory.

mod cgroups;
mod clerk;
mod diagnose;
mod dialer;
mod enclosed;
mod engine;
mod home;
mod host;
mod images;
mod launcher;
mod layers;
mod lifecycle;
mod memory;
mod network;
mod outpost;
mod plan;
mod porter;
mod process;
mod record;
mod room;
mod scratch;
mod still;
mod subids;
mod tie;
mod volumes;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use pinfold_core::{
    Capabilities, Check, Connection, Created, Feature, LayerCache, Memories, Outpost, Provider,
    Result, SandboxId, SandboxInfo, Spec, Stats, Still, Volumes, async_trait,
};
use pinfold_image::Store;
pub use pinfold_native_plan::{Machine, Monitor};

use crate::clerk::Office;
pub use crate::engine::{Engine, Facts, LOCAL_DIRS, Outfit, Request};
use crate::home::Home;
use crate::host::Host;
pub use crate::host::{DISK_RESERVE, MEMORY_RESERVE};
use crate::launcher::Idle;
pub use crate::launcher::{LAUNCHER, LAUNCHER_DIGEST};

/// The name that this provider goes by.
pub const NAME: &str = "native";

/// The native provider, or with an [`Engine`] one that is built on it.
#[derive(Clone)]
pub struct Native {
    home: Arc<Home>,
    store: Store,
    host: Arc<Host>,
    capabilities: Capabilities,
    engine: Option<Arc<dyn Engine>>,
    idle: Arc<Mutex<Option<Idle>>>,
}

impl Native {
    /// A provider that keeps its sandboxes in `home`, which it makes if need be. Its images come
    /// from the [`Store`] beside that.
    pub fn new(home: impl Into<PathBuf>) -> Result<Self> {
        let (host, home) = (Host::detect(), Home::open(home.into())?);
        Ok(Self {
            store: Store::new(home.store()),
            home: Arc::new(home),
            capabilities: host.capabilities(),
            host: Arc::new(host),
            engine: None,
            idle: Arc::default(),
        })
    }

    /// A provider whose sandboxes `engine` runs. They are kept in the native provider's home,
    /// which lies beside `own_home`.
    pub fn with_engine(own_home: &Path, engine: impl Engine) -> Result<Self> {
        let mut this = Self::new(own_home.with_file_name(NAME))?;
        this.capabilities.offer(Feature::MemorySnapshot, None);
        engine.adapt(&mut this.capabilities);
        Ok(Self { engine: Some(Arc::new(engine)), ..this })
    }

    fn name(&self) -> &'static str {
        self.engine.as_ref().map_or(NAME, |engine| engine.name())
    }

    /// The sandboxes in the home that are this provider's.
    fn own_ids(&self) -> Result<impl Iterator<Item = SandboxId> + Send> {
        Ok(self.home.ids()?.filter(|id| self.home.provider_of(id) == self.name()))
    }

    fn office(&self) -> Office {
        Office { home: self.home.clone(), ids: self.host.ids() }
    }
}

#[async_trait]
impl Provider for Native {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    async fn check(&self) -> Vec<Check> {
        match &self.engine {
            Some(engine) => engine.check(self).await,
            None => diagnose::check(self).await,
        }
    }

    fn prepare(&self) {
        if let Ok(mut idle) = self.idle.lock()
            && idle.is_none()
        {
            *idle = Idle::ahead(&self.home.launcher(), self.host.scope());
        }
    }

    async fn shortage(&self, spec: &Spec, is_new: bool) -> Result<Option<String>> {
        Ok(room::lack_of_memory(spec)?.or(self.lack_of_disk(spec)?.filter(|_| is_new)))
    }

    async fn active(&self) -> Result<Vec<SandboxId>> {
        let is_held =
            |id: &SandboxId| matches!(self.home.entry(id), Ok(Some(it)) if it.holder.is_some());
        Ok(self.own_ids()?.filter(is_held).collect())
    }

    async fn create(&self, id: &SandboxId, spec: &Spec) -> Result<Created> {
        self.create_or_join(id, spec).await
    }

    async fn resolve(&self, reference: &SandboxId) -> Result<Option<SandboxId>> {
        Ok(self.home.resolve(reference).filter(|id| self.home.provider_of(id) == self.name()))
    }

    async fn connect(&self, id: &SandboxId) -> Result<Arc<dyn Connection>> {
        Ok(Arc::new(self.link(id).await?))
    }

    async fn inspect(&self, id: &SandboxId) -> Result<SandboxInfo> {
        self.describe(id).await?.ok_or_else(|| home::missing(id))
    }

    async fn list(&self) -> Result<Vec<SandboxInfo>> {
        let mut sandboxes = Vec::new();
        for id in self.own_ids()? {
            sandboxes.extend(self.describe(&id).await?);
        }
        Ok(sandboxes)
    }

    async fn destroy(&self, id: &SandboxId) -> Result<()> {
        self.end(id, pinfold_native_plan::Keep::Nothing).await
    }

    async fn stats(&self, id: &SandboxId) -> Result<Stats> {
        enclosed::in_time(async { self.link(id).await?.stats().await }).await
    }

    async fn pause(&self, id: &SandboxId) -> Result<()> {
        match self.engine {
            Some(_) if self.is_on_disk(id) => Ok(()),
            Some(_) => self.pause_enclosed(id).await.map(drop),
            None => self.link(id).await?.pause().await,
        }
    }

    async fn resume(&self, id: &SandboxId) -> Result<()> {
        match self.engine {
            Some(_) => self.wake(id).await,
            None => self.link(id).await?.resume().await,
        }
    }

    async fn stop(&self, id: &SandboxId) -> Result<()> {
        self.halt(id).await
    }

    async fn start(&self, id: &SandboxId) -> Result<()> {
        self.restart(id).await
    }

    async fn hold_still(&self, id: &SandboxId) -> Result<Box<dyn Still>> {
        self.hold(id).await
    }

    fn layer_cache(&self) -> Option<&dyn LayerCache> {
        Some(self)
    }

    fn memories(&self) -> Option<&dyn Memories> {
        self.engine.as_ref().map(|_| self as _)
    }

    fn outpost(&self) -> Option<&dyn Outpost> {
        Some(self)
    }

    fn volumes(&self) -> Option<&dyn Volumes> {
        Some(self)
    }
}

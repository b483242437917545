use std::collections::BTreeMap;
use std::env;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use pinfold_core::{
    Capabilities, Check, Error, ErrorKind, Lifetime, Origin, Result, Root, SandboxId, SandboxInfo,
    Spec,
};
use pinfold_image::{Mirror, Progress, Registries, RegistryHost, Store};
use tokio::task::spawn_blocking;

use crate::changes::census;
use crate::notice::Listener;
use crate::queue::{self, Admission};
use crate::registry::{self, Backend, Registry};
use crate::transfer::Observer;
use crate::volumes;
use crate::{Notice, Registration, Sandbox, TransferInfo};

/// The way to all providers and their sandboxes. Clones are cheap and share everything.
#[derive(Clone)]
pub struct Client {
    pub(crate) registry: Arc<Registry>,
    pub(crate) store: Store,
    pub(crate) store_size: Option<u64>,
    pub(crate) registries: Arc<Registries>,
    pub(crate) observer: Option<Observer>,
    /// Absent for the sandboxes of a build, which has waited its turn as a whole.
    pub(crate) admission: Option<Admission>,
    listener: Option<Listener>,
}

/// The settings of a [`Client`].
pub struct ClientBuilder {
    home: Option<PathBuf>,
    entries: Vec<Registration>,
    store_size: Option<u64>,
    registries: Registries,
    observer: Option<Observer>,
    admission: Admission,
    listener: Option<Listener>,
}

impl ClientBuilder {
    /// Sets where state is kept, in place of `PINFOLD_HOME` or the XDG data directory.
    pub fn home(self, home: impl Into<PathBuf>) -> Self {
        Self { home: Some(home.into()), ..self }
    }

    /// Sets the size, in bytes, above which the store evicts what it can get again. The default
    /// is half of the space that it could have.
    pub fn store_size(self, bytes: u64) -> Self {
        Self { store_size: Some(bytes), ..self }
    }

    /// Adds a mirror. Those of a registry are tried in order, and then the registry itself.
    pub fn mirror(mut self, mirror: Mirror) -> Self {
        self.registries.mirrors.push(mirror);
        self
    }

    /// Lets a registry or mirror use plain HTTP, or any certificate.
    pub fn insecure_registry(mut self, host: RegistryHost) -> Self {
        self.registries.insecure.push(host);
        self
    }

    /// Trusts the authorities in a PEM file besides the system's: for registries, proxies and the
    /// hosts of secrets, and inside each sandbox that is detached or has a network.
    pub fn ca_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.registries.ca_file = Some(path.into());
        self
    }

    /// Sets what is told about every pull, push, load and save, first before it does anything.
    /// It is called often and from any thread, and the transfer waits for it.
    pub fn on_progress(
        self,
        observer: impl Fn(&TransferInfo, Progress<'_>) + Send + Sync + 'static,
    ) -> Self {
        Self { observer: Some(Arc::new(observer)), ..self }
    }

    /// Sets what is told of each [`Notice`]. It may be called from any thread.
    pub fn on_notice(self, listener: impl Fn(&Notice) + Send + Sync + 'static) -> Self {
        Self { listener: Some(Arc::new(listener)), ..self }
    }

    /// Makes a start wait while this many of a provider's sandboxes, from any process, are running.
    pub fn max_sandboxes(mut self, ceiling: NonZeroUsize) -> Self {
        self.admission.ceiling = Some(ceiling.get());
        self
    }

    /// Sets how long a start waits for room before it fails. The default is 5 minutes.
    pub fn queue_timeout(mut self, patience: Duration) -> Self {
        self.admission.patience = patience;
        self
    }

    /// Adds a provider.
    pub fn register(mut self, registration: Registration) -> Self {
        self.entries.push(registration);
        self
    }

    /// Makes the client. No provider is touched until it is used.
    pub fn build(self) -> Result<Client> {
        let variable =
            |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let data = || {
            variable("XDG_DATA_HOME")
                .filter(|dir| dir.is_absolute())
                .or_else(|| Some(env::home_dir()?.join(".local/share")))
        };
        let home = self
            .home
            .or_else(|| variable("PINFOLD_HOME"))
            .or_else(|| Some(data()?.join("pinfold")));
        let home = home.and_then(|home| std::path::absolute(home).ok()).ok_or_else(|| {
            Error::new(ErrorKind::Unavailable, "there is no directory to keep state in")
                .with_hint("set PINFOLD_HOME")
        })?;
        Ok(Client {
            store: Store::new(home.join(Store::NAME)),
            store_size: self.store_size,
            registries: Arc::new(self.registries),
            observer: self.observer,
            admission: Some(self.admission),
            listener: self.listener,
            registry: Arc::new(Registry { home, entries: self.entries }),
        })
    }
}

impl Client {
    /// A client with the built-in providers and the default home.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts from the defaults of [`Client::new`].
    pub fn builder() -> ClientBuilder {
        ClientBuilder {
            home: None,
            entries: registry::built_in(),
            store_size: None,
            registries: Registries::default(),
            observer: None,
            admission: Admission::default(),
            listener: None,
        }
    }

    /// Where its state is kept.
    pub fn home(&self) -> &Path {
        &self.registry.home
    }

    /// The names of its providers. The first is the default.
    pub fn providers(&self) -> impl Iterator<Item = &'static str> {
        self.registry.names()
    }

    /// What a provider can do for this user on this machine.
    pub fn capabilities(&self, provider: &str) -> Result<Capabilities> {
        Ok(self.registry.open(provider)?.provider.capabilities().clone())
    }

    /// Finds out by trying whether a provider works here.
    pub async fn check(&self, provider: &str) -> Result<Vec<Check>> {
        Ok(self.registry.open(provider)?.provider.check().await)
    }

    /// Tells the default provider that a create is about to follow, so that it can get a head start
    /// while the caller works out the spec. It needs no runtime.
    pub fn prepare(&self) {
        self.backends().take(1).flatten().for_each(|backend| backend.provider.prepare());
    }

    /// Creates a sandbox, and returns once it is ready for commands. An image that is not in the
    /// store is pulled first. If there is no room, it waits in the queue.
    pub async fn create(&self, spec: Spec) -> Result<Sandbox> {
        spec.volumes.iter().try_for_each(|volume| volumes::check_name(&volume.name))?;
        self.create_as(spec, true).await
    }

    /// Like [`Client::create`], with leave to mount the caches of builds, and with no saved process.
    pub(crate) async fn create_internal(&self, spec: Spec) -> Result<Sandbox> {
        self.create_as(spec, false).await
    }

    async fn create_as(&self, mut spec: Spec, may_resume: bool) -> Result<Sandbox> {
        // Neither is part of what must match when a create is repeated.
        let (id, provider) =
            (spec.id.take().unwrap_or_else(SandboxId::random), spec.provider.take());
        let backend = self.backend(provider.as_deref())?;
        self.registry.admit(&backend, &spec)?;
        spec.origin = Origin::default();
        let setup = self.prepare_care(&mut spec)?;
        self.revive_keeper().await;
        // Held until the provider's record vouches for it.
        let image = match (&spec.root, backend.provider.layer_cache()) {
            (Root::Image(name), Some(_)) => Some(self.images().obtain(name).await?),
            (Root::Snapshot(name), Some(_)) => Some(self.images().open(name)?),
            _ => None,
        };
        spec.origin.image = image.as_ref().map(|image| image.id().clone());
        if let (Some(image), Root::Snapshot(_), true) = (&image, &spec.root, may_resume) {
            self.resume_from(&backend, image, &mut spec)?;
        }
        let counting = census::prepare(&spec).map(spawn_blocking);
        let sandbox = self.launch(&backend, &id, &spec, setup).await?;
        let census = OptionFuture::from(counting).await.and_then(Result::ok).unwrap_or_default();
        let _ = sandbox.shared.census.set(census);
        if spec.lifetime == Lifetime::Detached {
            // Without it an apply is only more wary.
            let _ = sandbox.store_census().await;
        }
        Ok(sandbox)
    }

    /// A handle that does not own the sandbox.
    pub(crate) fn handle(&self, backend: Backend, id: SandboxId) -> Sandbox {
        Sandbox::new(self.clone(), backend, id, None)
    }

    pub(crate) fn tell(&self, notice: &Notice) {
        self.listener.iter().for_each(|listener| listener(notice));
    }

    /// The provider with this name, or the default one.
    pub(crate) fn backend(&self, name: Option<&str>) -> Result<Backend> {
        self.registry.open(name.or(self.providers().next()).unwrap_or_default())
    }

    /// Finds a sandbox by its id or name. The handle does not own it.
    pub async fn get(&self, reference: &str) -> Result<Sandbox> {
        self.find(reference).await?.ok_or_else(|| {
            Error::new(ErrorKind::NotFound, format!("there is no sandbox `{reference}`"))
                .with_hint("`pinfold ls` lists them")
        })
    }

    /// Like [`Client::get`], but a missing sandbox is no error.
    pub async fn find(&self, reference: &str) -> Result<Option<Sandbox>> {
        let reference: SandboxId = reference.parse()?;
        self.revive_keeper().await;
        for backend in self.backends() {
            let backend = backend?;
            let mut id = backend.provider.resolve(&reference).await?;
            if id.is_none() {
                let is_it = |it: &SandboxInfo| {
                    it.id == reference || it.name.as_deref() == Some(reference.as_str())
                };
                let queued = self.queued(&backend).into_iter().find(is_it);
                // It may have left the queue between the two looks.
                id = backend.provider.resolve(&reference).await?.or(queued.map(|it| it.id));
            }
            if let Some(id) = id {
                return Ok(Some(self.handle(backend, id)));
            }
        }
        Ok(None)
    }

    /// Describes every sandbox, oldest first.
    pub async fn list(&self) -> Result<Vec<SandboxInfo>> {
        self.revive_keeper().await;
        let mut sandboxes = Vec::new();
        for backend in self.backends() {
            let backend = backend?;
            let queued = self.queued(&backend).into_iter().map(|info| (info.id.clone(), info));
            let mut all = BTreeMap::from_iter(queued);
            for info in backend.provider.list().await? {
                let waiter = all.get(&info.id);
                let info = queue::merge(info, waiter);
                // One that cannot be read must not hide the others.
                all.insert(info.id.clone(), backend.up_to_date(info.clone()).unwrap_or(info));
            }
            sandboxes.extend(all.into_values());
        }
        sandboxes.sort_by(|a, b| (a.created_ms, &a.id).cmp(&(b.created_ms, &b.id)));
        Ok(sandboxes)
    }

    pub(crate) fn backends(&self) -> impl Iterator<Item = Result<Backend>> {
        self.providers().map(|name| self.registry.open(name))
    }
}

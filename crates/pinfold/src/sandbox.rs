use std::fmt;
use std::sync::{Arc, OnceLock};

use pinfold_core::{
    Attachment, Bytes, Capabilities, Command, CommandId, CommandInfo, Connection, Created, Error,
    ErrorKind, Event, Feature, Lease, Lifetime, Remains, Result, SandboxId, SandboxInfo, Spec,
    State, Stats,
};
use tokio::sync::OnceCell;

use crate::backstop::Backstop;
use crate::changes::census::Census;
use crate::registry::Backend;
use crate::ward::desk;
use crate::{Client, Decision, Output, Process, ProcessHandle, queue};

/// A sandbox. If it is tied, the handle that created it owns it, and dropping that ends it.
///
/// Every method takes `&self`, so share it between tasks in an `Arc`.
pub struct Sandbox {
    pub(crate) shared: Arc<Shared>,
    lease: Option<Box<dyn Lease>>,
}

/// What a sandbox's processes need of it, without keeping it alive.
pub(crate) struct Shared {
    pub(crate) client: Client,
    pub(crate) backend: Backend,
    pub(crate) id: SandboxId,
    /// Empty, unless this handle created it.
    pub(crate) census: OnceLock<Census>,
    /// Set by a ward in this process, just before it ends the sandbox: the audit log, which may
    /// go with it.
    pub(crate) timed_out: Arc<OnceLock<Vec<Decision>>>,
    connection: OnceCell<Arc<dyn Connection>>,
}

impl Shared {
    pub(crate) fn require(&self, features: impl IntoIterator<Item = Feature>) -> Result<()> {
        self.client.registry.require(&self.backend, features)
    }

    pub(crate) async fn connection(&self) -> Result<&dyn Connection> {
        let connect =
            async || self.backend.provider.connect(&self.id).await.map_err(|it| self.explain(it));
        Ok(&**self.connection.get_or_try_init(connect).await?)
    }

    /// Adds what its provider does not know to an error that says that it is not running.
    pub(crate) fn explain(&self, error: Error) -> Error {
        if self.queued().is_some() {
            return Error::new(ErrorKind::WrongState, format!("`{}` has not started yet", self.id))
                .with_cause("it is queued until there is room");
        }
        let state = self.outpost().and_then(|it| desk::State::read(&it.desk(&self.id)));
        match state.ok().and_then(|state| state.timed_out) {
            Some(reason) if error.kind() == ErrorKind::WrongState => {
                error.with_cause(format!("it timed out, as {reason}"))
            }
            _ => error,
        }
    }

    fn queued(&self) -> Option<SandboxInfo> {
        self.client.queued(&self.backend).into_iter().find(|info| info.id == self.id)
    }
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sandbox")
            .field("id", self.id())
            .field("provider", &self.provider())
            .finish()
    }
}

impl Sandbox {
    pub(crate) fn new(
        client: Client,
        backend: Backend,
        id: SandboxId,
        created: Option<Created>,
    ) -> Self {
        let (connection, lease) =
            created.map(|created| (created.connection, created.lease)).unzip();
        let connection = OnceCell::new_with(connection);
        let (census, timed_out) = Default::default();
        Self {
            shared: Arc::new(Shared { client, backend, id, census, timed_out, connection }),
            lease: lease.flatten(),
        }
    }

    /// A handle that holds nothing open, for a ward on another runtime.
    pub(crate) fn unowned(&self) -> Self {
        let Shared { client, backend, id, timed_out, .. } = &*self.shared;
        let shared = Shared {
            client: client.clone(),
            backend: backend.clone(),
            id: id.clone(),
            census: OnceLock::new(),
            timed_out: timed_out.clone(),
            connection: OnceCell::new(),
        };
        Self { shared: Arc::new(shared), lease: None }
    }

    /// Creates a sandbox with a default [`Client`].
    pub async fn create(spec: Spec) -> Result<Self> {
        Client::new()?.create(spec).await
    }

    /// Its id.
    pub fn id(&self) -> &SandboxId {
        &self.shared.id
    }

    /// The name of its provider.
    pub fn provider(&self) -> &'static str {
        self.shared.backend.name
    }

    /// What its provider can do.
    pub fn capabilities(&self) -> &Capabilities {
        self.shared.backend.provider.capabilities()
    }

    /// Runs a command to its end. Dropping the future kills the command.
    ///
    /// An error means that pinfold failed. However the command ended, that is in the [`Output`].
    pub async fn exec(&self, command: impl Into<Command>) -> Result<Output> {
        self.run(command.into(), Bytes::new()).await
    }

    /// Like [`Sandbox::exec`], with `input` as the command's standard input.
    pub async fn exec_with_input(
        &self,
        command: impl Into<Command>,
        input: impl Into<Bytes>,
    ) -> Result<Output> {
        self.run(command.into().stdin(), input.into()).await
    }

    async fn run(&self, mut command: Command, input: Bytes) -> Result<Output> {
        let id = command.id.get_or_insert_with(CommandId::random).clone();
        let mut guard = KillOnDrop(Some(self.process(id)));
        let output = async { self.spawn(command).await?.communicate(input).await }.await;
        guard.0 = None;
        output
    }

    /// Starts a command. It runs on if the [`Process`] is dropped, and can be attached to later.
    pub async fn spawn(&self, command: impl Into<Command>) -> Result<Process> {
        let mut command = command.into();
        command.validate()?;
        self.shared.require(command.demands())?;
        let id = command.id.take().unwrap_or_else(CommandId::random);
        if !self.is_owned() {
            self.shared.client.revive_keeper().await;
        }
        let mut backstop = Backstop::new(&self.shared, command.timeout);
        let spawning = async { self.shared.connection().await?.spawn(&id, &command).await };
        let attachment = match &mut backstop {
            Some(backstop) => {
                Box::pin(backstop.wait(&self.shared, spawning)).await?.unwrap_or_else(|exit| {
                    let events = Box::pin(futures_util::stream::iter([Ok(Event::Ended(exit))]));
                    Ok(Attachment { events, input: None, started: false })
                })
            }
            None => spawning.await,
        };
        let mut process =
            Process::new(self.process(id), attachment?, 0, command.argv.into_iter().next());
        process.backstop = backstop;
        Ok(process)
    }

    /// What its image runs when told nothing else: its `ENTRYPOINT` followed by its `CMD`.
    pub async fn default_command(&self) -> Result<Command> {
        let id = self.inspect().await?.spec.origin.image;
        let image = id.map(|id| self.shared.client.store.image(&id)).transpose()?;
        let argv = image.map(|image| image.config.config.command()).filter(|argv| !argv.is_empty());
        argv.map(Command::from).ok_or_else(|| {
            Error::invalid("the image has no command of its own")
                .with_hint("name one, as in `-- sh`")
        })
    }

    /// Follows a command's log from `offset`, whether it is still running or not.
    pub async fn attach(&self, id: &CommandId, offset: u64) -> Result<Process> {
        self.shared.require([Feature::Attach])?;
        let attachment = self.shared.connection().await?.attach(id, offset).await?;
        Ok(Process::new(self.process(id.clone()), attachment, offset, None))
    }

    /// A handle to signal or kill the command `id`.
    pub fn process(&self, id: CommandId) -> ProcessHandle {
        ProcessHandle { sandbox: self.shared.clone(), id }
    }

    /// The commands that it remembers, oldest first.
    pub async fn commands(&self) -> Result<Vec<CommandInfo>> {
        self.shared.connection().await?.commands().await
    }

    /// Its state, limits and spec.
    pub async fn inspect(&self) -> Result<SandboxInfo> {
        // The queue first, since a ticket is given up only once its sandbox can be seen.
        let (backend, queued) = (&self.shared.backend, self.shared.queued());
        match (backend.provider.inspect(self.id()).await, queued) {
            (Err(error), Some(queued)) if error.kind() == ErrorKind::NotFound => Ok(queued),
            (info, queued) => backend.up_to_date(queue::merge(info?, queued.as_ref())),
        }
    }

    /// What its workload is using.
    pub async fn stats(&self) -> Result<Stats> {
        self.shared.backend.provider.stats(self.id()).await
    }

    /// Freezes its processes and the clocks of their timeouts.
    pub async fn pause(&self) -> Result<()> {
        self.shared.require([Feature::Pause])?;
        self.shared.backend.provider.pause(self.id()).await
    }

    /// Kills its processes and keeps its files, or calls off a queued start. It must be detached.
    pub async fn stop(&self) -> Result<()> {
        self.shared.require([Feature::Stop])?;
        let info = self.shared.backend.provider.inspect(self.id()).await;
        let SandboxInfo { id, spec, state, .. } = info.map_err(|it| self.shared.explain(it))?;
        if spec.lifetime == Lifetime::Tied && state != State::Stopped {
            let message = format!("`{id}` lives only as long as its owner");
            return Err(Error::new(ErrorKind::WrongState, message)
                .with_hint(format!("end it with `pinfold rm {id}`")));
        }
        // A create that has yet to return would take the loss of its ticket for a removal.
        if matches!(state, State::Stopped | State::Lost) {
            self.shared.client.dequeue(&self.shared.backend, &id);
        }
        self.shared.backend.provider.stop(&id).await
    }

    /// Removes it, from any state, and returns once nothing of it is left.
    pub async fn destroy(&self) -> Result<()> {
        self.shared.client.dequeue(&self.shared.backend, self.id());
        self.shared.backend.provider.destroy(self.id()).await?;
        self.shared.client.notes().remove(self.id());
        // It may have been the last fork that stood on its layer.
        if self.shared.client.forks().remove(self.id()) {
            let _ = self.shared.client.sweep().await;
        }
        Ok(())
    }

    /// Whether this handle owns it.
    pub(crate) fn is_owned(&self) -> bool {
        self.lease.is_some()
    }

    /// Lets go of it. If this handle owns it, that returns once none of its code can run, and
    /// leaves the clean-up to finish by itself. Otherwise it lives on.
    pub async fn release(mut self) -> Result<Remains> {
        let Some(lease) = self.lease.take() else { return Ok(Remains::Kept) };
        let remains = lease.release().await?;
        if remains == Remains::Kept {
            // Without it an apply is only more wary.
            let _ = self.store_census().await;
        }
        Ok(remains)
    }
}

struct KillOnDrop(Option<ProcessHandle>);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        if let (Some(process), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(async move { process.kill().await });
        }
    }
}

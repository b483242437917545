//! Looking after one sandbox from outside: its gateway, its ports and its deadlines.
//!
//! A ward is a task. That of a tied sandbox runs in its owner's process, and any other in the
//! keeper. Either way it answers on a socket in the sandbox's desk, and all that it knows, secrets
//! apart, is stored there for the next ward.

mod deadlines;
pub(crate) mod desk;
mod network;
pub(crate) mod request;
pub(crate) mod runtime;

use std::future::pending;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use pinfold_core::{
    Context, Error, ErrorKind, Lifetime, OnTimeout, Outpost, Result, SandboxInfo, Spec, State,
};
use pinfold_net::{Gateway, Preview, Traffic, Vault};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{Instant, sleep, timeout};

use self::deadlines::Idleness;
use self::desk::Desk;
use self::request::{Care, Request};
use crate::Sandbox;
use crate::post::{self, Line};

const SOCKET: &str = "ward-1.sock";
/// How long a guest, a client or another ward may take to respond.
const PATIENCE: Duration = Duration::from_secs(10);
/// Keeps a failure that repeats, such as a lack of descriptors, from becoming a busy loop.
const BREATHER: Duration = Duration::from_millis(100);

pub(crate) struct Ward {
    sandbox: Sandbox,
    /// As it was when the sandbox was last seen to start or end, or was timed out or renewed.
    info: SandboxInfo,
    state: desk::State,
    vault: Arc<Vault>,
    traffic: Traffic,
    idleness: Idleness,
    run: Option<Run>,
    listener: UnixListener,
    desk: Desk,
}

/// What lasts as long as the sandbox's processes do.
struct Run {
    ended: Pin<Box<dyn Future<Output = ()> + Send + Sync>>,
    /// How giving it the authorities to trust went, once that has been tried.
    trust: Option<Result<()>>,
    gateway: Option<Gateway>,
    previews: Vec<Preview>,
    fault: Option<Error>,
}

/// Whether a sandbox with this spec needs a ward from its start.
pub(crate) fn is_needed(spec: &Spec) -> bool {
    let has_limit = spec.ttl_ms.is_some() || spec.idle_limit().is_some();
    has_limit || !spec.egress().is_closed() || spec.origin.adds_trust
}

/// The answer of the ward at `desk`, if there is one.
pub(crate) async fn ask(desk: &Path, request: &Request) -> Option<Result<Care>> {
    let mut line = Line::connect(desk, SOCKET).await.ok()?;
    match timeout(3 * PATIENCE, line.call(request)).await {
        Ok(answer) => answer.ok(),
        Err(_) => Some(Err(unanswered())),
    }
}

fn unanswered() -> Error {
    Error::new(ErrorKind::WrongState, "the process that looks after the sandbox does not answer")
}

/// Has `request` answered: by the sandbox's ward, or by a new one on this runtime, which keeps
/// `hold` for as long as it lives.
pub(crate) async fn tend(
    sandbox: Sandbox,
    request: Request,
    hold: impl Send + 'static,
) -> Result<Care> {
    let (path, deadline) =
        (sandbox.shared.outpost()?.desk(sandbox.id()), Instant::now() + PATIENCE);
    while Instant::now() < deadline {
        if let Some(answer) = ask(&path, &request).await {
            return answer;
        }
        let info = sandbox.shared.backend.provider.inspect(sandbox.id()).await?;
        if let Some(desk) = Desk::claim(path.clone(), info.spec.lifetime)? {
            let mut ward = Ward::new(sandbox, info, desk)?;
            let answer = ward.handle(request).await;
            tokio::spawn(async move { (ward.live().await, hold).0 });
            return answer;
        }
        sleep(Duration::from_millis(2)).await;
    }
    Err(unanswered())
}

impl Ward {
    fn new(sandbox: Sandbox, info: SandboxInfo, desk: Desk) -> Result<Self> {
        let mut ward = Self {
            state: desk::State::read(&desk.path)?,
            vault: network::new_vault(&desk.path, &info.spec),
            traffic: Traffic::default(),
            idleness: Idleness::new(),
            run: None,
            listener: post::listen(&desk.dir, SOCKET).context("cannot make a socket")?,
            sandbox,
            info,
            desk,
        };
        ward.follow_state();
        Ok(ward)
    }

    fn outpost(&self) -> Result<&dyn Outpost> {
        self.sandbox.shared.outpost()
    }

    /// Runs until there is nothing left to look after.
    async fn live(mut self) {
        while self.is_wanted() {
            let nap = sleep(self.until_sweep());
            let ended = async {
                match &mut self.run {
                    Some(run) => run.ended.as_mut().await,
                    None => pending().await,
                }
            };
            let mut has_ended = false;
            tokio::select! {
                biased;
                () = ended => (self.run, has_ended) = (None, true),
                accepted = self.listener.accept() => match accepted {
                    Ok((client, _)) => drop(self.attend(client).await),
                    Err(_) => sleep(BREATHER).await,
                },
                // A start would be announced, so only a removal can have been missed.
                () = nap => if self.is_dormant() && self.desk.is_in_place() {
                    continue;
                },
            }
            let is_tied = self.info.spec.lifetime == Lifetime::Tied;
            if self.run.is_none() && (is_tied || self.look().await.is_err()) {
                return;
            }
            if has_ended && self.run.is_some() {
                // The watch broke, not the sandbox, and may well break again at once.
                sleep(BREATHER).await;
            }
            self.sweep().await;
            self.serve().await;
        }
    }

    fn is_dormant(&self) -> bool {
        matches!(self.info.state, State::Stopped | State::Lost) && !self.is_due()
    }

    /// A stopped sandbox is still wanted for its secrets, or until its time is up.
    fn is_wanted(&self) -> bool {
        let is_doomed =
            self.info.spec.on_timeout == OnTimeout::Destroy && self.deadline_ms().is_some();
        let may_run = self.info.state == State::Starting;
        self.run.is_some()
            || self.info.spec.lifetime == Lifetime::Detached
                && (may_run || is_doomed || !self.vault.is_empty())
    }

    /// Learns the sandbox's state. An error means that it is gone.
    async fn look(&mut self) -> Result<()> {
        match self.sandbox.shared.backend.provider.inspect(self.sandbox.id()).await {
            Ok(info) if info.created_ms == self.info.created_ms => self.info = info,
            Ok(_) => return Err(Error::new(ErrorKind::NotFound, "the sandbox was removed")),
            Err(error) if error.kind() == ErrorKind::NotFound => return Err(error),
            Err(_) => {}
        }
        self.follow_state();
        Ok(())
    }

    fn follow_state(&mut self) {
        // On disk it has nothing to look after, and a stop would only cost it its processes.
        if self.info.state == State::Paused && self.sandbox.is_on_disk() {
            self.info.state = State::Stopped;
        }
        if self.run.is_none() && matches!(self.info.state, State::Running | State::Paused) {
            let shared = self.sandbox.shared.clone();
            // A task, so that it watches this run of the sandbox from now on.
            let mut watcher = tokio::task::JoinSet::new();
            watcher.spawn(async move {
                if let Ok(outpost) = shared.outpost() {
                    outpost.ended(&shared.id).await;
                }
            });
            let ended = Box::pin(async move { drop(watcher.join_next().await) });
            self.run =
                Some(Run { ended, trust: None, gateway: None, previews: Vec::new(), fault: None });
            self.idleness = Idleness::new();
        }
    }

    async fn attend(&mut self, client: UnixStream) -> std::io::Result<()> {
        let mut line = Line::new(client)?;
        let request = timeout(PATIENCE, line.receive()).await??;
        // With no answer, the client turns to a new ward: the id may be another sandbox's by now.
        if self.run.is_none() {
            self.look().await?;
        }
        let answer = self.handle(request).await;
        timeout(PATIENCE, line.send(&answer)).await?
    }

    async fn handle(&mut self, request: Request) -> Result<Care> {
        let must_serve = matches!(request, Request::SetUp(_));
        match request {
            Request::Status => {}
            Request::SetUp(setup) => self.set_up(setup)?,
            Request::Restore(proxies) => self.restore(&proxies),
            Request::Renew => self.renew()?,
            Request::Extend(by_ms) => self.extend(by_ms)?,
            Request::Amend(amendment, setup) => self.amend(amendment, setup).await?,
            Request::Give(values) => self.give(&values)?,
            Request::Open(port, access, address) => self.open(port, access, address).await?,
            Request::Close(port) => self.close(port).await?,
        }
        if self.is_overdue() && !must_serve {
            self.sweep().await;
        }
        self.serve().await;
        let care = Care {
            missing_secrets: self.vault.missing(),
            fault: self.run.as_ref().and_then(|run| run.fault.clone()),
            ..self.state.care(&self.info)
        };
        let lacks_gateway = self.run.as_ref().is_some_and(|run| run.gateway.is_none());
        match care.fault {
            Some(fault) if must_serve && lacks_gateway && !self.egress().is_closed() => Err(fault),
            _ => Ok(care),
        }
    }

    /// For what closes a way in or out, which a full disk must not prevent.
    fn change_anyway(&mut self, change: impl FnOnce(&mut desk::State)) -> Result<()> {
        change(&mut self.state);
        self.desk.store(&self.state).map_err(|error| {
            error.with_hint(
                "the change is in force, but may not outlast a stop; free some space and repeat it",
            )
        })
    }

    /// Stores a change, and only then lets it take effect.
    fn change(&mut self, change: impl FnOnce(&mut desk::State)) -> Result<()> {
        let mut state = self.state.clone();
        change(&mut state);
        if state != self.state {
            self.desk.store(&state)?;
        }
        self.state = state;
        Ok(())
    }
}

impl desk::State {
    /// As far as it can be told without a ward.
    pub(crate) fn care(&self, info: &SandboxInfo) -> Care {
        Care {
            deadline_ms: self.deadline_ms(info),
            timed_out: self.timed_out.clone(),
            missing_secrets: Vault::new(info.spec.secrets.clone()).missing(),
            ports: self.ports.clone(),
            fault: None,
        }
    }
}

//! Creating, finding and ending sandboxes, and repairing what a kill left half done.

use std::sync::Arc;
use std::time::Duration;

use pinfold_core::{
    Created, Error, ErrorKind, Lease, Lifetime, Result, SandboxId, SandboxInfo, Spec, State,
};
use pinfold_link::Link;
use pinfold_native_plan::layout::SOCKET;
use pinfold_native_plan::{Keep, Order, Plan, Report};
use rustix::process::Signal;
use rustix::time::{ClockId, clock_gettime};
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep, timeout};

use crate::dialer::transport;
use crate::home::{Entry, missing};
use crate::launcher::Launch;
use crate::record::Record;
use crate::tie::Tie;
use crate::{Native, diagnose};

/// How long a launcher or guest may take to respond before it counts as stalled.
pub(crate) const PATIENCE: Duration = Duration::from_secs(5);
/// How often to try again when another process is working on the same sandbox.
const ATTEMPTS: usize = 8;
/// How many other sandboxes a create looks over for debris, which keeps its cost constant.
const SPOT_CHECKS: usize = 4;

impl Native {
    pub(crate) async fn create_or_join(&self, id: &SandboxId, spec: &Spec) -> Result<Created> {
        let mut record = self.record(id, self.settle(spec)?)?;
        let name = spec.name.as_deref().unwrap_or_default();
        let name_taken = || {
            Error::new(ErrorKind::Conflict, format!("there is already a sandbox named `{name}`"))
                .with_hint(format!("choose another name, or remove it with `pinfold rm {name}`"))
        };
        if name.parse().is_ok_and(|as_id| as_id != *id && self.home.has(&as_id)) {
            return Err(name_taken());
        }
        for _ in 0..ATTEMPTS {
            match self.launch(id, &mut record, false).await? {
                Ok(created) => return Ok(created),
                Err(Report::NameTaken) => match self.home.named(name) {
                    Some(holder) if self.describe(&holder).await?.is_some() => {
                        return Err(name_taken());
                    }
                    _ => self.home.free_name(name)?,
                },
                Err(_) => match self.describe(id).await? {
                    Some(existing)
                        if existing.spec == record.spec && existing.provider == self.name() =>
                    {
                        return Ok(Created {
                            connection: Arc::new(self.link(id).await?),
                            lease: None,
                        });
                    }
                    Some(_) => {
                        let message =
                            format!("the id `{id}` belongs to a sandbox with another spec");
                        return Err(Error::new(ErrorKind::Conflict, message));
                    }
                    None => {}
                },
            }
        }
        Err(busy(id))
    }

    /// The inner error says what is taken.
    async fn launch(
        &self,
        id: &SandboxId,
        record: &mut Record,
        restart: bool,
    ) -> Result<Result<Created, Report>> {
        self.host.check_caller()?;
        // These stay held until the warden has its own hold, and a record that names them.
        let image = self.ready(&record.spec).await?;
        let _volumes = self.hold_volumes(&record.spec).await?;
        let launched = match &self.engine {
            Some(engine) => {
                Box::pin(self.enclose(&**engine, id, record, image.as_ref(), restart)).await
            }
            None => {
                let plan = self.plan(id, record, image.as_ref(), restart)?;
                self.begin(id, plan, record.spec.lifetime == Lifetime::Detached).await
            }
        };
        let launch = match launched? {
            Ok(launch) => launch,
            Err(taken) => return Ok(Err(taken)),
        };
        if record.has_cow() && !restart {
            let_file_clock_pass(record.created_ms).await;
        }
        let dialer = self.dialer(id);
        let link = Link::over(transport(launch.stream), dialer.clone()).await?;
        let lease = (record.spec.lifetime == Lifetime::Tied).then(|| {
            let (link, warden, keep) = (link.clone(), launch.warden, record.keep());
            let is_enclosed = self.engine.is_some();
            let must_flush = keep != Keep::Nothing || record.shares_writes();
            Box::new(Tie { link, warden, keep, dialer, is_enclosed, must_flush }) as Box<dyn Lease>
        });
        Ok(Ok(Created { connection: Arc::new(link), lease }))
    }

    /// Carries a plan out, as far as the launcher's report.
    pub(crate) async fn begin(
        &self,
        id: &SandboxId,
        plan: Plan,
        is_detached: bool,
    ) -> Result<Result<Launch, Report>> {
        let idle = self.idle.lock().ok().and_then(|mut idle| idle.take());
        let order = Order::Launch(Box::new(plan));
        let mut launch =
            Launch::begin(&self.home.launcher(), self.host.scope(), idle, &order).await?;
        if is_detached {
            launch.warden.disown();
        }
        self.spot_check(id).await;
        match launch.report().await {
            Report::Ready => Ok(Ok(launch)),
            // What goes wrong with a monitor is none of the settings that we could name.
            Report::Failed(error)
                if self.engine.is_some() && !error.to_string().contains("namespace") =>
            {
                Err(error)
            }
            Report::Failed(error) => Err(diagnose::explain(error)),
            taken => Ok(Err(taken)),
        }
    }

    /// Repairs a few other sandboxes while a new one starts, so that debris does not wait for `ls`.
    async fn spot_check(&self, starting: &SandboxId) {
        let Ok(ids) = self.home.ids() else { return };
        for id in fastrand::choose_multiple(ids.filter(|id| id != starting).take(64), SPOT_CHECKS) {
            if let Ok(Some(entry)) = self.home.entry(&id)
                && !entry.encoded.is_empty()
            {
                let _ = self.repair(&id, &entry).await;
            }
        }
    }

    /// Finishes the work of a launcher that was killed. Says whether there was any.
    async fn repair(&self, id: &SandboxId, entry: &Entry) -> Result<bool> {
        if entry.holder.is_some() {
            return Ok(false);
        }
        let keep = match entry.record() {
            None => Keep::Nothing,
            Some(Ok(record)) if record.spec.lifetime == Lifetime::Tied && !entry.stopped => {
                record.keep()
            }
            Some(_) => return Ok(false),
        };
        self.retire(id, entry, keep).await.map(|_| true)
    }

    /// Says whether it was done. If not, another process got there first.
    async fn retire(&self, id: &SandboxId, entry: &Entry, keep: Keep) -> Result<bool> {
        let record = match entry.record().transpose() {
            Err(error) if error.kind() == ErrorKind::Unsupported => return Err(error),
            decoded => decoded.unwrap_or_default(),
        };
        let site = Box::new(self.site(id, record.as_ref(), entry.encoded.clone()));
        let mut launch =
            Launch::begin(&self.home.launcher(), None, None, &Order::Retire(site, keep)).await?;
        match launch.report().await {
            Report::Ready => {
                launch.warden.process.ended().await;
                Ok(true)
            }
            Report::Failed(error) => Err(error),
            Report::IdTaken | Report::NameTaken => Ok(false),
        }
    }

    /// Ends a sandbox's processes, and keeps or removes its files.
    pub(crate) async fn end(&self, id: &SandboxId, keep: Keep) -> Result<()> {
        for _ in 0..ATTEMPTS {
            let Some(entry) = self.home.entry(id)? else { return Ok(()) };
            match &entry.holder {
                Some(holder) => {
                    holder.signal(Signal::TERM);
                    if !holder.ends_within(PATIENCE).await {
                        holder.signal(Signal::KILL);
                        holder.ends_within(PATIENCE).await;
                    }
                }
                None if entry.stopped && keep == Keep::Everything => return Ok(()),
                None if self.retire(id, &entry, keep).await? => return Ok(()),
                None => {}
            }
        }
        Err(busy(id))
    }

    pub(crate) async fn halt(&self, id: &SandboxId) -> Result<()> {
        // A tied one's warden knows what to keep, and may leave nothing.
        self.describe(id).await?.ok_or_else(|| missing(id))?;
        match self.engine {
            Some(_) => self.stop_enclosed(id).await,
            None => self.end(id, Keep::Everything).await,
        }
    }

    pub(crate) async fn restart(&self, id: &SandboxId) -> Result<()> {
        for _ in 0..ATTEMPTS {
            let entry = self.settled_entry(id).await?.ok_or_else(|| missing(id))?.0;
            let (None, Some(old)) = (&entry.holder, entry.record().transpose()?) else {
                return Ok(());
            };
            if Record::provider(&entry.encoded) != self.name() {
                return Err(missing(id));
            }
            if !entry.stopped {
                self.retire(id, &entry, Keep::Everything).await?;
            }
            // A workload that could write above one of its paths could have put a link there.
            if self.settle(&old.spec)? != old.spec {
                return Err(Error::new(
                    ErrorKind::PermissionDenied,
                    format!("cannot start `{id}`"),
                )
                .with_cause("a host path that it uses has been replaced by a symbolic link")
                .with_hint(format!(
                    "`pinfold inspect {id}` lists its paths; put the real one back"
                )));
            }
            if !entry.asleep {
                self.mark_paused(id, false)?;
            }
            let mut record = self.record(id, old.spec.detached())?;
            record.created_ms = old.created_ms;
            if self.launch(id, &mut record, true).await?.is_ok() {
                return Ok(());
            }
        }
        Err(busy(id))
    }

    /// A sandbox's entry once it is neither debris nor on its way out, with a link if it has a guest.
    pub(crate) async fn settled_entry(
        &self,
        id: &SandboxId,
    ) -> Result<Option<(Entry, Option<UnixStream>)>> {
        let deadline = Instant::now() + PATIENCE;
        while let Some(entry) = self.home.entry(id)? {
            let in_time = Instant::now() < deadline;
            if entry.holder.is_none() {
                if in_time && self.repair(id, &entry).await? {
                    continue;
                }
                return Ok(Some((entry, None)));
            }
            match self.home.connect(id, SOCKET).await {
                Ok(stream) => return Ok(Some((entry, Some(stream)))),
                // It is being set up or taken down, and either is over in a moment.
                Err(_) if in_time => sleep(Duration::from_millis(1)).await,
                Err(_) => return Ok(Some((entry, None))),
            }
        }
        Ok(None)
    }

    pub(crate) async fn describe(&self, id: &SandboxId) -> Result<Option<SandboxInfo>> {
        for _ in 0..ATTEMPTS {
            let Some((entry, stream)) = self.settled_entry(id).await? else { return Ok(None) };
            let Some(record) = entry.record() else { return Ok(None) };
            let state = match (stream, &entry.holder) {
                (Some(_), _) if record.as_ref().is_ok_and(|it| it.engine.is_some()) => {
                    let Some(state) = Box::pin(self.enclosed_state(id)).await else { continue };
                    state
                }
                (Some(stream), _) => {
                    match timeout(PATIENCE, async {
                        Link::over(transport(stream), self.dialer(id)).await?.is_paused().await
                    })
                    .await
                    {
                        Ok(Ok(true)) => State::Paused,
                        Ok(Ok(false)) => State::Running,
                        // A guest of another version is alive all the same.
                        Ok(Err(error)) if error.kind() == ErrorKind::Protocol => State::Running,
                        Ok(Err(_)) => continue,
                        Err(_) => State::Starting,
                    }
                }
                (None, Some(_)) => State::Starting,
                (None, None) if entry.asleep => State::Paused,
                (None, None) if entry.stopped && record.is_ok() => State::Stopped,
                (None, None) => State::Lost,
            };
            // A record that we cannot read must not hide the sandbox, or the others.
            let Record { created_ms, spec, limits, .. } = record
                .unwrap_or_else(|_| Record::new(Spec::new().detached(), Default::default(), None));
            let (id, name, provider) =
                (id.clone(), spec.name.clone(), Record::provider(&entry.encoded));
            return Ok(Some(SandboxInfo {
                id,
                name,
                provider,
                state,
                isolation: spec.isolation(self.capabilities.isolation),
                created_ms,
                limits,
                spec,
            }));
        }
        Err(busy(id))
    }
}

/// Files get their times from a clock that lags by up to a tick. Once it has passed the moment that
/// a sandbox was created, any edit to a `cow` mount's directory shows as later than that.
async fn let_file_clock_pass(created_ms: u64) {
    let now = || Duration::try_from(clock_gettime(ClockId::RealtimeCoarse)).unwrap_or_default();
    let deadline = Instant::now() + Duration::from_millis(20);
    while now() <= Duration::from_millis(created_ms + 1) && Instant::now() < deadline {
        sleep(Duration::from_millis(1)).await;
    }
}

pub(crate) fn busy(id: &SandboxId) -> Error {
    Error::new(ErrorKind::Conflict, format!("another process keeps `{id}` busy"))
}

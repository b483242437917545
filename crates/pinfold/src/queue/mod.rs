//! Making starts wait their turn while a provider, or the user's ceiling, has no room.
//!
//! The queue is a directory for each provider, so it is shared by all of a user's processes. With
//! room, no ceiling and nobody waiting, a start only looks.

mod ticket;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pinfold_core::units::{format_duration, now_ms};
use pinfold_core::{Context, Error, ErrorKind, Result, SandboxId, SandboxInfo, Spec, State};
use tokio::time::{Instant, sleep};

use self::ticket::{Counter, Ticket, Wish};
use crate::registry::Backend;
use crate::{Client, Notice};

/// How often the first in line looks for room. Those further back, and a line that does not move,
/// look less often.
const POLL: Duration = Duration::from_millis(5);
const SLOWEST_POLL: Duration = Duration::from_millis(250);
/// A shorter wait is not worth a word.
const NOTICEABLE: Duration = Duration::from_millis(200);
/// While there is room, even the least patient wait this long for those ahead to go through.
const GRACE: Duration = Duration::from_secs(5);
const BUSY: &str = "another process is using the queue";
const FAILURE: &str = "cannot use the queue";

/// The user's settings.
#[derive(Clone, Copy)]
pub(crate) struct Admission {
    pub(crate) ceiling: Option<usize>,
    pub(crate) patience: Duration,
}

impl Default for Admission {
    fn default() -> Self {
        Self { ceiling: None, patience: Duration::from_secs(300) }
    }
}

/// The right to start a sandbox. It counts against the ceiling until it is dropped.
#[derive(Default)]
pub(crate) struct Turn(Option<Ticket>);

impl Turn {
    /// Fails if the sandbox has been removed meanwhile.
    pub(crate) fn check(&self) -> Result<()> {
        match self.0.as_ref().is_none_or(|ticket| ticket.path.exists()) {
            true => Ok(()),
            false => Err(removed()),
        }
    }
}

fn removed() -> Error {
    Error::new(ErrorKind::NotFound, "the sandbox was removed or stopped while it was queued")
}

impl Client {
    /// In the store, which no sandbox can see.
    fn queue_dir(&self, backend: &Backend) -> PathBuf {
        self.store.path().join("queue").join(backend.name)
    }

    /// Waits until the sandbox `id` may start. `is_new` is false if it has its files already.
    pub(crate) async fn wait_turn(
        &self,
        backend: &Backend,
        id: &SandboxId,
        spec: &Spec,
        is_new: bool,
    ) -> Result<Turn> {
        let Some(Admission { ceiling, patience }) = self.admission else {
            return Ok(Turn::default());
        };
        let dir = self.queue_dir(backend);
        let lack = async || match lack_of_room(backend, &dir, id, ceiling).await? {
            None => backend.provider.shortage(spec, is_new).await,
            lack => Ok(lack),
        };
        if ceiling.is_none() && ticket::all(&dir).is_empty() && lack().await?.is_none() {
            return Ok(Turn::default());
        }
        // Such a create will only find that sandbox, or fail.
        let is_moot = async || Ok::<_, Error>(is_new && is_taken(backend, id, spec).await?);
        if is_moot().await? {
            return Ok(Turn::default());
        }
        let began = Instant::now();
        let mut ticket = join(&dir, id, spec, patience).await?;
        let (mut has_told, mut place) = (false, (0, began));
        loop {
            let ahead = count_ahead(&dir, &ticket)?;
            // The counter is taken only when there seems to be room, so that it is mostly free.
            if ahead == 0
                && lack().await?.is_none()
                && let Some(counter) = Counter::try_take(&dir).context(FAILURE)?
                && lack_of_room(backend, &dir, id, ceiling).await?.is_none()
            {
                counter.let_through(&mut ticket).map_err(|_| removed())?;
                return Ok(Turn(Some(ticket)));
            }
            let waited = began.elapsed();
            if waited >= patience || waited >= NOTICEABLE && !has_told {
                let lack = lack().await?;
                let is_over = waited >= if lack.is_some() { patience } else { patience.max(GRACE) };
                let others = format!("{} ahead of it", plural(ahead, "start is", "starts are"));
                let reason = match (lack, ahead) {
                    (Some(lack), 0) => lack,
                    (Some(lack), _) => format!("{lack}; {others}"),
                    (None, 0) => BUSY.into(),
                    (None, _) => others,
                };
                if is_over {
                    return Err(no_room(patience, &reason));
                }
                if waited >= NOTICEABLE && !std::mem::replace(&mut has_told, true) {
                    self.tell(&Notice::Queued(reason));
                }
            }
            if ahead != place.0 {
                place = (ahead, Instant::now());
            }
            let pause = POLL * (ahead as u32 + 1) + place.1.elapsed() / 50;
            sleep(pause.min(SLOWEST_POLL)).await;
            ticket.refresh();
            if is_moot().await? {
                return Ok(Turn::default());
            }
        }
    }

    /// Refuses to wait for `count` sandboxes at once, if the ceiling could never let them all in.
    pub(crate) fn check_ceiling(&self, what: &str, count: usize) -> Result<()> {
        match self.admission.and_then(|it| it.ceiling).filter(|ceiling| count > *ceiling) {
            None => Ok(()),
            Some(ceiling) => Err(Error::new(
                ErrorKind::LimitReached,
                format!("{what} needs {count} sandboxes at once, and `max-sandboxes` is {ceiling}"),
            )
            .with_hint("ask for fewer, or raise that setting")),
        }
    }

    /// The sandboxes that wait to be started, or have just been let through.
    pub(crate) fn queued(&self, backend: &Backend) -> Vec<SandboxInfo> {
        let describe = |path: PathBuf| {
            let Wish { id, spec, created_ms } = ticket::read(&path)?;
            Some(SandboxInfo {
                id,
                name: spec.name.clone(),
                provider: backend.name.into(),
                state: if ticket::is_waiting(&path) { State::Queued } else { State::Starting },
                isolation: backend.provider.capabilities().isolation,
                created_ms,
                limits: Default::default(),
                spec,
            })
        };
        // A ticket that is let through meanwhile is no longer under the name that was listed.
        let either = |path: PathBuf| {
            describe(path.clone()).or_else(|| describe(ticket::once_through(&path)))
        };
        ticket::all(&self.queue_dir(backend)).into_iter().filter_map(either).collect()
    }

    /// Takes away the tickets for `id`. Whoever holds one notices, and gives up.
    pub(crate) fn dequeue(&self, backend: &Backend, id: &SandboxId) {
        for path in ticket::all(&self.queue_dir(backend)) {
            let stages = [path.clone(), ticket::once_through(&path)];
            if stages.iter().find_map(|it| ticket::read(it)).is_some_and(|wish| wish.id == *id) {
                ticket::cancel(&path);
            }
        }
    }
}

/// Takes the last place in the line.
async fn join(dir: &Path, id: &SandboxId, spec: &Spec, patience: Duration) -> Result<Ticket> {
    let began = Instant::now();
    let counter = loop {
        match Counter::try_take(dir).context(FAILURE)? {
            Some(counter) => break counter,
            None if began.elapsed() >= patience.max(GRACE) => return Err(no_room(patience, BUSY)),
            None => sleep((began.elapsed() / 50).clamp(POLL / 5, SLOWEST_POLL)).await,
        }
    };
    // A name must lead to one sandbox, even before that has started.
    if let Some(name) = &spec.name
        && wishes(dir, true).any(|it| it.id != *id && it.spec.name == spec.name)
    {
        let message = format!("there is already a sandbox named `{name}`, in the queue");
        return Err(Error::new(ErrorKind::Conflict, message)
            .with_hint(format!("choose another name, or remove it with `pinfold rm {name}`")));
    }
    let wish = Wish { id: id.clone(), spec: spec.clone(), created_ms: now_ms() };
    counter.issue(dir, &wish).context(FAILURE)
}

/// Those that wait, or else those that have been let through.
fn wishes(dir: &Path, waiting: bool) -> impl Iterator<Item = Wish> {
    let tickets = ticket::all(dir).into_iter();
    tickets.filter(move |it| ticket::is_waiting(it) == waiting).filter_map(|it| ticket::read(&it))
}

async fn lack_of_room(
    backend: &Backend,
    dir: &Path,
    id: &SandboxId,
    ceiling: Option<usize>,
) -> Result<Option<String>> {
    let Some(ceiling) = ceiling else { return Ok(None) };
    // The tickets first: each is given up only once its sandbox can be seen.
    let mut ids = BTreeSet::from_iter(wishes(dir, false).map(|wish| wish.id));
    ids.extend(backend.provider.active().await?);
    let running = plural(ids.len(), "sandbox is", "sandboxes are");
    let is_full = ids.len() >= ceiling && !ids.contains(id);
    Ok(is_full.then(|| format!("{running} running, and `max-sandboxes` is {ceiling}")))
}

/// Whether a sandbox has this id or name. What a kill left of one does not count: a create would
/// clear that away, and start without its turn.
async fn is_taken(backend: &Backend, id: &SandboxId, spec: &Spec) -> Result<bool> {
    let mut holders = vec![id.clone()];
    if let Some(name) = spec.name.as_deref().and_then(|name| name.parse().ok()) {
        holders.extend(backend.provider.resolve(&name).await?);
    }
    for holder in holders {
        match backend.provider.inspect(&holder).await {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            found => return found.map(|_| true),
        }
    }
    Ok(false)
}

/// How many wait before `own`. At the front, the dead are cleared away and the suspended passed.
fn count_ahead(dir: &Path, own: &Ticket) -> Result<usize> {
    let mut waiting = ticket::all(dir);
    waiting.retain(|path| ticket::is_waiting(path));
    let place = waiting.iter().position(|path| *path == own.path).ok_or_else(removed)?;
    let is_absent = |path: &&PathBuf| !ticket::is_held(path) || ticket::is_stale(path);
    Ok(waiting[..place].iter().skip_while(is_absent).count())
}

fn no_room(patience: Duration, reason: &str) -> Error {
    let message = format!("there was no room for the sandbox within {}", format_duration(patience));
    Error::new(ErrorKind::LimitReached, message).with_cause(reason).with_hint(
        "stop or remove others (`pinfold ls`), or wait longer with the `queue-timeout` setting",
    )
}

/// A sandbox as its provider describes it, unless it has no processes and `waiter` is to start it.
pub(crate) fn merge(mut info: SandboxInfo, waiter: Option<&SandboxInfo>) -> SandboxInfo {
    if let (State::Stopped | State::Lost, Some(waiter)) = (info.state, waiter) {
        info.state = waiter.state;
    }
    info
}

fn plural(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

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

/// How often the first in line looks for room. Each one further back looks less often.
const POLL: Duration = Duration::from_millis(5);
const SLOWEST_POLL: Duration = Duration::from_millis(250);
/// A shorter wait is not worth a word.
const NOTICEABLE: Duration = Duration::from_millis(200);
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
    Error::new(ErrorKind::NotFound, "the sandbox was removed while it was queued")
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
        let shortage = || backend.provider.shortage(spec, is_new);
        if ceiling.is_none() && ticket::all(&dir).is_empty() && shortage().await?.is_none() {
            return Ok(Turn::default());
        }
        let (began, mut has_told, mut own) = (Instant::now(), false, None::<Ticket>);
        loop {
            // This create will only find that sandbox, or fail.
            if is_new && is_taken(backend, id, spec).await? {
                return Ok(Turn::default());
            }
            let ahead = own.as_ref().map_or(Ok(0), |own| count_ahead(&dir, own))?;
            let mut reason =
                format!("{} ahead of it", plural(ahead.max(1), "start is", "starts are"));
            if ahead == 0
                && let Some(counter) = Counter::try_take(&dir).context(FAILURE)?
            {
                let Some(mut ticket) = own.take() else {
                    let wish = Wish { id: id.clone(), spec: spec.clone(), created_ms: now_ms() };
                    own = Some(counter.issue(&dir, &wish).context(FAILURE)?);
                    continue;
                };
                match self.lack_of_room(backend, id).await?.or(shortage().await?) {
                    Some(lack) => (reason, own) = (lack, Some(ticket)),
                    None => {
                        counter.let_through(&mut ticket).map_err(|_| removed())?;
                        return Ok(Turn(Some(ticket)));
                    }
                }
            } else if ahead == 0 && began.elapsed() < patience + NOTICEABLE {
                // Another is at the counter, for a moment.
                sleep(Duration::from_millis(1)).await;
                continue;
            }
            if began.elapsed() >= patience {
                let message = format!(
                    "there was no room for the sandbox within {}",
                    format_duration(patience)
                );
                return Err(Error::new(ErrorKind::LimitReached, message).with_cause(reason).with_hint(
                    "stop or remove others (`pinfold ls`), or wait longer with the `queue-timeout` setting",
                ));
            }
            if began.elapsed() >= NOTICEABLE && !std::mem::replace(&mut has_told, true) {
                self.tell(&Notice::Queued(reason));
            }
            let slack = (began.elapsed() / 50).min(10 * POLL);
            sleep((POLL * (ahead as u32 + 1) + slack).min(SLOWEST_POLL)).await;
        }
    }

    async fn lack_of_room(&self, backend: &Backend, id: &SandboxId) -> Result<Option<String>> {
        let Some(ceiling) = self.admission.and_then(|it| it.ceiling) else { return Ok(None) };
        // The tickets first: each is given up only once its sandbox can be seen.
        let tickets = ticket::all(&self.queue_dir(backend));
        let starting =
            tickets.iter().filter(|it| !ticket::is_waiting(it)).filter_map(|it| ticket::read(it));
        let mut ids = BTreeSet::from_iter(starting.map(|wish| wish.id));
        ids.extend(backend.provider.active().await?);
        Ok((ids.len() >= ceiling && !ids.contains(id)).then(|| {
            format!(
                "{} running, and `max-sandboxes` is {ceiling}",
                plural(ids.len(), "sandbox is", "sandboxes are")
            )
        }))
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
        ticket::all(&self.queue_dir(backend)).into_iter().filter_map(describe).collect()
    }

    /// Takes away the tickets for `id`. Whoever holds one notices, and gives up.
    pub(crate) fn dequeue(&self, backend: &Backend, id: &SandboxId) {
        for path in ticket::all(&self.queue_dir(backend)) {
            let stages = [path.clone(), path.with_extension("starting")];
            if stages.iter().find_map(|it| ticket::read(it)).is_some_and(|wish| wish.id == *id) {
                ticket::cancel(&path);
            }
        }
    }
}

async fn is_taken(backend: &Backend, id: &SandboxId, spec: &Spec) -> Result<bool> {
    let name = spec.name.as_deref().and_then(|name| name.parse().ok());
    for reference in [id].into_iter().chain(&name) {
        if backend.provider.resolve(reference).await?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// How many wait before `own`. The dead at the front are cleared away.
fn count_ahead(dir: &Path, own: &Ticket) -> Result<usize> {
    let mut waiting = ticket::all(dir);
    waiting.retain(|path| ticket::is_waiting(path));
    let place = waiting.iter().position(|path| *path == own.path).ok_or_else(removed)?;
    Ok(waiting[..place].iter().skip_while(|path| !ticket::is_held(path)).count())
}

fn plural(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

//! A place in the queue: a file that is named by its time, and locked by whoever waits.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use pinfold_core::{SandboxId, Spec};
use serde::{Deserialize, Serialize};

const WAITING: &str = "waiting";
const STARTING: &str = "starting";
/// A holder that has not looked for this long is suspended, and would hold up the whole line.
const STALE: Duration = Duration::from_secs(15);

/// What a ticket is for. It is of no use once its holder is gone, so it needs no version.
#[derive(Serialize, Deserialize)]
pub(super) struct Wish {
    pub(super) id: SandboxId,
    pub(super) spec: Spec,
    pub(super) created_ms: u64,
}

/// Ours. Dropping it gives the place up.
pub(super) struct Ticket {
    pub(super) path: PathBuf,
    file: File,
}

impl Ticket {
    /// Shows that its holder is still looking.
    pub(super) fn refresh(&self) {
        let _ = self.file.set_modified(SystemTime::now());
    }
}

/// The sole right to add tickets and to let one through.
pub(super) struct Counter(File);

impl Counter {
    /// Nothing, while another has it.
    pub(super) fn try_take(dir: &Path) -> io::Result<Option<Self>> {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        let dir = File::open(dir)?;
        Ok(dir.try_lock().is_ok().then(|| Self(dir)))
    }

    pub(super) fn issue(&self, dir: &Path, wish: &Wish) -> io::Result<Ticket> {
        // After all others, even if the clock has been set back.
        let last =
            all(dir).last().and_then(|path| path.file_stem()?.to_str()?.parse::<u128>().ok());
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let path = dir.join(format!("{:024}.{WAITING}", now.max(last.map_or(0, |it| it + 1))));
        let draft = dir.join("draft");
        let mut file = File::create(&draft)?;
        file.lock()?;
        file.write_all(&serde_json::to_vec(wish)?)?;
        fs::rename(draft, &path).map(|()| Ticket { path, file })
    }

    pub(super) fn let_through(&self, ticket: &mut Ticket) -> io::Result<()> {
        let path = once_through(&ticket.path);
        fs::rename(&ticket.path, &path).map(|()| ticket.path = path)
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        // By hand, since a child that another thread is starting has a copy of the descriptor.
        let _ = self.0.unlock();
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        cancel(&self.path);
    }
}

/// Takes a ticket away, even as it is being let through.
pub(super) fn cancel(path: &Path) {
    let _ = [WAITING, STARTING].map(|stage| fs::remove_file(path.with_extension(stage)));
}

/// Every ticket, oldest first.
pub(super) fn all(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut tickets = Vec::from_iter(paths.filter(|path| path.extension().is_some()));
    tickets.sort();
    tickets
}

pub(super) fn once_through(path: &Path) -> PathBuf {
    path.with_extension(STARTING)
}

pub(super) fn is_stale(path: &Path) -> bool {
    let refreshed = path.metadata().and_then(|it| it.modified());
    refreshed.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > STALE))
}

pub(super) fn is_waiting(path: &Path) -> bool {
    path.extension().is_some_and(|stage| stage == WAITING)
}

/// Whether its holder lives. If not, it is removed.
pub(super) fn is_held(path: &Path) -> bool {
    let Ok(file) = File::open(path) else { return false };
    let is_held = file.try_lock_shared().is_err();
    if !is_held {
        cancel(path);
    }
    is_held
}

pub(super) fn read(path: &Path) -> Option<Wish> {
    serde_json::from_slice(&fs::read(is_held(path).then_some(path)?).ok()?).ok()
}

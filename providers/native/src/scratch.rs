//! Directories on their way in or out. Each is locked by whoever is working on it, so one that is
//! not has been abandoned.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use pinfold_core::{Context, Result, SandboxId};
use pinfold_native_plan::Task;

use crate::clerk::Office;

const SCRATCH: &str = "scratch";

/// A lock on a directory.
pub(crate) struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        // By hand, since a child that another thread is starting has a copy of the descriptor.
        let _ = self.0.unlock();
    }
}

/// What came of trying to lock a directory.
pub(crate) enum Locked {
    Yes(Lock),
    Busy,
    Missing,
}

impl Lock {
    pub(crate) fn shared(path: &Path) -> io::Result<Locked> {
        Self::take(path, File::try_lock_shared)
    }

    pub(crate) fn exclusive(path: &Path) -> io::Result<Locked> {
        Self::take(path, File::try_lock)
    }

    fn take(path: &Path, lock: fn(&File) -> Result<(), TryLockError>) -> io::Result<Locked> {
        let dir = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Locked::Missing),
            opened => opened?,
        };
        match lock(&dir) {
            Err(TryLockError::WouldBlock) => return Ok(Locked::Busy),
            locked => locked?,
        }
        // It may have been moved just before we had it.
        let (inode, lock) = (dir.metadata()?.ino(), Self(dir));
        Ok(if path.metadata().is_ok_and(|it| it.ino() == inode) {
            Locked::Yes(lock)
        } else {
            Locked::Busy
        })
    }
}

pub(crate) fn make_private(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)
}

impl Office {
    fn scratch(&self) -> PathBuf {
        self.home.path().join(SCRATCH)
    }

    /// An empty directory of this name that is ours alone, unless another process has it.
    pub(crate) fn draft(&self, name: &str) -> io::Result<Option<(PathBuf, Lock)>> {
        let path = self.scratch().join(name);
        make_private(&path)?;
        let Locked::Yes(lock) = Lock::exclusive(&path)? else { return Ok(None) };
        if fs::read_dir(&path)?.next().is_none() {
            return Ok(Some((path, lock)));
        }
        self.discard(&path, lock)?;
        self.draft(name)
    }

    /// Removes a directory that we have locked. It is gone from its place at once.
    pub(crate) fn discard(&self, path: &Path, _lock: Lock) -> Result<()> {
        let doomed = Path::new(SCRATCH).join(SandboxId::random().as_str());
        make_private(&self.scratch())
            .and_then(|()| fs::rename(path, self.home.path().join(&doomed)))
            // Or a power cut could bring it back with half of its files.
            .and_then(|()| File::open(path.parent().unwrap_or(path))?.sync_all())
            .with_context(|| format!("cannot remove `{}`", path.display()))?;
        self.run(Task::Remove(doomed)).map(drop)
    }

    /// Removes what killed processes have left.
    pub(crate) fn clear_scratch(&self) -> Result<()> {
        for entry in fs::read_dir(self.scratch()).into_iter().flatten().flatten() {
            if let Ok(Locked::Yes(lock)) = Lock::exclusive(&entry.path()) {
                self.discard(&entry.path(), lock)?;
            }
        }
        Ok(())
    }
}

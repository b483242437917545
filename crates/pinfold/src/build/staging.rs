//! Room in pinfold's home for the single files that a step mounts.
//!
//! Whoever has files there holds a shared lock on the directory. So one who gets it alone knows
//! that all in it was left by killed builds.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use pinfold_core::{Context, Result};
use tempfile::TempDir;

const NAME: &str = "staging";
/// The home may be a directory that holds the user's files too.
const PREFIX: &str = "pinfold-step-";

/// A directory that no other user can reach, and that goes when this is dropped.
pub(super) struct Staging {
    dir: TempDir,
    _lock: File,
}

impl Staging {
    pub(super) fn new(home: &Path) -> Result<Self> {
        clear(home);
        let all = home.join(NAME);
        let make = || -> std::io::Result<Self> {
            DirBuilder::new().recursive(true).mode(0o700).create(&all)?;
            let lock = File::open(&all)?;
            lock.lock_shared()?;
            Ok(Self { dir: TempDir::with_prefix_in(PREFIX, &all)?, _lock: lock })
        };
        make().with_context(|| format!("cannot make a directory in `{}`", all.display()))
    }

    pub(super) fn path(&self) -> PathBuf {
        self.dir.path().into()
    }
}

/// Removes what killed builds have left, unless a build has files there now.
pub(crate) fn clear(home: &Path) {
    let all = home.join(NAME);
    let Some(lock) = File::open(&all).ok().filter(|dir| dir.try_lock().is_ok()) else { return };
    for entry in fs::read_dir(&all).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(PREFIX) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
    // By hand, since a child that another thread is starting has a copy of the descriptor.
    let _ = lock.unlock();
}

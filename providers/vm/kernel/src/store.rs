//! The `kernels` directory of a home: a directory for each kernel, and a link to the current one.
//!
//! Readers take no lock, because a kernel comes and goes by a rename. Writers take turns, so any
//! draft that one finds was left by a process that died.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use pinfold_core::{Context, Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::Kernel;

const KERNELS: &str = "kernels";
const CURRENT: &str = "current";
const DRAFT: &str = ".draft-";
const RECORD: &str = "kernel.json";
pub(crate) const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) format: u32,
    pub(crate) release: String,
    /// The modules of the initramfs, in order, relative to `modules/RELEASE`.
    pub(crate) boot: Vec<PathBuf>,
}

impl Record {
    pub(crate) fn read(dir: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            format: u32,
        }
        let read = || -> io::Result<_> {
            let bytes = fs::read(dir.join(RECORD))?;
            match serde_json::from_slice(&bytes)? {
                Head { format: FORMAT } => Ok(Ok(serde_json::from_slice(&bytes)?)),
                Head { format } => Ok(Err(format)),
            }
        };
        let what = || format!("the kernel in `{}`", dir.display());
        let read = read().with_context(|| format!("cannot read {}", what()));
        read.map_err(|error| error.with_hint("run `pinfold setup vm`"))?.map_err(|format| {
            Error::new(ErrorKind::Unsupported, format!("{} is stored in format {format}", what()))
                .with_hint("use the newer pinfold that made it, or run `pinfold setup vm`")
        })
    }

    pub(crate) fn write(&self, dir: &Path) -> io::Result<()> {
        fs::write(dir.join(RECORD), serde_json::to_vec(self)?)
    }
}

fn is_id(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Gives a tree the modes that let another user read it, whatever the umask, and syncs it.
fn seal(path: &Path) -> io::Result<()> {
    let is_dir = path.symlink_metadata()?.is_dir();
    fs::set_permissions(path, Permissions::from_mode(if is_dir { 0o755 } else { 0o644 }))?;
    if is_dir {
        fs::read_dir(path)?.try_for_each(|entry| seal(&entry?.path()))?;
    }
    File::open(path)?.sync_all()
}

/// The sole right to change the kernels of a home.
pub(crate) struct Store {
    dir: PathBuf,
    lock: File,
}

impl Store {
    pub(crate) fn lock(home: &Path, progress: &dyn Fn(&str)) -> io::Result<Self> {
        let dir = std::path::absolute(home.join(KERNELS))?;
        DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        File::open(home)?.sync_all()?;
        let lock = File::open(&dir)?;
        if lock.try_lock().is_err() {
            progress("waiting for another pinfold that is preparing a kernel");
            lock.lock()?;
        }
        let store = Self { dir, lock };
        for name in store.names()?.iter().filter(|name| name.starts_with(DRAFT)) {
            // A program that the dead process started may still be writing there.
            let _ = fs::remove_dir_all(store.dir.join(name));
        }
        Ok(store)
    }

    fn names(&self) -> io::Result<Vec<String>> {
        let entries = fs::read_dir(&self.dir)?;
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    /// A place to work in, from which a rename reaches the store.
    pub(crate) fn draft(&self) -> io::Result<TempDir> {
        tempfile::Builder::new().prefix(DRAFT).tempdir_in(&self.dir)
    }

    /// Makes the finished directory `built` the kernel `id`, in place of a damaged one.
    pub(crate) fn add(&self, built: &Path, id: &str) -> io::Result<()> {
        seal(built)?;
        self.remove(id)?;
        fs::rename(built, self.dir.join(id))
    }

    pub(crate) fn make_current(&self, id: &str) -> io::Result<()> {
        // The kernel's name must be on disk before a link to it is.
        self.lock.sync_all()?;
        let draft = self.draft()?;
        symlink(id, draft.path().join(CURRENT))?;
        fs::rename(draft.path().join(CURRENT), self.dir.join(CURRENT))?;
        self.lock.sync_all()
    }

    fn remove(&self, id: &str) -> io::Result<()> {
        let draft = self.draft()?;
        match fs::rename(self.dir.join(id), draft.path().join(id)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            moved => moved.and_then(|()| self.lock.sync_all()).and_then(|()| draft.close()),
        }
    }
}

fn current_id(home: &Path) -> io::Result<Option<String>> {
    match fs::read_link(home.join(KERNELS).join(CURRENT)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        target => Ok(Some(target?.to_string_lossy().into_owned())),
    }
}

impl Kernel {
    /// The kernel that was prepared last, if any was.
    pub fn current(home: &Path) -> Result<Option<Self>> {
        let id = current_id(home).context("cannot find the current kernel")?;
        id.map_or(Ok(None), |id| Self::by_id(home, &id))
    }

    /// The kernel with this id, unless it was removed.
    pub fn by_id(home: &Path, id: &str) -> Result<Option<Self>> {
        if !is_id(id) {
            return Ok(None);
        }
        let dir = home.join(KERNELS).join(id);
        match Record::read(&dir) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            record => Ok(Some(Self { release: record?.release, id: id.to_owned(), dir })),
        }
    }

    /// Removes all kernels but the current one and those whose ids are in `keep`.
    pub fn remove_others(home: &Path, keep: &[String]) -> Result<()> {
        if !home.join(KERNELS).exists() {
            return Ok(());
        }
        let remove = || {
            let store = Store::lock(home, &|_| {})?;
            let current = current_id(home)?;
            let unused = |id: &&String| !keep.contains(id) && current.as_ref() != Some(id);
            let names = store.names()?;
            names
                .iter()
                .filter(|name| is_id(name))
                .filter(unused)
                .try_for_each(|id| store.remove(id))
        };
        remove().context("cannot remove the old kernels")
    }
}

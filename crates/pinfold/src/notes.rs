//! What the client remembers about a sandbox, whatever its provider.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use pinfold_core::{Context, Result, SandboxId};

use crate::Client;

pub(crate) struct Notes(PathBuf);

impl Client {
    /// What `apply` needs to know about each.
    pub(crate) fn notes(&self) -> Notes {
        Notes(self.store.path().join("notes"))
    }

    /// An empty note for each fork that has been given all of its parent's files.
    pub(crate) fn forks(&self) -> Notes {
        Notes(self.store.path().join("forks"))
    }
}

/// The sole right to apply, until it is dropped.
pub(crate) struct Turn(fs::File);

impl Drop for Turn {
    fn drop(&mut self) {
        // By hand, since a child that another thread is starting has a copy of the descriptor.
        let _ = self.0.unlock();
    }
}

impl Notes {
    fn open(&self) -> io::Result<fs::File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        fs::File::open(&self.0)
    }

    /// Waits for any other apply to end.
    pub(crate) fn lock(&self) -> Result<Turn> {
        let locked = self.open().and_then(|dir| dir.lock().map(|()| Turn(dir)));
        locked.with_context(|| format!("cannot lock `{}`", self.0.display()))
    }

    /// A sandbox's note, which is empty if it has none. It may be that of an earlier one with its id.
    pub(crate) fn read(&self, id: &SandboxId) -> Result<Vec<u8>> {
        match fs::read(self.0.join(id.as_str())) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            read => read.with_context(|| format!("cannot read the note on `{id}`")),
        }
    }

    pub(crate) fn write(&self, id: &SandboxId, note: &[u8]) -> Result<()> {
        let write = || -> io::Result<()> {
            let dir = self.open()?;
            let mut staged =
                pinfold_tree::Staged::new(std::os::fd::AsFd::as_fd(&dir), 0o600.into())?;
            staged.file().write_all(note)?;
            staged.file().sync_all()?;
            staged.commit(id.as_str().as_ref())?;
            dir.sync_all()
        };
        write().with_context(|| format!("cannot write the note on `{id}`"))
    }

    pub(crate) fn has(&self, id: &SandboxId) -> bool {
        self.0.join(id.as_str()).exists()
    }

    /// Says whether there was one.
    pub(crate) fn remove(&self, id: &SandboxId) -> bool {
        fs::remove_file(self.0.join(id.as_str())).is_ok()
    }

    pub(crate) fn ids(&self) -> Vec<SandboxId> {
        let files = fs::read_dir(&self.0).into_iter().flatten().flatten();
        files.filter_map(|file| file.file_name().to_str()?.parse().ok()).collect()
    }
}

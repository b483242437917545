//! The provider's directory, and what it says about each sandbox. Only the launcher changes those.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use pinfold_core::{Context, Error, ErrorKind, Result, SandboxId, Spec};
use pinfold_image::Store;
use pinfold_native_plan::layout::{CACHE, NAMES, RECORD, SANDBOXES, STOPPED};
use rustix::process::{Flock, FlockType, Pid, fcntl_getlk};
use tokio::net::UnixStream;

use crate::process::Process;
use crate::record::Record;

/// In a sandbox's directory: its own saved memory.
pub(crate) const MEMORY: &str = "memory";

pub(crate) struct Home {
    path: PathBuf,
    store: PathBuf,
}

/// A sandbox's directory at one moment.
pub(crate) struct Entry {
    /// Its record as stored. Empty while the directory is being made or removed.
    pub(crate) encoded: Vec<u8>,
    /// The launcher that is running or removing it.
    pub(crate) holder: Option<Process>,
    pub(crate) stopped: bool,
    /// Whether it is paused to disk.
    pub(crate) asleep: bool,
}

impl Entry {
    pub(crate) fn record(&self) -> Option<Result<Record>> {
        (!self.encoded.is_empty()).then(|| Record::decode(&self.encoded))
    }
}

pub(crate) fn missing(id: &SandboxId) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no sandbox `{id}`"))
        .with_hint("`pinfold ls` lists them")
}

impl Home {
    pub(crate) fn open(path: PathBuf) -> Result<Self> {
        let open = || -> io::Result<Self> {
            let make = |dir: &Path| DirBuilder::new().recursive(true).mode(0o700).create(dir);
            // We run a program from here, and trust the records.
            let metadata =
                path.metadata().or_else(|_| make(&path).and_then(|()| path.metadata()))?;
            if metadata.uid() != rustix::process::geteuid().as_raw() || metadata.mode() & 0o022 != 0
            {
                let cause = "it belongs to another user, or others can write to it";
                return Err(io::Error::new(io::ErrorKind::PermissionDenied, cause));
            }
            // The last to be made, so that its presence vouches for the others.
            if !path.join(SANDBOXES).exists() {
                [CACHE, NAMES, SANDBOXES].iter().try_for_each(|dir| make(&path.join(dir)))?;
            }
            // It must exist to be hidden from a sandbox, which could otherwise make it.
            let store = path.with_file_name(Store::NAME);
            let store = store
                .canonicalize()
                .or_else(|_| make(&store).and_then(|()| store.canonicalize()))?;
            Ok(Self { path: path.canonicalize()?, store })
        };
        let opened =
            open().with_context(|| format!("cannot keep sandboxes in `{}`", path.display()));
        opened.map_err(|error| error.with_hint("set PINFOLD_HOME to a directory of your own"))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn store(&self) -> &Path {
        &self.store
    }

    pub(crate) fn launcher(&self) -> PathBuf {
        self.path.join(CACHE).join(concat!("launcher-", env!("PINFOLD_LAUNCHER_DIGEST")))
    }

    pub(crate) fn dir(&self, id: &SandboxId) -> PathBuf {
        self.path.join(SANDBOXES).join(id.as_str())
    }

    pub(crate) fn has(&self, id: &SandboxId) -> bool {
        self.dir(id).exists()
    }

    pub(crate) fn ids(&self) -> Result<impl Iterator<Item = SandboxId> + Send + use<>> {
        let entries =
            fs::read_dir(self.path.join(SANDBOXES)).context("cannot list the sandboxes")?;
        Ok(entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()))
    }

    /// The name of the provider that runs a sandbox.
    pub(crate) fn provider_of(&self, id: &SandboxId) -> String {
        Record::provider(&fs::read(self.dir(id).join(RECORD)).unwrap_or_default())
    }

    pub(crate) fn resolve(&self, reference: &SandboxId) -> Option<SandboxId> {
        let by_id = self.has(reference).then(|| reference.clone());
        by_id.or_else(|| self.named(reference.as_str()).filter(|id| self.has(id)))
    }

    pub(crate) fn named(&self, name: &str) -> Option<SandboxId> {
        fs::read_link(self.path.join(NAMES).join(name)).ok()?.to_str()?.parse().ok()
    }

    /// Frees a name whose sandbox was deleted by hand, or had a damaged record.
    pub(crate) fn free_name(&self, name: &str) -> Result<()> {
        let free = || -> io::Result<()> {
            // Or two of us could each remove a link, the second one a live one.
            let names = File::open(self.path.join(NAMES))?;
            names.lock()?;
            match self.named(name) {
                Some(id) if !self.has(&id) => fs::remove_file(self.path.join(NAMES).join(name)),
                _ => Ok(()),
            }
        };
        free().with_context(|| format!("cannot free the name `{name}`"))
    }

    pub(crate) fn entry(&self, id: &SandboxId) -> Result<Option<Entry>> {
        let dir = self.dir(id);
        let read = || -> io::Result<Option<Entry>> {
            let mut entry =
                Entry { encoded: Vec::new(), holder: None, stopped: false, asleep: false };
            let mut record = match File::open(dir.join(RECORD)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    return Ok(dir.exists().then_some(entry));
                }
                opened => opened?,
            };
            entry.holder = holder(&record)?;
            record.read_to_end(&mut entry.encoded)?;
            entry.stopped = dir.join(STOPPED).exists();
            entry.asleep = entry.holder.is_none() && dir.join(MEMORY).exists();
            Ok(Some(entry))
        };
        read().with_context(|| format!("cannot read the record of `{id}`"))
    }

    pub(crate) fn open_record(&self, id: &SandboxId) -> Result<File> {
        match File::open(self.dir(id).join(RECORD)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(missing(id)),
            opened => opened.with_context(|| format!("cannot read the record of `{id}`")),
        }
    }

    /// The spec of each sandbox. One in a newer format is an error, as it may need anything.
    pub(crate) fn specs(&self) -> Result<Vec<(SandboxId, Spec)>> {
        let mut specs = Vec::new();
        for id in self.ids()? {
            match self.entry(&id)?.and_then(|entry| entry.record()) {
                Some(Ok(record)) => specs.push((id, record.spec)),
                Some(Err(error)) if error.kind() == ErrorKind::Unsupported => return Err(error),
                _ => {}
            }
        }
        Ok(specs)
    }

    pub(crate) async fn connect(&self, id: &SandboxId, socket: &str) -> io::Result<UnixStream> {
        // A socket's path is limited to 107 bytes, whatever the length of ours.
        let dir = File::open(self.dir(id))?;
        UnixStream::connect(format!("/proc/self/fd/{}/{socket}", dir.as_raw_fd())).await
    }
}

/// The process that has `record` locked.
fn holder(record: &File) -> io::Result<Option<Process>> {
    let ask = || {
        fcntl_getlk(record, &Flock::from(FlockType::WriteLock))
            .map(|lock| lock.map(|lock| lock.pid))
    };
    loop {
        let pid: Pid = match ask()? {
            None => return Ok(None),
            Some(Some(pid)) => pid,
            Some(None) => return Ok(Some(Process::out_of_reach())),
        };
        let process = Process::open(pid);
        // Only if it still holds the lock is this the process that we asked about.
        if ask()? == Some(Some(pid)) {
            return process.map(Some);
        }
    }
}

//! Saved memory: that of snapshots and forks, of sandboxes paused to disk, and of templates.
//!
//! Each is a directory with a note of ours beside what the porter wrote. It is filled in the
//! scratch space and then renamed, so one that has its name is whole.

mod pause;
mod start;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use pinfold_core::{
    Context, Digest, Error, ErrorKind, HEIRLOOMS, Memories, Result, SandboxId, SavedMemory, Spec,
    async_trait,
};
use pinfold_native_plan::layout::{DESK, WORK};
use pinfold_native_plan::{Call, Saving, saved};
use serde::{Deserialize, Serialize};

use crate::Native;
use crate::clerk::{Office, blocking};
use crate::record::{Engaged, Record};
use crate::scratch::{Lock, Locked, make_private};

/// In the provider's home: those kept with images, by the image's id.
const MEMORIES: &str = "memories";
/// In the provider's home: booted machines, by the name that their engine gave.
const TEMPLATES: &str = "templates";
const NOTE: &str = "memory.json";
const FORMAT: u32 = 1;
const FAILURE: &str = "cannot store the sandbox's memory";

#[derive(Serialize, Deserialize)]
struct Note {
    format: u32,
    /// The version of the tunnel that the tenant in it speaks.
    tunnel: u32,
    engine: Engaged,
    spec: Spec,
}

impl Note {
    fn read(dir: &Path) -> Result<Option<Self>> {
        let failure = || format!("cannot read `{}`", dir.join(NOTE).display());
        let bytes = match fs::read(dir.join(NOTE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.with_context(failure)?,
        };
        match serde_json::from_slice(&bytes).map_err(io::Error::from).with_context(failure)? {
            note @ Self { format: FORMAT, tunnel: pinfold_tunnel::message::VERSION, .. } => {
                Ok(Some(note))
            }
            _ => Err(Error::new(ErrorKind::Unsupported, "the memory is stored in a later format")
                .with_hint("use the newer pinfold that saved it")),
        }
    }
}

/// Memory in the scratch space. Unless it is named, it is removed.
pub(crate) struct Draft {
    office: Office,
    dir: PathBuf,
    is_durable: bool,
    lock: Option<Lock>,
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(lock) = self.lock.take().filter(|_| self.dir.exists()) {
            let _ = self.office.discard(&self.dir, lock);
        }
    }
}

/// Copies what saved processes rely on from one desk to another, and returns the copies.
fn pass_on(from: &Path, to: &Path) -> io::Result<Vec<File>> {
    let copy = |name: &str| {
        make_private(to)?;
        fs::copy(from.join(name), to.join(name))?;
        File::open(to.join(name))
    };
    HEIRLOOMS.into_iter().filter(|name| from.join(name).exists()).map(copy).collect()
}

impl Draft {
    pub(crate) fn path(&self) -> &Path {
        &self.dir
    }

    fn name(self, path: &Path) -> Result<()> {
        let name = || -> io::Result<()> {
            let parent = path.parent().ok_or(io::ErrorKind::NotFound)?;
            let sync =
                |dir: &Path| if self.is_durable { File::open(dir)?.sync_all() } else { Ok(()) };
            sync(&self.dir)?;
            fs::rename(&self.dir, path)?;
            sync(parent)
        };
        name().context(FAILURE)
    }
}

impl SavedMemory for Draft {
    fn keep(self: Box<Self>, image: &Digest) -> Result<()> {
        let path = self.office.memory_of(image);
        path.parent().map_or(Ok(()), make_private).context(FAILURE)?;
        self.name(&path)
    }
}

impl Office {
    fn memory_of(&self, image: &Digest) -> PathBuf {
        self.home.path().join(MEMORIES).join(image.hex())
    }

    /// Removes saved memory, unless a sandbox is just starting from it.
    fn drop_memory(&self, dir: &Path) -> Result<()> {
        match Lock::exclusive(dir).context("cannot remove saved memory")? {
            Locked::Yes(lock) => self.discard(dir, lock),
            Locked::Busy | Locked::Missing => Ok(()),
        }
    }

    fn entries(&self, dir: &str) -> impl Iterator<Item = fs::DirEntry> + use<> {
        fs::read_dir(self.home.path().join(dir)).into_iter().flatten().flatten()
    }
}

impl Native {
    fn draft_memory(&self, id: &SandboxId, record: &Record, is_durable: bool) -> Result<Draft> {
        let engine =
            record.engine.clone().ok_or_else(|| Error::new(ErrorKind::Unsupported, FAILURE))?;
        let note = Note {
            format: FORMAT,
            tunnel: pinfold_tunnel::message::VERSION,
            engine,
            spec: record.spec.clone(),
        };
        let office = self.office();
        let draft = || -> io::Result<Draft> {
            let (dir, lock) =
                office.draft(SandboxId::random().as_str())?.ok_or(io::ErrorKind::ResourceBusy)?;
            let mut file = File::create_new(dir.join(NOTE))?;
            file.write_all(&serde_json::to_vec(&note)?)?;
            let heirlooms = pass_on(&self.home.dir(id).join(DESK), &dir.join(DESK))?;
            heirlooms.iter().chain([&file]).filter(|_| is_durable).try_for_each(File::sync_all)?;
            Ok(Draft { office, dir, is_durable, lock: Some(lock) })
        };
        draft().context(FAILURE)
    }

    /// Saves a sandbox that is held still, and returns the call too. `with_disk` is for memory that
    /// leaves its directory.
    pub(crate) async fn save(
        &self,
        id: &SandboxId,
        record: &Record,
        durable: bool,
        with_disk: bool,
    ) -> Result<(Draft, UnixStream)> {
        let draft = self.draft_memory(id, record, durable)?;
        let name = SandboxId::random().to_string();
        let written = self.home.dir(id).join(WORK).join(&name);
        let (_, call) = self.call(id, &Call::Save(Saving { name, durable, with_disk })).await?;
        fs::rename(written, draft.dir.join(saved::STATE)).context(FAILURE)?;
        Ok((draft, call))
    }

    /// What its engine chose for each sandbox, and for all memory that is kept.
    pub fn facts_in_use(&self) -> Result<Vec<crate::Facts>> {
        let mut all = Vec::new();
        for id in self.home.ids()? {
            all.extend(
                self.home
                    .entry(&id)?
                    .and_then(|entry| entry.record())
                    .transpose()?
                    .and_then(|it| it.engine),
            );
        }
        for entry in self.office().entries(MEMORIES) {
            all.extend(Note::read(&entry.path())?.map(|note| note.engine));
        }
        Ok(all.into_iter().filter(|it| it.name == self.name()).map(|it| it.facts).collect())
    }
}

#[async_trait]
impl Memories for Native {
    fn saved_with(&self, image: &Digest) -> Result<Option<Spec>> {
        let note = Note::read(&self.office().memory_of(image))?;
        Ok(note.filter(|note| note.engine.name == self.name()).map(|note| note.spec))
    }

    async fn forget(&self, image: &Digest) -> Result<()> {
        let (office, dir) = (self.office(), self.office().memory_of(image));
        blocking(move || office.drop_memory(&dir)).await
    }

    async fn sweep(&self, caches: bool) -> Result<()> {
        let (office, store) = (self.office(), self.store.clone());
        blocking(move || {
            let is_orphan = |entry: &fs::DirEntry| {
                let image = Digest::from_hex(&entry.file_name().to_string_lossy());
                image.is_ok_and(|image| !store.blob_path(&image).exists())
            };
            let templates = office.entries(TEMPLATES).filter(|_| caches);
            office
                .entries(MEMORIES)
                .filter(is_orphan)
                .chain(templates)
                .try_for_each(|it| office.drop_memory(&it.path()))
        })
        .await
    }

    async fn pause_to_disk(&self, id: &SandboxId) -> Result<()> {
        self.put_to_sleep(id).await
    }

    fn is_on_disk(&self, id: &SandboxId) -> bool {
        matches!(self.home.entry(id), Ok(Some(entry)) if entry.asleep)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_note_of_format_1_opens_whole() {
        let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/memory-1");
        let Note { engine, spec, .. } = Note::read(&dir).unwrap().unwrap();
        assert_eq!(
            (engine.name.as_str(), engine.facts["platform"].as_str()),
            ("gvisor", "systrap")
        );
        assert_eq!(spec, Spec::new().pids(100));
    }
}

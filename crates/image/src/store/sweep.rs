//! Finding and removing what nothing needs.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use pinfold_core::{Context, Digest, ErrorKind, Result};

use super::{BLOBS, DRAFTS, ENTRIES, Entry, Store, optional};
use crate::image::chain_ids;
use crate::oci::{self, Config, Manifest};

/// What one image is made of.
#[derive(Clone, Debug, Default)]
pub struct Stored {
    /// Its manifest, configuration and layers.
    pub blobs: BTreeSet<Digest>,
    /// The chain ids of its layers.
    pub chain_ids: Vec<Digest>,
}

/// The whole store at one moment. While this exists, no other use of the store can begin.
pub struct Inventory {
    store: Store,
    gate: File,
    /// Every entry.
    pub entries: Vec<Entry>,
    /// Every blob, and its size.
    pub blobs: BTreeMap<Digest, u64>,
    /// The blobs that some process is using.
    pub held: BTreeSet<Digest>,
    /// The drafts whose writers were killed, and their sizes.
    pub abandoned: Vec<(PathBuf, u64)>,
}

/// The size of a file and whether it is locked, unless it has gone.
fn examine(path: &Path) -> io::Result<Option<(u64, bool)>> {
    let Some(file) = optional(File::open(path))? else { return Ok(None) };
    let is_locked = match file.try_lock() {
        Err(TryLockError::WouldBlock) => true,
        locked => locked.map_err(Into::into).and_then(|()| file.unlock()).map(|()| false)?,
    };
    Ok(Some((file.metadata()?.len(), is_locked)))
}

impl Store {
    /// The size of all blobs together.
    pub fn size(&self) -> Result<u64> {
        let files = optional(fs::read_dir(self.0.join(BLOBS))).with_context(self.failure())?;
        Ok(files
            .into_iter()
            .flatten()
            .flatten()
            .flat_map(|it| it.metadata())
            .map(|it| it.len())
            .sum())
    }

    /// Takes stock, once the uses that are beginning have done so.
    pub fn inventory(&self) -> Result<Inventory> {
        let take = || -> io::Result<Inventory> {
            let gate = self.gate()?;
            gate.lock()?;
            let (mut blobs, mut held, mut abandoned) =
                (BTreeMap::new(), BTreeSet::new(), Vec::new());
            for file in fs::read_dir(self.0.join(BLOBS))? {
                let file = file?;
                if let Ok(digest) = Digest::from_hex(&file.file_name().to_string_lossy())
                    && let Some((size, is_locked)) = examine(&file.path())?
                {
                    held.extend(is_locked.then(|| digest.clone()));
                    blobs.insert(digest, size);
                }
            }
            for file in fs::read_dir(self.0.join(DRAFTS))? {
                let path = file?.path();
                if let Some((size, false)) = examine(&path)? {
                    abandoned.push((path, size));
                }
            }
            let entries = self.entries()?;
            Ok(Inventory { store: self.clone(), gate, entries, blobs, held, abandoned })
        };
        take().with_context(self.failure())
    }
}

impl Inventory {
    /// What must stay if `root` does. A blob that is no manifest needs only itself.
    pub fn parts(&self, root: &Digest) -> Result<Stored> {
        let mut stored = Stored { blobs: [root.clone()].into(), chain_ids: Vec::new() };
        let Some(manifest) = self.parse::<Manifest>(root)? else { return Ok(stored) };
        let config = self.parse::<Config>(&manifest.config.digest)?.unwrap_or_default();
        stored.chain_ids.extend(chain_ids(&config.rootfs.diff_ids));
        stored
            .blobs
            .extend(manifest.layers.into_iter().chain([manifest.config]).map(|it| it.digest));
        Ok(stored)
    }

    fn parse<T: serde::de::DeserializeOwned>(&self, digest: &Digest) -> Result<Option<T>> {
        match self.store.document(digest) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::LimitReached) => {
                Ok(None)
            }
            bytes => Ok(oci::parse("", &bytes?).ok()),
        }
    }

    /// Removes these entries, then these blobs, and the abandoned drafts.
    pub fn remove(self, entries: &[Entry], blobs: &[Digest]) -> Result<()> {
        let remove = || -> io::Result<()> {
            entries.iter().try_for_each(|entry| self.store.remove(entry))?;
            // Or a power cut could bring back a name without its blobs.
            File::open(self.store.0.join(ENTRIES))?.sync_all()?;
            // Manifests first, so that a kill leaves none that lacks a part.
            let mut blobs: Vec<_> = blobs.iter().collect();
            blobs.sort_by_cached_key(|blob| {
                self.blobs.get(*blob).is_none_or(|size| *size > 1 << 16)
                    || !matches!(self.parse::<Manifest>(blob), Ok(Some(_)))
            });
            let drafts = self.abandoned.iter().map(|(path, _)| path.clone());
            let mut doomed = blobs.into_iter().map(|blob| self.store.blob_path(blob)).chain(drafts);
            doomed.try_for_each(|path| optional(fs::remove_file(path)).map(drop))?;
            self.store.sweep_facts()
        };
        remove().with_context(self.store.failure())
    }
}

impl Drop for Inventory {
    fn drop(&mut self) {
        let _ = self.gate.unlock();
    }
}

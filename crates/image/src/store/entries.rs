//! What keeps images in the store: names, unnamed snapshots and the steps of builds.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use pinfold_core::{Context, Digest, Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use super::{BLOBS, DRAFTS, ENTRIES, Store, optional};
use crate::{Image, Reference, digest_of, id_digits, oci};

/// Raise this, and add a migration, for any change that an older store would not survive.
const FORMAT: u32 = 1;

/// How precisely the last use of an entry is known.
const USE_GRAIN: Duration = Duration::from_secs(60);

/// How an image came into the store, which decides when it may leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Source {
    /// From the registry in its name, which can give it again.
    Pulled,
    /// From an archive.
    Loaded,
    /// From a Dockerfile.
    Built,
    /// From a sandbox.
    Snapshot,
    /// From another name.
    Tagged,
    /// It is a step of a build, kept to save doing it again.
    BuildCache,
}

impl Source {
    /// Whether the image was made on this machine.
    pub fn is_made_here(self) -> bool {
        matches!(self, Self::Snapshot | Self::Built)
    }

    /// Whether an entry stays as it is when its own image comes again from `new`.
    fn outranks(self, new: Self) -> bool {
        match new {
            Self::Snapshot => false,
            Self::Built => self == Self::Snapshot,
            // That an image can be pulled today does not make its first copy one to evict.
            Self::Pulled => true,
            _ => self.is_made_here(),
        }
    }

    /// The word for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Pulled => "pulled",
            Self::Loaded => "loaded",
            Self::Built => "built",
            Self::Snapshot => "snapshot",
            Self::Tagged => "tagged",
            Self::BuildCache => "build_cache",
        }
    }
}

/// One reason to keep an image.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    format: u32,
    /// A full reference, the image's id for one with no name, or the key of a build step.
    key: String,
    /// The image.
    pub image: Digest,
    /// How it came.
    pub source: Source,
    /// When it came, in milliseconds since the Unix epoch.
    pub created_ms: u64,
    /// When it was last used, to the minute. This is its file's time.
    #[serde(skip)]
    pub used_ms: u64,
}

fn millis(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

fn step_key(step: &Digest) -> String {
    format!("step {step}")
}

impl Entry {
    fn new(key: String, image: &Digest, source: Source) -> Self {
        let now = millis(SystemTime::now());
        Self { format: FORMAT, key, image: image.clone(), source, created_ms: now, used_ms: now }
    }

    /// Its name, if it has one.
    pub fn name(&self) -> Option<Reference> {
        self.key.contains('/').then(|| self.key.parse().ok())?
    }

    fn read(path: &Path, is_use: bool) -> io::Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let Some(mut file) = optional(File::open(path))? else { return Ok(None) };
        let (modified, mut bytes) = (file.metadata()?.modified()?, Vec::new());
        file.read_to_end(&mut bytes)?;
        if is_use && !modified.elapsed().is_ok_and(|age| age < USE_GRAIN) {
            let _ = file.set_modified(SystemTime::now());
        }
        let damaged = |error| {
            Error::new(ErrorKind::Io, format!("`{}` is damaged", path.display()))
                .with_cause(error)
                .with_hint("delete it, which forgets one image's name")
        };
        match serde_json::from_slice::<Versioned>(&bytes).map_err(damaged)?.format {
            FORMAT => {
                let entry = serde_json::from_slice(&bytes).map_err(damaged)?;
                Ok(Some(Self { used_ms: millis(modified), ..entry }))
            }
            other => Err(Error::new(
                ErrorKind::Unsupported,
                format!("an image is stored in format {other}"),
            )
            .with_hint("use the newer pinfold that stored it")
            .into()),
        }
    }
}

impl Store {
    fn entry_path(&self, key: &str) -> PathBuf {
        self.0.join(ENTRIES).join(digest_of(key).hex())
    }

    pub(super) fn sync(&self, dir: &str) -> io::Result<()> {
        File::open(self.0.join(dir))?.sync_all()
    }

    fn write(&self, entry: &Entry) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(self.0.join(DRAFTS))?;
        file.write_all(&oci::encode(entry))?;
        file.as_file().sync_all()?;
        self.sync(BLOBS)?;
        file.persist(self.entry_path(&entry.key))?;
        self.sync(ENTRIES)
    }

    /// Runs `work` while no other process changes an entry.
    fn alone<T>(&self, work: impl FnOnce() -> io::Result<T>) -> Result<T> {
        self.between_sweeps(|| {
            let turn = File::open(self.0.join(DRAFTS))?;
            turn.lock()?;
            work().and_then(|done| turn.unlock().map(|()| done))
        })
    }

    /// Keeps `image`, durably, under `name` or else under its id.
    ///
    /// A snapshot that had the name stays, with none. One that comes again stays a snapshot.
    pub fn keep(&self, name: Option<&Reference>, image: &Image, source: Source) -> Result<Entry> {
        let key = name.map_or_else(|| image.id().to_string(), |name| format!("{name:#}"));
        self.alone(|| {
            match Entry::read(&self.entry_path(&key), true)? {
                Some(old) if old.image == *image.id() && old.source.outranks(source) => {
                    return Ok(old);
                }
                Some(old) if old.image != *image.id() && old.source == Source::Snapshot => {
                    self.write(&Entry { key: old.image.to_string(), ..old })?;
                }
                _ => {}
            }
            let entry = Entry::new(key, image.id(), source);
            self.write(&entry).map(|()| entry)
        })
    }

    /// Removes an entry, unless it has been given to another image. Its blobs stay until a sweep.
    pub fn forget(&self, entry: &Entry) -> Result<()> {
        self.alone(|| self.remove(entry).and_then(|()| self.sync(ENTRIES)))
    }

    pub(super) fn remove(&self, entry: &Entry) -> io::Result<()> {
        let path = self.entry_path(&entry.key);
        match Entry::read(&path, false)? {
            Some(current) if current.image == entry.image => fs::remove_file(path),
            _ => Ok(()),
        }
    }

    /// Keeps `image` as the result of the build step with this key.
    pub fn remember(&self, step: &Digest, image: &Image) -> Result<()> {
        self.alone(|| self.write(&Entry::new(step_key(step), image.id(), Source::BuildCache)))
    }

    /// The result of the build step with this key.
    pub fn recall(&self, step: &Digest) -> Result<Option<Image>> {
        Ok(self.open_key(&step_key(step))?.map(|(_, image)| image))
    }

    fn open_key(&self, key: &str) -> Result<Option<(Entry, Image)>> {
        let held = self.between_sweeps(|| match Entry::read(&self.entry_path(key), true)? {
            Some(entry) => Ok(self.hold(&entry.image)?.map(|blob| (entry, blob))),
            None => Ok(None),
        })?;
        held.map(|(entry, blob)| Ok((entry, Image::read(self, blob)?))).transpose()
    }

    /// Finds an image by its name, by its id, or by 12 or more digits of that. An image that only
    /// a sandbox keeps is found by its whole id.
    pub fn find(&self, text: &str) -> Result<Option<Image>> {
        if let Ok(id) = text.parse() {
            return self.blob(&id)?.map(|blob| Image::read(self, blob)).transpose();
        }
        if id_digits(text).is_none() {
            let found = self.open_key(&format!("{:#}", text.parse::<Reference>()?))?;
            return Ok(found.map(|(_, image)| image));
        }
        self.entries_for(text)?.first().map(|entry| self.image(&entry.image)).transpose()
    }

    /// The entry with this name, or all those of the image with this id. What has the form of an
    /// id is never taken for a name.
    pub fn entries_for(&self, text: &str) -> Result<Vec<Entry>> {
        let Some(digits) = id_digits(text) else {
            let path = self.entry_path(&format!("{:#}", text.parse::<Reference>()?));
            return self.between_sweeps(|| Entry::read(&path, false)).map(Vec::from_iter);
        };
        let mut entries = self.entries()?;
        entries.retain(|it| it.source != Source::BuildCache && it.image.hex().starts_with(digits));
        match entries.windows(2).all(|pair| pair[0].image == pair[1].image) {
            true => Ok(entries),
            false => Err(Error::invalid(format!("more than one image's id starts with `{text}`"))),
        }
    }

    /// Every entry, in no set order.
    pub fn entries(&self) -> Result<Vec<Entry>> {
        let list = || {
            let files = optional(fs::read_dir(self.0.join(ENTRIES)))?.into_iter().flatten();
            files
                .filter_map(|file| file.and_then(|it| Entry::read(&it.path(), false)).transpose())
                .collect::<io::Result<_>>()
        };
        list().with_context(self.failure())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_of_format_1_opens_whole_and_a_newer_one_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let image = digest_of("");
        let stored = format!(
            r#"{{"format":1,"key":"docker.io/library/a:1","image":"{image}","source":"snapshot","created_ms":7}}"#
        );
        fs::write(&file, &stored).unwrap();
        let entry = Entry::read(file.path(), false).unwrap().unwrap();
        assert_eq!(entry.name(), "a:1".parse().ok());
        assert_eq!((entry.image, entry.source, entry.created_ms), (image, Source::Snapshot, 7));

        fs::write(&file, r#"{"format":2}"#).unwrap();
        assert!(Entry::read(file.path(), false).unwrap_err().to_string().contains("format 2"));
    }
}

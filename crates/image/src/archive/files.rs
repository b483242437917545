//! The files of an archive, which may be hostile. Their names never reach the filesystem.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Component, Path, PathBuf};

use pinfold_core::{Bytes, Chunk, Context, Digest, Error, ErrorKind, Result};
use pinfold_tree::BUFFER;
use pinfold_tree::tar::{Kind, Reader};

use super::BLOBS;
use crate::content::mismatch;
use crate::index::too_large;
use crate::{Blob, Store, Transfer, decompress, digest_of, oci};

const MAX_MEMBERS: usize = 1 << 16;
const MAX_NAME: usize = 512;
const MAX_LINKS: usize = 8;
/// Files up to this size wait in memory, since many are not needed and a blob costs a sync.
const SMALL: u64 = 64 << 10;
const MAX_IN_MEMORY: u64 = 64 << 20;
/// How much may follow the end of the archive and still be read.
const MAX_TRAILER: u64 = 1 << 20;

enum Content {
    Small(Vec<u8>),
    Stored(Blob),
    Link(PathBuf),
}

pub(super) struct Files<'a> {
    pub(super) store: &'a Store,
    transfer: &'a Transfer,
    /// For an archive that is a directory, whose files are taken in as they are asked for.
    dir: Option<PathBuf>,
    files: BTreeMap<PathBuf, Content>,
    in_memory: u64,
}

/// A name as a path from the archive's root, unless it leads out.
fn normal(name: &Path) -> Result<PathBuf> {
    let mut path = PathBuf::new();
    for part in name.components() {
        match part {
            Component::Normal(part) => path.push(part),
            Component::ParentDir if !path.pop() => return Err(outside(name)),
            _ => {}
        }
    }
    match path.as_os_str().len() <= MAX_NAME {
        true => Ok(path),
        false => Err(Error::invalid(format!("a name is longer than {MAX_NAME} bytes"))),
    }
}

fn outside(name: &Path) -> Error {
    Error::invalid(format!("`{:.200}` lies outside the archive", name.to_string_lossy()))
}

fn lacking(name: &str) -> Error {
    Error::invalid(format!("the archive lacks `{name:.200}`"))
        .with_hint("it may have been cut short; save or copy it again")
}

/// The digest that a file's name promises.
fn promised(path: &Path) -> Option<Digest> {
    let name = path.file_name()?.to_str()?;
    let hex = if path.parent()? == Path::new(BLOBS) { name } else { name.strip_suffix(".json")? };
    Digest::from_hex(hex).ok()
}

/// The next `size` bytes of `input`.
fn chunks(mut input: impl Read, size: u64) -> impl Iterator<Item = io::Result<Bytes>> {
    (0..size).step_by(Chunk::SIZE).map(move |start| {
        let len = (size - start).min(Chunk::SIZE as u64) as usize;
        let mut chunk = Chunk::new(len);
        input.read_exact(&mut chunk).map(|()| chunk.freeze(len)).map_err(|error| {
            match error.kind() {
                kind @ io::ErrorKind::UnexpectedEof => {
                    io::Error::new(kind, "its content ended early")
                }
                _ => error,
            }
        })
    })
}

impl<'a> Files<'a> {
    pub(super) fn new(store: &'a Store, dir: Option<PathBuf>, transfer: &'a Transfer) -> Self {
        Self { store, transfer, dir, files: BTreeMap::new(), in_memory: 0 }
    }

    /// Takes in a whole archive, in one pass: the lists that say what matters usually come last.
    pub(super) fn read(&mut self, input: impl Read + Send) -> Result<()> {
        const FAILURE: &str = "cannot read the archive";
        let mut input = decompress(self.transfer.meter(input)).context(FAILURE)?;
        let mut archive = Reader::new(&mut input);
        for _ in 0..MAX_MEMBERS {
            let Some(member) = archive.next_member()? else {
                // A compressed archive has its checksum there, and a pipe's writer expects it.
                let trailer = io::copy(&mut input.take(MAX_TRAILER), &mut io::sink());
                return trailer.map(drop).context(FAILURE);
            };
            let path = normal(&member.path)?;
            let content = match member.kind {
                Kind::File(size) => self.take(&path, size, archive.content())?,
                Kind::Symlink(target) => {
                    Content::Link(normal(&path.with_file_name("").join(target))?)
                }
                Kind::HardLink(target) => Content::Link(normal(&target)?),
                _ => continue,
            };
            self.files.insert(path, content);
        }
        Err(Error::new(ErrorKind::LimitReached, format!("it has over {MAX_MEMBERS} files")))
    }

    fn take(&mut self, path: &Path, size: u64, input: &mut impl BufRead) -> Result<Content> {
        let failure = || format!("cannot take in `{}`", path.display());
        let (content, digest) = if size <= SMALL && self.in_memory < MAX_IN_MEMORY {
            let mut bytes = Vec::with_capacity(size as usize);
            pinfold_tree::transfer(input, &mut bytes, size).with_context(failure)?;
            self.in_memory += size;
            let digest = digest_of(&bytes);
            (Content::Small(bytes), digest)
        } else {
            let mut draft = self.store.draft()?;
            draft.check_room(size)?;
            draft.append(chunks(input, size).map(|chunk| chunk.with_context(failure)))?;
            let blob = draft.commit()?;
            let digest = blob.digest().clone();
            (Content::Stored(blob), digest)
        };
        match promised(path) {
            Some(promised) if promised != digest => Err(mismatch(&promised, &digest)),
            _ => Ok(content),
        }
    }

    /// The path of the file that `name` leads to, if there is one.
    fn find(&mut self, name: &str) -> Result<Option<PathBuf>> {
        self.transfer.check()?;
        let mut path = normal(name.as_ref())?;
        if let Some(dir) = self.dir.as_ref().filter(|_| !self.files.contains_key(&path)) {
            let failure = || format!("cannot read `{}`", path.display());
            let real = match dir.join(&path).canonicalize() {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                real => real.with_context(failure)?,
            };
            if !real.starts_with(dir) || !real.is_file() {
                return Err(outside(&path));
            }
            let file = File::open(real).with_context(failure)?;
            let size = file.metadata().with_context(failure)?.len();
            let mut input = BufReader::with_capacity(BUFFER, self.transfer.meter(file));
            let content = self.take(&path, size, &mut input)?;
            self.files.insert(path.clone(), content);
        }
        for _ in 0..MAX_LINKS {
            match self.files.get(&path) {
                Some(Content::Link(target)) => path = target.clone(),
                found => return Ok(found.map(|_| path)),
            }
        }
        Ok(None)
    }

    pub(super) fn has(&mut self, name: &str) -> Result<bool> {
        Ok(self.find(name)?.is_some())
    }

    pub(super) fn document(&mut self, name: &str) -> Result<Vec<u8>> {
        match self.find(name)?.and_then(|path| self.files.get(&path)) {
            Some(Content::Small(bytes)) => Ok(bytes.clone()),
            Some(Content::Stored(blob)) if blob.size() <= oci::MAX_DOCUMENT => {
                self.store.document(blob.digest())
            }
            Some(_) => Err(too_large(&format!("`{name}`"))),
            None => Err(lacking(name)),
        }
    }

    /// The file as a blob in the store.
    pub(super) fn blob(&mut self, name: &str) -> Result<Blob> {
        match self.find(name)?.and_then(|path| self.files.get(&path)) {
            Some(Content::Small(bytes)) => self.store.put(bytes),
            Some(Content::Stored(blob)) => {
                self.store.blob(blob.digest())?.ok_or_else(|| lacking(name))
            }
            _ => Err(lacking(name)),
        }
    }
}

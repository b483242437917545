//! Blobs on their way in.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::mpsc;
use std::thread;

use pinfold_core::units::MIB;
use pinfold_core::{Bytes, Context, Digest, Result, SandboxId};
use pinfold_tree::Room;

use super::{Blob, DRAFTS, Store, optional};
use crate::Hasher;
use crate::content::mismatch;

/// How much is written before the disk is set to work on it, so that the final sync is short.
const WRITE_AHEAD: u64 = 4 * MIB;

/// How many chunks may wait to be hashed.
const IN_FLIGHT: usize = 16;

/// A blob that is being written. Dropped, it leaves nothing; after a kill, a sweep removes it.
pub struct Draft {
    store: Store,
    /// Until it is committed.
    path: Option<PathBuf>,
    file: File,
    expected: Option<Digest>,
    hasher: Hasher,
    room: Room,
    written: u64,
    started: u64,
}

/// What to do about a blob that is wanted.
pub enum Fetch {
    /// Nothing: it is there.
    Present(Blob),
    /// Ask again in a moment: someone else is writing it.
    Busy,
    /// Write it.
    Missing(Box<Draft>),
}

fn draft_name(digest: &Digest, lane: u32) -> String {
    format!("{}.{lane}", digest.hex())
}

impl Store {
    /// Starts a blob whose digest is not known yet.
    pub fn draft(&self) -> Result<Draft> {
        let name = SandboxId::random();
        self.between_sweeps(|| {
            self.claim(name.as_str())?.ok_or(io::ErrorKind::AlreadyExists.into())
        })
    }

    /// Finds a blob, or the sole right to write it in this `lane`. Everyone begins in lane 0, and
    /// moves up to get past a writer that is stuck.
    pub fn fetch(&self, digest: &Digest, lane: u32) -> Result<Fetch> {
        self.between_sweeps(|| {
            if let Some(blob) = self.hold(digest)? {
                return Ok(Fetch::Present(blob));
            }
            let Some(mut draft) = self.claim(&draft_name(digest, lane))? else {
                return Ok(Fetch::Busy);
            };
            draft.expected = Some(digest.clone());
            // The last writer may have finished between our two looks.
            Ok(self.hold(digest)?.map_or(Fetch::Missing(Box::new(draft)), Fetch::Present))
        })
    }

    /// How many bytes of a blob its writer in `lane` has.
    pub(crate) fn fetched(&self, digest: &Digest, lane: u32) -> u64 {
        self.0.join(DRAFTS).join(draft_name(digest, lane)).metadata().map_or(0, |it| it.len())
    }

    fn claim(&self, name: &str) -> io::Result<Option<Draft>> {
        let path = self.0.join(DRAFTS).join(name);
        let file = File::options().create(true).append(true).open(&path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked?,
        }
        // It may have become a blob since we opened it.
        if optional(path.metadata())?.map(|named| named.ino()) != Some(file.metadata()?.ino()) {
            return Ok(None);
        }
        if file.metadata()?.len() > 0 {
            // Its writer was killed, perhaps just after giving it a blob's name too.
            fs::remove_file(&path)?;
            return self.claim(name);
        }
        Ok(Some(Draft {
            store: self.clone(),
            path: Some(path),
            file,
            expected: None,
            hasher: Hasher::default(),
            room: Room::default(),
            written: 0,
            started: 0,
        }))
    }
}

impl Draft {
    /// How many bytes it has.
    pub fn written(&self) -> u64 {
        self.written
    }

    /// Fails at once if the disk cannot take `bytes` more.
    pub fn check_room(&self, bytes: u64) -> Result<()> {
        Room::default().take(&self.file, bytes).with_context(self.store.failure())
    }

    /// Adds all of `chunks`. They are hashed on a second thread, which is the slower half.
    pub fn append(&mut self, chunks: impl IntoIterator<Item = Result<Bytes>>) -> Result<()> {
        let (mut hasher, (sender, receiver)) =
            (self.hasher.clone(), mpsc::sync_channel::<Bytes>(IN_FLIGHT));
        let written = thread::scope(|scope| {
            scope.spawn(|| receiver.into_iter().for_each(|chunk| hasher.update(&chunk)));
            let sender = sender;
            chunks.into_iter().try_for_each(|chunk| {
                let chunk = chunk?;
                let _ = sender.send(chunk.clone());
                self.store_bytes(&chunk).with_context(self.store.failure())
            })
        });
        self.hasher = hasher;
        written
    }

    fn store_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        let room = self.room.take(&self.file, bytes.len() as u64);
        // After a failure the digest may no longer be that of the file.
        room.and_then(|()| self.file.write_all(bytes)).inspect_err(|_| self.abandon())?;
        self.written += bytes.len() as u64;
        if self.written - self.started >= WRITE_AHEAD {
            // This starts the writing of dirty pages, and drops only clean ones.
            #[cfg(target_os = "linux")]
            let _ =
                rustix::fs::fadvise(&self.file, self.started, None, rustix::fs::Advice::DontNeed);
            self.started = self.written;
        }
        Ok(())
    }

    fn abandon(&mut self) {
        self.path.take().map(fs::remove_file);
    }

    /// Makes it a blob, unless it was fetched for another digest than its content has.
    pub fn commit(mut self) -> Result<Blob> {
        let (digest, store) = (self.hasher.digest(), self.store.clone());
        if let Some(expected) = self.expected.as_ref().filter(|expected| **expected != digest) {
            return Err(mismatch(expected, &digest));
        }
        if let Some(blob) = store.blob(&digest)? {
            return Ok(blob);
        }
        self.file.sync_all().with_context(store.failure())?;
        store.between_sweeps(|| {
            let path = self.path.as_ref().ok_or(io::ErrorKind::NotFound)?;
            // Not a rename, which would replace a twin that others have locked.
            match fs::hard_link(path, store.blob_path(&digest)) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                linked => linked?,
            }
            self.path.take().map(fs::remove_file).transpose()?;
            self.file.unlock()?;
            store.hold(&digest)?.ok_or(io::ErrorKind::NotFound.into())
        })
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.store_bytes(bytes)?;
        self.hasher.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.abandon();
    }
}

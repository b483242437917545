//! The content-addressed store, shared by any number of processes that may die at any moment.
//!
//! A blob gets its name only once it is whole and on disk, and an entry is written only after all
//! the blobs that it leads to. A blob is in use while some process has it locked, and so is all
//! that a locked manifest names. Locks are taken under the store's own, which a sweep has alone.

mod draft;
mod entries;
mod facts;
mod sweep;

use std::fs::{DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pinfold_core::{Context, Digest, Error, ErrorKind, Result};

use crate::Image;
use crate::oci::{self, Config, Descriptor, Manifest};

pub use draft::{Draft, Fetch};
pub use entries::{Entry, Source};
pub(crate) use facts::Fact;
pub use sweep::{Inventory, Stored};

const BLOBS: &str = "blobs";
const DRAFTS: &str = "drafts";
const ENTRIES: &str = "entries";

/// The local images of one user. Clones are cheap.
#[derive(Clone, Debug)]
pub struct Store(Arc<Path>);

/// A blob in the store. While this exists, it is not pruned.
#[derive(Debug)]
pub struct Blob {
    digest: Digest,
    size: u64,
    _lock: File,
}

impl Blob {
    /// Its digest.
    pub fn digest(&self) -> &Digest {
        &self.digest
    }

    /// Its length in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// How a manifest would name it.
    pub fn descriptor(&self, media_type: &str) -> Descriptor {
        Descriptor { media_type: media_type.into(), digest: self.digest.clone(), size: self.size }
    }
}

/// Takes a missing file for no file.
fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

impl Store {
    /// The name of its directory in pinfold's home, beside those of the providers.
    pub const NAME: &str = "store";

    /// The store in `dir`, which is made when it is first used.
    pub fn new(dir: impl AsRef<Path>) -> Self {
        Self(dir.as_ref().into())
    }

    /// Its directory.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Where a blob is, or would be.
    pub fn blob_path(&self, digest: &Digest) -> PathBuf {
        self.0.join(BLOBS).join(digest.hex())
    }

    fn failure(&self) -> impl Fn() -> String {
        || format!("cannot use the image store `{}`", self.0.display())
    }

    /// The file whose lock guards the store.
    fn gate(&self) -> io::Result<File> {
        // The last to be made, so that its presence vouches for the others.
        let gate = self.0.join(ENTRIES);
        let gate = File::open(&gate).or_else(|_| {
            for dir in [BLOBS, DRAFTS, ENTRIES] {
                DirBuilder::new().recursive(true).mode(0o700).create(self.0.join(dir))?;
            }
            self.0.ancestors().take(2).try_for_each(|dir| File::open(dir)?.sync_all())?;
            File::open(&gate)
        })?;
        match gate.metadata()?.uid() == rustix::process::geteuid().as_raw() {
            true => Ok(gate),
            false => {
                Err(io::Error::new(io::ErrorKind::PermissionDenied, "it belongs to another user"))
            }
        }
    }

    /// Runs `work` while no sweep does.
    fn between_sweeps<T>(&self, work: impl FnOnce() -> io::Result<T>) -> Result<T> {
        let run = || {
            let gate = self.gate()?;
            gate.lock_shared()?;
            // By hand, since a child that another thread is starting has a copy of the descriptor.
            work().and_then(|done| gate.unlock().map(|()| done))
        };
        run().with_context(self.failure())
    }

    fn hold(&self, digest: &Digest) -> io::Result<Option<Blob>> {
        let Some(file) = optional(File::open(self.blob_path(digest)))? else { return Ok(None) };
        file.lock_shared()?;
        Ok(Some(Blob { digest: digest.clone(), size: file.metadata()?.len(), _lock: file }))
    }

    /// Finds a blob.
    pub fn blob(&self, digest: &Digest) -> Result<Option<Blob>> {
        self.between_sweeps(|| self.hold(digest))
    }

    /// Stores a small blob.
    pub fn put(&self, bytes: &[u8]) -> Result<Blob> {
        if let Some(blob) = self.blob(&crate::digest_of(bytes))? {
            return Ok(blob);
        }
        let mut draft = self.draft()?;
        draft.write_all(bytes).with_context(self.failure())?;
        draft.commit()
    }

    /// Reads a manifest or a configuration.
    pub fn document(&self, digest: &Digest) -> Result<Vec<u8>> {
        let failure = || format!("cannot read the stored blob `{digest}`");
        let mut bytes = Vec::with_capacity(4096);
        File::open(self.blob_path(digest))
            .and_then(|file| file.take(oci::MAX_DOCUMENT + 1).read_to_end(&mut bytes))
            .with_context(failure)?;
        match bytes.len() as u64 <= oci::MAX_DOCUMENT {
            true => Ok(bytes),
            false => Err(Error::new(ErrorKind::LimitReached, failure())
                .with_cause("it is larger than 8 MiB")),
        }
    }

    /// Opens the image whose manifest has this digest.
    pub fn image(&self, id: &Digest) -> Result<Image> {
        let missing =
            || Error::new(ErrorKind::NotFound, format!("the image `{id}` is not in the store"));
        Image::read(self, self.blob(id)?.ok_or_else(missing)?)
    }

    /// Makes an image with no name. Something must hold each of `layers` until this returns.
    pub fn assemble(&self, config: &Config, layers: &[Descriptor]) -> Result<Image> {
        let config = self.put(&oci::encode(config))?;
        let as_oci = |layer: &Descriptor| match layer.media_type.as_str() {
            "application/vnd.docker.image.rootfs.diff.tar" => oci::LAYER_TAR.into(),
            docker if docker.starts_with("application/vnd.docker.") => oci::LAYER_GZIP.into(),
            other => other.to_owned(),
        };
        let manifest = Manifest {
            schema_version: 2,
            media_type: oci::MANIFEST.into(),
            config: config.descriptor(oci::CONFIG),
            layers: layers
                .iter()
                .map(|it| Descriptor { media_type: as_oci(it), ..it.clone() })
                .collect(),
        };
        let manifest = self.put(&oci::encode(&manifest))?;
        // A sandbox's record may come to rely on it, with no entry ever written.
        self.sync(BLOBS).with_context(self.failure())?;
        Image::read(self, manifest)
    }
}

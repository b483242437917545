//! The parts of the contract that deal with stored files: layers, changes and volumes.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::text::keywords;
use crate::{
    ByteStream, Digest, FileKind, Purpose, Result, SavedMemory, Stream, VolumeName, os_path,
};

/// A provider's unpacked copies of the layers in the local store. Any can be made again.
#[async_trait]
pub trait LayerCache: Send + Sync {
    /// Gets an image ready to start from. This is where a hostile or damaged layer is refused.
    async fn unpack(&self, image: &Digest) -> Result<()>;

    /// The images that its sandboxes, in any state, were made from. The store is locked meanwhile.
    fn images_in_use(&self) -> Result<Vec<Digest>>;

    /// The chain id and size of each copy.
    fn unpacked(&self) -> Result<Vec<(Digest, u64)>>;

    /// Removes the copies with these chain ids that nothing is running on, and any left half made.
    async fn discard(&self, layers: &[Digest]) -> Result<()>;
}

/// Which of a sandbox's changes go into a layer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Part {
    /// Those to its root. A sandbox on a host directory gives all of its files.
    Root {
        /// How many of its image's topmost layers to merge in, and so replace.
        absorb: usize,
    },
    /// Those to the `cow` mount at this path, relative to it.
    Mount(PathBuf),
}

/// What comes with a [`Difference`] in a regular file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Contents {
    /// Nothing.
    None,
    /// The sandbox's version.
    After,
    /// Both versions, unless one is larger than this.
    Both(u64),
}

/// A sandbox whose files are kept from changing, in any state. It runs on when this is dropped, or
/// this process dies. Commands that arrive meanwhile wait.
#[async_trait]
pub trait Still: Send + Sync {
    /// Its changes as an uncompressed OCI layer.
    async fn layer(&self, part: Part) -> Result<ByteStream>;

    /// Compares what is at and under `path` with the image, or for a `cow` mount with the host as
    /// it is now. A directory comes before what it holds, and an added or deleted one with all of
    /// that. Times and owners alone make no difference.
    async fn diff(&self, path: &Path, contents: Contents) -> Result<Stream<DiffEvent>>;

    /// Saves its processes, if it has any and its provider can.
    async fn memory(&self, _purpose: Purpose) -> Result<Option<Box<dyn SavedMemory>>> {
        Ok(None)
    }

    /// Describes any files that are in none of its layers, and go only with its memory.
    fn only_with_memory(&self) -> Option<String> {
        None
    }

    /// Lets it run on. An error means that it did not keep still: trust nothing that was read.
    async fn release(self: Box<Self>) -> Result<()>;
}

/// The next thing in a comparison.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DiffEvent {
    /// A path that differs.
    Path(Difference),
    /// More of the old content of the latest path.
    Before(Bytes),
    /// More of its new content.
    After(Bytes),
}

/// A path that a sandbox has changed. The sandbox chose every field, so trust none on the host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Difference {
    /// Where it is inside.
    #[serde(with = "os_path")]
    pub path: PathBuf,
    /// What was there.
    pub before: Option<Version>,
    /// What is there.
    pub after: Option<Version>,
    /// Whether the sandbox made `after` by editing a file that was there at the time.
    pub edited: bool,
}

/// One side of a [`Difference`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    /// What it is.
    pub kind: FileKind,
    /// Its permission bits.
    pub mode: u32,
    /// Its length, if it is a regular file.
    pub size: u64,
    /// Where it points, if it is a link.
    pub target: Option<OsString>,
}

keywords! {
    /// The short form of a [`Difference`].
    DifferenceKind, "difference" {
        /// The path is new.
        Added = "added",
        /// Its content, mode or kind is another.
        Modified = "modified",
        /// It is gone.
        Deleted = "deleted",
    }
}

impl Difference {
    /// What happened to the path.
    pub fn kind(&self) -> DifferenceKind {
        match (&self.before, &self.after) {
            (None, _) => DifferenceKind::Added,
            (_, None) => DifferenceKind::Deleted,
            _ => DifferenceKind::Modified,
        }
    }
}

/// How an archive joins the files that are there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Import {
    /// As a copy does: a link to a directory counts as that directory.
    Copy,
    /// As an OCI layer does: entries replace what is there, and whiteouts delete.
    Layer,
}

/// A provider's named volumes.
#[async_trait]
pub trait Volumes: Send + Sync {
    /// Makes an empty one, unless it exists.
    async fn create(&self, name: &VolumeName) -> Result<()>;

    /// Describes them all.
    async fn list(&self) -> Result<Vec<VolumeInfo>>;

    /// Removes one with its files, and says whether it existed. If a sandbox in any state has it,
    /// that is a conflict.
    async fn remove(&self, name: &VolumeName) -> Result<bool>;
}

/// What a provider knows about one of its volumes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct VolumeInfo {
    /// Its name.
    pub name: VolumeName,
    /// The provider that keeps it.
    pub provider: String,
    /// When it was created, in milliseconds since the Unix epoch.
    pub created_ms: u64,
    /// The space that its files take, in bytes.
    pub size: u64,
    /// The sandboxes that have it.
    pub used_by: Vec<crate::SandboxId>,
}

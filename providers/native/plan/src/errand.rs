//! Work on stored files, which takes the sandboxes' ids and so a process of its own: the clerk.
//!
//! The clerk answers in frames: a [`Tag`] as one byte, a little-endian `u32`, and that many bytes.

use std::path::PathBuf;

use pinfold_core::{Contents, Part, os_path};
use serde::{Deserialize, Serialize};

use crate::{Ids, Pair, Plan};

/// One job for a clerk.
#[derive(Debug, Serialize, Deserialize)]
pub struct Errand {
    /// The provider's home, which relative paths start from.
    pub home: PathBuf,
    /// The host's ids that the files belong to.
    pub ids: Ids,
    /// What to do.
    pub task: Task,
}

/// What a clerk can do.
#[derive(Debug, Serialize, Deserialize)]
pub enum Task {
    /// Fills a layer's directory, and answers with its size and loose ends.
    Unpack {
        /// The directory.
        layer: PathBuf,
        /// The ids that the caller has in the sandboxes that will use it.
        place: Pair,
        /// The tar archive. Left out, it follows the order.
        archive: Option<PathBuf>,
    },
    /// Ties up a layer's loose ends, which follow the order.
    Mend {
        /// The layer's directory.
        layer: PathBuf,
        /// As it was unpacked.
        place: Pair,
        /// Those below it, the topmost first.
        base: Vec<PathBuf>,
    },
    /// Puts layers on disk, and then renames the marker of this name in each to say so.
    Settle(Vec<PathBuf>, String),
    /// Removes a directory.
    Remove(PathBuf),
    /// Answers with the space that a directory takes.
    Measure(PathBuf),
    /// Answers with a sandbox's changes as a layer.
    Pack(Subject, Part),
    /// Answers with a sandbox's differences at and under a path.
    Diff(Subject, #[serde(with = "os_path")] PathBuf, Contents),
}

/// A sandbox whose files are read.
#[derive(Debug, Serialize, Deserialize)]
pub struct Subject {
    /// How it was started.
    pub plan: Box<Plan>,
    /// Its warden, if it is running.
    pub warden: Option<i32>,
}

/// What a frame holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    /// More of the answer.
    Data,
    /// One `Difference`.
    Difference,
    /// More of that path's old content.
    Before,
    /// More of its new content.
    After,
    /// The errand's `Result`. Nothing follows.
    End,
}

impl Tag {
    /// Every tag, at the index that is its byte.
    pub const ALL: [Self; 5] = [Self::Data, Self::Difference, Self::Before, Self::After, Self::End];
}

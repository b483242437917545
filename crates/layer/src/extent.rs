//! How large a layer may be.

use pinfold_core::units::GIB;
use pinfold_core::{Error, ErrorKind, Result};
use pinfold_tree::tar::Kind;

const MAX_ENTRIES: u64 = 4_000_000;
const MAX_SIZE: u64 = 64 * GIB;
const BLOCK: u64 = 4096;

/// How much a layer holds so far.
#[derive(Default)]
pub(crate) struct Extent {
    entries: u64,
    /// On disk.
    pub(crate) size: u64,
}

pub(crate) fn too_much(what: &str) -> Error {
    Error::new(ErrorKind::LimitReached, format!("a layer cannot hold more than {what}"))
}

impl Extent {
    /// Counts an entry, and returns the most space that it can take.
    pub(crate) fn add(&mut self, kind: &Kind) -> Result<u64> {
        let bytes = match kind {
            Kind::File(size) => (*size).min(MAX_SIZE + 1).next_multiple_of(BLOCK),
            Kind::Directory => BLOCK,
            _ => 0,
        };
        (self.entries, self.size) = (self.entries + 1, self.size + bytes);
        match (self.entries, self.size) {
            (..=MAX_ENTRIES, ..=MAX_SIZE) => Ok(bytes.max(BLOCK)),
            (_, ..=MAX_SIZE) => Err(too_much("4 million entries")),
            _ => Err(too_much("64 GiB")),
        }
    }
}

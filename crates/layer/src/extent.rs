//! How large a layer may be.

use pinfold_core::units::GIB;
use pinfold_core::{Error, ErrorKind, Result};
use pinfold_tree::tar::{Kind, Member};

const MAX_ENTRIES: u64 = 4_000_000;
const MAX_SIZE: u64 = 64 * GIB;
const BLOCK: u64 = 4096;
const INODE: u64 = 256;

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
    pub(crate) fn add(&mut self, member: &Member) -> Result<u64> {
        let xattrs: usize =
            member.xattrs.iter().map(|(name, value)| name.len() + value.len()).sum();
        let bytes = INODE
            + (member.path.as_os_str().len() + xattrs) as u64
            + match &member.kind {
                Kind::File(size) => (*size).min(MAX_SIZE + 1).next_multiple_of(BLOCK),
                Kind::Directory => BLOCK,
                Kind::Symlink(target) | Kind::HardLink(target) => target.as_os_str().len() as u64,
                Kind::Fifo | Kind::Device => 0,
            };
        (self.entries, self.size) = (self.entries + 1, self.size + bytes);
        match (self.entries, self.size) {
            (..=MAX_ENTRIES, ..=MAX_SIZE) => Ok(bytes.max(BLOCK)),
            (_, ..=MAX_SIZE) => Err(too_much("4 million entries")),
            _ => Err(too_much("64 GiB")),
        }
    }
}

//! Streaming copies of file trees, shared by the host and the guest.
//!
//! A source ([`walk`] or [`read_archive`]) feeds entries to a [`Sink`] ([`ArchiveWriter`] or
//! [`Extractor`]). Files, directories and symbolic links are carried with their permissions and
//! modification times. Owners, set-id bits and special files are not; [`tar`] has those too.

mod archive;
mod extract;
mod room;
pub mod sparse;
mod staged;
pub mod tar;
mod walk;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use pinfold_core::{Error, ErrorKind, Result};

pub use archive::{ArchiveWriter, read_archive};
pub use extract::Extractor;
pub use room::{Room, default_reserve, inode_room};
pub use staged::Staged;
pub use walk::walk;

/// How deep a tree may nest. Each level holds a descriptor open.
pub const MAX_DEPTH: usize = 512;

/// The size of buffer that suits the streams of this crate. One of 128 KiB would get the slow
/// alignment that [`Chunk`](pinfold_core::Chunk) describes.
pub const BUFFER: usize = 112 << 10;

/// What every entry has.
#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    /// Its place under the root of the tree. The root's own path is empty.
    pub path: &'a Path,
    /// Its permission bits.
    pub mode: u32,
    /// When it was last written, in seconds since the Unix epoch.
    pub modified: u64,
}

/// Takes the entries of a tree, each directory before what it holds.
pub trait Sink {
    /// Takes a directory.
    fn directory(&mut self, entry: Entry<'_>) -> Result<()>;

    /// Takes a file, whose bytes are the next `size` of `content`.
    fn file(&mut self, entry: Entry<'_>, size: u64, content: &mut impl BufRead) -> Result<()>;

    /// Takes a file that is open on this machine.
    fn open_file(&mut self, entry: Entry<'_>, size: u64, file: File) -> Result<()> {
        self.file(entry, size, &mut read_buffered(file, size))
    }

    /// Takes a symbolic link.
    fn symlink(&mut self, entry: Entry<'_>, target: &Path) -> Result<()>;

    /// Completes the tree.
    fn finish(&mut self) -> Result<()>;
}

/// Reads a file of `size` bytes through a buffer that is no larger than it needs.
pub fn read_buffered(file: File, size: u64) -> BufReader<File> {
    BufReader::with_capacity(size.min(BUFFER as u64) as usize, file)
}

/// Moves exactly `size` bytes.
pub fn transfer(from: &mut impl BufRead, to: &mut impl Write, size: u64) -> io::Result<()> {
    let mut from = from.take(size);
    if size > BUFFER as u64 {
        // `io::copy` stays inside the kernel where it can, but finding that out costs system calls.
        io::copy(&mut from, to)?;
    }
    while from.limit() > 0 {
        let bytes = from.fill_buf()?;
        if bytes.is_empty() {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "its content ended early"));
        }
        to.write_all(bytes)?;
        let written = bytes.len();
        from.consume(written);
    }
    Ok(())
}

/// The error for a tree that passes [`MAX_DEPTH`].
pub fn too_deep() -> Error {
    Error::new(ErrorKind::LimitReached, format!("the tree nests deeper than {MAX_DEPTH} levels"))
}

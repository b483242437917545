//! The tar format, with its GNU and pax extensions.
//!
//! The `tar` crate handles single headers only: its reader would hold a name of any length in
//! memory, and takes an archive cut between two entries for a whole one.

mod read;
mod write;

use std::path::{Component, PathBuf};
use std::time::Duration;

use pinfold_core::{Error, Result};

pub use read::Reader;
pub use write::{write_end, write_header, write_padding};

const BLOCK: usize = 512;
const XATTR: &[u8] = b"SCHILY.xattr.";

fn padding(size: u64) -> usize {
    size.wrapping_neg() as usize % BLOCK
}

/// What a member of an archive is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A regular file of this length, whose bytes follow the header.
    File(u64),
    /// A directory.
    Directory,
    /// A symbolic link with this text.
    Symlink(PathBuf),
    /// Another name for an earlier member.
    HardLink(PathBuf),
    /// A named pipe.
    Fifo,
    /// A device. It is written as the character device 0, 0.
    Device,
}

/// The header of one member.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    /// Its name as the archive spells it. Pass it through [`confined`] before using it.
    pub path: PathBuf,
    /// What it is.
    pub kind: Kind,
    /// Its permission and set-id bits.
    pub mode: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// When it was last written, since the Unix epoch.
    pub modified: Duration,
    /// Its extended attributes.
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Member {
    /// A member that root owns, from the start of the epoch.
    pub fn new(path: impl Into<PathBuf>, kind: Kind, mode: u32) -> Self {
        let (modified, xattrs) = (Duration::ZERO, Vec::new());
        Self { path: path.into(), kind, mode, uid: 0, gid: 0, modified, xattrs }
    }
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error::invalid(read::UNREADABLE).with_cause(cause)
}

/// A name from an archive as a path under the archive's root, whose own path is empty.
pub fn confined(name: &std::path::Path) -> Result<PathBuf> {
    let parts = name.components();
    parts
        .filter(|part| !matches!(part, Component::CurDir | Component::RootDir))
        .map(|part| match part {
            Component::Normal(name) => Ok(name),
            _ => Err(outside(name)),
        })
        .collect()
}

pub(crate) fn outside(name: &std::path::Path) -> Error {
    unreadable(format_args!("`{}` lies outside the tree", name.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_field_comes_back_and_the_tar_crate_agrees() {
        let long = PathBuf::from("long/".repeat(50) + "name");
        let mut file = Member::new(&long, Kind::File(3), 0o4755);
        (file.uid, file.gid, file.modified) = (3_000_000, 7, Duration::new(1_700_000_000, 5));
        file.xattrs =
            (1..120).map(|len| (format!("user.{len}").into(), vec![b'\n'; len])).collect();
        let members = [
            file,
            Member::new("a", Kind::HardLink(long.clone()), 0o644),
            Member::new("b", Kind::Symlink(long.clone()), 0o777),
            Member::new("c", Kind::Fifo, 0o600),
            Member::new("d", Kind::Directory, 0o1777),
        ];
        let mut archive = Vec::new();
        for member in &members {
            write_header(&mut archive, member).unwrap();
            if member.kind == Kind::File(3) {
                archive.extend(b"abc");
                write_padding(&mut archive, 3).unwrap();
            }
        }
        write_end(&mut archive).unwrap();

        let mut reader = Reader::new(&archive[..]);
        let read: Vec<_> = std::iter::from_fn(|| reader.next_member().unwrap()).collect();
        assert_eq!(read, members);
        assert!(reader.is_complete());
        let mut theirs = ::tar::Archive::new(&archive[..]);
        let mut first = theirs.entries().unwrap().next().unwrap().unwrap();
        assert_eq!(first.path().unwrap(), long);
        let mtime = first.pax_extensions().unwrap().unwrap().next().unwrap().unwrap();
        assert_eq!(mtime.value(), Ok("1700000000.000000005"));
    }
}

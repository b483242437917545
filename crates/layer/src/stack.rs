//! Reading a pile of directories as overlayfs would, without mounting them.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use crate::{MOUNT_POINT, OPAQUE};

/// Never follows a link, and never waits should a named pipe take a file's place.
const OPEN: OFlags = OFlags::RDONLY
    .union(OFlags::CLOEXEC)
    .union(OFlags::NOFOLLOW)
    .union(OFlags::NONBLOCK)
    .union(OFlags::NOCTTY);

/// One directory as several layers have it, the topmost first.
#[derive(Default)]
pub struct Stack(Vec<OwnedFd>);

/// An entry in one of the layers.
pub(crate) struct Found<'a> {
    dir: BorrowedFd<'a>,
    name: &'a OsStr,
    pub(crate) stat: Stat,
}

impl<'a> Found<'a> {
    pub(crate) fn at(dir: BorrowedFd<'a>, name: &'a OsStr) -> io::Result<Option<Self>> {
        match fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            stat => Ok(Some(Self { dir, name, stat: stat? })),
        }
    }

    pub(crate) fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.stat.st_mode)
    }

    pub(crate) fn is_whiteout(&self) -> bool {
        self.kind() == FileType::CharacterDevice && self.stat.st_rdev == 0
    }

    /// Whether it stands for the absence of its name: a whiteout, or an empty mount point of ours.
    pub(crate) fn is_absence(&self) -> io::Result<bool> {
        let may_be_empty = self.kind().is_dir() || self.kind().is_file() && self.stat.st_size == 0;
        let marked = may_be_empty.then(|| self.open().ok()).flatten();
        match marked.filter(|file| fs::fgetxattr(file, MOUNT_POINT, &mut [0u8; 1]).is_ok()) {
            Some(dir) if self.kind().is_dir() => Ok(Stack::new([dir.into()]).names()?.is_empty()),
            marked => Ok(marked.is_some() || self.is_whiteout()),
        }
    }

    /// Only for a file or directory: merely opening a device can do harm.
    pub(crate) fn open(&self) -> io::Result<File> {
        Ok(fs::openat(self.dir, self.name, OPEN, Mode::empty())?.into())
    }

    pub(crate) fn target(&self) -> io::Result<PathBuf> {
        Ok(OsString::from_vec(fs::readlinkat(self.dir, self.name, [])?.into_bytes()).into())
    }
}

impl Stack {
    /// The pile of these directories, the topmost first.
    pub fn new(dirs: impl IntoIterator<Item = OwnedFd>) -> Self {
        Self(dirs.into_iter().collect())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The names in any layer, whiteouts included.
    pub(crate) fn names(&self) -> io::Result<BTreeSet<OsString>> {
        let mut names = BTreeSet::new();
        for dir in &self.0 {
            let dir = fs::openat(dir, ".", OPEN | OFlags::DIRECTORY, Mode::empty())?;
            for entry in Dir::new(dir)? {
                names.insert(OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned());
            }
        }
        names.retain(|name| name != "." && name != "..");
        Ok(names)
    }

    /// The topmost entry of this name, which may be a whiteout.
    pub(crate) fn topmost<'a>(&'a self, name: &'a OsStr) -> io::Result<Option<Found<'a>>> {
        self.0.iter().find_map(|dir| Found::at(dir.as_fd(), name).transpose()).transpose()
    }

    /// What a sandbox would see under this name.
    pub(crate) fn get<'a>(&'a self, name: &'a OsStr) -> io::Result<Option<Found<'a>>> {
        Ok(self.topmost(name)?.filter(|found| !found.is_whiteout()))
    }

    /// A subdirectory, empty if there is none, and whether it hides whatever lies below this pile.
    pub(crate) fn enter(&self, name: &OsStr) -> io::Result<(Self, bool)> {
        let mut dirs = Vec::new();
        for dir in &self.0 {
            let inner = match fs::openat(dir, name, OPEN | OFlags::DIRECTORY, Mode::empty()) {
                Err(Errno::NOENT) => continue,
                Err(Errno::NOTDIR | Errno::LOOP) => return Ok((Self(dirs), true)),
                opened => opened?,
            };
            let mut mark = [0];
            let is_opaque = fs::fgetxattr(&inner, OPAQUE, &mut mark) == Ok(1) && mark == *b"y";
            dirs.push(inner);
            if is_opaque {
                return Ok((Self(dirs), true));
            }
        }
        Ok((Self(dirs), false))
    }

    /// The directory at a relative path that leads through no link.
    pub(crate) fn descend(&self, path: &Path) -> io::Result<Self> {
        let top = Self(self.0.iter().map(OwnedFd::try_clone).collect::<io::Result<_>>()?);
        path.iter().try_fold(top, |stack, name| Ok(stack.enter(name)?.0))
    }

    /// The space that all of it takes, to the depth that trees may have. It may change meanwhile.
    pub fn disk_usage(&self) -> io::Result<u64> {
        self.usage_within(pinfold_tree::MAX_DEPTH)
    }

    fn usage_within(&self, depth: usize) -> io::Result<u64> {
        let mut size = 0;
        for name in self.names()? {
            let Some(found) = self.get(&name)? else { continue };
            let is_dir = found.kind().is_dir();
            let names = if is_dir { 1 } else { u128::from(found.stat.st_nlink).max(1) };
            size += (found.stat.st_blocks as u128 * 512 / names) as u64;
            if is_dir && depth > 0 {
                size += self.enter(&name)?.0.usage_within(depth - 1).unwrap_or(0);
            }
        }
        Ok(size)
    }

    /// Opens a regular file, following links as if the pile were `/`.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        let reversed = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let (mut ahead, mut walked, mut links) = (reversed(path), PathBuf::new(), 0);
        while let Some(name) = ahead.pop() {
            match name.as_bytes() {
                b"/" => walked.clear(),
                b".." => drop(walked.pop()),
                b"." => {}
                _ => {
                    let dir = self.descend(&walked)?;
                    let found = dir.get(&name)?.ok_or(Errno::NOENT)?;
                    match found.kind() {
                        FileType::Directory => walked.push(&name),
                        FileType::RegularFile if ahead.is_empty() => return found.open(),
                        FileType::Symlink if links < 40 => {
                            links += 1;
                            ahead.extend(reversed(&found.target()?));
                        }
                        _ => break,
                    }
                }
            }
        }
        Err(Errno::INVAL.into())
    }
}

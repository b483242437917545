//! The host's files, reached one directory at a time and never through a link.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufRead, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use pinfold_core::{Digest, FileKind, Version};
use pinfold_image::Hasher;
use pinfold_tree::read_buffered;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

const CONFINED: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC);
/// The directories above a project need not be readable.
#[cfg(target_os = "linux")]
const PASSING: OFlags = OFlags::PATH;
#[cfg(not(target_os = "linux"))]
const PASSING: OFlags = OFlags::RDONLY;

pub(super) fn cannot<'a>(verb: &'a str, path: &'a Path) -> impl Fn() -> String + Copy {
    move || format!("cannot {verb} `{}`", path.display())
}

/// What is at a path on the host.
#[derive(Clone, Copy)]
pub(super) struct Found {
    pub(super) kind: FileKind,
    pub(super) mode: u32,
    pub(super) owner: (u32, u32),
    pub(super) stamp: Stamp,
    pub(super) has_other_names: bool,
    /// Its ctime, which no program can set, in nanoseconds since the Unix epoch.
    pub(super) changed: i64,
}

/// What stays the same when a file gains or loses a name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub(super) struct Stamp {
    pub(super) inode: u64,
    pub(super) size: u64,
    pub(super) modified: i64,
}

impl From<Stat> for Found {
    fn from(stat: Stat) -> Self {
        let time =
            |seconds: i64, nanos| seconds.saturating_mul(1_000_000_000).saturating_add(nanos);
        Self {
            kind: match FileType::from_raw_mode(stat.st_mode) {
                FileType::RegularFile => FileKind::File,
                FileType::Directory => FileKind::Directory,
                FileType::Symlink => FileKind::Symlink,
                _ => FileKind::Other,
            },
            mode: (stat.st_mode & 0o7777) as _,
            owner: (stat.st_uid, stat.st_gid),
            stamp: Stamp {
                inode: stat.st_ino,
                size: stat.st_size as _,
                modified: time(stat.st_mtime, stat.st_mtime_nsec as _),
            },
            has_other_names: stat.st_nlink > 1,
            changed: time(stat.st_ctime, stat.st_ctime_nsec as _),
        }
    }
}

/// A position in the host's tree. Paths are absolute and plain, and cheapest in sorted order.
#[derive(Default)]
pub(super) struct Host {
    /// The directories from `/` down to the latest one.
    open: Vec<(OsString, OwnedFd)>,
}

impl Host {
    /// The directory at `path`. With a link anywhere on the way, there is none.
    pub(super) fn directory(&mut self, path: &Path) -> io::Result<BorrowedFd<'_>> {
        let shared =
            self.open.iter().zip(path).take_while(|((open, _), name)| open == name).count();
        self.open.truncate(shared);
        for name in path.iter().skip(shared) {
            let parent = self.open.last().map_or(fs::CWD, |(_, dir)| dir.as_fd());
            let flags = PASSING | CONFINED | OFlags::DIRECTORY;
            let dir = match fs::openat(parent, name, flags, Mode::empty()) {
                Err(Errno::NOTDIR | Errno::LOOP) => Err(Errno::NOENT),
                opened => opened,
            };
            self.open.push((name.into(), dir?));
        }
        Ok(self.open.last().ok_or(io::ErrorKind::NotFound)?.1.as_fd())
    }

    /// The directory that holds `path`, and its name there.
    pub(super) fn place<'a>(&mut self, path: &'a Path) -> io::Result<(BorrowedFd<'_>, &'a OsStr)> {
        let name = path.file_name().unwrap_or(".".as_ref());
        Ok((self.directory(path.parent().unwrap_or(path))?, name))
    }

    pub(super) fn look(&mut self, path: &Path) -> io::Result<Option<Found>> {
        let stat = |(dir, name)| Ok(fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?);
        match self.place(path).and_then(stat) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            stat => Ok(Some(stat?.into())),
        }
    }

    pub(super) fn version(&mut self, path: &Path) -> io::Result<Option<Version>> {
        let Some(Found { kind, mode, stamp, .. }) = self.look(path)? else { return Ok(None) };
        let target = (kind == FileKind::Symlink).then(|| self.target(path)).transpose()?;
        let size = if kind == FileKind::File { stamp.size } else { 0 };
        Ok(Some(Version { kind, mode, size, target }))
    }

    pub(super) fn target(&mut self, path: &Path) -> io::Result<OsString> {
        let (dir, name) = self.place(path)?;
        Ok(OsString::from_vec(fs::readlinkat(dir, name, Vec::new())?.into_bytes()))
    }

    /// Opens a file or directory for reading.
    pub(super) fn open(&mut self, path: &Path) -> io::Result<File> {
        let (dir, name) = self.place(path)?;
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | CONFINED;
        Ok(fs::openat(dir, name, flags, Mode::empty())?.into())
    }

    pub(super) fn read(&mut self, path: &Path, limit: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open(path)?.take(limit).read_to_end(&mut bytes).map(|_| bytes)
    }

    pub(super) fn digest(&mut self, path: &Path, size: u64) -> io::Result<Digest> {
        let mut input = read_buffered(self.open(path)?, size.max(1));
        let mut hasher = Hasher::default();
        while let bytes @ [_, ..] = input.fill_buf()? {
            let len = bytes.len();
            hasher.update(bytes);
            input.consume(len);
        }
        Ok(hasher.digest())
    }

    pub(super) fn names(&mut self, path: &Path) -> io::Result<Vec<OsString>> {
        let mut names = Vec::new();
        for entry in fs::Dir::new(self.open(path)?)? {
            match entry?.file_name().to_bytes() {
                b"." | b".." => {}
                name => names.push(OsStr::from_bytes(name).into()),
            }
        }
        Ok(names)
    }
}

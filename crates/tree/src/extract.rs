use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufRead};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use pinfold_core::{Context, Error, ErrorKind, Result};
use rustix::fs::{self, AtFlags, Mode, OFlags, Timespec, Timestamps, UTIME_OMIT};
use rustix::io::Errno;

use crate::staged::temporary_name;
use crate::{BUFFER, Entry, MAX_DEPTH, Sink, Staged, too_deep, transfer};

const DIRECTORY: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// A [`Sink`] that writes a tree, which may be hostile, at one path and nowhere else.
///
/// Each entry is made in a directory that is already open, and no link at or under the
/// destination is ever followed, so neither an entry nor a race can reach outside.
pub struct Extractor {
    destination: PathBuf,
    name: OsString,
    parent: OwnedFd,
    /// The directories from the root of the tree down to the latest entry.
    open: Vec<Level>,
}

struct Level {
    name: OsString,
    dir: OwnedFd,
    /// For a directory that we made: the mode and time to give it once it is filled.
    made: Option<(Mode, Timestamps)>,
}

impl Extractor {
    /// Prepares to write at exactly `destination`, whose parent must exist.
    pub fn new(destination: &Path) -> Result<Self> {
        let (parent, name) = match (destination.parent(), destination.file_name()) {
            (Some(parent), Some(name)) => (Path::new(".").join(parent), name),
            _ => (destination.to_owned(), OsStr::new(".")),
        };
        let parent = fs::open(&parent, DIRECTORY, Mode::empty())
            .with_context(|| format!("cannot write `{}`", destination.display()))?;
        Ok(Self { destination: destination.into(), name: name.into(), parent, open: Vec::new() })
    }

    /// Runs `make` with the directory and name that `path` gets.
    fn place<T>(
        &mut self,
        path: &Path,
        make: impl FnOnce(BorrowedFd<'_>, &OsStr, bool) -> io::Result<T>,
    ) -> Result<T> {
        let names = || [&*self.name].into_iter().chain(path);
        let depth = path.iter().count();
        let shared = self.open.iter().zip(names()).take_while(|(level, name)| level.name == *name);
        if shared.count() < depth {
            let message = format!("`{}` comes before its directory in the archive", path.display());
            return Err(Error::invalid(message));
        }
        self.close_below(depth)?;
        let (dir, fresh) = match self.open.last() {
            Some(level) => (level.dir.as_fd(), level.made.is_some()),
            None => (self.parent.as_fd(), false),
        };
        make(dir, path.file_name().unwrap_or(&self.name), fresh).with_context(|| {
            let whole: PathBuf = self.destination.components().chain(path.components()).collect();
            format!("cannot write `{}`", whole.display())
        })
    }

    fn close_below(&mut self, depth: usize) -> Result<()> {
        for Level { name, dir, made } in self.open.drain(depth..).rev() {
            let Some((mode, times)) = made else { continue };
            fs::fchmod(&dir, mode)
                .and_then(|()| fs::futimens(&dir, &times))
                .with_context(|| format!("cannot finish the directory `{}`", name.display()))?;
        }
        Ok(())
    }
}

fn attributes(entry: Entry<'_>) -> (Mode, Timestamps) {
    let times = Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec: entry.modified.try_into().unwrap_or(0), tv_nsec: 0 },
    };
    // Set-id bits would lend the rights of whoever extracts.
    (Mode::from_raw_mode((entry.mode & 0o1777) as _), times)
}

impl Sink for Extractor {
    fn directory(&mut self, entry: Entry<'_>) -> Result<()> {
        if entry.path.iter().count() >= MAX_DEPTH {
            return Err(too_deep());
        }
        let level = self.place(entry.path, |dir, name, _| {
            let made = match fs::mkdirat(dir, name, Mode::RWXU) {
                Err(Errno::EXIST) => None,
                made => made.map(|()| Some(attributes(entry)))?,
            };
            match fs::openat(dir, name, DIRECTORY | OFlags::NOFOLLOW, Mode::empty()) {
                Err(Errno::LOOP | Errno::NOTDIR) => Err(io::Error::new(
                    io::ErrorKind::AlreadyExists,
                    "a file or link is in the way of this directory",
                )),
                opened => Ok(Level { name: name.into(), dir: opened?, made }),
            }
        })?;
        self.open.push(level);
        Ok(())
    }

    fn file(&mut self, entry: Entry<'_>, size: u64, content: &mut impl BufRead) -> Result<()> {
        let (mode, times) = attributes(entry);
        let mut fill = |file: &mut File| -> io::Result<()> {
            transfer(content, file, size)?;
            fs::fchmod(&*file, mode)?;
            Ok(fs::futimens(&*file, &times)?)
        };
        let private = Mode::RUSR | Mode::WUSR;
        self.place(entry.path, |dir, name, fresh| {
            // In a directory that we made there is no old file to protect, and staging would
            // double the cost of a small one.
            if fresh && size <= BUFFER as u64 {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut file = fs::openat(dir, name, flags, private)?.into();
                return fill(&mut file).inspect_err(|_| {
                    let _ = fs::unlinkat(dir, name, AtFlags::empty());
                });
            }
            let mut staged = Staged::new(dir, private)?;
            fill(staged.file())?;
            staged.commit(name)
        })
    }

    fn symlink(&mut self, entry: Entry<'_>, target: &Path) -> Result<()> {
        if entry.path.as_os_str().is_empty() {
            // It would redirect the caller's next use of the destination.
            return Err(Error::new(
                ErrorKind::PermissionDenied,
                "the root of a tree cannot be a link",
            ));
        }
        self.place(entry.path, |dir, name, _| {
            match fs::symlinkat(target, dir, name) {
                Err(Errno::EXIST) => {
                    let temporary = temporary_name();
                    fs::symlinkat(target, dir, &temporary)?;
                    fs::renameat(dir, &temporary, dir, name).inspect_err(|_| {
                        let _ = fs::unlinkat(dir, &temporary, AtFlags::empty());
                    })?;
                }
                made => made?,
            }
            Ok(fs::utimensat(dir, name, &attributes(entry).1, AtFlags::SYMLINK_NOFOLLOW)?)
        })
    }

    fn finish(&mut self) -> Result<()> {
        self.close_below(0)
    }
}

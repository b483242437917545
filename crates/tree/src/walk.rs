use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use pinfold_core::{Context, Error, Result};
use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, Stat};

use crate::{Entry, MAX_DEPTH, Sink, too_deep};

/// Never waits, should a named pipe take a file's place.
const OPEN: OFlags =
    OFlags::RDONLY.union(OFlags::CLOEXEC).union(OFlags::NONBLOCK).union(OFlags::NOCTTY);

/// Feeds the file or tree at `root` to `sink`. `root` itself may be a link; no other is followed.
pub fn walk(root: &Path, sink: &mut impl Sink) -> Result<()> {
    let mut walker = Walker { root, path: PathBuf::new(), sink };
    let opened = fs::open(root, OPEN, Mode::empty()).with_context(|| walker.failure())?;
    walker.visit(opened, 0)?;
    walker.sink.finish()
}

struct Walker<'a, S> {
    root: &'a Path,
    path: PathBuf,
    sink: &'a mut S,
}

impl<S: Sink> Walker<'_, S> {
    fn visit(&mut self, opened: OwnedFd, depth: usize) -> Result<()> {
        let stat = fs::fstat(&opened).with_context(|| self.failure())?;
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => {
                self.sink.open_file(entry(&self.path, &stat), stat.st_size as u64, opened.into())
            }
            FileType::Directory if depth == MAX_DEPTH => Err(too_deep()),
            FileType::Directory => {
                self.sink.directory(entry(&self.path, &stat))?;
                let mut dir = Dir::new(opened).with_context(|| self.failure())?;
                while let Some(child) = dir.read().transpose().with_context(|| self.failure())? {
                    let name = OsStr::from_bytes(child.file_name().to_bytes());
                    if name != "." && name != ".." {
                        self.path.push(name);
                        self.visit_child(&dir, name, child.file_type(), depth + 1)?;
                        self.path.pop();
                    }
                }
                Ok(())
            }
            _ => Err(Error::invalid(self.failure()).with_cause("it is not a file or a directory")),
        }
    }

    fn visit_child(&mut self, dir: &Dir, name: &OsStr, kind: FileType, depth: usize) -> Result<()> {
        let dir = dir.fd().with_context(|| self.failure())?;
        let stat =
            || fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW).with_context(|| self.failure());
        let kind = match kind {
            FileType::Unknown => FileType::from_raw_mode(stat()?.st_mode),
            known => known,
        };
        match kind {
            FileType::RegularFile | FileType::Directory => {
                let opened = fs::openat(dir, name, OPEN | OFlags::NOFOLLOW, Mode::empty());
                self.visit(opened.with_context(|| self.failure())?, depth)
            }
            FileType::Symlink => {
                let stat = stat()?;
                let target = fs::readlinkat(dir, name, []).with_context(|| self.failure())?;
                let target = Path::new(OsStr::from_bytes(target.as_bytes()));
                self.sink.symlink(entry(&self.path, &stat), target)
            }
            _ => Ok(()),
        }
    }

    fn failure(&self) -> String {
        let path: PathBuf = self.root.components().chain(self.path.components()).collect();
        format!("cannot read `{}`", path.display())
    }
}

fn entry<'a>(path: &'a Path, stat: &Stat) -> Entry<'a> {
    let mode = Mode::from_raw_mode(stat.st_mode).bits() as _;
    Entry { path, mode, modified: stat.st_mtime.try_into().unwrap_or(0) }
}

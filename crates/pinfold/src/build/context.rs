//! The directory that a build may read. The kernel follows no link for us, so neither a link nor a
//! race leads out of it.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pinfold_core::{Context as _, Result};
use pinfold_dockerfile::Patterns;
use pinfold_tree::tar::{Kind, Member};
use pinfold_tree::{MAX_DEPTH, read_buffered, too_deep};
use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use super::tree::{Tree, Unwanted, Visitor, joined};

/// Never waits, should a named pipe take a file's place.
const OPEN: OFlags =
    OFlags::RDONLY.union(OFlags::CLOEXEC).union(OFlags::NONBLOCK).union(OFlags::NOCTTY);
const DIRECTORY: OFlags = OPEN.union(OFlags::DIRECTORY);

pub(super) struct Context {
    root: OwnedFd,
    ignored: Patterns,
}

/// One call of [`Tree::read`].
struct Walk<'a> {
    context: &'a Context,
    start: &'a Path,
    unwanted: Unwanted<'a>,
    visit: Visitor<'a>,
    /// The first name of each file that has several, by device and inode.
    names: BTreeMap<(u64, u64), PathBuf>,
}

fn failure(path: &Path) -> impl Fn() -> String {
    move || format!("cannot read `{}` in the context", Path::new(".").join(path).display())
}

fn enter(dir: &OwnedFd, name: &OsStr) -> rustix::io::Result<OwnedFd> {
    fs::openat(dir, name, DIRECTORY | OFlags::NOFOLLOW, Mode::empty())
}

/// The names in a directory, sorted, so that its digest is the same on any disk.
fn names(dir: &OwnedFd) -> rustix::io::Result<Vec<OsString>> {
    let name = |entry: fs::DirEntry| OsStr::from_bytes(entry.file_name().to_bytes()).to_owned();
    let mut names = Dir::read_from(dir)?.map(|it| it.map(name)).collect::<Result<Vec<_>, _>>()?;
    names.retain(|name| name != "." && name != "..");
    names.sort_unstable();
    Ok(names)
}

impl Context {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let root = fs::open(path, DIRECTORY, Mode::empty())
            .with_context(|| format!("cannot use `{}` as the context", path.display()))?;
        Ok(Self { root, ignored: Patterns::default() })
    }

    pub(super) fn ignoring(self, ignored: Patterns) -> Self {
        Self { ignored, ..self }
    }

    fn directory(&self, path: &Path) -> Result<OwnedFd> {
        let root = enter(&self.root, ".".as_ref());
        root.and_then(|root| path.iter().try_fold(root, |dir, name| enter(&dir, name)))
            .with_context(failure(path))
    }

    /// The directory that holds `path`, and its name there.
    fn split<'a>(&self, path: &'a Path) -> Result<(OwnedFd, &'a OsStr)> {
        Ok((
            self.directory(path.parent().unwrap_or(path))?,
            path.file_name().unwrap_or(".".as_ref()),
        ))
    }

    /// Describes `name` in `dir`, whose whole path is `path`, unless a build cannot see it.
    fn describe(&self, dir: &OwnedFd, name: &OsStr, path: &Path) -> Result<Option<(Member, Stat)>> {
        let is_ignored = self.ignored.excludes(path);
        if is_ignored && !self.ignored.may_spare_under(path) {
            return Ok(None);
        }
        if path.iter().count() > MAX_DEPTH {
            return Err(too_deep());
        }
        let stat = match fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => return Ok(None),
            stat => stat.with_context(failure(path))?,
        };
        let kind = match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory if !is_ignored || self.spares_any(dir, name, path)? => {
                Kind::Directory
            }
            _ if is_ignored => return Ok(None),
            FileType::RegularFile => Kind::File(stat.st_size as u64),
            FileType::Symlink => {
                let target = fs::readlinkat(dir, name, []).with_context(failure(path))?;
                Kind::Symlink(OsStr::from_bytes(target.as_bytes()).into())
            }
            FileType::Fifo => Kind::Fifo,
            _ => return Ok(None),
        };
        // As in Docker, the mode of the context itself keeps no user of a build out.
        let is_root = path.as_os_str().is_empty();
        let mode = if is_root { 0o755 } else { Mode::from_raw_mode(stat.st_mode).bits() as _ };
        let seconds = stat.st_mtime.try_into().unwrap_or(0);
        let modified = Duration::new(seconds, stat.st_mtime_nsec as u32);
        Ok(Some((Member { modified, ..Member::new(path, kind, mode) }, stat)))
    }

    /// Whether an ignored directory holds something that is not.
    fn spares_any(&self, parent: &OwnedFd, name: &OsStr, path: &Path) -> Result<bool> {
        // People ignore a directory because they cannot read it.
        let Ok(dir) = enter(parent, name) else { return Ok(false) };
        for name in names(&dir).with_context(failure(path))? {
            if self.describe(&dir, &name, &path.join(&name))?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Tree for Context {
    fn stat(&self, path: &Path) -> Result<Option<Member>> {
        let (dir, name) = self.split(path)?;
        Ok(self.describe(&dir, name, path)?.map(|(member, _)| member))
    }

    fn list(&self, path: &Path) -> Result<Vec<(OsString, bool)>> {
        let (dir, mut visible) = (self.directory(path)?, Vec::new());
        for name in names(&dir).with_context(failure(path))? {
            let found = self.describe(&dir, &name, &path.join(&name))?;
            visible.extend(found.map(|(member, _)| (name, member.kind == Kind::Directory)));
        }
        Ok(visible)
    }

    fn read(&self, path: &Path, unwanted: Unwanted<'_>, visit: Visitor<'_>) -> Result<()> {
        let (dir, name) = self.split(path)?;
        let mut walk = Walk { context: self, start: path, unwanted, visit, names: BTreeMap::new() };
        walk.entry(&dir, name, PathBuf::new())
    }
}

impl Walk<'_> {
    fn entry(&mut self, dir: &OwnedFd, name: &OsStr, relative: PathBuf) -> Result<()> {
        let path = joined(self.start, &relative);
        let Some((member, stat)) = self.context.describe(dir, name, &path)? else { return Ok(()) };
        let member = Member { path: relative.clone(), ..member };
        let identity = (stat.st_dev as _, stat.st_ino as _);
        match member.kind {
            _ if (self.unwanted)(&member) => Ok(()),
            Kind::Directory => {
                let dir = enter(dir, name).with_context(failure(&path))?;
                (self.visit)(member, &mut io::empty())?;
                let names = names(&dir).with_context(failure(&path))?;
                names.iter().try_for_each(|name| self.entry(&dir, name, relative.join(name)))
            }
            Kind::File(_) if self.names.contains_key(&identity) => {
                let kind = Kind::HardLink(self.names[&identity].clone());
                (self.visit)(Member { kind, ..member }, &mut io::empty())
            }
            Kind::File(size) => {
                self.names.extend((stat.st_nlink > 1).then_some((identity, relative)));
                let file = fs::openat(dir, name, OPEN | OFlags::NOFOLLOW, Mode::empty());
                let file = File::from(file.with_context(failure(&path))?);
                (self.visit)(member, &mut read_buffered(file, size).take(size))
            }
            _ => (self.visit)(member, &mut io::empty()),
        }
    }
}

//! From an archive to a directory.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use pinfold_core::units::MIB;
use pinfold_core::{Context, Import, Result};
use pinfold_tree::tar::{self, Kind, Member};
use pinfold_tree::{MAX_DEPTH, Room, too_deep, transfer};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, XattrFlags};
use rustix::io::Errno;

use self::attributes::{set_attributes, set_attributes_at, timestamps};
use crate::extent::{Extent, too_much};
use crate::stack::Found;
use crate::{LooseEnds, MAX_PATH, OPAQUE, OPAQUE_MEMBER, WHITEOUT, cannot, remove};

pub(crate) mod attributes;

/// How much may follow the end of an archive. Tools pad it to a few kilobytes.
const MAX_TRAILER: u64 = 16 * MIB;

const DIRECTORY: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// Unpacks a layer into the empty directory `root`, and reads `input` to its end. Returns the space
/// that it takes, and what [`mend`](crate::mend) must finish once the layers below exist.
///
/// The kernel resolves every path as if `root` were `/`, so nothing is written outside it.
pub fn unpack(input: &mut impl BufRead, root: OwnedFd) -> Result<(u64, LooseEnds)> {
    let mut unpacker = Unpacker::new(root, None);
    unpacker.read(input)?;
    match io::copy(&mut input.take(MAX_TRAILER), &mut io::sink())
        .context("cannot read the layer")?
    {
        MAX_TRAILER => Err(too_much("16 MiB after its end")),
        _ => Ok((unpacker.extent.size, unpacker.loose)),
    }
}

/// Unpacks an archive among the files of a sandbox, from inside it. Links may lead out of `root`.
pub fn import(input: &mut impl BufRead, root: &Path, how: Import) -> Result<()> {
    let root = std::fs::create_dir_all(root)
        .and_then(|()| File::open(root))
        .with_context(cannot("write", root))?;
    Unpacker::new(root.into(), Some(how)).read(input)?;
    // Until the host has said that this is all, it may have been cut between two members.
    io::copy(input, &mut io::sink()).map(drop).context("cannot read the archive")
}

/// A directory that is being added to. Dropping this gives it back the time that it had.
struct Visit {
    path: PathBuf,
    dir: Rc<OwnedFd>,
    times: fs::Timestamps,
}

impl Drop for Visit {
    fn drop(&mut self) {
        let _ = fs::futimens(&self.dir, &self.times);
    }
}

pub(crate) struct Unpacker {
    root: OwnedFd,
    /// How members join a live tree. Without it, they make a layer for overlayfs.
    live: Option<Import>,
    visit: Option<Visit>,
    room: Room,
    extent: Extent,
    pub(crate) loose: LooseEnds,
}

impl Unpacker {
    pub(crate) fn new(root: OwnedFd, live: Option<Import>) -> Self {
        let (room, extent, loose) = Default::default();
        Self { root, live, visit: None, room, extent, loose }
    }

    fn read(&mut self, input: &mut impl BufRead) -> Result<()> {
        let mut reader = tar::Reader::new(input);
        while let Some(mut member) = reader.next_member()? {
            member.path = tar::confined(&member.path)?;
            if let Kind::HardLink(target) = &mut member.kind {
                *target = tar::confined(target)?;
            }
            if member.path.as_os_str().len() > MAX_PATH + OPAQUE_MEMBER.len() {
                return Err(too_much("4,095 bytes in one path"));
            }
            self.add(&member, reader.content()).with_context(cannot("unpack", &member.path))?;
        }
        self.visit = None;
        Ok(())
    }

    fn count(&mut self, member: &Member) -> io::Result<()> {
        let bytes = self.extent.add(member)?;
        // A sandbox has its own guard.
        self.live.map_or_else(|| self.room.take(&self.root, bytes), |_| Ok(()))
    }

    pub(crate) fn open_dir(&self, path: &Path) -> rustix::io::Result<OwnedFd> {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        if self.live.is_some() {
            return fs::openat(&self.root, path, DIRECTORY, Mode::empty());
        }
        let confined = ResolveFlags::IN_ROOT | ResolveFlags::NO_XDEV | ResolveFlags::NO_MAGICLINKS;
        loop {
            match fs::openat2(&self.root, path, DIRECTORY, Mode::empty(), confined) {
                // Any mount or rename on the machine makes the kernel doubt a `..`.
                Err(Errno::AGAIN) => {}
                opened => return opened,
            }
        }
    }

    /// Opens a directory, and makes those on the way that the archive left out.
    fn make_dirs(&mut self, path: &Path) -> io::Result<OwnedFd> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return Ok(self.open_dir(path)?);
        };
        match self.open_dir(path) {
            Err(Errno::NOENT | Errno::NOTDIR) => {}
            opened => return Ok(opened?),
        }
        let parent = self.make_dirs(parent)?;
        if Found::at(parent.as_fd(), name)?.is_some_and(|found| !found.is_whiteout()) {
            return Err(Errno::NOTDIR.into());
        }
        let implied = Member::new(path, Kind::Directory, 0o755);
        self.count(&implied)?;
        self.directory(parent.as_fd(), name, &implied)?;
        if self.live.is_none() {
            self.loose.imply(path)?;
        }
        Ok(self.open_dir(path)?)
    }

    fn visit(&mut self, path: &Path) -> io::Result<Rc<OwnedFd>> {
        if let Some(visit) = self.visit.as_ref().filter(|visit| visit.path == path) {
            return Ok(visit.dir.clone());
        }
        self.visit = None;
        if path.iter().count() > MAX_DEPTH {
            return Err(too_deep().into());
        }
        let dir = Rc::new(self.make_dirs(path)?);
        let stat = fs::fstat(&dir)?;
        let times = timestamps(stat.st_mtime, stat.st_mtime_nsec as _);
        self.visit = Some(Visit { path: path.into(), dir: dir.clone(), times });
        Ok(dir)
    }

    /// Adds one member, whose paths are confined.
    pub(crate) fn add(&mut self, member: &Member, content: &mut impl BufRead) -> io::Result<()> {
        self.count(member)?;
        // The root's own attributes are the sandbox's business.
        let (Some(parent), Some(name)) = (member.path.parent(), member.path.file_name()) else {
            return Ok(());
        };
        let dir = self.visit(parent)?;
        let dir = dir.as_fd();
        if let Some(hidden) = name.as_bytes().strip_prefix(WHITEOUT)
            && self.live != Some(Import::Copy)
        {
            return self.whiteout(dir, parent, name, OsStr::from_bytes(hidden));
        }
        let private = Mode::RUSR | Mode::WUSR;
        match &member.kind {
            Kind::Directory => {
                self.loose.implied.remove(member.path.as_os_str());
                self.directory(dir, name, member)
            }
            Kind::File(size) => {
                let mut file = self.file(dir, name, member)?;
                transfer(content, &mut file, *size)?;
                set_attributes(file.as_fd(), member)
            }
            Kind::Symlink(target) => {
                self.replace(dir, name, || fs::symlinkat(target, dir, name))?;
                set_attributes_at(dir, name, member)
            }
            Kind::Fifo => {
                self.replace(dir, name, || fs::mknodat(dir, name, FileType::Fifo, private, 0))?;
                set_attributes_at(dir, name, member)
            }
            Kind::HardLink(target) if *target == member.path => Ok(()),
            Kind::HardLink(target) => self.link(dir, name, &member.path, target),
            // No sandbox could open it.
            Kind::Device => Ok(()),
        }
    }

    /// Runs `make`, after removing what has its name.
    fn replace<T>(
        &self,
        dir: BorrowedFd<'_>,
        name: &OsStr,
        make: impl Fn() -> rustix::io::Result<T>,
    ) -> io::Result<T> {
        match make() {
            Err(Errno::EXIST) if self.live == Some(Import::Copy) => {
                fs::unlinkat(dir, name, AtFlags::empty())?
            }
            Err(Errno::EXIST) => remove::entry(dir, name)?,
            made => return Ok(made?),
        }
        Ok(make()?)
    }

    fn file(&self, dir: BorrowedFd<'_>, name: &OsStr, member: &Member) -> io::Result<File> {
        let mode = Mode::from_raw_mode(member.mode & 0o777);
        let open = |flags| fs::openat(dir, name, OFlags::WRONLY | OFlags::CLOEXEC | flags, mode);
        // In place, so that overlayfs records it as an edit of the file below, as it did at first.
        let is_edit = self.live == Some(Import::Layer)
            && Found::at(dir, name)?.is_some_and(|old| old.kind().is_file());
        Ok(File::from(match is_edit {
            true => open(OFlags::TRUNC | OFlags::NOFOLLOW | OFlags::NONBLOCK)?,
            false => self.replace(dir, name, || open(OFlags::CREATE | OFlags::EXCL))?,
        }))
    }

    fn directory(&self, dir: BorrowedFd<'_>, name: &OsStr, member: &Member) -> io::Result<()> {
        let make = || fs::mkdirat(dir, name, Mode::from_raw_mode(member.mode & 0o777));
        let open = |flags| fs::openat(dir, name, DIRECTORY | flags, Mode::empty());
        let made = match make() {
            Ok(()) | Err(Errno::EXIST) => open(OFlags::NOFOLLOW),
            Err(error) => return Err(error.into()),
        };
        let made = match made {
            // What it leads to keeps its own attributes.
            Err(Errno::NOTDIR | Errno::LOOP) if self.live == Some(Import::Copy) => {
                return Ok(open(OFlags::empty()).map(drop)?);
            }
            Err(Errno::NOTDIR | Errno::LOOP) => {
                self.replace(dir, name, make)?;
                let made = open(OFlags::NOFOLLOW)?;
                // What it replaces hid the lower layers, and so must it.
                self.live.map_or_else(|| make_opaque(made.as_fd()), |_| Ok(()))?;
                made
            }
            made => made?,
        };
        set_attributes(made.as_fd(), member)
    }

    fn link(
        &mut self,
        dir: BorrowedFd<'_>,
        name: &OsStr,
        path: &Path,
        target: &Path,
    ) -> io::Result<()> {
        let (parent, old) = target.parent().zip(target.file_name()).ok_or(Errno::ISDIR)?;
        let linked = self.open_dir(parent).map_err(io::Error::from).and_then(|from| {
            self.replace(dir, name, || fs::linkat(&from, old, dir, name, AtFlags::empty()))
        });
        match linked {
            Err(error) if error.kind() == io::ErrorKind::NotFound && self.live.is_none() => {
                remove::entry(dir, name)?;
                self.loose.link_later(path, target)
            }
            linked => linked,
        }
    }

    fn whiteout(
        &mut self,
        dir: BorrowedFd<'_>,
        parent: &Path,
        name: &OsStr,
        hidden: &OsStr,
    ) -> io::Result<()> {
        match (name == OPAQUE_MEMBER, self.live) {
            (true, Some(_)) => remove::empty(self.open_dir(parent)?, None),
            // Overlayfs ignores the mark on the top of a layer.
            (true, None) if parent.as_os_str().is_empty() => {
                self.loose.hides_all = true;
                Ok(())
            }
            (true, None) => make_opaque(dir),
            _ if matches!(hidden.as_bytes(), b"" | b"." | b"..") => Err(Errno::INVAL.into()),
            // The housekeeping of AUFS.
            _ if hidden.as_bytes().starts_with(WHITEOUT) => Ok(()),
            (false, Some(_)) => remove::entry(dir, hidden),
            (false, None) => hide(dir, hidden),
        }
    }
}

fn make_opaque(dir: BorrowedFd<'_>) -> io::Result<()> {
    Ok(fs::fsetxattr(dir, OPAQUE, b"y", XattrFlags::empty())?)
}

/// Hides what lower layers have under `name`, and spares what this one has.
pub(crate) fn hide(dir: BorrowedFd<'_>, name: &OsStr) -> io::Result<()> {
    match Found::at(dir, name)? {
        None => Ok(fs::mknodat(dir, name, FileType::CharacterDevice, Mode::empty(), 0)?),
        Some(found) if found.kind().is_dir() => make_opaque(found.open()?.as_fd()),
        Some(_) => Ok(()),
    }
}

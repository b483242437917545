//! Reporting changes under a directory.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use pinfold_core::{Change, ChangeKind};
use pinfold_wire::record;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

const INTEREST: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::EXCL_UNLINK);

struct Watcher<'a, W> {
    inotify: &'a OwnedFd,
    root: &'a Path,
    recursive: bool,
    /// The path, under the root, of each watched directory.
    watched: BTreeMap<i32, PathBuf>,
    output: W,
}

/// Runs until the host stops reading, or `root` is gone.
pub(super) fn watch(root: &Path, recursive: bool, output: impl Write) -> io::Result<()> {
    let inotify = inotify::init(CreateFlags::NONBLOCK)?;
    let mut watcher =
        Watcher { inotify: &inotify, root, recursive, watched: BTreeMap::new(), output };
    watcher.watched.insert(inotify::add_watch(&inotify, root, INTEREST)?, PathBuf::new());
    watcher.descend(PathBuf::new(), false)?;
    record::write(&mut watcher.output, &())?;

    let mut buffer = [MaybeUninit::uninit(); 16 << 10];
    let mut events = inotify::Reader::new(&inotify, &mut buffer);
    while !watcher.watched.is_empty() {
        match events.next() {
            Ok(event) => {
                let name = OsStr::from_bytes(event.file_name().unwrap_or_default().to_bytes());
                watcher.handle(event.wd(), event.events(), name)?;
            }
            Err(Errno::AGAIN) => {
                watcher.output.flush()?;
                let host = PollFd::from_borrowed_fd(rustix::stdio::stdout(), PollFlags::empty());
                let mut fds = [PollFd::new(&inotify, PollFlags::IN), host];
                rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
                if !fds[1].revents().is_empty() {
                    return Ok(());
                }
            }
            Err(error) => return Err(error.into()),
        }
    }
    watcher.report(ChangeKind::Removed, PathBuf::new())?;
    watcher.output.flush()
}

impl<W: Write> Watcher<'_, W> {
    fn handle(&mut self, watch: i32, flags: ReadFlags, name: &OsStr) -> io::Result<()> {
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            self.descend(PathBuf::new(), false)?;
            return self.report(ChangeKind::Overflow, PathBuf::new());
        }
        if flags.contains(ReadFlags::IGNORED) {
            self.watched.remove(&watch);
        }
        let Some(dir) = self.watched.get(&watch) else { return Ok(()) };
        if name.is_empty() {
            // A subdirectory's own changes are also reported by its parent.
            let is_root = dir.as_os_str().is_empty();
            return if is_root {
                self.report(ChangeKind::Modified, PathBuf::new())
            } else {
                Ok(())
            };
        }
        let path = dir.join(name);
        if flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO) {
            self.report(ChangeKind::Created, path.clone())?;
            if flags.contains(ReadFlags::ISDIR) && self.recursive && self.add(&path)? {
                self.descend(path, true)?;
            }
            return Ok(());
        }
        if flags.contains(ReadFlags::MOVED_FROM | ReadFlags::ISDIR) {
            for (watch, _) in self.watched.extract_if(.., |_, dir| dir.starts_with(&path)) {
                let _ = inotify::remove_watch(self.inotify, watch);
            }
        }
        let removed = flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM);
        self.report(if removed { ChangeKind::Removed } else { ChangeKind::Modified }, path)
    }

    /// Watches the directories below `top`. In a new one, files may have come before the watch.
    fn descend(&mut self, top: PathBuf, is_new: bool) -> io::Result<()> {
        let mut pending = Vec::from_iter(self.recursive.then_some(top));
        while let Some(dir) = pending.pop() {
            for entry in fs::read_dir(self.root.join(&dir)).into_iter().flatten().flatten() {
                let path = dir.join(entry.file_name());
                if is_new {
                    self.report(ChangeKind::Created, path.clone())?;
                }
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) && self.add(&path)? {
                    pending.push(path);
                }
            }
        }
        Ok(())
    }

    /// Watches one directory, unless it is gone or closed to this user.
    fn add(&mut self, dir: &Path) -> io::Result<bool> {
        let flags = INTEREST | WatchFlags::ONLYDIR | WatchFlags::DONT_FOLLOW;
        match inotify::add_watch(self.inotify, self.root.join(dir), flags) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) => return Ok(false),
            watch => self.watched.insert(watch?, dir.into()),
        };
        Ok(true)
    }

    fn report(&mut self, kind: ChangeKind, path: PathBuf) -> io::Result<()> {
        record::write(&mut self.output, &Change { kind, path })
    }
}

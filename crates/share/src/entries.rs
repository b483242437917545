//! Finding, making, moving and removing directory entries.

use std::os::fd::OwnedFd;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use crate::attributes::{DAY, ENTRY};
use crate::host::{self, Stat};
use crate::message::{Reply, Request};
use crate::nodes::Link;
use crate::reserve::BLOCK;
use crate::resolve::Found;
use crate::{Result, Share, sys};

impl Share {
    pub(crate) fn lookup(&mut self, request: &mut Request<'_>, reply: &mut Reply) -> Result<()> {
        let link = Link::new(request.node, request.name()?);
        match Stat::at(self.find_directory(link.parent)?.file, &link.name) {
            Ok(stat) => {
                let id = self.meet(link, &stat)?;
                self.put_entry(id, &stat, reply)
            }
            Err(Errno::NOENT) if !self.policy.shared => {
                // Node 0 is an absence that may be cached.
                reply.u64s(&[0, 0, DAY.as_secs()]);
                reply.zeros(ENTRY - reply.len());
                self.nodes.disown(&link);
                Ok(())
            }
            Err(error) => Err(error),
        }
    }

    /// The directory in which to make an entry, if there is room for one.
    fn prepare(&mut self, parent: u64) -> Result<Found> {
        self.nodes.check_room()?;
        let dir = self.find_directory(parent)?;
        self.take_space(parent, &dir.file, BLOCK)?;
        Ok(dir)
    }

    /// Answers with the node of a file that was just made.
    fn put_new(&mut self, link: Link, stat: &Stat, reply: &mut Reply) -> Result<u64> {
        // Whatever had this name or number before is another file.
        self.nodes.numbers.unalias(stat.key());
        let id = self.nodes.add(stat);
        self.nodes.get_mut(id)?.lookups = 1;
        self.give_name(id, link);
        self.put_entry(id, stat, reply).map(|()| id)
    }

    fn make(
        &mut self,
        request: &Request<'_>,
        name: &[u8],
        reply: &mut Reply,
        make: impl FnOnce(&OwnedFd) -> Result<()>,
    ) -> Result<()> {
        let dir = self.prepare(request.node)?.file;
        sys::as_owner(request.uid, request.gid, || make(&dir))?;
        self.put_new(Link::new(request.node, name), &Stat::at(&dir, name)?, reply).map(drop)
    }

    pub(crate) fn make_symlink(
        &mut self,
        request: &mut Request<'_>,
        reply: &mut Reply,
    ) -> Result<()> {
        let (name, target) = (request.name()?, request.string()?);
        self.make(request, name, reply, |dir| fs::symlinkat(target, dir, name))
    }

    pub(crate) fn make_directory(
        &mut self,
        request: &mut Request<'_>,
        reply: &mut Reply,
    ) -> Result<()> {
        let ([mode, _], name) = (request.u32s()?, request.name()?);
        self.make(request, name, reply, |dir| fs::mkdirat(dir, name, Mode::from_raw_mode(mode)))
    }

    pub(crate) fn make_node(&mut self, request: &mut Request<'_>, reply: &mut Reply) -> Result<()> {
        let ([mode, device, _, _], name) = (request.u32s()?, request.name()?);
        let kind = FileType::from_raw_mode(mode);
        match kind {
            FileType::RegularFile | FileType::Fifo | FileType::Socket => {}
            FileType::CharacterDevice | FileType::BlockDevice if !self.policy.on_host => {}
            _ => return Err(Errno::PERM),
        }
        self.check_mode(kind, mode)?;
        let mode = Mode::from_raw_mode(mode);
        self.make(request, name, reply, |dir| fs::mknodat(dir, name, kind, mode, device.into()))
    }

    pub(crate) fn create(&mut self, request: &mut Request<'_>, reply: &mut Reply) -> Result<()> {
        let ([flags, mode, _, _], name) = (request.u32s()?, request.name()?);
        let flags = OFlags::from_bits_retain(flags);
        self.check_mode(FileType::RegularFile, mode)?;
        let dir = self.prepare(request.node)?.file;
        self.handles.check_room()?;
        host::afford(rustix::io::fcntl_dupfd_cloexec(&dir, 0)?)?;
        // Always exclusive, since what is already there could be a link or a pipe.
        let how = crate::files::access(flags) | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let create = || fs::openat(&dir, name, how, Mode::from_raw_mode(mode));
        let file = match sys::as_owner(request.uid, request.gid, create) {
            // Someone else was first. The kernel starts over, and checks that file's permissions.
            Err(Errno::EXIST) if !flags.contains(OFlags::EXCL) => return Err(Errno::STALE),
            file => file?,
        };
        let id = self.put_new(Link::new(request.node, name), &Stat::of(&file)?, reply)?;
        self.put_handle(id, Some(file), flags, reply)
    }

    pub(crate) fn link(&mut self, request: &mut Request<'_>, reply: &mut Reply) -> Result<()> {
        let (id, name) = (request.u64()?, request.name()?);
        let file = self.find(id)?.file;
        let dir = self.prepare(request.node)?.file;
        fs::linkat(fs::CWD, host::path_of(&file), dir, name, AtFlags::SYMLINK_FOLLOW)?;
        self.give_name(id, Link::new(request.node, name));
        let stat = self.changed(id, &file)?;
        self.nodes.get_mut(id)?.lookups += 1;
        self.put_entry(id, &stat, reply)
    }

    pub(crate) fn remove(&mut self, request: &mut Request<'_>, flags: AtFlags) -> Result<()> {
        let link = Link::new(request.node, request.name()?);
        let dir = self.find_directory(link.parent)?.file;
        self.hold_if_open(&link);
        fs::unlinkat(dir, &*link.name, flags)?;
        if let Some(id) = self.nodes.detach(&link) {
            self.lost_name(id);
        }
        self.nodes.tidy(link.parent);
        Ok(())
    }

    pub(crate) fn rename(
        &mut self,
        request: &mut Request<'_>,
        to: u64,
        flags: RenameFlags,
    ) -> Result<()> {
        let (from, to) = (Link::new(request.node, request.name()?), Link::new(to, request.name()?));
        let from_dir = self.find_directory(from.parent)?.file;
        let to_dir = self.find_directory(to.parent)?.file;
        if flags.contains(RenameFlags::WHITEOUT) {
            if self.policy.on_host {
                return Err(Errno::PERM);
            }
            self.take_space(from.parent, &from_dir, BLOCK)?;
        }
        self.hold_if_open(&to);
        let moving = self.nodes.at(&from).and_then(|id| Some((id, self.find(id).ok()?.file)));
        fs::renameat_with(from_dir, &*from.name, to_dir, &*to.name, flags)?;

        let parents = [from.parent, to.parent];
        let (moved, displaced) = (self.nodes.detach(&from), self.nodes.detach(&to));
        if let Some(id) = moved {
            self.nodes.attach(id, to);
        }
        match displaced {
            Some(id) if flags.contains(RenameFlags::EXCHANGE) => self.nodes.attach(id, from),
            Some(id) => self.lost_name(id),
            None => {}
        }
        if let Some((id, file)) = moving {
            // The rename is done, whatever comes of this.
            let _ = self.changed(id, file);
        }
        parents.into_iter().for_each(|parent| self.nodes.tidy(parent));
        Ok(())
    }

    /// A handle that has yet to be reopened would be lost with the name.
    fn hold_if_open(&mut self, link: &Link) {
        if let Some(id) = self.nodes.at(link) {
            let _ = self.held(id);
        }
    }

    fn lost_name(&mut self, id: u64) {
        let Ok(node) = self.nodes.get_mut(id) else { return };
        node.removed = node.links.is_empty();
        // An overlay cannot copy a file up by a name that is gone, so reopen it by another.
        if !node.removed && node.writers == 0 && !self.policy.shared {
            node.file = None;
        }
        self.nodes.tidy(id);
    }
}

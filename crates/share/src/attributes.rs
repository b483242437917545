//! Reporting and changing a file's attributes.

use std::os::fd::AsFd;
use std::time::{Duration, SystemTime};

use rustix::fs::{self, AtFlags, FileType, OFlags, Timespec, Timestamps};
use rustix::io::Errno;

use crate::abi::{self, set};
use crate::host::{self, Stat};
use crate::message::{Reply, Request};
use crate::settle::Seen;
use crate::{Result, Share};

pub(crate) const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// Without it, each directory of each path would cost two round trips.
const MOMENT: Duration = Duration::from_millis(100);

pub(crate) const SET_ID: u32 = libc::S_ISUID | libc::S_ISGID;
/// The sizes of `fuse_attr` and `fuse_entry_out`.
const ATTRIBUTES: usize = 88;
pub(crate) const ENTRY: usize = 40 + ATTRIBUTES;

/// Whether a write now could get this same time. Before Linux 6.13, files get the last tick's.
fn is_recent((seconds, nanos): (i64, u32)) -> bool {
    const TICKS: Duration = Duration::from_millis(20);
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    Duration::new(seconds.max(0) as u64, nanos) > now.saturating_sub(TICKS)
}

impl Share {
    /// How long the machine may cache a name or attributes.
    fn lifetime(&self, kind: FileType) -> Duration {
        match self.policy.shared {
            false => DAY,
            true if kind.is_dir() => MOMENT,
            true => Duration::ZERO,
        }
    }

    pub(crate) fn put_entry(&mut self, id: u64, stat: &Stat, reply: &mut Reply) -> Result<()> {
        let lifetime = self.lifetime(stat.kind());
        reply.u64s(&[id, 0, lifetime.as_secs(), lifetime.as_secs()]);
        reply.u32s(&[lifetime.subsec_nanos(); 2]);
        self.put_stat(id, stat, reply)
    }

    fn put_attributes(&mut self, id: u64, stat: &Stat, reply: &mut Reply) -> Result<()> {
        let lifetime = self.lifetime(stat.kind());
        reply.u64s(&[lifetime.as_secs()]);
        reply.u32s(&[lifetime.subsec_nanos(), 0]);
        self.put_stat(id, stat, reply)
    }

    fn put_stat(&mut self, id: u64, stat: &Stat, reply: &mut Reply) -> Result<()> {
        let node = self.nodes.get_mut(id)?;
        let mut seen = Seen::from(stat);
        if self.policy.shared {
            // The kernel drops a file's pages when its time changes, even by a nanosecond.
            if std::mem::take(&mut node.outdated) {
                node.racy = false;
                seen.modified.1 ^= u32::from(seen.modified == node.seen.modified);
            }
            node.racy |= is_recent(seen.modified);
        }
        node.seen = seen;
        let (mode, stat) = (stat.mode(), &stat.0);
        let mut times = [stat.stx_atime, stat.stx_mtime, stat.stx_ctime];
        times[1].tv_nsec = seen.modified.1;
        let (major, minor) = (stat.stx_rdev_major, stat.stx_rdev_minor);
        let device = minor & 0xff | major << 8 | (minor & !0xff) << 12;
        reply.u64s(&[node.number, stat.stx_size, stat.stx_blocks]);
        reply.u64s(&times.map(|time| time.tv_sec as u64));
        reply.u32s(&times.map(|time| time.tv_nsec));
        reply.u32s(&[mode, stat.stx_nlink, stat.stx_uid, stat.stx_gid]);
        reply.u32s(&[device, stat.stx_blksize, 0]);
        Ok(())
    }

    pub(crate) fn get_attributes(&mut self, id: u64, reply: &mut Reply) -> Result<()> {
        let node = self.nodes.get(id)?;
        if node.removed && node.file.is_none() {
            // The machine uses pipes, sockets and working directories without opening them here.
            let seen = &node.seen;
            reply.zeros(16);
            reply.u64s(&[node.number, seen.size, 0]);
            reply.u64s(&[seen.modified.0 as u64; 3]);
            reply.u32s(&[seen.modified.1; 3]);
            reply.u32s(&[seen.mode, 0, seen.uid, seen.gid, 0, 0, 0]);
            return Ok(());
        }
        let found = self.find(id)?;
        self.put_attributes(id, &found.stat, reply)
    }

    pub(crate) fn set_attributes(
        &mut self,
        request: &mut Request<'_>,
        reply: &mut Reply,
    ) -> Result<()> {
        let [valid, _] = request.u32s()?;
        let [_, size, _, accessed, modified, _] = request.u64s()?;
        let [accessed_nanos, modified_nanos, _, mode, _, uid, gid, _] = request.u32s()?;
        let has = |bits| valid & bits != 0;
        let found = self.find(request.node)?;
        let (file, kind) = (&found.file, found.stat.kind());
        if has(set::MODE) {
            self.check_mode(kind, mode)?;
        }
        if has(set::UID | set::GID) {
            let id = |bit, id| if has(bit) { id } else { u32::MAX };
            host::change_owner(file, id(set::UID, uid), id(set::GID, gid))?;
        }
        if has(set::MODE) {
            host::change_mode(file, mode)?;
        }
        // A `chown` that names neither id arrives empty, and it too clears the bits.
        if has(set::SIZE) || valid == 0 {
            self.drop_privileges(request.node, file, has(set::KILL_SUIDGID) || valid == 0)?;
        }
        if has(set::SIZE) {
            fs::ftruncate(host::reopen(file, OFlags::WRONLY)?, size)?;
        }
        if has(set::ATIME | set::MTIME) {
            let time = |given, now, seconds, nanos: u32| match (has(given), has(now)) {
                (false, _) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
                (true, true) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
                (true, false) => Timespec { tv_sec: seconds as i64, tv_nsec: nanos.into() },
            };
            let times = Timestamps {
                last_access: time(set::ATIME, set::ATIME_NOW, accessed, accessed_nanos),
                last_modification: time(set::MTIME, set::MTIME_NOW, modified, modified_nanos),
            };
            fs::utimensat(fs::CWD, host::path_of(file), &times, AtFlags::empty())?;
        }
        let stat = self.changed(request.node, file)?;
        self.put_attributes(request.node, &stat, reply)
    }

    pub(crate) fn check_mode(&self, kind: FileType, mode: u32) -> Result<()> {
        match kind {
            FileType::Symlink => Err(Errno::OPNOTSUPP),
            FileType::Directory => Ok(()),
            _ if self.policy.on_host && mode & SET_ID != 0 => Err(Errno::PERM),
            _ => Ok(()),
        }
    }

    /// Clears the set-id bits of a file that is about to change, if the kernel `asked` or the
    /// policy says so. The host's kernel sees to file capabilities.
    pub(crate) fn drop_privileges(&mut self, id: u64, file: impl AsFd, asked: bool) -> Result<()> {
        if !asked && !self.policy.on_host {
            return Ok(());
        }
        let stat = Stat::of(&file)?;
        let is_group_id = self.policy.on_host || stat.mode() & libc::S_IXGRP != 0;
        let bits = if is_group_id { SET_ID } else { libc::S_ISUID };
        if stat.kind().is_file() && stat.mode() & bits != 0 {
            host::change_mode(&file, stat.mode() & !bits)?;
            self.expire_attributes(id);
        }
        Ok(())
    }

    /// The only notification used. Dropping pages or names would wait for locks that the kernel
    /// holds while it waits for a reply, which may be behind the notification.
    pub(crate) fn expire_attributes(&mut self, id: u64) {
        let (mut notice, no_pages) = (Reply::new(), -1i64);
        notice.u64s(&[id, no_pages as u64, 0]);
        self.replies.push_back(notice.notification(abi::NOTIFY_INVAL_INODE));
    }

    pub(crate) fn read_link(&mut self, id: u64, reply: &mut Reply) -> Result<()> {
        reply.bytes(fs::readlinkat(self.find(id)?.file, "", [])?.as_bytes());
        Ok(())
    }
}

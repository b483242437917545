//! Working on the host's files through descriptors that merely point at them.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Statx, StatxFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::Result;

/// The descriptors left for passing use, and for the rest of the process.
const SPARE_DESCRIPTORS: u64 = 128;

/// Which file of the host's. The mount counts, because one of two may be read-only.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub(crate) mount: u64,
    pub(crate) device: u64,
    pub(crate) inode: u64,
}

pub(crate) struct Stat(pub(crate) Statx);

impl Stat {
    pub(crate) fn of(file: impl AsFd) -> Result<Self> {
        Self::at(file, b"")
    }

    pub(crate) fn at(dir: impl AsFd, name: &[u8]) -> Result<Self> {
        let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
        fs::statx(dir, name, flags, StatxFlags::BASIC_STATS | StatxFlags::MNT_ID).map(Self)
    }

    pub(crate) fn mode(&self) -> u32 {
        self.0.stx_mode.into()
    }

    pub(crate) fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode())
    }

    pub(crate) fn key(&self) -> Key {
        let device = fs::makedev(self.0.stx_dev_major, self.0.stx_dev_minor);
        Key { mount: self.0.stx_mnt_id, device, inode: self.0.stx_ino }
    }

    pub(crate) fn is_hard_linked(&self) -> bool {
        !self.kind().is_dir() && self.0.stx_nlink > 1
    }
}

/// A path to the very thing that `file` points at, even if that is a symbolic link.
pub(crate) fn path_of(file: impl AsFd) -> String {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())
}

/// Opens a regular file, and nothing else: a pipe could block, and merely opening a device can
/// do harm.
pub(crate) fn reopen(file: impl AsFd, flags: OFlags) -> Result<OwnedFd> {
    // Through a `/proc` in the tree, the machine would have this process's memory.
    if !Stat::of(&file)?.kind().is_file() || fs::fstatfs(&file)?.f_type == fs::PROC_SUPER_MAGIC {
        return Err(Errno::ACCESS);
    }
    // Someone's lease on the file would block too.
    fs::open(path_of(&file), flags | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty())
}

/// Fails unless the process can afford to keep a descriptor like this new one.
pub(crate) fn afford(file: impl AsFd) -> Result<()> {
    // The lowest free number is always taken, so this counts for every share in the process.
    let needed = file.as_fd().as_raw_fd() as u64 + SPARE_DESCRIPTORS;
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    if needed < limit { Ok(()) } else { Err(Errno::NFILE) }
}

pub(crate) fn is_on_overlay(file: impl AsFd) -> bool {
    const OVERLAYFS: fs::FsWord = 0x794c_7630;
    fs::fstatfs(file).is_ok_and(|disk| disk.f_type == OVERLAYFS)
}

pub(crate) fn change_mode(file: impl AsFd, mode: u32) -> Result<()> {
    fs::chmod(path_of(&file), Mode::from_raw_mode(mode))
}

/// An id of `u32::MAX` stays as it is.
pub(crate) fn change_owner(file: impl AsFd, uid: u32, gid: u32) -> Result<()> {
    let uid = (uid != u32::MAX).then(|| fs::Uid::from_raw(uid));
    let gid = (gid != u32::MAX).then(|| fs::Gid::from_raw(gid));
    fs::chownat(file, "", uid, gid, AtFlags::EMPTY_PATH)
}

/// Reads until `buffer` is full or the file ends.
pub(crate) fn read_at(file: impl AsFd, buffer: &mut [u8], offset: u64) -> Result<usize> {
    let mut length = 0;
    while length < buffer.len() {
        let offset = offset.saturating_add(length as u64);
        match rustix::io::pread(&file, &mut buffer[length..], offset)? {
            0 => break,
            more => length += more,
        }
    }
    Ok(length)
}

//! Giving what was unpacked its owner, mode, extended attributes and time.

use std::ffi::OsStr;
use std::io;
use std::os::fd::BorrowedFd;

use pinfold_tree::tar::{Kind, Member};
use rustix::fs::{self, AtFlags, Gid, Mode, Timespec, Timestamps, UTIME_OMIT, Uid, XattrFlags};
use rustix::io::Errno;

use crate::is_carried;

const NOBODY: u32 = 65_534;

pub(super) fn timestamps(tv_sec: i64, tv_nsec: i64) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec, tv_nsec },
    }
}

fn times(member: &Member) -> Timestamps {
    let seconds = member.modified.as_secs().try_into().unwrap_or(0);
    timestamps(seconds, member.modified.subsec_nanos().into())
}

/// Returns the mode that suits the owner that it got. An id that the namespace lacks becomes
/// nobody's or, lacking that too, stays ours, and then no set-id bit may lend it.
fn set_owner(
    member: &Member,
    chown: impl Fn(Option<Uid>, Option<Gid>) -> rustix::io::Result<()>,
) -> io::Result<u32> {
    // To the kernel, the largest id means "leave it as it is".
    let user = |id: u32| Some(Uid::from_raw(id.min(u32::MAX - 1)));
    let group = |id: u32| Some(Gid::from_raw(id.min(u32::MAX - 1)));
    let mapped = |changed| match changed {
        Err(Errno::INVAL) => Ok(false),
        changed => changed.map(|()| true),
    };
    let mut mode = member.mode;
    if !mapped(chown(user(member.uid), group(member.gid)))? {
        if !mapped(chown(user(member.uid), None))? {
            mapped(chown(user(NOBODY), None))?;
            mode &= !0o4000;
        }
        if !mapped(chown(None, group(member.gid)))? {
            mapped(chown(None, group(NOBODY)))?;
            mode &= !0o2000;
        }
    }
    Ok(mode)
}

/// For a file or directory. A change of owner clears set-id bits and capabilities, so it is first.
pub(crate) fn set_attributes(file: BorrowedFd<'_>, member: &Member) -> io::Result<()> {
    // Looking costs less than changing.
    let stat = fs::fstat(file)?;
    let mode = match (stat.st_uid, stat.st_gid) == (member.uid, member.gid) {
        true => member.mode,
        false => set_owner(member, |uid, gid| fs::fchown(file, uid, gid))?,
    };
    if stat.st_mode & 0o7777 != mode {
        fs::fchmod(file, Mode::from_raw_mode(mode))?;
    }
    for (name, value) in member.xattrs.iter().filter(|(name, _)| is_carried(name)) {
        match fs::fsetxattr(file, &name[..], value, XattrFlags::empty()) {
            // A capability for a root that this namespace lacks.
            Ok(()) | Err(Errno::INVAL) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(fs::futimens(file, &times(member))?)
}

/// For a link or a named pipe that was just made, and cannot be opened.
pub(super) fn set_attributes_at(
    dir: BorrowedFd<'_>,
    name: &OsStr,
    member: &Member,
) -> io::Result<()> {
    let mode =
        set_owner(member, |uid, gid| fs::chownat(dir, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW))?;
    if member.kind == Kind::Fifo {
        fs::chmodat(dir, name, Mode::from_raw_mode(mode), AtFlags::empty())?;
    }
    Ok(fs::utimensat(dir, name, &times(member), AtFlags::SYMLINK_NOFOLLOW)?)
}

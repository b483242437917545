//! The system calls that rustix lacks.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use rustix::io::Errno;
use rustix::process::{getegid, geteuid};
use rustix::process::{parent_process_death_signal, set_parent_process_death_signal};

use crate::Result;
use crate::locks::Range;

/// Makes what `create` creates belong to these ids. One that is not mapped stays the process's.
///
/// Unlike a later `chown`, this leaves no moment with the wrong owner, and set-group-id
/// directories work by themselves.
pub(crate) fn as_owner<T>(uid: u32, gid: u32, create: impl FnOnce() -> T) -> T {
    let own = (geteuid().as_raw(), getegid().as_raw());
    if own == (uid, gid) {
        return create();
    }
    let signal = parent_process_death_signal();
    set_file_ids(uid, gid);
    let created = create();
    set_file_ids(own.0, own.1);
    // Any change of ids clears it.
    if let Ok(signal @ Some(_)) = signal {
        let _ = set_parent_process_death_signal(signal);
    }
    created
}

fn set_file_ids(uid: u32, gid: u32) {
    // SAFETY: both take a plain number and touch no memory.
    unsafe {
        libc::setfsgid(gid);
        libc::setfsuid(uid);
    }
}

/// Locks or unlocks a range for the open file description, without waiting.
pub(crate) fn lock(file: impl AsFd, range: Range) -> Result<()> {
    control(file, libc::F_OFD_SETLK, range).map(drop)
}

/// A lock that stands in the way of `range`. Its kind is `F_UNLCK` if none does.
pub(crate) fn obstacle(file: impl AsFd, range: Range) -> Result<Range> {
    control(file, libc::F_OFD_GETLK, range)
}

fn control(file: impl AsFd, command: libc::c_int, range: Range) -> Result<Range> {
    // A length of 0 means all the rest.
    let length = if range.last == i64::MAX { 0 } else { range.last - range.first + 1 };
    let mut lock = libc::flock {
        l_type: range.kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: range.first,
        l_len: length,
        l_pid: 0,
    };
    // SAFETY: the descriptor is borrowed, and both commands take a pointer to one `flock`, which
    // outlives the call.
    if unsafe { libc::fcntl(file.as_fd().as_raw_fd(), command, &raw mut lock) } < 0 {
        return Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO));
    }
    let last = if lock.l_len == 0 { i64::MAX } else { lock.l_start + (lock.l_len - 1) };
    Ok(Range { first: lock.l_start, last, kind: lock.l_type.into() })
}

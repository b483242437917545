//! The one system call that has no safe wrapper.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

/// Hands the kernel a whole iptables table, in the layout of the family that `level` names.
pub(crate) fn replace_table(socket: &OwnedFd, level: i32, table: &[u8]) -> io::Result<()> {
    const SET_REPLACE: i32 = 64;
    let (start, len) = (table.as_ptr().cast(), table.len() as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes, which the slice has. It writes only to the table's
    // array of counters, which our one caller leaves null and empty.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, SET_REPLACE, start, len) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

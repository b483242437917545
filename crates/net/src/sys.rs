//! The calls that `rustix` does not wrap. This is the crate's only `unsafe` code.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};
use std::os::fd::{AsFd, AsRawFd};

/// Makes name lookup safe in a statically linked program. It must precede every lookup.
///
/// glibc would load whatever modules `/etc/nsswitch.conf` names, such as systemd's. They bring a
/// second C library with them, which need not match ours and can crash. `files` and `dns` are
/// built in.
pub fn prepare_lookups() {
    #[cfg(target_env = "gnu")]
    {
        static DONE: std::sync::Once = std::sync::Once::new();
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        // SAFETY: the signature is that of <nss.h>, and both arguments are C strings that live for
        // ever. None of our threads is in the middle of a lookup, since each comes here first.
        DONE.call_once(|| unsafe {
            let has_loader = libc::getauxval(libc::AT_BASE) != 0;
            if !has_loader {
                __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr());
            }
        });
    }
}

/// How many bytes a TCP socket's peer has yet to acknowledge.
pub(crate) fn unacknowledged(socket: impl AsFd) -> usize {
    let mut bytes: c_int = 0;
    // SAFETY: the request writes one `int`, or fails and writes nothing.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
    bytes as usize
}

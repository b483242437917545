//! Name lookup that is safe in a statically linked program.
//!
//! glibc would load whatever modules `/etc/nsswitch.conf` names, such as systemd's. They bring a
//! second C library with them, which need not match ours and can crash. `files` and `dns` are
//! built in.

/// Must be called before any name is looked up. It reads a file, so `run` puts it off.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
pub(crate) fn use_built_in() {
    use std::ffi::{c_char, c_int};

    static DONE: std::sync::Once = std::sync::Once::new();
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    DONE.call_once(|| {
        // SAFETY: the signature is that of <nss.h>, and both arguments are C strings that live for
        // ever. No thread is in the middle of a lookup, since each comes through here first.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    });
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub(crate) fn use_built_in() {}

//! The static program that builds a native sandbox and becomes its guest.
//!
//! It is a program of its own because Rust is not safe after a fork of a threaded process, and the
//! library's caller may be any program. It splits in two:
//!
//! - the **warden** stays on the host, makes the sandbox's directory, ids and cgroups, and removes
//!   them when the sandbox or its owner dies;
//! - **init** is PID 1 of the new namespaces, builds the root filesystem, gives up its privileges
//!   and turns into the guest.
//!
//! The two work at the same time, and meet in `handoff`. Started for an errand, it is a **clerk**
//! instead, which unpacks, reads and removes stored files.
//!
//! For a sandbox with a second boundary, init starts the **porter** in place of the guest, and this
//! same program runs once more behind that boundary, as the **tenant**.

mod clerk;
mod handoff;
mod init;
mod porter;
mod seccomp;
mod sys;
mod tenant;
mod warden;

use std::os::unix::net::UnixStream;

use pinfold_capture::Kernel;
use pinfold_guest::sys::close_all_but;

/// The name under which the launcher starts again as init.
const INIT_NAME: &std::ffi::CStr = c"pinfold-guest";

/// Runs the launcher, whose standard input is a socket to whoever started it.
pub fn main() -> i32 {
    let mut words = std::env::args_os();
    let name = words.next().unwrap_or_default();
    match words.next_back() {
        Some(_) if name == tenant::MODPROBE => return tenant::modprobe(),
        Some(word) if word == tenant::LINUX => return tenant::run(Kernel::Linux),
        Some(word) if word == tenant::GVISOR => return tenant::run(Kernel::Gvisor),
        _ => {}
    }
    let is_init = name.as_encoded_bytes() == INIT_NAME.to_bytes();
    match take_socket() {
        Ok(socket) if is_init => init::run(socket),
        Ok(socket) => warden::run(socket),
        Err(_) => 1,
    }
}

/// Leaves the socket as the only descriptor besides three of `/dev/null`.
fn take_socket() -> std::io::Result<UnixStream> {
    close_all_but(&mut [])?;
    let socket = rustix::io::fcntl_dupfd_cloexec(rustix::stdio::stdin(), 3)?;
    let null = rustix::stdio::stdout();
    rustix::stdio::dup2_stdin(null)?;
    rustix::stdio::dup2_stderr(null)?;
    Ok(socket.into())
}

//! The sandbox's network namespace, which has only a loopback.
//!
//! Making one is the slowest single step of a start. So a child of the warden does it while init
//! builds the mounts, and init moves in at the end.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use pinfold_core::{Context, Result};
use pinfold_guest::sys::{exit, fork};
use rustix::net::{AddressFamily, SocketType, socket};
use rustix::process::{WaitOptions, waitpid};

use super::ids::Namespace;
use crate::handoff::{self, Network};
use crate::sys;

const FAILURE: &str = "cannot create a network namespace";

/// Makes one that belongs to `owner`, and sends it to init.
pub(super) fn provide(owner: &Namespace, init: &UnixStream) -> Result<()> {
    // A child, because root could not leave the user namespace again.
    if let Some(child) = fork(0, None, 0).context(FAILURE)? {
        return match waitpid(Some(child), WaitOptions::empty()).context(FAILURE)? {
            Some((_, status)) if status.exit_status() == Some(0) => Ok(()),
            _ => Err(io::Error::other("its process was killed")).context(FAILURE),
        };
    }
    // If init has failed meanwhile, it has told the host why.
    let _ = match owner.enter().and_then(|()| make().context(FAILURE)) {
        Ok(namespace) => handoff::send(init, &Network(Ok(())), &[namespace.as_fd()]),
        Err(error) => handoff::send(init, &Network(Err(error)), &[]),
    };
    exit(0)
}

fn make() -> io::Result<File> {
    sys::unshare_network()?;
    sys::raise_loopback(socket(AddressFamily::INET, SocketType::DGRAM, None)?.as_fd())?;
    // As under Docker, any user may listen on any port.
    fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")?;
    File::open("/proc/self/ns/net")
}

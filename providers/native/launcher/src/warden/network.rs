//! The sandbox's network namespace, which has only a loopback.
//!
//! Making one is the slowest single step of a start. So a child of the warden does it while init
//! builds the mounts, and init moves in at the end.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use pinfold_core::{Context, Result};
use rustix::net::{AddressFamily, SocketType, socket};

use super::ids::Namespace;
use crate::handoff::{self, Network};
use crate::sys;

const FAILURE: &str = "cannot create a network namespace";

/// Makes one that belongs to `owner`, and sends it to init.
pub(super) fn provide(owner: &Namespace, init: &UnixStream) -> Result<()> {
    let mut made = Err(io::Error::other("its process was killed")).context(FAILURE);
    // A child, because root could not leave the user namespace again.
    sys::in_child(&mut || made = owner.enter().and_then(|()| make().context(FAILURE)))
        .context(FAILURE)?;
    // If init has failed meanwhile, it has told the host why.
    let _ = handoff::send(init, &Network, &[made?.as_fd()]);
    Ok(())
}

fn make() -> io::Result<File> {
    sys::unshare_network()?;
    sys::raise_loopback(socket(AddressFamily::INET, SocketType::DGRAM, None)?.as_fd())?;
    File::open("/proc/self/ns/net")
}

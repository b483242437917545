//! The sandbox's network namespace, which has only a loopback.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::thread::{Builder, JoinHandle};

use rustix::net::{AddressFamily, SocketType, socket};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::sys;

/// A namespace on its way. It is the slowest single step of a start, so it gets a thread.
pub(super) struct Network(io::Result<JoinHandle<io::Result<OwnedFd>>>);

impl Network {
    pub(super) fn begin() -> Self {
        Self(Builder::new().stack_size(64 << 10).spawn(|| {
            sys::unshare_network()?;
            sys::raise_loopback(socket(AddressFamily::INET, SocketType::DGRAM, None)?.as_fd())
        }))
    }

    /// Moves into the namespace. Afterwards this is the process's only thread again.
    pub(super) fn join(self) -> io::Result<()> {
        let namespace = self.0?.join().map_err(|_| io::Error::other("its thread failed"))??;
        Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
    }
}

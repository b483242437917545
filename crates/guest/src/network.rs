//! The guest's small part in networking: it makes blank sockets, and the host does the rest.

use std::fs;
use std::os::fd::OwnedFd;

use libc::{AF_INET, AF_INET6, AF_NETLINK, SOCK_DGRAM, SOCK_RAW, SOCK_STREAM};
use pinfold_core::{Context, Error, Result};
use pinfold_wire::SocketKind;

use crate::{gvisor, sys};

/// Makes sockets of these kinds. `key` is [`Workload::key`](crate::Workload::key).
pub fn sockets(kinds: &[SocketKind], key: u64) -> Result<Vec<OwnedFd>> {
    if kinds.len() > SocketKind::AT_ONCE {
        return Err(Error::invalid("too many sockets were asked for"));
    }
    let make = |kind: &SocketKind| match kind {
        SocketKind::Tcp => sys::socket(AF_INET, SOCK_STREAM, 0, key),
        SocketKind::TcpV6 => sys::socket(AF_INET6, SOCK_STREAM, 0, key),
        SocketKind::Udp => sys::socket(AF_INET, SOCK_DGRAM, 0, key),
        SocketKind::Routes => sys::socket(AF_NETLINK, SOCK_RAW, libc::NETLINK_ROUTE, key),
        SocketKind::Filters => sys::socket(AF_NETLINK, SOCK_RAW, libc::NETLINK_NETFILTER, key),
    };
    kinds.iter().map(|kind| make(kind).context("cannot make a socket in the sandbox")).collect()
}

/// The IPv4 packets that have found no route, as far as they have been reported.
#[derive(Default)]
pub(crate) struct Unrouted(u64);

impl Unrouted {
    pub(crate) fn take(&mut self) -> u64 {
        let reported = std::mem::replace(&mut self.0, unrouted());
        self.0.saturating_sub(reported)
    }
}

fn unrouted() -> u64 {
    let table = fs::read_to_string("/proc/net/snmp").unwrap_or_default();
    // gVisor does not count them. There a DNS query finds the name server's address, and no port.
    let (protocol, counter) =
        if gvisor::is_the_kernel() { ("Udp:", "NoPorts") } else { ("Ip:", "OutNoRoutes") };
    let mut lines = table.lines().filter(|it| it.starts_with(protocol)).map(|it| it.split(' '));
    let mut columns = lines.next().into_iter().flatten().zip(lines.next().into_iter().flatten());
    columns.find(|(name, _)| *name == counter).and_then(|it| it.1.parse().ok()).unwrap_or(0)
}

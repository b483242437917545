//! What Linux is told to redirect, and what to leave alone. Each step can be repeated.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::OwnedFd;

use libc::{IPPROTO_TCP, IPPROTO_UDP, NFPROTO_INET, NFPROTO_IPV4, NFPROTO_IPV6};
use libc::{NFT_PAYLOAD_NETWORK_HEADER, NFT_PAYLOAD_TRANSPORT_HEADER};
use pinfold_core::inside::{OWN, OWN_V6};
use rustix::net::netlink::NETFILTER;

use crate::nftables::{Chain, Fact, Steps, accept, bend};
use crate::routes::LOOPBACK;
use crate::{CLOSED_PORT, PORT, netlink};

/// Sends TCP and DNS for any address but the sandbox's own to `port`, and refuses all else.
pub fn redirect(socket: &OwnedFd, port: u16) -> io::Result<()> {
    outgoing(Vec::new(), port).install(socket)
}

/// As [`redirect`], for a machine that may have bridges, and containers behind them.
pub(crate) fn redirect_machine() -> io::Result<()> {
    // Our routes give a packet our address as its source. One for another of the machine's
    // addresses gets that address, which tells them apart without a module.
    let local = vec![
        Fact::meta(libc::NFT_META_OIF).is_not(&LOOPBACK),
        not_from(&OWN.octets()),
        not_from(&OWN_V6.octets()),
    ];
    outgoing(local, PORT).install(&netlink::open(Some(NETFILTER))?)?;
    match passing().install(&netlink::open(Some(NETFILTER))?) {
        // A kernel that cannot look up routes for us still serves all but containers.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        installed => installed,
    }
}

fn outgoing(local: Vec<Steps>, port: u16) -> Chain {
    let own = [
        to(&Ipv4Addr::LOCALHOST.octets()[..1]),
        to(&OWN.octets()),
        to(&Ipv6Addr::LOCALHOST.octets()),
        to(&OWN_V6.octets()),
    ];
    let rules = own.into_iter().chain(local).map(accept).chain(captured(port)).collect();
    Chain { family: NFPROTO_INET, hook: libc::NF_INET_LOCAL_OUT, rules }
}

/// For what containers send, if only our default route would take it.
fn passing() -> Chain {
    let mut rules = vec![
        accept(Fact::meta(libc::NFT_META_PKTTYPE).is_not(&[libc::PACKET_HOST])),
        accept(Fact::way_out().is_not(&LOOPBACK)),
    ];
    rules.extend(captured(PORT));
    // A drop tells only a local sender. A closed port tells any.
    rules.push(bend(protocol(IPPROTO_UDP), CLOSED_PORT));
    Chain { family: NFPROTO_IPV4, hook: libc::NF_INET_PRE_ROUTING, rules }
}

fn captured(port: u16) -> [Steps; 2] {
    let to_53 = Fact::header(NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2).is(&53u16.to_be_bytes());
    [protocol(IPPROTO_TCP), [protocol(IPPROTO_UDP), to_53].concat()].map(|it| bend(it, port))
}

fn protocol(number: i32) -> Steps {
    Fact::meta(libc::NFT_META_L4PROTO).is(&[number as u8])
}

/// Matches a destination that starts with `prefix`, which is of IPv6 if it has 16 bytes.
fn to(prefix: &[u8]) -> Steps {
    let (family, offset) = if prefix.len() == 16 { (NFPROTO_IPV6, 24) } else { (NFPROTO_IPV4, 16) };
    let address = Fact::header(NFT_PAYLOAD_NETWORK_HEADER, offset, prefix.len());
    [of_family(family), address.is(prefix)].concat()
}

/// Matches any other source of the same family.
fn not_from(own: &[u8]) -> Steps {
    let (family, offset) = if own.len() == 16 { (NFPROTO_IPV6, 8) } else { (NFPROTO_IPV4, 12) };
    let address = Fact::header(NFT_PAYLOAD_NETWORK_HEADER, offset, own.len());
    [of_family(family), address.is_not(own)].concat()
}

fn of_family(family: i32) -> Steps {
    Fact::meta(libc::NFT_META_NFPROTO).is(&[family as u8])
}

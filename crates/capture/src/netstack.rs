//! Addresses and routes in gVisor's network stack. Each step can be repeated.
//!
//! A restore starts from a fresh stack, with none of this. The release of July 2024 then crashes if
//! a saved socket has a peer outside the loopback's own addresses, even in `TIME_WAIT`. Later ones
//! close such a socket.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};

use pinfold_core::inside::{OWN, OWN_V6};

use crate::iptables::Family;
use crate::netlink::{attribute, message, open, send};
use crate::routes::{LOOPBACK, SET, add_address, default, family};
use crate::sockets::has_v6;

/// Addresses for documentation, which [`withdraw`] holds for a moment.
const SPARE: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 254);
const SPARE_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 0xfffe);

pub(crate) fn divert() -> io::Result<()> {
    let steps = |rules: Family, own: &[u8]| {
        rules.redirect()?;
        let attributes = [
            attribute(libc::RTA_DST, vec![0; own.len()]),
            // gVisor reads this as the source to prefer.
            attribute(libc::RTA_SRC, own),
            attribute(libc::RTA_OIF, LOOPBACK),
        ];
        let route = message(libc::RTM_NEWROUTE, SET, &default(family(own)), &attributes);
        send(&open(None)?, &[add_address(own), route])
    };
    steps(Family::V4, &OWN.octets())?;
    if has_v6() { steps(Family::V6, &OWN_V6.octets()) } else { Ok(()) }
}

/// Older releases cannot remove a route as such. But removing an address takes the route of
/// whatever prefix the request names: first the default one, and then the address's own.
pub(crate) fn withdraw() -> io::Result<()> {
    let steps = |spare: &[u8]| {
        let pair = |prefix| [add_address(spare), remove_address(spare, prefix)];
        send(&open(None)?, &[pair(0), pair(spare.len() as u8 * 8)].concat())
    };
    steps(&SPARE.octets())?;
    if has_v6() { steps(&SPARE_V6.octets()) } else { Ok(()) }
}

fn remove_address(address: &[u8], prefix: u8) -> Vec<u8> {
    let head = [[family(address) as u8, prefix, 0, 0], LOOPBACK].concat();
    message(libc::RTM_DELADDR, 0, &head, &[attribute(libc::IFA_LOCAL, address)])
}

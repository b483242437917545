//! The loopback's addresses, and the default routes that lead to it. Each step can be repeated.

use std::io;
use std::os::fd::OwnedFd;

use libc::{AF_INET, AF_INET6, NLM_F_CREATE, NLM_F_REPLACE};
use pinfold_core::inside::{OWN, OWN_V6};

use crate::CONGESTION;
use crate::netlink::{attribute, message, nested, open, send, text};

/// The index of the loopback device.
pub(crate) const LOOPBACK: [u8; 4] = 1u32.to_ne_bytes();
const RTAX_CC_ALGO: u16 = 16;
pub(crate) const SET: i32 = NLM_F_CREATE | NLM_F_REPLACE;

/// Brings `lo` up, for a fresh Linux kernel.
pub fn raise_loopback() -> io::Result<()> {
    let up = (libc::IFF_UP as u32).to_ne_bytes();
    let link = [[0; 4], LOOPBACK, up, up].concat();
    send(&open(None)?, &[message(libc::RTM_SETLINK, 0, &link, &[])])
}

/// Gives the loopback an address of each family, and routes everything to it.
pub fn route(socket: &OwnedFd, with_v6: bool) -> io::Result<()> {
    let steps = |own: &[u8]| {
        let metrics = nested(libc::RTA_METRICS, &[text(RTAX_CC_ALGO, CONGESTION)]);
        let attributes = [attribute(libc::RTA_OIF, LOOPBACK), metrics];
        [add_address(own), message(libc::RTM_NEWROUTE, SET, &default(family(own)), &attributes)]
    };
    send(socket, &steps(&OWN.octets()))?;
    match with_v6 {
        true => send(socket, &steps(&OWN_V6.octets())),
        false => Ok(()),
    }
}

pub(crate) fn add_address(own: &[u8]) -> Vec<u8> {
    let no_wait = libc::IFA_F_NODAD as u8;
    let head = [[family(own) as u8, own.len() as u8 * 8, no_wait, 0], LOOPBACK].concat();
    message(libc::RTM_NEWADDR, SET, &head, &[attribute(libc::IFA_LOCAL, own)])
}

/// The head of a message about the default route.
pub(crate) fn default(family: i32) -> Vec<u8> {
    let (scope, kind) = match family {
        AF_INET => (libc::RT_SCOPE_LINK, libc::RTN_UNICAST),
        // IPv6 takes any other kind of route to a loopback for a refusal.
        _ => (0, libc::RTN_LOCAL),
    };
    [[family as u8, 0, 0, 0], [libc::RT_TABLE_MAIN, libc::RTPROT_STATIC, scope, kind], [0; 4]]
        .concat()
}

pub(crate) fn family(address: &[u8]) -> i32 {
    if address.len() == 16 { AF_INET6 } else { AF_INET }
}

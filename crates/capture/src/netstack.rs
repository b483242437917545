//! Addresses and routes in gVisor's network stack. Each step can be repeated.
//!
//! A restore starts from a fresh stack, with none of this. The release of July 2024 then crashes if
//! a saved socket has a peer outside the loopback's own addresses, even in `TIME_WAIT`. Later ones
//! close such a socket.

use std::io;

use pinfold_core::inside::{NAME_SERVER, OWN, OWN_V6};

use crate::iptables::Family;
use crate::netlink::{attribute, message, open, send};
use crate::routes::{LOOPBACK, SET, add_address, default, family};
use crate::sockets::has_v6;

/// Gives gVisor's loopback the name server's address. A query that is not diverted then meets a
/// closed port, which gVisor counts, where it would not count a missing route.
pub fn count_queries() -> io::Result<()> {
    send(&open(None)?, &[add_address(&NAME_SERVER.octets())])
}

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

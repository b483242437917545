//! The addresses, routes and nftables rules of a captured sandbox. Each step can be repeated.
//!
//! Attribute numbers are those of `<linux/netfilter/nf_tables.h>`.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::OwnedFd;

use libc::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use pinfold_core::inside::{OWN, OWN_V6};

use super::CONGESTION;
use super::netlink::{attribute, message, nested, send};

const LOOPBACK: [u8; 4] = 1u32.to_ne_bytes();
const RTAX_CC_ALGO: u16 = 16;
const TABLE: &[u8] = b"pinfold\0";
/// nftables has the same number for the place of a verdict, and the next for that of data.
const VERDICT: u32 = 0;
const DATA: u32 = 1;

/// Gives the loopback an address of each family, and routes everything to it.
pub fn route(socket: &OwnedFd, with_v6: bool) -> io::Result<()> {
    let steps = |family: i32, own: &[u8], kind: u8, scope: u8| {
        let (family, flags) = (family as u8, NLM_F_CREATE | NLM_F_REPLACE);
        let no_wait = libc::IFA_F_NODAD as u8;
        let address = [[family, own.len() as u8 * 8, no_wait, 0], LOOPBACK].concat();
        let route = [family, 0, 0, 0, libc::RT_TABLE_MAIN, libc::RTPROT_STATIC, scope, kind];
        let route = [&route[..], &[0; 4]].concat();
        let metrics = nested(libc::RTA_METRICS, &[text(RTAX_CC_ALGO, CONGESTION)]);
        [
            message(libc::RTM_NEWADDR, flags, &address, &[attribute(libc::IFA_LOCAL, own)]),
            message(
                libc::RTM_NEWROUTE,
                flags,
                &route,
                &[attribute(libc::RTA_OIF, LOOPBACK), metrics],
            ),
        ]
    };
    send(socket, &steps(libc::AF_INET, &OWN.octets(), libc::RTN_UNICAST, libc::RT_SCOPE_LINK))?;
    match with_v6 {
        // IPv6 takes any other kind of route to a loopback for a refusal.
        true => send(socket, &steps(libc::AF_INET6, &OWN_V6.octets(), libc::RTN_LOCAL, 0)),
        false => Ok(()),
    }
}

/// Sends TCP and DNS for any address but the sandbox's own to `port`, and refuses all else.
pub fn redirect(socket: &OwnedFd, port: u16) -> io::Result<()> {
    let own = [
        to_address(&Ipv4Addr::LOCALHOST.octets()[..1]),
        to_address(&OWN.octets()),
        to_address(&Ipv6Addr::LOCALHOST.octets()),
        to_address(&OWN_V6.octets()),
    ];
    let tcp = meta_is(libc::NFT_META_L4PROTO, libc::IPPROTO_TCP);
    let dns = [
        meta_is(libc::NFT_META_L4PROTO, libc::IPPROTO_UDP),
        header_has(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, &53u16.to_be_bytes()),
    ];
    let to_us = [
        immediate(DATA, attribute(1, port.to_be_bytes())),
        expression("redir", &[number(1, DATA)]),
    ];
    let accept = immediate(VERDICT, nested(2, &[number(1, libc::NF_ACCEPT as u32)]));

    let mut batch = vec![
        boundary(libc::NFNL_MSG_BATCH_BEGIN),
        change(libc::NFT_MSG_NEWTABLE, NLM_F_EXCL, &[]),
        // This sees only the first packet of each connection.
        output_chain("nat", -100, libc::NF_DROP),
    ];
    batch.extend(own.map(|matches| rule("nat", &[matches, accept.clone()])));
    batch.extend([tcp, dns.concat()].map(|matches| rule("nat", &[matches, to_us.concat()])));
    batch.push(boundary(libc::NFNL_MSG_BATCH_END));
    match send(socket, &batch) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        sent => sent,
    }
}

fn boundary(kind: i32) -> Vec<u8> {
    message(kind as u16, 0, &[0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8], &[])
}

fn change(kind: i32, flags: i32, attributes: &[Vec<u8>]) -> Vec<u8> {
    let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16;
    let attributes = [attribute(1, TABLE), attributes.concat()];
    message(kind, flags | NLM_F_CREATE, &[libc::NFPROTO_INET as u8, 0, 0, 0], &attributes)
}

/// A chain that is named after its type.
fn output_chain(kind: &str, priority: i32, policy: i32) -> Vec<u8> {
    let hook = nested(4, &[number(1, libc::NF_INET_LOCAL_OUT as u32), number(2, priority as u32)]);
    let attributes = [text(3, kind), hook, number(5, policy as u32), text(7, kind)];
    change(libc::NFT_MSG_NEWCHAIN, 0, &attributes)
}

fn rule(chain: &str, expressions: &[Vec<u8>]) -> Vec<u8> {
    change(libc::NFT_MSG_NEWRULE, NLM_F_APPEND, &[text(2, chain), nested(4, expressions)])
}

/// Matches a destination that starts with `prefix`, which is of IPv6 if it has 16 bytes.
fn to_address(prefix: &[u8]) -> Vec<u8> {
    let (family, offset) =
        if prefix.len() == 16 { (libc::NFPROTO_IPV6, 24) } else { (libc::NFPROTO_IPV4, 16) };
    let address = header_has(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, prefix);
    [meta_is(libc::NFT_META_NFPROTO, family), address].concat()
}

fn meta_is(key: i32, value: i32) -> Vec<u8> {
    let load = expression("meta", &[number(1, DATA), number(2, key as u32)]);
    [load, equals(&[value as u8])].concat()
}

fn header_has(header: i32, offset: u32, value: &[u8]) -> Vec<u8> {
    let place = [(1, DATA), (2, header as u32), (3, offset), (4, value.len() as u32)];
    [expression("payload", &place.map(|(kind, it)| number(kind, it))), equals(value)].concat()
}

fn equals(value: &[u8]) -> Vec<u8> {
    let equal = number(2, libc::NFT_CMP_EQ as u32);
    expression("cmp", &[number(1, DATA), equal, nested(3, &[attribute(1, value)])])
}

fn immediate(register: u32, value: Vec<u8>) -> Vec<u8> {
    expression("immediate", &[number(1, register), nested(2, &[value])])
}

fn expression(name: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[text(1, name), nested(2, attributes)])
}

fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, value.to_be_bytes())
}

fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, format!("{value}\0"))
}

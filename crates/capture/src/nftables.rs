//! As much of nftables as it takes to make a table with one NAT chain.
//!
//! Attribute numbers are those of `<linux/netfilter/nf_tables.h>`.

use std::io;
use std::os::fd::OwnedFd;

use libc::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_EXCL};

use crate::netlink::{attribute, message, nested, send, text};

const TABLE: &str = "pinfold";
/// The chain is named after its type.
const CHAIN: &str = "nat";
/// nftables has the same number for the place of a verdict, and the next for that of data.
const VERDICT: u32 = 0;
const DATA: u32 = 1;

/// Encoded expressions. Those that are joined run in turn, until one does not match.
pub(crate) type Steps = Vec<u8>;

/// A chain that sees the first packet of each connection, and drops it if no rule decides.
pub(crate) struct Chain {
    pub(crate) family: i32,
    pub(crate) hook: i32,
    pub(crate) rules: Vec<Steps>,
}

impl Chain {
    /// Just after the usual place, so that the workload's own translations win.
    const PRIORITY: i32 = -99;

    /// Makes the family's table all at once, unless it is there.
    pub(crate) fn install(&self, socket: &OwnedFd) -> io::Result<()> {
        let hook = nested(4, &[number(1, self.hook as u32), number(2, Self::PRIORITY as u32)]);
        let chain = [text(3, CHAIN), hook, number(5, libc::NF_DROP as u32), text(7, CHAIN)];
        let mut batch = vec![
            boundary(libc::NFNL_MSG_BATCH_BEGIN),
            self.change(libc::NFT_MSG_NEWTABLE, NLM_F_EXCL, &[]),
            self.change(libc::NFT_MSG_NEWCHAIN, 0, &chain),
        ];
        batch.extend(self.rules.chunks(1).map(|rule| {
            self.change(libc::NFT_MSG_NEWRULE, NLM_F_APPEND, &[text(2, CHAIN), nested(4, rule)])
        }));
        batch.push(boundary(libc::NFNL_MSG_BATCH_END));
        match send(socket, &batch) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            sent => sent,
        }
    }

    fn change(&self, kind: i32, flags: i32, attributes: &[Vec<u8>]) -> Vec<u8> {
        let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16;
        let attributes = [text(1, TABLE), attributes.concat()];
        message(kind, flags | NLM_F_CREATE, &[self.family as u8, 0, 0, 0], &attributes)
    }
}

fn boundary(kind: i32) -> Vec<u8> {
    message(kind as u16, 0, &[0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8], &[])
}

/// Something about a packet, to be compared.
pub(crate) struct Fact(Steps);

impl Fact {
    pub(crate) fn meta(key: i32) -> Self {
        Self(expression("meta", &[number(1, DATA), number(2, key as u32)]))
    }

    pub(crate) fn header(header: i32, offset: u32, len: usize) -> Self {
        let place = [(1, DATA), (2, header as u32), (3, offset), (4, len as u32)];
        Self(expression("payload", &place.map(|(kind, it)| number(kind, it))))
    }

    /// The device that an IPv4 packet would leave by, or 0 if it is for this machine or has no
    /// route. It takes the module `nft_fib_ipv4`.
    pub(crate) fn way_out() -> Self {
        let (device, by_destination) = (1, 2);
        Self(expression("fib", &[number(1, DATA), number(2, device), number(3, by_destination)]))
    }

    pub(crate) fn is(&self, value: &[u8]) -> Steps {
        self.compare(libc::NFT_CMP_EQ, value)
    }

    pub(crate) fn is_not(&self, value: &[u8]) -> Steps {
        self.compare(libc::NFT_CMP_NEQ, value)
    }

    fn compare(&self, how: i32, value: &[u8]) -> Steps {
        let test = [number(1, DATA), number(2, how as u32), nested(3, &[attribute(1, value)])];
        [self.0.clone(), expression("cmp", &test)].concat()
    }
}

pub(crate) fn accept(matches: Steps) -> Steps {
    [matches, immediate(VERDICT, nested(2, &[number(1, libc::NF_ACCEPT as u32)]))].concat()
}

/// The new address is the loopback's, or that of the device which the packet came in by.
pub(crate) fn bend(matches: Steps, port: u16) -> Steps {
    let port = immediate(DATA, attribute(1, port.to_be_bytes()));
    [matches, port, expression("redir", &[number(1, DATA)])].concat()
}

fn immediate(register: u32, value: Vec<u8>) -> Steps {
    expression("immediate", &[number(1, register), nested(2, &[value])])
}

fn expression(name: &str, attributes: &[Vec<u8>]) -> Steps {
    nested(1, &[text(1, name), nested(2, attributes)])
}

fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, value.to_be_bytes())
}

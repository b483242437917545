//! The sockets that some process in gVisor has open, as `/proc` lists them.

use std::fs;
use std::io;
use std::net::{IpAddr, SocketAddr};

/// `/proc` is of the guest's namespace, where the tenant has no `self`.
const TABLES: &str = "/proc/1/net";

const FIN_WAIT: [u8; 2] = [4, 5];
const CLOSED: u8 = 7;

pub(super) struct Entry {
    pub(super) own: SocketAddr,
    pub(super) peer: SocketAddr,
    pub(super) inode: u64,
    state: u8,
}

impl Entry {
    fn parse(line: &str) -> Option<Self> {
        let columns = Vec::from_iter(line.split_whitespace());
        let [_, own, peer, state, _, _, _, _, _, inode, ..] = columns[..] else { return None };
        let state = u8::from_str_radix(state, 16).ok()?;
        Some(Self { own: address(own)?, peer: address(peer)?, inode: inode.parse().ok()?, state })
    }

    /// Whether it is a stream that has stopped writing, and may still read.
    pub(super) fn has_ended(&self) -> bool {
        FIN_WAIT.contains(&self.state)
    }

    /// Whether it is a stream with no connection.
    pub(super) fn is_closed(&self) -> bool {
        self.state == CLOSED
    }
}

/// The address is printed as words in the machine's byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let word = |at| Some(u32::from_str_radix(words.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..words.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let ip = <[u8; 4]>::try_from(&*bytes).map(IpAddr::from);
    let ip = ip.or_else(|_| <[u8; 16]>::try_from(&*bytes).map(IpAddr::from)).ok()?;
    Some(SocketAddr::new(ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

fn table(name: &str) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(format!("{TABLES}/{name}"))?).into_owned())
}

pub(super) fn streams() -> io::Result<Vec<Entry>> {
    let tables = table("tcp")? + &table("tcp6").unwrap_or_default();
    Ok(tables.lines().filter_map(Entry::parse).collect())
}

/// Only those of IPv4: gVisor leaves the other table empty.
pub(super) fn datagrams() -> io::Result<Vec<Entry>> {
    Ok(table("udp")?.lines().filter_map(Entry::parse).collect())
}

/// The inodes of the Unix sockets.
pub(super) fn local() -> io::Result<Vec<u64>> {
    Ok(table("unix")?.lines().filter_map(|it| it.split_whitespace().nth(6)?.parse().ok()).collect())
}

//! The redirect rules for gVisor, which has only legacy iptables.
//!
//! Layouts are those of `<linux/netfilter_ipv4/ip_tables.h>` and its IPv6 twin, on 64 bits.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};

use libc::{IPPROTO_TCP, IPPROTO_UDP, NF_INET_LOCAL_OUT};
use pinfold_core::inside::{OWN, OWN_V6};
use rustix::net::{AddressFamily, SocketFlags, SocketType, ipproto, socket_with};

use crate::{CLOSED_PORT, PORT, sys};

/// A set of bits: a NAT table has a chain at every hook but the one for forwarding.
const HOOKS: u32 = 0b11011;

#[derive(Clone, Copy)]
pub(crate) enum Family {
    V4,
    V6,
}

impl Family {
    /// Replaces the NAT table. gVisor takes that only from a raw socket, and so under `--net-raw`.
    pub(crate) fn redirect(self) -> io::Result<()> {
        let (family, level) = match self {
            Self::V4 => (AddressFamily::INET, libc::SOL_IP),
            Self::V6 => (AddressFamily::INET6, libc::SOL_IPV6),
        };
        let raw = socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, Some(ipproto::RAW))?;
        sys::replace_table(&raw, level, &self.table())
    }

    fn rules(self) -> Vec<Vec<u8>> {
        let own: [&[u8]; 2] = match self {
            Self::V4 => [&Ipv4Addr::LOCALHOST.octets()[..1], &OWN.octets()],
            Self::V6 => [&Ipv6Addr::LOCALHOST.octets(), &OWN_V6.octets()],
        };
        let to_53 = part("udp", &[0, u16::MAX, 53, 53, 0].map(u16::to_ne_bytes).concat());
        let mut rules = Vec::from(own.map(|prefix| self.entry(prefix, 0, &[], &accept())));
        rules.extend([
            self.entry(&[], IPPROTO_TCP, &[], &self.bend(PORT)),
            self.entry(&[], IPPROTO_UDP, &to_53, &self.bend(PORT)),
            // Here a drop does not even tell the sender.
            self.entry(&[], IPPROTO_UDP, &[], &self.bend(CLOSED_PORT)),
        ]);
        rules
    }

    fn table(self) -> Vec<u8> {
        let (mut entries, mut starts, mut policies) = (Vec::new(), [0; 5], [0; 5]);
        let size = |entries: &[Vec<u8>]| entries.iter().map(|it| it.len() as u32).sum();
        for hook in (0..5).filter(|hook| HOOKS & 1 << hook != 0) {
            starts[hook] = size(&entries);
            if hook == NF_INET_LOCAL_OUT as usize {
                entries.extend(self.rules());
            }
            policies[hook] = size(&entries);
            entries.push(self.entry(&[], 0, &[], &accept()));
        }
        // Every table ends so.
        entries.push(self.entry(&[], 0, &[], &part("ERROR", &padded(b"ERROR", 30))));
        let totals = [HOOKS, entries.len() as u32, size(&entries)];
        let numbers = [&totals[..], &starts, &policies].concat();
        let head =
            padded(b"nat", 32).into_iter().chain(numbers.into_iter().flat_map(u32::to_ne_bytes));
        let no_counters = [0; 12];
        head.chain(no_counters).chain(entries.concat()).collect()
    }

    /// A rule for destinations that start with `prefix`. A `protocol` of 0 is any.
    fn entry(self, prefix: &[u8], protocol: i32, matches: &[u8], target: &[u8]) -> Vec<u8> {
        let (width, flags, offsets_at, len): (_, &[u8], _, _) = match self {
            Self::V4 => (4, &[], 88, 112),
            // IPv6 looks at the protocol only if a flag says so.
            Self::V6 => (16, &[0, u8::from(protocol != 0)], 140, 168),
        };
        let mask = vec![0xff; prefix.len()];
        let addresses = [&[], prefix, &[], &mask].map(|it| padded(it, width)).concat();
        let any_device = [0; 64];
        let filter =
            [&addresses, &any_device[..], &(protocol as u16).to_ne_bytes(), flags].concat();
        let target_at = len + matches.len();
        let offsets = [target_at, target_at + target.len()].map(|it| (it as u16).to_ne_bytes());
        let head = [padded(&filter, offsets_at), offsets.concat()].concat();
        [&padded(&head, len), matches, target].concat()
    }

    fn bend(self, port: u16) -> Vec<u8> {
        let (one_range, has_ports) = (1u32.to_ne_bytes(), 2u32.to_ne_bytes());
        let ports = [port.to_be_bytes(); 2].concat();
        let range = match self {
            Self::V4 => [&one_range[..], &has_ports, &[0; 8], &ports].concat(),
            Self::V6 => [&has_ports[..], &[0; 32], &ports].concat(),
        };
        part("REDIRECT", &range)
    }
}

fn accept() -> Vec<u8> {
    part("", &(-libc::NF_ACCEPT - 1).to_ne_bytes())
}

/// A match or a target, in its first revision.
fn part(name: &str, data: &[u8]) -> Vec<u8> {
    let len = (32 + data.len()).next_multiple_of(8);
    padded(&[&(len as u16).to_ne_bytes(), &padded(name.as_bytes(), 30)[..], data].concat(), len)
}

fn padded(bytes: &[u8], len: usize) -> Vec<u8> {
    let mut padded = bytes.to_vec();
    padded.resize(len, 0);
    padded
}

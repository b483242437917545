//! What kind of place an address is, however it is spelled.

use std::net::{IpAddr, Ipv4Addr};

use pinfold_core::{Cidr, inside};

/// Why an address is not public.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reserved {
    /// It is in this range, which a rule that lies within it can open.
    Private(Cidr),
    /// Only a rule for this very address can open it. The text completes "it is ...".
    Guarded(&'static str),
}

/// The clouds' metadata services that lie outside the link-local range.
const METADATA: [Cidr; 5] = [
    Cidr::v4([100, 100, 100, 200], 32),
    Cidr::v4([168, 63, 129, 16], 32),
    Cidr::v6([0xfd00, 0xec2, 0, 0, 0, 0, 0, 0], 32),
    Cidr::v6([0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254], 128),
    Cidr::v6([0xfd00, 0xc1, 0, 0, 0, 0, 0xa9fe, 0xa9fe], 128),
];
const LINK_LOCAL: [Cidr; 2] =
    [Cidr::v4([169, 254, 0, 0], 16), Cidr::v6([0xfe80, 0, 0, 0, 0, 0, 0, 0], 10)];
const PRIVATE: [Cidr; 6] = [
    Cidr::v4([10, 0, 0, 0], 8),
    Cidr::v4([100, 64, 0, 0], 10),
    Cidr::v4([172, 16, 0, 0], 12),
    Cidr::v4([192, 168, 0, 0], 16),
    inside::RANGE,
    Cidr::v6([0xfc00, 0, 0, 0, 0, 0, 0, 0], 7),
];
/// Multicast, and what protocols have set aside, Teredo's tunnels among them.
const SPECIAL: [Cidr; 5] = [
    Cidr::v4([0, 0, 0, 0], 8),
    Cidr::v4([192, 0, 0, 0], 24),
    Cidr::v4([192, 88, 99, 0], 24),
    Cidr::v4([224, 0, 0, 0], 3),
    Cidr::v6([0x2001, 0, 0, 0, 0, 0, 0, 0], 23),
];
const GLOBAL_V6: Cidr = Cidr::v6([0x2000, 0, 0, 0, 0, 0, 0, 0], 3);

/// The IPv4 address that an IPv6 one leads to, by mapping, NAT64 or 6to4; or else itself.
pub(crate) fn unwrapped(address: IpAddr) -> IpAddr {
    let IpAddr::V6(v6) = address else { return address };
    match v6.segments() {
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into(),
        _ => address,
    }
}

/// Nothing if it is public. `own` are the addresses of this machine.
pub(crate) fn classify(address: IpAddr, own: &[IpAddr]) -> Option<Reserved> {
    let place = unwrapped(address);
    let within = |ranges: &[Cidr]| ranges.iter().copied().find(|range| range.contains(place));
    let guarded = if place.is_loopback() || own.contains(&place) || own.contains(&address) {
        "this machine"
    } else if within(&METADATA).is_some() {
        "a metadata service"
    } else if within(&LINK_LOCAL).is_some() {
        "link-local"
    } else if let Some(range) = within(&PRIVATE) {
        return Some(Reserved::Private(range));
    } else if within(&SPECIAL).is_some() || place.is_ipv6() && !GLOBAL_V6.contains(place) {
        "reserved"
    } else {
        return None;
    };
    Some(Reserved::Guarded(guarded))
}

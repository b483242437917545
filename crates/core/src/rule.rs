//! The destinations that `--allow`, `--deny` and `--secret` name.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// A DNS name in lower case, with no final dot. No resolver would take it for an address.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostName(String);

impl HostName {
    /// The name by which a sandbox reaches the host's loopback, if a rule names it with a port.
    pub const HOST: &str = "host.pinfold.internal";

    /// The name in `text`, if that is one.
    pub fn new(text: &str) -> Option<Self> {
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        // `2130706433`, `127.1` and `0x7f.1` are all 127.0.0.1 to the C library, and to a proxy.
        let last = name.rsplit('.').next()?;
        let is_number = last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit());
        (name.len() <= 253 && name.split('.').all(is_label) && !is_number).then_some(Self(name))
    }

    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether it lies below `domain`, at any depth.
    pub fn is_below(&self, domain: &str) -> bool {
        self.0.strip_suffix(domain).is_some_and(|rest| rest.ends_with('.'))
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// The addresses that share their first bits with one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cidr {
    first: IpAddr,
    bits: u8,
}

impl Cidr {
    /// An IPv4 range.
    pub const fn v4([a, b, c, d]: [u8; 4], bits: u8) -> Self {
        Self { first: IpAddr::V4(Ipv4Addr::new(a, b, c, d)), bits }
    }

    /// An IPv6 range.
    pub const fn v6([a, b, c, d, e, f, g, h]: [u16; 8], bits: u8) -> Self {
        Self { first: IpAddr::V6(Ipv6Addr::new(a, b, c, d, e, f, g, h)), bits }
    }

    /// How many bits are fixed.
    pub fn bits(self) -> u8 {
        self.bits
    }

    /// Whether it is a single address.
    pub fn is_single(self) -> bool {
        self.bits == width(self.first)
    }

    /// Whether `address` is in it.
    pub fn contains(self, address: IpAddr) -> bool {
        address.is_ipv4() == self.first.is_ipv4()
            && first_of(address, self.bits) == first_of(self.first, self.bits)
    }

    /// Reads `ADDRESS` or `ADDRESS/BITS`.
    pub fn new(text: &str) -> Option<Self> {
        let (first, bits) = text.split_once('/').map_or((text, None), |(a, b)| (a, Some(b)));
        let first: IpAddr = first.parse().ok()?;
        let bits = bits.map_or(Some(width(first)), |bits| bits.parse().ok())?;
        match (first, first.to_canonical()) {
            _ if bits > width(first) => None,
            (IpAddr::V6(_), first @ IpAddr::V4(_)) => {
                Some(Self { first, bits: bits.checked_sub(96)? })
            }
            _ => Some(Self { first, bits }),
        }
    }
}

fn width(address: IpAddr) -> u8 {
    if address.is_ipv4() { 32 } else { 128 }
}

fn first_of(address: IpAddr, bits: u8) -> IpAddr {
    let free = u32::from(width(address) - bits);
    match address {
        IpAddr::V4(it) => Ipv4Addr::from(it.to_bits() & u32::MAX.unbounded_shl(free)).into(),
        IpAddr::V6(it) => Ipv6Addr::from(it.to_bits() & u128::MAX.unbounded_shl(free)).into(),
    }
}

impl fmt::Display for Cidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.is_single() {
            true => write!(f, "{}", self.first),
            false => write!(f, "{}/{}", self.first, self.bits),
        }
    }
}

/// The hosts that a [`Rule`] is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hosts {
    /// `*`.
    Any,
    /// One name.
    Named(HostName),
    /// `*.NAME`: all that lie below the name, but not the name itself.
    Below(HostName),
    /// An address, or a range of them.
    Range(Cidr),
}

/// Some hosts and ports, written `HOST[:PORT[-PORT]]`.
///
/// A host is a name, `*.NAME`, `*`, an address or a CIDR range. IPv6 takes brackets before a port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    /// Its hosts.
    pub hosts: Hosts,
    /// Its ports. Left out, it has all.
    pub ports: Option<RangeInclusive<u16>>,
}

impl Rule {
    /// Whether it is about `name`.
    pub fn has_name(&self, name: &HostName) -> bool {
        match &self.hosts {
            Hosts::Any => true,
            Hosts::Named(own) => own == name,
            Hosts::Below(domain) => name.is_below(domain.as_str()),
            Hosts::Range(_) => false,
        }
    }

    /// Whether it is about `port`.
    pub fn has_port(&self, port: u16) -> bool {
        self.ports.as_ref().is_none_or(|ports| ports.contains(&port))
    }
}

impl FromStr for Rule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let bad = |hint: String| {
            Error::invalid(format!("`{text}` is not a usable destination")).with_hint(hint)
        };
        if let Some((_, rest)) = text.split_once("://") {
            let host = rest.split(['/', '?']).next().unwrap_or(rest);
            return Err(bad(format!("name the host alone, as in `{host}`")));
        }
        let (host, ports) = match text.rsplit_once(':') {
            Some((host, ports)) if !host.contains(':') || host.ends_with(']') => {
                (host, Some(ports))
            }
            _ => (text, None),
        };
        let ports = ports.map(|ports| {
            parse_ports(ports)
                .ok_or_else(|| bad("write a port from 1 to 65535, or a range as in `80-90`".into()))
        });
        let rule = Self { hosts: parse_hosts(host).map_err(bad)?, ports: ports.transpose()? };
        match &rule.hosts {
            Hosts::Named(name) if name.as_str() == HostName::HOST && rule.ports.is_none() => {
                Err(bad(format!("name the host's port too, as in `{name}:8080`")))
            }
            _ => Ok(rule),
        }
    }
}

fn parse_ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.parse().ok()?..=last.parse().ok()?).filter(|it| !it.is_empty() && *it.start() > 0)
}

/// The error is a hint.
fn parse_hosts(text: &str) -> Result<Hosts, String> {
    let bare = text.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(text);
    if let Some(range) = Cidr::new(bare) {
        let whole = Cidr { first: first_of(range.first, range.bits), ..range };
        return match whole == range {
            true => Ok(Hosts::Range(range)),
            false => Err(format!("write `{whole}` for the range, or `{}` alone", range.first)),
        };
    }
    let named = match text.strip_prefix("*.") {
        _ if text == "*" => Some(Hosts::Any),
        Some(domain) => HostName::new(domain).map(Hosts::Below),
        None => HostName::new(text).map(Hosts::Named),
    };
    match named {
        Some(Hosts::Named(name)) if name.as_str() == "localhost" => Err(format!(
            "a sandbox's `localhost` is its own; this machine's is `{}:PORT`",
            HostName::HOST
        )),
        Some(hosts) => Ok(hosts),
        None if !text.is_ascii() => Err("write an international name in its `xn--` form".into()),
        None => Err("write a name, `*.NAME`, an address or a CIDR range, and optionally `:PORT`, \
                     as in `pypi.org`, `*.github.com:443` or `10.0.0.0/8`"
            .into()),
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::Any => f.write_str("*"),
            Hosts::Named(name) => write!(f, "{name}"),
            Hosts::Below(domain) => write!(f, "*.{domain}"),
            Hosts::Range(it) if it.first.is_ipv6() && self.ports.is_some() => write!(f, "[{it}]"),
            Hosts::Range(range) => write!(f, "{range}"),
        }?;
        match &self.ports {
            Some(ports) if ports.start() == ports.end() => write!(f, ":{}", ports.start()),
            Some(ports) => write!(f, ":{}-{}", ports.start(), ports.end()),
            None => Ok(()),
        }
    }
}

impl TryFrom<String> for Rule {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_are_read_as_typed_and_written_in_one_way() {
        for (typed, written) in [
            (" PyPI.org. ", "pypi.org"),
            ("*.GitHub.com:443", "*.github.com:443"),
            ("*:8000-8010", "*:8000-8010"),
            ("10.0.0.0/8:5432", "10.0.0.0/8:5432"),
            ("192.0.2.1/32", "192.0.2.1"),
            ("2001:DB8::/32", "2001:db8::/32"),
            ("[2001:db8::1]:443", "[2001:db8::1]:443"),
            ("[2001:db8::1]", "2001:db8::1"),
            ("::ffff:10.0.0.0/104", "10.0.0.0/8"),
            ("0.0.0.0/0", "0.0.0.0/0"),
        ] {
            let rule: Rule = typed.parse().unwrap();
            assert_eq!(rule.to_string(), written);
            assert_eq!(written.parse(), Ok(rule));
        }
    }

    #[test]
    fn a_bad_rule_says_what_to_write() {
        for (typed, hint) in [
            ("https://pypi.org/simple", "`pypi.org`"),
            ("10.1.2.3/8", "`10.0.0.0/8`"),
            ("localhost:80", HostName::HOST),
            (HostName::HOST, "port"),
            ("bücher.example", "xn--"),
            ("a.test:0", "1 to 65535"),
            ("a.test:90-80", "1 to 65535"),
            ("a.test:", "1 to 65535"),
        ] {
            let error = typed.parse::<Rule>().unwrap_err();
            assert!(error.hint().unwrap().contains(hint), "{typed}: {error:?}");
        }
        for typed in
            ["", "a.*.test", "*a.test", ".a.test", "a b", "127.1", "0x7f000001", "1.2.3.4/33"]
        {
            assert!(typed.parse::<Rule>().is_err(), "{typed}");
        }
    }

    #[test]
    fn a_wildcard_has_whole_labels_below_its_name() {
        let rule: Rule = "*.a.test".parse().unwrap();
        let has = |name| rule.has_name(&HostName::new(name).unwrap());
        assert!(has("b.a.test") && has("c.B.a.test."));
        assert!(!has("a.test") && !has("ba.test") && !has("b.a.test.evil.test"));
    }
}

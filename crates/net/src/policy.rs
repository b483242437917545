//! The decisions. Nothing here does any I/O.
//!
//! A port of `None` asks about a lookup: whether any port could be reached.

use std::net::IpAddr;

use pinfold_core::{Egress, HostName, Hosts, Network, Rule};

use crate::address::{Reserved, classify, unwrapped};

/// Names that mean something only on this machine or its network.
const LOCAL_DOMAINS: [&str; 5] = ["localhost", "local", "localdomain", "internal", "arpa"];

/// Why something was let through.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Grant {
    pub(crate) reason: String,
    /// Whether only its name earned it, so that no other name may be asked of the server.
    pub(crate) by_name: bool,
}

/// Why something was not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Denial {
    pub(crate) reason: String,
    /// The flag that would allow it, unless that would be bad advice.
    pub(crate) flag: Option<String>,
}

impl Denial {
    pub(crate) fn new(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), flag: None }
    }

    fn allow(self, host: impl ToString, port: Option<u16>) -> Self {
        let flag = match (host.to_string(), port) {
            (host, Some(port)) if host.contains(':') => format!("--allow '[{host}]:{port}'"),
            (host, Some(port)) => format!("--allow {host}:{port}"),
            (host, None) => format!("--allow {host}"),
        };
        Self { flag: Some(flag), ..self }
    }
}

pub(crate) type Verdict = Result<Grant, Denial>;

#[derive(Debug)]
pub(crate) struct Policy(pub(crate) Egress);

impl Policy {
    fn allowing(&self, port: Option<u16>, is_about: impl Fn(&Rule) -> bool) -> Option<&Rule> {
        self.0.allow.iter().find(|rule| is_about(rule) && port.is_none_or(|it| rule.has_port(it)))
    }

    fn denying(&self, port: Option<u16>, is_about: impl Fn(&Rule) -> bool) -> Result<(), Denial> {
        let has_port = |rule: &Rule| port.map_or(rule.ports.is_none(), |it| rule.has_port(it));
        match self.0.deny.iter().find(|rule| is_about(rule) && has_port(rule)) {
            Some(rule) => Err(Denial::new(format!("it matches `--deny {rule}`"))),
            None => Ok(()),
        }
    }

    /// What opens every public host on `port`, if anything does.
    fn open_to_all(&self, port: Option<u16>) -> Option<Grant> {
        let reason = match self.0.network {
            Network::Public => "--net public".into(),
            Network::None => {
                format!("--allow {}", self.allowing(port, |rule| rule.hosts == Hosts::Any)?)
            }
        };
        Some(Grant { reason, by_name: false })
    }

    /// Whether a connection to `name` must be told from one to its address.
    pub(crate) fn singles_out(&self, name: &HostName) -> bool {
        let mut rules = self.0.allow.iter().chain(&self.0.deny);
        self.0.network == Network::None
            || rules.any(|rule| rule.hosts != Hosts::Any && rule.has_name(name))
    }

    pub(crate) fn denies_names(&self) -> bool {
        self.0.deny.iter().any(|rule| matches!(rule.hosts, Hosts::Named(_) | Hosts::Below(_)))
    }

    /// Holds a name against the deny rules alone.
    pub(crate) fn not_denied(&self, name: &HostName, port: Option<u16>) -> Result<(), Denial> {
        self.denying(port, |rule| rule.has_name(name))
    }

    /// Judges a name, before anything is known of its addresses.
    pub(crate) fn name(&self, name: &HostName, port: Option<u16>) -> Verdict {
        self.not_denied(name, port)?;
        let is_host = name.as_str() == HostName::HOST;
        let is_local =
            !name.as_str().contains('.') || LOCAL_DOMAINS.iter().any(|it| name.is_below(it));
        if let Some(grant) = self.open_to_all(port).filter(|_| !is_local) {
            return Ok(grant);
        }
        let names_it = |rule: &Rule| match rule.hosts {
            Hosts::Named(_) => rule.has_name(name),
            Hosts::Below(_) => rule.has_name(name) && !is_host,
            Hosts::Any | Hosts::Range(_) => false,
        };
        match self.allowing(port, names_it) {
            Some(rule) => Ok(Grant { reason: format!("--allow {rule}"), by_name: !is_host }),
            None if is_host && port.is_none() => {
                Err(Denial::new("no rule allows it").allow(format!("{name}:PORT"), None))
            }
            None => Err(Denial::new("no rule allows it").allow(name, port)),
        }
    }

    /// Judges an address. If an allowed name led to it, `earned` is what allowed that name.
    pub(crate) fn address(
        &self,
        address: IpAddr,
        port: Option<u16>,
        own: &[IpAddr],
        earned: Option<&Grant>,
    ) -> Verdict {
        let place = unwrapped(address);
        let range_of = |rule: &Rule| match rule.hosts {
            Hosts::Range(range) if range.contains(place) || range.contains(address) => Some(range),
            _ => None,
        };
        self.denying(port, |rule| rule.hosts == Hosts::Any || range_of(rule).is_some())?;
        let reserved = classify(address, own);
        // So `0.0.0.0/0` opens no private range, and `10.0.0.0/8` not this machine.
        let opens = |rule: &Rule| {
            range_of(rule).is_some_and(|range| match reserved {
                None => true,
                Some(Reserved::Private(whole)) => {
                    range.contains(place) && range.bits() >= whole.bits()
                }
                Some(Reserved::Guarded(_)) => range.is_single(),
            })
        };
        if let Some(rule) = self.allowing(port, opens) {
            return Ok(Grant { reason: format!("--allow {rule}"), by_name: false });
        }
        match reserved {
            None => earned
                .cloned()
                .or_else(|| self.open_to_all(port))
                .ok_or_else(|| Denial::new("no rule allows this address").allow(address, port)),
            Some(Reserved::Private(_)) => {
                Err(Denial::new(format!("{address} is a private address")).allow(place, port))
            }
            Some(Reserved::Guarded(what)) => Err(Denial::new(format!("{address} is {what}"))),
        }
    }

    /// Judges a name that a proxy will resolve for itself, by what the host found for it. The proxy
    /// may choose any of those, and if there are none, no denied range can be ruled out.
    pub(crate) fn for_proxy(
        &self,
        grant: &Grant,
        addresses: &[IpAddr],
        port: u16,
        own: &[IpAddr],
    ) -> Result<(), Denial> {
        if addresses.is_empty() {
            let unknown = |denial: Denial| {
                Denial::new(
                    denial
                        .reason
                        .replace("it matches", "only the proxy can resolve it, so it may match"),
                )
            };
            self.denying(Some(port), |rule| matches!(rule.hosts, Hosts::Range(_)))
                .map_err(unknown)?;
        }
        addresses
            .iter()
            .try_for_each(|it| self.address(*it, Some(port), own, Some(grant)).map(drop))
    }

    /// The addresses of an allowed name that may be used. Given any, it has at least one.
    pub(crate) fn usable(
        &self,
        name: &HostName,
        addresses: &[IpAddr],
        port: Option<u16>,
        own: &[IpAddr],
    ) -> Result<(Grant, Vec<IpAddr>), Denial> {
        let grant = self.name(name, port)?;
        if name.as_str() == HostName::HOST {
            return Ok((grant, addresses.into()));
        }
        let (mut usable, mut denial) = (Vec::new(), None);
        for address in addresses {
            match self.address(*address, port, own, Some(&grant)) {
                Ok(_) => usable.push(*address),
                Err(why) => drop(denial.get_or_insert(why)),
            }
        }
        denial.filter(|_| usable.is_empty()).map_or(Ok((grant, usable)), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWN: &str = "203.0.113.1";

    /// As in `public +a.test -b.test`.
    fn policy(text: &str) -> Policy {
        let rules = |sign| text.split(' ').filter_map(move |it| it.strip_prefix(sign));
        Policy(Egress {
            network: if text.starts_with("public") { Network::Public } else { Network::None },
            allow: rules('+').map(|it| it.parse().unwrap()).collect(),
            deny: rules('-').map(|it| it.parse().unwrap()).collect(),
        })
    }

    fn judge(rules: &str, host: &str, port: u16) -> Verdict {
        let own = [OWN, "10.0.0.1", "2001:db8::1"].map(|it| it.parse().unwrap());
        let (name, address) = host.split_once('=').unwrap_or((host, "198.51.100.7"));
        match host.parse() {
            Ok(address) => policy(rules).address(address, Some(port), &own, None),
            Err(_) => {
                let (name, addresses) = (HostName::new(name).unwrap(), [address.parse().unwrap()]);
                policy(rules).usable(&name, &addresses, Some(port), &own).map(|it| it.0)
            }
        }
    }

    #[test]
    fn public_is_nothing_near_in_any_spelling() {
        let near = "0.0.0.0 0.1.2.3 10.9.8.7 100.64.0.1 100.100.100.200 127.0.0.1 127.255.0.9 \
            168.63.129.16 169.254.169.254 169.254.170.2 172.16.0.1 172.31.255.255 192.0.0.192 \
            192.168.1.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255";
        let mut spellings: Vec<String> =
            ":: ::1 fe80::1 fc00::1 fd00:ec2::254 fd20:ce::254 fec0::1 \
            ff02::1 2001::1 64:ff9b:1::a00:1 100::1 ::ffff:0:a00:1 2001:db8::1"
                .split(' ')
                .map(String::from)
                .collect();
        for v4 in near.split(' ').chain([OWN]) {
            let bits = v4.parse::<std::net::Ipv4Addr>().unwrap().to_bits();
            spellings.extend(["", "::", "::ffff:", "64:ff9b::"].map(|it| format!("{it}{v4}")));
            spellings.push(format!("2002:{:x}:{:x}::1", bits >> 16, bits & 0xffff));
        }
        for rules in ["public", "+* +0.0.0.0/0 +::/0 +a.test"] {
            for address in &spellings {
                assert!(judge(rules, address, 80).is_err(), "{rules}: {address}");
                assert!(judge(rules, &format!("a.test={address}"), 80).is_err(), "{address}");
            }
            for address in ["198.51.100.7", "172.32.0.1", "2001:db8::2", "64:ff9b::198.51.100.7"] {
                assert!(judge(rules, address, 80).is_ok(), "{rules}: {address}");
            }
        }
    }

    #[test]
    fn a_reserved_address_opens_only_to_a_rule_that_means_it() {
        for (rules, host, is_allowed) in [
            ("+10.0.0.0/8", "10.2.3.4", true),
            ("+10.0.0.0/8", "10.0.0.1", false),
            ("+10.0.0.1", "10.0.0.1", true),
            ("+8.0.0.0/5", "10.2.3.4", false),
            ("+64:ff9b::/96", "64:ff9b::10.2.3.4", false),
            ("+100.64.0.0/10", "100.100.100.200", false),
            ("+169.254.0.0/16", "169.254.169.254", false),
            ("+a.test", "a.test=10.2.3.4", false),
            ("+a.test +10.2.0.0/16", "a.test=10.2.3.4", true),
            ("+10.2.0.0/16", "a.test=10.2.3.4", false),
            ("public", "metadata.google.internal", false),
            ("public", "intranet", false),
            ("public +*.internal", "host.pinfold.internal=127.0.0.1", false),
            ("+host.pinfold.internal:80", "host.pinfold.internal=127.0.0.1", true),
            ("+host.pinfold.internal:81", "host.pinfold.internal=127.0.0.1", false),
        ] {
            assert_eq!(judge(rules, host, 80).is_ok(), is_allowed, "{rules}: {host}");
        }
    }

    #[test]
    fn a_denial_wins_and_names_its_rule_or_the_flag() {
        let denial = |rules, host, port| judge(rules, host, port).unwrap_err();
        for (rules, host, rule) in [
            ("+*.a.test -b.a.test", "b.a.test", "b.a.test"),
            ("public -*:25", "198.51.100.7", "*:25"),
            ("+a.test -198.51.100.0/24", "a.test", "198.51.100.0/24"),
            ("public -198.51.100.7", "::ffff:198.51.100.7", "198.51.100.7"),
        ] {
            assert_eq!(denial(rules, host, 25), Denial::new(format!("it matches `--deny {rule}`")));
        }
        assert_eq!(denial("+a.test:443", "a.test", 80).flag.unwrap(), "--allow a.test:80");
        assert_eq!(
            denial("+a.test", "2001:db8::2", 80).flag.unwrap(),
            "--allow '[2001:db8::2]:80'"
        );
        assert_eq!(denial("public", "169.254.169.254", 80).flag, None);
    }

    #[test]
    fn a_proxy_gets_no_name_that_could_lead_to_a_denied_address() {
        let grant = Grant { reason: String::new(), by_name: true };
        let passes = |rules, addresses: &[&str]| {
            let addresses = Vec::from_iter(addresses.iter().map(|it| it.parse().unwrap()));
            policy(rules).for_proxy(&grant, &addresses, 443, &[]).is_ok()
        };
        assert!(passes("public", &[]) && passes("public", &["198.51.100.7"]));
        assert!(!passes("public", &["198.51.100.7", "10.0.0.9"]));
        assert!(!passes("public -192.0.2.0/24", &[]) && passes("public -192.0.2.0/24:25", &[]));
    }

    #[test]
    fn a_lookup_passes_if_any_port_could() {
        let name = HostName::new("a.test").unwrap();
        assert!(policy("+a.test:443 -a.test:80").name(&name, None).is_ok());
        assert!(policy("+a.test:443 -*.test").name(&name, None).is_err());
    }
}

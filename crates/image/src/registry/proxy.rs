//! `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`, as Docker reads them. ureq's own reading takes one
//! proxy for both schemes, and knows neither subdomains nor address ranges.

use std::env;
use std::net::IpAddr;

use pinfold_core::{Error, Result};
use ureq::{Proxy, ProxyProtocol};

use super::url::Url;

/// The value of a variable, in either case.
fn variable(name: &str) -> Option<String> {
    let values = [name, &name.to_lowercase()].map(|name| env::var(name).unwrap_or_default());
    values.iter().map(|value| value.trim()).find(|value| !value.is_empty()).map(String::from)
}

/// The proxy that leads to `url`, if any does.
pub(super) fn choose(url: &Url) -> Result<Option<Proxy>> {
    let name = if url.is_plain() { "HTTP_PROXY" } else { "HTTPS_PROXY" };
    let is_direct = url.is_loopback() || variable("NO_PROXY").is_some_and(|it| exempts(&it, url));
    let Some(address) = variable(name).filter(|_| !is_direct) else { return Ok(None) };
    match Proxy::new(&address) {
        Ok(proxy) if matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https) => {
            Ok(Some(proxy))
        }
        // Without the value, which may hold a password.
        _ => Err(Error::invalid(format!("{name} does not name an HTTP proxy"))
            .with_hint("write http://[USER:PASSWORD@]HOST:PORT, with the login percent-encoded")),
    }
}

fn exempts(list: &str, url: &Url) -> bool {
    let host = url.host();
    list.to_ascii_lowercase().split([',', ' ']).filter(|it| !it.is_empty()).any(|entry| {
        if let Some((network, bits)) = entry.split_once('/') {
            return is_within(url.address(), network, bits).unwrap_or(false);
        }
        let name = entry.strip_suffix(&format!(":{}", url.port())).unwrap_or(entry);
        let name = name.trim_start_matches(['*', '.', '[']).trim_end_matches(']');
        entry == "*"
            || host == name
            || url.address().is_none() && host.ends_with(&format!(".{name}"))
    })
}

fn is_within(address: Option<IpAddr>, network: &str, bits: &str) -> Option<bool> {
    let same = match (address?, network.parse().ok()?) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => return None,
    };
    Some(same >= bits.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_takes_domains_ports_and_ranges() {
        let list = "Corp.test, .dot.test,*.star.test,port.test:5000,10.0.0.0/8,fd00::1,2.3";
        let is_exempt =
            |list, host| exempts(list, &Url::parse(&format!("https://{host}/")).unwrap());
        for host in
            "corp.test a.corp.test:1 a.dot.test a.star.test port.test:5000 10.9.8.7 [fd00::1]"
                .split(' ')
        {
            assert!(is_exempt(list, host), "{host}");
        }
        for host in ["notcorp.test", "port.test", "11.0.0.1", "1.1.2.3", "[fd00::2]"] {
            assert!(!is_exempt(list, host) && is_exempt("*", host), "{host}");
        }
    }
}

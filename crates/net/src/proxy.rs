//! `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`, as Docker reads them.

use std::env;
use std::net::IpAddr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::Uri;
use percent_encoding::percent_decode_str;
use pinfold_core::{Cidr, Error, Result};
use serde::{Deserialize, Serialize};

/// The proxies that lead out of the host's network. Their addresses may hold passwords.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Proxies {
    https: Option<String>,
    http: Option<String>,
    exempt: String,
}

/// One HTTP proxy.
pub struct Proxy {
    /// Its URL, with any login.
    pub url: String,
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(crate) uses_tls: bool,
    /// The `Proxy-Authorization` header with its line end, or nothing.
    pub(crate) login: String,
}

/// The value of a variable, in either case.
fn variable(name: &str) -> Option<String> {
    let values = [name, &name.to_lowercase()].map(|name| env::var(name).unwrap_or_default());
    values.iter().map(|value| value.trim()).find(|value| !value.is_empty()).map(String::from)
}

/// Splits a URL into its login, and all else.
fn split_login(url: &str) -> (Option<&str>, String) {
    let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
    let (login, place) = rest.rsplit_once('@').map_or((None, rest), |(a, b)| (Some(a), b));
    (login, format!("{scheme}://{place}"))
}

impl Proxies {
    /// Those that this process's variables name.
    pub fn from_env() -> Self {
        let exempt = variable("NO_PROXY").unwrap_or_default().to_ascii_lowercase();
        Self { https: variable("HTTPS_PROXY"), http: variable("HTTP_PROXY"), exempt }
    }

    /// What may be stored of them.
    pub fn without_logins(&self) -> Self {
        let bare = |url: &Option<String>| url.as_deref().map(|url| split_login(url).1);
        Self { https: bare(&self.https), http: bare(&self.http), exempt: self.exempt.clone() }
    }

    /// Takes the logins that `other` has for the same proxies.
    pub fn borrow_logins(&mut self, other: &Self) {
        for (own, other) in [(&mut self.https, &other.https), (&mut self.http, &other.http)] {
            if other.as_deref().map(|url| split_login(url).1) == *own {
                own.clone_from(other);
            }
        }
    }

    /// Fails if either cannot be used.
    pub fn check(&self) -> Result<()> {
        [true, false].into_iter().try_for_each(|is_plain| self.named(is_plain).map(drop))
    }

    /// The one that leads to `host`, if any does. `is_plain` is for HTTP without TLS.
    pub fn choose(&self, host: &str, port: u16, is_plain: bool) -> Result<Option<Proxy>> {
        if self.exempts(host, port) { Ok(None) } else { self.named(is_plain) }
    }

    fn named(&self, is_plain: bool) -> Result<Option<Proxy>> {
        let (name, url) =
            if is_plain { ("HTTP_PROXY", &self.http) } else { ("HTTPS_PROXY", &self.https) };
        // Without the value, which may hold a password.
        let unusable = || {
            Error::invalid(format!("{name} does not name an HTTP proxy"))
                .with_hint("write http://[USER:PASSWORD@]HOST:PORT, with the login percent-encoded")
        };
        url.as_deref().map(|url| Proxy::parse(url).ok_or_else(unusable)).transpose()
    }

    fn exempts(&self, host: &str, port: u16) -> bool {
        let address = host.parse::<IpAddr>().ok();
        self.exempt.split([',', ' ']).filter(|it| !it.is_empty()).any(|entry| {
            if let Some(range) = Cidr::new(entry) {
                return address.is_some_and(|address| range.contains(address));
            }
            let name = entry.strip_suffix(&format!(":{port}")).unwrap_or(entry);
            let name = name.trim_start_matches(['*', '.', '[']).trim_end_matches(']');
            entry == "*" || host == name || address.is_none() && host.ends_with(&format!(".{name}"))
        })
    }
}

impl Proxy {
    fn parse(url: &str) -> Option<Self> {
        let (login, place) = split_login(url);
        let place: Uri = place.parse().ok()?;
        let uses_tls = match place.scheme_str()? {
            "http" => false,
            "https" => true,
            _ => return None,
        };
        let login = login.map_or(String::new(), |login| {
            let login = BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(login)));
            format!("Proxy-Authorization: Basic {login}\r\n")
        });
        let host = place.host()?.trim_matches(['[', ']']).into();
        let port = place.port_u16().unwrap_or(if uses_tls { 443 } else { 80 });
        Some(Self { url: url.into(), host, port, uses_tls, login })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_takes_domains_ports_and_ranges() {
        let list = "corp.test, .dot.test,*.star.test,port.test:5000,10.0.0.0/8,fd00::1,2.3";
        let is_exempt = |list: &str, host| {
            Proxies { exempt: list.into(), ..Proxies::default() }.exempts(host, 5000)
        };
        for host in
            "corp.test a.corp.test a.dot.test a.star.test port.test 10.9.8.7 fd00::1".split(' ')
        {
            assert!(is_exempt(list, host), "{host}");
        }
        for host in ["notcorp.test", "11.0.0.1", "1.1.2.3", "fd00::2"] {
            assert!(!is_exempt(list, host) && is_exempt("*", host), "{host}");
        }
        assert!(!is_exempt("port.test:443", "port.test"));
    }

    #[test]
    fn a_login_is_never_stored_and_is_lent_only_to_its_own_proxy() {
        let named = |url: &str| Proxies { https: Some(url.into()), ..Proxies::default() };
        let full = named("ann:p%40ss@proxy.test:3128");
        let mut stored = full.without_logins();
        stored.borrow_logins(&named("http://bob:word@other.test:3128"));
        assert_eq!(stored.https.as_deref(), Some("http://proxy.test:3128"));
        stored.borrow_logins(&full);
        let login = stored.choose("a.test", 443, false).unwrap().unwrap().login;
        assert_eq!(login, "Proxy-Authorization: Basic YW5uOnBAc3M=\r\n");
    }
}

//! Addresses. Errors show only their hosts, since the rest may hold a signature.

use std::net::IpAddr;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use pinfold_core::{Error, ErrorKind, Result};
use ureq::http::Uri;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// An absolute HTTP or HTTPS address, with no login in it.
#[derive(Clone)]
pub(super) struct Url(Uri);

/// Pairs as a query or a form has them.
pub(super) fn encode(pairs: &[(&str, &str)]) -> String {
    let pair = |(key, value): &(_, &str)| format!("{key}={}", utf8_percent_encode(value, RESERVED));
    pairs.iter().map(pair).collect::<Vec<_>>().join("&")
}

impl Url {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let url = text.parse().ok().map(Self).filter(|url| {
            matches!(url.0.scheme_str(), Some("http" | "https"))
                && !url.host().is_empty()
                && !url.authority().contains('@')
        });
        url.ok_or_else(|| Error::new(ErrorKind::Protocol, "the registry gave an unusable address"))
    }

    pub(super) fn uri(&self) -> &Uri {
        &self.0
    }

    pub(super) fn is_plain(&self) -> bool {
        self.0.scheme_str() == Some("http")
    }

    pub(super) fn authority(&self) -> &str {
        self.0.authority().map_or("", |authority| authority.as_str())
    }

    /// In lower case, and without brackets.
    pub(super) fn host(&self) -> String {
        self.0.host().unwrap_or_default().trim_matches(['[', ']']).to_ascii_lowercase()
    }

    pub(super) fn port(&self) -> u16 {
        self.0.port_u16().unwrap_or(if self.is_plain() { 80 } else { 443 })
    }

    pub(super) fn address(&self) -> Option<IpAddr> {
        self.host().parse().ok().map(|address: IpAddr| address.to_canonical())
    }

    pub(super) fn is_loopback(&self) -> bool {
        self.host() == "localhost" || self.address().is_some_and(|address| address.is_loopback())
    }

    /// Whether it plainly names this machine, or a neighbour such as a cloud's metadata service.
    fn is_local(&self) -> bool {
        match self.address() {
            Some(IpAddr::V4(it)) if it.is_link_local() || it.is_unspecified() => true,
            Some(IpAddr::V6(it)) if it.is_unicast_link_local() || it.is_unspecified() => true,
            _ => self.is_loopback(),
        }
    }

    pub(super) fn is_same_origin(&self, other: &Self) -> bool {
        let origin = |url: &Self| (url.is_plain(), url.host(), url.port());
        origin(self) == origin(other)
    }

    /// Where the server at this address means by `location`.
    pub(super) fn follow(&self, location: &str) -> Result<Self> {
        let (scheme, authority) = (self.0.scheme_str().unwrap_or_default(), self.authority());
        let path = self.0.path();
        let next =
            Self::parse(&match location.find([':', '/', '?']).map(|at| location.split_at(at)) {
                Some((_, rest)) if rest.starts_with(':') => location.into(),
                Some(("", rest)) if rest.starts_with("//") => format!("{scheme}:{location}"),
                Some(("", rest)) if rest.starts_with('/') => {
                    format!("{scheme}://{authority}{location}")
                }
                Some(("", _)) => format!("{scheme}://{authority}{path}{location}"),
                _ => {
                    let dir = path.rsplit_once('/').map_or("", |(dir, _)| dir);
                    format!("{scheme}://{authority}{dir}/{location}")
                }
            })?;
        match next.is_local() && !self.is_local() {
            true => Err(Error::new(
                ErrorKind::PermissionDenied,
                format!("`{authority}` points to the local address `{}`", next.authority()),
            )),
            false => Ok(next),
        }
    }

    pub(super) fn with_query(&self, pairs: &[(&str, &str)]) -> Result<Self> {
        let joint = if self.0.query().is_some() { '&' } else { '?' };
        Self::parse(&format!("{}{joint}{}", self.0, encode(pairs)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_is_resolved_but_never_to_this_machine() {
        let base = Url::parse("https://r.test/v2/a/b?old").unwrap();
        for (location, expected) in [
            ("https://s.test:1/x?y=a:b", "https://s.test:1/x?y=a:b"),
            ("//s.test/x", "https://s.test/x"),
            ("/x?to=http://y", "https://r.test/x?to=http://y"),
            ("c/d", "https://r.test/v2/a/c/d"),
            ("?new", "https://r.test/v2/a/b?new"),
        ] {
            assert_eq!(base.follow(location).unwrap().0, expected);
        }
        for bad in
            ["file:///x", "//u:p@s.test/", "//localhost/", "//[::ffff:127.0.0.1]/", "//[fe80::1]/"]
        {
            assert!(base.follow(bad).is_err(), "{bad}");
        }
    }
}

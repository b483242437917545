//! A client of the OCI distribution API. Nothing is read or set up before a pull or push begins.

mod auth;
mod credentials;
mod failure;
mod http;
mod pull;
mod push;
mod repository;
mod url;

use std::path::PathBuf;
use std::str::FromStr;

use pinfold_core::{Error, Result};

use crate::Reference;
use crate::reference::{HUB, canonical, is_host, is_path_part};

/// How registries are reached. Proxies, the system's roots and Docker's logins come from the
/// environment.
#[derive(Clone, Debug, Default)]
pub struct Registries {
    /// What is tried, in order, before a registry itself.
    pub mirrors: Vec<Mirror>,
    /// The hosts that may use plain HTTP, or any certificate.
    pub insecure: Vec<RegistryHost>,
    /// A PEM file of certificate authorities to trust besides the system's.
    pub ca_file: Option<PathBuf>,
}

/// A registry's `HOST[:PORT]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RegistryHost(String);

/// Another place to pull a registry's images from: `[REGISTRY=][https://]HOST[:PORT][/PREFIX]`.
/// The registry is Docker Hub unless it is named.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mirror {
    of: RegistryHost,
    place: Place,
}

/// Where repositories are served.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Place {
    /// Unless it is to be found out.
    scheme: Option<&'static str>,
    host: String,
    /// What comes before a repository's name. It is empty, or ends in a slash.
    prefix: String,
}

impl Place {
    fn parse(text: &str) -> Option<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let (scheme, rest) = match lower.split_once("://") {
            Some((scheme, rest)) => {
                (Some(["https", "http"].into_iter().find(|it| *it == scheme)?), rest)
            }
            None => (None, &*lower),
        };
        let mut parts = rest.trim_end_matches('/').split('/').peekable();
        let host = parts.next().filter(|host| is_host(host))?.into();
        parts.next_if_eq(&"v2");
        let prefix = parts.map(|part| is_path_part(part).then(|| format!("{part}/")));
        Some(Self { scheme, host, prefix: prefix.collect::<Option<_>>()? })
    }

    fn of(name: &Reference) -> Self {
        let host = if name.registry() == HUB { "registry-1.docker.io" } else { name.registry() };
        Self { scheme: None, host: host.into(), prefix: String::new() }
    }
}

/// Text with an `@` may hold a password.
fn unusable(what: &str, text: &str, hint: &str) -> Error {
    match text.contains('@') {
        true => Error::invalid(format!("the address of a {what} cannot hold a login"))
            .with_hint("put the login in Docker's config.json, as `docker login` does"),
        false => Error::invalid(format!("`{text}` is not the address of a {what}")).with_hint(hint),
    }
}

impl FromStr for RegistryHost {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let place = Place::parse(text).filter(|place| place.prefix.is_empty());
        let hint = "write HOST[:PORT], as in an image's name";
        place.map(|it| Self(canonical(&it.host))).ok_or_else(|| unusable("registry", text, hint))
    }
}

impl Mirror {
    fn serves(&self, name: &Reference) -> bool {
        self.of.0 == name.registry()
    }

    /// Fails if a pull of the image `name` would pass it by.
    pub fn check_serves(&self, name: &str) -> Result<()> {
        let name: Reference = name.parse()?;
        if self.serves(&name) {
            return Ok(());
        }
        let (host, registry) = (&self.place.host, name.registry());
        Err(Error::invalid(format!("the mirror `{host}` does not apply to `{name}`"))
            .with_cause(format!("it is a mirror of `{}`", self.of.0))
            .with_hint(format!("write it as `{registry}=URL`")))
    }
}

impl FromStr for Mirror {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (of, place) = text.split_once('=').unwrap_or((HUB, text));
        let hint = "write [REGISTRY=]URL, such as `ghcr.io=https://cache.example.com/ghcr`";
        let mirror = of.parse().ok().zip(Place::parse(place));
        mirror.map(|(of, place)| Self { of, place }).ok_or_else(|| unusable("mirror", text, hint))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mirrors_are_read_as_typed() {
        for (text, of, scheme, host, prefix) in [
            ("m.test", "docker.io", None, "m.test", ""),
            ("HTTPS://M.test:5000/v2/", "docker.io", Some("https"), "m.test:5000", ""),
            ("index.docker.io = http://m/a/b", "docker.io", Some("http"), "m", "a/b/"),
            ("a.test:1=[::1]:2", "a.test:1", None, "[::1]:2", ""),
        ] {
            let place = Place { scheme, host: host.into(), prefix: prefix.into() };
            assert_eq!(text.parse(), Ok(Mirror { of: RegistryHost(of.into()), place }));
        }
        for bad in ["", "=m", "a=", "ftp://m", "m/../x", "m?x", "https://me:hunter2=@m"] {
            assert!(!bad.parse::<Mirror>().unwrap_err().to_string().contains("hunter2"));
        }
    }
}

use std::fmt;
use std::str::FromStr;

use pinfold_core::{Digest, Error, Result};

pub(crate) const HUB: &str = "docker.io";
const MAX_NAME: usize = 255;
const MAX_TAG: usize = 128;
/// The fewest digits that can stand for an image's id.
const MIN_ID: usize = 12;

/// An image's name, `[REGISTRY/]REPOSITORY[:TAG][@DIGEST]`, with Docker's defaults filled in.
///
/// `{}` shows it as people write it, and `{:#}` in full.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Reference {
    registry: String,
    repository: String,
    /// `:TAG`, or `@DIGEST`. Beside a digest a tag means nothing.
    version: String,
}

impl Reference {
    /// The registry's host, with its port if it has one. Docker Hub is `docker.io`.
    pub fn registry(&self) -> &str {
        &self.registry
    }

    /// The path within the registry.
    pub fn repository(&self) -> &str {
        &self.repository
    }

    /// Whether its registry is Docker Hub.
    pub fn is_on_hub(&self) -> bool {
        self.registry == HUB
    }

    /// The one word that names its repository, as `debian` does, if one is enough.
    pub fn single_word(&self) -> Option<&str> {
        self.repository.strip_prefix("library/").filter(|it| self.is_on_hub() && !it.contains('/'))
    }

    /// Its tag, or its digest.
    pub fn version(&self) -> &str {
        &self.version[1..]
    }

    /// The digest that it pins, if it does.
    pub fn digest(&self) -> Option<Digest> {
        self.version.strip_prefix('@')?.parse().ok()
    }
}

/// The digits of `text`, if it has the form of an image's id or of enough of one.
pub fn id_digits(text: &str) -> Option<&str> {
    let digits = text.strip_prefix("sha256:").unwrap_or(text);
    (digits.len() >= MIN_ID && digits.bytes().all(|byte| byte.is_ascii_hexdigit()))
        .then_some(digits)
}

/// The one spelling of a registry's host.
pub(crate) fn canonical(host: &str) -> String {
    match host.to_ascii_lowercase().as_str() {
        "index.docker.io" | "registry-1.docker.io" => HUB.into(),
        host => host.to_owned(),
    }
}

pub(crate) fn is_host(host: &str) -> bool {
    let (name, port) = match host.rsplit_once(':') {
        Some((name, port)) if !host.ends_with(']') => (name, port),
        _ => (host, "0"),
    };
    let is_label = |label: &str| {
        !label.is_empty() && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    let is_name = match name.strip_prefix('[').and_then(|name| name.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => name.split('.').all(is_label),
    };
    is_name && port.parse::<u16>().is_ok()
}

pub(crate) fn is_path_part(part: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    part.starts_with(is_plain)
        && part.ends_with(is_plain)
        && part.chars().all(|c| is_plain(c) || "._-".contains(c))
}

fn is_tag(tag: &str) -> bool {
    (1..=MAX_TAG).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
        && tag.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (rest, digest) = text.split_once('@').map_or((text, None), |(a, b)| (a, Some(b)));
        let (name, tag) = match rest.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, tag),
            _ => (rest, "latest"),
        };
        let (registry, path) = match name.split_once('/') {
            Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => (host, path),
            _ => (HUB, name),
        };
        if !(name.len() <= MAX_NAME
            && is_host(registry)
            && is_tag(tag)
            && path.split('/').all(is_path_part))
        {
            return Err(Error::invalid(format!("`{text:.300}` is not a valid image name")).with_hint(
                "write [REGISTRY/]NAME[:TAG], with NAME in lower case, such as `debian:12` or `ghcr.io/team/app`",
            ));
        }
        let version = match digest {
            Some(digest) => format!("@{}", digest.parse::<Digest>()?),
            None => format!(":{tag}"),
        };
        let registry = canonical(registry);
        let prefix = if registry == HUB && !path.contains('/') { "library/" } else { "" };
        Ok(Self { registry, repository: format!("{prefix}{path}"), version })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { registry, repository, version } = self;
        let short =
            format!("{}{version}", repository.strip_prefix("library/").unwrap_or(repository));
        match !f.alternate() && short.parse().as_ref() == Ok(self) {
            true => f.write_str(&short),
            false => write!(f, "{registry}/{repository}{version}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_get_dockers_defaults() {
        let digest = format!("sha256:{}", "a".repeat(64));
        for (text, short, full) in [
            ("debian", "debian:latest", "docker.io/library/debian:latest"),
            ("index.docker.io/me/app:V1", "me/app:V1", "docker.io/me/app:V1"),
            ("docker.io/a.b/c", "docker.io/a.b/c:latest", "docker.io/a.b/c:latest"),
            ("GHCR.io/a/b__c", "ghcr.io/a/b__c:latest", "ghcr.io/a/b__c:latest"),
            ("[::1]:5000/a:1", "[::1]:5000/a:1", "[::1]:5000/a:1"),
            ("localhost/a:1", "localhost/a:1", "localhost/a:1"),
            (
                &format!("a:1@{digest}"),
                &format!("a@{digest}"),
                &format!("docker.io/library/a@{digest}"),
            ),
        ] {
            let reference: Reference = text.parse().unwrap();
            assert_eq!([format!("{reference}"), format!("{reference:#}")], [short, full]);
        }
        for bad in ["", "A", "a:", "a/../b", "a b", "a?x=1", "a@sha256:1", "http://a/b", "u@h.io/a"]
        {
            assert!(bad.parse::<Reference>().is_err(), "{bad}");
        }
    }
}

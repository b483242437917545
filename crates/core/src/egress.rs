//! What a sandbox may reach, and the secrets that it may use there.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::command::check_variable;
use crate::text::keywords;
use crate::{Error, ErrorKind, Feature, Hosts, Result, Rule};

const MAX_RULES: usize = 10_000;
const MAX_SECRET: usize = 16 << 10;
/// A shorter one would turn up in replies by chance, and could be guessed from what is masked.
const MIN_SECRET: usize = 6;

keywords! {
    /// What a sandbox can reach beyond its own loopback, before any rule.
    #[derive(Default)]
    Network, "network mode" {
        /// Nothing.
        #[default]
        None = "none",
        /// Public addresses.
        Public = "public",
    }
}

/// A network policy: what `network` and `allow` open, less what `deny` closes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Egress {
    /// Where it starts from.
    pub network: Network,
    /// What it adds. A name leads only to public addresses, and to those that a range here has.
    pub allow: Vec<Rule>,
    /// What it takes away, whatever allowed it.
    pub deny: Vec<Rule>,
}

impl Egress {
    /// Whether it lets nothing out.
    pub fn is_closed(&self) -> bool {
        self.network == Network::None && self.allow.is_empty()
    }

    /// What a provider needs in order to enforce it.
    pub fn demands(&self) -> impl Iterator<Item = Feature> + use<> {
        let has_rules = !(self.allow.is_empty() && self.deny.is_empty());
        let public = (self.network == Network::Public).then_some(Feature::PublicNetwork);
        public.into_iter().chain(has_rules.then_some(Feature::NetworkRules))
    }

    /// Rejects a policy that is too large.
    pub fn validate(&self) -> Result<()> {
        match self.allow.len() + self.deny.len() {
            ..=MAX_RULES => Ok(()),
            _ => Err(Error::new(
                ErrorKind::LimitReached,
                format!("a sandbox can have at most {MAX_RULES} network rules"),
            )),
        }
    }
}

/// A credential that a sandbox can use with one host, and never sees.
///
/// Its value is left out when it is compared, printed or serialized.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secret {
    /// The variable that holds its placeholder inside.
    pub variable: String,
    /// Where it may be sent.
    pub host: Rule,
    #[serde(skip)]
    value: Option<String>,
}

impl Secret {
    /// A secret for `host`, which is a name or `*.NAME`, with or without a port.
    pub fn new(variable: impl Into<String>, host: &str, value: impl Into<String>) -> Result<Self> {
        let (variable, host) = (variable.into(), host.parse::<Rule>()?);
        check_variable(variable.as_ref(), "".as_ref())?;
        let is_narrow = match &host.hosts {
            Hosts::Named(_) => true,
            Hosts::Below(domain) => domain.as_str().contains('.'),
            Hosts::Any | Hosts::Range(_) => false,
        };
        if !is_narrow {
            return Err(Error::invalid(format!("a secret cannot be sent to `{host}`"))
                .with_hint("name its host, as in `api.example.com` or `*.example.com`"));
        }
        let value = Some(Self::check_value(&variable, &value.into())?.into());
        Ok(Self { variable, host, value })
    }

    /// `value` without the white space that a file leaves around it, if it can go in a header.
    pub fn check_value<'a>(variable: &str, value: &'a str) -> Result<&'a str> {
        let value = value.trim_start_matches('\u{feff}').trim();
        let fault: String = match value.len() {
            0 => "it is empty".into(),
            1..MIN_SECRET => format!("it is shorter than {MIN_SECRET} bytes"),
            MIN_SECRET..=MAX_SECRET if !value.contains(char::is_control) => return Ok(value),
            MIN_SECRET..=MAX_SECRET => "it has a line break or another control character".into(),
            _ => "it is longer than 16 KiB".into(),
        };
        Err(Error::invalid(format!("cannot use the secret `{variable}`")).with_cause(fault))
    }

    /// Takes its value out.
    pub fn take_value(&mut self) -> Option<String> {
        self.value.take()
    }

    /// What the sandbox has in its place. It depends on the variable alone, so that a copy in a
    /// file still works in a fork, or after a snapshot.
    pub fn placeholder(&self) -> String {
        let name: String = self.variable.chars().filter(char::is_ascii_alphanumeric).collect();
        let mix = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        format!("pinfold_{name}_{:08x}", self.variable.bytes().fold(0x811c_9dc5, mix))
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        (&self.variable, &self.host) == (&other.variable, &other.host)
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.variable, self.host)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Secret({self})")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_tidied_and_never_shown() {
        let mut secret = Secret::new("KEY", "api.test", "\u{feff}s3cr3t-value\r\n").unwrap();
        assert_eq!(format!("{secret} {secret:?}"), "KEY@api.test Secret(KEY@api.test)");
        assert_eq!(secret.take_value().unwrap(), "s3cr3t-value");
        for (host, value) in [
            ("*", "s3cr3t-value"),
            ("*.com", "s3cr3t-value"),
            ("192.0.2.1", "s3cr3t-value"),
            ("api.test", "s3cr3t\nvalue"),
            ("api.test", "s3cr3"),
        ] {
            let error = Secret::new("KEY", host, value).unwrap_err();
            assert!(!format!("{error:?}").contains("s3cr3"), "{error:?}");
        }
    }
}

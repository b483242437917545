//! A sandbox's secrets, which exist nowhere but in this memory.

use std::collections::BTreeMap;
use std::sync::Mutex;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::HeaderMap;
use hyper::header::{HeaderName, HeaderValue};
use pinfold_core::{HostName, Result, Secret, text};

use super::mask::Mask;
use crate::lock;

/// The endings of the headers that carry a credential. A server may store or show any other.
const CREDENTIALS: [&str; 12] = [
    "authorization",
    "api-key",
    "apikey",
    "api-token",
    "access-key",
    "access-token",
    "auth-key",
    "auth-token",
    "private-token",
    "subscription-key",
    "subscription-token",
    "vault-token",
];

/// The secrets that a sandbox was created with, and the values of those that we have.
pub struct Vault {
    secrets: Vec<Secret>,
    values: Mutex<BTreeMap<String, String>>,
}

fn is_credential(name: &HeaderName) -> bool {
    // Object stores keep any `x-amz-meta-` header, and the like, for whoever owns the bucket.
    let is_vendors = |start: &str| {
        start.trim_start_matches("x-").matches('-').count() <= 2 && !start.contains("meta")
    };
    CREDENTIALS.iter().any(|ending| name.as_str().strip_suffix(ending).is_some_and(is_vendors))
}

impl Vault {
    /// One with no values yet.
    pub fn new(secrets: Vec<Secret>) -> Self {
        Self { secrets, values: Mutex::default() }
    }

    /// Sets or replaces the value of a secret.
    pub fn give(&self, variable: &str, value: &str) -> Result<()> {
        let variables = self.secrets.iter().map(|secret| secret.variable.as_str());
        if !variables.clone().any(|known| known == variable) {
            return Err(text::unknown("secret", variable, variables));
        }
        lock(&self.values).insert(variable.into(), Secret::check_value(variable, value)?.into());
        Ok(())
    }

    /// Takes the values of `parent`, if they would go to the very same hosts.
    pub fn inherit(&self, parent: &Self) {
        if self.secrets == parent.secrets {
            let values = lock(&parent.values).clone();
            lock(&self.values).extend(values);
        }
    }

    /// The variables of the secrets that have no value.
    pub fn missing(&self) -> Vec<String> {
        let values = lock(&self.values);
        let mut missing = Vec::from_iter(self.secrets.iter().map(|it| it.variable.clone()));
        missing.retain(|variable| !values.contains_key(variable));
        missing.sort();
        missing.dedup();
        missing
    }

    /// Whether it has no value at all.
    pub fn is_empty(&self) -> bool {
        lock(&self.values).is_empty()
    }

    pub(crate) fn is_for(&self, name: &HostName) -> bool {
        self.secrets.iter().any(|secret| secret.host.has_name(name))
    }

    pub(crate) fn is_for_port(&self, name: &HostName, port: u16) -> bool {
        self.meant_for(name, port).next().is_some()
    }

    fn meant_for(&self, name: &HostName, port: u16) -> impl Iterator<Item = &Secret> {
        self.secrets.iter().filter(move |it| it.host.has_name(name) && it.host.has_port(port))
    }

    /// Replaces the placeholders of this host's secrets, and returns those that were used. `mask`
    /// learns all that a reply must not show. The error is the variable of one that we lack.
    pub(super) fn inject(
        &self,
        name: &HostName,
        port: u16,
        headers: &mut HeaderMap,
        mask: &mut Mask,
    ) -> Result<Vec<Secret>, String> {
        let (values, mut used) = (lock(&self.values), Vec::new());
        let secrets = || self.meant_for(name, port).map(|it| (it, values.get(&it.variable)));
        secrets().filter_map(|(_, value)| value).for_each(|value| mask.add(value));
        for (_, header) in headers.iter_mut().filter(|(name, _)| is_credential(name)) {
            let Ok(text) = header.to_str() else { continue };
            let login = basic_login(text);
            let (mut filled, used_before) = (login.clone().unwrap_or(text.into()), used.len());
            for (secret, value) in secrets() {
                let placeholder = secret.placeholder();
                if filled.contains(&placeholder) {
                    let value = value.ok_or_else(|| secret.variable.clone())?;
                    filled = filled.replacen(&placeholder, value, 1);
                    used.push(secret.clone());
                }
            }
            if used.len() > used_before {
                if login.is_some() {
                    filled = format!("Basic {}", BASE64_STANDARD.encode(filled));
                }
                *header = HeaderValue::try_from(filled).unwrap_or(header.clone());
            }
        }
        used.dedup();
        Ok(used)
    }
}

/// The `USER:PASSWORD` in a header, which is how git and pip send a token.
fn basic_login(header: &str) -> Option<String> {
    let (_, encoded) = header.split_once(' ').filter(|it| it.0.eq_ignore_ascii_case("basic"))?;
    String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_that_a_server_stores_is_no_credential() {
        let is = |name| is_credential(&HeaderName::from_static(name));
        let logins =
            ["authorization", "x-goog-api-key", "ocp-apim-subscription-key", "x-rapidapi-key"];
        assert!(logins.into_iter().all(is));
        let stored = ["x-amz-meta-api-key", "x-ms-meta-authorization", "idempotency-key", "cookie"];
        assert!(!stored.into_iter().any(is));
    }
}

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const MAX_LEN: usize = 63;

/// Ids and names become file names, host names and labels, so they keep to what all of those allow.
pub(crate) fn check_name(what: &str, name: &str) -> Result<()> {
    let valid = name.len() <= MAX_LEN
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    match valid {
        true => Ok(()),
        false => Err(Error::invalid(format!("`{name}` is not a valid {what}")).with_hint(format!(
            "use 1 to {MAX_LEN} letters, digits, `-`, `_` or `.`, starting with a letter or digit"
        ))),
    }
}

/// The hasher's keys are random, but a forked process has the same ones as its parent.
fn random() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

macro_rules! id {
    ($(#[$meta:meta])* $name:ident, $what:literal) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl $name {
            /// A new id of 64 random bits.
            pub fn random() -> Self {
                Self(format!("{:016x}", random()))
            }

            /// The id as text.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $name {
            type Error = Error;

            fn try_from(text: String) -> Result<Self> {
                check_name($what, &text).map(|()| Self(text))
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                text.to_owned().try_into()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

id! {
    /// A sandbox's identity. The client chooses it, so a repeated request cannot make two.
    SandboxId, "sandbox id or name"
}

id! {
    /// A command's identity within its sandbox. The client chooses it, and it runs at most once.
    CommandId, "command id"
}

id! {
    /// A volume's name.
    VolumeName, "volume name"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_cannot_name_another_path_or_a_flag() {
        for bad in ["", ".", "..", "a/b", "-rf", "a b", "a\0", "é", &"a".repeat(64)] {
            assert!(bad.parse::<SandboxId>().is_err(), "{bad:?}");
        }
        assert!("web-1.test_A".parse::<SandboxId>().is_ok());
        assert!(SandboxId::random().as_str().parse::<SandboxId>().is_ok());
    }
}

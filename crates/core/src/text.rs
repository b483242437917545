//! Helpers for words that people type and read.

use std::fmt::{self, Write};

use crate::{Error, ErrorKind};

/// Shows text with its control characters escaped, so that it cannot drive a terminal.
#[derive(Clone, Copy, Debug)]
pub struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c.is_control() {
            true => write!(f, "{}", c.escape_default()),
            false => f.write_char(c),
        })
    }
}

/// The error for a `word` that is none of the `known` ones, with the nearest as its hint.
pub fn unknown<'a>(what: &str, word: &str, known: impl IntoIterator<Item = &'a str>) -> Error {
    let known: Vec<&str> = known.into_iter().collect();
    let typed = word.to_lowercase();
    let nearest = known
        .iter()
        .map(|candidate| (strsim::jaro_winkler(&typed, candidate), candidate))
        .filter(|(similarity, _)| *similarity > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0));
    let error = Error::new(ErrorKind::InvalidInput, format!("unknown {what} `{word}`"));
    match nearest {
        Some((_, name)) => error.with_hint(format!("did you mean `{name}`?")),
        None if known.is_empty() => error,
        None => error.with_hint(format!("choose one of: {}", known.join(", "))),
    }
}

/// Declares an enum whose variants have one spelling for people, JSON and stored records.
macro_rules! keywords {
    ($(#[$meta:meta])* $name:ident, $what:literal {
        $($(#[$variant_meta:meta])* $variant:ident = $word:literal,)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $($(#[$variant_meta])* #[serde(rename = $word)] $variant,)*
        }

        impl $name {
            /// Every variant, in order.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The word for this variant.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $word,)* }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Error;

            fn from_str(word: &str) -> $crate::Result<Self> {
                let all = Self::ALL.iter().copied();
                all.clone()
                    .find(|variant| variant.name().eq_ignore_ascii_case(word))
                    .ok_or_else(|| $crate::text::unknown($what, word, all.map(Self::name)))
            }
        }
    };
}
pub(crate) use keywords;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_sequences_are_shown_not_sent() {
        assert_eq!(Printable("a\x1b[2J\né\u{9b}").to_string(), "a\\u{1b}[2J\\né\\u{9b}");
    }

    #[test]
    fn a_typo_gets_the_nearest_word_and_nonsense_gets_the_list() {
        let hint = |word| unknown("provider", word, ["native", "docker"]).hint().map(String::from);
        assert_eq!(hint("Natvie").unwrap(), "did you mean `native`?");
        assert_eq!(hint("zzz").unwrap(), "choose one of: native, docker");
    }
}

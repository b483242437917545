//! One instruction as it is written.

use std::fmt;
use std::sync::Arc;

use pinfold_core::{Error, Result, text};

use crate::expand::{Expander, Variables};
use crate::lines::{self, Heredoc, Lines};
use crate::words;

/// Each instruction, and the flags that Docker knows for it.
const KEYWORDS: [(&str, &[&str]); 18] = [
    ("add", &["checksum", "chmod", "chown", "exclude", "keep-git-dir", "link", "unpack"]),
    ("arg", &[]),
    ("cmd", &[]),
    ("copy", &["chmod", "chown", "exclude", "from", "link", "parents"]),
    ("entrypoint", &[]),
    ("env", &[]),
    ("expose", &[]),
    ("from", &["platform"]),
    ("healthcheck", &["interval", "retries", "start-interval", "start-period", "timeout"]),
    ("label", &[]),
    ("maintainer", &[]),
    ("onbuild", &[]),
    ("run", &["device", "mount", "network", "security"]),
    ("shell", &[]),
    ("stopsignal", &[]),
    ("user", &[]),
    ("volume", &[]),
    ("workdir", &[]),
];
const REPEATABLE: [&str; 3] = ["device", "exclude", "mount"];
const SWITCHES: [&str; 4] = ["keep-git-dir", "link", "parents", "unpack"];

/// A line of a file, shown as `FILE:LINE`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub(crate) file: Arc<str>,
    pub(crate) line: usize,
}

impl Place {
    /// Says that `error` arose here.
    pub fn blame(&self, error: Error) -> Error {
        let mut blamed = Error::new(error.kind(), format!("{self}: {error}"));
        if let Some(cause) = std::error::Error::source(&error) {
            blamed = blamed.with_cause(cause);
        }
        error.hint().into_iter().fold(blamed, Error::with_hint)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

/// An instruction whose keyword and flags are known, and whose variables are not expanded yet.
/// It shows as one line, without the bodies of its here-documents.
#[derive(Clone, Debug)]
pub struct Statement {
    /// Where it starts.
    pub place: Place,
    pub(crate) keyword: &'static str,
    /// All that follows the keyword.
    text: String,
    flags: Vec<(String, Option<String>)>,
    /// All that follows the flags.
    pub(crate) arguments: String,
    pub(crate) heredocs: Vec<Heredoc>,
    pub(crate) escape: char,
}

impl Statement {
    /// Parses a logical line, and takes its here-documents from `lines`.
    pub(crate) fn read(
        place: Place,
        line: &str,
        escape: char,
        lines: &mut Lines<'_>,
    ) -> Result<Self> {
        lines::check_decoded(line)?;
        let (word, text) = words::head(line);
        let known = KEYWORDS.iter().find(|(keyword, _)| keyword.eq_ignore_ascii_case(word));
        let &(keyword, allowed) =
            known.ok_or_else(|| text::unknown("instruction", word, KEYWORDS.map(|it| it.0)))?;
        let (flags, arguments) = words::flags(text, escape);
        let name = keyword.to_ascii_uppercase();
        check_flags(&name, &flags, allowed)?;
        if arguments.is_empty() && !matches!(keyword, "cmd" | "entrypoint") {
            return Err(Error::invalid(format!("{name} needs an argument")));
        }
        let heredocs = match keyword {
            "onbuild" => {
                check_trigger(arguments)?;
                Self::read(place.clone(), arguments, escape, lines)?.heredocs
            }
            "add" | "copy" | "run" if words::json(arguments)?.is_none() => {
                read_heredocs(arguments, lines)?
            }
            _ => Vec::new(),
        };
        let own = |(name, value): (&str, Option<&str>)| (name.into(), value.map(Into::into));
        let flags = flags.into_iter().map(own).collect();
        Ok(Self {
            place,
            keyword,
            text: text.into(),
            flags,
            arguments: arguments.into(),
            heredocs,
            escape,
        })
    }

    /// Parses what a base image recorded with `ONBUILD`, for the `FROM` at `place`.
    pub fn trigger(place: &Place, recorded: &str) -> Result<Self> {
        let mut lines = (1..).zip(recorded.lines()).peekable();
        let line = lines.next().map_or("", |(_, line)| line.trim());
        check_trigger(line)
            .and_then(|()| Self::read(place.clone(), line, '\\', &mut lines))
            .map_err(|error| error.with_cause(format!("the base image has `ONBUILD {line}`")))
            .map_err(|error| place.blame(error))
    }

    /// Removes the quotes of a word that it holds, and expands its variables.
    pub fn expand(&self, word: &str, variables: &Variables) -> Result<String> {
        Expander::new(variables, self.escape).word(word).map_err(|error| self.place.blame(error))
    }

    /// The values of a flag that takes one.
    pub(crate) fn values(&self, name: &str) -> impl Iterator<Item = &str> {
        self.flags.iter().filter(move |flag| flag.0 == name).filter_map(|flag| flag.1.as_deref())
    }

    pub(crate) fn value(&self, name: &str, expander: &Expander<'_>) -> Result<Option<String>> {
        let value = self.values(name).next().map(|value| expander.word(value)).transpose()?;
        Ok(value.filter(|value| !value.is_empty()))
    }

    pub(crate) fn switch(&self, name: &str) -> Result<Option<bool>> {
        let flag = self.flags.iter().find(|flag| flag.0 == name);
        flag.map(|(_, value)| words::boolean(name, value.as_deref())).transpose()
    }

    /// Its arguments, followed by its here-documents as a shell would read them.
    pub(crate) fn with_heredocs(&self) -> String {
        let bodies = self.heredocs.iter().flat_map(|it| ["\n", &it.body, &it.name]);
        [self.arguments.as_str()].into_iter().chain(bodies).collect()
    }
}

impl fmt::Display for Statement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.keyword.to_ascii_uppercase(), self.text)
    }
}

fn check_flags(keyword: &str, flags: &[(&str, Option<&str>)], allowed: &[&str]) -> Result<()> {
    for (index, (name, value)) in flags.iter().enumerate() {
        if !allowed.contains(name) {
            return Err(text::unknown(&format!("{keyword} flag"), name, allowed.iter().copied()));
        }
        if value.is_none() && !SWITCHES.contains(name) {
            return Err(Error::invalid(format!("`--{name}` needs a value"))
                .with_hint(format!("write `--{name}=VALUE`")));
        }
        if !REPEATABLE.contains(name) && flags[..index].iter().any(|flag| flag.0 == *name) {
            return Err(Error::invalid(format!("`--{name}` is given twice")));
        }
    }
    Ok(())
}

fn check_trigger(line: &str) -> Result<()> {
    match words::head(line).0.to_ascii_uppercase().as_str() {
        name @ ("FROM" | "MAINTAINER" | "ONBUILD") => {
            Err(Error::invalid(format!("ONBUILD cannot trigger {name}")))
        }
        _ => Ok(()),
    }
}

fn read_heredocs(arguments: &str, lines: &mut Lines<'_>) -> Result<Vec<Heredoc>> {
    let (mut heredocs, mut in_arithmetic) = (Vec::new(), false);
    for word in words::split(arguments, '\\') {
        if let Some(heredoc) = Heredoc::opened_by(word).filter(|_| !in_arithmetic) {
            heredocs.push(heredoc.read_body(lines)?);
        }
        // Inside `$(( ))`, `<<` is a shift.
        in_arithmetic = (in_arithmetic || word.contains("$((")) && !word.contains("))");
    }
    Ok(heredocs)
}

use std::path::Path;

use pinfold_core::{Error, Result};

use crate::{Glob, Place, clean, lines};

/// Paths to leave out, as in `.dockerignore`: the last pattern that matches a path, or a directory
/// above it, decides, and one that starts with `!` brings the path back.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Patterns(Vec<Rule>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Rule {
    glob: Glob,
    is_exception: bool,
}

impl Rule {
    fn new(text: &str) -> Result<Option<Self>> {
        let text = text.trim();
        let pattern = text.strip_prefix('!').map_or(text, str::trim);
        if text == "!" {
            return Err(Error::invalid("`!` needs a pattern after it"));
        }
        match clean(pattern).trim_start_matches('/') {
            "" => Ok(None),
            pattern => {
                Ok(Some(Self { glob: Glob::new(pattern)?, is_exception: text.starts_with('!') }))
            }
        }
    }
}

impl Patterns {
    pub(crate) fn new<'a>(patterns: impl Iterator<Item = &'a str>) -> Result<Self> {
        patterns.filter_map(|it| Rule::new(it).transpose()).collect::<Result<_>>().map(Self)
    }

    /// Parses the content of a `.dockerignore`. Errors call it `file`.
    pub fn parse(file: &str, content: &[u8]) -> Result<Self> {
        let (text, mut rules) = (lines::decode(file, content)?, Vec::new());
        for (line, text) in (1..).zip(text.lines()).filter(|(_, text)| !text.starts_with('#')) {
            let rule = lines::check_decoded(text).and_then(|()| Rule::new(text));
            rules.extend(rule.map_err(|error| Place { file: file.into(), line }.blame(error))?);
        }
        Ok(Self(rules))
    }

    /// Whether a relative path is left out. The root never is.
    pub fn excludes(&self, path: &Path) -> bool {
        let path = path.to_string_lossy();
        let decisive = || self.0.iter().rfind(|rule| rule.glob.covers(&path));
        !path.is_empty() && decisive().is_some_and(|rule| !rule.is_exception)
    }

    /// Whether something under a directory that is left out could be brought back.
    pub fn may_spare_under(&self, directory: &Path) -> bool {
        let directory = directory.to_string_lossy();
        self.0.iter().any(|rule| rule.is_exception && rule.glob.reaches_under(&directory))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_match_decides_however_the_file_was_saved() {
        let text =
            "*.md\n# note\n! README.md \n\n/target/\n**/*.o\n./a/../b\n!target/keep/*.txt\n.\n";
        for saved in [text.to_owned(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
            let patterns = Patterns::parse("ignore", saved.as_bytes()).unwrap();
            for path in ["x.md", "target", "target/x/y", "x.o", "c/d/x.o", "b/x", "target/keep"] {
                assert!(patterns.excludes(path.as_ref()), "{path}");
            }
            for path in ["", "README.md", "c/x.md", "targets", "# note", "a", "target/keep/a.txt"] {
                assert!(!patterns.excludes(path.as_ref()), "{path}");
            }
            let spares = ["target", "target/keep", "target/x", "b"];
            assert_eq!(
                spares.map(|it| patterns.may_spare_under(it.as_ref())),
                [true, true, false, false]
            );
        }
    }

    #[test]
    fn what_could_let_a_secret_through_is_refused() {
        let error = |bytes| Patterns::parse("ignore", bytes).unwrap_err().to_string();
        assert_eq!(error(b"a\n[b\n"), "ignore:2: `[b` is not a valid pattern");
        assert_eq!(error(b"caf\xe9\n"), "ignore:1: this line is not UTF-8");
        assert_eq!(error(b"\xff\xfea\0\n\0"), "`ignore` is not plain text");
    }
}

//! Wildcards. All the ways that a pattern could match are followed at once, so none takes long.

use std::iter::Peekable;
use std::str::Chars;

use pinfold_core::{Error, Result};

/// A pattern for a path: `*`, `?`, `[a-z]` and `[^a-z]` within a name, and `**` across names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Glob {
    tokens: Vec<Token>,
    /// Its longest run of plain characters, whose absence rules out most paths quickly.
    needle: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Token {
    Literal(char),
    /// One character that is in these ranges or, if negated, is not.
    Class {
        negated: bool,
        ranges: Vec<(char, char)>,
    },
    /// Any characters within a name.
    Name,
    /// Any characters.
    Anything,
    /// Nothing, or a leap over the next two tokens, which match directories.
    MaybeDirectories,
}

/// A path without `.`, empty names, or a `..` that can be undone. It cannot climb above `/`.
pub fn clean(path: &str) -> String {
    let (root, mut names) = (if path.starts_with('/') { "/" } else { "" }, Vec::new());
    for name in path.split('/').filter(|name| !matches!(*name, "" | ".")) {
        match (name, names.last()) {
            ("..", Some(&last)) if last != ".." => drop(names.pop()),
            ("..", _) if !root.is_empty() => {}
            _ => names.push(name),
        }
    }
    root.to_owned() + &names.join("/")
}

fn class(characters: &mut Peekable<Chars<'_>>) -> Option<Token> {
    let (negated, mut ranges) = (characters.next_if_eq(&'^').is_some(), Vec::new());
    let member = |characters: &mut Peekable<Chars<'_>>| match characters.next()? {
        '\\' => characters.next(),
        c => Some(c),
    };
    while ranges.is_empty() || characters.next_if_eq(&']').is_none() {
        let low = member(characters)?;
        let high = characters.next_if_eq(&'-').map_or(Some(low), |_| member(characters))?;
        ranges.push((low, high));
    }
    ranges.extend(negated.then_some(('/', '/')));
    Some(Token::Class { negated, ranges })
}

impl Glob {
    /// Reads a pattern.
    pub fn new(pattern: &str) -> Result<Self> {
        let wrong = || {
            Error::invalid(format!("`{pattern}` is not a valid pattern"))
                .with_hint("write a literal `[` as `[[]`")
        };
        let (mut characters, mut tokens) = (pattern.chars().peekable(), Vec::new());
        while let Some(c) = characters.next() {
            match c {
                '*' if characters.next_if_eq(&'*').is_none() => tokens.push(Token::Name),
                '*' if characters.next_if_eq(&'/').is_none() => tokens.push(Token::Anything),
                '*' => {
                    tokens.extend([Token::MaybeDirectories, Token::Anything, Token::Literal('/')])
                }
                '?' => tokens.push(Token::Class { negated: true, ranges: vec![('/', '/')] }),
                '[' => tokens.push(class(&mut characters).ok_or_else(wrong)?),
                '\\' => tokens.push(Token::Literal(characters.next().ok_or_else(wrong)?)),
                c => tokens.push(Token::Literal(c)),
            }
        }
        let plain = |token: &Token| match token {
            Token::Literal(c) => *c,
            _ => '/',
        };
        let plain: String = tokens.iter().map(plain).collect();
        let needle = plain.split('/').max_by_key(|run| run.len()).unwrap_or_default().into();
        Ok(Self { tokens, needle })
    }

    /// Reads the pattern of a `${NAME#PATTERN}`, which knows only `*` and `?`, and no names.
    pub(crate) fn for_text(pattern: &str, reversed: bool) -> Self {
        let (mut characters, mut tokens) = (pattern.chars(), Vec::new());
        while let Some(c) = characters.next() {
            tokens.push(match c {
                '*' => Token::Anything,
                '?' => Token::Class { negated: true, ranges: Vec::new() },
                '\\' => Token::Literal(characters.next().unwrap_or(c)),
                c => Token::Literal(c),
            });
        }
        if reversed {
            tokens.reverse();
        }
        Self { tokens, needle: String::new() }
    }

    /// Whether `text` has anything in it that a pattern would not take literally.
    pub fn is_pattern(text: &str) -> bool {
        text.contains(['*', '?', '['])
    }

    /// Whether it matches all of `path`.
    pub fn matches(&self, path: &str) -> bool {
        self.prefixes(path.chars()).0.last() == Some(&path.len())
    }

    /// Whether it matches `path` or a directory above it.
    pub(crate) fn covers(&self, path: &str) -> bool {
        let is_boundary = |end: &usize| matches!(path.as_bytes().get(*end), None | Some(b'/'));
        path.contains(&self.needle) && self.prefixes(path.chars()).0.iter().any(is_boundary)
    }

    /// Whether it could match something under `directory`.
    pub(crate) fn reaches_under(&self, directory: &str) -> bool {
        self.prefixes(directory.chars().chain(['/'])).1
    }

    /// The lengths in bytes of the prefixes of `text` that it matches, shortest first, and whether
    /// it could match more.
    pub(crate) fn prefixes(&self, text: impl Iterator<Item = char>) -> (Vec<usize>, bool) {
        let (mut states, mut next, mut ends, mut len) = (vec![], vec![], vec![], 0);
        let mut entered = vec![usize::MAX; self.tokens.len() + 1];
        let mut enter = |states: &mut Vec<usize>, mut state: usize, len: usize| {
            while std::mem::replace(&mut entered[state], len) != len {
                match self.tokens.get(state) {
                    None => return ends.push(len),
                    Some(Token::MaybeDirectories) => {
                        // Not entered like the others: its slash must not match by itself.
                        states.push(state + 1);
                        state += 3;
                    }
                    Some(Token::Name | Token::Anything) => {
                        states.push(state);
                        state += 1;
                    }
                    Some(_) => return states.push(state),
                }
            }
        };
        enter(&mut states, 0, 0);
        for c in text {
            len += c.len_utf8();
            for state in states.drain(..) {
                match &self.tokens[state] {
                    Token::Literal(wanted) if *wanted == c => enter(&mut next, state + 1, len),
                    Token::Class { negated, ranges }
                        if ranges.iter().any(|it| (it.0..=it.1).contains(&c)) != *negated =>
                    {
                        enter(&mut next, state + 1, len);
                    }
                    Token::Name if c != '/' => enter(&mut next, state, len),
                    Token::Anything => enter(&mut next, state, len),
                    _ => {}
                }
            }
            std::mem::swap(&mut states, &mut next);
            if states.is_empty() {
                break;
            }
        }
        (ends, !states.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The same rules, by trying everything.
    fn slowly(pattern: &str, path: &str) -> bool {
        let splits = || (0..=path.len()).map(|at| path.split_at(at));
        if let Some(rest) = pattern.strip_prefix("**/") {
            let is_directories =
                |text: &str| text.is_empty() || (text.len() > 1 && text.ends_with('/'));
            splits().any(|(head, tail)| is_directories(head) && slowly(rest, tail))
        } else if let Some(rest) = pattern.strip_prefix("**") {
            splits().any(|(_, tail)| slowly(rest, tail))
        } else if let Some(rest) = pattern.strip_prefix('*') {
            splits().any(|(head, tail)| !head.contains('/') && slowly(rest, tail))
        } else if pattern.is_empty() || path.is_empty() {
            pattern == path
        } else {
            (pattern[..1] == path[..1] || (pattern.starts_with('?') && !path.starts_with('/')))
                && slowly(&pattern[1..], &path[1..])
        }
    }

    #[test]
    fn matching_agrees_with_trying_everything() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut text = |parts: &[&str]| -> String {
            (0..random.usize(..7)).map(|_| parts[random.usize(..parts.len())]).collect()
        };
        for _ in 0..20_000 {
            let (pattern, path) =
                (text(&["a", "b", "/", "*", "?", "**/"]), text(&["a", "b", "a/"]));
            let glob = Glob::new(&pattern).unwrap();
            assert_eq!(glob.matches(&path), slowly(&pattern, &path), "{pattern} {path}");
            assert!(glob.covers(&format!("{path}/x")) || !glob.matches(&path), "{pattern} {path}");
        }
    }

    #[test]
    fn classes_escapes_and_a_pattern_that_defeats_backtracking() {
        let matches = |pattern, path: &str| Glob::new(pattern).unwrap().matches(path);
        assert!(matches("[a-cé]x", "éx") && matches("[^a]", "b") && matches(r"[[]\*]", "[*]"));
        assert!(!matches("[^a]", "a") && !matches("a[^b]c", "a/c"));
        assert!(!matches(&("*a".repeat(50) + "b"), &"a".repeat(200)));
        assert!(["[", "[]", "[a-", "a\\"].iter().all(|bad| Glob::new(bad).is_err()));
    }

    #[test]
    fn cleaning_never_climbs_above_the_root() {
        let cleaned = ["/../a//b/./", "a/../../b", ".", "/"].map(clean);
        assert_eq!(cleaned, ["/a/b", "../b", "", "/"]);
    }
}

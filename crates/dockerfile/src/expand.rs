//! Quotes, escapes and `$` in a word.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use pinfold_core::{Error, Result};

use crate::{Glob, over_limit};

/// The `ARG`s and `ENV`s in force.
pub type Variables = BTreeMap<String, String>;

/// How many bytes the variables of a stage may take, and may add to one instruction.
pub const MAX_VARIABLES: usize = 256 << 10;
const MAX_NESTING: usize = 32;
/// The longest value to search, which takes quadratic time.
const MAX_SEARCHED: usize = 8 << 10;

/// Expands the words of one instruction.
pub(crate) struct Expander<'a> {
    variables: &'a Variables,
    escape: char,
    allowance: Cell<usize>,
}

struct Scanner<'a> {
    expander: &'a Expander<'a>,
    input: Peekable<Chars<'a>>,
    escape: char,
    has_quotes: bool,
    depth: usize,
}

impl<'a> Expander<'a> {
    pub(crate) fn new(variables: &'a Variables, escape: char) -> Self {
        Self { variables, escape, allowance: Cell::new(MAX_VARIABLES) }
    }

    pub(crate) fn word(&self, word: &str) -> Result<String> {
        self.scan(word, self.escape, true)
            .map_err(|error| error.with_cause(format!("in `{word:.200}`")))
    }

    /// Expands a here-document, where quotes are text like any other.
    pub(crate) fn document(&self, text: &str) -> Result<String> {
        self.scan(text, '\\', false)
    }

    fn scan(&self, text: &str, escape: char, has_quotes: bool) -> Result<String> {
        let input = text.chars().peekable();
        Scanner { expander: self, input, escape, has_quotes, depth: 0 }.until(&[], false)
    }

    fn spend(&self, bytes: usize) -> Result<()> {
        let left = self.allowance.get().checked_sub(bytes);
        self.allowance.set(left.ok_or_else(|| over_limit("variables add over 256 KiB"))?);
        Ok(())
    }
}

fn unclosed(what: char) -> Error {
    Error::invalid(format!("a closing `{what}` is missing"))
}

impl Scanner<'_> {
    /// Expands up to one of `stops`, which stays in the input, or else to the end.
    fn until(&mut self, stops: &[char], is_pattern: bool) -> Result<String> {
        let mut output = String::new();
        while let Some(c) = self.input.next_if(|c| !stops.contains(c)) {
            match c {
                '$' => output += &self.dollar()?,
                '\'' | '"' if self.has_quotes => self.quoted(c, &mut output)?,
                _ if c == self.escape => {
                    output.extend(is_pattern.then_some('\\').into_iter().chain(self.input.next()));
                }
                _ => output.push(c),
            }
        }
        Ok(output)
    }

    fn quoted(&mut self, quote: char, output: &mut String) -> Result<()> {
        loop {
            match self.input.next().ok_or_else(|| unclosed(quote))? {
                c if c == quote => return Ok(()),
                c if quote == '\'' => output.push(c),
                '$' => *output += &self.dollar()?,
                c if c == self.escape => {
                    output
                        .push(self.input.next_if(|next| ['"', '$', c].contains(next)).unwrap_or(c));
                }
                c => output.push(c),
            }
        }
    }

    fn name(&mut self) -> String {
        let is_part: fn(&char) -> bool = match self.input.next_if(|c| "@*#?-$!".contains(*c)) {
            Some(special) => return special.into(),
            None if self.input.peek().is_some_and(char::is_ascii_digit) => char::is_ascii_digit,
            None => |c| c.is_alphanumeric() || *c == '_',
        };
        std::iter::from_fn(|| self.input.next_if(is_part)).collect()
    }

    fn dollar(&mut self) -> Result<String> {
        let is_braced = self.eat('{');
        let name = self.name();
        let value = self.expander.variables.get(&name).map(String::as_str);
        let expanded = match (is_braced, name.is_empty()) {
            (false, true) => return Ok("$".into()),
            (false, false) => value.unwrap_or_default().into(),
            (true, true) => return Err(Error::invalid("a variable's name must follow `${`")),
            _ if self.depth == MAX_NESTING => return Err(over_limit("`${` nests over 32 deep")),
            (true, false) => {
                self.depth += 1;
                let modified = self.modified(&name, value)?;
                self.depth -= 1;
                self.eat('}').then_some(modified).ok_or_else(|| unclosed('}'))?
            }
        };
        self.expander.spend(expanded.len()).map(|()| expanded)
    }

    fn eat(&mut self, wanted: char) -> bool {
        self.input.next_if_eq(&wanted).is_some()
    }

    /// Applies what stands between a name and its closing brace.
    fn modified(&mut self, name: &str, value: Option<&str>) -> Result<String> {
        let (text, has_colon) = (value.unwrap_or_default(), self.eat(':'));
        let is_set = value.is_some_and(|value| !(has_colon && value.is_empty()));
        match (self.input.next_if(|c| *c != '}'), has_colon) {
            (None, false) => Ok(text.into()),
            (Some(operator @ ('-' | '+' | '?')), _) => {
                match (operator, is_set, self.until(&['}'], false)?) {
                    ('-', false, word) | ('+', true, word) => Ok(word),
                    ('?', false, word) => {
                        let word = if word.is_empty() { "it must have a value" } else { &word };
                        Err(Error::invalid(format!("`{name}`: {word}")))
                    }
                    _ => Ok(text.into()),
                }
            }
            (Some(operator @ ('#' | '%')), false) => {
                let (is_greedy, is_suffix) = (self.eat(operator), operator == '%');
                let glob = Glob::for_text(&self.until(&['}'], true)?, is_suffix);
                let (lengths, _) = match is_suffix {
                    true => glob.prefixes(text.chars().rev()),
                    false => glob.prefixes(text.chars()),
                };
                let len = *if is_greedy { lengths.last() } else { lengths.first() }.unwrap_or(&0);
                Ok(if is_suffix { &text[..text.len() - len] } else { &text[len..] }.into())
            }
            (Some('/'), false) => {
                let everywhere = self.eat('/');
                let glob = Glob::for_text(&self.until(&['/', '}'], true)?, false);
                self.eat('/');
                replace(text, &glob, &self.until(&['}'], false)?, everywhere)
            }
            _ => {
                Err(Error::invalid(format!("a Dockerfile has no such modifier for `${{{name}}}`"))
                    .with_hint("there are :- - :+ + :? ? # ## % %% / and //"))
            }
        }
    }
}

fn replace(text: &str, glob: &Glob, replacement: &str, everywhere: bool) -> Result<String> {
    let (mut output, mut rest) = (String::new(), text);
    while let Some(first) = rest.chars().next() {
        if text.len() > MAX_SEARCHED || output.len() > MAX_VARIABLES {
            return Err(over_limit("the value is too long to replace text in"));
        }
        let found = glob.prefixes(rest.chars()).0.pop().filter(|len| *len > 0);
        let (head, tail) = rest.split_at(found.unwrap_or(first.len_utf8()));
        output += found.map_or(head, |_| replacement);
        rest = tail;
        if found.is_some() && !everywhere {
            break;
        }
    }
    Ok(output + rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expand(word: &str) -> Result<String> {
        let pairs = [("s", "foobarbaz"), ("empty", ""), ("p", "a/é/c"), ("big", &"x".repeat(999))];
        Expander::new(&pairs.map(|(k, v)| (k.into(), v.into())).into(), '\\').word(word)
    }

    #[test]
    fn every_form_expands_as_in_buildkit() {
        for (word, expected) in [
            ("$s-${s}_$none.$", "foobarbaz-foobarbaz_.$"),
            (r#"'$s' "$s \$s \n \"" \$s a\ b $1x $$"#, r#"$s foobarbaz $s \n " $s a b x "#),
            ("${none:-a}${empty:-b}${empty-c}${none-${s:+d}}", "abd"),
            ("${none+a}${empty+b}${empty:+c}${empty?}${s:?}", "bfoobarbaz"),
            ("${s#f*b} ${s##f*b} ${s%b*} ${s%%b*} ${s#x}", "arbaz az foobar foo foobarbaz"),
            ("${s/ba/fo} ${s//ba/fo} ${s/b*/} ${s//?a}", "fooforbaz fooforfoz foo foorz"),
            (r"${p//\//-} ${p##*/} ${p%/?/c} ${none:-'}'}", "a-é-c c a }"),
        ] {
            assert_eq!(expand(word).as_deref(), Ok(expected), "{word}");
        }
        let (deep, long) = ("${a:-".repeat(99_999), "$big".repeat(300));
        for bad in ["${", "${}", "${s", "${s:1}", "${s^}", "${none?}", "'a", "\"a", &deep, &long] {
            assert!(expand(bad).is_err(), "{bad:.20}");
        }
    }
}

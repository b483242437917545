//! Splitting an instruction's arguments.

use pinfold_core::{Error, Result};

/// Splits off the first word, with its quotes and escapes still in it.
fn first_word(text: &str, escape: char) -> (&str, &str) {
    let (mut quote, mut characters) = (None, text.char_indices());
    while let Some((at, c)) = characters.next() {
        match quote {
            Some(open) if c == open => quote = None,
            Some('\'') => {}
            _ if c == escape => drop(characters.next()),
            None if matches!(c, '"' | '\'') => quote = Some(c),
            // A here-document's name may stand apart from its operator.
            None if c.is_whitespace() && !matches!(text[..at].trim_end(), "<<" | "<<-") => {
                return (&text[..at], text[at..].trim_start());
            }
            _ => {}
        }
    }
    (text, "")
}

/// Splits at white space outside quotes.
pub(crate) fn split(text: &str, escape: char) -> Vec<&str> {
    let (mut words, mut rest) = (Vec::new(), text.trim());
    while !rest.is_empty() {
        let word;
        (word, rest) = first_word(rest, escape);
        words.push(word);
    }
    words
}

/// Splits at the first white space, whatever is quoted.
pub(crate) fn head(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace).map_or((text, ""), |(head, rest)| (head, rest.trim()))
}

/// Splits off the leading `--NAME[=VALUE]` words.
pub(crate) fn flags(mut text: &str, escape: char) -> (Vec<(&str, Option<&str>)>, &str) {
    let mut flags = Vec::new();
    while text.starts_with("--") {
        let word;
        (word, text) = first_word(text, escape);
        match word[2..].split_once('=') {
            Some((name, value)) => flags.push((name, Some(value))),
            None if word == "--" => break,
            None => flags.push((&word[2..], None)),
        }
    }
    (flags, text)
}

/// The words of the JSON form. Anything that is not a JSON array is in the shell form.
pub(crate) fn json(text: &str) -> Result<Option<Vec<String>>> {
    let Ok(values) = serde_json::from_str::<Vec<serde_json::Value>>(text) else { return Ok(None) };
    let words: Option<_> = values.iter().map(|value| value.as_str().map(String::from)).collect();
    words.map(Some).ok_or_else(|| Error::invalid("the JSON array must hold only strings"))
}

pub(crate) fn boolean(name: &str, value: Option<&str>) -> Result<bool> {
    match value.map(str::to_ascii_lowercase).as_deref() {
        None | Some("true" | "1") => Ok(true),
        Some("false" | "0") => Ok(false),
        Some(other) => Err(Error::invalid(format!("`{name}` is true or false, not `{other}`"))),
    }
}

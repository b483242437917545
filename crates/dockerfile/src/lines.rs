//! From bytes to logical lines: directives, comments, continuations and here-documents.

use std::iter::{Peekable, Zip};
use std::ops::RangeFrom;
use std::sync::Arc;

use pinfold_core::{Error, Result};

use crate::statement::{Place, Statement};
use crate::{over_limit, unsupported};

/// The size limit of a Dockerfile or a `.dockerignore`, in bytes.
pub const MAX_FILE: usize = 1 << 20;
const MAX_STATEMENTS: usize = 4096;

pub(crate) type Lines<'a> = Peekable<Zip<RangeFrom<usize>, std::str::Lines<'a>>>;

/// The text of a file. Docker lets comments be in any encoding, so bad bytes are only marked.
pub(crate) fn decode(file: &str, bytes: &[u8]) -> Result<String> {
    if bytes.len() > MAX_FILE {
        return Err(over_limit(format!("`{file}` is larger than 1 MiB")));
    }
    if bytes.contains(&0) || (bytes.trim_ascii_end().contains(&b'\r') && !bytes.contains(&b'\n')) {
        return Err(Error::invalid(format!("`{file}` is not plain text"))
            .with_hint("save it as UTF-8, with LF or CRLF line ends"));
    }
    Ok(String::from_utf8_lossy(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes)).into())
}

pub(crate) fn check_decoded(line: &str) -> Result<()> {
    match line.contains(char::REPLACEMENT_CHARACTER) {
        true => Err(Error::invalid("this line is not UTF-8").with_hint("save the file as UTF-8")),
        false => Ok(()),
    }
}

pub(crate) fn statements(file: &str, text: &str) -> Result<Vec<Statement>> {
    let file: Arc<str> = file.into();
    let mut lines = (1..).zip(text.lines()).peekable();
    let escape = directives(&file, &mut lines)?;
    let mut statements = Vec::new();
    while let Some((line, text)) = logical_line(&mut lines, escape) {
        let place = Place { file: file.clone(), line };
        if statements.len() == MAX_STATEMENTS {
            return Err(place.blame(over_limit(format!("over {MAX_STATEMENTS} instructions"))));
        }
        let read = Statement::read(place.clone(), text.trim(), escape, &mut lines);
        statements.push(read.map_err(|error| place.blame(error))?);
    }
    Ok(statements)
}

/// Reads the directives at the top, and returns the escape character.
fn directives(file: &Arc<str>, lines: &mut Lines<'_>) -> Result<char> {
    let (mut escape, mut seen) = ('\\', Vec::new());
    while let Some(&(line, text)) = lines.peek()
        && let Some((key, value)) = text.trim().strip_prefix('#').and_then(|it| it.split_once('='))
    {
        let blame = |error| Err(Place { file: file.clone(), line }.blame(error));
        let key = key.trim().to_ascii_lowercase();
        match (key.as_str(), value.trim()) {
            _ if seen.contains(&key) => {
                return blame(Error::invalid(format!("the `{key}` directive is given twice")));
            }
            (_, "") => break,
            ("escape", "\\") => {}
            ("escape", "`") => escape = '`',
            ("escape", _) => return blame(Error::invalid("the escape must be \\ or `")),
            ("syntax", frontend) if !is_standard(frontend) => {
                let error = unsupported(format_args!("the frontend `{frontend}`"));
                return blame(error.with_hint("pinfold reads the syntax of `docker/dockerfile`"));
            }
            // `check` sets up Docker's linter, which has no bearing on the image.
            ("syntax" | "check", _) => {}
            _ => break,
        }
        seen.push(key);
        lines.next();
    }
    Ok(escape)
}

/// Whether it names Docker's own frontend, on any mirror.
fn is_standard(frontend: &str) -> bool {
    let mut parts = frontend.rsplit('/');
    let name = parts.next().and_then(|last| last.split([':', '@', ' ']).next());
    matches!((parts.next(), name), (Some("docker"), Some("dockerfile" | "dockerfile-upstream")))
}

/// The next instruction with its continuations joined, and the number of its first line.
fn logical_line(lines: &mut Lines<'_>, escape: char) -> Option<(usize, String)> {
    let mut code =
        lines.filter(|(_, text)| !matches!(text.trim().chars().next(), None | Some('#')));
    let (first, mut text) = code.next()?;
    let mut joined = String::new();
    while let Some(start) = text.trim_end_matches([' ', '\t', '\r']).strip_suffix(escape)
        && !start.ends_with(escape)
    {
        joined.push_str(start);
        text = code.next().map_or("", |(_, text)| text);
    }
    Some((first, joined + text))
}

/// A here-document.
#[derive(Clone, Debug)]
pub(crate) struct Heredoc {
    pub(crate) name: String,
    /// Whether its name had no quotes, so that variables are expanded in it.
    pub(crate) expands: bool,
    strips_tabs: bool,
    /// Its lines as written. They end in LF even in a CRLF file, since a CR breaks any script.
    pub(crate) body: String,
}

impl Heredoc {
    /// The one that `word` opens, with no body yet.
    pub(crate) fn opened_by(word: &str) -> Option<Self> {
        let rest = word.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<")?;
        let written = rest.strip_prefix('-').unwrap_or(rest).trim_start();
        let name = written.replace(['"', '\'', '\\'], "");
        (!name.is_empty() && !name.contains('<')).then(|| Self {
            expands: name == written,
            name,
            strips_tabs: rest.starts_with('-'),
            body: String::new(),
        })
    }

    pub(crate) fn read_body(mut self, lines: &mut Lines<'_>) -> Result<Self> {
        for (_, line) in lines {
            if self.strip(line) == self.name {
                return check_decoded(&self.body).map(|()| self);
            }
            self.body.extend([line, "\n"]);
        }
        Err(Error::invalid(format!("the here-document `{}` never ends", self.name))
            .with_hint(format!("end it with a line that holds only `{}`", self.name)))
    }

    fn strip<'a>(&self, line: &'a str) -> &'a str {
        if self.strips_tabs { line.trim_start_matches('\t') } else { line }
    }

    pub(crate) fn content(&self) -> String {
        self.body.split_inclusive('\n').map(|line| self.strip(line)).collect()
    }
}

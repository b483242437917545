//! Data to standard output, and all else to standard error. Text from a sandbox is escaped.

use std::fmt::Write as _;
use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use pinfold::text::Printable;
use pinfold::{Context, Error, Result};

use crate::FAILURE;

fn label(word: &str, color: AnsiColor) -> String {
    let style = Style::new().bold().fg_color(Some(color.into()));
    format!("{style}{word}{style:#}:")
}

fn say(text: &str) {
    let _ = anstream::stderr().write_all(text.as_bytes());
}

/// Prints the error, its cause and its hint, and returns the exit status for it.
pub(crate) fn error(error: &Error) -> u8 {
    let mut text = format!("{} {error}\n", label("error", AnsiColor::Red));
    if let Some(cause) = std::error::Error::source(error) {
        let _ = writeln!(text, "  {} {cause}", label("Caused by", AnsiColor::Red));
    }
    if let Some(hint) = error.hint() {
        let _ = writeln!(text, "{} {}", label("hint", AnsiColor::Cyan), indented(hint, 6));
    }
    say(&text);
    FAILURE
}

pub(crate) fn note(message: &str) {
    say(&format!("{} {}\n", label("note", AnsiColor::Cyan), indented(message, 6)));
}

/// Text whose later lines start at column `width`.
pub(crate) fn indented(text: &str, width: usize) -> String {
    let lines: Vec<String> = text.lines().map(|line| Printable(line).to_string()).collect();
    lines.join(&format!("\n{:width$}", ""))
}

pub(crate) fn data(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        // As in `pinfold ls | head -1`.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

pub(crate) fn json(value: &impl serde::Serialize) -> Result<()> {
    data(&(serde_json::to_string(value).context("cannot write JSON")? + "\n"))
}

pub(crate) fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    let rows: Vec<[String; N]> =
        rows.into_iter().map(|row| row.map(|cell| Printable(&cell).to_string())).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let mut text = String::new();
    for row in rows {
        let cells: Vec<String> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        let _ = writeln!(text, "{}", cells.join("  ").trim_end());
    }
    data(&text)
}

//! Showing an image on its way: a bar on a terminal, and otherwise a few plain lines.

use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use pinfold::text::Printable;
use pinfold::units::format_size;
use pinfold::{Direction, Progress, Source, TransferInfo};

use crate::{print, terminal};

const FRAME: Duration = Duration::from_millis(80);
const BETWEEN_LINES: Duration = Duration::from_secs(10);
const BAR: usize = 20;
/// The room for the sizes, so that the bar stays put as they grow.
const AMOUNT: usize = 22;
const ERASE: &str = "\r\x1b[K";

struct Shown {
    is_terminal: bool,
    /// When the next line or frame is due.
    due: Instant,
    knows_total: bool,
}

static SHOWN: Mutex<Option<Shown>> = Mutex::new(None);

fn write(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

pub(crate) fn show(transfer: &TransferInfo, progress: Progress<'_>) {
    let mut slot = SHOWN.lock().unwrap_or_else(PoisonError::into_inner);
    let shown = slot.get_or_insert_with(|| {
        let is_terminal =
            io::stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|it| it != "dumb");
        let delay = if is_terminal { Duration::ZERO } else { BETWEEN_LINES };
        Shown { is_terminal, due: Instant::now() + delay, knows_total: false }
    });
    let (verb, is_remote) = match transfer.direction {
        Direction::Pull => ("pulling", true),
        Direction::Push => ("pushing", true),
        Direction::Load => ("loading", false),
        Direction::Save => ("saving", false),
    };
    let (subject, erase) =
        (Printable(&transfer.subject), if shown.is_terminal { ERASE } else { "" });
    match progress {
        Progress::Moving { done, total } => {
            let is_news = total.is_some() && !std::mem::replace(&mut shown.knows_total, true);
            if let Some(total) = total.filter(|_| is_news && is_remote && !shown.is_terminal) {
                write(&format!("{verb} {subject} ({})\n", format_size(total)));
            } else if shown.is_terminal && (is_news || Instant::now() >= shown.due) {
                shown.due = Instant::now() + FRAME;
                let state = format!("{}{:AMOUNT$}", bar(done, total), amount(done, total));
                draw(&format!("{verb} {subject}"), &state);
            } else if Instant::now() >= shown.due {
                shown.due = Instant::now() + BETWEEN_LINES;
                write(&format!("{verb} {subject}: {}\n", amount(done, total)));
            }
        }
        Progress::Setback { error, remedy } => {
            write(erase);
            print::note(&format!("{error:#}; {remedy}"));
        }
        Progress::Replaced { id, source } => {
            let id = id.short();
            let old = match source {
                Source::Snapshot => format!("a snapshot, which stays as {id}"),
                _ => format!("the {} image {id}", source.name()),
            };
            write(erase);
            print::note(&format!("the pull took the name `{subject}` from {old}"));
        }
        Progress::Unpacking if shown.is_terminal => draw(&format!("unpacking {subject}"), ""),
        Progress::Ended => {
            write(erase);
            *slot = None;
        }
        _ => {}
    }
}

fn amount(done: u64, total: Option<u64>) -> String {
    match (done, total) {
        (0, None) => String::new(),
        (_, None) => format_size(done),
        (_, Some(total)) => format!("{} of {}", format_size(done), format_size(total)),
    }
}

fn bar(done: u64, total: Option<u64>) -> String {
    total.map_or(String::new(), |total| {
        let filled = (done as f64 / total.max(1) as f64 * BAR as f64) as usize;
        format!("[{:BAR$}] ", "=".repeat(filled.min(BAR)))
    })
}

/// Replaces the current line. The title gives way, since a line that wraps cannot be erased.
fn draw(title: &str, state: &str) {
    let width = usize::from(terminal::size().columns).saturating_sub(1);
    let room = width.saturating_sub(state.len() + 1);
    write(&format!("{ERASE}{:.width$}", format!("{title:.room$} {state}")));
}

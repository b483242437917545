//! The caller's terminal. The sandbox never gets it, only its bytes and its size.

use pinfold::{Context, Result, TerminalSize};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, OptionalActions, Termios};

pub(crate) fn is_present() -> bool {
    termios::isatty(stdin())
}

pub(crate) fn size() -> TerminalSize {
    let sizes =
        [stdout(), stdin(), stderr()].into_iter().filter_map(|fd| termios::tcgetwinsize(fd).ok());
    let mut sizes = sizes.map(|size| TerminalSize { rows: size.ws_row, columns: size.ws_col });
    sizes.find(|size| size.rows > 0 && size.columns > 0).unwrap_or_default()
}

/// Passes every key through, Ctrl-C included, until it is dropped.
pub(crate) struct RawMode(Termios);

impl RawMode {
    pub(crate) fn enter() -> Result<Self> {
        let enter = || {
            let before = termios::tcgetattr(stdin())?;
            let mut raw = before.clone();
            raw.make_raw();
            termios::tcsetattr(stdin(), OptionalActions::Now, &raw).map(|()| Self(before))
        };
        enter().context("cannot set the terminal up")
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}

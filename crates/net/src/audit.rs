//! The record of a gateway's decisions: JSON lines, in a current file and the one before it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use pinfold_core::units::{MIB, now_ms};
use pinfold_core::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::dial::authority;
use crate::lock;
use crate::policy::{Denial, Verdict};

const FILES: [&str; 2] = ["audit.1.jsonl", "audit.jsonl"];
const MAX_FILE: u64 = 8 * MIB;

/// What a sandbox tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Action {
    /// To look a name up.
    Lookup,
    /// To open a connection.
    Connect,
    /// To ask a server for something, on a connection that was allowed.
    Request,
    /// To use a secret.
    Secret,
}

impl Action {
    /// The word for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Lookup => "lookup",
            Self::Connect => "connect",
            Self::Request => "request",
            Self::Secret => "secret",
        }
    }
}

/// One line of the audit log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Decision {
    /// Its place in the log, from 1. If the first is higher, older ones have been dropped.
    pub number: u64,
    /// When it was made, in milliseconds since the Unix epoch.
    pub time_ms: u64,
    /// What was tried.
    pub action: Action,
    /// The name or address that it was aimed at.
    pub host: String,
    /// The port that it was aimed at.
    pub port: Option<u16>,
    /// The address that was connected to, where that is known.
    pub address: Option<IpAddr>,
    /// Whether the policy let it through.
    pub allowed: bool,
    /// The rule that allowed it, or why it was denied.
    pub reason: String,
    /// The flag that would allow it.
    pub flag: Option<String>,
    /// What went wrong after it was allowed.
    pub failure: Option<String>,
}

impl Decision {
    pub(crate) fn new(
        action: Action,
        host: impl ToString,
        port: Option<u16>,
        verdict: Verdict,
    ) -> Self {
        let allowed = verdict.is_ok();
        let Denial { reason, flag } = verdict.map_or_else(|it| it, |it| Denial::new(it.reason));
        let (host, address, failure) = (host.to_string(), None, None);
        Self { number: 0, time_ms: 0, action, host, port, address, allowed, reason, flag, failure }
    }

    /// Its host, and its port if it has one.
    pub fn destination(&self) -> String {
        self.port.map_or_else(|| self.host.clone(), |port| authority(&self.host, port))
    }
}

/// A sandbox's audit log.
pub struct Audit {
    desk: PathBuf,
    tail: Mutex<Tail>,
}

struct Tail {
    file: File,
    len: u64,
    number: u64,
}

impl Audit {
    pub(crate) fn open(desk: &Path) -> Result<Self> {
        let mut number = 0;
        Self::search(desk, |last| {
            number = last.number;
            false
        })?;
        let open = || -> io::Result<Tail> {
            let file = open_current(desk)?;
            Ok(Tail { len: file.metadata()?.len(), file, number })
        };
        Ok(Self { desk: desk.into(), tail: open().context("cannot open the audit log")?.into() })
    }

    /// A line that a full disk refuses still takes its number, so the gap shows.
    pub(crate) fn record(&self, decision: Decision) {
        let tail = &mut *lock(&self.tail);
        tail.number += 1;
        let decision = Decision { number: tail.number, time_ms: now_ms(), ..decision };
        // The break comes first, to set this line off from one that was cut short.
        let mut line = vec![b'\n'];
        let _ = serde_json::to_writer(&mut line, &decision);
        if tail.len >= MAX_FILE
            && let Ok(file) = fs::rename(self.desk.join(FILES[1]), self.desk.join(FILES[0]))
                .and_then(|()| open_current(&self.desk))
        {
            (tail.file, tail.len) = (file, 0);
        }
        tail.len += line.len() as u64;
        let _ = tail.file.write_all(&line);
    }

    /// The decisions in `desk` from `since_ms` on, oldest first.
    pub fn read(desk: &Path, since_ms: u64) -> Result<Vec<Decision>> {
        let mut decisions = Vec::<Decision>::new();
        Self::search(desk, |decision| {
            let is_wanted = decision.time_ms >= since_ms;
            // A file that was renamed between our two reads is seen twice.
            if is_wanted && decisions.last().is_none_or(|it| decision.number < it.number) {
                decisions.push(decision);
            }
            is_wanted
        })?;
        decisions.reverse();
        Ok(decisions)
    }

    /// Gives `visit` the decisions, newest first, for as long as it returns true.
    fn search(desk: &Path, mut visit: impl FnMut(Decision) -> bool) -> Result<()> {
        for name in FILES.iter().rev() {
            let content = match fs::read(desk.join(name)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                read => read.context("cannot read the audit log")?,
            };
            let lines = content.rsplit(|byte| *byte == b'\n');
            if !lines.filter_map(|line| serde_json::from_slice(line).ok()).all(&mut visit) {
                break;
            }
        }
        Ok(())
    }
}

fn open_current(desk: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(desk.join(FILES[1]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_is_bounded_and_counts_on_after_a_cut_line() {
        let desk = tempfile::tempdir().unwrap();
        let denied = Decision::new(Action::Lookup, "a", None, Err(Denial::new("x".repeat(50_000))));
        let audit = Audit::open(desk.path()).unwrap();
        (0..400).for_each(|_| audit.record(denied.clone()));
        lock(&audit.tail).file.write_all(b"\n{\"number\":40").unwrap();
        Audit::open(desk.path()).unwrap().record(denied);
        let numbers =
            Vec::from_iter(Audit::read(desk.path(), 0).unwrap().iter().map(|it| it.number));
        assert!(numbers[0] > 1 && numbers[0] < 401 - MAX_FILE / 51_000, "{numbers:?}");
        assert_eq!(numbers, Vec::from_iter(numbers[0]..=401));
    }
}

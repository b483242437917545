use std::borrow::Cow;
use std::collections::VecDeque;
use std::time::Duration;

use pinfold_core::{Channel, Event, Exit, Outcome};

/// How much of each channel a [`Collector`] keeps unless told otherwise.
const DEFAULT_LIMIT: usize = 16 << 20;

/// The whole result of a command.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Output {
    /// How it ended.
    pub outcome: Outcome,
    /// Its standard output: all of it up to 16 MiB, and beyond that the first and last 8 MiB.
    pub stdout: Vec<u8>,
    /// Its standard error, likewise.
    pub stderr: Vec<u8>,
    /// How many bytes of output are missing from the two.
    pub dropped_bytes: u64,
    /// How long it ran.
    pub duration: Duration,
}

impl Output {
    /// Whether it exited with code 0.
    pub fn success(&self) -> bool {
        self.outcome.success()
    }

    /// Its standard output as text, with U+FFFD for what is not UTF-8.
    pub fn stdout_text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.stdout)
    }

    /// Its standard error as text, likewise.
    pub fn stderr_text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.stderr)
    }
}

/// Gathers events into an [`Output`], in bounded memory.
pub struct Collector {
    half: usize,
    stdout: Ends,
    stderr: Ends,
    dropped: u64,
}

#[derive(Default)]
struct Ends {
    head: Vec<u8>,
    tail: VecDeque<u8>,
}

impl Default for Collector {
    fn default() -> Self {
        Self::new(DEFAULT_LIMIT)
    }
}

impl Collector {
    /// Keeps `limit` bytes of each channel: half from its start and half from its end.
    pub fn new(limit: usize) -> Self {
        Self { half: limit / 2, stdout: Ends::default(), stderr: Ends::default(), dropped: 0 }
    }

    /// Takes one event, and returns the result if it was the last.
    pub fn take(&mut self, event: Event) -> Option<Output> {
        let dropped = match event {
            Event::Output(Channel::Stdout, bytes) => self.stdout.add(&bytes, self.half),
            Event::Output(Channel::Stderr, bytes) => self.stderr.add(&bytes, self.half),
            Event::Gap(len) => len,
            Event::Ended(Exit { outcome, duration }) => {
                let (stdout, stderr) = (self.stdout.join(), self.stderr.join());
                return Some(Output {
                    outcome,
                    stdout,
                    stderr,
                    dropped_bytes: self.dropped,
                    duration,
                });
            }
        };
        self.dropped = self.dropped.saturating_add(dropped);
        None
    }
}

impl Ends {
    /// Returns how many bytes fell out of the middle.
    fn add(&mut self, bytes: &[u8], half: usize) -> u64 {
        let (head, rest) = bytes.split_at(bytes.len().min(half - self.head.len()));
        self.head.extend_from_slice(head);
        let excess = (self.tail.len() + rest.len()).saturating_sub(half);
        let old = excess.min(self.tail.len());
        self.tail.drain(..old);
        self.tail.extend(&rest[excess - old..]);
        excess as u64
    }

    fn join(&mut self) -> Vec<u8> {
        let Self { mut head, tail } = std::mem::take(self);
        head.extend(&tail);
        head
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_head_and_tail_are_kept_however_the_bytes_are_cut() {
        let bytes: Vec<u8> = (0..100).collect();
        for chunk in 1..=100 {
            let mut collector = Collector::new(20);
            for part in bytes.chunks(chunk) {
                collector.take(Event::Output(Channel::Stdout, part.to_vec().into()));
            }
            collector.take(Event::Gap(5));
            let output = collector
                .take(Event::Ended(Exit { outcome: Outcome::Lost, duration: Duration::ZERO }))
                .unwrap();
            assert_eq!(output.stdout, [&bytes[..10], &bytes[90..]].concat());
            assert_eq!(output.dropped_bytes, 85);
        }
    }
}

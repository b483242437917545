//! Frames: a length, a channel, a kind, and a payload.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use pinfold_wire::{MAX_PAYLOAD, violation};
use rustix::io::Errno;

/// The most that one read of an endpoint may give. A FUSE message fits.
pub const MAX_DATA: usize = 136 << 10;

const HEADER: usize = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// For the far end itself.
    Message,
    /// One read of an endpoint.
    Data,
    /// Gives window back, as a little-endian `u32`.
    Credit,
    /// No more data follows.
    End,
    /// The channel is broken in both directions.
    Reset,
}

pub(crate) struct Frame {
    pub(crate) channel: u32,
    pub(crate) kind: Kind,
    /// Its place in [`Inbox::bytes`].
    pub(crate) payload: Range<usize>,
}

/// What has come and is not yet handled.
pub(crate) struct Inbox {
    pub(crate) fd: OwnedFd,
    pub(crate) readable: bool,
    pub(crate) bytes: Vec<u8>,
    held: Range<usize>,
}

impl Inbox {
    pub(crate) fn new(fd: OwnedFd) -> Self {
        Self { fd, readable: true, bytes: vec![0; 2 * MAX_DATA], held: 0..0 }
    }

    /// The next whole frame, if it can be had without waiting.
    pub(crate) fn next(&mut self) -> io::Result<Option<Frame>> {
        loop {
            let mut needed = HEADER;
            if let [a, b, c, d, e, f, g, h, kind, ..] = self.bytes[self.held.clone()] {
                let (kind, lengths) = match kind {
                    0 => (Kind::Message, 1..=MAX_PAYLOAD),
                    1 => (Kind::Data, 1..=MAX_DATA),
                    2 => (Kind::Credit, 4..=4),
                    3 => (Kind::End, 0..=0),
                    4 => (Kind::Reset, 0..=0),
                    _ => return Err(violation(format_args!("unknown frame kind {kind}")).into()),
                };
                let len = u32::from_le_bytes([a, b, c, d]) as usize;
                if !lengths.contains(&len) {
                    return Err(violation(format_args!("a {kind:?} frame of {len} bytes")).into());
                }
                needed += len;
                if needed <= self.held.len() {
                    let payload = self.held.start + HEADER..self.held.start + needed;
                    self.held.start = payload.end;
                    let channel = u32::from_le_bytes([e, f, g, h]);
                    return Ok(Some(Frame { channel, kind, payload }));
                }
            }
            if !self.fill(needed)? {
                return Ok(None);
            }
        }
    }

    /// Reads once, toward holding `needed` bytes. Says whether any came.
    fn fill(&mut self, needed: usize) -> io::Result<bool> {
        if !self.readable {
            return Ok(false);
        }
        if self.held.is_empty() || self.held.start + needed > self.bytes.len() {
            self.bytes.copy_within(self.held.clone(), 0);
            self.held = 0..self.held.len();
            self.bytes.resize(self.bytes.len().max(needed), 0);
        }
        match rustix::io::retry_on_intr(|| {
            rustix::io::read(&self.fd, &mut self.bytes[self.held.end..])
        }) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(len) => self.held.end += len,
            Err(Errno::AGAIN) => self.readable = false,
            Err(error) => return Err(error.into()),
        }
        Ok(self.readable)
    }
}

/// What is still to be sent.
pub(crate) struct Outbox {
    pub(crate) fd: OwnedFd,
    pub(crate) writable: bool,
    bytes: Vec<u8>,
    sent: usize,
}

impl Outbox {
    pub(crate) fn new(fd: OwnedFd) -> Self {
        Self { fd, writable: true, bytes: Vec::new(), sent: 0 }
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes.len() - self.sent
    }

    pub(crate) fn push(&mut self, channel: u32, kind: Kind, payload: &[u8]) {
        if self.sent > self.len() {
            self.bytes.drain(..std::mem::take(&mut self.sent));
        }
        self.bytes.extend((payload.len() as u32).to_le_bytes());
        self.bytes.extend(channel.to_le_bytes());
        self.bytes.push(kind as u8);
        self.bytes.extend_from_slice(payload);
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        while self.writable && self.len() > 0 {
            match rustix::io::write(&self.fd, &self.bytes[self.sent..]) {
                Ok(len) => self.sent += len,
                Err(Errno::AGAIN) => self.writable = false,
                Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

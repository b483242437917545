//! One channel's windows, and its way to an end.

use std::collections::VecDeque;
use std::io::{self, ErrorKind::Interrupted, ErrorKind::WouldBlock};

use pinfold_wire::{cost, violation};

use crate::Endpoint;
use crate::frame::{Kind, MAX_DATA, Outbox};

/// How much may be in flight in each direction. A frame may start while any of it is left.
const WINDOW: usize = 512 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Incoming {
    Open,
    /// The far side has ended, and the endpoint learns so once it has taken the queue.
    Ending,
    Ended,
    /// The same for a reset.
    Resetting,
    /// The endpoint takes no more. What it still has to say is passed on before the reset.
    Refused,
}

pub(crate) struct Channel {
    pub(crate) endpoint: Box<dyn Endpoint>,
    pub(crate) readable: bool,
    number: u32,
    in_flight: usize,
    has_ended: bool,
    incoming: Incoming,
    /// Frames that the endpoint has not taken, and how much of the first it has.
    queue: VecDeque<Vec<u8>>,
    written: usize,
    /// The window that the far side has used, and the part of that which we are done with.
    received: usize,
    owed: usize,
    is_broken: bool,
}

impl Channel {
    pub(crate) fn new(number: u32, endpoint: Box<dyn Endpoint>) -> Self {
        Self {
            endpoint,
            readable: true,
            number,
            in_flight: 0,
            has_ended: false,
            incoming: Incoming::Open,
            queue: VecDeque::new(),
            written: 0,
            received: 0,
            owed: 0,
            is_broken: false,
        }
    }

    pub(crate) fn is_over(&self) -> bool {
        self.is_broken || self.has_ended && self.incoming == Incoming::Ended
    }

    /// Whether its endpoint may have more to send, with or without the window for it.
    pub(crate) fn has_more(&self) -> bool {
        self.readable && !self.has_ended && self.incoming != Incoming::Resetting
    }

    pub(crate) fn can_send(&self) -> bool {
        self.has_more() && self.in_flight < WINDOW
    }

    pub(crate) fn is_delivering(&self) -> bool {
        !self.queue.is_empty()
    }

    pub(crate) fn receive(&mut self, kind: Kind, payload: &[u8]) -> io::Result<()> {
        match (kind, payload, self.incoming) {
            (Kind::Credit, &[a, b, c, d], _) => {
                let credit = u32::from_le_bytes([a, b, c, d]) as usize;
                self.in_flight = self.in_flight.saturating_sub(credit);
            }
            (Kind::Data, ..) => {
                self.received += cost(payload.len());
                if self.received > WINDOW + cost(MAX_DATA) {
                    return Err(violation("it sent past its window").into());
                }
                if self.incoming != Incoming::Open {
                    self.owed += cost(payload.len());
                } else if !(self.queue.is_empty() && self.write(payload)) {
                    self.queue.push_back(payload.into());
                }
            }
            (Kind::End, _, Incoming::Open) => self.incoming = Incoming::Ending,
            (Kind::Reset, ..) => self.incoming = Incoming::Resetting,
            _ => {}
        }
        Ok(())
    }

    /// Writes what is left of a frame, and says whether we are done with it.
    fn write(&mut self, frame: &[u8]) -> bool {
        self.readable |= self.endpoint.fd().is_none();
        while self.written < frame.len() {
            match self.endpoint.write(&frame[self.written..]) {
                Ok(len) => self.written += len,
                Err(error) if error.kind() == WouldBlock => return false,
                Err(error) if error.kind() == Interrupted => {}
                Err(_) => {
                    if self.incoming != Incoming::Resetting {
                        (self.incoming, self.readable) = (Incoming::Refused, true);
                    }
                    break;
                }
            }
        }
        self.written = 0;
        self.owed += cost(frame.len());
        true
    }

    /// Gives the endpoint what it will take.
    pub(crate) fn deliver(&mut self, outbox: &mut Outbox) {
        while let Some(frame) = self.queue.pop_front() {
            if !self.write(&frame) {
                self.queue.push_front(frame);
                break;
            }
        }
        if self.owed >= WINDOW / 4 {
            self.received -= self.owed;
            let credit = std::mem::take(&mut self.owed) as u32;
            outbox.push(self.number, Kind::Credit, &credit.to_le_bytes());
        }
        match self.incoming {
            _ if !self.queue.is_empty() => {}
            Incoming::Ending => {
                self.endpoint.finish();
                self.incoming = Incoming::Ended;
            }
            Incoming::Resetting => {
                self.endpoint.abort();
                self.is_broken = true;
            }
            Incoming::Refused if !self.has_more() => self.reset(outbox),
            _ => {}
        }
    }

    /// Reads the endpoint once.
    pub(crate) fn send(&mut self, buffer: &mut [u8], outbox: &mut Outbox) {
        match self.endpoint.read(buffer) {
            // The failed write took the error that this read would have given.
            Ok(0) if self.incoming == Incoming::Refused => self.reset(outbox),
            Ok(0) => {
                self.has_ended = true;
                outbox.push(self.number, Kind::End, &[]);
            }
            Ok(len) => {
                self.in_flight += cost(len);
                outbox.push(self.number, Kind::Data, &buffer[..len]);
            }
            Err(error) if error.kind() == Interrupted => {}
            Err(error) if error.kind() == WouldBlock && self.incoming != Incoming::Refused => {
                self.readable = false
            }
            Err(_) => self.reset(outbox),
        }
    }

    fn reset(&mut self, outbox: &mut Outbox) {
        self.is_broken = true;
        outbox.push(self.number, Kind::Reset, &[]);
    }

    /// The same endpoint, for a far side that knows nothing of what went before.
    pub(crate) fn afresh(self) -> Self {
        Self::new(self.number, self.endpoint)
    }
}

//! The event loop of one end.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use pinfold_wire::{MAX_PAYLOAD, decode, encode, violation};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::channel::Channel;
use crate::frame::{Inbox, Kind, MAX_DATA, Outbox};
use crate::{Endpoint, FIRST_OPENED, MAX_CHANNELS};

/// With this much unsent, endpoints are not read.
const CONGESTED: usize = 256 << 10;
/// Only a far end that asks without reading can bring it to this.
const FLOODED: usize = 4 * MAX_PAYLOAD;
/// How many frames are taken before anything else gets a turn.
const BATCH: usize = 64;

const EDGES: EventFlags = EventFlags::IN.union(EventFlags::OUT).union(EventFlags::ET);

/// The upper halves of epoll's tokens.
const STREAM: u64 = 0;
const CHANNEL: u64 = 1;
const WATCHED: u64 = 2;

/// What the owner of a tunnel must attend to.
#[derive(Debug, PartialEq, Eq)]
pub enum Event<M> {
    /// The far end has said this.
    Message(M),
    /// What is watched under this token has changed.
    Ready(u32),
    /// The deadline has passed.
    Timeout,
}

/// One end of the stream.
pub struct Tunnel {
    epoll: OwnedFd,
    inbox: Inbox,
    outbox: Outbox,
    channels: BTreeMap<u32, Channel>,
    /// The channels that may have something to do.
    due: BTreeSet<u32>,
    /// Where the next round of them begins, so that none is starved.
    next_due: u32,
    ready: VecDeque<u32>,
    /// Channels from this number on are left alone.
    hushed_from: Option<u32>,
    taken: usize,
    buffer: Vec<u8>,
}

fn token(class: u64, number: u32) -> EventData {
    EventData::new_u64(class << 32 | u64::from(number))
}

impl Tunnel {
    /// The two may be copies of one descriptor. They are made non-blocking.
    pub fn new(input: OwnedFd, output: OwnedFd) -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        // Each is watched in both directions. Polling a virtio port for one collects the buffers
        // of the other too, whose interrupt then finds nothing and wakes nobody.
        for fd in [&input, &output] {
            fcntl_setfl(fd, OFlags::NONBLOCK)?;
            epoll::add(&epoll, fd, token(STREAM, 0), EDGES)?;
        }
        Ok(Self {
            epoll,
            inbox: Inbox::new(input),
            outbox: Outbox::new(output),
            channels: BTreeMap::new(),
            due: BTreeSet::new(),
            next_due: 0,
            ready: VecDeque::new(),
            hushed_from: None,
            taken: 0,
            buffer: vec![0; MAX_DATA],
        })
    }

    /// Sends a message, in order with all data.
    pub fn tell(&mut self, message: &impl Serialize) {
        self.outbox.push(0, Kind::Message, &encode(message));
    }

    /// Gives a channel its endpoint on this side. After an error, the channel is reset.
    pub fn attach(&mut self, number: u32, endpoint: io::Result<impl Endpoint + 'static>) {
        let is_free = self.channels.len() < MAX_CHANNELS && !self.channels.contains_key(&number);
        let watch = |fd| epoll::add(&self.epoll, fd, token(CHANNEL, number), EDGES).is_ok();
        match endpoint {
            Ok(endpoint) if is_free && endpoint.fd().is_none_or(watch) => {
                self.channels.insert(number, Channel::new(number, Box::new(endpoint)));
                self.due.insert(number);
            }
            failed => {
                failed.into_iter().for_each(|mut endpoint| endpoint.abort());
                self.outbox.push(number, Kind::Reset, &[]);
            }
        }
    }

    /// Has an endpoint read again, although no descriptor has said so.
    pub fn poke(&mut self, number: u32) {
        if let Some(channel) = self.channels.get_mut(&number) {
            channel.readable = true;
            self.due.insert(number);
        }
    }

    /// Reports each edge on `fd` as [`Event::Ready`], until it is closed.
    pub fn watch(&self, fd: impl AsFd, number: u32) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, token(WATCHED, number), EDGES)?)
    }

    /// Undoes [`Tunnel::watch`], for a descriptor that is to become an endpoint.
    pub fn unwatch(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.epoll, fd);
    }

    /// Leaves the channels from `first` on alone, and holds back what is watched. `None` undoes it.
    pub fn hush(&mut self, first: Option<u32>) {
        self.hushed_from = first;
    }

    /// Whether all that is not hushed has been sent.
    pub fn has_sent_all(&self) -> bool {
        let mut heard = self.channels.range(..self.hushed_from.unwrap_or(u32::MAX));
        self.outbox.len() == 0 && !heard.any(|(_, channel)| channel.has_more())
    }

    /// Whether every endpoint has taken all that came for it.
    pub fn has_delivered_all(&self) -> bool {
        !self.channels.values().any(Channel::is_delivering)
    }

    /// The far end is a new one, which has only the channels that are there from the start.
    /// Returns the endpoints of the others, which break when they are dropped.
    pub fn start_afresh(&mut self) -> Vec<Box<dyn Endpoint>> {
        let mut others = Vec::from_iter(
            self.channels.split_off(&FIRST_OPENED).into_values().map(|it| it.endpoint),
        );
        others.iter_mut().for_each(|endpoint| endpoint.abort());
        let kept = std::mem::take(&mut self.channels).into_iter();
        self.channels = kept.map(|(number, channel)| (number, channel.afresh())).collect();
        self.due = self.channels.keys().copied().collect();
        others
    }

    /// Moves data until something needs the owner. An error ends the tunnel.
    pub fn next<M: DeserializeOwned>(&mut self, deadline: Option<Instant>) -> io::Result<Event<M>> {
        loop {
            while self.taken < BATCH
                && let Some(frame) = self.inbox.next()?
            {
                self.taken += 1;
                let payload = &self.inbox.bytes[frame.payload];
                if frame.kind == Kind::Message {
                    return Ok(Event::Message(decode(payload)?));
                }
                // A channel that we have left may still have frames on their way.
                if let Some(channel) = self.channels.get_mut(&frame.channel) {
                    channel.receive(frame.kind, payload)?;
                    self.due.insert(frame.channel);
                }
            }
            let has_more = std::mem::take(&mut self.taken) == BATCH;
            let has_work = self.serve()? || has_more;
            if let Some(token) =
                self.hushed_from.is_none().then(|| self.ready.pop_front()).flatten()
            {
                return Ok(Event::Ready(token));
            }
            let now = (has_work || deadline.is_some()).then(Instant::now);
            self.wait(now.and_then(|now| {
                Some(if has_work { now } else { deadline? }.saturating_duration_since(now))
            }))?;
            if deadline.is_some_and(|deadline| Some(deadline) <= now) {
                return Ok(Event::Timeout);
            }
        }
    }

    /// Gives each channel that is due a turn, and says whether one could use another at once.
    fn serve(&mut self) -> io::Result<bool> {
        let end = self.hushed_from.unwrap_or(u32::MAX);
        // The first channels always take what comes, or the far end could not finish its answers.
        for (_, channel) in self.channels.range_mut(end.min(FIRST_OPENED)..FIRST_OPENED) {
            channel.deliver(&mut self.outbox);
        }
        let mut round: Vec<u32> = self.due.range(..end).copied().collect();
        let first = round.partition_point(|number| *number < self.next_due);
        round.rotate_left(first);
        for number in round {
            self.due.remove(&number);
            let Some(channel) = self.channels.get_mut(&number) else { continue };
            channel.deliver(&mut self.outbox);
            if channel.can_send() && !channel.is_over() && self.outbox.len() < CONGESTED {
                channel.send(&mut self.buffer, &mut self.outbox);
                self.next_due = number.wrapping_add(1);
            }
            if channel.is_over() {
                // Another process may have a copy of its descriptor, which would keep it watched.
                channel.endpoint.fd().map(|fd| epoll::delete(&self.epoll, fd));
                self.channels.remove(&number);
            } else if channel.can_send() {
                self.due.insert(number);
            }
        }
        self.outbox.flush()?;
        if self.outbox.len() > FLOODED {
            return Err(violation("it does not read").into());
        }
        Ok(self.outbox.len() < CONGESTED && self.due.range(..end).next().is_some())
    }

    fn wait(&mut self, timeout: Option<std::time::Duration>) -> io::Result<()> {
        let mut events = [MaybeUninit::uninit(); 64];
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        let events = match epoll::wait(&self.epoll, &mut events, timeout.as_ref()) {
            Err(Errno::INTR) => return Ok(()),
            events => events?.0,
        };
        for event in events {
            let (class, number, flags) =
                (event.data.u64() >> 32, event.data.u64() as u32, event.flags);
            match class {
                STREAM => {
                    self.inbox.readable |= flags != EventFlags::OUT;
                    self.outbox.writable |= flags != EventFlags::IN;
                }
                CHANNEL if flags == EventFlags::OUT => drop(self.due.insert(number)),
                CHANNEL => self.poke(number),
                _ if self.ready.contains(&number) => {}
                _ => self.ready.push_back(number),
            }
        }
        Ok(())
    }
}

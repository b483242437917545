//! The hosts that follow a job's log, and the back-pressure that they put on it.

use std::time::Duration;

use pinfold_core::Channel;
use pinfold_wire::{Kind, Reply, WINDOW, cost};

use crate::log::Log;
use crate::peer::{Address, Peer, Peers};

/// How long a reader that takes nothing may hold the job up while another is waiting for more.
const GRACE: Duration = Duration::from_secs(1);

struct Reader {
    address: Address,
    offset: u64,
    /// Where its reading ends, once the job has.
    until: Option<u64>,
    window: i64,
    greeted: bool,
    muted: bool,
    /// Set when it has used up its grace, until it catches up. The log then runs on without it.
    left_behind: bool,
    last_served: Duration,
}

/// What readers are told besides the output.
pub(super) struct News {
    /// The first reply, if the job has one.
    pub(super) greeting: Option<Reply>,
    /// The last reply, if the job has ended.
    pub(super) farewell: Option<Reply>,
}

#[derive(Default)]
pub(super) struct Readers(Vec<Reader>);

impl Readers {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn add(&mut self, address: Address, offset: u64, now: Duration) {
        self.0.push(Reader {
            address,
            offset,
            until: None,
            window: WINDOW as i64,
            greeted: false,
            muted: false,
            left_behind: false,
            last_served: now,
        });
    }

    pub(super) fn remove(&mut self, address: Address) {
        self.0.retain(|reader| reader.address != address);
    }

    pub(super) fn credit(&mut self, address: Address, credit: u32) {
        self.at(address).for_each(|reader| reader.window += i64::from(credit));
    }

    pub(super) fn mute(&mut self, address: Address) {
        self.at(address).for_each(|reader| reader.muted = true);
    }

    fn at(&mut self, address: Address) -> impl Iterator<Item = &mut Reader> {
        self.0.iter_mut().filter(move |reader| reader.address == address)
    }

    /// How much the log may take in now and, if that is nothing, when it might change by itself.
    pub(super) fn room(&mut self, log: &Log, now: Duration) -> (usize, Option<Duration>) {
        let someone_waits = self.0.iter().any(|reader| !reader.muted && reader.offset >= log.end());
        let (mut room, mut retry) = (log.room(log.end()), None);
        for reader in self.0.iter_mut().filter(|reader| !reader.muted && !reader.left_behind) {
            match log.room(reader.offset) {
                0 if someone_waits && now >= reader.last_served + GRACE => {
                    reader.left_behind = true
                }
                0 if someone_waits => (room, retry) = (0, Some(reader.last_served + GRACE)),
                own => room = room.min(own),
            }
        }
        (room, retry)
    }

    /// Sends each reader what it has window for, and lets go of those that have had it all.
    pub(super) fn serve(&mut self, log: &Log, news: &News, peers: &mut Peers, now: Duration) {
        self.0.retain_mut(|reader| {
            let Some(peer) = peers.get_mut(&reader.address.peer) else { return false };
            reader.serve(log, news, peer, now)
        });
        if self.0.is_empty() {
            self.0 = Vec::new();
        }
    }
}

impl Reader {
    fn serve(&mut self, log: &Log, news: &News, peer: &mut Peer, now: Duration) -> bool {
        let stream = self.address.stream;
        if !std::mem::replace(&mut self.greeted, true)
            && let Some(greeting) = &news.greeting
        {
            self.window -= cost(peer.reply(stream, greeting)) as i64;
        }
        if news.farewell.is_some() {
            self.until.get_or_insert(log.end());
        }
        let until = self.until.unwrap_or(log.end());
        while !self.muted && self.offset < until {
            if self.window <= 0 || peer.is_congested() {
                return true;
            }
            let sent = if self.offset < log.start() {
                let gap = log.start().min(until) - self.offset;
                self.offset += gap;
                peer.reply(stream, &Reply::Gap(gap))
            } else {
                let (channel, bytes) = log.slice(self.offset, until);
                let kind = if channel == Channel::Stdout { Kind::Data } else { Kind::Stderr };
                peer.send(stream, kind, bytes);
                self.offset += bytes.len() as u64;
                bytes.len()
            };
            self.window -= cost(sent) as i64;
            self.last_served = now;
        }
        self.left_behind = false;
        news.farewell.as_ref().inspect(|farewell| peer.finish(stream, farewell)).is_none()
    }
}

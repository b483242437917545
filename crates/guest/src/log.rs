//! The bounded log of a job's output.

use std::collections::VecDeque;
use std::io;

use pinfold_core::Channel;
use pinfold_wire::MAX_DATA;

const CAPACITY: usize = 4 << 20;
/// What a log keeps after the sandbox's logs together have grown too large.
const REDUCED_CAPACITY: usize = 16 << 10;
/// Bounds the bookkeeping for output that switches channel with every byte.
const MAX_RUNS: usize = 1 << 16;
const PAGE: usize = 4096;

/// A ring of bytes from both channels, addressed by the offset since the job began.
pub(crate) struct Log {
    /// Grows on demand, up to `capacity` bytes after `skew`.
    ring: Vec<u8>,
    /// Puts a large ring on a page, for the reason that [`Chunk`](pinfold_core::Chunk) gives.
    skew: usize,
    capacity: usize,
    /// The offset that the ring's first byte had when it was first filled.
    origin: u64,
    start: u64,
    end: u64,
    /// Where each run of bytes from one channel begins.
    runs: VecDeque<(u64, Channel)>,
}

impl Log {
    pub(crate) fn new() -> Self {
        Self::empty(0, CAPACITY)
    }

    fn empty(at: u64, capacity: usize) -> Self {
        Self {
            ring: Vec::new(),
            skew: 0,
            capacity,
            origin: at,
            start: at,
            end: at,
            runs: VecDeque::new(),
        }
    }

    /// The oldest offset that it still holds.
    pub(crate) fn start(&self) -> u64 {
        self.start
    }

    pub(crate) fn end(&self) -> u64 {
        self.end
    }

    pub(crate) fn memory(&self) -> usize {
        self.ring.len() + self.runs.capacity() * size_of::<(u64, Channel)>()
    }

    /// Drops all that it holds, and holds less from now on.
    pub(crate) fn evict(&mut self) {
        *self = Self::empty(self.end, REDUCED_CAPACITY);
    }

    /// Undoes the lasting effect of [`Log::evict`], for a reader who must get every new byte.
    pub(crate) fn restore(&mut self) {
        if self.capacity == CAPACITY {
            return;
        }
        let old = std::mem::replace(self, Self::empty(self.start, CAPACITY));
        while self.end < old.end {
            let (channel, mut bytes) = old.slice(self.end, old.end);
            let _ = self.fill(channel, bytes.len(), |space| io::Read::read(&mut bytes, space));
        }
    }

    /// Frees the part of the ring that was never filled. Call it when nothing more can come.
    pub(crate) fn seal(&mut self) {
        self.ring.truncate(self.skew + (self.end - self.origin).min(self.capacity as u64) as usize);
        self.ring.shrink_to_fit();
    }

    /// How much may be added while a reader stands at `offset`. Half of the log stays free for
    /// what the pipes hold when the leader exits, which is taken in without waiting.
    pub(crate) fn room(&self, offset: u64) -> usize {
        if self.runs.len() - self.run_after(offset) >= MAX_RUNS / 2 {
            return 0;
        }
        (self.capacity / 2).saturating_sub(self.end.saturating_sub(offset.max(self.start)) as usize)
    }

    /// Adds up to `limit` bytes from `read`. Returns how many, and how many it had room for.
    pub(crate) fn fill(
        &mut self,
        channel: Channel,
        limit: usize,
        read: impl FnOnce(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<(usize, usize)> {
        if self.index(self.end) == self.ring.len() {
            self.grow();
        }
        let at = self.index(self.end);
        let space = limit.min(self.ring.len() - at);
        let len = read(&mut self.ring[at..at + space])?;
        if len > 0 && self.runs.back().is_none_or(|(_, last)| *last != channel) {
            self.runs.push_back((self.end, channel));
        }
        self.end += len as u64;
        self.start = self.start.max(self.end.saturating_sub(self.capacity as u64));
        while let Some(&(next, _)) = self.runs.get(1)
            && (next <= self.start || self.runs.len() > MAX_RUNS)
        {
            self.runs.pop_front();
            self.start = self.start.max(next);
        }
        Ok((len, space))
    }

    /// The bytes of one channel from `offset`, which it must hold, to no further than `until`.
    pub(crate) fn slice(&self, offset: u64, until: u64) -> (Channel, &[u8]) {
        let next = self.run_after(offset);
        let run_end = self.runs.get(next).map_or(self.end, |(begin, _)| *begin);
        let at = self.index(offset);
        let len = ((run_end.min(until) - offset) as usize).min(self.ring.len() - at).min(MAX_DATA);
        (self.runs[next - 1].1, &self.ring[at..at + len])
    }

    fn grow(&mut self) {
        let held = &self.ring[self.skew..];
        let size = (held.len() * 4).clamp(1024, self.capacity);
        let slack = if size > REDUCED_CAPACITY { PAGE } else { 0 };
        let mut ring = vec![0; size + slack];
        let skew = ring.as_ptr().align_offset(PAGE).min(slack);
        ring.truncate(skew + size);
        ring[skew..][..held.len()].copy_from_slice(held);
        (self.ring, self.skew) = (ring, skew);
    }

    fn run_after(&self, offset: u64) -> usize {
        self.runs.partition_point(|(begin, _)| *begin <= offset)
    }

    fn index(&self, offset: u64) -> usize {
        self.skew + ((offset - self.origin) % self.capacity as u64) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_holds_exactly_the_newest_bytes_of_any_sequence() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut log, mut model) = (Log::empty(0, 4096), Vec::new());
            for _ in 0..random.usize(..200) {
                let channel = if random.bool() { Channel::Stdout } else { Channel::Stderr };
                let filled = log.fill(channel, random.usize(1..700), |space| {
                    let len = random.usize(..=space.len());
                    random.fill(&mut space[..len]);
                    model.extend(space[..len].iter().map(|byte| (channel, *byte)));
                    Ok(len)
                });
                filled.unwrap();
            }
            if random.bool() {
                log.restore();
            }
            log.seal();
            assert_eq!(log.start() as usize, model.len().saturating_sub(4096), "seed {seed}");
            let mut held = Vec::new();
            while log.start() + (held.len() as u64) < log.end() {
                let (channel, bytes) = log.slice(log.start() + held.len() as u64, log.end());
                held.extend(bytes.iter().map(|byte| (channel, *byte)));
            }
            assert_eq!(held, model[log.start() as usize..], "seed {seed}");
        }
    }

    #[test]
    fn switching_channel_with_every_byte_loses_nothing_that_a_reader_holds() {
        let mut log = Log::new();
        let mut channels = [Channel::Stdout, Channel::Stderr].into_iter().cycle();
        let mut add = |log: &mut Log| log.fill(channels.next().unwrap(), 1, |_| Ok(1)).unwrap();
        while log.room(0) > 0 {
            add(&mut log);
        }
        assert_eq!(log.start(), 0);
        (0..4 * MAX_RUNS).for_each(|_| _ = add(&mut log));
        assert_eq!((log.runs.len(), log.end() - log.start()), (MAX_RUNS, MAX_RUNS as u64));
    }
}

//! Locks on the host's files, so that they hold between sandboxes.
//!
//! Each owner in the machine gets an open file description of its own to hold them. The host is
//! never waited for: a request that has to wait is tried again.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

use rustix::fs::{self, FlockOperation, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::message::{Reply, Request};
use crate::{Result, Share, abi, host, sys};

const MAX_RANGES: usize = 1 << 14;
const MAX_WAITING: usize = 1 << 10;

/// Part of the saved format, as is [`Claim`].
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Range {
    pub(crate) first: i64,
    pub(crate) last: i64,
    /// `F_RDLCK`, `F_WRLCK` or `F_UNLCK`.
    pub(crate) kind: i32,
}

/// A request to lock or unlock.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Claim {
    handle: u64,
    owner: u64,
    is_flock: bool,
    range: Range,
}

struct Holder {
    file: OwnedFd,
    /// The handle last used. Its release is the only sign that an `F_OFD_SETLK` lock has ended.
    handle: u64,
    ranges: Vec<Range>,
}

#[derive(Default)]
pub(crate) struct Locks {
    /// By node, owner, and whether it is for `flock`.
    holders: BTreeMap<(u64, u64, bool), Holder>,
    ranges: usize,
    /// With the id of each request, the oldest first.
    pub(crate) waiting: Vec<(u64, Claim)>,
}

impl Claim {
    fn parse(request: &mut Request<'_>) -> Result<Self> {
        let ([handle, owner, first, last], [kind, _, flags]) = (request.u64s()?, request.u32s()?);
        let range = Range { first: first as i64, last: last as i64, kind: kind as i32 };
        let is_known = matches!(range.kind, libc::F_RDLCK | libc::F_WRLCK | libc::F_UNLCK);
        if !is_known || range.first < 0 || range.last < range.first {
            return Err(Errno::INVAL);
        }
        Ok(Self { handle, owner, is_flock: flags & abi::LK_FLOCK != 0, range })
    }
}

impl Holder {
    fn apply(&mut self, claim: Claim) -> Result<()> {
        let new = claim.range;
        if claim.is_flock {
            // Changing a `flock` gives it up first, even if that then fails.
            self.ranges.clear();
            let operation = match new.kind {
                libc::F_RDLCK => FlockOperation::NonBlockingLockShared,
                libc::F_WRLCK => FlockOperation::NonBlockingLockExclusive,
                _ => FlockOperation::NonBlockingUnlock,
            };
            fs::flock(&self.file, operation)?;
        } else {
            sys::lock(&self.file, new)?;
        }
        self.handle = claim.handle;
        for old in std::mem::take(&mut self.ranges) {
            if old.first < new.first {
                self.ranges.push(Range { last: old.last.min(new.first - 1), ..old });
            }
            if old.last > new.last {
                self.ranges.push(Range { first: old.first.max(new.last + 1), ..old });
            }
        }
        self.ranges.extend((new.kind != libc::F_UNLCK).then_some(new));
        Ok(())
    }

    /// Whether `new` would leave it with more ranges.
    fn grows(&self, new: Range) -> bool {
        let splits = |old: &Range| old.first < new.first && new.last < old.last;
        new.kind != libc::F_UNLCK || self.ranges.iter().any(splits)
    }
}

impl Locks {
    pub(crate) fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// The requests that would take all the locks again.
    pub(crate) fn held(&self) -> Vec<Claim> {
        let mut claims = Vec::new();
        for (&(_, owner, is_flock), Holder { handle, ranges, .. }) in &self.holders {
            claims.extend(ranges.iter().map(|&range| Claim {
                handle: *handle,
                owner,
                is_flock,
                range,
            }));
        }
        claims
    }

    fn remove(&mut self, key: (u64, u64, bool)) -> Option<Holder> {
        self.holders.remove(&key).inspect(|holder| self.ranges -= holder.ranges.len())
    }
}

impl Share {
    /// `EAGAIN` to a blocking request means that it now waits, and is answered later.
    pub(crate) fn set_lock(&mut self, request: &mut Request<'_>) -> Result<()> {
        let claim = Claim::parse(request)?;
        let outcome = self.claim(claim);
        if outcome == Err(Errno::AGAIN) && request.opcode == abi::op::SETLKW {
            if self.locks.waiting.len() >= MAX_WAITING {
                return Err(Errno::NOLCK);
            }
            self.locks.waiting.push((request.unique, claim));
        } else if claim.range.kind == libc::F_UNLCK {
            self.retry_locks();
        }
        outcome
    }

    pub(crate) fn claim(&mut self, claim: Claim) -> Result<()> {
        let node = self.handles.get(claim.handle)?.node;
        let key = (node, claim.owner, claim.is_flock);
        let is_full = self.locks.ranges >= MAX_RANGES;
        let mut holder = match self.locks.remove(key) {
            Some(holder) => holder,
            None if claim.range.kind == libc::F_UNLCK => return Ok(()),
            None => self.new_holder(node, claim)?,
        };
        let is_refused = is_full && holder.grows(claim.range);
        let outcome = if is_refused { Err(Errno::NOLCK) } else { holder.apply(claim) };
        if !holder.ranges.is_empty() {
            self.locks.ranges += holder.ranges.len();
            self.locks.holders.insert(key, holder);
            // Whoever takes a lock counts on reading what the last holder wrote.
            let node = self.nodes.get_mut(node)?;
            node.outdated |= node.racy && outcome.is_ok();
        }
        outcome
    }

    fn new_holder(&mut self, node: u64, claim: Claim) -> Result<Holder> {
        let held = self.held(node)?;
        // The owner may go on to take a write lock through another handle.
        let writable = (!claim.is_flock).then(|| host::reopen(&held, OFlags::RDWR).ok()).flatten();
        let file = writable.map_or_else(|| host::reopen(&held, OFlags::RDONLY), Ok)?;
        host::afford(&file).map_err(|_| Errno::NOLCK)?;
        Ok(Holder { file, handle: claim.handle, ranges: Vec::new() })
    }

    pub(crate) fn get_lock(&mut self, request: &mut Request<'_>, reply: &mut Reply) -> Result<()> {
        let claim = Claim::parse(request)?;
        let node = self.handles.get(claim.handle)?.node;
        let obstacle = match self.locks.holders.get(&(node, claim.owner, false)) {
            Some(holder) => sys::obstacle(&holder.file, claim.range)?,
            None => sys::obstacle(self.held(node)?, claim.range)?,
        };
        reply.u64s(&[obstacle.first as u64, obstacle.last as u64]);
        // A process id of the host's would mean nothing to the machine.
        reply.u32s(&[obstacle.kind as u32, 0]);
        Ok(())
    }

    /// Closing any descriptor of a file ends a process's POSIX locks on it.
    pub(crate) fn flush(&mut self, request: &mut Request<'_>) -> Result<()> {
        let [_, _, owner] = request.u64s()?;
        if self.locks.remove((request.node, owner, false)).is_some() {
            self.retry_locks();
        }
        Ok(())
    }

    pub(crate) fn release_locks(&mut self, node: u64, handle: u64) {
        let of_node = (node, 0, false)..=(node, u64::MAX, true);
        let ended = self.locks.holders.extract_if(of_node, |_, holder| holder.handle == handle);
        let ranges: usize = ended.map(|(_, holder)| holder.ranges.len()).sum();
        if ranges > 0 {
            self.locks.ranges -= ranges;
            self.retry_locks();
        }
    }

    pub(crate) fn retry_locks(&mut self) {
        for (unique, claim) in std::mem::take(&mut self.locks.waiting) {
            match self.claim(claim) {
                Err(Errno::AGAIN) => self.locks.waiting.push((unique, claim)),
                outcome => self.replies.push_back(Reply::new().answer(unique, outcome)),
            }
        }
    }

    /// Any request but a waiting lock has been answered by the time that this arrives.
    pub(crate) fn interrupt(&mut self, unique: u64) {
        if let Some(index) = self.locks.waiting.iter().position(|(other, _)| *other == unique) {
            self.locks.waiting.remove(index);
            self.replies.push_back(Reply::new().answer(unique, Err(Errno::INTR)));
        }
    }
}

//! Serves a host directory, or one file, to a virtual machine in the FUSE protocol.
//!
//! A [`Share`] turns requests into replies and leaves carrying them to its caller. The machine
//! mounts it with `default_permissions,allow_other` and so checks permissions itself. It is not
//! trusted: whatever it sends, it reaches only what is beneath the root.
//!
//! The process needs `/proc`, a umask of 0, the capabilities that override file ownership, and
//! `SECBIT_NO_SETUID_FIXUP` so that it keeps them while it creates a file for another user.
//!
//! # Limits
//!
//! | What | Most | Beyond it |
//! |---|---|---|
//! | Files that the machine has cached | 512 MiB of records, about 1.3 million | `ENOMEM` |
//! | Depth | 4,096 directories | `ENAMETOOLONG` |
//! | Handles | 262,144 | `ENFILE` |
//! | Descriptors: one for each open file and each lock owner | `RLIMIT_NOFILE` less 128 | `ENFILE` |
//! | Locked ranges; waiting locks | 16,384; 1,024 | `ENOLCK` |
//! | Directory entries in memory | 262,144 | read again |

mod abi;
mod attributes;
mod dispatch;
mod entries;
mod files;
mod host;
mod listing;
mod locks;
mod message;
mod nodes;
mod numbers;
mod reserve;
mod resolve;
mod saved;
mod settle;
mod sys;
mod xattr;

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The most bytes that one request reads or writes.
const MAX_DATA: usize = 128 << 10;

/// No request or reply is longer. A buffer of this size will do for reading `/dev/fuse`.
pub const MAX_MESSAGE: usize = MAX_DATA + 4096;

/// A failure is the error number that the machine gets.
type Result<T> = rustix::io::Result<T>;

/// How a tree is served.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Policy {
    /// Others change it too. The machine then checks with the host before it uses what it has
    /// cached, and appends and locks happen on the host's files. Otherwise it caches everything
    /// for a day and keeps its locks to itself.
    pub shared: bool,
    /// The host's users can reach it. Set-id files, device nodes and file capabilities are
    /// refused, and writing to a set-id file clears its bits.
    pub on_host: bool,
    /// How many bytes to leave free on its filesystem. Deleting and truncating always work.
    pub reserve: u64,
}

/// The host's side of one FUSE mount.
pub struct Share {
    root: Arc<OwnedFd>,
    policy: Policy,
    nodes: nodes::Nodes,
    handles: files::Handles,
    listings: listing::Listings,
    locks: locks::Locks,
    grant: reserve::Grant,
    unsettled: settle::Unsettled,
    replies: VecDeque<Vec<u8>>,
}

impl Share {
    /// Serves `root`, a directory or a regular file. An `O_PATH` descriptor will do.
    pub fn new(root: OwnedFd, policy: Policy) -> io::Result<Self> {
        let stat = host::Stat::of(&root)?;
        if !stat.kind().is_dir() && !stat.kind().is_file() {
            let message = "only a directory or a regular file can be shared";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        Ok(Self {
            root: Arc::new(root),
            policy,
            nodes: nodes::Nodes::new(&stat),
            handles: Default::default(),
            listings: Default::default(),
            locks: Default::default(),
            grant: Default::default(),
            unsettled: Default::default(),
            replies: VecDeque::new(),
        })
    }

    /// Takes one whole message as read from `/dev/fuse`, and queues its replies.
    ///
    /// Fails only if the message is too broken to answer. The queue has no limit of its own, so
    /// empty it before taking more.
    pub fn handle(&mut self, request: &[u8]) -> io::Result<()> {
        let request = message::Request::parse(request)
            .map_err(|_| io::Error::new(io::ErrorKind::InvalidData, "a malformed FUSE request"))?;
        self.dispatch(request);
        Ok(())
    }

    /// The next whole message to write to `/dev/fuse`: a reply or a notification.
    ///
    /// Writing it never blocks. `ENOENT` means that the kernel has lost interest, and is harmless.
    pub fn reply(&mut self) -> Option<Vec<u8>> {
        self.replies.pop_front()
    }

    /// Whether to call [`retry`](Self::retry) every few milliseconds: a lock request waits, or
    /// some of a restored tree is still to be compared with what the machine has cached.
    pub fn is_waiting(&self) -> bool {
        self.locks.is_waiting() || !self.unsettled.is_empty()
    }

    /// Goes on with what [`is_waiting`](Self::is_waiting). It may queue replies.
    pub fn retry(&mut self) {
        self.retry_locks();
        self.settle_some();
    }
}

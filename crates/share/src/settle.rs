//! Squaring a restored tree with what the machine remembers of it.
//!
//! A file that differs has its attributes expired at once and its pages dropped when it is next
//! opened. One that is gone then gives `ESTALE`, and the kernel finds the name missing.
//!
//! Two things stay as the machine has cached them: that a name is absent, and the target of a
//! symbolic link until someone asks for its attributes.

use std::cmp::Reverse;

use rustix::fs::{self, FileType, Mode};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::host::Stat;
use crate::nodes::Node;
use crate::{Result, Share, sys};

/// How many nodes are compared at a time: a few milliseconds' worth.
const BATCH: usize = 512;
/// Nodes deeper than this are all equally late in the order.
const SHALLOW: usize = 4;

/// What the machine was last told of a file. Part of the saved format.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Seen {
    pub(crate) mode: u32,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) size: u64,
    pub(crate) modified: (i64, u32),
    pub(crate) hard_linked: bool,
}

impl From<&Stat> for Seen {
    fn from(stat: &Stat) -> Self {
        Self {
            mode: stat.mode(),
            uid: stat.0.stx_uid,
            gid: stat.0.stx_gid,
            size: stat.0.stx_size,
            modified: (stat.0.stx_mtime.tv_sec, stat.0.stx_mtime.tv_nsec),
            hard_linked: stat.is_hard_linked(),
        }
    }
}

impl Seen {
    pub(crate) fn matches(&self, stat: &Stat) -> bool {
        let now = Self::from(stat);
        (now.mode, now.uid, now.gid) == (self.mode, self.uid, self.gid)
            && (now.size == self.size || stat.kind().is_dir())
            // An archive keeps whole seconds.
            && [self.modified, (self.modified.0, 0)].contains(&now.modified)
    }
}

/// Restored nodes that may not have been compared yet.
#[derive(Default)]
pub(crate) struct Unsettled {
    /// The next one is last.
    queue: Vec<u64>,
    hard_links: Vec<u64>,
}

impl Unsettled {
    pub(crate) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }
}

impl Share {
    /// Records that a node's file has been met.
    pub(crate) fn observe(&mut self, id: u64, stat: &Stat) {
        let Ok(node) = self.nodes.get_mut(id) else { return };
        if node.key.is_none() && !node.seen.matches(stat) {
            node.outdated = true;
            self.expire_attributes(id);
        }
        self.nodes.set_key(id, Some(stat.key()));
    }

    /// Starts with what is nearest the root, where files such as `/etc/hosts` are.
    pub(crate) fn begin_settling(&mut self) {
        let (mut queue, mut special) = (Vec::new(), Vec::new());
        for (&id, node) in &self.nodes.all {
            if node.seen.hard_linked {
                self.unsettled.hard_links.push(id);
            }
            // The machine asks again about a shared tree anyway.
            match node.kind() {
                _ if self.policy.shared || node.removed => {}
                FileType::Socket | FileType::Fifo => special.push(id),
                _ => queue.push((Reverse(self.depth(node)), id)),
            }
        }
        queue.sort_unstable_by_key(|&(depth, _)| depth);
        self.unsettled.queue = queue.into_iter().map(|(_, id)| id).collect();
        for id in special {
            let _ = self.remake(id);
        }
        self.settle_some();
    }

    fn depth(&self, node: &Node) -> usize {
        let above = |node: &&Node| self.nodes.get(node.links.first()?.parent).ok();
        std::iter::successors(Some(node), above).take(SHALLOW + 1).count()
    }

    /// Archives leave sockets out, but the machine still listens on them.
    fn remake(&mut self, id: u64) -> Result<()> {
        let node = self.nodes.get(id)?;
        let (kind, seen) = (node.kind(), node.seen);
        for link in node.links.clone() {
            let (dir, mode) =
                (self.find_directory(link.parent)?.file, Mode::from_raw_mode(seen.mode));
            self.check_mode(kind, seen.mode)?;
            match sys::as_owner(seen.uid, seen.gid, || {
                fs::mknodat(&dir, &*link.name, kind, mode, 0)
            }) {
                Err(Errno::EXIST) => {}
                outcome => outcome?,
            }
        }
        Ok(())
    }

    pub(crate) fn settle_some(&mut self) {
        let start = self.unsettled.queue.len().saturating_sub(BATCH);
        for id in self.unsettled.queue.split_off(start) {
            self.settle(id);
        }
    }

    /// A new name can only be matched with a node whose file is known.
    pub(crate) fn settle_hard_links(&mut self) {
        for id in std::mem::take(&mut self.unsettled.hard_links) {
            self.settle(id);
        }
    }

    fn settle(&mut self, id: u64) {
        if self.nodes.get(id).is_ok_and(|node| node.key.is_none()) && self.find(id).is_err() {
            self.expire_attributes(id);
        }
    }
}

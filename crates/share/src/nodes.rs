//! The files that the machine knows.
//!
//! There may be more of them than a process can have descriptors, so a node is found again by
//! its names. Ids are never used twice.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::FileType;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::abi::ROOT;
use crate::host::{Key, Stat};
use crate::numbers::Numbers;
use crate::settle::Seen;

/// The memory that the records may take, by the two estimates below.
const BUDGET: usize = 512 << 20;
const NODE_COST: usize = 256;

/// A name in a directory.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Link {
    pub(crate) parent: u64,
    pub(crate) name: Box<[u8]>,
}

impl Link {
    pub(crate) fn new(parent: u64, name: &[u8]) -> Self {
        Self { parent, name: name.into() }
    }

    fn cost(&self) -> usize {
        128 + 2 * self.name.len()
    }
}

/// The fields that are not skipped are part of the saved format.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Node {
    /// Its `st_ino` in the machine.
    pub(crate) number: u64,
    pub(crate) lookups: u64,
    pub(crate) links: Vec<Link>,
    pub(crate) seen: Seen,
    /// The machine itself took its last name away.
    pub(crate) removed: bool,
    /// The pages that the machine has cached are of other content.
    pub(crate) outdated: bool,
    /// The machine saw it so soon after a write that another may have left its time the same.
    #[serde(skip)]
    pub(crate) racy: bool,
    /// Unknown from a restore until the file is met again.
    #[serde(skip)]
    pub(crate) key: Option<Key>,
    /// How many links lead through it.
    #[serde(skip)]
    children: u32,
    #[serde(skip)]
    pub(crate) handles: u32,
    #[serde(skip)]
    pub(crate) writers: u32,
    /// One descriptor for all its handles, which is writable if any of them is.
    #[serde(skip)]
    pub(crate) file: Option<Arc<OwnedFd>>,
}

impl Node {
    pub(crate) fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.seen.mode)
    }
}

#[derive(Default)]
pub(crate) struct Nodes {
    pub(crate) all: HashMap<u64, Node>,
    pub(crate) last_id: u64,
    pub(crate) numbers: Numbers,
    by_link: HashMap<Link, u64>,
    /// Directories are left out: they go by name alone.
    by_key: HashMap<Key, u64>,
    cost: usize,
}

impl Nodes {
    pub(crate) fn new(root: &Stat) -> Self {
        let mut nodes = Self::default();
        nodes.add(root);
        nodes
    }

    /// Rebuilds all that is not saved.
    pub(crate) fn restore(all: HashMap<u64, Node>, last_id: u64) -> Self {
        let mut nodes = Self { last_id, ..Self::default() };
        nodes.by_link.reserve(all.len());
        for (&id, node) in &all {
            nodes.numbers.reserve(node.number);
            nodes.cost += NODE_COST + node.links.iter().map(Link::cost).sum::<usize>();
            nodes.by_link.extend(node.links.iter().map(|link| (link.clone(), id)));
        }
        nodes.all = all;
        for link in nodes.by_link.keys() {
            nodes.all.entry(link.parent).and_modify(|parent| parent.children += 1);
        }
        nodes
    }

    pub(crate) fn get(&self, id: u64) -> Result<&Node> {
        self.all.get(&id).ok_or(Errno::STALE)
    }

    pub(crate) fn get_mut(&mut self, id: u64) -> Result<&mut Node> {
        self.all.get_mut(&id).ok_or(Errno::STALE)
    }

    pub(crate) fn at(&self, link: &Link) -> Option<u64> {
        self.by_link.get(link).copied()
    }

    pub(crate) fn with_key(&self, key: Key) -> Option<u64> {
        self.by_key.get(&key).copied()
    }

    pub(crate) fn check_room(&self) -> Result<()> {
        if self.cost < BUDGET { Ok(()) } else { Err(Errno::NOMEM) }
    }

    /// Whether there is room for nodes that nobody has asked for yet.
    pub(crate) fn is_roomy(&self) -> bool {
        self.cost < BUDGET / 2
    }

    pub(crate) fn add(&mut self, stat: &Stat) -> u64 {
        self.last_id += 1;
        self.cost += NODE_COST;
        let (number, key) = (self.numbers.of(stat.key()), Some(stat.key()));
        self.all.insert(self.last_id, Node { number, key, seen: stat.into(), ..Node::default() });
        if !stat.kind().is_dir() {
            self.by_key.insert(stat.key(), self.last_id);
        }
        self.last_id
    }

    /// Records which of the host's files a node is now.
    pub(crate) fn set_key(&mut self, id: u64, key: Option<Key>) {
        let Some(node) = self.all.get_mut(&id).filter(|node| node.key != key) else { return };
        let old = std::mem::replace(&mut node.key, key);
        if let Some(old) = old.filter(|old| self.by_key.get(old) == Some(&id)) {
            self.by_key.remove(&old);
        }
        if let Some(key) = key.filter(|_| !node.kind().is_dir()) {
            self.by_key.insert(key, id);
            // A copy-up parts a file from its other names, which keep the number.
            if old.is_none() || !node.seen.hard_linked {
                self.numbers.alias(key, node.number);
            }
        }
    }

    /// Gives a node a name that no node has.
    pub(crate) fn attach(&mut self, id: u64, link: Link) {
        let Some(node) = self.all.get_mut(&id) else { return };
        node.removed = false;
        node.links.reserve_exact(1);
        node.links.push(link.clone());
        self.all.entry(link.parent).and_modify(|parent| parent.children += 1);
        self.cost += link.cost();
        self.by_link.insert(link, id);
    }

    /// Takes a name from the node that has it. Both that and the parent then need a [`Self::tidy`].
    pub(crate) fn detach(&mut self, link: &Link) -> Option<u64> {
        let id = self.by_link.remove(link)?;
        self.all.entry(id).and_modify(|node| node.links.retain(|other| other != link));
        self.all.entry(link.parent).and_modify(|parent| parent.children -= 1);
        self.cost -= link.cost();
        Some(id)
    }

    /// Drops a name that no longer leads to its node.
    pub(crate) fn disown(&mut self, link: &Link) {
        if let Some(id) = self.detach(link) {
            self.tidy(id);
            self.tidy(link.parent);
        }
    }

    pub(crate) fn forget(&mut self, id: u64, lookups: u64) {
        self.all.entry(id).and_modify(|node| node.lookups = node.lookups.saturating_sub(lookups));
        self.tidy(id);
    }

    /// Drops a node if nothing needs it, and then the directories that only it needed.
    pub(crate) fn tidy(&mut self, id: u64) {
        let mut pending = vec![id];
        while let Some(id) = pending.pop() {
            let Some(node) = self.all.get_mut(&id).filter(|_| id != ROOT) else { continue };
            let is_unused = node.lookups == 0 && node.children == 0 && node.handles == 0;
            // The host may give the number of a file that is gone to another.
            if is_unused || node.links.is_empty() && node.file.is_none() {
                self.set_key(id, None);
            }
            if is_unused && let Some(node) = self.all.remove(&id) {
                self.cost -= NODE_COST;
                for link in node.links {
                    self.detach(&link);
                    pending.push(link.parent);
                }
            }
        }
    }
}

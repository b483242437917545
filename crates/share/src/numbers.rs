//! The inode numbers that the machine sees.
//!
//! Each is the low bits of the host's number, under a prefix that stands for the rest of it and
//! for the device. So it is the same each time that the file is met, without a record per file.

use std::collections::{HashMap, HashSet};

use crate::host::Key;

const LOW_BITS: u32 = 48;
const MAX_ALIASES: usize = 1 << 18;

#[derive(Default)]
pub(crate) struct Numbers {
    prefixes: HashMap<(u64, u64), u16>,
    /// The prefixes of restored nodes, whose numbers came from another tree.
    reserved: HashSet<u16>,
    next: u16,
    /// Files that the machine knew by another number before they were copied up or restored.
    aliases: HashMap<Key, u64>,
}

impl Numbers {
    pub(crate) fn of(&mut self, key: Key) -> u64 {
        if let Some(&number) = self.aliases.get(&key) {
            return number;
        }
        let source = (key.device, key.inode >> LOW_BITS);
        let prefix = self.prefixes.get(&source).copied().unwrap_or_else(|| self.assign(source));
        u64::from(prefix) << LOW_BITS | key.inode & ((1 << LOW_BITS) - 1)
    }

    fn assign(&mut self, source: (u64, u64)) -> u16 {
        // The last prefix is for all that come too late, as where the host's numbers are hashes.
        while self.next < u16::MAX {
            let prefix = self.next;
            self.next += 1;
            if !self.reserved.contains(&prefix) {
                self.prefixes.insert(source, prefix);
                return prefix;
            }
        }
        u16::MAX
    }

    /// Keeps new numbers away from this one.
    pub(crate) fn reserve(&mut self, number: u64) {
        self.reserved.insert((number >> LOW_BITS) as u16);
    }

    pub(crate) fn alias(&mut self, key: Key, number: u64) {
        if self.aliases.len() < MAX_ALIASES {
            self.aliases.insert(key, number);
        }
    }

    pub(crate) fn unalias(&mut self, key: Key) {
        self.aliases.remove(&key);
    }
}

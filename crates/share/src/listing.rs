//! Listing directories.
//!
//! Entries come in the order of a hash of their names, which is also their offset. So a stream
//! needs no state: it goes on at the right place however the directory has changed, and even in a
//! copy of it. The host's own offsets promise neither.

use std::collections::{BinaryHeap, VecDeque};

use rustix::fs::{self, Dir, FileType, Mode, OFlags};

use crate::abi::{ROOT, op};
use crate::attributes::ENTRY;
use crate::host::{Key, Stat};
use crate::message::{Reply, Request};
use crate::nodes::Link;
use crate::resolve::Found;
use crate::{MAX_DATA, Result, Share};

/// How many entries of one directory are in memory, and of how many directories.
const WINDOW: usize = 1 << 16;
const WINDOWS: usize = 4;
/// The size of `fuse_dirent` without its name.
const HEAD: usize = 24;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    offset: u64,
    name: Box<[u8]>,
    inode: u64,
    mode: u32,
}

/// The entries of a directory that come next after an offset.
struct Window {
    dir: u64,
    after: u64,
    entries: Vec<Entry>,
}

/// The windows last used, since a reply holds only a few dozen entries.
#[derive(Default)]
pub(crate) struct Listings(VecDeque<Window>);

/// The hash is FNV-1a, and cannot change: saved machines hold its results.
fn offset_of(name: &[u8]) -> u64 {
    let mix = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    match name {
        b"." => 1,
        b".." => 2,
        _ => (name.iter().fold(0xcbf2_9ce4_8422_2325, mix) & (u64::MAX >> 2)) + 3,
    }
}

impl Window {
    fn read(id: u64, dir: &Found, after: u64) -> Result<Self> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let mut entries = BinaryHeap::new();
        for entry in Dir::new(fs::openat(&dir.file, ".", flags, Mode::empty())?)? {
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            let (offset, inode) = (offset_of(name), entry.ino());
            let mode = match entry.file_type() {
                FileType::Unknown => 0,
                kind => kind.as_raw_mode(),
            };
            if offset > after {
                entries.push(Entry { offset, name: name.into(), inode, mode });
            }
            if entries.len() > WINDOW {
                entries.pop();
            }
        }
        Ok(Self { dir: id, after, entries: entries.into_sorted_vec() })
    }

    fn covers(&self, offset: u64) -> bool {
        let last = self.entries.get(WINDOW - 1).map_or(u64::MAX, |entry| entry.offset);
        // A stream that starts must see the directory as it is now.
        offset != 0 && (self.after..last).contains(&offset)
    }
}

impl Share {
    pub(crate) fn read_directory(
        &mut self,
        request: &mut Request<'_>,
        reply: &mut Reply,
    ) -> Result<()> {
        let (id, [_, offset]) = (request.node, request.u64s()?);
        let size = MAX_DATA.min(request.u32()? as usize);
        let prefix = if request.opcode == op::READDIRPLUS { ENTRY } else { 0 };
        let dir = self.find_directory(id)?;
        let kept = self.listings.0.iter().position(|window| window.dir == id);
        let window = match kept.and_then(|index| self.listings.0.remove(index)) {
            Some(window) if window.covers(offset) => window,
            _ => Window::read(id, &dir, offset)?,
        };
        let start = window.entries.partition_point(|entry| entry.offset <= offset);
        for entry in &window.entries[start..] {
            let padded = entry.name.len().next_multiple_of(8);
            if reply.len() + prefix + HEAD + padded > size {
                break;
            }
            let link = Link::new(id, &entry.name);
            if prefix > 0 && self.put_listed(&dir, &link, reply).is_none() {
                // Node 0 leaves the kernel to look the name up, should it care.
                reply.zeros(ENTRY);
            }
            let key = Key { inode: entry.inode, ..dir.stat.key() };
            reply.u64s(&[self.number_at(&link, key), entry.offset]);
            reply.u32s(&[entry.name.len() as u32, entry.mode >> 12]);
            reply.bytes(&entry.name);
            reply.zeros(padded - entry.name.len());
        }
        // An empty reply ends the stream.
        if reply.len() > 0 {
            self.listings.0.truncate(WINDOWS - 1);
            self.listings.0.push_front(window);
        }
        Ok(())
    }

    fn put_listed(&mut self, dir: &Found, link: &Link, reply: &mut Reply) -> Option<()> {
        if matches!(&*link.name, b"." | b"..") || !self.nodes.is_roomy() {
            return None;
        }
        let stat = Stat::at(&dir.file, &link.name).ok()?;
        let id = self.meet(link.clone(), &stat).ok()?;
        self.put_entry(id, &stat, reply).ok()
    }

    fn number_at(&mut self, link: &Link, key: Key) -> u64 {
        let above = |id| Some(self.nodes.get(id).ok()?.links.first()?.parent);
        let known = match &*link.name {
            b"." => Some(link.parent),
            b".." => Some(above(link.parent).unwrap_or(ROOT)),
            _ => self.nodes.at(link),
        };
        let number = known.and_then(|id| Some(self.nodes.get(id).ok()?.number));
        number.unwrap_or_else(|| self.nodes.numbers.of(key))
    }
}

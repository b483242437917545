//! A machine's memory: a file that any number of machines map privately.
//!
//! To save it is to copy that file, and to lay over the copy the pages that this machine has
//! changed. The kernel knows which those are, so the monitor needs no support for it.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use pinfold_tree::sparse;

use crate::init::jail::place;

const SAVED: &str = "memory";
const PAGE: usize = 4096;
/// How many pages are looked at, and at most copied, at once.
const BATCH: usize = 2048;

/// Bits of `/proc/PID/pagemap`.
const IN_MEMORY_OR_SWAP: u64 = 0b11 << 62;
const FILES_OWN: u64 = 1 << 61;

pub(super) struct Memory {
    /// Open for reading only, unless it is blank: other machines start from it.
    pub(super) base: File,
    is_blank: bool,
}

impl Memory {
    pub(super) fn open(size: u64, is_resumed: bool) -> io::Result<Self> {
        if is_resumed {
            let base = File::open(Path::new(place::RESUME).join(SAVED))?;
            // A fault in a hole would otherwise fill the page cache with megabytes of zeros.
            rustix::fs::fadvise(&base, 0, None, rustix::fs::Advice::Random)?;
            return Ok(Self { base, is_blank: false });
        }
        let path = Path::new(place::WORK).join(SAVED);
        File::create_new(&path)?.set_len(size)?;
        let base = File::open(&path)?;
        fs::remove_file(path).map(|()| Self { base, is_blank: true })
    }

    /// The first half of a save, for which the machine may run.
    pub(super) fn save_base(&self, dir: &Path) -> io::Result<()> {
        sparse::copy(&self.base, &File::create_new(dir.join(SAVED))?)
    }

    /// The second half, for which the machine in process `pid` must stand still.
    pub(super) fn save_changes(&self, pid: u32, dir: &Path) -> io::Result<()> {
        let output = File::options().write(true).open(dir.join(SAVED))?;
        let [map, memory] =
            ["pagemap", "mem"].map(|name| File::open(format!("/proc/{pid}/{name}")));
        let (map, memory) = (map?, memory?);
        let (mut entries, mut pages) = (vec![0; BATCH * 8], vec![0; BATCH * PAGE]);
        for (addresses, offset) in self.mappings(pid)? {
            for first in addresses.clone().step_by(BATCH * PAGE) {
                let entries = &mut entries[..BATCH.min((addresses.end - first) / PAGE) * 8];
                map.read_exact_at(entries, (first / PAGE * 8) as u64)?;
                let mut address = first;
                for run in
                    entries.as_chunks::<8>().0.chunk_by(|a, b| is_changed(a) == is_changed(b))
                {
                    let pages = &mut pages[..run.len() * PAGE];
                    if is_changed(&run[0]) {
                        memory.read_exact_at(pages, address as u64)?;
                        self.write(&output, pages, offset + (address - addresses.start) as u64)?;
                    }
                    address += pages.len();
                }
            }
        }
        Ok(())
    }

    fn write(&self, output: &File, pages: &[u8], mut offset: u64) -> io::Result<()> {
        let is_needed = |page: &[u8; PAGE]| !self.is_blank || *page != [0; PAGE];
        for run in pages.as_chunks::<PAGE>().0.chunk_by(|a, b| is_needed(a) == is_needed(b)) {
            if is_needed(&run[0]) {
                output.write_all_at(run.as_flattened(), offset)?;
            }
            offset += (run.len() * PAGE) as u64;
        }
        Ok(())
    }

    /// Where `pid` has the file, and from which offset.
    fn mappings(&self, pid: u32) -> io::Result<Vec<(Range<usize>, u64)>> {
        let base = self.base.metadata()?;
        let parse = |line: &str| {
            let [addresses, _, offset, _, inode, path, ..] =
                line.split_whitespace().collect::<Vec<_>>()[..]
            else {
                return None;
            };
            let (start, end) = addresses.split_once('-')?;
            let [start, end, offset] =
                [start, end, offset].map(|hex| usize::from_str_radix(hex, 16).ok());
            (inode.parse() == Ok(base.ino()) && path.ends_with(SAVED))
                .then_some((start?..end?, offset? as u64))
        };
        let found = Vec::from_iter(
            fs::read_to_string(format!("/proc/{pid}/maps"))?.lines().filter_map(parse),
        );
        match found.iter().map(|(addresses, _)| addresses.len() as u64).sum::<u64>() == base.len() {
            true => Ok(found),
            false => Err(io::Error::other("the monitor does not have the machine's memory mapped")),
        }
    }
}

fn is_changed(entry: &[u8; 8]) -> bool {
    let entry = u64::from_ne_bytes(*entry);
    entry & IN_MEMORY_OR_SWAP != 0 && entry & FILES_OWN == 0
}

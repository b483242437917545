//! Leaving the last of a disk to the host.

use std::io;
use std::os::fd::AsFd;

use pinfold_core::units::{GIB, MIB, format_size};
use pinfold_core::{Error, ErrorKind};
use rustix::fs::StatVfs;

/// How much is written between two looks at the disk.
const STRIDE: u64 = 8 * MIB;

/// What a free inode counts for, so that one measure covers both ways to fill a disk.
const INODE_BYTES: u64 = 64 << 10;
/// The least that a writer of many files takes for each.
const BLOCK: u64 = 4096;

/// The free inodes of a disk, as an amount of space.
pub fn inode_room(disk: &StatVfs) -> u64 {
    // Some filesystems make inodes on demand and report none.
    if disk.f_files == 0 { u64::MAX } else { disk.f_favail.saturating_mul(INODE_BYTES) }
}

/// The free space that pinfold leaves on a disk of this size, unless told otherwise.
pub fn default_reserve(disk_size: u64) -> u64 {
    GIB.min(disk_size / 10)
}

/// A writer's account of the space that it takes.
#[derive(Debug, Default)]
pub struct Room {
    granted: u64,
}

impl Room {
    /// Fails if `bytes` more on the disk of `file` would cut into its reserve.
    pub fn take(&mut self, file: impl AsFd, bytes: u64) -> io::Result<()> {
        if bytes > self.granted {
            let disk = rustix::fs::fstatvfs(file)?;
            let free = disk.f_bavail.saturating_mul(disk.f_frsize);
            let reserve = default_reserve(disk.f_blocks.saturating_mul(disk.f_frsize));
            let spare = free.saturating_sub(reserve);
            // Some filesystems do not know their size.
            if bytes > spare && disk.f_blocks > 0 {
                let [bytes, free, reserve] = [bytes, free, reserve].map(format_size);
                return Err(full(format!(
                    "{bytes} more must fit; {free} is free, of which the last {reserve} is left to the host"
                )));
            }
            let inodes = inode_room(&disk).saturating_sub(reserve) / INODE_BYTES;
            if inodes == 0 {
                return Err(full(format!(
                    "only {} inodes are free, which are left to the host",
                    disk.f_favail
                )));
            }
            self.granted = bytes.max(STRIDE.min(spare).min(inodes * BLOCK));
        }
        self.granted -= bytes;
        Ok(())
    }
}

fn full(cause: String) -> io::Error {
    let error = Error::new(ErrorKind::LimitReached, "the disk is full").with_cause(cause);
    error.with_hint("free some space; `pinfold prune` removes caches").into()
}

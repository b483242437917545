//! Leaving the last of a disk to the host.

use std::io;
use std::os::fd::AsFd;

use pinfold_core::units::{GIB, MIB, format_size};
use pinfold_core::{Error, ErrorKind};

/// How much is written between two looks at the disk.
const STRIDE: u64 = 8 * MIB;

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
                return Err(Error::new(ErrorKind::LimitReached, "the disk is full")
                    .with_cause(format!("{bytes} more must fit; {free} is free, of which the last {reserve} is left to the host"))
                    .with_hint("free some space; `pinfold prune` removes caches")
                    .into());
            }
            self.granted = bytes.max(STRIDE.min(spare));
        }
        self.granted -= bytes;
        Ok(())
    }
}

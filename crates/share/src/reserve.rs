//! Leaving the last of a disk to the host.

use std::os::fd::AsFd;

use pinfold_tree::inode_room;
use rustix::fs;
use rustix::io::Errno;

use crate::message::Reply;
use crate::{Result, Share};

/// The least that anything takes.
pub(crate) const BLOCK: u64 = 4096;
/// How much is taken between two looks at the disk.
const STRIDE: u64 = 4 << 20;
/// A new file takes a block of a grant, but this many times that of [`inode_room`].
const INODE_WEIGHT: u64 = 16;

/// What may still be taken on one mount without looking.
#[derive(Default)]
pub(crate) struct Grant {
    mount: Option<u64>,
    bytes: u64,
}

/// The most space that writing from `start` to `end` can take.
pub(crate) fn blocks_touched(start: u64, end: u64) -> u64 {
    (end.div_ceil(BLOCK) - start / BLOCK) * BLOCK
}

impl Share {
    /// Fails if `bytes` more for a node, whose file this is, would cut into the reserve.
    pub(crate) fn take_space(&mut self, id: u64, file: impl AsFd, bytes: u64) -> Result<()> {
        let reserve = self.policy.reserve;
        if reserve == 0 {
            return Ok(());
        }
        let mount = self.nodes.get(id)?.key.map(|key| key.mount);
        if mount != self.grant.mount || bytes > self.grant.bytes {
            self.grant = Grant { mount, bytes: 0 };
            let disk = fs::fstatvfs(file)?;
            // A read-only mount has a better error to give, and some do not know their size.
            if disk.f_flag.contains(fs::StatVfsMountFlags::RDONLY) || disk.f_blocks == 0 {
                return Ok(());
            }
            let spare = disk.f_bavail.saturating_mul(disk.f_frsize).saturating_sub(reserve);
            let inodes = inode_room(&disk).saturating_sub(reserve) / INODE_WEIGHT;
            if bytes > spare || inodes < BLOCK {
                return Err(Errno::NOSPC);
            }
            self.grant.bytes = bytes.max(STRIDE.min(spare).min(inodes));
        }
        self.grant.bytes -= bytes;
        Ok(())
    }

    pub(crate) fn describe_disk(&mut self, id: u64, reply: &mut Reply) -> Result<()> {
        let file = self.find(id).map_or_else(|_| self.root.clone(), |found| found.file);
        let disk = fs::fstatvfs(file)?;
        let available = disk.f_bavail.saturating_sub(self.policy.reserve / disk.f_frsize.max(1));
        reply.u64s(&[disk.f_blocks, disk.f_bfree, available, disk.f_files, disk.f_ffree]);
        reply.u32s(&[disk.f_bsize, disk.f_namemax, disk.f_frsize].map(|value| value as u32));
        reply.zeros(28);
        Ok(())
    }
}

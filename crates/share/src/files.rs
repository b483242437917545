//! Open files and their content.

use std::collections::HashMap;
use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{self, FallocateFlags, Mode, OFlags, SeekFrom};
use rustix::io::{Errno, ReadWriteFlags};
use serde::{Deserialize, Serialize};

use crate::host::{self, Stat};
use crate::message::{Reply, Request};
use crate::reserve::{BLOCK, blocks_touched};
use crate::{MAX_DATA, Result, Share, abi};

const MAX_HANDLES: usize = 1 << 18;

/// Part of the saved format.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Handle {
    pub(crate) node: u64,
    pub(crate) writes: bool,
}

/// Part of the saved format.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Handles {
    pub(crate) all: HashMap<u64, Handle>,
    last_id: u64,
}

impl Handles {
    pub(crate) fn get(&self, id: u64) -> Result<Handle> {
        self.all.get(&id).copied().ok_or(Errno::BADF)
    }

    pub(crate) fn check_room(&self) -> Result<()> {
        if self.all.len() < MAX_HANDLES { Ok(()) } else { Err(Errno::NFILE) }
    }
}

/// How the host opens a file for these flags. Readers use a writer's descriptor too.
pub(crate) fn access(flags: OFlags) -> OFlags {
    if flags.intersects(OFlags::WRONLY | OFlags::RDWR) { OFlags::RDWR } else { OFlags::RDONLY }
}

impl Share {
    pub(crate) fn open(&mut self, request: &mut Request<'_>, reply: &mut Reply) -> Result<()> {
        let (id, [flags, extra]) = (request.node, request.u32s()?);
        let flags = OFlags::from_bits_retain(flags);
        self.handles.check_room()?;
        let found = self.find(id)?;
        let (node, writes) = (self.nodes.get(id)?, access(flags) == OFlags::RDWR);
        let mut file = None;
        if node.file.is_none() || writes && node.writers == 0 {
            host::afford(rustix::io::fcntl_dupfd_cloexec(&found.file, 0)?)?;
            let how = if node.writers > 0 { OFlags::RDWR } else { access(flags) };
            // Truncating now spares an overlay from copying the content up.
            file = Some(host::reopen(&found.file, how | flags & OFlags::TRUNC)?);
        } else if flags.contains(OFlags::TRUNC) {
            host::reopen(&found.file, OFlags::WRONLY | OFlags::TRUNC)?;
        }
        if flags.contains(OFlags::TRUNC) {
            self.drop_privileges(id, &found.file, extra & abi::OPEN_KILL_SUIDGID != 0)?;
        }
        if writes || flags.contains(OFlags::TRUNC) {
            self.changed(id, &found.file)?;
        }
        self.put_handle(id, file, flags, reply)
    }

    /// Answers with a new handle. `file` takes the place of the node's descriptor.
    pub(crate) fn put_handle(
        &mut self,
        id: u64,
        file: Option<OwnedFd>,
        flags: OFlags,
        reply: &mut Reply,
    ) -> Result<()> {
        let (node, writes) = (self.nodes.get_mut(id)?, access(flags) == OFlags::RDWR);
        node.file = file.map(Arc::new).or(node.file.take());
        node.handles += 1;
        node.writers += u32::from(writes);
        self.handles.last_id += 1;
        self.handles.all.insert(self.handles.last_id, Handle { node: id, writes });
        let caching = match self.policy.shared {
            // The page cache would cut an append in two where a page ends.
            true if flags.contains(OFlags::WRONLY | OFlags::APPEND) => abi::FOPEN_DIRECT_IO,
            false if !std::mem::take(&mut node.outdated) => abi::FOPEN_KEEP_CACHE,
            _ => 0,
        };
        reply.u64s(&[self.handles.last_id]);
        reply.u32s(&[caching, 0]);
        Ok(())
    }

    /// The descriptor of a node that has handles, which is opened now if it was restored.
    pub(crate) fn held(&mut self, id: u64) -> Result<Arc<OwnedFd>> {
        let node = self.nodes.get(id)?;
        let how = match &node.file {
            Some(file) => return Ok(file.clone()),
            None if node.handles == 0 => return Err(Errno::BADF),
            None if node.writers == 0 => OFlags::RDONLY,
            None => OFlags::RDWR,
        };
        let file = Arc::new(host::reopen(self.find(id)?.file, how)?);
        host::afford(&file)?;
        self.changed(id, &file)?;
        self.nodes.get_mut(id)?.file = Some(file.clone());
        Ok(file)
    }

    fn readable(&mut self, handle: u64) -> Result<Arc<OwnedFd>> {
        self.held(self.handles.get(handle)?.node)
    }

    fn writable(&mut self, handle: u64) -> Result<(u64, Arc<OwnedFd>)> {
        let Handle { node, writes } = self.handles.get(handle)?;
        if writes { Ok((node, self.held(node)?)) } else { Err(Errno::BADF) }
    }

    pub(crate) fn release(&mut self, id: u64) -> Result<()> {
        let handle = self.handles.all.remove(&id).ok_or(Errno::BADF)?;
        self.release_locks(handle.node, id);
        let node = self.nodes.get_mut(handle.node)?;
        node.handles -= 1;
        node.writers -= u32::from(handle.writes);
        if node.handles == 0 {
            node.file = None;
        } else if handle.writes && node.writers == 0 && self.policy.shared {
            // The host cannot run a file that is open for writing.
            let reader = node.file.as_ref().and_then(|it| host::reopen(it, OFlags::RDONLY).ok());
            node.file = reader.map(Arc::new).or(node.file.take());
        }
        self.nodes.tidy(handle.node);
        Ok(())
    }

    pub(crate) fn read(&mut self, request: &mut Request<'_>, reply: &mut Reply) -> Result<()> {
        let ([handle, offset], size) = (request.u64s()?, request.u32()? as usize);
        if size > MAX_DATA {
            return Err(Errno::INVAL);
        }
        let file = self.readable(handle)?;
        reply.fill(size, |buffer| host::read_at(file, buffer, offset))
    }

    pub(crate) fn write(&mut self, request: &mut Request<'_>, reply: &mut Reply) -> Result<()> {
        let [handle, offset] = request.u64s()?;
        let [size, how, _, _, flags, _] = request.u32s()?;
        let data = request.bytes(size as usize)?;
        let end = offset.checked_add(size.into()).filter(|&end| end <= i64::MAX as u64);
        let end = end.ok_or(Errno::FBIG)?;
        let (id, file) = self.writable(handle)?;
        // The machine's idea of where the file ends may be out of date.
        let appends = self.policy.shared
            && how & abi::WRITE_CACHE == 0
            && OFlags::from_bits_retain(flags).contains(OFlags::APPEND);
        if let Err(full) = self.take_space(id, &file, blocks_touched(offset, end)) {
            let Stat(stat) = Stat::of(&file)?;
            let has_holes = stat.stx_blocks.saturating_mul(512) < stat.stx_size;
            if appends || end > stat.stx_size || has_holes {
                return Err(full);
            }
        }
        self.drop_privileges(id, &file, how & abi::WRITE_KILL_SUIDGID != 0)?;
        let written = match appends {
            true => rustix::io::pwritev2(file, &[IoSlice::new(data)], 0, ReadWriteFlags::APPEND)?,
            false => rustix::io::pwrite(file, data, offset)?,
        };
        reply.u32s(&[written as u32, 0]);
        Ok(())
    }

    pub(crate) fn allocate(&mut self, request: &mut Request<'_>) -> Result<()> {
        let ([handle, offset, length], mode) = (request.u64s()?, request.u32()?);
        let mode = FallocateFlags::from_bits_retain(mode);
        let (id, file) = self.writable(handle)?;
        if !mode.contains(FallocateFlags::PUNCH_HOLE) {
            self.take_space(id, &file, length.saturating_add(BLOCK))?;
        }
        self.drop_privileges(id, &file, false)?;
        fs::fallocate(file, mode, offset, length)
    }

    pub(crate) fn seek(&mut self, request: &mut Request<'_>, reply: &mut Reply) -> Result<()> {
        let [handle, offset] = request.u64s()?;
        let target = match request.u32()? as i32 {
            libc::SEEK_DATA => SeekFrom::Data(offset),
            libc::SEEK_HOLE => SeekFrom::Hole(offset),
            _ => return Err(Errno::INVAL),
        };
        reply.u64s(&[fs::seek(self.readable(handle)?, target)?]);
        Ok(())
    }

    pub(crate) fn sync(&mut self, request: &mut Request<'_>) -> Result<()> {
        let (handle, flags) = (request.u64()?, request.u32()?);
        let file = match request.opcode {
            abi::op::FSYNC => self.readable(handle)?,
            _ if self.nodes.get(request.node)?.removed => return Ok(()),
            _ => {
                let (dir, how) = (self.find_directory(request.node)?.file, OFlags::CLOEXEC);
                Arc::new(fs::openat(dir, ".", how | OFlags::DIRECTORY, Mode::empty())?)
            }
        };
        if flags & abi::FSYNC_FDATASYNC != 0 { fs::fdatasync(file) } else { fs::fsync(file) }
    }
}

//! Carrying a share over to a clone of its machine.
//!
//! The stream is a format number, as four little-endian bytes, and then frames: a length of the
//! same kind and that many bytes of postcard. The first frame is the state. Each open file that
//! has no name follows, as a frame of attributes and frames of content that end with an empty one.
//!
//! Users keep these streams, so a change to any type in them needs a new format number.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::{self, AtFlags, MemfdFlags, Mode, OFlags, SeekFrom, Timespec, Timestamps};
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::abi::ROOT;
use crate::files::Handles;
use crate::host::{self, Stat};
use crate::locks::Claim;
use crate::nodes::{Node, Nodes};
use crate::settle::Seen;
use crate::{MAX_DATA, Policy, Share, sys};

const FORMAT: u32 = 1;

/// The tables are parameters so that they can be written without a copy.
#[derive(Serialize, Deserialize)]
struct State<N = HashMap<u64, Node>, H = Handles> {
    shared: bool,
    nodes: N,
    last_node: u64,
    handles: H,
    held: Vec<Claim>,
    waiting: Vec<(u64, Claim)>,
    /// The nodes whose content follows.
    nameless: Vec<u64>,
}

impl Share {
    /// Writes what [`restore`](Self::restore) needs. The machine must be frozen, and no reply
    /// queued. The share can go on being used.
    pub fn save(&mut self, output: &mut impl Write) -> io::Result<()> {
        let mut nameless = Vec::new();
        for (&id, node) in self.nodes.all.iter().filter(|(id, _)| **id != ROOT) {
            if let Some(file) = &node.file
                && self.find_by_name(node).is_err()
            {
                nameless.push((id, file));
            }
        }
        let state = State {
            shared: self.policy.shared,
            nodes: &self.nodes.all,
            last_node: self.nodes.last_id,
            handles: &self.handles,
            held: self.locks.held(),
            waiting: self.locks.waiting.clone(),
            nameless: nameless.iter().map(|(id, _)| *id).collect(),
        };
        output.write_all(&FORMAT.to_le_bytes())?;
        put(output, &state)?;
        nameless.into_iter().try_for_each(|(_, file)| put_file(output, file))
    }

    /// Goes on from a [`save`](Self::save), over the same tree or a copy of it. Replies may be
    /// queued at once. Reads no more of `input` than was saved.
    pub fn restore(root: OwnedFd, policy: Policy, input: &mut impl Read) -> io::Result<Self> {
        let format = get_number(input)?;
        if format != FORMAT {
            return Err(invalid(format!(
                "the saved share has format {format}, and this version reads only format {FORMAT}"
            )));
        }
        let state: State = get(input)?;
        let mut share = Self::new(root, policy)?;
        let kind = share.nodes.get(ROOT)?.kind();
        share.nodes = Nodes::restore(state.nodes, state.last_node);
        // The kernel settled both when it mounted the share.
        if state.shared != policy.shared || share.nodes.get(ROOT)?.kind() != kind {
            return Err(invalid("the saved share is of another kind than the one to restore"));
        }
        share.handles = state.handles;
        for handle in share.handles.all.values() {
            let node = share.nodes.get_mut(handle.node)?;
            node.handles += 1;
            node.writers += u32::from(handle.writes);
        }
        for id in state.nameless {
            share.get_file(id, input)?;
        }
        for claim in state.held {
            // Another may hold it by now, such as the machine that this is a clone of.
            let _ = share.claim(claim);
        }
        share.locks.waiting = state.waiting;
        share.begin_settling();
        Ok(share)
    }

    fn get_file(&mut self, id: u64, input: &mut impl Read) -> io::Result<()> {
        let seen: Seen = get(input)?;
        let file = File::from(sys::as_owner(seen.uid, seen.gid, || self.make_nameless(id))?);
        file.set_len(seen.size)?;
        loop {
            let (offset, data): (u64, Vec<u8>) = get(input)?;
            if data.is_empty() {
                break;
            }
            file.write_all_at(&data, offset)?;
        }
        let refused = if self.policy.on_host { crate::attributes::SET_ID } else { 0 };
        host::change_mode(&file, seen.mode & !refused)?;
        let time = Timespec { tv_sec: seen.modified.0, tv_nsec: seen.modified.1.into() };
        fs::futimens(&file, &Timestamps { last_access: time, last_modification: time })?;

        self.nodes.set_key(id, Some(Stat::of(&file)?.key()));
        let node = self.nodes.get_mut(id)?;
        node.file = Some(Arc::new(file.into()));
        // They lead to other files now.
        node.links.clone().iter().for_each(|link| self.nodes.disown(link));
        Ok(())
    }

    fn make_nameless(&self, id: u64) -> crate::Result<OwnedFd> {
        let (root, flags, mode) = (&self.root, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
        let by_name = |_| {
            let name = format!(".pinfold-unlinked-{id}");
            let file = fs::openat(root, &name, flags | OFlags::CREATE | OFlags::EXCL, mode)?;
            fs::unlinkat(root, &name, AtFlags::empty()).map(|()| file)
        };
        // Older overlays lack the first way, and a read-only root the second too.
        fs::openat(root, ".", flags | OFlags::TMPFILE, mode)
            .or_else(by_name)
            .or_else(|_: Errno| fs::memfd_create("unlinked", MemfdFlags::CLOEXEC))
    }
}

/// Leaves holes out, since a file of any size can be made of them at no cost.
fn put_file(output: &mut impl Write, file: &OwnedFd) -> io::Result<()> {
    put(output, &Seen::from(&Stat::of(file)?))?;
    let (mut buffer, mut offset) = (vec![0; MAX_DATA], 0);
    loop {
        let length = match fs::seek(file, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => 0,
            start => {
                offset = start?;
                let extent = fs::seek(file, SeekFrom::Hole(offset))?.saturating_sub(offset);
                host::read_at(file, &mut buffer[..extent.min(MAX_DATA as u64) as usize], offset)?
            }
        };
        put(output, &(offset, &buffer[..length]))?;
        if length == 0 {
            return Ok(());
        }
        offset += length as u64;
    }
}

fn put(output: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    let frame = postcard::to_stdvec(value).map_err(io::Error::other)?;
    output.write_all(&u32::try_from(frame.len()).map_err(io::Error::other)?.to_le_bytes())?;
    output.write_all(&frame)
}

fn get<T: DeserializeOwned>(input: &mut impl Read) -> io::Result<T> {
    let (length, mut frame) = (get_number(input)?, Vec::new());
    input.take(length.into()).read_to_end(&mut frame)?;
    postcard::from_bytes(&frame).map_err(|_| invalid("the saved share is damaged"))
}

fn get_number(input: &mut impl Read) -> io::Result<u32> {
    let mut bytes = [0; 4];
    input.read_exact(&mut bytes)?;
    Ok(u32::from_le_bytes(bytes))
}

fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}

//! [`record`]s with descriptors beside them, on a Unix socket.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::record;

/// The most descriptors that Linux passes in one message.
const MAX_FDS: usize = 253;

/// The descriptors of one message, in order.
pub struct Descriptors(std::vec::IntoIter<OwnedFd>);

impl Descriptors {
    /// The next one. The kernel drops those that the receiver has no room for.
    pub fn take<T: From<OwnedFd>>(&mut self) -> io::Result<T> {
        self.0.next().map(T::from).ok_or_else(|| io::Error::other("too many open files"))
    }

    /// All that are left.
    pub fn rest(self) -> Vec<OwnedFd> {
        self.0.collect()
    }
}

/// Sends one record.
pub fn send(
    mut channel: &UnixStream,
    message: &impl Serialize,
    fds: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let bytes = record::to_bytes(message);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut extras = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() {
        extras.push(SendAncillaryMessage::ScmRights(fds));
    }
    let sent = net::sendmsg(channel, &[IoSlice::new(&bytes)], &mut extras, SendFlags::NOSIGNAL)?;
    channel.write_all(&bytes[sent..])
}

/// Reads one record.
pub fn receive<T: DeserializeOwned>(channel: &UnixStream) -> io::Result<(T, Descriptors)> {
    let mut prefix = [0; 4];
    let (len, fds) = read(channel, &mut prefix)?;
    Ok((record::read(&mut prefix[..len].chain(channel))?, fds))
}

/// Reads once, and takes the descriptors that came with those bytes.
pub fn read(channel: impl AsFd, buffer: &mut [u8]) -> io::Result<(usize, Descriptors)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut extras = RecvAncillaryBuffer::new(&mut space);
    let parts = &mut [IoSliceMut::new(buffer)];
    let receive = || net::recvmsg(&channel, parts, &mut extras, RecvFlags::CMSG_CLOEXEC);
    let len = rustix::io::retry_on_intr(receive)?.bytes;
    let passed = extras.drain().filter_map(|extra| match extra {
        RecvAncillaryMessage::ScmRights(fds) => Some(fds),
        _ => None,
    });
    Ok((len, Descriptors(Vec::from_iter(passed.flatten()).into_iter())))
}

//! What the warden sends to init, in three parts so that init can start on the first.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use pinfold_native_plan::Plan;
use pinfold_wire::record;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The most descriptors that Linux passes in one message.
const MAX_FDS: usize = 253;

/// The first part, sent once the ids are mapped and the layers exist.
///
/// Its descriptors are the stream to the host and, from root only, the mounts that need root to
/// make: the disk if there is one, the root filesystem if it is a directory, and each of the plan's.
#[derive(Serialize, Deserialize)]
pub(crate) struct Files {
    pub(crate) plan: Plan,
    /// The layer of mount points and made-up files.
    pub(crate) scaffold: PathBuf,
    /// The `host` image's layer, where a snapshot's lie between the two.
    pub(crate) underlay: Option<PathBuf>,
}

/// The second part, sent once the cgroups exist. Its descriptors are the listening socket and
/// those of [`cgroup::create`](crate::warden::cgroup::create).
#[derive(Serialize, Deserialize)]
pub(crate) struct Limits;

/// The last part. Its descriptor is the network namespace.
#[derive(Serialize, Deserialize)]
pub(crate) struct Network;

/// The descriptors of one message, in order.
pub(crate) struct Descriptors(std::vec::IntoIter<OwnedFd>);

impl Descriptors {
    pub(crate) fn take<T: From<OwnedFd>>(&mut self) -> io::Result<T> {
        self.0.next().map(T::from).ok_or_else(|| io::Error::other("too many open files"))
    }
}

pub(crate) fn send(
    mut channel: &UnixStream,
    message: &impl Serialize,
    fds: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let bytes = record::to_bytes(message);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut extras = SendAncillaryBuffer::new(&mut space);
    extras.push(SendAncillaryMessage::ScmRights(fds));
    let sent = net::sendmsg(channel, &[IoSlice::new(&bytes)], &mut extras, SendFlags::NOSIGNAL)?;
    channel.write_all(&bytes[sent..])
}

pub(crate) fn receive<T: DeserializeOwned>(channel: &UnixStream) -> io::Result<(T, Descriptors)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut extras = RecvAncillaryBuffer::new(&mut space);
    let mut prefix = [0; 4];
    let len = net::recvmsg(
        channel,
        &mut [IoSliceMut::new(&mut prefix)],
        &mut extras,
        RecvFlags::CMSG_CLOEXEC,
    )?
    .bytes;
    let mut fds = Vec::new();
    for extra in extras.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = extra {
            fds.extend(received);
        }
    }
    Ok((record::read(&mut prefix[..len].chain(channel))?, Descriptors(fds.into_iter())))
}

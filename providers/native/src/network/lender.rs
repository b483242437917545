//! Asking the guest for sockets. They travel beside the bytes, so this takes a stream of its own.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use pinfold_core::{Context, Error, ErrorKind, Result};
use pinfold_wire::{Header, Hello, Kind, Reply, Request, SocketKind, decode, encode, violation};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;

const FAILURE: &str = "the link to the sandbox broke";

pub(super) struct Lender(UnixStream);

impl Lender {
    pub(super) async fn greet(mut guest: UnixStream) -> Result<Self> {
        let mut hello = Hello { instance: 0 }.encode();
        guest.write_all(&hello).await.context(FAILURE)?;
        guest.read_exact(&mut hello).await.context(FAILURE)?;
        Hello::decode(hello).map(|_| Self(guest))
    }

    pub(super) async fn borrow<const N: usize>(
        &mut self,
        kinds: [SocketKind; N],
    ) -> Result<[OwnedFd; N]> {
        let request = encode(&Request::Sockets(kinds.into()));
        let mut header = Header { len: request.len(), stream: 1, kind: Kind::Open }.encode();
        self.0.write_all(&[&header, &request[..]].concat()).await.context(FAILURE)?;
        let received = self.0.async_io(Interest::READABLE, || receive(&self.0, &mut header));
        let (len, sockets) = received.await.context(FAILURE)?;
        self.0.read_exact(&mut header[len..]).await.context(FAILURE)?;
        let mut reply = vec![0; Header::decode(header)?.len];
        self.0.read_exact(&mut reply).await.context(FAILURE)?;
        match decode(&reply)? {
            Reply::Done => sockets.try_into().map_err(|_| {
                Error::new(ErrorKind::LimitReached, "this process has too many open files")
            }),
            Reply::Failed(error) if error.kind() == ErrorKind::Protocol => Err(Error::new(
                ErrorKind::WrongState,
                "the sandbox was started by an older pinfold",
            )
            .with_hint("restart it with `pinfold stop` and `pinfold start`; its files stay")),
            Reply::Failed(error) => Err(error),
            _ => Err(violation("a reply came out of turn")),
        }
    }
}

fn receive(stream: &UnixStream, buffer: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(SocketKind::AT_ONCE))];
    let mut extras = RecvAncillaryBuffer::new(&mut space);
    let parts = &mut [IoSliceMut::new(buffer)];
    let len = net::recvmsg(stream, parts, &mut extras, RecvFlags::CMSG_CLOEXEC)?.bytes;
    let passed = extras.drain().filter_map(|extra| match extra {
        RecvAncillaryMessage::ScmRights(sockets) => Some(sockets),
        _ => None,
    });
    Ok((len, passed.flatten().collect()))
}

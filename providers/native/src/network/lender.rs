//! Asking the guest for sockets. They travel beside the bytes, so this takes a stream of its own.

use std::os::fd::OwnedFd;

use pinfold_core::{Context, Error, ErrorKind, Result, SandboxId};
use pinfold_native_plan::Call;
use pinfold_wire::{
    Header, Hello, Kind, Reply, Request, SocketKind, decode, encode, passing, violation,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;

use crate::Native;

const FAILURE: &str = "the link to the sandbox broke";

/// Whoever lives in a sandbox's network namespace.
pub(crate) enum Lender<'a> {
    Guest(UnixStream),
    Porter(&'a Native, &'a SandboxId),
}

impl Lender<'_> {
    pub(crate) async fn greet(mut guest: UnixStream) -> Result<Self> {
        let mut hello = Hello { instance: 0 }.encode();
        guest.write_all(&hello).await.context(FAILURE)?;
        guest.read_exact(&mut hello).await.context(FAILURE)?;
        Hello::decode(hello).map(|_| Self::Guest(guest))
    }

    pub(super) async fn borrow<const N: usize>(
        &mut self,
        kinds: [SocketKind; N],
    ) -> Result<[OwnedFd; N]> {
        let guest = match self {
            Self::Guest(guest) => guest,
            Self::Porter(native, id) => {
                return exactly(native.call(id, &Call::Sockets(kinds.into())).await?.0);
            }
        };
        let request = encode(&Request::Sockets(kinds.into()));
        let mut header = Header { len: request.len(), stream: 1, kind: Kind::Open }.encode();
        guest.write_all(&[&header, &request[..]].concat()).await.context(FAILURE)?;
        let received =
            (*guest).async_io(Interest::READABLE, || passing::read(&*guest, &mut header));
        let (len, sockets) = received.await.context(FAILURE)?;
        guest.read_exact(&mut header[len..]).await.context(FAILURE)?;
        let mut reply = vec![0; Header::decode(header)?.len];
        guest.read_exact(&mut reply).await.context(FAILURE)?;
        match decode(&reply)? {
            Reply::Done => exactly(sockets.rest()),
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

pub(crate) fn exactly<const N: usize>(sockets: Vec<OwnedFd>) -> Result<[OwnedFd; N]> {
    sockets
        .try_into()
        .map_err(|_| Error::new(ErrorKind::LimitReached, "this process has too many open files"))
}

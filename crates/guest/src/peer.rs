//! One host's connection.

use std::collections::BTreeMap;
use std::io::{self, BufReader, ErrorKind::WouldBlock, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use pinfold_core::Chunk;
use pinfold_wire::{Header, Hello, Kind, Reply, SocketKind, encode};
use rustix::io::Errno;
use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

/// The hosts that are connected, by number.
pub(crate) type Peers = BTreeMap<u64, Peer>;

/// A stream on some host's connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub(crate) peer: u64,
    pub(crate) stream: u32,
}

enum Expecting {
    Hello,
    Header,
    Payload(Header),
}

pub(crate) struct Peer {
    socket: BufReader<UnixStream>,
    expecting: Expecting,
    /// As long as what is expected, of which `filled` bytes have come.
    partial: Chunk,
    filled: usize,
    /// What the socket would not take yet. Output waits in its log until this is empty.
    backlog: Vec<u8>,
    /// A request that waits for a hold to end. Nothing more is read until then.
    parked: Option<(Header, Chunk)>,
    /// The job behind each open stream.
    pub(crate) streams: BTreeMap<u32, u64>,
}

impl Peer {
    pub(crate) fn greet(socket: UnixStream, instance: u64) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        // Room for a whole window, where the host's ceiling allows it, saves wake-ups.
        net::sockopt::set_socket_send_buffer_size(&socket, pinfold_wire::WINDOW)?;
        let mut peer = Self {
            socket: BufReader::with_capacity(1024, socket),
            expecting: Expecting::Hello,
            partial: Chunk::new(Hello::LEN),
            filled: 0,
            backlog: Vec::new(),
            parked: None,
            streams: BTreeMap::new(),
        };
        peer.write(&Hello { instance }.encode(), &[]);
        Ok(peer)
    }

    /// The next whole frame, if one has come. An error ends the connection.
    pub(crate) fn receive(&mut self) -> io::Result<Option<(Header, Chunk)>> {
        if self.parked.is_some() {
            return Ok(self.parked.take());
        }
        loop {
            while self.filled < self.partial.len() {
                match self.socket.read(&mut self.partial[self.filled..]) {
                    Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                    Ok(len) => self.filled += len,
                    Err(error) if error.kind() == WouldBlock => return Ok(None),
                    Err(error) => return Err(error),
                }
            }
            self.filled = 0;
            let bytes = std::mem::replace(&mut self.partial, Chunk::new(Header::LEN));
            match std::mem::replace(&mut self.expecting, Expecting::Header) {
                Expecting::Hello => {
                    Hello::decode(bytes[..].try_into().map_err(io::Error::other)?)?;
                }
                Expecting::Header => {
                    let header = Header::decode(bytes[..].try_into().map_err(io::Error::other)?)?;
                    self.partial = Chunk::new(header.len);
                    self.expecting = Expecting::Payload(header);
                }
                Expecting::Payload(header) => return Ok(Some((header, bytes))),
            }
        }
    }

    /// Has [`Peer::receive`] give this frame again.
    pub(crate) fn park(&mut self, header: Header, payload: Chunk) {
        self.parked = Some((header, payload));
    }

    pub(crate) fn is_congested(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub(crate) fn send(&mut self, stream: u32, kind: Kind, payload: &[u8]) {
        self.write(&Header { len: payload.len(), stream, kind }.encode(), payload);
    }

    /// Sends `reply`, and returns its length.
    pub(crate) fn reply(&mut self, stream: u32, reply: &Reply) -> usize {
        let payload = encode(reply);
        self.send(stream, Kind::Reply, &payload);
        payload.len()
    }

    /// Sends [`Reply::Done`] with `sockets`. A host that is behind with its reading gets none.
    pub(crate) fn pass(&mut self, stream: u32, sockets: &[OwnedFd]) {
        let payload = encode(&Reply::Done);
        let header = Header { len: payload.len(), stream, kind: Kind::Reply }.encode();
        let sockets: Vec<_> = sockets.iter().map(AsFd::as_fd).collect();
        let mut space =
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(SocketKind::AT_ONCE))];
        let mut extras = SendAncillaryBuffer::new(&mut space);
        extras.push(SendAncillaryMessage::ScmRights(&sockets));
        self.write_with(&header, &payload, &mut extras);
    }

    /// Sends a stream's final reply.
    pub(crate) fn finish(&mut self, stream: u32, reply: &Reply) {
        self.reply(stream, reply);
        self.streams.remove(&stream);
    }

    /// Sends what it can of the backlog, and says whether that cleared it.
    pub(crate) fn flush(&mut self) -> bool {
        if self.backlog.is_empty() {
            return false;
        }
        let sent = self.try_send(&self.backlog, &[], &mut SendAncillaryBuffer::default());
        self.backlog.drain(..sent);
        self.backlog.is_empty()
    }

    fn write(&mut self, head: &[u8], body: &[u8]) {
        self.write_with(head, body, &mut SendAncillaryBuffer::default());
    }

    fn write_with(&mut self, head: &[u8], body: &[u8], extras: &mut SendAncillaryBuffer) {
        let sent = if self.is_congested() { 0 } else { self.try_send(head, body, extras) };
        self.backlog.extend_from_slice(&head[sent.min(head.len())..]);
        self.backlog.extend_from_slice(&body[sent.saturating_sub(head.len())..]);
    }

    fn try_send(&self, head: &[u8], body: &[u8], extras: &mut SendAncillaryBuffer) -> usize {
        let parts = [IoSlice::new(head), IoSlice::new(body)];
        match net::sendmsg(self.socket.get_ref(), &parts, extras, SendFlags::NOSIGNAL) {
            Ok(sent) => sent,
            Err(Errno::AGAIN) => 0,
            // Bytes are lost, so the stream must end. The read side then drops this peer.
            Err(_) => {
                let _ = self.socket.get_ref().shutdown(std::net::Shutdown::Both);
                0
            }
        }
    }
}

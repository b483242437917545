//! The sandbox's traffic, repeated in the porter's network namespace.
//!
//! That has only a loopback, and the host captures it as it does a native sandbox's.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use pinfold_core::inside::NAME_SERVER;
use pinfold_tunnel::{Endpoint, Socket};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

/// Starts to connect. A refusal shows at the first read.
pub(crate) fn connect(address: SocketAddr) -> io::Result<Socket> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(Socket(socket)),
        Err(error) => Err(error.into()),
    }
}

/// The two ends of a TCP connection, both non-blocking.
pub(super) fn pair() -> io::Result<[OwnedFd; 2]> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let near = TcpStream::connect(listener.local_addr()?)?;
    let (far, from) = listener.accept()?;
    if from != near.local_addr()? {
        return Err(io::ErrorKind::ConnectionAborted.into());
    }
    for end in [&near, &far] {
        end.set_nodelay(true)?;
        end.set_nonblocking(true)?;
    }
    Ok([near.into(), far.into()])
}

/// Sends DNS queries to the gateway. While there is none, they are lost.
pub(super) struct Resolver(UdpSocket);

impl Resolver {
    pub(super) fn new() -> io::Result<Self> {
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        socket.set_nonblocking(true).map(|()| Self(socket))
    }
}

impl Endpoint for Resolver {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.as_fd())
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.recv(buffer)? {
            0 => Err(io::ErrorKind::Interrupted.into()),
            len => Ok(len),
        }
    }

    fn write(&mut self, query: &[u8]) -> io::Result<usize> {
        let _ = self.0.send_to(query, (NAME_SERVER, 53));
        Ok(query.len())
    }
}

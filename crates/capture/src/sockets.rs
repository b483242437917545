//! The sockets that redirected traffic arrives at.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use pinfold_core::inside::OWN;
use rustix::net::{
    AddressFamily, SocketFlags, SocketType, bind, getsockname, socket_with, sockopt,
};

use crate::{CONGESTION, Kernel, PORT};

const BACKLOG: i32 = 4096;
/// Ample for a loopback. The kernel would let each grow to megabytes that no cgroup of the
/// sandbox's is charged for.
const BUFFER: usize = 512 << 10;

/// Non-blocking sockets on [`PORT`].
#[derive(Debug)]
pub struct Listeners {
    /// For connections; see [`destination`].
    pub tcp: Vec<TcpListener>,
    /// For DNS. A reply must leave by the socket that got the query.
    pub udp: Vec<UdpSocket>,
}

/// Binds the listeners from inside, once the loopback is up. It makes the kernel load no module.
pub fn listeners(kernel: Kernel) -> io::Result<Listeners> {
    let (v4, any) = (IpAddr::from(Ipv4Addr::LOCALHOST), IpAddr::from(Ipv4Addr::UNSPECIFIED));
    let (mut tcp, mut udp) = match kernel {
        // Containers arrive at their bridge's address. A reply must come from where the query
        // arrived, and a wildcard socket would not choose 127.0.0.1, so that has one of its own.
        Kernel::Linux => (vec![any], vec![v4, any]),
        Kernel::Gvisor => (vec![v4], vec![v4]),
    };
    if has_v6() {
        tcp.push(Ipv6Addr::LOCALHOST.into());
        udp.push(Ipv6Addr::LOCALHOST.into());
    }
    let stream = |address| listen(blank(address, SocketType::STREAM)?, address);
    Ok(Listeners {
        tcp: tcp.into_iter().map(stream).collect::<io::Result<_>>()?,
        udp: udp.into_iter().map(datagrams).collect::<io::Result<_>>()?,
    })
}

/// Makes a blank socket listen on [`PORT`] of `address`.
pub fn listen(socket: OwnedFd, address: IpAddr) -> io::Result<TcpListener> {
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_tcp_congestion(&socket, CONGESTION)?;
    sockopt::set_socket_send_buffer_size(&socket, BUFFER)?;
    sockopt::set_socket_recv_buffer_size(&socket, BUFFER)?;
    bind(&socket, &SocketAddr::new(address, PORT))?;
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}

/// Where a redirected connection was meant to go. One made straight to our port has no such place.
pub fn destination(stream: impl AsFd) -> Option<SocketAddr> {
    let reached = SocketAddr::try_from(getsockname(&stream).ok()?).ok()?;
    let meant: SocketAddr = match reached {
        SocketAddr::V4(_) => sockopt::ip_original_dst(&stream).ok()?.into(),
        SocketAddr::V6(_) => sockopt::ipv6_original_dst(&stream).ok()?.into(),
    };
    let bent = meant.ip() != reached.ip() && !meant.ip().is_loopback();
    bent.then(|| SocketAddr::new(meant.ip(), meant.port()))
}

/// Each address that a server inside may have bound, in the order to try.
pub fn places() -> [IpAddr; 4] {
    [
        Ipv4Addr::LOCALHOST.into(),
        // Node takes `localhost` for this.
        Ipv6Addr::LOCALHOST.into(),
        // What the sandbox's own host name leads to.
        Ipv4Addr::new(127, 0, 1, 1).into(),
        OWN.into(),
    ]
}

pub(crate) fn has_v6() -> bool {
    // Where IPv6 is a module, making a socket would load it. `/proc` may be of a namespace below ours.
    ["/proc/net/if_inet6", "/proc/1/net/if_inet6"].iter().any(|it| Path::new(it).exists())
        && UdpSocket::bind((Ipv6Addr::LOCALHOST, 0)).is_ok()
}

fn datagrams(address: IpAddr) -> io::Result<UdpSocket> {
    let socket = blank(address, SocketType::DGRAM)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    bind(&socket, &SocketAddr::new(address, PORT))?;
    Ok(socket.into())
}

fn blank(address: IpAddr, kind: SocketType) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    Ok(socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?)
}

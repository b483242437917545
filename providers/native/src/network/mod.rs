//! Sockets inside a sandbox's network namespace, held and set up from outside.
//!
//! The namespace never gets a device besides its loopback. The guest passes us blank sockets, and
//! we, who own its user namespace, bend every outgoing connection to a listener among them. So
//! nothing inside has `CAP_NET_ADMIN`, and the way out closes when our process ends.

mod lender;

use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::task::Poll;

use pinfold_capture::{self as rules, PORT, destination, places};
use pinfold_core::{Capture, Context, Error, ErrorKind, Result, async_trait};
use pinfold_wire::SocketKind::{Filters, Routes, Tcp, TcpV6, Udp};
use tokio::net::{TcpListener, TcpSocket, UdpSocket};

pub(crate) use self::lender::{Lender, exactly};

pub(crate) struct Captured {
    listeners: Vec<TcpListener>,
    queries: UdpSocket,
}

pub(crate) async fn capture(mut lender: Lender<'_>) -> Result<Captured> {
    let [tcp, udp, routes] = lender.borrow([Tcp, Udp, Routes]).await?;
    let [filters] = lender.borrow([Filters]).await.map_err(no_nftables)?;
    let tcp_v6 = lender.borrow([TcpV6]).await.ok();
    let bind = || -> io::Result<Captured> {
        let mut listeners = vec![listen(tcp, Ipv4Addr::LOCALHOST.into())?];
        // The host may have turned IPv6 off.
        listeners.extend(tcp_v6.and_then(|[it]| listen(it, Ipv6Addr::LOCALHOST.into()).ok()));
        rustix::net::bind(&udp, &SocketAddr::from((Ipv4Addr::LOCALHOST, PORT)))?;
        Ok(Captured { listeners, queries: UdpSocket::from_std(udp.into())? })
    };
    let captured = bind().with_context(|| format!("cannot listen on the sandbox's port {PORT}"))?;
    rules::redirect(&filters, PORT).context("nftables refused its rules").map_err(no_nftables)?;
    rules::route(&routes, captured.listeners.len() > 1)
        .context("cannot give the sandbox an address")?;
    Ok(captured)
}

fn no_nftables(cause: Error) -> Error {
    Error::new(ErrorKind::Unavailable, "cannot give the sandbox a network")
        .with_cause(format!("{cause:#}"))
        .with_hint(
            "the kernel needs nftables: `sudo modprobe -a nf_tables nft_chain_nat nft_redir`\n\
             root needs CAP_NET_ADMIN too, which a container gets from `--cap-add NET_ADMIN`",
        )
}

fn listen(socket: OwnedFd, address: IpAddr) -> io::Result<TcpListener> {
    TcpListener::from_std(rules::listen(socket, address)?)
}

#[async_trait]
impl Capture for Captured {
    async fn accept(&self) -> Result<(std::net::TcpStream, SocketAddr)> {
        const FAILURE: &str = "cannot take a connection from the sandbox";
        let accepted = poll_fn(|context| {
            let mut polls = self.listeners.iter().map(|listener| listener.poll_accept(context));
            polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
        });
        let (stream, _) = accepted.await.context(FAILURE)?;
        let meant = destination(&stream).ok_or_else(|| Error::invalid(FAILURE))?;
        Ok((stream.into_std().context(FAILURE)?, meant))
    }

    async fn query(&self, buffer: &mut [u8]) -> Result<(usize, SocketAddr)> {
        self.queries.recv_from(buffer).await.context("cannot read the sandbox's DNS query")
    }

    fn answer(&self, reply: &[u8], sender: SocketAddr) {
        let _ = rustix::net::sendto(&self.queries, reply, rustix::net::SendFlags::empty(), &sender);
    }
}

/// Tries each address that a server inside may have bound: Node takes `localhost` for `::1`.
pub(crate) async fn dial(mut lender: Lender<'_>, port: u16) -> Result<std::net::TcpStream> {
    for address in places() {
        let [socket] = match lender.borrow([if address.is_ipv4() { Tcp } else { TcpV6 }]).await {
            Err(_) if address.is_ipv6() => continue,
            borrowed => borrowed?,
        };
        let socket = TcpSocket::from_std_stream(socket.into());
        // With no listener, a port in the kernel's own range can connect to itself.
        if let Ok(stream) = socket.connect((address, port).into()).await
            && stream.local_addr().ok() != stream.peer_addr().ok()
        {
            return stream.into_std().context("cannot connect to the sandbox");
        }
    }
    Err(Error::new(ErrorKind::NotFound, format!("nothing listens on the sandbox's port {port}")))
}

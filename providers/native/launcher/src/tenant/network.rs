//! The tenant's part in networking: it takes what the workload sends out, and dials its ports.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::{Duration, Instant};

use pinfold_capture::{Kernel, Listeners, destination, places};
use pinfold_core::Context;
use pinfold_tunnel::message::{Outward, channel};
use pinfold_tunnel::{Endpoint, FIRST_OPENED, Socket, Tunnel};
use pinfold_wire::record;

use super::NETWORK;
use super::outgoing::{Outgoing, Traffic};
use crate::porter::network::connect;

const CONNECTIONS: u32 = NETWORK;
const QUERIES: u32 = NETWORK + 1;

/// How many DNS queries may wait for an answer.
const PENDING: usize = 1024;

/// How long a restored workload's connections and queries wait for a gateway.
const GATEWAY_PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Network {
    kernel: Kernel,
    notes: UnixStream,
    listeners: Vec<TcpListener>,
    /// By channel, which is also the token that it is watched under.
    dials: BTreeMap<u32, Dial>,
    serial: u32,
    traffic: Traffic,
    /// Set in a restored copy until its own gateway is there, or for long enough that none will be.
    held_until: Rc<Cell<Option<Instant>>>,
}

/// A connection to a port that is being made, to the address with this index.
struct Dial {
    stream: TcpStream,
    port: u16,
    place: usize,
}

impl Network {
    pub(super) fn new(kernel: Kernel, notes: UnixStream) -> Self {
        Self {
            kernel,
            notes,
            listeners: Vec::new(),
            dials: BTreeMap::new(),
            serial: FIRST_OPENED,
            traffic: Traffic::default(),
            held_until: Rc::default(),
        }
    }

    /// There is none until the sandbox has a way out.
    pub(super) fn traffic(&self) -> Option<&Traffic> {
        (!self.listeners.is_empty()).then_some(&self.traffic)
    }

    pub(super) fn capture(&mut self, tunnel: &mut Tunnel) {
        const FAILURE: &str = "cannot give the sandbox a network";
        let mut begin = || -> io::Result<()> {
            if self.listeners.is_empty() {
                let Listeners { tcp, udp } = pinfold_capture::listeners(self.kernel)?;
                tcp.iter().try_for_each(|it| tunnel.watch(it, CONNECTIONS))?;
                udp.iter().try_for_each(|it| tunnel.watch(it, QUERIES))?;
                tunnel.attach(
                    channel::NAMES,
                    Ok(Names {
                        sockets: udp,
                        askers: vec![None; PENDING],
                        last: 0,
                        held_until: self.held_until.clone(),
                    }),
                );
                self.listeners = tcp;
            }
            // The kernel may want a module for this, whose file we must be free to carry.
            let (kernel, mut notes) = (self.kernel, self.notes.try_clone()?);
            let divert = move || {
                record::write(
                    &mut notes,
                    &Outward::Captured(pinfold_capture::divert(kernel).context(FAILURE)),
                )
            };
            std::thread::Builder::new().spawn(divert).map(drop)
        };
        if let failed @ Err(_) = begin().context(FAILURE) {
            tunnel.tell(&Outward::Captured(failed));
        }
        self.let_out(tunnel);
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.held_until.get()
    }

    pub(super) fn let_out(&mut self, tunnel: &mut Tunnel) {
        if self.held_until.take().is_some() {
            self.accept(tunnel);
            tunnel.poke(channel::NAMES);
        }
    }

    pub(super) fn attend(&mut self, token: u32, tunnel: &mut Tunnel) {
        match token {
            CONNECTIONS => self.accept(tunnel),
            QUERIES => tunnel.poke(channel::NAMES),
            number => self.check_dial(number, tunnel),
        }
    }

    fn accept(&mut self, tunnel: &mut Tunnel) {
        for listener in self.listeners.iter().filter(|_| self.held_until.get().is_none()) {
            while let Ok((stream, _)) = listener.accept() {
                let Some(address) = destination(&stream) else { continue };
                self.serial = self.serial.checked_add(2).unwrap_or(FIRST_OPENED);
                tunnel.tell(&Outward::Connect(self.serial, address));
                let ready = stream.set_nonblocking(true).and_then(|()| stream.set_nodelay(true));
                let socket = ready.map(|()| Socket(stream.into()));
                match self.kernel {
                    Kernel::Linux => tunnel.attach(self.serial, socket),
                    Kernel::Gvisor => {
                        let follow = |it| Outgoing::new(it, address, &self.traffic);
                        tunnel.attach(self.serial, socket.map(follow));
                    }
                }
            }
        }
    }

    pub(super) fn dial(&mut self, number: u32, port: u16, tunnel: &mut Tunnel) {
        self.dial_from(0, number, port, tunnel);
    }

    fn dial_from(&mut self, first: usize, number: u32, port: u16, tunnel: &mut Tunnel) {
        for (place, address) in places().into_iter().enumerate().skip(first) {
            if let Ok(Socket(socket)) = connect((address, port).into())
                && tunnel.watch(&socket, number).is_ok()
            {
                self.dials.insert(number, Dial { stream: socket.into(), port, place });
                return;
            }
        }
        tunnel.tell(&Outward::Dialled(number, false));
    }

    fn check_dial(&mut self, number: u32, tunnel: &mut Tunnel) {
        let Some(dial) = self.dials.remove(&number) else { return };
        match (dial.stream.take_error(), dial.stream.peer_addr()) {
            (Ok(None), Err(_)) => drop(self.dials.insert(number, dial)),
            // With no listener, a port in the kernel's own range can connect to itself.
            (Ok(None), Ok(peer)) if dial.stream.local_addr().ok() != Some(peer) => {
                tunnel.unwatch(&dial.stream);
                tunnel.tell(&Outward::Dialled(number, true));
                let socket = Socket(dial.stream.into());
                match self.kernel == Kernel::Gvisor && !peer.ip().is_loopback() {
                    true => tunnel.attach(number, Ok(Outgoing::new(socket, peer, &self.traffic))),
                    false => tunnel.attach(number, Ok(socket)),
                }
            }
            _ => self.dial_from(dial.place + 1, number, dial.port, tunnel),
        }
    }

    /// This is a copy, whose workload is about to run on as if its network had never gone.
    pub(super) fn restored(&mut self) {
        // They were for another porter.
        self.dials.clear();
        if !self.listeners.is_empty() {
            self.held_until.set(Some(Instant::now() + GATEWAY_PATIENCE));
            // gVisor saves no route or rule. If this fails, so does the capture that follows.
            let _ = (self.kernel == Kernel::Gvisor).then(|| pinfold_capture::divert(self.kernel));
        }
    }
}

/// All DNS queries share one channel, so each gets an id of ours that says who asked.
struct Names {
    sockets: Vec<UdpSocket>,
    /// The socket, the sender and the sender's own id.
    askers: Vec<Option<(usize, SocketAddr, [u8; 2])>>,
    last: u16,
    held_until: Rc<Cell<Option<Instant>>>,
}

impl Endpoint for Names {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        for (index, socket) in
            self.sockets.iter().enumerate().filter(|_| self.held_until.get().is_none())
        {
            match socket.recv_from(buffer) {
                Ok((len @ 2.., sender)) => {
                    self.last = self.last.wrapping_add(1);
                    self.askers[usize::from(self.last) % PENDING] =
                        Some((index, sender, [buffer[0], buffer[1]]));
                    buffer[..2].copy_from_slice(&self.last.to_be_bytes());
                    return Ok(len);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                _ => return Err(io::ErrorKind::Interrupted.into()),
            }
        }
        Err(io::ErrorKind::WouldBlock.into())
    }

    fn write(&mut self, answer: &[u8]) -> io::Result<usize> {
        if let Some((id, rest)) = answer.split_first_chunk()
            && let Some((index, sender, own)) =
                self.askers[usize::from(u16::from_be_bytes(*id)) % PENDING].take()
        {
            let _ = self.sockets[index].send_to(&[&own, rest].concat(), sender);
        }
        Ok(answer.len())
    }
}

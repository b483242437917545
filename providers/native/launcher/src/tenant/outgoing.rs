//! Connections in gVisor that leave its loopback's own addresses.
//!
//! Older releases cannot restore one even in `TIME_WAIT`, where `/proc` no longer shows it. So we
//! avoid that state where nobody could tell, and otherwise remember when it will be over.

use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use pinfold_tunnel::{Endpoint, Socket};

use super::sockets;

const TIME_WAIT: Duration = Duration::from_secs(61);

/// When the last good end was. Each open connection holds a reference.
#[derive(Default)]
pub(super) struct Traffic(Rc<Cell<Option<Instant>>>);

impl Traffic {
    /// Whether the kernel has forgotten every connection.
    pub(super) fn is_over(&self) -> bool {
        Rc::strong_count(&self.0) == 1 && self.0.get().is_none_or(|it| it.elapsed() > TIME_WAIT)
    }
}

pub(super) struct Outgoing {
    socket: Socket,
    /// Whom the workload takes us for.
    peer: SocketAddr,
    traffic: Traffic,
    has_heard_end: bool,
    has_sent_end: bool,
}

impl Outgoing {
    pub(super) fn new(socket: Socket, peer: SocketAddr, traffic: &Traffic) -> Self {
        let traffic = Traffic(traffic.0.clone());
        Self { socket, peer, traffic, has_heard_end: false, has_sent_end: false }
    }

    /// Whether the workload has closed its end, and not only stopped writing to it.
    fn is_abandoned(&self) -> bool {
        // A dial's other end has that address as its own.
        let is_ours = |it: &sockets::Entry| it.peer == self.peer || it.own == self.peer;
        self.has_heard_end
            && sockets::streams()
                .is_ok_and(|all| !all.iter().any(|it| it.has_ended() && is_ours(it)))
    }
}

impl Endpoint for Outgoing {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.socket.fd()
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.socket.read(buffer).inspect(|len| self.has_heard_end |= *len == 0)
    }

    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.socket.write(data)
    }

    fn finish(&mut self) {
        if !self.is_abandoned() {
            self.socket.finish();
            self.has_sent_end = true;
        }
    }

    fn abort(&mut self) {
        self.socket.abort();
    }
}

impl Drop for Outgoing {
    fn drop(&mut self) {
        match self.has_sent_end {
            true => self.traffic.0.set(Some(Instant::now())),
            // A reset leaves nothing behind at either end.
            false => self.socket.abort(),
        }
    }
}

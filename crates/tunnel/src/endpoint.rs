use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::net::{self, SendFlags, Shutdown, sockopt};

/// One side of a channel. No call may wait. What one read gives, the far side gets in one write,
/// so messages keep their bounds.
pub trait Endpoint {
    /// What tells when to try again after `WouldBlock`. Without one, it is read after each write.
    fn fd(&self) -> Option<BorrowedFd<'_>>;

    /// Fills the start of `buffer`. 0 is the end.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize>;

    /// Takes some of `data`.
    fn write(&mut self, data: &[u8]) -> io::Result<usize>;

    /// Nothing more will be written.
    fn finish(&mut self) {}

    /// It is about to be dropped, and its peer must not take that for a good end.
    fn abort(&mut self) {}
}

/// A non-blocking stream socket.
pub struct Socket(pub OwnedFd);

impl Endpoint for Socket {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.as_fd())
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::io::read(&self.0, buffer)?)
    }

    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        Ok(net::send(&self.0, data, SendFlags::NOSIGNAL)?)
    }

    fn finish(&mut self) {
        let _ = net::shutdown(&self.0, Shutdown::Write);
    }

    fn abort(&mut self) {
        let _ = sockopt::set_socket_linger(&self.0, Some(Duration::ZERO));
    }
}

/// A non-blocking file that deals in whole messages, and where the refusal of one spoils no other.
pub struct Device(pub File);

impl Endpoint for Device {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.as_fd())
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }

    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let _ = self.0.write(data);
        Ok(data.len())
    }
}

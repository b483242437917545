//! As much of QEMU's control protocol as it takes to give a few fixed orders.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

const LONGEST_LINE: u64 = 4096;
/// A machine can cause events, but not so many between an order and its answer.
const MOST_LINES: usize = 10_000;

pub(super) struct Qmp(BufReader<UnixStream>);

impl Qmp {
    /// Sends the first order, which QEMU answers once it has built the machine.
    pub(super) fn begin(mut stream: UnixStream, patience: Duration) -> io::Result<Self> {
        stream.set_read_timeout(Some(patience))?;
        stream.write_all(b"{\"execute\":\"qmp_capabilities\"}\n")?;
        // Nothing is read ahead, so that the socket says when there is more.
        Ok(Self(BufReader::with_capacity(1, stream)))
    }

    /// Reads one line, and says whether it was the answer.
    pub(super) fn read_line(&mut self) -> io::Result<bool> {
        let mut line = String::new();
        match (&mut self.0).take(LONGEST_LINE).read_line(&mut line)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ if line.starts_with("{\"error\"") => Err(io::Error::other(line.trim())),
            _ => Ok(line.starts_with("{\"return\"")),
        }
    }

    /// `arguments` are the members of a JSON object.
    pub(super) fn order(&mut self, name: &str, arguments: &str) -> io::Result<()> {
        let order = format!("{{\"execute\":\"{name}\",\"arguments\":{{{arguments}}}}}\n");
        self.0.get_mut().write_all(order.as_bytes())?;
        for _ in 0..MOST_LINES {
            if self.read_line()? {
                return Ok(());
            }
        }
        Err(io::ErrorKind::TimedOut.into())
    }
}

impl AsFd for Qmp {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.get_ref().as_fd()
    }
}

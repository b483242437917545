//! Moving one direction's bytes from socket to socket, by reference to their pages.

use std::cell::RefCell;
use std::io::{self, ErrorKind::WouldBlock};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::io::Errno;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::task::coop::consume_budget;

use crate::relay::Fault;

const PIPE_SIZE: usize = 512 << 10;
/// A connection that is not read keeps its pipe, and the kernel allows a user 64 MiB of them.
/// Past this many, bytes are copied instead.
const MAX_PIPES: usize = 32;
const MAX_SPARE: usize = 2;
const COPY_SIZE: usize = 32 << 10;
/// How much one connection moves before the others get a turn.
const TURN: usize = 2 << 20;

static PIPES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// For each thread, so that a fork of this process, which starts threads of its own, shares none.
    static SPARE_PIPES: RefCell<Vec<Pipe>> = RefCell::default();
}

/// A connection has one only while bytes are on their way.
struct Pipe(OwnedFd, OwnedFd);

impl Pipe {
    fn take() -> Option<Self> {
        SPARE_PIPES.with_borrow_mut(Vec::pop).or_else(|| {
            (PIPES.load(Relaxed) < MAX_PIPES).then_some(())?;
            let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
            let _ = fcntl_setpipe_size(&writer, PIPE_SIZE);
            PIPES.fetch_add(1, Relaxed);
            Some(Self(reader, writer))
        })
    }

    /// It must be empty.
    fn give_back(self) {
        SPARE_PIPES
            .with_borrow_mut(|spare| spare.extend((spare.len() < MAX_SPARE).then_some(self)));
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        PIPES.fetch_sub(1, Relaxed);
    }
}

/// Moves `limit` bytes, or fewer if `from` ends, and returns how many are missing.
pub(crate) async fn pump(from: &TcpStream, to: &TcpStream, mut limit: u64) -> Result<u64, Fault> {
    let mut turn = 0;
    while limit > 0 {
        from.readable().await.map_err(|_| Fault::Source)?;
        let most = limit.min(TURN as u64) as usize;
        let moved = match splice_some(from, to, most).await? {
            // Splicing stops for good at TCP's urgent byte, which only a plain read gets past.
            0 => copy_some(from, to, most).await?,
            len => Some(len),
        };
        match moved {
            Some(0) => break,
            Some(len) => (limit, turn) = (limit - len as u64, turn + len),
            None => {}
        }
        if turn >= TURN {
            turn = 0;
            tokio::task::yield_now().await;
        }
    }
    Ok(limit)
}

/// Moves all that `from` sends.
pub(crate) async fn pump_all(from: &TcpStream, to: &TcpStream) -> Result<(), Fault> {
    pump(from, to, u64::MAX).await.map(drop)
}

async fn splice_some(from: &TcpStream, to: &TcpStream, most: usize) -> Result<usize, Fault> {
    let Some(pipe) = Pipe::take() else { return Ok(0) };
    let len = match splice(from, None, &pipe.1, None, most, SpliceFlags::NONBLOCK) {
        Err(Errno::AGAIN) => 0,
        filled => filled.map_err(|_| Fault::Source)?,
    };
    let mut held = len;
    while held > 0 {
        let drain = || Ok(splice(&pipe.0, None, to, None, held, SpliceFlags::NONBLOCK)?);
        held -= to.async_io(Interest::WRITABLE, drain).await.map_err(Fault::of_sink)?;
    }
    pipe.give_back();
    Ok(len)
}

/// Nothing if there is nothing to read yet, and 0 at the end.
async fn copy_some(from: &TcpStream, to: &TcpStream, most: usize) -> Result<Option<usize>, Fault> {
    let mut buffer = Vec::with_capacity(most.min(COPY_SIZE));
    match from.try_read_buf(&mut bytes::BufMut::limit(&mut buffer, most)) {
        Ok(len) => send(to, &buffer).await.map(|()| Some(len)),
        Err(error) if error.kind() == WouldBlock => Ok(None),
        Err(_) => Err(Fault::Source),
    }
}

pub(crate) async fn send(to: &TcpStream, mut bytes: &[u8]) -> Result<(), Fault> {
    while !bytes.is_empty() {
        // Or a sender of tiny pieces would never let another connection have the thread.
        consume_budget().await;
        let written: io::Result<usize> = to.writable().await.and_then(|()| to.try_write(bytes));
        match written {
            Ok(len) => bytes = &bytes[len..],
            Err(error) if error.kind() == WouldBlock => {}
            Err(error) => return Err(Fault::of_sink(error)),
        }
    }
    Ok(())
}

#[cfg(test)]
pub(crate) mod tests {
    use rustix::net::SendFlags;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    pub(crate) async fn pair() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        near.set_nodelay(true).unwrap();
        (near, listener.accept().await.unwrap().0)
    }

    #[tokio::test]
    async fn bytes_pass_an_urgent_one_with_a_pipe_and_without() {
        for is_starved in [false, true] {
            let _taken = Vec::from_iter(std::iter::from_fn(|| Pipe::take().filter(|_| is_starved)));
            let ((mut sender, from), (to, mut receiver)) = (pair().await, pair().await);
            sender.write_all(b"before ").await.unwrap();
            rustix::net::send(&sender, b"!", SendFlags::OOB).unwrap();
            sender.write_all(b"after").await.unwrap();
            drop(sender);
            assert_eq!(pump(&from, &to, 10).await.unwrap(), 0);
            send(&to, b"|").await.unwrap();
            pump_all(&from, &to).await.unwrap();
            drop(to);
            let mut received = String::new();
            receiver.read_to_string(&mut received).await.unwrap();
            assert_eq!(received, "before aft|er");
        }
    }
}

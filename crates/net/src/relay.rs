//! Moving bytes between two sockets without copying them, and ending as the two ends did.

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::time::Duration;

use rustix::net::{Shutdown, shutdown, sockopt};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep};

use crate::policy::Denial;
use crate::sys;

const PIPE_SIZE: usize = 512 << 10;
/// How much one connection moves before the others get a turn.
const TURN: usize = 2 << 20;
/// How long the last bytes before a reset may take to be read.
const LAST_WORDS: Duration = Duration::from_secs(30);

/// Why one direction stopped before its end.
#[derive(Debug)]
pub(crate) enum Fault {
    /// Its sender broke off.
    Source,
    /// Its receiver broke off, and may have said why in the other direction.
    Sink,
    /// It asked for this host, and may not.
    Denied(String, Denial),
}

/// Sends without delay, and notices a peer that has vanished.
pub(crate) fn tune(socket: &TcpStream) {
    let _ = socket.set_nodelay(true);
    let _ = sockopt::set_socket_keepalive(socket, true);
    let _ = sockopt::set_tcp_keepidle(socket, Duration::from_secs(60));
    let _ = sockopt::set_tcp_keepintvl(socket, Duration::from_secs(15));
}

/// Chooses whether closing `socket` resets it. While it does, even our death cannot make a stream
/// that was cut short look whole.
pub(crate) fn reset_on_close(socket: &TcpStream, resets: bool) {
    let _ = sockopt::set_socket_linger(socket, resets.then_some(Duration::ZERO));
}

/// An empty pipe. A connection has one only while bytes are on their way.
struct Pipe(OwnedFd, OwnedFd);

thread_local! {
    static SPARE_PIPES: RefCell<Vec<Pipe>> = RefCell::default();
}

impl Pipe {
    fn take() -> io::Result<Self> {
        SPARE_PIPES.with_borrow_mut(Vec::pop).map(Ok).unwrap_or_else(|| {
            let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
            let _ = fcntl_setpipe_size(&writer, PIPE_SIZE);
            Ok(Self(reader, writer))
        })
    }

    fn give_back(self) {
        SPARE_PIPES.with_borrow_mut(|spare| spare.extend((spare.len() < 4).then_some(self)));
    }
}

/// Moves `limit` bytes, or fewer if `from` ends, and returns how many are missing.
pub(crate) async fn pump(from: &TcpStream, to: &TcpStream, mut limit: u64) -> Result<u64, Fault> {
    let mut turn = 0;
    while limit > 0 {
        from.readable().await.map_err(|_| Fault::Source)?;
        let (pipe, most) = (Pipe::take().map_err(|_| Fault::Source)?, limit.min(TURN as u64));
        let fill = || Ok(splice(from, None, &pipe.1, None, most as usize, SpliceFlags::NONBLOCK)?);
        let mut held = match from.try_io(Interest::READABLE, fill) {
            Ok(0) => {
                pipe.give_back();
                break;
            }
            Ok(len) => len,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
            Err(_) => return Err(Fault::Source),
        };
        (limit, turn) = (limit - held as u64, turn + held);
        while held > 0 {
            let drain = || Ok(splice(&pipe.0, None, to, None, held, SpliceFlags::NONBLOCK)?);
            held -= to.async_io(Interest::WRITABLE, drain).await.map_err(|_| Fault::Sink)?;
        }
        pipe.give_back();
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

/// Runs the two directions, from `near` and from `far`. Each half-closes on its own, and a reset
/// is passed on after the bytes that came before it.
pub(crate) async fn join(
    near: &TcpStream,
    far: &TcpStream,
    outward: impl Future<Output = Result<(), Fault>>,
    inward: impl Future<Output = Result<(), Fault>>,
) -> Result<(), Fault> {
    [near, far].iter().for_each(|socket| reset_on_close(socket, true));
    let (mut outward, mut inward) =
        (pin!(then_close(outward, far)), pin!(then_close(inward, near)));
    let ended = tokio::select! {
        first = &mut outward => finish(first, near, inward).await,
        first = &mut inward => finish(first, far, outward).await,
    };
    match ended {
        Ok(()) => [near, far].iter().for_each(|socket| reset_on_close(socket, false)),
        Err(Fault::Denied(..)) => {}
        Err(_) => _ = tokio::join!(deliver(near), deliver(far)),
    }
    ended
}

async fn then_close(
    work: impl Future<Output = Result<(), Fault>>,
    to: &TcpStream,
) -> Result<(), Fault> {
    work.await?;
    shutdown(to, Shutdown::Write).map_err(|_| Fault::Sink)
}

/// Sees the second direction out, after the first, which came from `source`, has ended.
async fn finish(
    first: Result<(), Fault>,
    source: &TcpStream,
    second: impl Future<Output = Result<(), Fault>>,
) -> Result<(), Fault> {
    match first {
        Ok(()) => tokio::select! {
            biased;
            ended = second => ended,
            _ = source.ready(Interest::ERROR) => Err(Fault::Sink),
        },
        Err(Fault::Sink) => second.await.and(first),
        Err(_) => first,
    }
}

/// Waits until a live peer has all that was sent, which a reset would throw away.
async fn deliver(socket: &TcpStream) {
    let began = Instant::now();
    while socket.peer_addr().is_ok()
        && sys::unacknowledged(socket) > 0
        && began.elapsed() < LAST_WORDS
    {
        sleep((began.elapsed() / 4).max(Duration::from_millis(1))).await;
    }
}

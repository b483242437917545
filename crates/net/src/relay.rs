//! The two directions of a connection, and ending it as its two ends did.

use std::io;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustix::net::{Shutdown, shutdown, sockopt};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep};

use crate::policy::Denial;
use crate::sys;

/// How long the last bytes before a reset may take to be read.
const LAST_WORDS: Duration = Duration::from_secs(30);

/// Why one direction stopped before its end.
#[derive(Debug)]
pub(crate) enum Fault {
    /// Its sender broke off.
    Source,
    /// Its receiver broke off, and may have said why in the other direction.
    Sink {
        /// Whether it did so without ending what it sent. The other direction is not told that.
        was_cut: bool,
    },
    /// It asked for this host, and may not.
    Denied(String, Denial),
}

impl Fault {
    pub(crate) fn of_sink(error: io::Error) -> Self {
        Self::Sink { was_cut: error.kind() != io::ErrorKind::BrokenPipe }
    }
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

/// Runs the two directions, from `near` and from `far`. Each half-closes on its own, and a reset
/// is passed on after the bytes that came before it.
pub(crate) async fn join(
    near: &TcpStream,
    far: &TcpStream,
    outward: impl Future<Output = Result<(), Fault>>,
    inward: impl Future<Output = Result<(), Fault>>,
) -> Result<(), Fault> {
    [near, far].iter().for_each(|socket| reset_on_close(socket, true));
    let is_cut = AtomicBool::new(false);
    let mut outward = pin!(then_close(outward, far, &is_cut));
    let mut inward = pin!(then_close(inward, near, &is_cut));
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
    is_cut: &AtomicBool,
) -> Result<(), Fault> {
    let ended = work.await;
    if is_cut.fetch_or(matches!(ended, Err(Fault::Sink { was_cut: true })), Relaxed) {
        return ended.and(Err(Fault::Source));
    }
    ended.and_then(|()| shutdown(to, Shutdown::Write).map_err(|_| Fault::Sink { was_cut: false }))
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
            _ = source.ready(Interest::ERROR) => Err(Fault::Sink { was_cut: true }),
        },
        Err(Fault::Sink { .. }) => second.await.and(first),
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

//! Standard files, each on a thread of its own.
//!
//! They are shared with other programs, so they cannot be made non-blocking, and a stalled one
//! must not keep us from handling a signal.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use futures_util::stream;
use pinfold::{ByteStream, Bytes, Channel, Chunk, Context};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, spawn_blocking};

const IN_FLIGHT: usize = 4;

/// Another program may have left the file non-blocking.
fn patiently<T>(
    fd: BorrowedFd<'_>,
    ready: PollFlags,
    mut act: impl FnMut() -> rustix::io::Result<T>,
) -> io::Result<T> {
    loop {
        match act() {
            Err(Errno::AGAIN | Errno::INTR) => _ = poll(&mut [PollFd::new(&fd, ready)], None),
            done => return Ok(done?),
        }
    }
}

/// Lets a pipe that carries much move it in fewer, larger steps. Any other file is left alone.
fn widen_when_busy(fd: BorrowedFd<'_>, moved: &mut usize, len: usize) {
    const WIDE: usize = 1 << 20;
    if *moved < WIDE && *moved + len >= WIDE {
        #[cfg(target_os = "linux")]
        let _ = rustix::pipe::fcntl_setpipe_size(fd, WIDE);
    }
    *moved = moved.saturating_add(len);
}

pub(crate) fn input() -> ByteStream {
    let (sender, mut receiver) = mpsc::channel(IN_FLIGHT);
    spawn_blocking(move || {
        let (stdin, mut moved) = (rustix::stdio::stdin(), 0);
        loop {
            let mut chunk = Chunk::new(Chunk::SIZE);
            let read =
                match patiently(stdin, PollFlags::IN, || rustix::io::read(stdin, &mut *chunk)) {
                    Ok(0) => return,
                    read => read.map(|len| chunk.freeze(len)).context("cannot read standard input"),
                };
            widen_when_busy(stdin, &mut moved, read.as_ref().map_or(0, Bytes::len));
            let failed = read.is_err();
            if sender.blocking_send(read).is_err() || failed {
                return;
            }
        }
    });
    Box::pin(stream::poll_fn(move |context| receiver.poll_recv(context)))
}

pub(crate) fn write_all(fd: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[patiently(fd.as_fd(), PollFlags::OUT, || rustix::io::write(&fd, bytes))?..];
    }
    Ok(())
}

type Writer = (mpsc::Sender<(Channel, Bytes)>, JoinHandle<io::Result<()>>);

/// Standard output and error, in the order given. Its thread starts with the first byte.
#[derive(Default)]
pub(crate) struct Outputs(Option<Writer>);

impl Outputs {
    pub(crate) async fn write(&mut self, channel: Channel, bytes: Bytes) -> io::Result<()> {
        let (sender, _) = self.0.get_or_insert_with(|| {
            let (sender, mut receiver) = mpsc::channel::<(Channel, Bytes)>(IN_FLIGHT);
            let writing = move || {
                std::iter::from_fn(|| receiver.blocking_recv()).try_for_each(|(channel, bytes)| {
                    match channel {
                        Channel::Stdout => write_all(rustix::stdio::stdout(), &bytes),
                        Channel::Stderr => write_all(rustix::stdio::stderr(), &bytes),
                    }
                })
            };
            (sender, spawn_blocking(writing))
        });
        match sender.send((channel, bytes)).await {
            Ok(()) => Ok(()),
            Err(_) => self.flush().await,
        }
    }

    pub(crate) async fn flush(&mut self) -> io::Result<()> {
        let Some((sender, thread)) = self.0.take() else { return Ok(()) };
        drop(sender);
        thread.await?
    }
}

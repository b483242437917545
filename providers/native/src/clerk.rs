//! Sending the launcher on an errand among the stored files. Every call here blocks.

use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Child;
use std::sync::Arc;

use pinfold_core::{Bytes, Chunk, Context, Error, ErrorKind, Result};
use pinfold_native_plan::{Errand, Ids, Order, Tag, Task};
use pinfold_tree::BUFFER;
use pinfold_wire::{decode, record};

use crate::home::Home;
use crate::{diagnose, launcher};

/// Where clerks work, and with which ids.
#[derive(Clone)]
pub(crate) struct Office {
    pub(crate) home: Arc<Home>,
    pub(crate) ids: Ids,
}

/// A clerk at work. Dropping this ends it.
pub(crate) struct Clerk {
    child: Child,
    socket: BufReader<UnixStream>,
}

/// Runs `work` on a thread. Dropping the future does not stop it.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.context("the work was cut short")?
}

impl Office {
    pub(crate) fn order(&self, task: Task) -> Order {
        Order::Errand(Box::new(Errand {
            home: self.home.path().into(),
            ids: self.ids.clone(),
            task,
        }))
    }

    pub(crate) fn start(&self, task: Task) -> Result<Clerk> {
        let launcher = self.home.launcher();
        let start = || -> io::Result<Clerk> {
            let (socket, theirs) = UnixStream::pair()?;
            let child = launcher::spawn(&launcher, None, theirs.into())?;
            let mut clerk = Clerk { child, socket: BufReader::new(socket) };
            record::write(clerk.socket.get_mut(), &self.order(task)).map(|()| clerk)
        };
        start().with_context(|| format!("cannot start `{}`", launcher.display()))
    }

    /// Has a task done, and returns the answer.
    pub(crate) fn run(&self, task: Task) -> Result<Vec<u8>> {
        self.start(task)?.answer()
    }

    /// Gives a new directory to the root of the sandboxes.
    pub(crate) fn hand_over(&self, dir: &Path) -> io::Result<()> {
        let owner = matches!(self.ids, Ids::Root).then_some(pinfold_native_plan::ROOT_BASE);
        std::os::unix::fs::chown(dir, owner, owner)
    }
}

impl Clerk {
    /// Sends all of `input` after the order. If the clerk gives up first, its answer says why.
    pub(crate) fn feed(&mut self, mut input: impl Read) -> io::Result<()> {
        let (socket, mut buffer) = (self.socket.get_mut(), Chunk::new(BUFFER));
        let _ = rustix::net::sockopt::set_socket_send_buffer_size(&*socket, pinfold_wire::WINDOW);
        while let len @ 1.. = input.read(&mut buffer)? {
            if socket.write_all(&buffer[..len]).is_err() {
                return self.failure();
            }
        }
        socket.shutdown(Shutdown::Write)
    }

    fn failure(&mut self) -> io::Result<()> {
        self.answer()?;
        Err(io::ErrorKind::BrokenPipe.into())
    }

    /// The next frame, until the errand has ended well.
    pub(crate) fn next(&mut self) -> Result<Option<(Tag, Bytes)>> {
        let mut read = || -> io::Result<(Tag, Bytes)> {
            let mut header = [0; 5];
            self.socket.read_exact(&mut header)?;
            let [tag, len @ ..] = header;
            let (tag, len) = (Tag::ALL.get(usize::from(tag)), u32::from_le_bytes(len) as usize);
            let tag = *tag.filter(|_| len <= Chunk::SIZE).ok_or(io::ErrorKind::InvalidData)?;
            let mut chunk = Chunk::new(len);
            self.socket.read_exact(&mut chunk).map(|()| (tag, chunk.freeze(len)))
        };
        let lost = |cause| {
            Error::new(ErrorKind::Io, "the process that works on stored files died")
                .with_cause(cause)
        };
        match read().map_err(lost)? {
            (Tag::End, result) => {
                decode::<Result<()>>(&result)?.map(|()| None).map_err(diagnose::explain)
            }
            frame => Ok(Some(frame)),
        }
    }

    pub(crate) fn answer(&mut self) -> Result<Vec<u8>> {
        let mut answer = Vec::new();
        while let Some((_, bytes)) = self.next()? {
            answer.extend_from_slice(&bytes);
        }
        Ok(answer)
    }
}

impl Drop for Clerk {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

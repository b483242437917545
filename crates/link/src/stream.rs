//! The two ends that the host holds of one stream.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use pinfold_core::{Channel, Input, Result, async_trait};
use pinfold_wire::{Kind, MAX_DATA, Reply, WINDOW, cost, decode};
use tokio::sync::Semaphore;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::out_of_turn;
use crate::session::Session;

/// What a stream shares with the task that moves frames.
pub(crate) struct StreamState {
    /// What we may still send. Closed when the stream or the link ends.
    pub(crate) window: Semaphore,
    unread: AtomicUsize,
}

impl StreamState {
    pub(crate) fn new() -> Self {
        Self { window: Semaphore::new(WINDOW), unread: AtomicUsize::new(0) }
    }

    pub(crate) fn add_unread(&self, cost: usize) -> usize {
        self.unread.fetch_add(cost, Relaxed) + cost
    }
}

/// Leaves the stream when both ends are gone.
struct Handle {
    session: Session,
    id: u32,
    state: Arc<StreamState>,
    /// Whether the guest has sent its final reply, and so forgotten the stream.
    finished: AtomicBool,
    /// Whether any input, or its end, was sent.
    fed: AtomicBool,
}

impl Handle {
    fn send(&self, kind: Kind, payload: Bytes) {
        self.fed.fetch_or(matches!(kind, Kind::Data | Kind::End), Relaxed);
        if !self.finished.load(Relaxed) {
            self.session.send(self.id, kind, payload);
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.send(Kind::Close, Bytes::new());
        self.session.forget(self.id);
    }
}

pub(crate) fn pair(
    session: Session,
    id: u32,
    state: Arc<StreamState>,
    incoming: UnboundedReceiver<(Kind, Bytes)>,
) -> (Sender, Receiver) {
    let handle = Arc::new(Handle { session, id, state, finished: false.into(), fed: false.into() });
    (Sender(handle.clone()), Receiver { handle, incoming, owed: 0 })
}

pub(crate) struct Sender(Arc<Handle>);

impl Sender {
    fn check_link(&self) -> Result<()> {
        match self.0.session.is_broken() && !self.0.finished.load(Relaxed) {
            true => Err(self.0.session.failure()),
            false => Ok(()),
        }
    }
}

#[async_trait]
impl Input for Sender {
    async fn write(&mut self, mut bytes: Bytes) -> Result<()> {
        while !bytes.is_empty() {
            let chunk = bytes.split_to(bytes.len().min(MAX_DATA));
            match self.0.state.window.acquire_many(cost(chunk.len()) as u32).await {
                Ok(taken) => taken.forget(),
                Err(_) => return self.check_link(),
            }
            self.0.send(Kind::Data, chunk);
        }
        Ok(())
    }

    async fn close(&mut self) -> Result<()> {
        self.0.send(Kind::End, Bytes::new());
        self.check_link()
    }
}

pub(crate) enum Incoming {
    Data(Channel, Bytes),
    Reply(Reply),
}

pub(crate) struct Receiver {
    handle: Arc<Handle>,
    incoming: UnboundedReceiver<(Kind, Bytes)>,
    /// Window that the caller has consumed and we have not yet given back.
    owed: usize,
}

impl Receiver {
    pub(crate) fn was_fed(&self) -> bool {
        self.handle.fed.load(Relaxed)
    }

    /// The next frame. [`Reply::Failed`] comes out as the error that it holds.
    pub(crate) async fn next(&mut self) -> Result<Incoming> {
        let handle = &*self.handle;
        let (kind, payload) = self.incoming.recv().await.ok_or_else(|| handle.session.failure())?;
        handle.state.unread.fetch_sub(cost(payload.len()), Relaxed);
        self.owed += cost(payload.len());
        if self.owed >= WINDOW / 4 {
            let credit = std::mem::take(&mut self.owed) as u32;
            handle.send(Kind::Credit, credit.to_le_bytes().to_vec().into());
        }
        let reply = match kind {
            Kind::Data => return Ok(Incoming::Data(Channel::Stdout, payload)),
            Kind::Stderr => return Ok(Incoming::Data(Channel::Stderr, payload)),
            _ => decode(&payload)?,
        };
        if !matches!(reply, Reply::Attached { .. } | Reply::Gap(_)) {
            handle.finished.store(true, Relaxed);
            handle.state.window.close();
        }
        match reply {
            Reply::Failed(error) => Err(error),
            reply => Ok(Incoming::Reply(reply)),
        }
    }

    /// The next frame, which must be a reply.
    pub(crate) async fn reply(&mut self) -> Result<Reply> {
        match self.next().await? {
            Incoming::Reply(reply) => Ok(reply),
            Incoming::Data(..) => Err(out_of_turn()),
        }
    }

    /// The next bytes of a file operation, or `None` once it has succeeded.
    pub(crate) async fn bytes(&mut self) -> Result<Option<Bytes>> {
        match self.next().await? {
            Incoming::Data(_, bytes) => Ok(Some(bytes)),
            Incoming::Reply(Reply::Done) => Ok(None),
            Incoming::Reply(_) => Err(out_of_turn()),
        }
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        if Arc::strong_count(&self.handle) > 1 {
            self.handle.send(Kind::Mute, Bytes::new());
        }
    }
}

//! The host's side of the link to pinfold's guest.
//!
//! A launcher starts the guest behind some boundary and knows how to [`Dial`] it. [`Link`] turns
//! that into a [`Connection`](pinfold_core::Connection), the same for every launcher. The guest
//! may be hostile: all that it sends is bounded and checked.

mod commands;
mod connection;
mod files;
mod session;
mod stream;

use std::sync::{Arc, Mutex, PoisonError};

use pinfold_core::{Activity, Error, Result, Stats, async_trait};
use pinfold_wire::{Reply, Request, violation};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::session::Session;

/// The two directions of a byte stream to a guest.
pub struct Transport {
    /// What the guest writes.
    pub reader: Box<dyn AsyncRead + Send + Unpin>,
    /// What the guest reads.
    pub writer: Box<dyn AsyncWrite + Send + Unpin>,
}

/// A way to reach one sandbox's guest, as often as needed.
#[async_trait]
pub trait Dial: Send + Sync + 'static {
    /// Opens a new stream. Any error but `Disconnected` means that the guest is no longer there.
    async fn dial(&self) -> Result<Transport>;
}

/// A connection to a guest, which dials again when its stream breaks.
#[derive(Clone)]
pub struct Link(Arc<Inner>);

struct Inner {
    dial: Box<dyn Dial>,
    session: Mutex<Session>,
}

impl Link {
    /// Connects by dialling.
    pub async fn connect(dial: impl Dial) -> Result<Self> {
        let transport = dial.dial().await?;
        Self::over(transport, dial).await
    }

    /// Connects over a stream that is already open.
    pub async fn over(transport: Transport, dial: impl Dial) -> Result<Self> {
        let session = Mutex::new(Session::start(transport).await?);
        Ok(Self(Arc::new(Inner { dial: Box::new(dial), session })))
    }

    /// Freezes the workload.
    pub async fn pause(&self) -> Result<()> {
        self.order(&Request::Pause).await
    }

    /// Thaws the workload.
    pub async fn resume(&self) -> Result<()> {
        self.order(&Request::Resume).await
    }

    /// Freezes the workload until this link is dropped, or its process dies.
    pub async fn hold(&self) -> Result<()> {
        self.order(&Request::Hold).await
    }

    /// Kills the workload and ends the guest.
    pub async fn shut_down(&self) -> Result<()> {
        self.order(&Request::Shutdown).await
    }

    /// Whether the workload is frozen.
    pub async fn is_paused(&self) -> Result<bool> {
        match self.call(&Request::Status).await? {
            Reply::Status { paused } => Ok(paused),
            _ => Err(out_of_turn()),
        }
    }

    /// What the workload is using.
    pub async fn stats(&self) -> Result<Stats> {
        match self.call(&Request::Stats).await? {
            Reply::Stats(stats) => Ok(stats),
            _ => Err(out_of_turn()),
        }
    }

    /// The signs of life.
    pub async fn activity(&self) -> Result<Activity> {
        match self.call(&Request::Activity).await? {
            Reply::Activity(activity) => Ok(activity),
            _ => Err(out_of_turn()),
        }
    }

    /// How many packets have found no route since this was last asked.
    pub async fn unrouted(&self) -> Result<u64> {
        match self.call(&Request::Unrouted).await? {
            Reply::Unrouted(count) => Ok(count),
            _ => Err(out_of_turn()),
        }
    }

    async fn session(&self) -> Result<Session> {
        let current = || self.0.session.lock().unwrap_or_else(PoisonError::into_inner);
        let known = current().clone();
        if !known.is_broken() {
            return Ok(known);
        }
        // No lock is held while dialling: a reader may be set aside halfway and never polled again.
        let fresh = Session::start(self.0.dial.dial().await?).await?;
        let mut session = current();
        if session.is_broken() {
            *session = fresh;
        }
        Ok(session.clone())
    }

    async fn call(&self, request: &Request) -> Result<Reply> {
        self.session().await?.open(request)?.1.reply().await
    }

    async fn order(&self, request: &Request) -> Result<()> {
        match self.call(request).await? {
            Reply::Done => Ok(()),
            _ => Err(out_of_turn()),
        }
    }
}

fn out_of_turn() -> Error {
    violation("a reply came out of turn")
}

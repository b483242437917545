//! One byte stream to a guest, shared by many streams.

use std::collections::HashMap;
use std::io::{self, IoSlice};
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use futures_util::future::{Either, select};
use pinfold_core::{Chunk, Error, ErrorKind, Result};
use pinfold_wire::{Header, Hello, Kind, MAX_PAYLOAD, Request, WINDOW, cost, encode, violation};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use crate::Transport;
use crate::stream::{Receiver, Sender, StreamState, pair};

/// The guest may start its last data frame and its final reply with one byte of window left.
const MAX_UNREAD: usize = WINDOW + 2 * MAX_PAYLOAD;

type Outgoing = (Header, Bytes);

/// A handle on the task that moves frames. The task ends when the last handle is dropped.
#[derive(Clone)]
pub(crate) struct Session {
    pub(crate) instance: u64,
    /// Bounded in effect, by the windows of the streams.
    outbox: UnboundedSender<Outgoing>,
    table: Arc<Mutex<Table>>,
}

#[derive(Default)]
struct Table {
    streams: HashMap<u32, Route>,
    opened: u32,
    failure: Option<Error>,
}

struct Route {
    inbox: UnboundedSender<(Kind, Bytes)>,
    state: Arc<StreamState>,
    /// The window that the guest may give back: only what has left our queue, or a guest that
    /// reads nothing could make that grow without end.
    in_flight: usize,
}

fn lock(table: &Mutex<Table>) -> MutexGuard<'_, Table> {
    table.lock().unwrap_or_else(PoisonError::into_inner)
}

fn disconnected(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Disconnected, "the link to the sandbox broke").with_cause(cause)
}

impl Session {
    pub(crate) async fn start(Transport { reader, mut writer }: Transport) -> Result<Self> {
        let mut reader = BufReader::with_capacity(4096, reader);
        let mut hello = [0; Hello::LEN];
        writer.write_all(&Hello { instance: 0 }.encode()).await.map_err(disconnected)?;
        writer.flush().await.map_err(disconnected)?;
        reader.read_exact(&mut hello).await.map_err(disconnected)?;
        let Hello { instance } = Hello::decode(hello)?;

        let (outbox, outgoing) = mpsc::unbounded_channel();
        let table = Arc::<Mutex<Table>>::default();
        let mut pump = Pump { table: table.clone(), failure: disconnected("its runtime ended") };
        tokio::spawn(async move { pump.run(reader, writer, outgoing).await });
        Ok(Self { instance, outbox, table })
    }

    pub(crate) fn is_broken(&self) -> bool {
        lock(&self.table).failure.is_some()
    }

    /// Why a stream ended without its final reply.
    pub(crate) fn failure(&self) -> Error {
        lock(&self.table).failure.clone().unwrap_or_else(|| disconnected("the stream was closed"))
    }

    pub(crate) fn open(&self, request: &Request) -> Result<(Sender, Receiver)> {
        let payload = encode(request);
        if payload.len() > MAX_PAYLOAD {
            return Err(Error::new(ErrorKind::LimitReached, "the request is larger than 4 MiB"));
        }
        let (inbox, incoming) = mpsc::unbounded_channel();
        let state = Arc::new(StreamState::new());
        let mut table = lock(&self.table);
        if let Some(failure) = &table.failure {
            return Err(failure.clone());
        }
        let id = loop {
            table.opened = table.opened.wrapping_add(2);
            if !table.streams.contains_key(&(table.opened | 1)) {
                break table.opened | 1;
            }
        };
        table.streams.insert(id, Route { inbox, state: state.clone(), in_flight: 0 });
        drop(table);
        self.send(id, Kind::Open, payload.into());
        Ok(pair(self.clone(), id, state, incoming))
    }

    /// Queues a frame. If the link is broken, the stream's next wait reports it.
    pub(crate) fn send(&self, stream: u32, kind: Kind, payload: Bytes) {
        let _ = self.outbox.send((Header { len: payload.len(), stream, kind }, payload));
    }

    pub(crate) fn forget(&self, stream: u32) {
        lock(&self.table).streams.remove(&stream);
    }
}

/// Moves frames, and fails every stream when it stops, however that happens.
struct Pump {
    table: Arc<Mutex<Table>>,
    failure: Error,
}

impl Pump {
    async fn run(
        &mut self,
        reader: impl AsyncRead + Unpin,
        writer: impl AsyncWrite + Unpin,
        outgoing: UnboundedReceiver<Outgoing>,
    ) {
        let reading = pin!(read_frames(reader, &self.table));
        let ended = match select(pin!(write_frames(writer, outgoing, &self.table)), reading).await {
            Either::Left((Ok(()), _)) => return,
            // What the guest sent before it stopped reading is still to be delivered.
            Either::Left((Err(_), reading)) => reading.await,
            Either::Right((ended, _)) => ended,
        };
        let Err(failure) = ended;
        self.failure = failure;
    }
}

impl Drop for Pump {
    fn drop(&mut self) {
        let mut table = lock(&self.table);
        table.failure = Some(self.failure.clone());
        table.streams.drain().for_each(|(_, route)| route.state.window.close());
    }
}

async fn write_frames(
    mut writer: impl AsyncWrite + Unpin,
    mut outgoing: UnboundedReceiver<Outgoing>,
    table: &Mutex<Table>,
) -> io::Result<()> {
    let mut batch = Vec::<Outgoing>::new();
    while outgoing.recv_many(&mut batch, 32).await > 0 {
        for (header, _) in batch.iter().filter(|(header, _)| header.kind == Kind::Data) {
            if let Some(route) = lock(table).streams.get_mut(&header.stream) {
                route.in_flight += cost(header.len);
            }
        }
        let headers: Vec<_> = batch.iter().map(|(header, _)| header.encode()).collect();
        let mut slices: Vec<IoSlice<'_>> = headers
            .iter()
            .zip(&batch)
            .flat_map(|(header, (_, payload))| [IoSlice::new(header), IoSlice::new(payload)])
            .collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            match writer.write_vectored(rest).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => IoSlice::advance_slices(&mut rest, written),
            }
        }
        writer.flush().await?;
        batch.clear();
    }
    Ok(())
}

async fn read_frames(
    mut reader: impl AsyncRead + Unpin,
    table: &Mutex<Table>,
) -> Result<std::convert::Infallible> {
    loop {
        let mut header = [0; Header::LEN];
        reader.read_exact(&mut header).await.map_err(disconnected)?;
        let Header { len, stream, kind } = Header::decode(header)?;
        let mut payload = Chunk::new(len);
        reader.read_exact(&mut payload).await.map_err(disconnected)?;
        // A stream that we left may still have frames on their way.
        let mut table = lock(table);
        let Some(Route { inbox, state, in_flight }) = table.streams.get_mut(&stream) else {
            continue;
        };
        match (kind, &payload[..]) {
            (Kind::Credit, &[a, b, c, d]) => {
                let credit = u32::from_le_bytes([a, b, c, d]) as usize;
                let excess = || violation("it gave back more window than was used");
                *in_flight = in_flight.checked_sub(credit).ok_or_else(excess)?;
                state.window.add_permits(credit);
            }
            (Kind::Reply | Kind::Data | Kind::Stderr, _) => {
                if state.add_unread(cost(len)) > MAX_UNREAD {
                    return Err(violation("it sent past its window"));
                }
                let _ = inbox.send((kind, payload.freeze(len)));
            }
            _ => return Err(violation(format_args!("it sent a {kind:?} frame"))),
        }
    }
}

//! The three shapes of a file operation: bytes in, bytes out and records out.

use std::pin::pin;

use bytes::{Buf, BytesMut};
use futures_util::future::{Either, select};
use futures_util::{TryStreamExt, stream};
use pinfold_core::{ByteStream, Input, Result, Stream};
use pinfold_wire::{FileOp, Reply, Request, record, violation};
use serde::de::DeserializeOwned;

use crate::stream::Receiver;
use crate::{Link, out_of_turn};

impl Link {
    /// Starts `op`, and waits for its first bytes so that a wrong path fails here.
    pub(crate) async fn download(&self, op: FileOp) -> Result<ByteStream> {
        let (_, mut receiver) = self.session().await?.open(&Request::File(op))?;
        let Some(first) = receiver.bytes().await? else { return Ok(Box::pin(stream::empty())) };
        let next = |(first, mut receiver): (Option<_>, Receiver)| async move {
            let bytes = match first {
                None => receiver.bytes().await?,
                first => first,
            };
            Ok(bytes.map(|bytes| (bytes, (None, receiver))))
        };
        Ok(Box::pin(stream::try_unfold((Some(first), receiver), next)))
    }

    pub(crate) async fn upload(&self, op: FileOp, mut content: ByteStream) -> Result<()> {
        let (mut sender, mut receiver) = self.session().await?.open(&Request::File(op))?;
        let sending = async {
            while let Some(bytes) = content.try_next().await? {
                sender.write(bytes).await?;
            }
            sender.close().await
        };
        // The guest may refuse at any point, and then nothing more should be sent.
        let reply = match select(pin!(receiver.reply()), pin!(sending)).await {
            Either::Left((reply, _)) => reply?,
            Either::Right((sent, reply)) => {
                sent?;
                reply.await?
            }
        };
        if reply == Reply::Done { Ok(()) } else { Err(out_of_turn()) }
    }

    pub(crate) async fn records(&self, op: FileOp) -> Result<Records> {
        Ok(Records { bytes: self.download(op).await?, buffer: BytesMut::new() })
    }
}

pub(crate) struct Records {
    bytes: ByteStream,
    buffer: BytesMut,
}

impl Records {
    async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        loop {
            if let Some((record, len)) = record::peek(&self.buffer)? {
                self.buffer.advance(len);
                return Ok(Some(record));
            }
            match self.bytes.try_next().await? {
                Some(bytes) => self.buffer.extend_from_slice(&bytes),
                None if self.buffer.is_empty() => return Ok(None),
                None => return Err(violation("a record was cut short")),
            }
        }
    }

    pub(crate) async fn expect<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.next().await?.ok_or_else(|| violation("a record is missing"))
    }

    pub(crate) fn into_stream<T: DeserializeOwned + Send + 'static>(self) -> Stream<T> {
        Box::pin(stream::try_unfold(self, |mut records| async {
            Ok(records.next().await?.map(|record| (record, records)))
        }))
    }
}

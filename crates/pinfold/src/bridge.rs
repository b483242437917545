//! Between streams and the threads that work on the host's files.

use std::io::{self, BufRead, BufWriter, Read, Write};

use futures_util::future::join;
use futures_util::{StreamExt, stream};
use pinfold_core::{ByteStream, Bytes, Chunk, Error, ErrorKind, Result};
use pinfold_tree::BUFFER;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

/// How many chunks may wait between a stream and a thread.
const IN_FLIGHT: usize = 4;

/// Runs `work` on a thread. Dropping the future does not stop it.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let cut_short = |cause| Error::new(ErrorKind::Io, "the work was cut short").with_cause(cause);
    spawn_blocking(work).await.map_err(cut_short)?
}

/// What `work` writes, on a thread. Its error ends the stream; one before its first bytes is
/// returned here.
pub(crate) async fn produce(
    work: impl FnOnce(&mut BufWriter<ChunkWriter>) -> Result<()> + Send + 'static,
) -> Result<ByteStream> {
    let (sender, mut receiver) = mpsc::channel(IN_FLIGHT);
    spawn_blocking(move || {
        let mut writer = BufWriter::with_capacity(BUFFER, ChunkWriter(sender.clone()));
        work(&mut writer).err().map(|error| sender.blocking_send(Err(error)));
    });
    let first = receiver.recv().await.transpose()?;
    let rest = stream::poll_fn(move |context| receiver.poll_recv(context));
    Ok(Box::pin(stream::iter(first.map(Ok)).chain(rest)))
}

/// Has `work` read `bytes` on a thread.
pub(crate) async fn consume<T: Send + 'static>(
    mut bytes: ByteStream,
    work: impl FnOnce(&mut ChunkReader) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel(IN_FLIGHT);
    let working = blocking(move || work(&mut ChunkReader { receiver, chunk: Bytes::new() }));
    let forwarding = async move {
        while let Some(chunk) = bytes.next().await
            && sender.send(chunk).await.is_ok()
        {}
    };
    join(forwarding, working).await.1
}

pub(crate) struct ChunkWriter(mpsc::Sender<Result<Bytes>>);

impl Write for ChunkWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = bytes.len().min(Chunk::SIZE);
        let mut chunk = Chunk::new(len);
        chunk.copy_from_slice(&bytes[..len]);
        let sent = self.0.blocking_send(Ok(chunk.freeze(len)));
        sent.map(|()| len).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) struct ChunkReader {
    receiver: mpsc::Receiver<Result<Bytes>>,
    chunk: Bytes,
}

impl ChunkReader {
    /// The rest, without a copy.
    pub(crate) fn chunks(&mut self) -> impl Iterator<Item = Result<Bytes>> {
        let first = std::mem::take(&mut self.chunk);
        [Ok(first)].into_iter().chain(std::iter::from_fn(|| self.receiver.blocking_recv()))
    }
}

impl Read for ChunkReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(buffer)?;
        self.consume(len);
        Ok(len)
    }
}

impl BufRead for ChunkReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.chunk.is_empty()
            && let Some(chunk) = self.receiver.blocking_recv()
        {
            self.chunk = chunk?;
        }
        Ok(&self.chunk)
    }

    fn consume(&mut self, len: usize) {
        self.chunk = self.chunk.slice(len..);
    }
}

//! A sandbox's files. All of this acts as the sandbox's user, in the sandbox's own view, and takes
//! relative paths from its working directory.

use std::io::{self, BufRead, BufWriter, Read, Write};
use std::path::Path;

use futures_util::future::join;
use futures_util::{StreamExt, TryStreamExt, stream};
use pinfold_core::{
    ByteStream, Bytes, Change, Chunk, Error, ErrorKind, Feature, FileInfo, Result, Stream,
};
use pinfold_tree::{ArchiveWriter, BUFFER, Extractor, read_archive, walk};
use tokio::sync::mpsc;
use tokio::task::{JoinError, spawn_blocking};

use crate::Sandbox;

/// The sandbox decides how long a file or a listing is, so what we hold in memory has a limit.
const MAX_READ: usize = 1 << 30;
const MAX_LIST: usize = 1_000_000;

/// How many chunks may wait between the link and the thread that works on the host's files.
const IN_FLIGHT: usize = 4;

impl Sandbox {
    /// Reads a file of up to 1 GiB into memory.
    pub async fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let (mut chunks, mut content) = (self.read_stream(&path).await?, Vec::new());
        while let Some(chunk) = chunks.try_next().await? {
            if content.len() + chunk.len() > MAX_READ {
                return Err(too_large(path.as_ref(), "1 GiB", "read_stream"));
            }
            content.extend_from_slice(&chunk);
        }
        Ok(content)
    }

    /// Reads a file of any size.
    pub async fn read_stream(&self, path: impl AsRef<Path>) -> Result<ByteStream> {
        self.shared.connection().await?.read(path.as_ref()).await
    }

    /// Replaces or makes a file, and makes its parents.
    pub async fn write(&self, path: impl AsRef<Path>, content: impl Into<Bytes>) -> Result<()> {
        self.write_stream(path, Box::pin(stream::iter([Ok(content.into())]))).await
    }

    /// Like [`Sandbox::write`]. If `content` fails or the future is dropped, the old file stays.
    pub async fn write_stream(&self, path: impl AsRef<Path>, content: ByteStream) -> Result<()> {
        self.shared.connection().await?.write(path.as_ref(), content).await
    }

    /// Describes a path, without following a final link.
    pub async fn stat(&self, path: impl AsRef<Path>) -> Result<FileInfo> {
        self.shared.connection().await?.stat(path.as_ref()).await
    }

    /// Describes up to a million entries of a directory, by name.
    pub async fn list(&self, path: impl AsRef<Path>) -> Result<Vec<FileInfo>> {
        let mut entries: Vec<FileInfo> =
            self.list_stream(&path).await?.take(MAX_LIST + 1).try_collect().await?;
        if entries.len() > MAX_LIST {
            return Err(too_large(path.as_ref(), "a million entries", "list_stream"));
        }
        entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(entries)
    }

    /// Describes the entries of a directory of any size, in no set order.
    pub async fn list_stream(&self, path: impl AsRef<Path>) -> Result<Stream<FileInfo>> {
        self.shared.connection().await?.list(path.as_ref()).await
    }

    /// Makes a directory and its parents. One that exists is no error.
    pub async fn make_dir(&self, path: impl AsRef<Path>) -> Result<()> {
        self.shared.connection().await?.make_dir(path.as_ref()).await
    }

    /// Moves a file or tree to exactly `to`, across mounts too.
    pub async fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        self.shared.connection().await?.rename(from.as_ref(), to.as_ref()).await
    }

    /// Copies a file or tree, within the sandbox, to exactly `to`.
    pub async fn copy(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        self.shared.connection().await?.copy(from.as_ref(), to.as_ref()).await
    }

    /// Removes a file, a link or an empty directory.
    pub async fn remove(&self, path: impl AsRef<Path>) -> Result<()> {
        self.shared.connection().await?.remove(path.as_ref(), false).await
    }

    /// Removes a file or a whole tree.
    pub async fn remove_all(&self, path: impl AsRef<Path>) -> Result<()> {
        self.shared.connection().await?.remove(path.as_ref(), true).await
    }

    /// Reports every change under a directory from the moment that this returns.
    pub async fn watch(&self, path: impl AsRef<Path>, recursive: bool) -> Result<Stream<Change>> {
        self.shared.require([Feature::Watch])?;
        self.shared.connection().await?.watch(path.as_ref(), recursive).await
    }

    /// Reads a file or tree as a tar archive whose first entry, `.`, is `path` itself.
    pub async fn read_tree(&self, path: impl AsRef<Path>) -> Result<ByteStream> {
        self.shared.connection().await?.read_tree(path.as_ref()).await
    }

    /// Unpacks an archive like those of [`Sandbox::read_tree`] at exactly `path`.
    pub async fn write_tree(&self, path: impl AsRef<Path>, archive: ByteStream) -> Result<()> {
        self.shared.connection().await?.write_tree(path.as_ref(), archive).await
    }

    /// Copies a file or tree from the host to exactly `guest`, merging directories.
    pub async fn upload(&self, host: impl AsRef<Path>, guest: impl AsRef<Path>) -> Result<()> {
        let (sender, mut receiver) = mpsc::channel(IN_FLIGHT);
        let host = host.as_ref().to_owned();
        let packing = spawn_blocking(move || {
            let mut archive =
                ArchiveWriter(BufWriter::with_capacity(BUFFER, ChunkWriter(sender.clone())));
            // In the stream, so that the sandbox sees no complete archive.
            walk(&host, &mut archive).err().map(|error| sender.blocking_send(Err(error)));
        });
        // Nothing is made inside until the host's side has proved readable.
        let first = receiver.recv().await.transpose()?;
        let rest = stream::poll_fn(move |context| receiver.poll_recv(context));
        self.write_tree(guest, Box::pin(stream::iter(first.map(Ok)).chain(rest))).await?;
        packing.await.map_err(thread_failed)
    }

    /// Copies a file or tree from the sandbox to exactly `host`, merging directories.
    ///
    /// Nothing is written outside `host`, no link is followed, and no file becomes set-id.
    pub async fn download(&self, guest: impl AsRef<Path>, host: impl AsRef<Path>) -> Result<()> {
        let mut extractor = Extractor::new(host.as_ref())?;
        let mut archive = self.read_tree(guest).await?;
        let (sender, receiver) = mpsc::channel(IN_FLIGHT);
        let unpacking = spawn_blocking(move || {
            read_archive(&mut ChunkReader { receiver, chunk: Bytes::new() }, &mut extractor)
        });
        let forwarding = async move {
            while let Some(chunk) = archive.next().await
                && sender.send(chunk).await.is_ok()
            {}
        };
        join(forwarding, unpacking).await.1.map_err(thread_failed)?
    }
}

fn too_large(path: &Path, limit: &str, instead: &str) -> Error {
    Error::new(ErrorKind::LimitReached, format!("`{}` is larger than {limit}", path.display()))
        .with_hint(format!("use `{instead}`"))
}

fn thread_failed(cause: JoinError) -> Error {
    Error::new(ErrorKind::Io, "the copy was cut short").with_cause(cause)
}

struct ChunkWriter(mpsc::Sender<Result<Bytes>>);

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

struct ChunkReader {
    receiver: mpsc::Receiver<Result<Bytes>>,
    chunk: Bytes,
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

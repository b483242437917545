//! A sandbox's files. All of this acts as the sandbox's user, in the sandbox's own view, and takes
//! relative paths from its working directory.

use std::path::Path;

use futures_util::{StreamExt, TryStreamExt, stream};
use pinfold_core::{
    ByteStream, Bytes, Change, Error, ErrorKind, Feature, FileInfo, Result, Stream,
};
use pinfold_tree::{ArchiveWriter, Extractor, read_archive, walk};

use crate::Sandbox;
use crate::bridge::{consume, produce};

/// The sandbox decides how long a file or a listing is, so what we hold in memory has a limit.
const MAX_READ: usize = 1 << 30;
const MAX_LIST: usize = 1_000_000;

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
        let host = host.as_ref().to_owned();
        // Nothing is made inside until the host's side has proved readable.
        let archive = produce(move |output| walk(&host, &mut ArchiveWriter(output))).await?;
        self.write_tree(guest, archive).await
    }

    /// Copies a file or tree from the sandbox to exactly `host`, merging directories.
    ///
    /// Nothing is written outside `host`, no link is followed, and no file becomes set-id.
    pub async fn download(&self, guest: impl AsRef<Path>, host: impl AsRef<Path>) -> Result<()> {
        let mut extractor = Extractor::new(host.as_ref())?;
        let archive = self.read_tree(guest).await?;
        consume(archive, move |input| read_archive(input, &mut extractor)).await
    }
}

fn too_large(path: &Path, limit: &str, instead: &str) -> Error {
    Error::new(ErrorKind::LimitReached, format!("`{}` is larger than {limit}", path.display()))
        .with_hint(format!("use `{instead}`"))
}

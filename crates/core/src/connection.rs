use std::path::Path;
use std::pin::Pin;

use async_trait::async_trait;
use bytes::Bytes;

use crate::{
    Change, Command, CommandId, CommandInfo, Control, Error, ErrorKind, Event, FileInfo, Import,
    Result,
};

/// A stream that ends after its first error. Dropping it cancels the work behind it.
pub type Stream<T> = Pin<Box<dyn futures_core::Stream<Item = Result<T>> + Send>>;

/// The content of a file or an archive.
pub type ByteStream = Stream<Bytes>;

/// A command's standard input.
#[async_trait]
pub trait Input: Send + Sync {
    /// Sends `bytes`, waiting while the command is behind. What it will never read is discarded.
    async fn write(&mut self, bytes: Bytes) -> Result<()>;

    /// Ends the input. Dropping this handle instead leaves it open for the next attachment.
    async fn close(&mut self) -> Result<()>;
}

/// One reader's hold on a command.
pub struct Attachment {
    /// The command's log, up to and including [`Event::Ended`].
    pub events: Stream<Event>,
    /// The command's input, while that is open.
    pub input: Option<Box<dyn Input>>,
    /// Whether its program ran. If not, the events say why.
    pub started: bool,
}

/// The way into one running sandbox.
///
/// File operations act as the sandbox's user, in the sandbox's own view, and take relative paths
/// from its working directory.
#[async_trait]
pub trait Connection: Send + Sync {
    /// Starts `command` under `id`, and returns once its program is running or has failed to start.
    ///
    /// A known `id` starts nothing: with the same command this attaches at offset 0, and with
    /// another it is a conflict.
    async fn spawn(&self, id: &CommandId, command: &Command) -> Result<Attachment>;

    /// Follows a command's log from `offset`. Needs [`Feature::Attach`](crate::Feature::Attach).
    async fn attach(&self, id: &CommandId, offset: u64) -> Result<Attachment>;

    /// Signals, kills or resizes a command. A kill returns once the tree is gone.
    async fn control(&self, id: &CommandId, control: Control) -> Result<()>;

    /// The commands that the sandbox remembers, oldest first.
    async fn commands(&self) -> Result<Vec<CommandInfo>>;

    /// Describes `path`, without following a final link.
    async fn stat(&self, path: &Path) -> Result<FileInfo>;

    /// Describes the entries of a directory, in no set order.
    async fn list(&self, path: &Path) -> Result<Stream<FileInfo>>;

    /// Makes a directory and its parents. One that exists is no error.
    async fn make_dir(&self, path: &Path) -> Result<()>;

    /// Moves a file or tree to exactly `to`, across mounts too.
    async fn rename(&self, from: &Path, to: &Path) -> Result<()>;

    /// Copies a file or tree to exactly `to`.
    async fn copy(&self, from: &Path, to: &Path) -> Result<()>;

    /// Removes a file, link or empty directory; with `recursive`, any tree.
    async fn remove(&self, path: &Path, recursive: bool) -> Result<()>;

    /// Reads a file.
    async fn read(&self, path: &Path) -> Result<ByteStream>;

    /// Replaces or makes a file, and makes its parents. If `content` fails, the old file stays.
    async fn write(&self, path: &Path, content: ByteStream) -> Result<()>;

    /// Reads a file or tree as a tar archive whose first entry, `.`, is `path` itself.
    async fn read_tree(&self, path: &Path) -> Result<ByteStream>;

    /// Unpacks such an archive at exactly `path`, merging directories and replacing files.
    async fn write_tree(&self, path: &Path, archive: ByteStream) -> Result<()>;

    /// Like [`Connection::read_tree`], but as root, and with owners, set-id bits, hard links and
    /// file capabilities. Mounts below `path` are left out.
    /// Needs [`Feature::Snapshot`](crate::Feature::Snapshot).
    async fn export(&self, _path: &Path) -> Result<ByteStream> {
        Err(Error::new(ErrorKind::Unsupported, "this provider cannot export files"))
    }

    /// Unpacks any tar archive into the directory `path`, as root, keeping all that
    /// [`Connection::export`] carries. Needs [`Feature::Snapshot`](crate::Feature::Snapshot).
    async fn import(&self, _path: &Path, _archive: ByteStream, _how: Import) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "this provider cannot import files"))
    }

    /// Reports every change under a directory from the moment that this call returns.
    /// Needs [`Feature::Watch`](crate::Feature::Watch).
    async fn watch(&self, path: &Path, recursive: bool) -> Result<Stream<Change>>;
}

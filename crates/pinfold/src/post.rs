//! Messages between pinfold's own processes: lines of JSON, over sockets in private directories.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

const MAX_MESSAGE: u64 = 16 << 20;

pub(crate) struct Line(BufReader<UnixStream>);

/// A socket's path is limited to 107 bytes, whatever the length of ours.
pub(crate) fn short_path(dir: &File, name: &str) -> PathBuf {
    format!("/proc/self/fd/{}/{name}", dir.as_raw_fd()).into()
}

/// Listens in place of any socket of this name, which is never missing meanwhile.
pub(crate) fn listen(dir: &File, name: &str) -> io::Result<UnixListener> {
    let draft = short_path(dir, "draft.sock");
    let _ = fs::remove_file(&draft);
    let listener = UnixListener::bind(&draft)?;
    fs::rename(draft, short_path(dir, name)).map(|()| listener)
}

impl Line {
    /// Secrets pass through here, so the other end must be this same user.
    pub(crate) fn new(stream: UnixStream) -> io::Result<Self> {
        match stream.peer_cred()?.uid() == rustix::process::geteuid().as_raw() {
            true => Ok(Self(BufReader::with_capacity(1024, stream))),
            false => Err(io::Error::new(io::ErrorKind::PermissionDenied, "it is another user's")),
        }
    }

    pub(crate) async fn connect(dir: &Path, name: &str) -> io::Result<Self> {
        let dir = File::open(dir)?;
        Self::new(UnixStream::connect(short_path(&dir, name)).await?)
    }

    pub(crate) async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.0.write_all(&line).await
    }

    pub(crate) async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = Vec::new();
        (&mut self.0).take(MAX_MESSAGE).read_until(b'\n', &mut line).await?;
        // Without the parser's words, which may quote a secret.
        serde_json::from_slice(&line).map_err(|_| io::ErrorKind::UnexpectedEof.into())
    }

    pub(crate) async fn call<T: DeserializeOwned>(
        &mut self,
        message: &impl Serialize,
    ) -> io::Result<T> {
        self.send(message).await?;
        self.receive().await
    }
}

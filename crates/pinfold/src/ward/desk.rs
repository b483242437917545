//! What is stored about a sandbox's network, ports and deadlines. No secret is among it.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use pinfold_core::{Context, Egress, Error, ErrorKind, Lifetime, Result, SandboxInfo};
use pinfold_net::{Authority, Opening, Upstream};
use pinfold_tree::Staged;
use serde::{Deserialize, Serialize};

const STATE: &str = "state.json";
const KEY: &str = pinfold_core::HEIRLOOMS[1];
const FORMAT: u32 = 1;

/// What has changed since the sandbox's spec was written.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct State {
    format: u32,
    pub(crate) egress: Option<Egress>,
    /// Without it there is no gateway, which might otherwise go round the company's proxy.
    pub(crate) upstream: Option<Upstream>,
    pub(crate) namespace: Option<u64>,
    pub(crate) deadline_ms: Option<u64>,
    /// Until then it does not count as idle.
    pub(crate) awake_until_ms: u64,
    pub(crate) timed_out: Option<String>,
    pub(crate) ports: Vec<Opening>,
}

impl State {
    pub(crate) fn exists(desk: &Path) -> bool {
        desk.join(STATE).exists()
    }

    pub(crate) fn read(desk: &Path) -> Result<Self> {
        const FAILURE: &str = "cannot read the sandbox's network and deadlines";
        match fs::read(desk.join(STATE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            read => Self::decode(&read.context(FAILURE)?).context(FAILURE),
        }
    }

    fn decode(bytes: &[u8]) -> io::Result<Self> {
        match serde_json::from_slice::<serde_json::Value>(bytes)?["format"].as_u64() {
            Some(1) => Ok(serde_json::from_slice(bytes)?),
            other => Err(Error::new(
                ErrorKind::Unsupported,
                format!("the sandbox's network is stored in format {}", other.unwrap_or(0)),
            )
            .with_hint("use the newer pinfold that made it")
            .into()),
        }
    }

    pub(crate) fn deadline_ms(&self, info: &SandboxInfo) -> Option<u64> {
        self.deadline_ms.or(info.spec.ttl_ms.map(|ttl| info.created_ms.saturating_add(ttl)))
    }
}

/// The sole right to a sandbox's desk, which ends with this process.
pub(super) struct Desk {
    pub(super) path: PathBuf,
    pub(super) dir: File,
    is_durable: bool,
}

impl Desk {
    /// Nothing, if another ward has it.
    pub(super) fn claim(path: PathBuf, lifetime: Lifetime) -> Result<Option<Self>> {
        let claim = || -> io::Result<Option<File>> {
            match DirBuilder::new().mode(0o700).create(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                made => made?,
            }
            let dir = File::open(&path)?;
            match dir.try_lock() {
                Err(TryLockError::WouldBlock) => Ok(None),
                locked => Ok(Some(locked.map(|()| dir)?)),
            }
        };
        let dir = claim().with_context(|| format!("cannot use `{}`", path.display()))?;
        Ok(dir.map(|dir| Self { path, dir, is_durable: lifetime == Lifetime::Detached }))
    }

    /// False once its sandbox has been removed, even if another has taken the id.
    pub(super) fn is_in_place(&self) -> bool {
        matches!((self.path.metadata(), self.dir.metadata()), (Ok(a), Ok(b)) if a.ino() == b.ino())
    }

    pub(super) fn store(&self, state: &State) -> Result<()> {
        let mut state = State { format: FORMAT, ..state.clone() };
        state.upstream.iter_mut().for_each(|it| it.proxies = it.proxies.without_logins());
        let written = serde_json::to_vec(&state).map_err(Into::into);
        written
            .and_then(|bytes| self.write(STATE, &bytes))
            .context("cannot store the sandbox's network and deadlines")
    }

    pub(super) fn authority(&self) -> Result<Authority> {
        let key = match fs::read(self.path.join(KEY)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let key = Authority::new_key()?;
                self.write(KEY, &key).map(|()| key)
            }
            read => read,
        };
        Authority::new(&key.context("cannot keep the key of the sandbox's gateway")?)
    }

    fn write(&self, name: &str, content: &[u8]) -> io::Result<()> {
        let sync = |file: &File| if self.is_durable { file.sync_all() } else { Ok(()) };
        let mut staged = Staged::new(self.dir.as_fd(), 0o600.into())?;
        staged.file().write_all(content)?;
        sync(staged.file())?;
        staged.commit(name.as_ref())?;
        sync(&self.dir)
    }
}

impl Drop for Desk {
    fn drop(&mut self) {
        // By hand, since a child that another thread is starting has a copy of the descriptor.
        let _ = self.dir.unlock();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_whole_and_a_newer_one_is_refused() {
        let stored = include_str!("../../tests/desk-1.json");
        let state = State::decode(stored.as_bytes()).unwrap();
        let original: serde_json::Value = serde_json::from_str(stored).unwrap();
        assert_eq!(serde_json::to_value(&state).unwrap(), original);
        let newer = State::decode(br#"{"format": 2}"#).err().unwrap();
        assert!(newer.to_string().contains("format 2"));
    }
}

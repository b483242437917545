//! What a sandbox has changed: as a list, as a patch, and brought back to the host.

mod apply;
pub(crate) mod census;
mod cows;
mod events;
mod git;
mod guard;
mod host;
mod index;
mod judge;
mod ledger;
mod patch;
mod plan;
mod write;

use std::fs::{DirBuilder, File};
use std::io::{self, Seek, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path, PathBuf};

use pinfold_core::{
    ByteStream, Contents, Context, DiffEvent, Difference, Error, Feature, Result, SandboxInfo,
};
use pinfold_tree::Room;

use self::events::{Allowance, Events};
use self::ledger::Ledger;
use crate::bridge::{blocking, produce};
use crate::{Client, Sandbox};

pub use apply::{Applied, AppliedChange, Apply, Conflict, LeftOut, Omission};

impl Sandbox {
    /// Lists up to a million paths, at and under `path`, that differ from its image or, in a `cow`
    /// mount, from the host as it is now. It may be in any state.
    pub async fn diff(&self, path: impl AsRef<Path>) -> Result<Vec<Difference>> {
        let list = |events: Events| {
            let (mut list, mut allowance) = (Vec::new(), Allowance::default());
            for event in events {
                if let DiffEvent::Path(difference) = event? {
                    allowance.take(&difference)?;
                    list.push(difference);
                }
            }
            list.sort_by(|a, b| a.path.cmp(&b.path));
            Ok(list)
        };
        self.compare(&absolute(path.as_ref())?, Contents::None, list).await
    }

    /// The same changes as a patch in git's format, with names relative to `path` and without
    /// `.git` directories. A file that is binary or larger than 8 MiB is only said to differ.
    pub async fn patch(&self, path: impl AsRef<Path>) -> Result<ByteStream> {
        let root = absolute(path.as_ref())?;
        let (base, client) = (root.clone(), self.shared.client.clone());
        // Through a file, so that a slow reader does not keep the sandbox frozen.
        let write = move |events| {
            let mut spool = Spool::new(&client)?;
            patch::write(events, &base, &mut spool).map(|()| spool.file)
        };
        let mut file = self.compare(&root, Contents::Both(patch::MAX_TEXT), write).await?;
        produce(move |output| {
            let copied = file.rewind().and_then(|()| io::copy(&mut file, output));
            copied.and_then(|_| output.flush()).context("cannot read the patch")
        })
        .await
    }

    async fn describe_for_diff(&self) -> Result<SandboxInfo> {
        self.shared.require([Feature::Diff])?;
        let info = self.inspect().await?;
        self.shared.client.check_whole(&info).map(|()| info)
    }

    /// Stores its census, for the processes that will find it later.
    pub(crate) async fn store_census(&self) -> Result<()> {
        if self.shared.census.get().is_none_or(|census| census.is_empty()) {
            return Ok(());
        }
        let (shared, info) = (self.shared.clone(), self.inspect().await?);
        blocking(move || {
            let _turn = shared.client.notes().lock()?;
            Ledger::of(&shared, &info)?.write(&shared.client, &info.id)
        })
        .await
    }

    /// The note that a fork of it starts with.
    pub(crate) fn note_for_forks(&self, info: &SandboxInfo) -> Result<Vec<u8>> {
        Ledger::of(&self.shared, info)?.encode()
    }

    /// Has `work` read the changes under `path` on a thread, while the sandbox keeps still.
    async fn compare<T: Send + 'static>(
        &self,
        path: &Path,
        contents: Contents,
        work: impl FnOnce(Events) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let info = self.describe_for_diff().await?;
        let still = self.shared.backend.provider.hold_still(self.id()).await?;
        let events = self.events(&*still, &info, path, contents).await?;
        let done = blocking(move || work(events)).await?;
        still.release().await.map(|()| done)
    }
}

/// Whether `path` starts at the root and never climbs.
fn is_plain(path: &Path) -> bool {
    path.has_root() && path.components().all(|part| part != Component::ParentDir)
}

fn absolute(path: &Path) -> Result<PathBuf> {
    match is_plain(path) {
        true => Ok(path.components().collect()),
        false => Err(Error::invalid(format!("`{}` is not an absolute path", path.display()))
            .with_hint("give a path inside the sandbox, without `..`, such as `/work`")),
    }
}

/// A file with no name, for what is read while a sandbox keeps still.
struct Spool {
    file: File,
    room: Room,
    len: u64,
}

impl Spool {
    const FAILURE: &str = "cannot store the sandbox's changes";

    fn new(client: &Client) -> Result<Self> {
        let dir = client.store.path();
        let made = DirBuilder::new().recursive(true).mode(0o700).create(dir);
        let file = made.and_then(|()| tempfile::tempfile_in(dir)).context(Self::FAILURE)?;
        Ok(Self { file, room: Room::default(), len: 0 })
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.room.take(&self.file, bytes.len() as u64).context(Self::FAILURE)?;
        self.len += bytes.len() as u64;
        self.file.write_all(bytes).context(Self::FAILURE)
    }
}

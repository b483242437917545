//! A provider's comparison, checked and completed.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use futures_util::StreamExt;
use pinfold_core::{
    Bytes, Contents, Context, DiffEvent, Difference, Error, ErrorKind, Feature, FileKind, Part,
    Result, SandboxInfo, Still, Stream,
};
use pinfold_tree::tar::{Reader, confined};
use tokio::runtime::Handle;

use super::cows::Cows;
use super::host::{Host, cannot};
use super::is_plain;
use super::ledger::Ledger;
use crate::Sandbox;
use crate::bridge::consume;

const MAX_PATHS: usize = 1_000_000;
const MAX_NAME_BYTES: usize = 256 << 20;

pub(super) fn garbled(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, "the sandbox's changes make no sense").with_cause(cause)
}

/// The sandbox decides how much it changes, so what we hold in memory has a limit.
#[derive(Default)]
pub(super) struct Allowance {
    paths: usize,
    bytes: usize,
}

impl Allowance {
    pub(super) fn take(
        &mut self,
        Difference { path, before, after, .. }: &Difference,
    ) -> Result<()> {
        let targets = before.iter().chain(after).flat_map(|version| &version.target);
        self.paths += 1;
        self.bytes += path.as_os_str().len() + targets.map(|it| it.len()).sum::<usize>();
        match self.paths <= MAX_PATHS && self.bytes <= MAX_NAME_BYTES {
            true => Ok(()),
            false => Err(Error::new(ErrorKind::LimitReached, "the sandbox changed too many paths")
                .with_cause("the limit is a million, with 256 MiB of names")
                .with_hint("name a narrower path")),
        }
    }
}

/// The events of a comparison, for a thread that may block. Each path is plain and within `root`.
pub(super) struct Events {
    runtime: Handle,
    stream: Option<Stream<DiffEvent>>,
    root: PathBuf,
    contents: Contents,
    /// From [`Sandbox::vanished`], less those that the provider has reported.
    vanished: BTreeMap<PathBuf, PathBuf>,
    host: Host,
    content: Option<Bytes>,
}

impl Sandbox {
    pub(super) async fn events(
        &self,
        still: &dyn Still,
        info: &SandboxInfo,
        root: &Path,
        contents: Contents,
    ) -> Result<Events> {
        Ok(Events {
            vanished: self.vanished(still, info, root).await?,
            stream: Some(still.diff(root, contents).await?),
            runtime: Handle::current(),
            root: root.into(),
            contents,
            host: Host::default(),
            content: None,
        })
    }

    /// What an apply put on the host and the sandbox's layer no longer has, with its path there.
    ///
    /// A live overlay does not know that a directory of its own has since appeared on the host. So
    /// it leaves no whiteout for what is deleted there, and a comparison sees no difference.
    async fn vanished(
        &self,
        still: &dyn Still,
        info: &SandboxInfo,
        root: &Path,
    ) -> Result<BTreeMap<PathBuf, PathBuf>> {
        let (cows, mut vanished) = (Cows::of(&info.spec), BTreeMap::new());
        let ledger = Ledger::read(&self.shared.client, info)?;
        for mount in cows.reaching(root) {
            let mut paths: BTreeMap<_, _> = ledger
                .in_made_directories()
                .filter(|path| path.starts_with(root) && cows.holding(path) == Some(&mount))
                .filter_map(|path| Some((path.to_owned(), cows.on_host(path)?)))
                .collect();
            if paths.is_empty() || !self.capabilities().meets(Feature::Snapshot) {
                continue;
            }
            let layer = still.layer(Part::Mount(mount.guest.clone())).await?;
            let missing = consume(layer, move |input| {
                let mut reader = Reader::new(input);
                while let Some(member) = reader.next_member()? {
                    paths.remove(&mount.guest.join(confined(&member.path)?));
                }
                reader
                    .is_complete()
                    .then_some(paths)
                    .ok_or_else(|| garbled("its layer is cut short"))
            });
            vanished.extend(missing.await?);
        }
        Ok(vanished)
    }
}

impl Events {
    fn step(&mut self) -> Result<Option<DiffEvent>> {
        let event = self.stream.as_mut().and_then(|it| self.runtime.block_on(it.next()));
        let Some(event) = event.transpose()? else {
            self.stream = None;
            return self.next_vanished();
        };
        if let DiffEvent::Path(Difference { path, .. }) = &event {
            let has_nul = path.as_os_str().as_bytes().contains(&0);
            if has_nul || !is_plain(path) || !path.starts_with(&self.root) {
                let (path, root) = (path.display(), self.root.display());
                return Err(garbled(format!("`{path}` is not a path under `{root}`")));
            }
            self.vanished.remove(path);
        }
        Ok(Some(event))
    }

    fn next_vanished(&mut self) -> Result<Option<DiffEvent>> {
        if let Some(content) = self.content.take() {
            return Ok(Some(DiffEvent::Before(content)));
        }
        while let Some((path, on_host)) = self.vanished.pop_first() {
            let failure = cannot("read", &on_host);
            let Some(before) = self.host.version(&on_host).with_context(failure)? else { continue };
            if let (FileKind::File, Contents::Both(limit)) = (before.kind, self.contents)
                && before.size <= limit
            {
                self.content = Some(self.host.read(&on_host, limit).with_context(failure)?.into());
            }
            let deleted = Difference { path, before: Some(before), after: None, edited: false };
            return Ok(Some(DiffEvent::Path(deleted)));
        }
        Ok(None)
    }
}

impl Iterator for Events {
    type Item = Result<DiffEvent>;

    fn next(&mut self) -> Option<Self::Item> {
        self.step().transpose()
    }
}

//! Branching a sandbox into new ones.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::OnceLock;

use futures_util::{StreamExt, stream};
use pinfold_core::{
    Context, Error, ErrorKind, Feature, Import, Lifetime, MountMode, Purpose, Result, Root,
    SandboxId, SandboxInfo, Spec, State,
};
use pinfold_image::Blob;

use crate::bridge::{blocking, produce};
use crate::snapshot::Captured;
use crate::ward::request::Setup;
use crate::{Client, Sandbox, ward};

const MAX_FORKS: usize = 1000;
const AT_ONCE: usize = 8;

/// What every branch starts from.
struct Stock {
    spec: Spec,
    setup: Option<Setup>,
    /// The changes to each `cow` mount.
    cows: Vec<(PathBuf, Blob)>,
    note: Vec<u8>,
}

impl Sandbox {
    /// Makes `count` new sandboxes with its spec and its files as they are now, its changes to
    /// `cow` mounts included. With [`Feature::MemorySnapshot`] its processes go on in each, and
    /// otherwise they start with none. They have no name, and are tied only if this handle owns it.
    /// After an error, none is left.
    pub async fn fork(&self, count: usize) -> Result<Vec<Sandbox>> {
        self.fork_as(count, self.capabilities().meets(Feature::MemorySnapshot)).await
    }

    /// Like [`Sandbox::fork`], and never with its processes.
    pub async fn fork_files(&self, count: usize) -> Result<Vec<Sandbox>> {
        self.fork_as(count, false).await
    }

    async fn fork_as(&self, count: usize, with_memory: bool) -> Result<Vec<Sandbox>> {
        let (client, backend) = (&self.shared.client, &self.shared.backend);
        self.shared.require([Feature::Snapshot])?;
        let info = self.inspect().await?;
        client.check_whole(&info)?;
        check_forkable(self.id(), &info.spec, count)?;
        let is_live = matches!(info.state, State::Running | State::Paused);
        client.check_ceiling("the fork", count + usize::from(is_live))?;
        // First, since a note that is newer than the files would take them for deleted.
        let note = self.note_for_forks(&info)?;
        let Captured { image, has_memory, cows } =
            self.capture(&info.spec, Purpose::Fork, with_memory).await?;
        let mut spec = info.spec;
        spec.name = None;
        spec.root = Root::Snapshot(image.id().to_string());
        spec.lifetime = if self.is_owned() { Lifetime::Tied } else { Lifetime::Detached };
        spec.origin.image = Some(image.id().clone());
        spec.origin.resumes = has_memory;
        spec.origin.forked_from_ms.get_or_insert(info.created_ms);
        client.registry.admit(backend, &spec)?;
        if let Some(cache) = backend.provider.layer_cache() {
            cache.unpack(image.id()).await?;
        }

        let setup = ward::is_needed(&spec).then(|| client.setup_for(&spec)).transpose()?;
        let setup = setup.map(|setup| Setup { parent: Some(self.id().clone()), ..setup });
        let stock = Stock { spec, setup, cows, note };
        let ids: Vec<_> = (0..count).map(|_| SandboxId::random()).collect();
        let failure = OnceLock::new();
        let attempts: Vec<_> = ids.iter().map(|id| self.try_branch(id, &stock, &failure)).collect();
        let children: Vec<_> = stream::iter(attempts).buffered(AT_ONCE).collect().await;
        let children: Result<Vec<_>> = children.into_iter().collect();
        for id in ids.iter().filter(|_| children.is_err()) {
            let _ = backend.provider.destroy(id).await;
            client.notes().remove(id);
            client.forks().remove(id);
        }
        if let Some(memories) = backend.provider.memories().filter(|_| has_memory) {
            let _ = memories.forget(image.id()).await;
        }
        let _ = client.evict().await;
        children
    }

    /// After one failure no more are begun, since each might wait out the queue's deadline.
    async fn try_branch(
        &self,
        id: &SandboxId,
        stock: &Stock,
        failure: &OnceLock<Error>,
    ) -> Result<Sandbox> {
        failure.get().cloned().map_or(Ok(()), Err)?;
        self.branch(id, stock).await.inspect_err(|error| _ = failure.set(error.clone()))
    }

    async fn branch(&self, id: &SandboxId, stock: &Stock) -> Result<Sandbox> {
        let Stock { spec, setup, cows, note } = stock;
        let (client, backend) = (self.shared.client.clone(), self.shared.backend.clone());
        let child = client.launch(&backend, id, spec, setup.clone()).await?;
        for (guest, layer) in cows {
            let path = client.store.blob_path(layer.digest());
            let archive = produce(move |output| {
                let copied = File::open(path).and_then(|mut it| io::copy(&mut it, output));
                copied.and_then(|_| output.flush()).context("cannot read a stored layer")
            });
            child.shared.connection().await?.import(guest, archive.await?, Import::Layer).await?;
        }
        let (notes, forks, own) = (client.notes(), client.forks(), id.clone());
        let note = has_cow(spec).then(|| note.clone());
        blocking(move || {
            note.iter().try_for_each(|note| notes.write(&own, note))?;
            forks.write(&own, &[])
        })
        .await?;
        // A thousand idle connections would use up the caller's descriptors.
        Ok(if child.is_owned() { child } else { child.unowned() })
    }
}

impl Client {
    /// Refuses a fork that was cut short, whose `cow` mounts may hold half of its parent's changes.
    pub(crate) fn check_whole(&self, SandboxInfo { id, spec, .. }: &SandboxInfo) -> Result<()> {
        if has_cow(spec) && spec.origin.forked_from_ms.is_some() && !self.forks().has(id) {
            let message = format!("the fork that made `{id}` did not finish");
            return Err(Error::new(ErrorKind::WrongState, message)
                .with_hint(format!("`pinfold rm {id}`, and fork again")));
        }
        Ok(())
    }
}

fn has_cow(spec: &Spec) -> bool {
    spec.mounts.iter().any(|mount| mount.mode == MountMode::CopyOnWrite)
}

fn check_forkable(id: &SandboxId, spec: &Spec, count: usize) -> Result<()> {
    if !(1..=MAX_FORKS).contains(&count) {
        return Err(Error::invalid(format!(
            "a fork makes 1 to {MAX_FORKS} sandboxes, not {count}"
        )));
    }
    let mounts =
        spec.mounts.iter().filter(|it| it.mode == MountMode::ReadWrite).map(|it| &it.guest);
    let volumes = spec.volumes.iter().filter(|it| !it.read_only).map(|it| &it.guest);
    let Some(shared) = mounts.chain(volumes).next() else { return Ok(()) };
    Err(Error::new(ErrorKind::Unsupported, format!("cannot fork `{id}`"))
        .with_cause(format!("its branches would all write to the same `{}`", shared.display()))
        .with_hint(
            "take a snapshot, and give each `pinfold create --from` the mounts that it should have",
        ))
}

//! Saving a sandbox's files as an image.

use std::path::PathBuf;
use std::sync::Arc;

use futures_util::future::join;
use pinfold_core::{
    Feature, MountMode, Part, Purpose, Result, Root, SandboxInfo, Spec, State, Still,
};
use pinfold_image::oci::{self, Config};
use pinfold_image::{Blob, Draft, Image, MAX_LAYERS, Source};

use crate::bridge::{blocking, consume};
use crate::names::new_name;
use crate::{ImageInfo, Notice, Sandbox, memory};

/// What an image's history says of a snapshot's layer.
pub(crate) const CREATED_BY: &str = "pinfold snapshot";
/// How many snapshots pile up before they are merged into one layer.
const MAX_CHAIN: usize = 16;
/// Where any image is halved, which leaves room below the limits of other tools too.
const DEEP: usize = MAX_LAYERS - 8;
/// The length of a tar archive with no member.
const EMPTY_LAYER: u64 = 1024;

/// A sandbox's changes to its root, on their way to becoming an image.
pub(crate) struct Changes {
    draft: Draft,
    /// How many of the base image's layers they include.
    absorbed: usize,
}

/// A sandbox at one moment.
pub(crate) struct Captured {
    /// Its files, with no name.
    pub(crate) image: Arc<Image>,
    /// Whether its provider keeps its memory with that.
    pub(crate) has_memory: bool,
    /// For a fork without memory: its changes to each `cow` mount.
    pub(crate) cows: Vec<(PathBuf, Blob)>,
}

fn layers_to_absorb(base: &Image) -> usize {
    let steps = base.config.history.iter().rev().filter(|step| !step.empty_layer);
    match (
        steps.take_while(|step| step.created_by.starts_with(CREATED_BY)).count(),
        base.manifest.layers.len(),
    ) {
        (_, layers @ DEEP..) => layers / 2,
        (chain @ MAX_CHAIN.., layers) => chain.min(layers),
        _ => 0,
    }
}

impl Sandbox {
    /// Saves its files as the image `name`, and returns once that is safe on disk. Its variables,
    /// user and working directory are saved too; its mounts and volumes are not. With
    /// [`Feature::MemorySnapshot`] its processes are, unless it has mounts or volumes.
    ///
    /// It may be in any state. A running one is frozen while its changes are read. A snapshot that
    /// had the name stays, under its id.
    pub async fn snapshot(&self, name: &str) -> Result<ImageInfo> {
        self.save(name, self.capabilities().meets(Feature::MemorySnapshot)).await
    }

    /// Like [`Sandbox::snapshot`], and never with its processes.
    pub async fn snapshot_files(&self, name: &str) -> Result<ImageInfo> {
        self.save(name, false).await
    }

    async fn save(&self, name: &str, mut with_memory: bool) -> Result<ImageInfo> {
        let name = new_name(name)?;
        self.shared.require([Feature::Snapshot])?;
        let SandboxInfo { spec, state, .. } = self.inspect().await?;
        if with_memory && !(spec.mounts.is_empty() && spec.volumes.is_empty()) {
            with_memory = false;
            if matches!(state, State::Running | State::Paused) {
                let reason = "they may be using mounts or volumes, which are no part of a snapshot";
                self.shared.client.tell(&Notice::FilesOnly(reason.into()));
            }
        }
        let Captured { image, .. } = self.capture(&spec, Purpose::Snapshot, with_memory).await?;
        // Not unpacked until something starts from it: many snapshots are only kept in case.
        self.shared.client.images().adopt(image, Some(name), Source::Snapshot).await
    }

    pub(crate) async fn capture(
        &self,
        spec: &Spec,
        purpose: Purpose,
        with_memory: bool,
    ) -> Result<Captured> {
        let base = spec.origin.image.as_ref().map(|id| self.shared.client.store.image(id));
        let base = base.transpose()?.map(Arc::new);
        let still = self.shared.backend.provider.hold_still(self.id()).await?;
        let memory = async { if with_memory { still.memory(purpose).await } else { Ok(None) } };
        let (changes, memory) = join(self.read_changes(&*still, base.as_deref()), memory).await;
        let (changes, memory) = (changes?, memory?);
        let (has_memory, with_cows) =
            (memory.is_some(), purpose == Purpose::Fork && memory.is_none());
        if let Some(files) = still.only_with_memory().filter(|_| !has_memory) {
            self.shared.client.tell(&Notice::LeftOut(files));
        }
        let mut drafts = Vec::new();
        for mount in spec.mounts.iter().filter(|it| with_cows && it.mode == MountMode::CopyOnWrite)
        {
            let draft = self.read_layer(&*still, Part::Mount(mount.guest.clone())).await?;
            drafts.push((mount.guest.clone(), draft));
        }
        still.release().await?;

        let mut config = base.as_ref().map_or_else(Config::scratch, |base| base.config.clone());
        let settings = &mut config.config;
        if spec.root == Root::Host {
            settings.labels.insert(Image::ON_HOST.into(), "true".into());
        }
        spec.env.iter().for_each(|(key, value)| settings.set_variable(key, value));
        spec.user.iter().for_each(|user| settings.user.clone_from(user));
        spec.workdir.iter().for_each(|dir| settings.working_dir = dir.display().to_string());
        let created_by =
            if has_memory { memory::created_by(self.provider()) } else { CREATED_BY.into() };
        let image = self.layer_on(base, changes, config, created_by).await?;
        let commit = |(guest, draft): (_, Draft)| Ok((guest, draft.commit()?));
        blocking(move || {
            memory.map_or(Ok(()), |memory| memory.keep(image.id()))?;
            Ok(Captured {
                image,
                has_memory,
                cows: drafts.into_iter().map(commit).collect::<Result<_>>()?,
            })
        })
        .await
    }

    /// Reads its changes to `base`, the image that it was made from.
    pub(crate) async fn read_changes(
        &self,
        still: &dyn Still,
        base: Option<&Image>,
    ) -> Result<Changes> {
        let absorbed = base.map_or(0, layers_to_absorb);
        Ok(Changes {
            draft: self.read_layer(still, Part::Root { absorb: absorbed }).await?,
            absorbed,
        })
    }

    async fn read_layer(&self, still: &dyn Still, part: Part) -> Result<Draft> {
        let mut draft = self.shared.client.store.draft()?;
        consume(still.layer(part).await?, |input| draft.append(input.chunks()).map(|()| draft))
            .await
    }

    /// An image with no name: the layers of `base`, then `changes`, under `config` with the step added.
    pub(crate) async fn layer_on(
        &self,
        base: Option<Arc<Image>>,
        Changes { draft, absorbed }: Changes,
        mut config: Config,
        created_by: String,
    ) -> Result<Arc<Image>> {
        let store = self.shared.client.store.clone();
        blocking(move || {
            let mut layers = base.as_ref().map_or(Vec::new(), |base| base.manifest.layers.clone());
            layers.truncate(layers.len() - absorbed);
            config.rootfs.diff_ids.truncate(layers.len());
            let steps = config.history.iter_mut().rev().filter(|step| !step.empty_layer);
            steps.take(absorbed).for_each(|step| step.empty_layer = true);
            // Other tools refuse an image with no layer.
            let is_needed = draft.written() > EMPTY_LAYER || layers.is_empty();
            let blob = is_needed.then(|| draft.commit()).transpose()?;
            layers.extend(blob.iter().map(|blob| blob.descriptor(oci::LAYER_TAR)));
            config.record(created_by, blob.as_ref().map(|blob| blob.digest().clone()));
            store.assemble(&config, &layers).map(Arc::new)
        })
        .await
    }
}

//! Keeping a sandbox's processes: pausing it to disk, and starting from a snapshot that has them.

use pinfold_core::{Error, ErrorKind, Feature, Lifetime, Need, Result, SandboxId, Spec};
use pinfold_image::Image;

use crate::registry::Backend;
use crate::snapshot::CREATED_BY;
use crate::{Client, Notice, Sandbox};

/// What an image's history says of a snapshot that has memory. No two are alike, so neither are
/// the ids of two such images that have the same files.
pub(crate) fn created_by(provider: &str) -> String {
    format!("{CREATED_BY} with memory {} of {provider}", SandboxId::random())
}

/// The provider that saved memory with `image`.
fn saver(image: &Image) -> Option<&str> {
    let step = image.config.history.last()?.created_by.strip_prefix(CREATED_BY)?;
    Some(step.strip_prefix(" with memory ")?.split_once(" of ")?.1)
}

/// The needs that decide how a machine is built.
fn fittings(spec: &Spec) -> impl Iterator<Item = Need> {
    let all = [Feature::Docker, Feature::Systemd, Feature::NestedKvm].map(Need::from);
    all.into_iter().filter(|need| spec.needs.contains(need))
}

/// `spec` with what it leaves open taken from `saved`, or else why it cannot have that memory.
fn inherit(spec: &Spec, saved: &Spec) -> Result<Spec, &'static str> {
    let mut spec = spec.clone();
    let (limits, before) = (&mut spec.limits, saved.limits);
    limits.cpus = limits.cpus.or(before.cpus);
    limits.memory = limits.memory.or(before.memory);
    limits.pids = limits.pids.or(before.pids);
    limits.disk = limits.disk.or(before.disk);
    spec.options = saved.options.clone().into_iter().chain(spec.options).collect();
    spec.needs.extend(Vec::from_iter(fittings(saved).filter(|need| !spec.needs.contains(need))));
    let differences = [
        (
            !(spec.mounts.is_empty() && spec.volumes.is_empty()),
            "they cannot be given mounts or volumes",
        ),
        (spec.limits != saved.limits, "they were saved under other limits"),
        (spec.options != saved.options, "they were saved with other options"),
        (!fittings(&spec).eq(fittings(saved)), "they were saved with other needs"),
        (spec.emulate && !saved.emulate, "they were saved without `--emulate`"),
        (saved.emulate && !spec.emulate, "they were saved with `--emulate`"),
    ];
    differences.into_iter().find(|(differs, _)| *differs).map_or(Ok(spec), |(_, why)| Err(why))
}

impl Client {
    /// Has a sandbox go on with the processes of the snapshot `image`, or says why it cannot.
    pub(crate) fn resume_from(
        &self,
        backend: &Backend,
        image: &Image,
        spec: &mut Spec,
    ) -> Result<()> {
        let Some(saver) = saver(image) else { return Ok(()) };
        let saved = backend.provider.memories().map(|it| it.saved_with(image.id())).transpose()?;
        let why = match saved.flatten().map(|saved| inherit(spec, &saved)) {
            Some(Ok(inherited)) => {
                *spec = inherited;
                spec.origin.resumes = true;
                return self.registry.admit(backend, spec);
            }
            Some(Err(why)) => why.into(),
            None if saver == backend.name => "its memory is not on this machine".into(),
            None => format!("only the {saver} provider can run them"),
        };
        self.tell(&Notice::FilesOnly(why));
        Ok(())
    }
}

impl Sandbox {
    /// Pauses it, writes its memory to disk, and frees all that it held on the host. It outlasts a
    /// restart of the host, and [`Sandbox::resume`] brings it back. Its network connections are
    /// cut, and readers of its commands must attach again. It must be detached.
    pub async fn pause_to_disk(&self) -> Result<()> {
        self.shared.require([Feature::Pause, Feature::MemorySnapshot])?;
        let id = self.id();
        if self.inspect().await?.spec.lifetime == Lifetime::Tied {
            let message = format!("`{id}` lives only as long as its owner");
            return Err(Error::new(ErrorKind::WrongState, message)
                .with_hint("take a snapshot of it instead"));
        }
        let unable = || Error::new(ErrorKind::Unsupported, "this provider cannot pause to disk");
        self.shared.backend.provider.memories().ok_or_else(unable)?.pause_to_disk(id).await
    }

    pub(crate) fn is_on_disk(&self) -> bool {
        self.shared.backend.provider.memories().is_some_and(|it| it.is_on_disk(self.id()))
    }
}

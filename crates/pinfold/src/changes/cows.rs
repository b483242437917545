//! Where a path inside a sandbox is on the host.

use std::path::{Path, PathBuf};

use pinfold_core::{Mount, MountMode, Spec};

/// A sandbox's `cow` mounts.
#[derive(Clone)]
pub(super) struct Cows {
    mounts: Vec<Mount>,
    /// Every mount point, since one of any kind hides what it covers.
    points: Vec<PathBuf>,
}

impl Cows {
    pub(super) fn of(spec: &Spec) -> Self {
        let mounts = spec.mounts.iter().filter(|it| it.mode == MountMode::CopyOnWrite);
        let volumes = spec.volumes.iter().map(|it| &it.guest);
        let points = spec.mounts.iter().map(|it| &it.guest).chain(volumes);
        Self { mounts: mounts.cloned().collect(), points: points.cloned().collect() }
    }

    /// The one that shows `guest`.
    pub(super) fn holding(&self, guest: &Path) -> Option<&Mount> {
        let around = self.points.iter().filter(|point| guest.starts_with(point));
        let innermost = around.max_by_key(|point| point.components().count())?;
        self.mounts.iter().find(|mount| mount.guest == *innermost)
    }

    /// Those that show anything at or under `guest`.
    pub(super) fn reaching(&self, guest: &Path) -> Vec<Mount> {
        let reaches = |it: &&Mount| it.guest.starts_with(guest) || self.holding(guest) == Some(it);
        self.mounts.iter().filter(reaches).cloned().collect()
    }

    pub(super) fn on_host(&self, guest: &Path) -> Option<PathBuf> {
        let mount = self.holding(guest)?;
        Some(mount.host.iter().chain(guest.strip_prefix(&mount.guest).ok()?).collect())
    }
}

//! Freeing space: on request, and when the store passes its size.

use std::collections::{BTreeMap, BTreeSet};

use pinfold_core::{Context, Digest, ErrorKind, Result};
use pinfold_image::{Entry, Inventory, Source, Stored};
use serde::Serialize;

use crate::Client;
use crate::bridge::blocking;
use crate::registry::Backend;
use crate::volumes::CACHE_PREFIX;

/// What [`Client::prune`] removes besides caches and leftovers. It never removes a sandbox, a named
/// volume, or an image that a sandbox or another process is using.
#[derive(Clone, Copy, Debug, Default)]
pub struct Prune {
    /// Images that were pulled.
    pub pulled: bool,
    /// Every image and snapshot.
    pub all: bool,
    /// Only work out what would go.
    pub dry_run: bool,
}

/// What [`Client::prune`] removed. Sizes are in bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Pruned {
    /// The names or ids of the images and snapshots.
    pub images: Vec<String>,
    /// How many cached steps of builds.
    pub build_steps: usize,
    /// The size of the stored layers.
    pub stored: u64,
    /// The size of their unpacked copies.
    pub unpacked: u64,
    /// The size of the cache mounts of builds.
    pub cache_mounts: u64,
    /// The size of the images and snapshots that are left.
    pub remaining: u64,
}

impl Pruned {
    /// All the space that was freed.
    pub fn freed(&self) -> u64 {
        self.stored + self.unpacked + self.cache_mounts
    }
}

/// Things of known size, and how many reasons there are to keep each.
#[derive(Default)]
struct Tally {
    sizes: BTreeMap<Digest, u64>,
    claims: BTreeMap<Digest, usize>,
    /// The size of all that is claimed.
    claimed: u64,
}

impl Tally {
    fn claim<'a>(&mut self, digests: impl IntoIterator<Item = &'a Digest>) {
        for digest in digests {
            let claims = self.claims.entry(digest.clone()).or_default();
            *claims += 1;
            self.claimed += self.sizes.get(digest).filter(|_| *claims == 1).unwrap_or(&0);
        }
    }

    fn release<'a>(&mut self, digests: impl IntoIterator<Item = &'a Digest>) {
        for digest in digests {
            let claims = self.claims.entry(digest.clone()).or_default();
            *claims -= 1;
            self.claimed -= self.sizes.get(digest).filter(|_| *claims == 0).unwrap_or(&0);
        }
    }

    fn unclaimed(&self) -> (Vec<Digest>, u64) {
        let is_free = |digest: &&Digest| self.claims.get(digest).is_none_or(|claims| *claims == 0);
        let free = self.sizes.keys().filter(is_free).cloned().collect();
        (free, self.sizes.values().sum::<u64>() - self.claimed)
    }
}

/// Which entries may go, and how small the store must get before the rest are spared.
#[derive(Clone, Copy)]
struct Goal {
    removable: fn(Source) -> bool,
    size: Option<u64>,
    dry_run: bool,
}

/// Takes from the store what `goal` allows, and returns the layers whose copies should go too.
fn collect(
    inventory: Inventory,
    backends: &[Backend],
    goal: Goal,
) -> Result<(Pruned, Vec<Digest>)> {
    let mut blobs = Tally { sizes: inventory.blobs.clone(), ..Tally::default() };
    let mut copies = Tally::default();
    // Asked after the locks were, since a create holds its image until its sandbox has a record.
    let mut in_use: BTreeSet<Digest> = inventory.held.clone();
    for cache in backends.iter().filter_map(|backend| backend.provider.layer_cache()) {
        in_use.extend(cache.images_in_use()?);
        for (layer, size) in cache.unpacked()? {
            *copies.sizes.entry(layer).or_default() += size;
        }
    }
    let mut claim = |root: &Digest| -> Result<Stored> {
        let parts = inventory.parts(root)?;
        blobs.claim(&parts.blobs);
        copies.claim(&parts.chain_ids);
        Ok(parts)
    };
    in_use.iter().try_for_each(|root| claim(root).map(drop))?;
    let mut idle = Vec::new();
    for entry in inventory.entries.iter().filter(|entry| !in_use.contains(&entry.image)) {
        idle.push((entry, claim(&entry.image)?));
    }
    // Entries go first. The copies of those that must stay can be unpacked again, and go next.
    idle.sort_by_key(|(entry, _)| (!(goal.removable)(entry.source), entry.used_ms));

    let mut removed: Vec<Entry> = Vec::new();
    for (entry, parts) in idle {
        let removable = (goal.removable)(entry.source);
        if goal.size.map_or(!removable, |size| blobs.claimed + copies.claimed <= size) {
            break;
        }
        copies.release(&parts.chain_ids);
        if removable {
            blobs.release(&parts.blobs);
            removed.push(entry.clone());
        }
    }
    let ((free_blobs, stored), (free_copies, unpacked)) = (blobs.unclaimed(), copies.unclaimed());
    let (steps, images): (Vec<_>, Vec<_>) =
        removed.iter().partition(|it| it.source == Source::BuildCache);
    let label =
        |entry: &Entry| entry.name().map_or(entry.image.short().into(), |name| name.to_string());
    let mut images: Vec<_> = images.into_iter().map(label).collect();
    images.sort();
    let pruned = Pruned {
        images,
        build_steps: steps.len(),
        stored: stored + inventory.abandoned.iter().map(|(_, size)| size).sum::<u64>(),
        unpacked,
        cache_mounts: 0,
        remaining: blobs.claimed + copies.claimed,
    };
    if !goal.dry_run {
        inventory.remove(&removed, &free_blobs)?;
    }
    Ok((pruned, free_copies))
}

fn can_be_had_again(source: Source) -> bool {
    matches!(source, Source::Pulled | Source::BuildCache)
}

impl Client {
    /// Removes the build cache, and what removed images and killed processes have left.
    pub async fn prune(&self, what: Prune) -> Result<Pruned> {
        let removable: fn(Source) -> bool = match what {
            Prune { all: true, .. } => |_| true,
            Prune { pulled: true, .. } => can_be_had_again,
            _ => |source| source == Source::BuildCache,
        };
        // This also finishes off the sandboxes that were killed, which would count as users.
        let living: BTreeSet<_> = self.list().await?.into_iter().map(|info| info.id).collect();
        let mut pruned =
            self.collect(Goal { removable, size: None, dry_run: what.dry_run }).await?;
        for volume in self.all_volumes().await? {
            if volume.name.as_str().starts_with(CACHE_PREFIX) && volume.used_by.is_empty() {
                let removed = match what.dry_run {
                    true => Ok(true),
                    false => self.remove_volume(&volume.name).await,
                };
                match removed {
                    // A build has just taken it up.
                    Err(error) if error.kind() == ErrorKind::Conflict => {}
                    removed => pruned.cache_mounts += if removed? { volume.size } else { 0 },
                }
            }
        }
        if !what.dry_run {
            crate::build::staging::clear(self.home());
            for backend in self.backends() {
                if let Some(memories) = backend?.provider.memories() {
                    memories.sweep(true).await?;
                }
            }
        }
        for notes in [self.notes(), self.forks()].iter().filter(|_| !what.dry_run) {
            for id in notes.ids().iter().filter(|id| !living.contains(id)) {
                if self.find(id.as_str()).await?.is_none() {
                    notes.remove(id);
                }
            }
        }
        Ok(pruned)
    }

    /// Removes what no entry, sandbox or process needs.
    pub(crate) async fn sweep(&self) -> Result<()> {
        self.collect(Goal { removable: |_| false, size: None, dry_run: false }).await.map(drop)
    }

    /// Brings the store under its size, as far as what can be had again allows.
    pub(crate) async fn evict(&self) -> Result<()> {
        let client = self.clone();
        let excess = blocking(move || {
            let mut used = client.store.size()?;
            for backend in client.backends() {
                let backend = backend?;
                let copies = backend.provider.layer_cache().map(|cache| cache.unpacked());
                used +=
                    copies.transpose()?.into_iter().flatten().map(|(_, size)| size).sum::<u64>();
            }
            let disk =
                rustix::fs::statvfs(client.store.path()).context("cannot measure the disk")?;
            let size = client.store_size.unwrap_or((used + disk.f_bavail * disk.f_frsize) / 2);
            Ok((used > size).then_some(size))
        });
        if let size @ Some(_) = excess.await? {
            self.collect(Goal { removable: can_be_had_again, size, dry_run: false }).await?;
        }
        Ok(())
    }

    async fn collect(&self, goal: Goal) -> Result<Pruned> {
        let backends: Vec<Backend> = self.backends().collect::<Result<_>>()?;
        let (store, theirs) = (self.store.clone(), backends.clone());
        // All on one thread: tasks wait for the store's lock without yielding.
        let (pruned, copies) = blocking(move || collect(store.inventory()?, &theirs, goal)).await?;
        for backend in backends.iter().filter(|_| !goal.dry_run) {
            if let Some(cache) = backend.provider.layer_cache() {
                cache.discard(&copies).await?;
            }
            if let Some(memories) = backend.provider.memories() {
                memories.sweep(false).await?;
            }
        }
        Ok(pruned)
    }
}

//! The unpacked copies of the store's layers, which overlayfs stacks.
//!
//! A copy is never changed once it has its name, and stays while anyone has it locked. It is not
//! synced when it is made: until that has happened, its marker vouches for it in this boot only.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, OnceLock};
use std::thread;
use std::time::{Duration, SystemTime};

use pinfold_core::{Context, Digest, Error, Result};
use pinfold_image::Layer;
use pinfold_layer::LooseEnds;
use pinfold_native_plan::layout::{FILES, SETTLED};
use pinfold_native_plan::{Ids, Pair, Task};
use pinfold_wire::{decode, encode};

use crate::clerk::Office;
use crate::scratch::{Lock, Locked, make_private};

const LAYERS: &str = "layers";
/// By then the kernel has written most of a copy by itself, and a sync costs little.
const SETTLE_AFTER: Duration = Duration::from_secs(30);
const MAX_AT_ONCE: usize = 8;

/// The marker of a copy that may be only in memory. Both kinds hold its size.
static UNSETTLED: LazyLock<String> = LazyLock::new(|| {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{SETTLED}-in-{}", boot.trim())
});

/// A copy that we have locked.
pub(crate) struct Unpacked {
    pub(crate) path: PathBuf,
    /// Whether it is time to sync it.
    pub(crate) is_due: bool,
    _lock: Lock,
}

/// The copies for sandboxes in which the caller has the ids `place`, since that shifts the others.
#[derive(Clone)]
pub(crate) struct Layers {
    pub(crate) office: Office,
    pub(crate) place: Pair,
}

/// The order that syncs these copies.
pub(crate) fn settling(layers: &[Unpacked]) -> Option<Task> {
    let due: Vec<_> = layers.iter().filter(|it| it.is_due).map(|it| it.path.clone()).collect();
    for path in &due {
        // So that the next caller leaves it to us.
        let _ =
            File::open(path.join(&*UNSETTLED)).and_then(|it| it.set_modified(SystemTime::now()));
    }
    (!due.is_empty()).then(|| Task::Settle(due, UNSETTLED.clone()))
}

/// Whether a copy is due for a sync, if it can be trusted at all.
fn examine(path: &Path) -> Option<bool> {
    let settled = || path.join(SETTLED).exists().then_some(false);
    let unsettled = || path.join(&*UNSETTLED).metadata().and_then(|it| it.modified()).ok();
    // The second look is for a marker that was renamed between the first two.
    settled()
        .or_else(|| unsettled().map(|time| !time.elapsed().is_ok_and(|age| age < SETTLE_AFTER)))
        .or_else(settled)
}

impl Layers {
    fn name(&self, layer: &Layer) -> String {
        let (hex, (uid, gid)) = (layer.chain_id.hex(), self.place);
        match &self.office.ids {
            Ids::Root => format!("{hex}.root"),
            Ids::Single => format!("{hex}.single"),
            Ids::Subordinate(ranges) => {
                let [users, groups] = &**ranges;
                format!(
                    "{hex}.{}+{}@{uid}.{}+{}@{gid}",
                    users.start, users.count, groups.start, groups.count
                )
            }
        }
    }

    fn path(&self, layer: &Layer) -> PathBuf {
        self.office.home.path().join(LAYERS).join(self.name(layer))
    }

    fn find(&self, layer: &Layer) -> Option<Unpacked> {
        let path = self.path(layer);
        let Ok(Locked::Yes(lock)) = Lock::shared(&path) else { return None };
        Some(Unpacked { is_due: examine(&path)?, path, _lock: lock })
    }

    /// The copies of `layers`, from the bottom, if all are ready. This never waits.
    pub(crate) fn find_all(&self, layers: &[Layer]) -> Option<Vec<Unpacked>> {
        layers.iter().map(|layer| self.find(layer)).collect()
    }

    /// The copies of `layers`, from the bottom. Those that are missing are made side by side.
    pub(crate) fn obtain_all(&self, layers: &[Layer]) -> Result<Vec<Unpacked>> {
        let results: Vec<OnceLock<Result<Unpacked>>> =
            layers.iter().map(|_| OnceLock::new()).collect();
        let next = AtomicUsize::new(0);
        let work = || {
            // Taken in order, so what a layer waits for is always under way.
            while let index = next.fetch_add(1, Ordering::Relaxed)
                && let Some(layer) = layers.get(index)
            {
                let failure = results.iter().find_map(|result| result.get()?.as_ref().err());
                let result = failure
                    .map_or_else(|| self.obtain(layer, &results[..index]), |it| Err(it.clone()));
                let _ = results[index].set(result);
            }
        };
        let workers = thread::available_parallelism().map_or(1, usize::from).min(MAX_AT_ONCE);
        thread::scope(|scope| {
            (1..workers.min(layers.len())).for_each(|_| drop(scope.spawn(work)));
            work();
        });
        results.into_iter().filter_map(OnceLock::into_inner).collect()
    }

    fn obtain(&self, layer: &Layer, below: &[OnceLock<Result<Unpacked>>]) -> Result<Unpacked> {
        let path = self.path(layer);
        let failure = || format!("cannot unpack the layer {}", layer.blob.digest.short());
        loop {
            if let Some(unpacked) = self.find(layer) {
                return Ok(unpacked);
            }
            let draft = self.office.draft(&self.name(layer)).with_context(failure)?;
            match (draft, Lock::exclusive(&path).with_context(failure)?) {
                (Some((draft, lock)), Locked::Missing) => {
                    let filled = self.fill(&draft, layer, below).and_then(|()| {
                        let named = path.parent().map_or(Ok(()), make_private);
                        named.and_then(|()| fs::rename(&draft, &path)).with_context(failure)
                    });
                    if let Err(error) = filled {
                        let _ = self.office.discard(&draft, lock);
                        return Err(error);
                    }
                }
                (Some((draft, _lock)), existing) => {
                    fs::remove_dir(draft).with_context(failure)?;
                    match existing {
                        // It is from before a restart of the machine, and was never synced.
                        Locked::Yes(lock) if examine(&path).is_none() => {
                            self.office.discard(&path, lock)?
                        }
                        _ => thread::sleep(Duration::from_millis(1)),
                    }
                }
                (None, existing) => {
                    drop(existing);
                    thread::sleep(Duration::from_millis(10));
                }
            }
        }
    }

    fn fill(
        &self,
        draft: &Path,
        layer: &Layer,
        below: &[OnceLock<Result<Unpacked>>],
    ) -> Result<()> {
        let failure = || format!("cannot unpack the layer {}", layer.blob.digest.short());
        let (files, place) = (draft.join(FILES), self.place);
        fs::create_dir(&files)
            .and_then(|()| self.office.hand_over(&files))
            .with_context(failure)?;
        let archive = layer.is_plain().then(|| layer.path.clone());
        let mut clerk = self.office.start(Task::Unpack { layer: draft.into(), place, archive })?;
        if !layer.is_plain() {
            clerk.feed(layer.open()?).with_context(failure)?;
        }
        let (size, loose): (u64, LooseEnds) = decode(&clerk.answer()?)?;
        if !loose.is_empty() {
            let path = |result: &OnceLock<Result<Unpacked>>| {
                result.wait().as_ref().map(|it| it.path.clone()).map_err(Error::clone)
            };
            let base = below.iter().rev().map(path).collect::<Result<_>>()?;
            let mut clerk = self.office.start(Task::Mend { layer: draft.into(), place, base })?;
            clerk.feed(&encode(&loose)[..]).with_context(failure)?;
            clerk.answer()?;
        }
        fs::write(draft.join(&*UNSETTLED), size.to_string()).with_context(failure)
    }
}

impl Office {
    /// Each copy's chain id and directory.
    fn copies(&self) -> Result<Vec<(Digest, PathBuf)>> {
        let entries = match fs::read_dir(self.home.path().join(LAYERS)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.context("cannot list the unpacked layers")?,
        };
        let copy =
            |path: PathBuf| Some((Digest::from_hex(path.file_prefix()?.to_str()?).ok()?, path));
        Ok(entries.flatten().filter_map(|entry| copy(entry.path())).collect())
    }

    pub(crate) fn sizes_of_copies(&self) -> Result<Vec<(Digest, u64)>> {
        let size = |dir: &Path| {
            let marker =
                fs::read_dir(dir).ok()?.flatten().find(|entry| entry.file_name() != FILES)?;
            fs::read_to_string(marker.path()).ok()?.parse().ok()
        };
        Ok(self.copies()?.into_iter().map(|(id, dir)| (id, size(&dir).unwrap_or(0))).collect())
    }

    pub(crate) fn discard_copies(&self, mut chain_ids: Vec<Digest>) -> Result<()> {
        chain_ids.sort();
        for (_, path) in self.copies()?.iter().filter(|(id, _)| chain_ids.binary_search(id).is_ok())
        {
            if let Ok(Locked::Yes(lock)) = Lock::exclusive(path) {
                self.discard(path, lock)?;
            }
        }
        self.clear_scratch()
    }
}

//! Which directories a sandbox's `cow` mounts had when it was created.
//!
//! Times cannot tell a directory that the user moved into place, with old files in it, from one
//! that they merely worked in. Its inode can. The census is bounded, since a create waits for it,
//! and a directory that it missed is in doubt, which costs a conflict and never a file.

use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::PathBuf;

use pinfold_core::{Mount, MountMode, Spec};

/// About 2 ms of work.
const MAX_NAMES: usize = 2000;
/// What opening a directory costs, in names.
const DIRECTORY: usize = 10;

/// Each directory's inode, by its path inside.
pub(crate) type Census = BTreeMap<PathBuf, u64>;

/// The work of taking it, the shallowest directories first, if there is any.
pub(crate) fn prepare(spec: &Spec) -> Option<impl FnOnce() -> Census + use<>> {
    let cows = spec.mounts.iter().filter(|mount| mount.mode == MountMode::CopyOnWrite);
    let mut ahead: VecDeque<_> =
        cows.map(|Mount { host, guest, .. }| (host.clone(), guest.clone())).collect();
    (!ahead.is_empty()).then_some(move || {
        let (mut census, mut left) = (Census::new(), MAX_NAMES);
        let top =
            |(host, guest): &(PathBuf, PathBuf)| Some((guest.clone(), host.metadata().ok()?.ino()));
        census.extend(ahead.iter().filter_map(top));
        while left > 0
            && let Some((host, guest)) = ahead.pop_front()
        {
            left = left.saturating_sub(DIRECTORY);
            for entry in fs::read_dir(host).into_iter().flatten().flatten().take(left) {
                left -= 1;
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    let (name, inside) = (entry.file_name(), guest.join(entry.file_name()));
                    census.insert(inside.clone(), entry.ino());
                    // People do not work in these, and they would use up the allowance.
                    if !(name.as_encoded_bytes().starts_with(b".")
                        || name == "node_modules"
                        || name == "target")
                    {
                        ahead.push_back((entry.path(), inside));
                    }
                }
            }
        }
        census
    })
}

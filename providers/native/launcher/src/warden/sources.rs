//! The host trees that root lends to a sandbox.
//!
//! Root's files would belong to nobody inside, so each tree is id-mapped, which takes root. An
//! ordinary user is mapped into its sandbox, and init opens its trees directly.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use pinfold_core::{Context, ErrorKind, MountMode, Result};
use pinfold_native_plan::{Ids, Plan};
use rustix::mount::MountAttrFlags;

use super::ids::{Layout, Namespace, Pair};
use crate::init::mounts::clone_tree;
use crate::sys::restrict_mounts;

/// The root filesystem if it is a directory, then each mount.
pub(super) fn open(plan: &Plan, sandbox: &Namespace, user: Pair) -> Result<Vec<OwnedFd>> {
    if !matches!(plan.site.ids, Ids::Root) {
        return Ok(Vec::new());
    }
    // In a mount it is the sandbox's user, whoever that is, who owns what the caller owns.
    let swap = user != (0, 0) && !plan.mounts.is_empty();
    let swapped =
        swap.then(|| Namespace::scratch(&Ids::Root, Layout::CallerAt(user))).transpose()?;
    let rootfs = plan.rootfs.iter().map(|path| lend(path, MountMode::CopyOnWrite, sandbox));
    let mounts = plan
        .mounts
        .iter()
        .map(|mount| lend(&mount.host, mount.mode, swapped.as_ref().unwrap_or(sandbox)));
    rootfs.chain(mounts).collect()
}

fn lend(path: &Path, mode: MountMode, ids: &Namespace) -> Result<OwnedFd> {
    let failure = || format!("cannot mount `{}`", path.display());
    let tree = clone_tree(path, mode != MountMode::CopyOnWrite).with_context(failure)?;
    let mapped = restrict_mounts(tree.as_fd(), MountAttrFlags::empty(), Some(ids.as_fd()));
    match mode {
        // Unmapped, it shows only what everyone may read, which is no weaker.
        MountMode::ReadOnly => Ok(tree),
        _ => mapped.map(|()| tree).with_context(failure).map_err(|error| {
            error.with_kind(ErrorKind::Unsupported).with_hint(
                "root needs an id-mapped mount for this, which this filesystem or kernel lacks: \
                 run as an ordinary user, or copy the files in with `pinfold cp`",
            )
        }),
    }
}

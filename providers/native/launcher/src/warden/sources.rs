//! The host trees that root lends to a sandbox.
//!
//! Root's files would belong to nobody inside, so each tree is id-mapped, which takes root. An
//! ordinary user is mapped into its sandbox, and init opens its trees directly.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use pinfold_core::{Context, ErrorKind, Mount, MountMode, Result};
use pinfold_native_plan::{Ids, Pair, Plan};
use rustix::mount::MountAttrFlags;

use super::ids::{Layout, Namespace};
use crate::init::mounts::clone_tree;
use crate::sys::restrict_mounts;

pub(crate) struct Lender<'a> {
    plan: &'a Plan,
    sandbox: &'a Namespace,
    user: Pair,
    /// The map for mounts where the user is not root, once one is needed.
    swapped: Option<Namespace>,
}

impl<'a> Lender<'a> {
    pub(crate) fn new(plan: &'a Plan, sandbox: &'a Namespace, user: Pair) -> Self {
        Self { plan, sandbox, user, swapped: None }
    }

    /// The root filesystem if it is a directory, then each mount.
    pub(super) fn all(mut self) -> Result<Vec<OwnedFd>> {
        if !matches!(self.plan.site.ids, Ids::Root) {
            return Ok(Vec::new());
        }
        let rootfs = self.plan.rootfs().map(|path| self.rootfs(path));
        rootfs.into_iter().chain(self.plan.mounts.iter().map(|mount| self.mount(mount))).collect()
    }

    pub(crate) fn rootfs(&self, path: &Path) -> Result<OwnedFd> {
        lend(path, MountMode::CopyOnWrite, Some(self.sandbox))
    }

    /// In a mount it is the sandbox's user, whoever that is, who owns what the caller owns.
    pub(crate) fn mount(&mut self, mount: &Mount) -> Result<OwnedFd> {
        let scratch = |layout| Namespace::scratch(&Ids::Root, layout);
        let lend = |ids| lend(&mount.host, mount.mode, ids);
        match (self.plan.is_volume(mount), self.user == (0, 0), &mut self.swapped) {
            // A volume's files have the sandboxes' ids already.
            (true, true, _) => lend(None),
            (true, false, _) => lend(Some(&scratch(Layout::Swapped(self.user))?)),
            (false, true, _) => lend(Some(self.sandbox)),
            (false, false, Some(swapped)) => lend(Some(swapped)),
            (false, false, none) => lend(Some(none.insert(scratch(Layout::CallerAt(self.user))?))),
        }
    }
}

fn lend(path: &Path, mode: MountMode, ids: Option<&Namespace>) -> Result<OwnedFd> {
    let failure = || format!("cannot mount `{}`", path.display());
    let tree = clone_tree(path, mode != MountMode::CopyOnWrite).with_context(failure)?;
    let mapped = restrict_mounts(tree.as_fd(), MountAttrFlags::empty(), ids.map(AsFd::as_fd));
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

//! The trees that a sandbox's files come from, and the overlays on them.

use std::fs::File;
use std::io::{self, BufReader};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use pinfold_core::{Context, Error, ErrorKind, Mount, MountMode, Result};
use pinfold_layer::remove;
use pinfold_native_plan::layout::FILES;
use pinfold_native_plan::{Ids, Keep, Plan, saved};
use rustix::fs::{self, Gid, Mode, OFlags, Uid};
use rustix::mount::{self, MountAttrFlags, MountPropagationFlags};

use super::mounts::{self, INERT, attach, clone_tree};
use crate::handoff::Descriptors;
use crate::sys::restrict_mounts;
use crate::warden::site;

/// Room that a restart frees. On a disk with none, overlayfs would mount read-only, and the files
/// that fill it could never be deleted.
const SPARE_DIRS: [&str; 4] = ["spare-0", "spare-1", "spare-2", "spare-3"];

/// All that must be opened while we are still the caller: no one else may enter its home.
pub(super) struct Layers {
    /// The sandbox's directory, which serves as a place to attach things before the pivot.
    stage: OwnedFd,
    scaffold: OwnedFd,
    rootfs: Option<OwnedFd>,
    /// What lies below the scaffold otherwise, the topmost first.
    image: Vec<OwnedFd>,
    layer: [OwnedFd; 2],
    /// Each mount's tree and, for `cow`, its layer.
    mounts: Vec<(OwnedFd, Option<[OwnedFd; 2]>)>,
    /// For each mount, the changes that saved memory expects to find in it.
    inherited: Vec<Option<File>>,
}

fn cannot_mount(host: &Path) -> impl Fn() -> String {
    move || format!("cannot mount `{}`", host.display())
}

impl Layers {
    pub(super) fn open(
        plan: &Plan,
        scaffold: &Path,
        underlay: Option<&Path>,
        mut lent: Descriptors,
    ) -> Result<Self> {
        const FAILURE: &str = "cannot open the sandbox's layers";
        let everything = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        mount::mount_change("/", everything).context("cannot use the new user namespace")?;
        let open = |dir: &dyn AsFd, path: &Path| {
            fs::openat(
                dir.as_fd(),
                path,
                OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC,
                Mode::empty(),
            )
        };
        let stage = open(&fs::CWD, &site::path(&plan.site)).context(FAILURE)?;
        let disk: Option<OwnedFd> =
            plan.disk.as_ref().map(|_| lent.take()).transpose().context(FAILURE)?;

        let mut tree = |path: &Path, mode| match plan.site.ids {
            Ids::Root => lent.take().with_context(cannot_mount(path)),
            _ => clone_tree(path, mode != MountMode::CopyOnWrite)
                .with_context(cannot_mount(path))
                .map_err(|error| match error.kind() {
                    ErrorKind::InvalidInput => error.with_hint(
                        "an ordinary user cannot layer over a directory that has mounts below it",
                    ),
                    _ => error,
                }),
        };
        let layer = |mount| -> io::Result<[OwnedFd; 2]> {
            let [upper, work] = site::layer_names(mount)
                .map(|name| open(disk.as_ref().unwrap_or(&stage), name.as_ref()));
            Ok([upper?, work?])
        };
        let rootfs = plan.rootfs().map(|path| tree(path, MountMode::CopyOnWrite)).transpose()?;
        let mut mounts = Vec::new();
        for (index, Mount { host, mode, .. }) in plan.mounts.iter().enumerate() {
            let own_layer = (*mode == MountMode::CopyOnWrite).then(|| layer(Some(index)));
            mounts.push((tree(host, *mode)?, own_layer.transpose().context(FAILURE)?));
        }
        let (layer, scaffold) =
            (layer(None).context(FAILURE)?, open(&fs::CWD, scaffold).context(FAILURE)?);
        let image =
            plan.layers().iter().map(|layer| layer.join(FILES)).chain(underlay.map(Into::into));
        let image =
            image.map(|dir| open(&fs::CWD, &dir)).collect::<Result<_, _>>().context(FAILURE)?;
        disk.iter().try_for_each(|disk| attach(disk, &stage, "")).context(FAILURE)?;
        let resume =
            plan.enclosure.as_ref().and_then(|it| it.resume.as_ref()).filter(|_| !plan.restart);
        let inherited = (0..mounts.len())
            .map(|index| File::open(resume?.join(saved::changes(index))).ok())
            .collect();
        Ok(Self { stage, scaffold, rootfs, image, layer, mounts, inherited })
    }

    /// Layers a private, writable view over `lower`.
    fn overlay(
        &self,
        plan: &Plan,
        lower: Option<&OwnedFd>,
        scaffold: bool,
        layer: &[OwnedFd; 2],
    ) -> io::Result<OwnedFd> {
        if let Some(lower) = lower {
            // Before Linux 6.15 a layer must be attached somewhere.
            restrict_mounts(lower.as_fd(), MountAttrFlags::empty(), None)?;
            attach(lower, &self.stage, "")?;
        }
        if plan.restart {
            // A layer that was not durable has left a marker here, which forbids its reuse.
            remove::empty(layer[1].try_clone()?, None)?;
            if plan.disk.is_some() {
                // The room that this made can be used only once the journal has it.
                fs::syncfs(&layer[1])?;
            }
        }
        let own = [&self.scaffold].into_iter().chain(&self.image).filter(|_| scaffold);
        let lowers: Vec<_> = own.chain(lower).map(AsFd::as_fd).collect();
        let flags = if scaffold { MountAttrFlags::MOUNT_ATTR_NODEV } else { INERT };
        let overlay = mounts::overlay(&lowers, layer, plan.keep == Keep::Everything, flags)?;
        for name in SPARE_DIRS.iter().filter(|_| plan.disk.is_some()) {
            let _ = fs::mkdirat(&layer[1], *name, Mode::RWXU);
        }
        Ok(overlay)
    }

    /// The root filesystem, attached where the pivot can find it.
    pub(super) fn root(&self, plan: &Plan) -> Result<OwnedFd> {
        let root = self.overlay(plan, self.rootfs.as_ref(), true, &self.layer);
        root.and_then(|root| attach(&root, &self.stage, "").map(|()| root))
            .map_err(|error| no_overlay(plan, error))
    }

    /// What the plan's mount with this index shows.
    pub(super) fn view(&self, plan: &Plan, index: usize) -> io::Result<OwnedFd> {
        let (tree, Some(layer)) = &self.mounts[index] else {
            return self.mounts[index].0.try_clone();
        };
        if let Some(changes) = &self.inherited[index] {
            pinfold_layer::unpack(
                &mut BufReader::with_capacity(pinfold_tree::BUFFER, changes),
                layer[0].try_clone()?,
            )?;
            super::inherit::mark_edits(tree, &layer[0])?;
        }
        if !plan.restart {
            mirror_attributes(tree, &layer[0])?;
        }
        self.overlay(plan, Some(tree), false, layer)
    }
}

/// The top of an overlay shows the mode and owner of its upper directory.
fn mirror_attributes(lower: &OwnedFd, upper: &OwnedFd) -> io::Result<()> {
    let stat = fs::fstat(lower)?;
    // An owner that the sandbox has no id for leaves it to the caller.
    let _ = fs::fchown(upper, Some(Uid::from_raw(stat.st_uid)), Some(Gid::from_raw(stat.st_gid)));
    Ok(fs::fchmod(upper, Mode::from_raw_mode(stat.st_mode))?)
}

fn no_overlay(plan: &Plan, cause: io::Error) -> Error {
    Error::new(ErrorKind::Unavailable, "cannot mount an overlay for the sandbox's root").with_cause(cause).with_hint(format!(
        "`{}` must be on a local filesystem with room, such as ext4, XFS or Btrfs (in a container, a volume): set PINFOLD_HOME to one",
        plan.site.home.display()
    ))
}

//! Building the sandbox's root filesystem, and moving into it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use pinfold_core::{Context, Error, ErrorKind, Mount, MountMode, Result};
use pinfold_guest::GuardedDisk;
use pinfold_native_plan::{Cgroups, Ids, Keep, Plan};
use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, Uid};
use rustix::mount::{self, MountAttrFlags, MountPropagationFlags, OpenTreeFlags, UnmountFlags};
use rustix::{process, stdio};

use super::mounts::{self, INERT, READ_ONLY, attach, bind_read_only, clone_tree, new_filesystem};
use crate::handoff::Descriptors;
use crate::sys::restrict_mounts;
use crate::warden::{remove, site};

/// The host's devices that a sandbox shares.
pub(crate) const DEVICES: [&str; 6] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];

/// What the `host` image shows. On most hosts all but the first are links into it.
pub(crate) const PROGRAM_DIRS: [&str; 7] =
    ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"];

/// Parts of `/proc` that tell of the host or its other users. Those that only the host's root may
/// read need no cover, but get one in case a kernel slips.
const HIDDEN_FILES: [&str; 9] = [
    "cmdline",
    "interrupts",
    "kcore",
    "key-users",
    "keys",
    "latency_stats",
    "sched_debug",
    "timer_list",
    "sysrq-trigger",
];
const HIDDEN_DIRS: [&str; 6] = ["acpi", "asound", "bus", "fs", "irq", "scsi"];

/// All that must be opened while we are still the caller: no one else may enter its home.
pub(super) struct Sources {
    /// The sandbox's directory, which serves as a place to attach things before the pivot.
    stage: OwnedFd,
    scaffold: OwnedFd,
    rootfs: Option<OwnedFd>,
    layer: [OwnedFd; 2],
    /// Each mount's tree and, for `cow`, its layer.
    mounts: Vec<(OwnedFd, Option<[OwnedFd; 2]>)>,
}

fn cannot_mount(host: &Path) -> impl Fn() -> String {
    move || format!("cannot mount `{}`", host.display())
}

impl Sources {
    pub(super) fn open(plan: &Plan, scaffold: &Path, mut lent: Descriptors) -> Result<Self> {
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
        let rootfs =
            plan.rootfs.as_ref().map(|path| tree(path, MountMode::CopyOnWrite)).transpose()?;
        let mut mounts = Vec::new();
        for (index, Mount { host, mode, .. }) in plan.mounts.iter().enumerate() {
            let own_layer = (*mode == MountMode::CopyOnWrite).then(|| layer(Some(index)));
            mounts.push((tree(host, *mode)?, own_layer.transpose().context(FAILURE)?));
        }
        let (layer, scaffold) =
            (layer(None).context(FAILURE)?, open(&fs::CWD, scaffold).context(FAILURE)?);
        disk.iter().try_for_each(|disk| attach(disk, &stage, "")).context(FAILURE)?;
        Ok(Self { stage, scaffold, rootfs, layer, mounts })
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
        }
        let lowers: Vec<_> =
            scaffold.then_some(&self.scaffold).into_iter().chain(lower).map(AsFd::as_fd).collect();
        let flags = if scaffold { MountAttrFlags::MOUNT_ATTR_NODEV } else { INERT };
        mounts::overlay(&lowers, layer, plan.keep == Keep::Everything, flags)
    }
}

/// The new root, attached but not yet entered.
pub(super) struct Root {
    root: OwnedFd,
    proc: OwnedFd,
    /// An empty directory, to cover others with.
    blank: OwnedFd,
    disks: Vec<GuardedDisk>,
}

impl Root {
    pub(super) fn assemble(plan: &Plan, sources: Sources) -> Result<Self> {
        let root = sources
            .overlay(plan, sources.rootfs.as_ref(), true, &sources.layer)
            .map_err(|error| no_overlay(plan, error))?;
        let no_programs = INERT | MountAttrFlags::MOUNT_ATTR_NOEXEC;
        let proc = new_filesystem("proc", &[("source", "proc")], no_programs).map_err(no_proc)?;
        let build = || -> io::Result<Self> {
            attach(&root, &sources.stage, "")?;
            let blank = copy_of(&sources.scaffold, "proc")?;
            restrict_mounts(blank.as_fd(), READ_ONLY, None)?;
            // Copies can be made only of what is attached. `/proc` goes on top of it.
            attach(&blank, &root, "proc")?;
            let guarded = plan.disk.is_none().then(|| root.try_clone()).transpose()?;
            let disks = Vec::from_iter(
                guarded.map(|file| GuardedDisk { file, reserve: plan.disk_reserve }),
            );
            let this = Self { root, proc, blank, disks };
            this.mount_system(plan).map(|()| this)
        };
        let mut this = build().context("cannot build the sandbox's root filesystem")?;
        for (mount, (tree, layer)) in plan.mounts.iter().zip(&sources.mounts) {
            let failure = || {
                format!("cannot mount `{}` at `{}`", mount.host.display(), mount.guest.display())
            };
            let view = match layer {
                Some(layer) => {
                    (!plan.restart)
                        .then(|| mirror_attributes(tree, &layer[0]))
                        .transpose()
                        .with_context(failure)?;
                    sources.overlay(plan, Some(tree), false, layer)
                }
                None => tree.try_clone(),
            };
            view.and_then(|view| this.mount(plan, mount, view)).with_context(failure)?;
        }
        Ok(this)
    }

    fn mount_system(&self, plan: &Plan) -> io::Result<()> {
        let root = &self.root;
        attach(&self.proc, root, "proc")?;
        for device in DEVICES {
            attach(clone_tree(device.as_ref(), false)?, root, &device[1..])?;
        }
        let terminals =
            [("source", "devpts"), ("ptmxmode", "0666"), ("mode", "0620"), ("max", "256")];
        attach(
            new_filesystem("devpts", &terminals, MountAttrFlags::MOUNT_ATTR_NOSUID)?,
            root,
            "dev/pts",
        )?;
        // Docker's 64 MiB breaks browsers and data loaders. Half leaves room to delete what fills it.
        let size = (plan.memory / 2).to_string();
        attach(
            new_filesystem("tmpfs", &[("source", "shm"), ("size", &size)], INERT)?,
            root,
            "dev/shm",
        )?;
        // Of `/sys`, programs need only the number and kind of the CPUs.
        optional(bind_read_only("/sys/devices/system/cpu", root, "sys/devices/system/cpu"))?;
        match &plan.rootfs {
            Some(rootfs) => self.hide_home(plan, rootfs, Path::new("/")),
            None => {
                for dir in PROGRAM_DIRS
                    .iter()
                    .filter(|dir| std::fs::symlink_metadata(dir).is_ok_and(|it| it.is_dir()))
                {
                    bind_read_only(dir, root, &dir[1..])?;
                    self.hide_home(plan, dir.as_ref(), dir.as_ref())?;
                }
                self.hide(Path::new("/usr/local/etc"))
            }
        }
    }

    fn mount(&mut self, plan: &Plan, mount: &Mount, view: OwnedFd) -> io::Result<()> {
        restrict_mounts(
            view.as_fd(),
            if mount.mode == MountMode::ReadOnly { READ_ONLY } else { INERT },
            None,
        )?;
        let place =
            mounts::mount_point(self.root.as_fd(), &mount.guest, mounts::is_directory(&view)?)?;
        attach(&view, place, "")?;
        self.hide_home(plan, &mount.host, &mount.guest)?;
        if mount.mode == MountMode::ReadWrite {
            let disk = fs::fstatvfs(&view)?;
            let reserve = plan.disk_reserve.min(disk.f_blocks * disk.f_frsize / 10);
            self.disks.push(GuardedDisk { file: view, reserve });
        }
        Ok(())
    }

    /// Covers the provider's home where `host`, shown at `guest`, contains it. It holds the other
    /// sandboxes' files and sockets, and a socket answers even through a read-only mount.
    fn hide_home(&self, plan: &Plan, host: &Path, guest: &Path) -> io::Result<()> {
        plan.site.home.strip_prefix(host).map_or(Ok(()), |rest| self.hide(&guest.join(rest)))
    }

    fn hide(&self, dir: &Path) -> io::Result<()> {
        match mounts::resolve(&self.root, dir) {
            // What we cannot reach, the workload cannot.
            Err(rustix::io::Errno::NOENT | rustix::io::Errno::ACCESS) => Ok(()),
            place => attach(copy_of(&self.blank, "")?, place?, ""),
        }
    }

    /// Pivots into it and lets go of the host's mounts. Returns the disks to guard, and a writable
    /// view of `/proc`.
    pub(super) fn enter(self, plan: &Plan) -> Result<(Vec<GuardedDisk>, OwnedFd)> {
        let enter = || -> io::Result<OwnedFd> {
            self.show_limits(plan)?;
            // If the host runs out of memory, sandboxes go first.
            let _ = std::fs::write("/proc/self/oom_score_adj", "500");
            let settings = copy_of(&self.proc, "")?;
            self.mask_proc()?;
            process::fchdir(&self.root)?;
            process::pivot_root(".", ".")?;
            mount::unmount(".", UnmountFlags::DETACH)?;
            process::chdir("/")?;
            // Ours are the host's, and a command without input inherits the first.
            let null = fs::open("/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
            [stdio::dup2_stdin, stdio::dup2_stdout, stdio::dup2_stderr]
                .iter()
                .try_for_each(|replace| replace(&null))?;
            Ok(settings)
        };
        let settings = enter().context("cannot enter the sandbox's root filesystem")?;
        Ok((self.disks, settings))
    }

    /// Runtimes such as Java, Go and Node size their heaps and thread pools by these files.
    fn show_limits(&self, plan: &Plan) -> io::Result<()> {
        let views = match &plan.site.cgroups {
            Some(Cgroups::V1 { memory, cpu, .. }) => {
                vec![(memory, "sys/fs/cgroup/memory"), (cpu, "sys/fs/cgroup/cpu")]
            }
            Some(Cgroups::V2 { dir, .. }) => vec![(dir, "sys/fs/cgroup")],
            None => Vec::new(),
        };
        views
            .into_iter()
            .try_for_each(|(dir, place)| optional(bind_read_only(dir, &self.root, place)))
    }

    fn mask_proc(&self) -> io::Result<()> {
        let present = |name: &&str| fs::statat(&self.proc, *name, AtFlags::empty()).is_ok();
        for name in HIDDEN_FILES.into_iter().filter(present) {
            attach(clone_tree("/dev/null".as_ref(), false)?, &self.proc, name)?;
        }
        for name in HIDDEN_DIRS.into_iter().filter(present) {
            attach(copy_of(&self.blank, "")?, &self.proc, name)?;
        }
        // The guest's own entry has files, such as its OOM score, that root inside could write.
        for name in ["sys", "1"] {
            let view = copy_of(&self.proc, name)?;
            restrict_mounts(view.as_fd(), READ_ONLY, None)?;
            attach(view, &self.proc, name)?;
        }
        Ok(())
    }
}

fn copy_of(dir: &OwnedFd, name: &str) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    Ok(mount::open_tree(dir, name, flags)?)
}

/// For a view that only informs: a host may lack it, or keep it from us.
fn optional(bound: io::Result<()>) -> io::Result<()> {
    use io::ErrorKind::{NotFound, PermissionDenied};
    bound.or_else(|error| {
        if matches!(error.kind(), NotFound | PermissionDenied) { Ok(()) } else { Err(error) }
    })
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

fn no_proc(cause: io::Error) -> Error {
    let error = Error::new(ErrorKind::Unavailable, "cannot mount /proc for the sandbox");
    match cause.kind() {
        io::ErrorKind::PermissionDenied => error
            .with_cause("parts of this machine's /proc are masked, as a container runtime does")
            .with_hint(
                "start the outer container with `--security-opt systempaths=unconfined` (Docker), \
             `--security-opt unmask=ALL` (Podman) or `procMount: Unmasked` (Kubernetes)",
            ),
        _ => error.with_cause(cause),
    }
}

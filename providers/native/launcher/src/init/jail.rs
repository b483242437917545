//! What a porter and its monitor see in place of the sandbox's files.
//!
//! It is a small tmpfs with the host's programs, read-only, and one writable directory.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use pinfold_core::{Context, Error, ErrorKind, Result};
use pinfold_native_plan::layout::{LOCAL_DISK, WORK};
use pinfold_native_plan::{Enclosure, Plan, saved};
use rustix::fs::CWD;
use rustix::mount::MountAttrFlags;

use super::mounts::{self, INERT, READ_ONLY, attach, bind, bind_read_only, clone_tree};
use super::system::{self, DEVICES, PROGRAM_DIRS};
use crate::sys::restrict_mounts;
use crate::warden::site;

/// Places inside the jail.
pub(crate) mod place {
    pub(crate) const WORK: &str = "/work";
    pub(crate) const RESUME: &str = "/resume";
    pub(crate) const DISK: &str = "/disk";
    pub(crate) const KERNEL: &str = "/kernel";
    pub(crate) const INITRAMFS: &str = "/initramfs";
    /// The sandbox's root, and then its other trees, by number.
    pub(crate) const TREES: &str = "/trees";
}

/// All that must be opened while we are still the caller.
pub(super) struct Jail {
    trees: Vec<(OwnedFd, PathBuf)>,
    /// A machine's modules: for its workload to see, and for its kernel to load.
    pub(super) modules: Option<[OwnedFd; 2]>,
    pub(super) kvm: Option<File>,
    pub(super) launcher: File,
}

fn tree(path: &Path, flags: MountAttrFlags) -> Result<OwnedFd> {
    let tree = clone_tree(path, true);
    tree.and_then(|tree| restrict_mounts(tree.as_fd(), flags, None).map(|()| tree))
        .with_context(|| format!("cannot open `{}`", path.display()))
}

impl Jail {
    pub(super) fn open(plan: &Plan, Enclosure { monitor, resume, .. }: &Enclosure) -> Result<Self> {
        let mut shown =
            Vec::from_iter(resume.iter().map(|dir| (dir.join(saved::STATE), place::RESUME.into())));
        if let Some(machine) = monitor.machine().filter(|_| resume.is_none()) {
            shown.push((machine.kernel.clone(), place::KERNEL.into()));
            shown.push((machine.initramfs.clone(), place::INITRAMFS.into()));
        }
        let program = monitor.program();
        if !PROGRAM_DIRS.iter().any(|dir| program.starts_with(dir)) {
            // QEMU finds its firmware and libraries from where it lies.
            let prefix = program.ancestors().nth(2).filter(|_| monitor.machine().is_some());
            let beside =
                prefix.into_iter().flat_map(|it| ["lib", "share/qemu"].map(|dir| it.join(dir)));
            let own = beside.filter(|dir| dir.is_dir()).chain([program.clone()]);
            shown.extend(own.map(|path| (path.clone(), path)));
        }
        let shown = shown.into_iter().map(|(host, place)| Ok((tree(&host, READ_ONLY)?, place)));
        let mut trees = shown.collect::<Result<Vec<_>>>()?;
        trees.push((tree(&site::path(&plan.site).join(WORK), INERT)?, place::WORK.into()));

        let kvm =
            monitor.uses_kvm().then(|| File::options().read(true).write(true).open("/dev/kvm"));
        Ok(Self {
            trees,
            modules: monitor
                .machine()
                .map(|it| {
                    Ok::<_, Error>([tree(&it.modules, READ_ONLY)?, tree(&it.modules, READ_ONLY)?])
                })
                .transpose()?,
            kvm: kvm.transpose().map_err(no_kvm)?,
            launcher: File::open(&plan.launcher).context("cannot open the launcher")?,
        })
    }

    /// Adds the machine's own disk, once the place of the writable layers is mounted.
    pub(super) fn add_disk(&mut self, plan: &Plan) -> Result<()> {
        if plan.has_local_disk() {
            let disk = tree(&site::path(&plan.site).join(LOCAL_DISK), INERT)?;
            self.trees.push((disk, place::DISK.into()));
        }
        Ok(())
    }

    /// Adds the trees of the sandbox's files. A porter needs them here although it has descriptors:
    /// Linux keeps a mount point from being renamed or removed only within the caller's namespace.
    pub(super) fn add_trees(&mut self, trees: &[OwnedFd]) -> io::Result<()> {
        let places = (0..).map(|number: usize| Path::new(place::TREES).join(number.to_string()));
        for (tree, place) in trees.iter().zip(places) {
            self.trees.push((tree.try_clone()?, place));
        }
        Ok(())
    }

    /// Builds it over the current directory, and enters it. Returns a writable view of `/proc/sys`.
    pub(super) fn build(&mut self, plan: &Plan) -> Result<OwnedFd> {
        let proc = system::new_proc()?;
        let mut build = || -> io::Result<OwnedFd> {
            let options = [("source", "jail"), ("mode", "0755"), ("size", "32m")];
            let top = mounts::new_filesystem("tmpfs", &options, INERT)?;
            attach(&top, CWD, "")?;
            rustix::process::fchdir(&top)?;
            ["proc", "tmp"].into_iter().try_for_each(fs::create_dir)?;
            attach(&proc, CWD, "proc")?;
            let kvm = self.kvm.as_ref().map(|_| "/dev/kvm");
            for device in DEVICES.into_iter().chain(kvm) {
                bind(device, make_place(device.as_ref(), false)?)?;
            }
            let others = ["/etc/ld.so.cache", "/etc/alternatives", "/sys/devices/system/cpu"];
            for path in PROGRAM_DIRS.into_iter().chain(others).map(Path::new) {
                match fs::symlink_metadata(path) {
                    Ok(it) if it.is_symlink() => symlink(fs::read_link(path)?, make_parent(path)?)?,
                    Ok(it) => bind_read_only(path, make_place(path, it.is_dir())?)?,
                    Err(_) => {}
                }
            }
            let is_shown =
                |dir: &&Path| PROGRAM_DIRS.iter().any(|it| dir.starts_with(it)) && dir.is_dir();
            for dir in plan.site.state().chain([Path::new("/usr/local/etc")]).filter(is_shown) {
                attach(mounts::new_filesystem("tmpfs", &[], READ_ONLY)?, CWD, make_parent(dir)?)?;
            }
            // A mount of its own, so that one call takes all of them from a monitor.
            attach(
                mounts::new_filesystem("tmpfs", &options, INERT)?,
                CWD,
                make_place(place::TREES.as_ref(), true)?,
            )?;
            for (tree, place) in self.trees.drain(..) {
                attach(&tree, CWD, make_place(&place, mounts::is_directory(&tree)?)?)?;
            }
            mounts::open_place("proc/sys")
        };
        build().context("cannot confine the sandbox's monitor")
    }
}

/// Returns `path` from the current directory.
fn make_parent(path: &Path) -> io::Result<&str> {
    let inside = path.strip_prefix("/").map_err(io::Error::other)?;
    inside.parent().map_or(Ok(()), fs::create_dir_all)?;
    inside.to_str().ok_or_else(|| io::ErrorKind::InvalidFilename.into())
}

fn make_place(path: &Path, is_dir: bool) -> io::Result<&str> {
    let inside = make_parent(path)?;
    if is_dir { fs::create_dir_all(inside) } else { fs::write(inside, "") }.map(|()| inside)
}

fn no_kvm(cause: io::Error) -> Error {
    Error::new(ErrorKind::Unavailable, "cannot open /dev/kvm")
        .with_cause(cause)
        .with_hint("`pinfold doctor` says what this machine lacks")
}

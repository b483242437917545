//! The sandbox's root filesystem: the user's mounts, and the move into it.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use pinfold_core::{Context, Mount, MountMode, Result};
use pinfold_guest::GuardedDisk;
use pinfold_native_plan::Plan;
use rustix::fs::{self, Mode, OFlags, StatVfsMountFlags};
use rustix::io::Errno;
use rustix::mount::{self, UnmountFlags};
use rustix::{process, stdio};

use super::layers::Layers;
use super::mounts::{self, READ_ONLY, attach};
use super::system;
use crate::sys::{allow_writes, restrict_mounts};

/// The new root, which is the current directory but not yet `/`.
pub(super) struct Root<'a> {
    plan: &'a Plan,
    layers: Layers,
    root: OwnedFd,
    blank: OwnedFd,
    /// Absent where a second boundary brings a kernel of its own.
    settings: Option<OwnedFd>,
    /// The devices of the sandbox's own layers.
    private: Vec<fs::Dev>,
    disks: Vec<GuardedDisk>,
}

/// What is still needed once the root is `/`.
pub(super) struct Entered {
    pub(super) disks: Vec<GuardedDisk>,
    /// A writable view of `/proc/sys`.
    pub(super) settings: OwnedFd,
}

impl<'a> Root<'a> {
    /// Makes the root, with the system's mounts.
    pub(super) fn begin(plan: &'a Plan, layers: Layers) -> Result<Self> {
        const FAILURE: &str = "cannot build the sandbox's root filesystem";
        let root = layers.root(plan)?;
        process::fchdir(&root).context(FAILURE)?;
        system::mount_programs(plan).context(FAILURE)?;
        let settings = plan.enclosure.is_none().then(|| system::mount(plan)).transpose()?;
        let build = || -> io::Result<Self> {
            let (blank, private) =
                (mounts::open_place(system::BLANK)?, vec![fs::fstat(&root)?.st_dev]);
            let guarded = plan.disk.is_none().then(|| root.try_clone()).transpose()?;
            let disks = Vec::from_iter(
                guarded.map(|file| GuardedDisk { file, reserve: plan.disk_reserve }),
            );
            let this = Self { plan, layers, root, blank, settings, private, disks };
            this.hide_home_in_programs()?;
            plan.rootfs().map_or(Ok(()), |rootfs| this.hide_home(rootfs, Path::new("/")))?;
            if plan.is_on_host() {
                this.hide(Path::new("/usr/local/etc"))?;
            }
            Ok(this)
        };
        build().context(FAILURE)
    }

    /// Adds the cgroups and the user's mounts, pivots, and lets go of the host's mounts.
    pub(super) fn enter(mut self) -> Result<Entered> {
        self.plan
            .site
            .cgroups
            .iter()
            .try_for_each(system::show_limits)
            .context("cannot show the sandbox its limits")?;
        self.mount_all()?;
        let settings = pivot().and_then(|()| self.settings.ok_or(io::ErrorKind::NotFound.into()));
        Ok(Entered {
            disks: self.disks,
            settings: settings.context("cannot enter the sandbox's root filesystem")?,
        })
    }

    /// Returns copies of the root and of each mount, for a kernel that mounts them anew, and the
    /// disks to guard. The root's copy has none of the mounts, so that it is no way around their
    /// rules. A mount's copy has those inside it, so that they cannot be taken off.
    pub(super) fn share(
        mut self,
        modules: Option<&OwnedFd>,
    ) -> Result<(Vec<OwnedFd>, Vec<GuardedDisk>)> {
        const FAILURE: &str = "cannot build the sandbox's root filesystem";
        // Where an image has no place for them, the kernel still loads what it needs by itself.
        if let Some(modules) = modules
            && let Ok(place) = self.place_for_modules()
        {
            attach(modules, place, "").context(FAILURE)?;
        }
        let root = mounts::copy_of(&self.root).context(FAILURE)?;
        let views = self.mount_all()?;
        let copies =
            views.iter().map(mounts::copy_of).collect::<io::Result<Vec<_>>>().context(FAILURE)?;
        Ok(([root].into_iter().chain(copies).collect(), self.disks))
    }

    fn place_for_modules(&self) -> io::Result<OwnedFd> {
        let lib = mounts::resolve(&self.root, "/lib".as_ref())?;
        let find =
            || mounts::mount_point(self.root.as_fd(), "/lib/modules".as_ref(), true, &self.private);
        match find() {
            // The host's programs are read-only, and a container has no modules of its own.
            Err(_) if self.plan.is_on_host() => {
                add_directory(&lib, "modules")?;
                // An overlay shows what was covered in its layers.
                self.hide_home_in_programs().and_then(|()| find())
            }
            found => found,
        }
    }

    /// Returns the top of each mount.
    fn mount_all(&mut self) -> Result<Vec<OwnedFd>> {
        let plan = self.plan;
        let mount = |(index, mount): (usize, &Mount)| {
            let view = self.layers.view(plan, index);
            view.and_then(|view| self.mount(mount, &view).map(|()| view)).with_context(|| {
                format!("cannot mount `{}` at `{}`", mount.host.display(), mount.guest.display())
            })
        };
        plan.mounts.iter().enumerate().map(mount).collect()
    }

    fn mount(&mut self, mount: &Mount, view: &OwnedFd) -> io::Result<()> {
        if self.settings.is_none()
            && ["/proc", "/sys", "/dev/pts"].iter().any(|it| mount.guest.starts_with(it))
        {
            return Err(mounts::vital_place());
        }
        // Mounts below the top stay read-only in any mode: nothing would guard their free space.
        let disk = fs::fstatvfs(view)?;
        restrict_mounts(view.as_fd(), READ_ONLY, None)?;
        if mount.mode != MountMode::ReadOnly && !disk.f_flag.contains(StatVfsMountFlags::RDONLY) {
            allow_writes(view.as_fd())?;
        }
        let is_dir = mounts::is_directory(view)?;
        attach(
            view,
            mounts::mount_point(self.root.as_fd(), &mount.guest, is_dir, &self.private)?,
            "",
        )?;
        if mount.mode == MountMode::ReadWrite {
            self.pin_path_to_home(mount)?;
        }
        self.hide_home(&mount.host, &mount.guest)?;
        match mount.mode {
            MountMode::ReadOnly => {}
            MountMode::CopyOnWrite => self.private.push(fs::fstat(view)?.st_dev),
            MountMode::ReadWrite => {
                let reserve = self.plan.disk_reserve.min(disk.f_blocks * disk.f_frsize / 10);
                self.disks.push(GuardedDisk { file: view.try_clone()?, reserve });
            }
        }
        Ok(())
    }

    /// Covers pinfold's state where it lies among the host's programs.
    fn hide_home_in_programs(&self) -> io::Result<()> {
        system::program_dirs(self.plan)
            .try_for_each(|dir| self.hide_home(dir.as_ref(), dir.as_ref()))
    }

    /// Covers pinfold's state where `host`, shown at `guest`, contains it. It holds the images, and
    /// the other sandboxes' files and sockets, and a socket answers even through a read-only mount.
    fn hide_home(&self, host: &Path, guest: &Path) -> io::Result<()> {
        let mut below = self.plan.site.state().filter_map(|dir| dir.strip_prefix(host).ok());
        below.try_for_each(|rest| self.hide(&guest.join(rest)))
    }

    /// Makes a mount point, which cannot be renamed, of each directory on the way to pinfold's
    /// state. Or the workload could put a home of its own there, with a launcher for us to run.
    fn pin_path_to_home(&self, mount: &Mount) -> io::Result<()> {
        let below = self.plan.site.state().filter_map(|dir| dir.strip_prefix(&mount.host).ok());
        let way: BTreeSet<&Path> = below.flat_map(|dir| dir.ancestors().skip(1)).collect();
        for dir in way.into_iter().filter(|dir| !dir.as_os_str().is_empty()) {
            let place = mounts::resolve(&self.root, &mount.guest.join(dir))?;
            attach(mounts::copy_of(&place)?, place, "")?;
        }
        Ok(())
    }

    fn hide(&self, dir: &Path) -> io::Result<()> {
        match mounts::resolve(&self.root, dir) {
            // What we cannot reach, the workload cannot.
            Err(Errno::NOENT | Errno::ACCESS) => Ok(()),
            place => attach(mounts::copy_of(&self.blank)?, place?, ""),
        }
    }
}

/// Covers `dir` with a read-only view that has one more directory.
fn add_directory(dir: &OwnedFd, name: &str) -> io::Result<()> {
    let extra = mounts::new_filesystem("tmpfs", &[], mounts::INERT)?;
    fs::mkdirat(&extra, name, Mode::from_raw_mode(0o755))?;
    // A layer must be mounted somewhere.
    attach(&extra, fs::CWD, "proc")?;
    let [upper, lower] = [dir, &extra].map(|fd| format!("/proc/self/fd/{}", fd.as_raw_fd()));
    let options = [("lowerdir", &*format!("{upper}:{lower}")), ("userxattr", "")];
    let view = mounts::new_filesystem("overlay", &options, READ_ONLY);
    mount::unmount("proc", UnmountFlags::DETACH)?;
    attach(view?, dir, "")
}

pub(super) fn pivot() -> io::Result<()> {
    process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    process::chdir("/")?;
    silence()
}

/// Our standard files lead to the host, and a command without input inherits the first.
pub(crate) fn silence() -> io::Result<()> {
    let null = fs::open("/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
    let replacements = [stdio::dup2_stdin, stdio::dup2_stdout, stdio::dup2_stderr];
    Ok(replacements.iter().try_for_each(|replace| replace(&null))?)
}

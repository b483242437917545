//! The mounts and cgroups that a machine's workload lives in.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use pinfold_core::{Context, Error, ErrorKind, Result};
use pinfold_guest::{Cgroup, CgroupEntry, Freezer, sys};
use pinfold_tunnel::message::Setup;
use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::CapabilitySet;

use super::{BOOT_ID, MODULES, own_modules};
use crate::init::mounts::{attach, bind, bind_read_only, open_place};
use crate::tenant::stem::Furnished;

const CGROUPS: &str = "sys/fs/cgroup";
/// The root of the workload's cgroup namespace, which holds its limits. It has no processes of its
/// own, so that Docker and systemd can divide it.
const WORKLOAD: &str = "sys/fs/cgroup/workload";
const COMMANDS: &str = "commands";
/// Where the machine's own disk is, for as long as its directories are being mounted.
const STAGE: &str = "/dev/.disk";

pub(in crate::tenant) struct Rooms {
    workload: OwnedFd,
    cgroup: Cgroup,
    modules: OwnedFd,
}

fn mount(kind: &str, place: &str, options: &std::ffi::CStr) -> io::Result<()> {
    Ok(mount::mount(kind, place, kind, MountFlags::NOSUID, options)?)
}

fn write(dir: &OwnedFd, name: &str, value: &str) -> io::Result<()> {
    let file = openat(dir, name, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    Ok(rustix::io::write(file, value.as_bytes()).map(drop)?)
}

impl Rooms {
    /// Moves into `root`. It looks up only what every root has.
    pub(in crate::tenant) fn enter(root: OwnedFd) -> Result<Self> {
        let enter = || -> io::Result<Self> {
            // Commands inherit it, and a cgroup whose processes all have ours would hang when full.
            fs::write("/proc/self/oom_score_adj", "0")?;
            attach(&root, CWD, "/root")?;
            rustix::process::fchdir(&root)?;
            for (kind, place) in [("proc", "proc"), ("sysfs", "sys"), ("devtmpfs", "dev")] {
                mount(kind, place, c"")?;
            }
            devices()?;
            bind_read_only(BOOT_ID, "proc/sys/kernel/random/boot_id")?;
            let (workload, cgroup) = cgroups()?;
            let modules = open_place(MODULES)?;
            // Even out of sight, it would let a container inside get around a masked `/proc`.
            mount::unmount("/proc", UnmountFlags::DETACH)?;
            mount::mount_move(".", "/")?;
            rustix::process::chroot(".")?;
            // As on any server, which containers inside rely on.
            mount::mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC)?;
            Ok(Self { workload, cgroup, modules })
        };
        enter().context("cannot build the machine's root filesystem")
    }

    /// Adds what is this sandbox's own. `trees` are its mounts.
    pub(in crate::tenant) fn furnish(
        self,
        setup: &Setup,
        trees: Vec<OwnedFd>,
    ) -> Result<Furnished> {
        let limit = || -> io::Result<()> {
            write(&self.workload, "memory.max", &setup.memory.to_string())?;
            write(&self.workload, "pids.max", &setup.pids.to_string())?;
            // The host holds this one. Here it only tells runtimes how many threads to start.
            setup
                .cpus
                .map(|cpus| write(&self.workload, "cpu.max", &((cpus * 1e5) as u64).to_string()));
            let size = std::ffi::CString::new(format!("size={}", setup.memory / 2))?;
            Ok(mount::mount_remount("/dev/shm", MountFlags::NOSUID | MountFlags::NODEV, &*size)?)
        };
        limit().context("cannot limit the sandbox")?;
        if setup.systemd {
            // It would mount this itself, over the sandbox's mounts and the socket of its last run.
            fs::create_dir_all("/run")
                .and_then(|()| mount("tmpfs", "/run", c"mode=0755"))
                .context("cannot mount /run")?;
        }
        if !setup.local_dirs.is_empty() {
            mount_disk(&setup.local_dirs).context("cannot mount the machine's disk")?;
        }
        for (mount, tree) in setup.mounts.iter().zip(trees) {
            let place = &mount.place;
            make_place(place, mount.is_dir)
                .and_then(|()| attach(tree, open_place(place)?, ""))
                .with_context(|| format!("cannot mount `{}`", place.display()))?;
        }
        if setup.nested {
            self.load_kvm()?;
        }
        // Writes go straight through, but for those to mapped files.
        let writable =
            setup.mounts.iter().filter(|it| it.writable && it.is_dir).map(|it| it.place.as_path());
        let flushed = writable.chain(["/".as_ref()]).flat_map(File::open).map(Into::into).collect();
        let capabilities =
            rustix::thread::capabilities(None).map_or(CapabilitySet::all(), |it| it.permitted);
        Ok(Furnished { cgroup: self.cgroup, capabilities, cpus: None, disks: Vec::new(), flushed })
    }

    fn load_kvm(&self) -> Result<()> {
        let modules = own_modules(format!("/proc/self/fd/{}", self.modules.as_raw_fd()).as_ref());
        for name in ["kvm-amd", "kvm-intel"] {
            let _ = pinfold_modules::probe(&modules, name);
            if fs::set_permissions("/dev/kvm", fs::Permissions::from_mode(0o666)).is_ok() {
                return Ok(());
            }
        }
        Err(Error::new(ErrorKind::Unsupported, "the machine cannot have /dev/kvm")
            .with_cause("its kernel lacks KVM, or its CPUs cannot nest")
            .with_hint("on the host, load `kvm_intel` or `kvm_amd` with `nested=1`"))
    }
}

fn devices() -> io::Result<()> {
    ["dev/pts", "dev/shm", "dev/.proc"].into_iter().try_for_each(fs::create_dir)?;
    mount("devpts", "dev/pts", c"ptmxmode=0666,mode=0620,gid=5")?;
    mount("tmpfs", "dev/shm", c"")?;
    // A user namespace may mount `/proc` only while one is in view with nothing covered.
    mount("proc", "dev/.proc", c"")?;
    fs::set_permissions("dev/fuse", fs::Permissions::from_mode(0o666))?;
    symlink("/proc/self/fd", "dev/fd")?;
    let mut streams = ["stdin", "stdout", "stderr"].into_iter().enumerate();
    streams.try_for_each(|(fd, name)| symlink(format!("/proc/self/fd/{fd}"), format!("dev/{name}")))
}

/// Makes the workload's cgroup, and leaves us outside it but in a namespace that is rooted there.
fn cgroups() -> io::Result<(OwnedFd, Cgroup)> {
    mount("cgroup2", CGROUPS, c"")?;
    let top = open_place(CGROUPS)?;
    for controller in
        fs::read_to_string(format!("{CGROUPS}/cgroup.controllers"))?.split_whitespace()
    {
        write(&top, "cgroup.subtree_control", &format!("+{controller}"))?;
    }
    fs::create_dir_all(format!("{WORKLOAD}/{COMMANDS}"))?;
    let open =
        |name, write| File::options().read(true).write(write).open(format!("{WORKLOAD}/{name}"));
    let cgroup = Cgroup {
        entry: CgroupEntry::Directory(open(COMMANDS, false)?.into()),
        is_root: false,
        oom_events: Some(open("memory.events", false)?),
        freezer: Some(Freezer::V2 {
            control: open("cgroup.freeze", true)?,
            events: open("cgroup.events", false)?,
        }),
    };
    let workload = open_place(WORKLOAD)?;
    write(&workload, "cgroup.procs", "0")?;
    sys::enter_cgroup_namespace(0)?;
    write(&top, "cgroup.procs", "0")?;
    mount::unmount(CGROUPS, UnmountFlags::DETACH)?;
    mount("cgroup2", CGROUPS, c"").map(|()| (workload, cgroup))
}

/// Moves the caller to the root of the workload's cgroups.
pub(in crate::tenant) fn join() -> io::Result<()> {
    fs::write(format!("/{CGROUPS}/cgroup.procs"), "0")
}

fn mount_disk(dirs: &[PathBuf]) -> io::Result<()> {
    fs::create_dir(STAGE)?;
    // Initialising inode tables would take gigabytes of the host's disk.
    mount::mount("/dev/vda", STAGE, "ext4", MountFlags::empty(), c"noinit_itable,discard")?;
    for dir in dirs {
        let own = Path::new(STAGE).join(dir.strip_prefix("/").unwrap_or(dir));
        fs::create_dir_all(dir)?;
        if !own.exists() {
            fs::create_dir_all(&own)?;
            let covered = dir.metadata()?;
            chown(&own, Some(covered.uid()), Some(covered.gid()))?;
            fs::set_permissions(&own, covered.permissions())?;
        }
        bind(own, dir.to_str().ok_or(io::ErrorKind::InvalidFilename)?)?;
    }
    mount::unmount(STAGE, UnmountFlags::DETACH)?;
    fs::remove_dir(STAGE)
}

/// The host has made it already, unless it lies in one of our own mounts.
fn make_place(path: &Path, is_dir: bool) -> io::Result<()> {
    match (path.exists(), is_dir) {
        (true, _) => Ok(()),
        (false, true) => fs::create_dir_all(path),
        (false, false) => {
            path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, ""))
        }
    }
}

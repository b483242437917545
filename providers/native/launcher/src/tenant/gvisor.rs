//! What is particular to gVisor, on the inside.

use std::fs::{self, File};
use std::io::{self, Write};

use pinfold_core::{Context, Result};
use pinfold_guest::{Cgroup, CgroupEntry, GuardedDisk, sys};
use pinfold_tunnel::Tunnel;
use pinfold_tunnel::message::Setup;
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, unmount};
use rustix::stdio;

use super::stem::{Furnished, seal};
use crate::init::{choose_cpus, lockdown};

const CGROUPS: &str = "/sys/fs/cgroup";
const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;

pub(super) fn boot() -> io::Result<Tunnel> {
    Tunnel::new(stdio::stdin().try_clone_to_owned()?, stdio::stdout().try_clone_to_owned()?)
}

/// gVisor takes its clock and its randomness from the host, so little is left to do. Nothing here
/// is worth failing a start for.
pub(super) fn renew(is_copy: bool) {
    let _ = pinfold_capture::count_queries();
    if is_copy {
        let _ = cover_boot_id();
    }
}

fn cover_boot_id() -> io::Result<()> {
    const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
    let [a, b] = [sys::random()?, sys::random()?];
    let (head, tail) = (format!("{:08x}-{:04x}", a >> 32, a as u16), b >> 16);
    let id = format!("{head}-4{:03x}-8{:03x}-{tail:012x}\n", a >> 16 & 0xfff, b & 0xfff);
    // It lies in memory, and keeps no name.
    let path = format!("/dev/.{a:x}");
    File::create_new(&path)?.write_all(id.as_bytes())?;
    let _ = unmount(BOOT_ID, UnmountFlags::DETACH);
    let bound = mount_bind(&path, BOOT_ID);
    fs::remove_file(&path).and(Ok(bound?))
}

pub(super) fn enter() -> Result<()> {
    let enter = || -> io::Result<()> {
        // It puts one over an empty `/tmp`, whose files would then be lost at a stop.
        if rustix::fs::statfs("/tmp")?.f_type == TMPFS_MAGIC {
            unmount("/tmp", UnmountFlags::empty())?;
        }
        mount("proc", "/proc", "proc", MountFlags::NOSUID | MountFlags::NOEXEC, None)?;
        seal("/proc/sys".as_ref())
    };
    enter().context("cannot arrange the sandbox's mounts")
}

pub(super) fn furnish(setup: &Setup) -> Result<Furnished> {
    let limit = || -> io::Result<Cgroup> {
        mount("pids", CGROUPS, "cgroup", MountFlags::empty(), c"pids")?;
        let dir = format!("{CGROUPS}/workload");
        fs::create_dir(&dir)?;
        fs::write(format!("{dir}/pids.max"), setup.pids.to_string())?;
        let tasks = File::options().write(true).open(format!("{dir}/tasks"))?;
        // Or root could raise the limit.
        mount("none", CGROUPS, "tmpfs", MountFlags::RDONLY, None)?;
        Ok(Cgroup {
            entry: CgroupEntry::Tasks(vec![tasks.into()]),
            is_root: false,
            oom_events: None,
            freezer: None,
        })
    };
    let cgroup = limit().context("cannot limit the sandbox's processes")?;
    let guard = |place: &std::path::Path| -> io::Result<GuardedDisk> {
        let file = File::open(place)?;
        let disk = rustix::fs::fstatvfs(&file)?;
        // A mount may lie on a small disk, which the reserve was not chosen for.
        let most =
            if place.parent().is_none() { u64::MAX } else { disk.f_blocks * disk.f_frsize / 10 };
        Ok(GuardedDisk { file: file.into(), reserve: setup.disk_reserve.min(most) })
    };
    let mounts = setup.mounts.iter().filter(|it| it.writable).map(|it| it.place.as_path());
    let places = mounts.chain(["/".as_ref()]).filter(|_| setup.disk_reserve > 0);
    Ok(Furnished {
        cgroup,
        flushed: Vec::new(),
        disks: places.map(guard).collect::<io::Result<_>>().context("cannot measure the disk")?,
        cpus: setup.cpus.map(choose_cpus).transpose().context("cannot choose CPUs")?,
        capabilities: lockdown::keep_only(lockdown::WORKLOAD)
            .context("cannot lock the sandbox down")?,
    })
}

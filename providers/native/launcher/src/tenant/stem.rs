//! PID 1 of the workload's namespace. It builds the sandbox's view, and becomes the guest.
//!
//! It works in two steps. The first is the same for every sandbox, so a template has it behind it.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use pinfold_core::{Context, Result};
use pinfold_guest::{Cgroup, Config, Door, GuardedDisk, Mark, Workload, sys};
use pinfold_tunnel::message::{Outward, Setup};
use pinfold_wire::{passing, record};
use rustix::event::epoll;
use rustix::mount::{MountFlags, mount_bind_recursive, mount_remount};
use rustix::thread::{CapabilitySet, CpuSet};

use super::{gvisor, machine, systemd};
use crate::seccomp;

/// What differs between the kernels that a guest can find itself on.
pub(super) struct Furnished {
    pub(super) cgroup: Cgroup,
    pub(super) capabilities: CapabilitySet,
    pub(super) cpus: Option<CpuSet>,
    pub(super) disks: Vec<GuardedDisk>,
    pub(super) flushed: Vec<OwnedFd>,
}

/// `root` is a machine's root filesystem. gVisor has mounted its own.
pub(super) fn run(root: Option<OwnedFd>, door: UnixStream, mut notes: UnixStream) -> i32 {
    let _ = rustix::thread::set_name(crate::INIT_NAME);
    let mut tell = |note| drop(record::write(&mut notes, &note));
    let mark = Mark::Resident;
    let prepare = || -> Result<_> {
        let rooms = root.map(machine::Rooms::enter).transpose()?;
        rooms.is_none().then(gvisor::enter).transpose()?;
        crate::init::root::silence().context("cannot open /dev/null")?;
        // Saved memory has this number in all of its copies, which no workload can read.
        let key = sys::random().context("cannot get random bytes")?;
        crate::sys::install_filter(&seccomp::for_marks(mark, key))
            .context("cannot install a seccomp filter")?;
        Ok((rooms, key))
    };
    let prepared = prepare();
    tell(Outward::Up(prepared.as_ref().map(drop).map_err(Clone::clone)));
    let Ok((rooms, key)) = prepared else { return 1 };

    let begin = || -> Result<Config> {
        let (setup, trees) = passing::receive::<Setup>(&door).context("the tenant has died")?;
        setup
            .read_only
            .iter()
            .try_for_each(|dir| seal(dir))
            .context("cannot mount the host's programs")?;
        let Furnished { cgroup, capabilities, cpus, disks, flushed } = match rooms {
            Some(rooms) => rooms.furnish(&setup, trees.rest())?,
            None => gvisor::furnish(&setup)?,
        };
        if setup.systemd {
            systemd::start()?;
        }
        let Setup { env, user, workdir, memory, pids, .. } = setup;
        let cgroup = Some(cgroup);
        let workload =
            Workload { env, user, workdir, cgroup, memory, pids, cpus, capabilities, mark, key };
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).context("cannot start the guest")?;
        Ok(Config {
            epoll,
            creator: None,
            door: Door::Handover(door),
            workload,
            disks,
            flushed,
            allocations: None,
        })
    };
    let config = begin();
    tell(Outward::Began(config.as_ref().map(drop).map_err(Clone::clone)));
    tell(Outward::Ended(config.and_then(pinfold_guest::serve).is_ok()));
    0
}

/// Makes a directory read-only, in the old words that gVisor knows too.
pub(super) fn seal(dir: &Path) -> io::Result<()> {
    mount_bind_recursive(dir, dir)?;
    Ok(mount_remount(dir, MountFlags::BIND | MountFlags::RDONLY, "")?)
}

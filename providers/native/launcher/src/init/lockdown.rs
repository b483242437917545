//! Giving up what building the sandbox took.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use pinfold_native_plan::Ids;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{self, DumpableBehavior, Gid, Resource, Rlimit, Signal, Uid};
use rustix::thread::{self, CapabilitySet as Caps, CapabilitySets};

/// What root may do inside: enough for package managers, `sudo` and servers.
pub(crate) const WORKLOAD: Caps = Caps::CHOWN
    .union(Caps::DAC_OVERRIDE)
    .union(Caps::FOWNER)
    .union(Caps::FSETID)
    .union(Caps::KILL)
    .union(Caps::NET_BIND_SERVICE)
    .union(Caps::SETFCAP)
    .union(Caps::SETGID)
    .union(Caps::SETPCAP)
    .union(Caps::SETUID)
    .union(Caps::SYS_CHROOT);

/// What the guest keeps besides, to make cgroup namespaces and to read any process's marks and
/// counters. Having more than the workload is also what keeps that from tracing or renicing it.
pub(crate) const GUEST_ONLY: Caps =
    Caps::SYS_ADMIN.union(Caps::SYS_PTRACE).union(Caps::SYS_RESOURCE);

/// Enough for any build, and few enough for programs that close every possible descriptor.
const OPEN_FILES: u64 = 65_536;

pub(super) fn keep_capabilities_across_exec() -> io::Result<()> {
    let sets = thread::capabilities(None)?;
    thread::set_capabilities(None, CapabilitySets { inheritable: sets.permitted, ..sets })?;
    let mut needed = (WORKLOAD | GUEST_ONLY | Caps::NET_ADMIN).iter();
    Ok(needed
        .try_for_each(|capability| thread::configure_capability_in_ambient_set(capability, true))?)
}

/// In the sandbox's user namespace, stops being the host's root, if that is who started us.
pub(crate) fn become_root(ids: &Ids) -> io::Result<()> {
    if !matches!(ids, Ids::Single) {
        thread::set_thread_groups(&[])?;
    }
    if matches!(ids, Ids::Root) {
        thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)?;
        thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
    }
    Ok(())
}

/// Gives up the host's groups and root, and ties our life to the warden's.
pub(super) fn take_identity(ids: &Ids, warden: &UnixStream) -> io::Result<()> {
    become_root(ids)?;
    // A change of user clears this, so it comes last. The warden may have died before it.
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    match poll(&mut [PollFd::new(warden, PollFlags::empty())], Some(&Timespec::default()))? {
        0 => Ok(()),
        _ => Err(Errno::SRCH.into()),
    }
}

/// Returns the workload's capabilities. `settings` is a writable view of the sandbox's `/proc/sys`.
pub(super) fn drop_privileges(settings: OwnedFd, writes_to_host: bool) -> io::Result<Caps> {
    // No nested user namespace, which seccomp refuses too. As under Docker, any user may listen on
    // any port. The host's `/proc` would do, but grows slower with every namespace looked up in it.
    for path in ["user/max_user_namespaces", "net/ipv4/ip_unprivileged_port_start"] {
        rustix::io::write(
            rustix::fs::openat(&settings, path, OFlags::WRONLY, Mode::empty())?,
            b"0",
        )?;
    }
    limit_resources()?;
    // A file capability would be to the host what a set-id bit is.
    keep_only(if writes_to_host { WORKLOAD - Caps::SETFCAP } else { WORKLOAD })
}

/// Leaves our children `capabilities` at most, and us those and the guest's own. Returns them.
pub(crate) fn keep_only(capabilities: Caps) -> io::Result<Caps> {
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    for capability in
        (0..64).map(|bit| Caps::from_bits_retain(1 << bit)).filter(|it| !capabilities.contains(*it))
    {
        match thread::remove_capability_from_bounding_set(capability) {
            Err(Errno::INVAL) => break,
            dropped => dropped?,
        }
    }
    let kept = capabilities | GUEST_ONLY;
    thread::set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: Caps::empty() },
    )?;
    Ok(capabilities)
}

pub(super) fn limit_resources() -> io::Result<()> {
    // A core limit of 1 also keeps the kernel from starting the host's crash handler.
    for (resource, wanted) in [(Resource::Core, 1), (Resource::Rtprio, 0), (Resource::Nice, 0)] {
        let limit = Some(process::getrlimit(resource).maximum.unwrap_or(u64::MAX).min(wanted));
        process::setrlimit(resource, Rlimit { current: limit, maximum: limit })?;
    }
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    Ok(process::setrlimit(
        Resource::Nofile,
        Rlimit { current: maximum.min(Some(OPEN_FILES)), maximum },
    )?)
}

//! The mounts that every sandbox has: `/proc`, `/dev`, `/sys`, and the `host` image's programs.
//!
//! All work in the new root as the current directory. Their mount points are the scaffold's, so no
//! image chooses where they lead.

use std::io;
use std::os::fd::OwnedFd;

use pinfold_core::{Context, Error, ErrorKind, Result};
use pinfold_native_plan::{Cgroups, Plan};
use rustix::fs::CWD;
use rustix::mount::MountAttrFlags;

use super::mounts::{INERT, attach, bind, bind_read_only, new_filesystem, open_place};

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

/// An empty, read-only directory, to cover others with.
pub(crate) const BLANK: &str = "sys/firmware";

pub(super) fn new_proc() -> Result<OwnedFd> {
    let no_programs = INERT | MountAttrFlags::MOUNT_ATTR_NOEXEC;
    new_filesystem("proc", &[("source", "proc")], no_programs).map_err(no_proc)
}

/// Mounts what belongs to the image, whatever kernel runs it.
pub(super) fn mount_programs(plan: &Plan) -> io::Result<()> {
    bind_read_only(BLANK, BLANK)?;
    program_dirs(plan).try_for_each(|dir| bind_read_only(dir, &dir[1..]))
}

/// Mounts what shows the host's kernel, but for the cgroups. Returns a writable view of `/proc/sys`.
pub(super) fn mount(plan: &Plan) -> Result<OwnedFd> {
    let proc = new_proc()?;
    let mount = || -> io::Result<OwnedFd> {
        // Of `/sys`, programs need only the number and kind of the CPUs.
        optional(bind_read_only("/sys/devices/system/cpu", "sys/devices/system/cpu"))?;
        devices(plan.memory)?;
        attach(proc, CWD, "proc")?;
        let settings = open_place("proc/sys")?;
        mask_proc().map(|()| settings)
    };
    mount().context("cannot mount the sandbox's /proc and /dev")
}

/// The directories of the host's that the sandbox's image shows.
pub(crate) fn program_dirs(plan: &Plan) -> impl Iterator<Item = &'static str> {
    let is_real = |dir: &&str| std::fs::symlink_metadata(dir).is_ok_and(|it| it.is_dir());
    PROGRAM_DIRS.into_iter().filter(move |dir| plan.is_on_host() && is_real(dir))
}

fn devices(memory: u64) -> io::Result<()> {
    DEVICES.iter().try_for_each(|device| bind(device, &device[1..]))?;
    let options = [("source", "devpts"), ("ptmxmode", "0666"), ("mode", "0620"), ("max", "256")];
    attach(new_filesystem("devpts", &options, MountAttrFlags::MOUNT_ATTR_NOSUID)?, CWD, "dev/pts")?;
    // Docker's 64 MiB breaks browsers and data loaders. Half leaves room to delete what fills it.
    let size = (memory / 2).to_string();
    attach(new_filesystem("tmpfs", &[("source", "shm"), ("size", &size)], INERT)?, CWD, "dev/shm")
}

fn mask_proc() -> io::Result<()> {
    let covers = HIDDEN_FILES
        .map(|name| ("/dev/null", name))
        .into_iter()
        .chain(HIDDEN_DIRS.map(|name| (BLANK, name)));
    for (cover, name) in covers {
        match bind(cover, &format!("proc/{name}")) {
            // This kernel lacks it.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            covered => covered?,
        }
    }
    // The guest's own entry has files, such as its OOM score, that root inside could write.
    ["proc/sys", "proc/1"].into_iter().try_for_each(|path| bind_read_only(path, path))
}

/// Runtimes such as Java, Go and Node size their heaps and thread pools by these files.
pub(super) fn show_limits(cgroups: &Cgroups) -> io::Result<()> {
    let show = |dir, place| optional(bind_read_only(dir, place));
    match cgroups {
        Cgroups::V1 { memory, cpu, .. } => {
            show(memory, "sys/fs/cgroup/memory").and_then(|()| show(cpu, "sys/fs/cgroup/cpu"))
        }
        Cgroups::V2 { dir, .. } => show(dir, "sys/fs/cgroup"),
    }
}

/// For a view that only informs: a host may lack it, or keep it from us.
fn optional(bound: io::Result<()>) -> io::Result<()> {
    use io::ErrorKind::{NotFound, PermissionDenied};
    bound.or_else(|error| {
        if matches!(error.kind(), NotFound | PermissionDenied) { Ok(()) } else { Err(error) }
    })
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

//! Making and removing a workload's cgroup, on v1 and v2.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use pinfold_core::{Context, ErrorKind, Result};
use pinfold_guest::{Cgroup, CgroupEntry, Freezer};
use pinfold_native_plan::{Cgroups, Ids, Plan, ROOT_BASE};

use crate::handoff::Descriptors;

/// A fifth of an ordinary process's claim on the CPU, in each version's units.
const V1_SHARES: u32 = 205;
const V2_WEIGHT: u32 = 20;
const PERIOD_MICROS: f64 = 100_000.0;

/// Under v2, the sibling of all workloads in which the guests live.
const GUESTS: &str = "_guests";

fn failure(path: &Path) -> impl FnOnce() -> String {
    move || format!("cannot set up the cgroup `{}`", path.display())
}

fn open(path: PathBuf, write: bool) -> Result<File> {
    OpenOptions::new().read(true).write(write).open(&path).with_context(failure(&path))
}

fn set(dir: &Path, file: &str, value: impl ToString) -> Result<()> {
    let path = dir.join(file);
    let file = OpenOptions::new().write(true).open(&path);
    file.and_then(|mut file| file.write_all(value.to_string().as_bytes()))
        .with_context(failure(&path))
}

/// The file is missing where the kernel does not count swap.
fn set_swap(dir: &Path, file: &str, value: u64) -> Result<()> {
    set(dir, file, value)
        .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Controllers that are mounted together share a directory, so one that exists is no error.
fn make(dir: &Path) -> Result<()> {
    match fs::create_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made.with_context(failure(dir)),
    }
}

/// Under v2, the cgroup that init is born in.
///
/// Starting a process in a cgroup takes the right to write to the ancestor that it shares with the
/// parent's. So guests live beside the workloads, under one directory that is theirs.
pub(super) fn for_guests(cgroups: &Cgroups, ids: &Ids) -> Result<Option<OwnedFd>> {
    let Cgroups::V2 { dir, cpu } = cgroups else { return Ok(None) };
    let (shared, guests) = (dir.with_file_name(""), dir.with_file_name(GUESTS));
    if let Ok(found) = File::open(&guests) {
        return Ok(Some(found.into()));
    }
    make(&shared)?;
    enable_controllers(&shared, *cpu)?;
    lend(&shared, ids)?;
    make(&guests)?;
    Ok(Some(open(guests, false)?.into()))
}

fn enable_controllers(shared: &Path, cpu: bool) -> Result<()> {
    let controllers = if cpu { "+memory +pids +cpu" } else { "+memory +pids" };
    for dir in [&shared.join(".."), shared] {
        set(dir, "cgroup.subtree_control", controllers)?;
    }
    if cpu { set(shared, "cpu.weight", V2_WEIGHT) } else { Ok(()) }
}

fn lend(dir: &Path, ids: &Ids) -> Result<()> {
    match ids {
        Ids::Root => {
            chown(dir.join("cgroup.procs"), Some(ROOT_BASE), None).with_context(failure(dir))
        }
        _ => Ok(()),
    }
}

/// Moves a detached sandbox's warden out of the caller's cgroup, which systemd empties when the
/// caller's terminal or service ends.
pub(super) fn leave_callers(cgroups: &Cgroups) {
    if let Cgroups::V2 { dir, .. } = cgroups {
        let _ = set(&dir.with_file_name(GUESTS), "cgroup.procs", 0);
    }
}

/// Makes the cgroup, and returns the files for [`adopt`].
pub(super) fn create(cgroups: &Cgroups, plan: &Plan) -> Result<Vec<OwnedFd>> {
    // The kernel takes no quota that its clock could overflow on, and no machine has these CPUs.
    let quota = plan.cpus.map(|cpus| (cpus.min(1e6) * PERIOD_MICROS) as u64);
    directories(cgroups).into_iter().try_for_each(make)?;
    let files = match cgroups {
        Cgroups::V1 { memory, pids, cpu, freezer } => {
            set(memory, "memory.limit_in_bytes", plan.memory)?;
            set_swap(memory, "memory.memsw.limit_in_bytes", plan.memory)?;
            set(pids, "pids.max", plan.pids)?;
            set(cpu, "cpu.shares", V1_SHARES)?;
            quota.iter().try_for_each(|quota| set(cpu, "cpu.cfs_quota_us", quota))?;
            let mut files = vec![
                open(memory.join("memory.oom_control"), false),
                open(freezer.join("freezer.state"), true),
            ];
            files.extend([memory, pids, cpu, freezer].map(|dir| open(dir.join("tasks"), true)));
            files
        }
        Cgroups::V2 { dir, cpu } => {
            set(dir, "memory.max", plan.memory)?;
            set_swap(dir, "memory.swap.max", 0)?;
            set(dir, "pids.max", plan.pids)?;
            if *cpu && set(dir, "cpu.weight", V2_WEIGHT).is_err() {
                // The controller was delegated after the shared directory was made.
                enable_controllers(&dir.with_file_name(""), true)?;
                set(dir, "cpu.weight", V2_WEIGHT)?;
            }
            quota.iter().try_for_each(|quota| set(dir, "cpu.max", quota))?;
            lend(dir, &plan.site.ids)?;
            let files = [
                ("memory.events", false),
                ("cgroup.freeze", true),
                ("cgroup.events", false),
                (".", false),
            ];
            files.map(|(file, write)| open(dir.join(file), write)).into()
        }
    };
    files.into_iter().map(|file| file.map(Into::into)).collect()
}

/// In init: turns the files from [`create`] into the guest's hold on the cgroup.
pub(crate) fn adopt(cgroups: &Cgroups, fds: &mut Descriptors) -> io::Result<Cgroup> {
    let oom_events = fds.take()?;
    let (freezer, entry) = match cgroups {
        Cgroups::V1 { .. } => (
            Freezer::V1(fds.take()?),
            CgroupEntry::Tasks((0..4).map(|_| fds.take()).collect::<io::Result<_>>()?),
        ),
        Cgroups::V2 { .. } => (
            Freezer::V2 { control: fds.take()?, events: fds.take()? },
            CgroupEntry::Directory(fds.take()?),
        ),
    };
    Ok(Cgroup { entry, is_root: true, oom_events: Some(oom_events), freezer: Some(freezer) })
}

fn directories(cgroups: &Cgroups) -> Vec<&Path> {
    match cgroups {
        Cgroups::V1 { memory, pids, cpu, freezer } => vec![memory, pids, cpu, freezer],
        Cgroups::V2 { dir, .. } => vec![dir],
    }
}

/// Under v1 a frozen process cannot die.
pub(super) fn thaw(cgroups: &Cgroups) {
    if let Cgroups::V1 { freezer, .. } = cgroups {
        let _ = set(freezer, "freezer.state", "THAWED");
    }
}

/// Removes the cgroup, waiting for processes that are still dying.
pub(super) fn remove(cgroups: &Cgroups) -> Result<()> {
    let began = Instant::now();
    for dir in directories(cgroups) {
        while let Err(error) = fs::remove_dir(dir) {
            match error.kind() {
                io::ErrorKind::NotFound => break,
                io::ErrorKind::ResourceBusy if began.elapsed() < Duration::from_secs(30) => {
                    thaw(cgroups);
                    std::thread::sleep((began.elapsed() / 4).max(Duration::from_micros(200)));
                }
                _ => {
                    return Err(error)
                        .with_context(|| format!("cannot remove the cgroup `{}`", dir.display()));
                }
            }
        }
    }
    Ok(())
}

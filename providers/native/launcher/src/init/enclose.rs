//! Init's other ending: it starts a porter in place of the guest, and watches over that.

use std::os::unix::net::{UnixListener, UnixStream};

use pinfold_core::units::MIB;
use pinfold_core::{Context, Result};
use pinfold_guest::{Cgroup, GuardedDisk, Mark, Workload};
use pinfold_native_plan::{Enclosure, Plan};
use rustix::thread::CapabilitySet;

use super::jail::{Jail, place};
use super::root::Root;
use super::{join_network, lockdown, mounts};
use crate::porter::{self, Premises};

/// How far into a reserve the writes may get before the whole sandbox is ended.
const LEEWAY: u64 = 256 * MIB;

/// A porter that is ready to start.
pub(super) struct Enclosed {
    premises: Premises,
    workload: Workload,
    disks: Vec<GuardedDisk>,
}

/// The sockets on which the guest and the porter are reached.
pub(super) type Doors = [UnixListener; 2];

pub(super) fn enclose(
    (plan, enclosure): (&Plan, &Enclosure),
    (root, mut jail): (Root<'_>, Jail),
    (doors, cgroup): (Doors, Option<Cgroup>),
    warden: &UnixStream,
) -> Result<Enclosed> {
    const LOCKDOWN: &str = "cannot lock the sandbox down";
    let (mut trees, mut disks) = root.share(jail.modules.as_ref().map(|[shown, _]| shown))?;
    jail.add_trees(&trees).context(LOCKDOWN)?;
    match jail.modules.take() {
        Some([_, modules]) => trees.insert(1, modules),
        None => trees.clear(),
    }
    let settings = jail.build(plan)?;
    super::root::pivot().context("cannot confine the sandbox's monitor")?;
    join_network(warden).context("the sandbox's warden has died")?;
    match enclosure.monitor.machine() {
        Some(_) => lockdown::drop_privileges(settings, false).map(drop),
        // gVisor builds namespaces of its own, and gives up what it took for that by itself.
        None => lockdown::limit_resources(),
    }
    .context(LOCKDOWN)?;

    // Inside, the writers are stopped one by one at the reserve. This is for what gets past that.
    let work = mounts::open_place(place::WORK).context(LOCKDOWN)?;
    disks.push(GuardedDisk { file: work, reserve: plan.disk_reserve });
    disks.iter_mut().for_each(|disk| disk.reserve -= LEEWAY.min(disk.reserve / 2));
    let key = pinfold_guest::sys::random().context(LOCKDOWN)?;
    let workload = Workload {
        env: Vec::new(),
        user: None,
        workdir: None,
        cgroup,
        memory: plan.memory,
        pids: plan.pids,
        cpus: None,
        capabilities: CapabilitySet::empty(),
        mark: Mark::Locks,
        key,
    };
    let Jail { kvm, launcher, .. } = jail;
    let (plan, enclosure) = (plan.clone(), enclosure.clone());
    let premises = Premises { plan, enclosure, doors, trees, kvm, launcher, key };
    Ok(Enclosed { premises, workload, disks })
}

impl Enclosed {
    /// Returns init's exit code.
    pub(super) fn run(self, host: UnixStream) -> i32 {
        let Self { premises, workload, disks } = self;
        pinfold_guest::supervise(&workload, disks, || porter::run(premises, host))
            .unwrap_or(super::FAILED)
    }
}

//! The half of the launcher that becomes PID 1: it builds the sandbox, then turns into the guest.

mod enclose;
mod inherit;
pub(crate) mod jail;
mod layers;
pub(crate) mod lockdown;
pub(crate) mod mounts;
pub(crate) mod root;
pub(crate) mod system;

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use pinfold_core::{Context, Result};
use pinfold_guest::sys::{close_all_but, exit, random};
use pinfold_guest::{Config, Door, Mark, Workload};
use pinfold_native_plan::{HOSTNAME, Ids, Plan, Report};
use pinfold_wire::record;
use rustix::event::epoll;
use rustix::mount::MountAttrFlags;
use rustix::thread::{self, CpuSet, LinkNameSpaceType};

use self::enclose::{Enclosed, enclose};
use self::jail::Jail;
use self::layers::Layers;
use self::root::{Entered, Root};
use crate::handoff::{self, Descriptors, Files, Limits, Network};
use crate::warden::cgroup;
use crate::{INIT_NAME, seccomp, sys};

/// Init's exit code when the sandbox never became ready.
pub(crate) const FAILED: i32 = 2;

/// Runs in the child of the warden's fork.
pub(crate) fn begin(channel: UnixStream, plan: &Plan) -> ! {
    let prepared = close_all_but(&mut [channel.as_raw_fd()]).and_then(|()| match plan.site.ids {
        Ids::Root => Ok(()),
        _ => start_again_read_only(&channel, plan),
    });
    exit(build_and_serve(&channel, prepared))
}

/// Runs after [`start_again_read_only`].
pub(crate) fn run(channel: UnixStream) -> ! {
    exit(build_and_serve(&channel, Ok(())))
}

/// Executes the launcher again, through a read-only mount.
///
/// A workload can get hold of the guest's file, by having a command execute `/proc/self/exe`. An
/// ordinary user owns that file both outside and inside, and runs it on the host for each sandbox.
fn start_again_read_only(channel: &UnixStream, plan: &Plan) -> io::Result<()> {
    let launcher = mounts::clone_tree(&plan.launcher, false)?;
    sys::restrict_mounts(launcher.as_fd(), MountAttrFlags::MOUNT_ATTR_RDONLY, None)?;
    lockdown::keep_capabilities_across_exec()?;
    rustix::stdio::dup2_stdin(channel)?;
    Err(sys::execute(launcher.as_fd(), INIT_NAME))
}

/// The warden kills us as soon as `channel` closes, so that must not happen before we exit.
fn build_and_serve(channel: &UnixStream, prepared: io::Result<()>) -> i32 {
    let _ = thread::set_name(INIT_NAME);
    let Ok((files, mut fds)) = handoff::receive::<Files>(channel) else { return FAILED };
    let Ok(mut host) = fds.take::<UnixStream>() else { return FAILED };
    let built = prepared
        .context("cannot use the new user namespace")
        .and_then(|()| build(files, fds, channel, &host));
    match built {
        Ok(Built::Enclosed(enclosed)) => enclosed.run(host),
        Ok(Built::Guest(config)) => {
            // A detached sandbox lives on even if its creator is no longer there to hear this.
            let _ = record::write(&mut host, &Report::Ready);
            drop(host);
            pinfold_guest::serve(config).map_or(1, |()| 0)
        }
        Err(error) => {
            let _ = record::write(&mut host, &Report::Failed(error));
            FAILED
        }
    }
}

#[expect(clippy::large_enum_variant, reason = "there is only ever one")]
enum Built {
    Guest(Config),
    Enclosed(Enclosed),
}

fn join_network(channel: &UnixStream) -> io::Result<()> {
    let (Network, mut fds) = handoff::receive(channel)?;
    let namespace: OwnedFd = fds.take()?;
    Ok(thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
}

fn build(files: Files, fds: Descriptors, channel: &UnixStream, host: &UnixStream) -> Result<Built> {
    const LOCKDOWN: &str = "cannot lock the sandbox down";
    let Files { plan, scaffold, underlay } = files;
    rustix::system::sethostname(HOSTNAME.as_bytes())
        .context("cannot use the new user namespace")?;
    let mut jail = plan.enclosure.as_ref().map(|it| Jail::open(&plan, it)).transpose()?;
    let layers = Layers::open(&plan, &scaffold, underlay.as_deref(), fds)?;
    jail.iter_mut().try_for_each(|jail| jail.add_disk(&plan))?;
    let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).context("cannot start the guest")?;
    lockdown::take_identity(&plan.site.ids, channel)
        .context("cannot take the sandbox's user id")?;
    let root = Root::begin(&plan, layers)?;

    let limits = || -> io::Result<_> {
        let (Limits, mut fds) = handoff::receive(channel)?;
        Ok((
            fds.take()?,
            plan.enclosure.as_ref().map(|_| fds.take()).transpose()?,
            plan.site
                .cgroups
                .as_ref()
                .map(|cgroups| cgroup::adopt(cgroups, &mut fds))
                .transpose()?,
        ))
    };
    let (listener, porters, cgroup) = limits().context("the sandbox's warden has died")?;
    if let (Some(enclosure), Some(jail), Some(porters)) = (&plan.enclosure, jail, porters) {
        let outside = ([listener, porters], cgroup);
        return enclose((&plan, enclosure), (root, jail), outside, channel).map(Built::Enclosed);
    }
    let Entered { disks, settings } = root.enter()?;
    join_network(channel).context("the sandbox's warden has died")?;

    let writes_to_host = plan.writes_to_host();
    let capabilities = lockdown::drop_privileges(settings, writes_to_host).context(LOCKDOWN)?;
    // With CAP_SYS_ADMIN this needs no `no_new_privs`, so `sudo` works inside.
    let key = random().context(LOCKDOWN)?;
    let allocations =
        sys::install_filter_and_listen(&seccomp::program(key, writes_to_host)).context(LOCKDOWN)?;
    let workload = Workload {
        cpus: plan.cpus.map(choose_cpus).transpose().context("cannot choose CPUs")?,
        env: plan.env,
        user: plan.user,
        workdir: plan.workdir,
        cgroup,
        memory: plan.memory,
        pids: plan.pids,
        capabilities,
        mark: Mark::Locks,
        key,
    };
    let creator = Some(host.try_clone().context("cannot keep the link to the host")?);
    let (door, allocations) = (Door::Listener(listener), Some(allocations));
    Ok(Built::Guest(Config {
        epoll,
        creator,
        door,
        workload,
        disks,
        flushed: Vec::new(),
        allocations,
    }))
}

/// As many of our CPUs as `cpus` can keep busy, from a place that differs between sandboxes.
pub(crate) fn choose_cpus(cpus: f64) -> io::Result<CpuSet> {
    let allowed = thread::sched_getaffinity(None)?;
    let all: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).collect();
    let first = random()? as usize % all.len();
    let mut chosen = CpuSet::new();
    all.iter()
        .cycle()
        .skip(first)
        .take((cpus.ceil() as usize).min(all.len()))
        .for_each(|cpu| chosen.set(*cpu));
    Ok(chosen)
}

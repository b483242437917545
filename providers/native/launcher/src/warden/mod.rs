//! The half of the launcher that stays on the host, and outlives the sandbox to clean up after it.

pub(crate) mod cgroup;
pub(crate) mod disk;
pub(crate) mod ids;
pub(crate) mod lodger;
mod network;
pub(crate) mod scaffold;
pub(crate) mod site;
pub(crate) mod sources;

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use pinfold_core::{Context, Error, ErrorKind, Result};
use pinfold_guest::sys::signal_fd;
use pinfold_native_plan::layout::{PORTER, SOCKET};
use pinfold_native_plan::{Ids, Keep, Order, Plan, Report, Site, nudge};
use pinfold_wire::record;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::Mode;
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitOptions};

use self::ids::{Layout, Namespace};
use self::site::Claim;
use crate::handoff::{self, Files, Limits};
use crate::{clerk, init, sys};

pub(crate) fn run(mut host: UnixStream) -> i32 {
    // Out of reach of the caller's terminal, and of signals to its process group.
    let _ = process::setsid();
    let _ = rustix::thread::set_name(c"pinfold-warden");
    process::umask(Mode::WGRP | Mode::WOTH);
    sys::reset_signals();
    let Ok(signals) = signal_fd(&[Signal::TERM, Signal::INT, Signal::HUP, Signal::PIPE]) else {
        return 1;
    };
    let report = match record::read(&mut host) {
        Ok(Order::Launch(mut plan)) => match Warden::launch(&mut plan, &host) {
            Ok(warden) => {
                drop(host);
                return warden.watch(*plan, &signals).map_or(1, |()| 0);
            }
            Err(report) => report,
        },
        Ok(Order::Retire(site, keep)) => retire(&site, keep).unwrap_or_else(Report::Failed),
        Ok(Order::Errand(errand)) => return clerk::run(*errand, &host),
        Err(_) => return 1,
    };
    record::write(&mut host, &report).map_or(1, |()| 0)
}

fn enter_home(site: &Site) -> Result<()> {
    std::env::set_current_dir(&site.home)
        .with_context(|| format!("cannot enter `{}`", site.home.display()))
}

/// Cleans up after a warden that is gone.
fn retire(site: &Site, keep: Keep) -> Result<Report> {
    enter_home(site)?;
    let Some(claim) = Claim::existing(site, Some(&site.record))? else {
        return Ok(Report::IdTaken);
    };
    site.cgroups.iter().try_for_each(cgroup::remove)?;
    if !matches!(site.ids, Ids::Root) {
        Namespace::scratch(&site.ids, Layout::Unchanged)?.enter()?;
    }
    claim.retire(site, keep, true).map(|()| Report::Ready)
}

/// PID 1 of the sandbox.
struct Init {
    pid: Pid,
    channel: UnixStream,
}

struct Warden {
    init: Init,
    owner: Option<OwnedFd>,
    claim: Claim,
    /// An ordinary user needs it to remove what the sandbox's other users made.
    namespace: Option<Namespace>,
    /// Keep the scaffold and the image's layers from being removed.
    locks: Vec<File>,
}

impl Warden {
    fn launch(plan: &mut Plan, host: &UnixStream) -> Result<Self, Report> {
        let owner =
            enter_home(&plan.site).and_then(|()| watch_owner(plan)).map_err(Report::Failed)?;
        if let Some(ids) = lodger::borrow(&plan.site.ids) {
            plan.site.ids = ids;
        }
        let init = Init::start(plan).map_err(Report::Failed)?;
        let claim = Claim::new(plan).inspect_err(|_| {
            init.end(&plan.site);
        })?;
        let mut warden = Self { init, owner, claim, namespace: None, locks: Vec::new() };
        match warden.provision(plan, host) {
            Ok(()) => Ok(warden),
            Err(error) => {
                let _ = warden.finish(plan, Ending::Failed);
                Err(Report::Failed(error))
            }
        }
    }

    fn provision(&mut self, plan: &Plan, host: &UnixStream) -> Result<()> {
        let user = ids::sandbox_user(plan)?;
        let mapping =
            ids::map(self.init.pid, &plan.site.ids, Layout::CallerAt(plan.callers_place(user)))?;
        let scaffold = scaffold::obtain(plan)?;
        self.locks = scaffold.locks;
        for layer in plan.layers() {
            self.locks.push(scaffold::hold(layer).context("cannot open an unpacked layer")?);
        }
        let disk = plan
            .disk
            .as_ref()
            .map(|disk| {
                disk::mount(self.claim.dir(), (!plan.restart).then_some((disk, plan.disk_reserve)))
            })
            .transpose()?;
        self.claim.make_layers(plan, disk)?;
        if plan.enclosure.is_some() {
            self.claim.make_monitors_files(plan).context("cannot make the monitor's files")?;
        }
        let namespace = self.namespace.insert(mapping.finish()?);
        let sources = sources::Lender::new(plan, namespace, user).all()?;

        let fds = [host.as_fd()]
            .into_iter()
            .chain(self.claim.disk())
            .chain(sources.iter().map(AsFd::as_fd));
        let files = Files { plan: plan.clone(), scaffold: scaffold.top, underlay: scaffold.bottom };
        handoff::send(&self.init.channel, &files, &fds.collect::<Vec<_>>())
            .context("the sandbox died as it started")?;

        // If the host runs out of memory, sandboxes go first.
        let _ =
            std::fs::write(format!("/proc/{}/oom_score_adj", self.init.pid.as_raw_pid()), "500");
        let mut fds = vec![self.claim.listen(SOCKET)?];
        fds.extend(plan.enclosure.as_ref().map(|_| self.claim.listen(PORTER)).transpose()?);
        if let Some(cgroups) = &plan.site.cgroups {
            fds.extend(cgroup::create(cgroups, plan)?);
        }
        if plan.keep == Keep::Everything {
            self.claim.make_durable()?;
            plan.site.cgroups.iter().for_each(cgroup::leave_callers);
        }
        // If init has failed meanwhile, it has told the host why.
        let _ = handoff::send(
            &self.init.channel,
            &Limits,
            &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>(),
        );
        network::provide(namespace, &self.init.channel)
    }

    /// Waits until the sandbox or its owner ends, or we are told to end it.
    fn watch(self, plan: Plan, signals: &OwnedFd) -> Result<()> {
        // Init holds the other end of the channel for as long as it lives.
        let watched = [self.init.channel.as_fd(), signals.as_fd()]
            .into_iter()
            .chain(self.owner.iter().map(AsFd::as_fd));
        let mut fds: Vec<PollFd<'_>> =
            watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let _ = rustix::io::retry_on_intr(|| poll(&mut fds, None));
        let asked = fds[1..].iter().any(|fd| !fd.revents().is_empty());
        if fds.get(2).is_some_and(|owner| !owner.revents().is_empty()) {
            // An owner that shut the guest down is often gone before the guest is.
            let _ = poll(&mut fds[..2], Some(&Timespec { tv_sec: 0, tv_nsec: 5_000_000 }));
        }
        self.finish(&plan, if asked { Ending::Asked } else { Ending::Died })
    }

    fn finish(self, plan: &Plan, ending: Ending) -> Result<()> {
        let ending = match self.init.end(&plan.site) {
            Some(init::FAILED) => Ending::Failed,
            // Its owner shut it down.
            Some(0) => {
                lodger::leave(&plan.site.ids);
                Ending::Asked
            }
            _ => ending,
        };
        plan.site.cgroups.iter().try_for_each(cgroup::remove)?;
        if let Some(namespace) = self.namespace.filter(|_| !matches!(plan.site.ids, Ids::Root)) {
            namespace.enter()?;
        }
        let keep =
            if ending == Ending::Failed && !plan.restart { Keep::Nothing } else { plan.keep };
        self.claim.retire(&plan.site, keep, ending != Ending::Died)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    /// It never became ready.
    Failed,
    Asked,
    Died,
}

/// A pidfd follows the owner's whole process. A parent-death signal would follow one thread, and
/// a pipe would stay open in whatever the owner forks.
fn watch_owner(plan: &Plan) -> Result<Option<OwnedFd>> {
    let Some(owner) = plan.owner.and_then(Pid::from_raw) else { return Ok(None) };
    let pidfd = process::pidfd_open(owner, PidfdFlags::empty())
        .context("cannot watch the sandbox's owner")?;
    match process::getppid() == Some(owner) {
        true => Ok(Some(pidfd)),
        false => Err(Error::new(ErrorKind::Lost, "the sandbox's owner has died")),
    }
}

impl Init {
    fn start(plan: &Plan) -> Result<Self> {
        let (channel, theirs) = UnixStream::pair().context("cannot make a socket")?;
        let cgroup =
            plan.site.cgroups.as_ref().map(|cgroups| cgroup::for_guests(cgroups, &plan.site.ids));
        let cgroup = cgroup.transpose()?.flatten();
        let namespaces = libc::CLONE_NEWUSER
            | libc::CLONE_NEWNS
            | libc::CLONE_NEWPID
            | libc::CLONE_NEWIPC
            | libc::CLONE_NEWUTS
            // Otherwise each command makes one, rooted at the workload's cgroup.
            | if plan.site.cgroups.is_none() { libc::CLONE_NEWCGROUP } else { 0 };
        match ids::fork(&plan.site.ids, namespaces, cgroup.as_ref().map(AsFd::as_fd))? {
            Some(pid) => {
                nudge(pid);
                Ok(Self { pid, channel })
            }
            None => init::begin(theirs, plan),
        }
    }

    /// Kills it, and so the whole sandbox. Returns its exit code if it had one.
    fn end(&self, site: &Site) -> Option<i32> {
        let _ = process::kill_process(self.pid, Signal::KILL);
        site.cgroups.iter().for_each(cgroup::thaw);
        process::waitpid(Some(self.pid), WaitOptions::empty()).ok()??.1.exit_status()
    }
}

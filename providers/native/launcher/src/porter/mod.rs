//! The porter: it starts a sandbox's monitor, and carries all that passes in or out.
//!
//! It is one thread, in the sandbox's own namespaces and cgroup. To the host it looks like a native
//! guest with a workload that makes ordinary connections. It trusts nothing that the tenant says.

mod calls;
mod monitor;
pub(crate) mod network;
mod room;
mod save;
mod shares;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use pinfold_core::{Context, Error, ErrorKind, Result};
use pinfold_native_plan::{Enclosure, Plan, Report};
use pinfold_tunnel::message::{Inward, Outward, channel};
use pinfold_tunnel::{Event, FIRST_OPENED, Socket, Tunnel};
use pinfold_wire::{record, violation};

use self::calls::Caller;
use self::monitor::{Complaints, Monitor};
use self::shares::Shares;
use crate::init::FAILED;
use crate::init::system::program_dirs;

/// What is watched. Callers have the numbers from [`FIRST_OPENED`] on.
const GUEST_DOOR: u32 = 0;
const OWN_DOOR: u32 = 1;
const COMPLAINTS: u32 = 2;

/// What init leaves to the porter.
pub(crate) struct Premises {
    pub(crate) plan: Plan,
    pub(crate) enclosure: Enclosure,
    /// The guest's socket, and the porter's own.
    pub(crate) doors: [UnixListener; 2],
    /// For a machine: its root, its modules and each mount.
    pub(crate) trees: Vec<OwnedFd>,
    pub(crate) kvm: Option<File>,
    pub(crate) launcher: File,
    pub(crate) key: u64,
}

struct Porter {
    tunnel: Tunnel,
    monitor: Box<dyn Monitor>,
    complaints: Complaints,
    shares: Shares,
    doors: [UnixListener; 2],
    callers: BTreeMap<u32, Caller>,
    /// The last number given to a channel or a caller.
    serial: u32,
    is_saving: bool,
    patience: Duration,
    disk_reserve: u64,
    key: u64,
}

/// Returns init's exit code.
pub(crate) fn run(premises: Premises, mut host: UnixStream) -> i32 {
    let _ = rustix::thread::set_name(c"pinfold-porter");
    let has_guest = premises.enclosure.setup.is_some();
    let mut porter = match Porter::start(premises) {
        Ok(porter) => porter,
        Err(error) => {
            return record::write(&mut host, &Report::Failed(error)).map_or(FAILED, |()| FAILED);
        }
    };
    // A detached sandbox lives on even if its creator is no longer there to hear this.
    let _ = record::write(&mut host, &Report::Ready);
    if has_guest {
        porter.visit(host);
    }
    porter.serve().map_or(1, |on_purpose| i32::from(!on_purpose))
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl Porter {
    fn start(premises: Premises) -> Result<Self> {
        const FAILURE: &str = "cannot start the sandbox's porter";
        let started = monitor::start(&premises)?;
        let Premises { plan, enclosure, doors, trees, key, .. } = premises;
        let Enclosure { resume, setup, patience, .. } = enclosure;
        let mut tunnel = Tunnel::new(started.input, started.output).context(FAILURE)?;
        tunnel.watch(&started.complaints, COMPLAINTS).context(FAILURE)?;
        tunnel.attach(channel::NAMES, network::Resolver::new());
        let shares =
            Shares::open(&plan, trees, &mut tunnel).context("cannot serve the machine's files")?;
        let mut porter = Self {
            tunnel,
            monitor: started.monitor,
            complaints: started.complaints,
            shares,
            doors,
            callers: BTreeMap::new(),
            serial: FIRST_OPENED + 1,
            is_saving: false,
            patience,
            disk_reserve: plan.disk_reserve,
            key,
        };
        let deadline = Instant::now() + patience;
        let greet = || -> Result<()> {
            let mut seed = [0; 32];
            rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty())
                .context(FAILURE)?;
            if resume.is_some() {
                porter.tunnel.tell(&Inward::Restored);
            } else {
                porter.await_step(deadline)?;
            }
            porter.tunnel.tell(&Inward::Renew(now(), seed));
            let Some(mut setup) = setup else { return Ok(()) };
            let is_bare = |dir: &PathBuf| plan.mounts.iter().all(|mount| mount.guest != *dir);
            setup.read_only = program_dirs(&plan).map(Into::into).filter(is_bare).collect();
            porter.tunnel.tell(&Inward::Begin(Box::new(setup)));
            porter.await_step(deadline)
        };
        greet().map_err(|error| porter.complaints.explain(error))?;
        for (door, token) in porter.doors.iter().zip([GUEST_DOOR, OWN_DOOR]) {
            door.set_nonblocking(true)
                .and_then(|()| porter.tunnel.watch(door, token))
                .context(FAILURE)?;
        }
        Ok(porter)
    }

    /// Waits for the tenant to finish what it was last told to do.
    fn await_step(&mut self, deadline: Instant) -> Result<()> {
        let unavailable = |message| Error::new(ErrorKind::Unavailable, message);
        match self
            .work(Some(deadline))
            .map_err(|_| unavailable("the sandbox's monitor has died"))?
        {
            Some(Outward::Up(result) | Outward::Began(result)) => result,
            Some(Outward::Hushed) => Ok(()),
            Some(_) => Err(unavailable("the sandbox's guest has died")),
            None => Err(Error::new(
                ErrorKind::Unavailable,
                format!("the sandbox did not answer in {:?}", self.patience),
            )),
        }
    }

    /// Says whether the sandbox ended on purpose.
    fn serve(&mut self) -> io::Result<bool> {
        let on_purpose = loop {
            if let Some(Outward::Ended(on_purpose)) = self.work(None)? {
                break on_purpose;
            }
        };
        // Its last words may still be on their way to a host.
        let deadline = Instant::now() + Duration::from_millis(200);
        while !self.tunnel.has_delivered_all() && Instant::now() < deadline {
            let _ = self.work(Some(Instant::now() + Duration::from_millis(1)));
        }
        Ok(on_purpose)
    }

    /// Does the daily work until the tenant says something else, or the deadline passes.
    fn work(&mut self, deadline: Option<Instant>) -> io::Result<Option<Outward>> {
        loop {
            let retry = self.shares.next_retry();
            match self.tunnel.next(deadline.into_iter().chain(retry).min())? {
                Event::Message(Outward::Connect(number, _))
                    if number < FIRST_OPENED || number % 2 == 1 =>
                {
                    return Err(violation("it opened a channel of ours").into());
                }
                Event::Message(Outward::Connect(number, address)) => {
                    self.tunnel.attach(number, network::connect(address))
                }
                Event::Message(Outward::Dialled(number, is_open)) => self.dialled(number, is_open),
                Event::Message(Outward::Captured(result)) => self.captured(&result),
                Event::Message(other) => return Ok(Some(other)),
                Event::Ready(GUEST_DOOR) => {
                    while let Ok((host, _)) = self.doors[0].accept() {
                        self.visit(host);
                    }
                }
                Event::Ready(OWN_DOOR) => self.admit_callers(),
                Event::Ready(COMPLAINTS) => self.complaints.drain(),
                Event::Ready(caller) => self.attend(caller),
                Event::Timeout if deadline.is_some_and(|it| it <= Instant::now()) => {
                    return Ok(None);
                }
                Event::Timeout => self.shares.retry(&mut self.tunnel),
            }
        }
    }

    fn next_number(&mut self) -> u32 {
        self.serial = self.serial.checked_add(2).unwrap_or(FIRST_OPENED + 1);
        self.serial
    }

    /// Joins a host to the guest.
    fn visit(&mut self, host: UnixStream) {
        let number = self.next_number();
        let _ = rustix::net::sockopt::set_socket_send_buffer_size(&host, pinfold_wire::WINDOW);
        self.tunnel.tell(&Inward::Visit(number));
        self.tunnel.attach(number, host.set_nonblocking(true).map(|()| Socket(host.into())));
    }
}

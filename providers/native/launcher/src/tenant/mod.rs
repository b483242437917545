//! The tenant: the first process inside gVisor or a virtual machine, and the tunnel's inner end.
//!
//! It starts the guest in a PID namespace below its own, so the workload neither sees nor counts
//! it. In a machine it carries every request for a file, and so must never make one itself.

mod gvisor;
mod machine;
mod network;
mod outgoing;
mod sockets;
mod stem;
mod survey;
mod systemd;

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use pinfold_capture::Kernel;
use pinfold_core::{Context, Result};
use pinfold_guest::{Arrival, sys};
use pinfold_tunnel::message::{Inward, Outward, Setup, channel};
use pinfold_tunnel::{Endpoint, Event, Socket, Tunnel};
use pinfold_wire::{passing, record};
use rustix::process::{self, Pid, Signal, WaitOptions};

pub(crate) use self::machine::{MODPROBE, modprobe};
use self::network::Network;

/// The arguments that make the launcher a tenant.
pub(crate) const LINUX: &str = "linux";
pub(crate) const GVISOR: &str = "gvisor";

/// What is watched. The network has the numbers from here on.
const NOTES: u32 = 0;
const CHILDREN: u32 = 1;
const NETWORK: u32 = 2;

/// Sending to the guest must never wait, since the guest may be waiting for a file.
const DOOR_BUFFER: usize = 16 << 20;

struct Tenant {
    kernel: Kernel,
    tunnel: Tunnel,
    network: Network,
    /// PID 1 of the workload's namespace.
    stem: Pid,
    /// Leads to the stem, and later to the guest.
    door: UnixStream,
    /// Brings what the stem and our own threads have to tell the porter.
    notes: UnixStream,
    children: OwnedFd,
    /// The connections of the machine that was saved. One of them holds the workload still.
    inherited: Vec<Box<dyn Endpoint>>,
    has_begun: bool,
    /// Set once the guest has exited: whether that was on purpose.
    ending: Option<bool>,
    /// The same, once the porter has been told.
    ended: Option<bool>,
}

pub(crate) fn run(kernel: Kernel) -> i32 {
    let _ = rustix::thread::set_name(c"pinfold-tenant");
    match Tenant::start(kernel).and_then(|mut it| it.serve().context("the tunnel broke")) {
        Ok(()) => 0,
        Err(error) => {
            eprintln!("pinfold: {error:#}");
            if kernel == Kernel::Linux {
                // An exit would bury those words under a kernel panic.
                let _ = rustix::termios::tcdrain(rustix::stdio::stderr());
                let _ = rustix::system::reboot(rustix::system::RebootCommand::Restart);
            }
            1
        }
    }
}

impl Tenant {
    fn start(kernel: Kernel) -> Result<Self> {
        const FAILURE: &str = "cannot start the sandbox's first process";
        let (tunnel, root, namespaces) = match kernel {
            Kernel::Linux => {
                let (tunnel, root) = machine::boot()?;
                (tunnel, Some(root), libc::CLONE_NEWPID | libc::CLONE_NEWNS)
            }
            Kernel::Gvisor => (gvisor::boot().context(FAILURE)?, None, libc::CLONE_NEWPID),
        };
        let start = || -> io::Result<Self> {
            let children = sys::signal_fd(&[Signal::CHILD, Signal::PIPE])?;
            let ((door, their_door), (notes, pen)) = (UnixStream::pair()?, UnixStream::pair()?);
            let Some(stem) = sys::fork(namespaces, None, 0)? else {
                let root_fd = root.as_ref().map_or(0, AsRawFd::as_raw_fd);
                let alone =
                    sys::close_all_but(&mut [their_door.as_raw_fd(), pen.as_raw_fd(), root_fd]);
                sys::exit(alone.map_or(1, |()| stem::run(root, their_door, pen)))
            };
            rustix::net::sockopt::set_socket_send_buffer_size_force(&door, DOOR_BUFFER).or_else(
                |_| rustix::net::sockopt::set_socket_send_buffer_size(&door, DOOR_BUFFER),
            )?;
            tunnel.watch(&notes, NOTES)?;
            tunnel.watch(&children, CHILDREN)?;
            let network = Network::new(kernel, pen);
            Ok(Self {
                kernel,
                tunnel,
                network,
                stem,
                door,
                notes,
                children,
                inherited: Vec::new(),
                has_begun: false,
                ending: None,
                ended: None,
            })
        };
        start().context(FAILURE)
    }

    /// Runs until the porter ends the monitor.
    fn serve(&mut self) -> io::Result<()> {
        loop {
            match self.tunnel.next(self.network.deadline())? {
                Event::Message(message) => self.obey(message)?,
                Event::Ready(NOTES) => self.pass_notes()?,
                Event::Ready(CHILDREN) => self.reap()?,
                Event::Ready(token) => self.network.attend(token, &mut self.tunnel),
                Event::Timeout => self.network.let_out(&mut self.tunnel),
            }
        }
    }

    fn obey(&mut self, message: Inward) -> io::Result<()> {
        match message {
            Inward::Begin(setup) => self.begin(*setup)?,
            // A template has no guest, and is found by whoever lists the sandboxes.
            Inward::Visit(number) if !self.has_begun => {
                self.tunnel.attach(number, Err::<Socket, _>(io::ErrorKind::NotConnected.into()))
            }
            Inward::Visit(number) => {
                let visit = UnixStream::pair().and_then(|(ours, theirs)| {
                    passing::send(&self.door, &Arrival::Host, &[theirs.as_fd()])?;
                    rustix::net::sockopt::set_socket_send_buffer_size(&ours, pinfold_wire::WINDOW)?;
                    ours.set_nonblocking(true).map(|()| Socket(ours.into()))
                });
                self.tunnel.attach(number, visit);
            }
            Inward::Dial(number, port) => self.network.dial(number, port, &mut self.tunnel),
            Inward::Capture => self.network.capture(&mut self.tunnel),
            Inward::Hush => {
                self.tunnel.hush(Some(0));
                self.tunnel.tell(&Outward::Hushed);
            }
            Inward::Wake(now) => {
                self.tunnel.hush(None);
                // The porter may have been too busy with a save to take note.
                self.ended.inspect(|it| self.tunnel.tell(&Outward::Ended(*it)));
                if self.kernel == Kernel::Linux {
                    machine::set_clock(now)?;
                }
            }
            Inward::Restored => {
                self.network.restored();
                self.inherited = self.tunnel.start_afresh();
            }
            Inward::Renew(now, seed) => {
                self.obey(Inward::Wake(now))?;
                if self.kernel == Kernel::Linux {
                    machine::renew(seed)?;
                } else {
                    gvisor::renew(self.has_begun);
                }
                self.inherited.clear();
            }
            Inward::Survey => {
                self.tunnel.tell(&Outward::Surveyed(survey::run(self.network.traffic())));
            }
        }
        Ok(())
    }

    fn begin(&mut self, setup: Setup) -> io::Result<()> {
        if std::mem::replace(&mut self.has_begun, true) {
            let Setup { env, user, workdir, stay_paused, .. } = setup;
            self.tunnel.tell(&Outward::Began(Ok(())));
            return passing::send(
                &self.door,
                &Arrival::Renewal { env, user, workdir, stay_paused },
                &[],
            );
        }
        let mounts =
            setup.mounts.iter().zip(channel::MOUNTS..).filter(|_| self.kernel == Kernel::Linux);
        let trees =
            mounts.map(|(mount, number)| machine::share(&mut self.tunnel, number, Some(mount)));
        let trees = trees.collect::<io::Result<Vec<_>>>()?;
        passing::send(&self.door, &setup, &Vec::from_iter(trees.iter().map(AsFd::as_fd)))
    }

    fn pass_notes(&mut self) -> io::Result<()> {
        while rustix::io::ioctl_fionread(&self.notes)? > 0 {
            match record::read(&mut self.notes)? {
                Outward::Ended(on_purpose) => {
                    self.ending = Some(on_purpose);
                    let _ = process::kill_process(self.stem, Signal::KILL);
                }
                note => self.tunnel.tell(&note),
            }
        }
        Ok(())
    }

    /// The stem is gone only once its mounts are, with all their files written.
    fn reap(&mut self) -> io::Result<()> {
        while rustix::io::read(&self.children, &mut [0; 128]).is_ok() {}
        if let Ok(Some((_, status))) = process::waitpid(Some(self.stem), WaitOptions::NOHANG) {
            self.pass_notes()?;
            // That is how a PID namespace is powered off.
            let is_shut_down = status.terminating_signal() == Some(libc::SIGINT);
            let on_purpose = *self.ended.insert(self.ending.unwrap_or(is_shut_down));
            self.tunnel.tell(&Outward::Ended(on_purpose));
        }
        Ok(())
    }
}

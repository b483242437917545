//! The event loop, and the answers to requests.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use pinfold_core::{Activity, Channel, Chunk, Context, Control, Error, ErrorKind, Outcome, Result};
use pinfold_wire::{Kind, Reply, Request, decode};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::process::{Signal, WaitOptions, wait};

use crate::child::{Child, Work};
use crate::clock::Clock;
use crate::job::{Job, Label, Port, Start};
use crate::jobs::Jobs;
use crate::network::Unrouted;
use crate::pause::Pause;
use crate::peer::{Address, Peer, Peers};
use crate::spare::Spare;
use crate::watchdog::Watchdog;
use crate::{Arrival, Config, Door, Workload, gvisor, network, procs, sweep, sys};

/// How many children are reaped in one turn, so that a storm of orphans cannot hold the loop.
const REAP_BATCH: usize = 256;

/// The first tells of children. Linux keeps the others from a first process, but gVisor lets a
/// closed pipe, or a stray `kill 1`, end one in a nested namespace.
const SIGNALS: [Signal; 8] = [
    Signal::CHILD,
    Signal::PIPE,
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
];

/// What an event is about. Numbers are never reused, so a late event finds nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token {
    Door,
    Children,
    Allocation,
    Peer(u64),
    Job(u64, Port),
}

impl Token {
    fn all(number: u64) -> [Self; 8] {
        [
            Self::Door,
            Self::Children,
            Self::Allocation,
            Self::Peer(number),
            Self::Job(number, Port::Input),
            Self::Job(number, Port::Output(Channel::Stdout)),
            Self::Job(number, Port::Output(Channel::Stderr)),
            Self::Job(number, Port::Report),
        ]
    }
}

impl From<Token> for EventData {
    fn from(token: Token) -> Self {
        let number = match token {
            Token::Peer(number) | Token::Job(number, _) => number,
            _ => 0,
        };
        let index = Token::all(number).iter().take_while(|other| **other != token).count();
        Self::new_u64(number << 3 | index as u64)
    }
}

impl From<EventData> for Token {
    fn from(data: EventData) -> Self {
        Self::all(data.u64() >> 3)[data.u64() as usize & 7]
    }
}

pub(crate) struct Server {
    epoll: OwnedFd,
    door: Door,
    children: OwnedFd,
    instance: u64,
    workload: Workload,
    watchdog: Watchdog,
    peers: Peers,
    jobs: Jobs,
    /// The last number given to a peer or a job.
    serial: u64,
    clock: Clock,
    /// When a command or file operation last ended.
    last_work: Duration,
    unrouted: Unrouted,
    spare: Spare,
    /// Present while the user has paused the workload, or any host holds it still.
    pause: Option<Pause>,
    paused: bool,
    holders: Vec<u64>,
    flushed: Vec<OwnedFd>,
    more_to_reap: bool,
    done: bool,
}

impl Server {
    pub(crate) fn new(config: Config) -> Result<Self> {
        let Config { epoll, creator, door, workload, disks, flushed, allocations } = config;
        let set_up = || -> io::Result<Self> {
            let children =
                sys::signal_fd(if gvisor::is_the_kernel() { &SIGNALS } else { &SIGNALS[..1] })?;
            let interest = match &door {
                Door::Listener(listener) => {
                    listener.set_nonblocking(true).map(|()| EventFlags::ET)?
                }
                Door::Handover(_) => EventFlags::empty(),
            };
            epoll::add(&epoll, &door, Token::Door.into(), interest | EventFlags::IN)?;
            epoll::add(&epoll, &children, Token::Children.into(), EventFlags::IN)?;
            if let Some(allocations) = &allocations {
                epoll::add(&epoll, allocations, Token::Allocation.into(), EventFlags::IN)?;
            }
            let mut server = Self {
                epoll,
                door,
                children,
                instance: sys::random()?,
                workload,
                watchdog: Watchdog::new(disks, allocations),
                peers: Peers::new(),
                jobs: Jobs::default(),
                serial: 0,
                clock: Clock::start(),
                last_work: Duration::ZERO,
                unrouted: Unrouted::default(),
                spare: Spare::new(),
                pause: None,
                paused: false,
                holders: Vec::new(),
                flushed,
                more_to_reap: false,
                done: false,
            };
            creator.into_iter().try_for_each(|creator| server.admit(creator))?;
            Ok(server)
        };
        set_up().context("cannot start the guest")
    }

    pub(crate) fn run(&mut self) -> Result<()> {
        let mut events = [MaybeUninit::uninit(); 32];
        while !self.done {
            let timeout = self.advance().and_then(|timeout| timeout.try_into().ok());
            let ready = match epoll::wait(&self.epoll, &mut events, timeout.as_ref()) {
                Err(Errno::INTR) => continue,
                ready => ready.context("cannot wait for events")?.0,
            };
            for event in ready {
                self.handle(event.data.into(), event.flags);
            }
        }
        // Our exit tears the namespaces down, which the host's own should not queue behind.
        std::thread::sleep(Duration::from_micros(600));
        Ok(())
    }

    /// Does the work that is due, and returns how long to wait for events.
    fn advance(&mut self) -> Option<Duration> {
        if self.more_to_reap {
            self.reap();
        }
        let stores = |number| self.jobs.stores(number);
        for (number, reason) in self.watchdog.patrol(&self.workload, stores) {
            match self.jobs.wake(number) {
                Some(job) => job.kill(Outcome::Killed(Some(reason)), None),
                None => drop(sweep::sweep(number)),
            }
        }
        let now = self.clock.now();
        let turn = self.jobs.advance(&mut self.peers, now);
        if self.more_to_reap || turn.is_some_and(|turn| turn <= now) {
            return Some(Duration::ZERO);
        }
        if let Some(pause) = &self.pause {
            return pause
                .hold(&self.workload)
                .into_iter()
                .chain(self.watchdog.until_patrol())
                .min();
        }
        let spare_due = self.spare.advance(now, || {
            Chunk::release_spares();
            self.serial += 1;
            Child::fork(&self.workload, self.serial, None)
        });
        let waits = [turn, spare_due].into_iter().flatten().map(|next| next.saturating_sub(now));
        // An hour fits the milliseconds that older kernels count in.
        waits
            .chain(self.watchdog.until_patrol())
            .min()
            .map(|wait| wait.min(Duration::from_secs(3600)))
    }

    fn handle(&mut self, token: Token, flags: EventFlags) {
        match token {
            Token::Door if matches!(self.door, Door::Listener(_)) => while self.answer_door() {},
            Token::Door => self.done |= !self.answer_door(),
            Token::Children => {
                let _ = rustix::io::read(&self.children, &mut [0; 128]);
                self.reap();
            }
            Token::Allocation => self.watchdog.judge_allocation(),
            Token::Peer(number) => self.attend(number),
            Token::Job(number, port) => {
                self.jobs.wake(number).into_iter().for_each(|job| job.notify(port, flags))
            }
        }
    }

    fn reap(&mut self) {
        self.more_to_reap = false;
        for _ in 0..REAP_BATCH {
            match wait(WaitOptions::NOHANG) {
                // It asked its parent to trace it, and we are no debugger.
                Ok(Some((pid, status))) if status.stopped() => {
                    sys::untrace(pid, status.stopping_signal())
                }
                Ok(Some((pid, _))) if self.spare.pid() == Some(pid.as_raw_pid()) => {
                    self.spare.died()
                }
                Ok(Some((pid, status))) => {
                    if let Some(job) = self.jobs.bereave(pid.as_raw_pid()) {
                        self.last_work = self.clock.now();
                        job.reaped(status, self.workload.memory, || {
                            self.watchdog.oom_kills(&self.workload)
                        });
                    }
                }
                Err(Errno::CHILD) => {
                    self.spare.sandbox_is_empty(self.clock.now());
                    return self.watchdog.stand_down();
                }
                Ok(None) | Err(_) => return,
            }
        }
        self.more_to_reap = true;
    }

    /// Says whether anything came.
    fn answer_door(&mut self) -> bool {
        match self.door.answer() {
            Ok((Arrival::Host, host)) => drop(host.map(|host| self.admit(host))),
            Ok((Arrival::Renewal { env, user, workdir, stay_paused }, _)) => {
                (self.workload.env, self.workload.user, self.workload.workdir) =
                    (env, user, workdir);
                self.instance = sys::random().unwrap_or(!self.instance);
                self.last_work = self.clock.now();
                self.spare.discard();
                let _ = self.set_paused(self.paused && stay_paused);
            }
            Err(_) => return false,
        }
        true
    }

    fn admit(&mut self, socket: UnixStream) -> io::Result<()> {
        self.serial += 1;
        let interest = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        epoll::add(&self.epoll, &socket, Token::Peer(self.serial).into(), interest)?;
        self.peers.insert(self.serial, Peer::greet(socket, self.instance)?);
        Ok(())
    }

    fn dismiss(&mut self, peer: u64) {
        for (stream, number) in self.peers.remove(&peer).into_iter().flat_map(|peer| peer.streams) {
            if let Some(job) = self.jobs.wake(number) {
                job.detach(Address { peer, stream });
            }
        }
        if self.holders.contains(&peer) {
            self.holders.retain(|holder| *holder != peer);
            let _ = self.set_paused(self.paused);
            Vec::from_iter(self.peers.keys().copied()).into_iter().for_each(|it| self.attend(it));
        }
    }

    fn attend(&mut self, peer: u64) {
        if self.converse(peer).is_err() {
            self.dismiss(peer);
        }
    }

    /// Whether `request` must wait for a hold to end.
    fn must_wait(&self, peer: u64, request: &Request) -> bool {
        matches!(request, Request::Spawn(..) | Request::File(_) | Request::Control(..))
            && !(self.paused || self.holders.is_empty() || self.holders.contains(&peer))
    }

    fn converse(&mut self, number: u64) -> io::Result<()> {
        if let Some(peer) = self.peers.get_mut(&number)
            && peer.flush()
        {
            for job in peer.streams.values() {
                self.jobs.wake(*job);
            }
        }
        while let Some(peer) = self.peers.get_mut(&number)
            && let Some((header, payload)) = peer.receive()?
        {
            let from = Address { peer: number, stream: header.stream };
            if header.kind == Kind::Open {
                let request = decode(&payload);
                if request.as_ref().is_ok_and(|request| self.must_wait(number, request)) {
                    if let Some(peer) = self.peers.get_mut(&number) {
                        peer.park(header, payload);
                    }
                    break;
                }
                let answer = request.and_then(|request| self.answer(from, request));
                if let Some(reply) = answer.unwrap_or_else(|error| Some(Reply::Failed(error))) {
                    self.peers.get_mut(&number).map(|peer| peer.reply(from.stream, &reply));
                }
                continue;
            }
            let job = match header.kind {
                Kind::Close => peer.streams.remove(&from.stream),
                _ => peer.streams.get(&from.stream).copied(),
            };
            if let Some(job) = job.and_then(|job| self.jobs.wake(job)) {
                job.receive(from, header.kind, payload, &mut self.peers);
            }
        }
        Ok(())
    }

    /// Returns `None` where a job will answer.
    fn answer(&mut self, from: Address, request: Request) -> Result<Option<Reply>> {
        let (job, offset) = match request {
            Request::Spawn(id, command) => match self.jobs.find(&id) {
                Ok(job) if self.jobs.wake(job).is_some_and(|job| job.is_same(&command)) => (job, 0),
                Ok(_) => {
                    let message = format!("the id `{id}` belongs to another command");
                    return Err(Error::new(ErrorKind::Conflict, message));
                }
                Err(_) => {
                    let label = Label::new(id, &command);
                    (self.start(&Work::Command(command), Some(label))?, 0)
                }
            },
            Request::Attach(id, offset) => (self.jobs.find(&id)?, offset),
            Request::File(op) => (self.start(&Work::File(op), None)?, 0),
            Request::Control(id, control) => {
                return self.control(from, self.jobs.find(&id)?, control);
            }
            Request::Commands(cursor) => return Ok(Some(self.jobs.page(cursor))),
            Request::Status => return Ok(Some(Reply::Status { paused: self.paused })),
            Request::Stats => return Ok(Some(Reply::Stats(procs::stats(self.spare.pid())))),
            Request::Activity => return Ok(Some(Reply::Activity(self.activity()))),
            Request::Unrouted => return Ok(Some(Reply::Unrouted(self.unrouted.take()))),
            Request::Sockets(kinds) => {
                let sockets = network::sockets(&kinds, self.workload.key)?;
                if let Some(peer) = self.peers.get_mut(&from.peer) {
                    peer.pass(from.stream, &sockets);
                }
                return Ok(None);
            }
            Request::Pause => return self.set_paused(true),
            Request::Resume => return self.set_paused(false),
            Request::Hold => {
                self.holders.push(from.peer);
                let held = self.set_paused(self.paused)?;
                self.flushed.iter().for_each(|it| _ = rustix::fs::syncfs(it));
                return Ok(held);
            }
            Request::Shutdown => {
                self.holders.clear();
                let _ = sys::kill(-1, libc::SIGKILL);
                self.done = true;
                // Under cgroup v1 a frozen process cannot die.
                return self.set_paused(false);
            }
        };
        self.peers.get_mut(&from.peer).map(|peer| peer.streams.insert(from.stream, job));
        let now = self.clock.now();
        self.jobs.wake(job).into_iter().for_each(|job| job.attach(from, offset, now));
        Ok(None)
    }

    fn activity(&self) -> Activity {
        let is_busy = self.jobs.any_running() || !self.holders.is_empty();
        Activity {
            paused: self.paused,
            quiet: if is_busy { Duration::ZERO } else { self.clock.now() - self.last_work },
            cpu_ms: procs::cpu_ms(),
        }
    }

    fn start(&mut self, work: &Work, label: Option<Label>) -> Result<u64> {
        self.check_running()?;
        let (now, oom_kills) = (self.clock.now(), self.watchdog.oom_kills(&self.workload));
        let child = self.spare.assign(work).map(Ok).unwrap_or_else(|| {
            self.serial += 1;
            Child::fork(&self.workload, self.serial, Some(work))
        });
        let number = child.as_ref().map_or(self.serial, |child| child.number);
        let start = Start { number, epoll: self.epoll.as_fd(), now, oom_kills };
        self.jobs.insert(number, Job::start(start, child, work, label));
        self.watchdog.stand_to();
        Ok(number)
    }

    fn control(&mut self, from: Address, job: u64, control: Control) -> Result<Option<Reply>> {
        if !matches!(control, Control::Resize(_)) {
            self.check_running()?;
        }
        match (self.jobs.wake(job), control) {
            (Some(job), Control::Kill) => {
                job.kill(Outcome::Killed(None), Some(from));
                return Ok(None);
            }
            (Some(job), Control::Signal(signal)) => job.signal(signal)?,
            (Some(job), Control::Resize(size)) => job.resize(size)?,
            (None, _) => {}
        }
        Ok(Some(Reply::Done))
    }

    fn set_paused(&mut self, paused: bool) -> Result<Option<Reply>> {
        let frozen = paused || !self.holders.is_empty();
        match (&self.pause, frozen) {
            (None, true) => self.pause = Some(Pause::begin(&self.workload)?),
            (Some(pause), false) => self.pause = pause.end(&self.workload).map(|()| None)?,
            _ => {}
        }
        self.paused = paused;
        self.clock.set_running(!frozen);
        Ok(Some(Reply::Done))
    }

    fn check_running(&self) -> Result<()> {
        match self.pause {
            None => Ok(()),
            Some(_) => Err(Error::new(ErrorKind::WrongState, "the sandbox is paused")
                .with_hint("resume it with `pinfold resume`")),
        }
    }
}

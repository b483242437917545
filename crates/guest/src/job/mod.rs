//! A child of the guest, with its input, its log and its readers: a command or a file operation.

mod hunt;
mod label;
mod readers;

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use pinfold_core::{
    Channel, Chunk, Command, CommandInfo, Context, Error, ErrorKind, Exit, Outcome, Result,
    TerminalSize,
};
use pinfold_wire::{Kind, Reply, decode};
use rustix::event::epoll::{self, EventFlags};
use rustix::process::WaitStatus;

use self::hunt::Hunt;
pub(crate) use self::label::Label;
use self::readers::{News, Readers};
use crate::child::{Child, Work};
use crate::log::Log;
use crate::peer::{Address, Peers};
use crate::pipes::{self, Ends, Feed, Source};
use crate::server::Token;
use crate::{gvisor, sys};

/// One of a job's descriptors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Port {
    Input,
    Output(Channel),
    Report,
}

/// What starting a job needs from the server.
pub(crate) struct Start<'a> {
    pub(crate) number: u64,
    pub(crate) epoll: BorrowedFd<'a>,
    pub(crate) now: Duration,
    pub(crate) oom_kills: u64,
}

pub(crate) struct Job {
    number: u64,
    /// File operations have none, and are forgotten as soon as they are over.
    pub(crate) label: Option<Label>,
    /// Whether it is a file operation that takes up space.
    pub(crate) stores: bool,
    /// Until it is reaped.
    pub(crate) leader: Option<i32>,
    report: Option<UnixStream>,
    input: Option<Feed>,
    outputs: Vec<Source>,
    terminal: Option<OwnedFd>,
    log: Log,
    readers: Readers,
    began: Duration,
    deadline: Option<Duration>,
    oom_kills_before: u64,
    /// The first cause to be known wins: a timeout is not reported as the SIGKILL that follows it.
    outcome: Option<Outcome>,
    hunt: Option<Hunt>,
    exit: Option<Exit>,
}

impl Job {
    /// Takes charge of the `child` that is doing `work`, or records why there is none.
    pub(crate) fn start(
        start: Start<'_>,
        child: io::Result<Child>,
        work: &Work,
        label: Option<Label>,
    ) -> Self {
        let timeout = work.command().and_then(|command| command.timeout);
        let mut job = Self {
            number: start.number,
            label,
            stores: work.stores(),
            leader: None,
            report: None,
            input: None,
            outputs: Vec::new(),
            terminal: None,
            log: Log::new(),
            readers: Readers::default(),
            began: start.now,
            deadline: timeout.map(|timeout| start.now.saturating_add(timeout)),
            oom_kills_before: start.oom_kills,
            outcome: None,
            hunt: None,
            exit: None,
        };
        if let Err(error) = child.and_then(|child| job.adopt(start.epoll, child)) {
            let kind = match error.raw_os_error() {
                Some(libc::EAGAIN | libc::EMFILE | libc::ENOMEM | libc::ENOSPC) => {
                    ErrorKind::LimitReached
                }
                _ => ErrorKind::Io,
            };
            let error =
                Error::new(kind, "the sandbox cannot start another process").with_cause(error);
            job.kill(Outcome::FailedToStart(error), None);
        }
        job
    }

    fn adopt(&mut self, epoll: BorrowedFd<'_>, child: Child) -> io::Result<()> {
        let Child { pid, report, ends: Ends { input, outputs, terminal }, .. } = child;
        let watch = |fd: &dyn AsFd, port, interest| {
            epoll::add(
                epoll,
                fd.as_fd(),
                Token::Job(self.number, port).into(),
                interest | EventFlags::ET,
            )
        };
        let watched = watch(&report, Port::Report, EventFlags::IN)
            .and(input.iter().try_for_each(|feed| watch(&feed.fd, Port::Input, EventFlags::OUT)))
            .and(
                outputs
                    .iter()
                    .try_for_each(|it| watch(&it.fd, Port::Output(it.channel), EventFlags::IN)),
            );
        self.leader = Some(pid);
        watched?;
        (self.report, self.input, self.outputs, self.terminal) =
            (Some(report), input, outputs, terminal);
        Ok(())
    }

    pub(crate) fn is_same(&self, command: &Command) -> bool {
        self.label.as_ref().is_some_and(|label| label.describes(command))
    }

    pub(crate) fn info(&self) -> Option<CommandInfo> {
        let Label { id, summary, terminal, .. } = self.label.as_ref()?;
        Some(CommandInfo {
            id: id.clone(),
            summary: summary.clone(),
            stdin: self.input.is_some(),
            terminal: *terminal,
            written: self.log.end(),
            exit: self.exit.clone(),
        })
    }

    /// Whether nothing more can happen to it unless a host asks.
    pub(crate) fn is_over(&self) -> bool {
        self.exit.is_some()
            && self.outputs.is_empty()
            && self.readers.is_empty()
            && self.hunt.is_none()
    }

    pub(crate) fn log_memory(&self) -> usize {
        self.log.memory()
    }

    /// Drops its log, unless somebody is reading it.
    pub(crate) fn evict_log(&mut self) {
        if self.readers.is_empty() && self.log.end() > self.log.start() {
            self.log.evict();
        }
    }

    pub(crate) fn attach(&mut self, address: Address, offset: u64, now: Duration) {
        self.readers.add(address, offset, now);
    }

    pub(crate) fn detach(&mut self, address: Address) {
        self.readers.remove(address);
        if self.label.is_none() {
            // A file operation finds its pipes closed, and undoes what it has begun.
            (self.report, self.input, self.outputs) = (None, None, Vec::new());
        }
    }

    /// Takes a frame from an attached host.
    pub(crate) fn receive(&mut self, from: Address, kind: Kind, payload: Chunk, peers: &mut Peers) {
        match (kind, &mut self.input, &payload[..]) {
            (Kind::Data, Some(feed), _) => feed.push(from, payload),
            (Kind::Data, None, _) => pipes::give_credit(peers, from, payload.len()),
            (Kind::End, Some(feed), _) => feed.end(),
            (Kind::Credit, _, &[a, b, c, d]) => {
                self.readers.credit(from, u32::from_le_bytes([a, b, c, d]))
            }
            (Kind::Mute, ..) => self.readers.mute(from),
            (Kind::Close, ..) => self.detach(from),
            _ => {}
        }
    }

    pub(crate) fn notify(&mut self, port: Port, flags: EventFlags) {
        if port == Port::Report {
            self.read_report();
        }
        if let Some(at) =
            self.outputs.iter().position(|source| port == Port::Output(source.channel))
        {
            self.outputs[at].hung_up |= flags.contains(EventFlags::HUP);
            // Reading in the order of the events keeps the order of writes to the two channels
            // wherever that can be known.
            if !std::mem::replace(&mut self.outputs[at].ready, true) {
                self.outputs[at..].rotate_left(1);
            }
        }
    }

    fn read_report(&mut self) {
        let Some(report) = &mut self.report else { return };
        // The child writes its error in one piece, and then exits.
        let mut message = Vec::new();
        let read = report.read_to_end(&mut message);
        if let Ok(error) = decode(&message) {
            self.outcome.get_or_insert(Outcome::FailedToStart(error));
        }
        if !read.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            self.report = None;
        }
    }

    pub(crate) fn reaped(
        &mut self,
        status: WaitStatus,
        memory_limit: u64,
        oom_kills: impl Fn() -> u64,
    ) {
        self.read_report();
        (self.leader, self.report, self.terminal) = (None, None, None);
        let outcome = match (status.exit_status(), status.terminating_signal()) {
            // 137 is how a shell passes on that its child was killed.
            (Some(137), _) | (_, Some(libc::SIGKILL)) if oom_kills() > self.oom_kills_before => {
                Outcome::OutOfMemory { limit: memory_limit }
            }
            (Some(code), _) => Outcome::Exited(code as u8),
            (_, Some(signal)) => Outcome::Signaled(signal as u8),
            (None, None) => Outcome::Lost,
        };
        self.outcome.get_or_insert(outcome);
    }

    pub(crate) fn signal(&self, signal: u8) -> Result<()> {
        let Some(leader) = self.leader else { return Ok(()) };
        // A child that was forked a moment ago has no group of its own yet.
        let sent = sys::kill(-leader, signal.into()).or_else(|_| sys::kill(leader, signal.into()));
        sent.with_context(|| format!("cannot send signal {signal}"))
    }

    pub(crate) fn resize(&self, size: TerminalSize) -> Result<()> {
        if !self.label.as_ref().is_some_and(|label| label.terminal) {
            return Err(Error::invalid("the command has no terminal to resize"));
        }
        self.outputs
            .iter()
            .try_for_each(|source| source.resize(size))
            .context("cannot resize the terminal")?;
        self.leader.filter(|_| gvisor::is_the_kernel()).into_iter().for_each(gvisor::announce_size);
        Ok(())
    }

    /// Starts to kill its whole tree. `outcome` counts only if it has not ended already.
    pub(crate) fn kill(&mut self, outcome: Outcome, waiter: Option<Address>) {
        self.outcome.get_or_insert(outcome);
        // It may be too young to carry its mark.
        self.leader.inspect(|leader| drop(sys::kill(*leader, libc::SIGKILL)));
        self.hunt.get_or_insert_default().waiting.extend(waiter);
    }

    /// Does all that can be done now, with one read of each output so that no job holds the
    /// others up. Returns when it next needs a turn, if no event comes first.
    pub(crate) fn advance(&mut self, peers: &mut Peers, now: Duration) -> Option<Duration> {
        if self.deadline.take_if(|deadline| *deadline <= now).is_some() && self.outcome.is_none() {
            self.kill(Outcome::TimedOut, None);
        }
        self.pursue(peers, now);
        if self.input.take_if(|feed| feed.flush(peers)).is_some()
            && let (None, Some(report)) = (&self.label, &mut self.report)
        {
            // This byte is how a write tells a complete input from a broken one.
            let _ = report.write(&[1]);
        }

        if !self.readers.is_empty() && self.exit.is_none() {
            self.log.restore();
        }
        self.serve(peers, now);
        let (mut room, mut retry) = self.readers.room(&self.log, now);
        for source in self.outputs.iter_mut().filter(|source| source.ready) {
            if room > 0 {
                room -= source.read(&mut self.log, room.min(pinfold_wire::MAX_DATA));
                retry = retry.or((source.ready || room == 0).then_some(now));
            }
        }
        if room == 0 && self.outputs.first().is_some_and(|first| first.ready) {
            // Or a flood on one channel would take all the room for ever.
            self.outputs.rotate_left(1);
        }
        if self.exit.is_none()
            && self.leader.is_none()
            && self.hunt.is_none()
            && let Some(outcome) = self.outcome.take()
        {
            self.outputs.iter_mut().for_each(|source| source.drain(&mut self.log));
            self.exit = Some(Exit { outcome, duration: now - self.began });
            (self.input, self.deadline) = (None, None);
        }
        self.outputs.retain(|source| !source.closed);
        if self.outputs.is_empty() {
            self.outputs = Vec::new();
            self.log.seal();
        }
        self.serve(peers, now);
        [retry, self.deadline, self.hunt.as_ref().map(|hunt| hunt.next_sweep)]
            .into_iter()
            .flatten()
            .min()
    }

    fn pursue(&mut self, peers: &mut Peers, now: Duration) {
        let leader_lives = self.leader.is_some();
        if let Some(hunt) = self.hunt.take_if(|hunt| hunt.advance(self.number, leader_lives, now)) {
            self.leader = None;
            hunt.announce(peers);
        }
    }

    fn serve(&mut self, peers: &mut Peers, now: Duration) {
        // A command's readers hear nothing until it is known whether its program could be run.
        let starting = self.exit.is_none() && (self.report.is_some() || self.outcome.is_some());
        let news = match &self.label {
            Some(_) if starting && self.log.end() == 0 => return,
            Some(_) => News {
                greeting: Some(Reply::Attached {
                    input: self.input.is_some(),
                    started: !matches!(
                        self.exit,
                        Some(Exit { outcome: Outcome::FailedToStart(_), .. })
                    ),
                }),
                farewell: self.exit.clone().map(Reply::Ended),
            },
            None => News { greeting: None, farewell: self.exit.as_ref().map(file_reply) },
        };
        self.readers.serve(&self.log, &news, peers, now);
    }
}

fn file_reply(exit: &Exit) -> Reply {
    let stopped = |kind, why| Error::new(kind, "the file operation was cut short").with_cause(why);
    Reply::Failed(match &exit.outcome {
        Outcome::Exited(0) => return Reply::Done,
        Outcome::FailedToStart(error) | Outcome::Killed(Some(error)) => error.clone(),
        Outcome::OutOfMemory { .. } => {
            stopped(ErrorKind::LimitReached, "the sandbox ran out of memory")
        }
        _ => stopped(ErrorKind::Io, "its process was killed inside the sandbox"),
    })
}

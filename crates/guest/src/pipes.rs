//! The guest's ends of a job's standard files. All are non-blocking and watched by edge.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;

use pinfold_core::{Channel, Chunk, TerminalSize};
use pinfold_wire::{Kind, cost};
use rustix::fs::{Mode, OFlags, fcntl_setfl};
use rustix::io::Errno;
use rustix::pipe::{self, PipeFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};

use crate::log::Log;
use crate::peer::{Address, Peers};

/// Pipes start small, because the kernel rations their pages by user, and grow when they are busy.
const SMALL_PIPE: usize = 64 << 10;
const LARGE_PIPE: usize = 1 << 20;

/// More than a terminal's buffers hold.
const TERMINAL_BACKLOG: usize = 128 << 10;

const END_OF_FILE_KEY: u8 = 4;

pub(crate) struct Ends {
    pub(crate) input: Option<Feed>,
    pub(crate) outputs: Vec<Source>,
    /// The child's end of its terminal. While we hold it too, a leader that closes its own copies
    /// is not hung up on.
    pub(crate) terminal: Option<OwnedFd>,
}

/// The child's ends of its pipes.
pub(crate) struct FarEnds {
    pub(crate) stdin: Option<OwnedFd>,
    pub(crate) stdout: OwnedFd,
    pub(crate) stderr: OwnedFd,
}

pub(crate) fn open_pipes(input: bool) -> io::Result<(Ends, FarEnds)> {
    let (mut outputs, new) = (Vec::with_capacity(2), || pipe::pipe_with(PipeFlags::CLOEXEC));
    let mut output = |channel| -> io::Result<OwnedFd> {
        let (ours, theirs) = new()?;
        fcntl_setfl(&ours, OFlags::NONBLOCK)?;
        outputs.push(Source::new(ours, channel, false));
        Ok(theirs)
    };
    let (stdout, stderr) = (output(Channel::Stdout)?, output(Channel::Stderr)?);
    let (stdin, input) = input.then(new).transpose()?.unzip();
    input.iter().try_for_each(|ours| fcntl_setfl(ours, OFlags::NONBLOCK))?;
    let input = input.map(|ours| Feed::new(ours, false));
    Ok((Ends { input, outputs, terminal: None }, FarEnds { stdin, stdout, stderr }))
}

pub(crate) fn open_terminal(size: TerminalSize, input: bool) -> io::Result<(Ends, FarEnds)> {
    // `/dev/ptmx` is a link, which the workload could point elsewhere.
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC | OFlags::NONBLOCK;
    let ours = rustix::fs::open("/dev/pts/ptmx", flags, Mode::empty())?;
    pty::unlockpt(&ours)?;
    let peer_flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let theirs = match pty::ioctl_tiocgptpeer(&ours, peer_flags) {
        // gVisor has only the way by name.
        Err(Errno::NOTTY) => {
            rustix::fs::open(pty::ptsname(&ours, [])?, flags - OFlags::NONBLOCK, Mode::empty())?
        }
        opened => opened?,
    };
    let input = input.then(|| ours.try_clone()).transpose()?.map(|fd| Feed::new(fd, true));
    let source = Source::new(ours, Channel::Stdout, true);
    source.resize(size)?;
    let far = FarEnds {
        stdin: Some(theirs.try_clone()?),
        stdout: theirs.try_clone()?,
        stderr: theirs.try_clone()?,
    };
    Ok((Ends { input, outputs: vec![source], terminal: Some(theirs) }, far))
}

/// Where output comes from.
pub(crate) struct Source {
    pub(crate) fd: OwnedFd,
    pub(crate) channel: Channel,
    /// Whether a read might give something.
    pub(crate) ready: bool,
    /// Whether its writers are gone, after which no further edge will come.
    pub(crate) hung_up: bool,
    pub(crate) closed: bool,
    terminal: bool,
    enlarged: bool,
}

impl Source {
    fn new(fd: OwnedFd, channel: Channel, terminal: bool) -> Self {
        Self {
            fd,
            channel,
            ready: false,
            hung_up: false,
            closed: false,
            terminal,
            enlarged: terminal,
        }
    }

    pub(crate) fn resize(&self, size: TerminalSize) -> io::Result<()> {
        let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(termios::tcsetwinsize(&self.fd, size)?)
    }

    /// Reads once into `log`, and returns how much came.
    pub(crate) fn read(&mut self, log: &mut Log, limit: usize) -> usize {
        match log.fill(self.channel, limit, |space| Ok(rustix::io::read(&self.fd, space)?)) {
            Ok((len @ 1.., space)) => {
                self.ready = len == space || self.hung_up || self.terminal;
                if !self.enlarged && log.end() > SMALL_PIPE as u64 {
                    self.enlarged = true;
                    let _ = pipe::fcntl_setpipe_size(&self.fd, LARGE_PIPE);
                }
                return len;
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Ok(_) | Err(_) => self.closed = true,
        }
        self.ready = false;
        0
    }

    /// Takes in what has been written so far, and not what background children add meanwhile.
    pub(crate) fn drain(&mut self, log: &mut Log) {
        let mut left = match self.terminal {
            true => TERMINAL_BACKLOG,
            false => rustix::io::ioctl_fionread(&self.fd).unwrap_or(0) as usize,
        };
        while left > 0
            && let len @ 1.. = self.read(log, left)
        {
            left -= len;
        }
    }
}

/// Where input goes.
pub(crate) struct Feed {
    pub(crate) fd: OwnedFd,
    /// Bounded by the windows of the senders, who get their credit once a chunk is written.
    queue: VecDeque<(Option<Address>, Chunk)>,
    written: usize,
    terminal: bool,
    at_line_start: bool,
    enlarged: bool,
    ending: bool,
}

impl Feed {
    fn new(fd: OwnedFd, terminal: bool) -> Self {
        let queue = VecDeque::new();
        Self {
            fd,
            queue,
            written: 0,
            terminal,
            at_line_start: true,
            enlarged: terminal,
            ending: false,
        }
    }

    pub(crate) fn push(&mut self, from: Address, bytes: Chunk) {
        self.at_line_start = bytes.ends_with(b"\n");
        self.queue.push_back((Some(from), bytes));
    }

    pub(crate) fn end(&mut self) {
        if self.terminal {
            // A terminal has no end, only a key. In the middle of a line the first press sends it.
            let mut presses = Chunk::new(if self.at_line_start { 1 } else { 2 });
            presses.fill(END_OF_FILE_KEY);
            self.queue.push_back((None, presses));
        } else {
            self.ending = true;
        }
    }

    /// Writes what it can, and says whether the input is over.
    pub(crate) fn flush(&mut self, peers: &mut Peers) -> bool {
        while let Some((from, bytes)) = self.queue.front() {
            match rustix::io::write(&self.fd, &bytes[self.written..]) {
                Ok(len) => self.written += len,
                Err(Errno::AGAIN) if !self.enlarged => {
                    self.enlarged = true;
                    let _ = pipe::fcntl_setpipe_size(&self.fd, LARGE_PIPE);
                }
                Err(Errno::AGAIN) => return false,
                // Nobody will read it, and its sender should not wait for that.
                Err(_) => self.written = bytes.len(),
            }
            if self.written == bytes.len() {
                from.inspect(|from| give_credit(peers, *from, bytes.len()));
                self.queue.pop_front();
                self.written = 0;
            }
        }
        self.ending
    }
}

pub(crate) fn give_credit(peers: &mut Peers, to: Address, len: usize) {
    if let Some(peer) = peers.get_mut(&to.peer) {
        peer.send(to.stream, Kind::Credit, &(cost(len) as u32).to_le_bytes());
    }
}

//! How a forked child of the guest becomes part of the workload.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{OpenOptionsExt, chown};
use std::os::unix::net::UnixStream;
use std::path::Path;

use pinfold_core::{Account, Command, Context, Error, ErrorKind, Result, TerminalSize};
use pinfold_wire::{FileOp, encode, record};
use rustix::io::Errno;
use rustix::process::{
    self, DumpableBehavior, Gid, Pid, Resource, Rlimit, Signal, Uid, WaitOptions,
};
use rustix::stdio;
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use serde::{Deserialize, Serialize};

use crate::pipes::{self, Ends, FarEnds};
use crate::{Workload, files, gvisor, program, sweep, sys};

/// An error may quote the host's words; this keeps what the guest must remember small.
const MAX_REPORT: usize = 8 << 10;

/// What any socket's buffer takes at once.
const MAX_LATE_WORK: usize = 4 << 10;

/// What a child is to do.
#[derive(Serialize, Deserialize)]
pub(crate) enum Work {
    Command(Command),
    File(FileOp),
}

impl Work {
    pub(crate) fn command(&self) -> Option<&Command> {
        match self {
            Self::Command(command) => Some(command),
            Self::File(_) => None,
        }
    }

    pub(crate) fn terminal(&self) -> Option<TerminalSize> {
        self.command()?.terminal
    }

    pub(crate) fn stores(&self) -> bool {
        use FileOp::{Copy, Import, Rename, Write, WriteTree};
        matches!(self, Self::File(Write(_) | WriteTree(_) | Import(..) | Copy(..) | Rename(..)))
    }

    pub(crate) fn takes_input(&self) -> bool {
        match self {
            Self::Command(command) => command.stdin,
            Self::File(op) => {
                matches!(op, FileOp::Write(_) | FileOp::WriteTree(_) | FileOp::Import(..))
            }
        }
    }
}

/// A child of the guest, and the guest's ends of its files.
pub(crate) struct Child {
    pub(crate) pid: i32,
    /// The job whose mark it carries.
    pub(crate) number: u64,
    /// Carries its error, if it has one, and closes when it executes a program or exits.
    pub(crate) report: UnixStream,
    pub(crate) ends: Ends,
}

impl Child {
    /// Starts `work`. Without any, the child gets ready and waits for [`Child::assign`].
    ///
    /// This is a real fork. A child that shared our memory would be faster, but the workload could
    /// stop it, or have it killed for memory, and the guest with it.
    pub(crate) fn fork(workload: &Workload, number: u64, work: Option<&Work>) -> io::Result<Self> {
        let input = work.is_none_or(Work::takes_input);
        let (ends, far) = match work.and_then(Work::terminal) {
            Some(size) => pipes::open_terminal(size, input)?,
            None => pipes::open_pipes(input)?,
        };
        let (report, mut childs_report) = UnixStream::pair()?;
        report.set_nonblocking(true)?;
        let birthplace = workload.cgroup.as_ref().and_then(|cgroup| cgroup.birthplace());
        if let Some(pid) = sys::fork(0, birthplace, workload.key)? {
            return Ok(Self { pid: pid.as_raw_pid(), number, report, ends });
        }
        let Err(error) = live(workload, number, work, &far, &childs_report) else { sys::exit(0) };
        let mut message = encode(&error);
        if message.len() > MAX_REPORT {
            message = encode(&Error::invalid("a name or path is too long"));
        }
        let _ = childs_report.write_all(&message);
        sys::exit(1)
    }

    /// Gives `work` to a waiting child, if it suits. If not, the child is gone on return.
    pub(crate) fn assign(mut self, work: &Work) -> Option<Self> {
        let message = record::to_bytes(work);
        if work.terminal().is_none()
            && message.len() <= MAX_LATE_WORK
            && self.report.write_all(&message).is_ok()
        {
            self.ends.input.take_if(|_| !work.takes_input());
            return Some(self);
        }
        self.dismiss();
        None
    }

    /// Ends a waiting child. Nothing of the workload's is running that could hold this up.
    pub(crate) fn dismiss(self) {
        let _ = sys::kill(self.pid, libc::SIGKILL);
        let _ = process::waitpid(Pid::from_raw(self.pid), WaitOptions::empty());
    }
}

fn live(
    workload: &Workload,
    number: u64,
    work: Option<&Work>,
    far: &FarEnds,
    mut report: &UnixStream,
) -> Result<()> {
    const FAILURE: &str = "cannot set the process up";
    leave_guest(workload, number, far, report).context(FAILURE)?;
    // A child waits only while the sandbox has no process that could change these files.
    let usual = Account::resolve(workload.user.as_deref(), open_without_waiting);
    let work = match work {
        Some(work) => work,
        None => &record::read(&mut report).context(FAILURE)?,
    };
    // Otherwise it keeps the guest's own, which is `/dev/null`.
    if let Some(stdin) =
        far.stdin.as_ref().filter(|_| work.takes_input() || work.terminal().is_some())
    {
        stdio::dup2_stdin(stdin).context(FAILURE)?;
    }
    work.terminal()
        .map(|_| process::ioctl_tiocsctty(stdio::stdin()))
        .transpose()
        .context(FAILURE)?;
    perform(workload, usual, work, report)
}

/// Puts a new child under the workload's limits, as part of the job `number`.
pub(crate) fn join(workload: &Workload, number: u64) -> io::Result<()> {
    sweep::mark(number, workload.key)?;
    match &workload.cgroup {
        Some(cgroup) => cgroup.enter(workload.key)?,
        None => {
            let ceiling = process::getrlimit(Resource::Nproc).maximum.unwrap_or(u64::MAX);
            let limit = Some(ceiling.min(workload.pids.into()));
            process::setrlimit(Resource::Nproc, Rlimit { current: limit, maximum: limit })?;
            // The nearest thing to a low CPU weight.
            process::nice(10)?;
        }
    }
    Ok(workload.cpus.iter().try_for_each(|cpus| thread::sched_setaffinity(None, cpus))?)
}

/// Gives up all that the workload lacks. No path of the workload's may be touched before this.
fn leave_guest(
    workload: &Workload,
    number: u64,
    far: &FarEnds,
    report: &UnixStream,
) -> io::Result<()> {
    join(workload, number)?;
    process::setsid()?;
    stdio::dup2_stdout(&far.stdout)?;
    stdio::dup2_stderr(&far.stderr)?;
    sys::close_all_but(&mut [
        report.as_raw_fd(),
        far.stdin.as_ref().map_or(0, AsRawFd::as_raw_fd),
    ])?;
    keep_capabilities(workload.capabilities)
}

fn keep_capabilities(kept: CapabilitySet) -> io::Result<()> {
    let sets =
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    Ok(thread::set_capabilities(None, sets)?)
}

fn perform(
    workload: &Workload,
    usual: Result<Account>,
    work: &Work,
    report: &UnixStream,
) -> Result<()> {
    let command = work.command();
    let account = match command.and_then(|command| command.user.as_deref()) {
        Some(user) => Account::resolve(Some(user), open_without_waiting)?,
        None => usual.clone()?,
    };
    let workdir = workload.workdir.as_deref().unwrap_or(&account.home);
    // Docker too makes a missing working directory, and enters it before it drops root.
    let entered = std::env::set_current_dir(workdir).or_else(|_| make_workdir(workload, usual));
    if gvisor::is_the_kernel() {
        gvisor::limit_processes(workload.pids, account.uid == 0)
            .context("cannot limit processes")?;
    }
    if !matches!(work, Work::File(FileOp::Export(_) | FileOp::Import(..))) {
        assume(&account, work.takes_input())?;
    }

    let own = command.and_then(|command| command.workdir.as_deref()).map(Path::new);
    let cannot_enter = |dir: &Path, error: io::Error| {
        Error::invalid(format!("cannot enter the working directory `{}`", dir.display()))
            .with_cause(error)
    };
    if own.is_none_or(Path::is_relative) {
        entered.map_err(|error| cannot_enter(workdir, error))?;
    }
    own.map(|dir| std::env::set_current_dir(dir).map_err(|error| cannot_enter(dir, error)))
        .transpose()?;

    match work {
        Work::Command(command) => {
            sys::block_signals(&[]).context("cannot unblock signals")?;
            Err(program::execute(command, workload, &account))
        }
        Work::File(op) => {
            // A closed pipe must be an error, after which a write can undo what it began.
            sys::block_signals(&[Signal::PIPE]).context("cannot block signals")?;
            // It holds a copy of the guest's memory, and a change of user may have exposed that.
            process::set_dumpable_behavior(DumpableBehavior::NotDumpable)
                .context("cannot hide memory")?;
            files::perform(op, report)
        }
    }
}

fn open_without_waiting(path: &str) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)
}

fn make_workdir(workload: &Workload, owner: Result<Account>) -> io::Result<()> {
    let Some(workdir) = &workload.workdir else { return Ok(()) };
    if !workdir.exists() {
        let Account { uid, gid, .. } = owner?;
        fs::create_dir_all(workdir)?;
        chown(workdir, Some(uid), Some(gid))?;
    }
    std::env::set_current_dir(workdir)
}

/// Becomes `account` for good.
fn assume(account: &Account, has_input: bool) -> Result<()> {
    let (uid, gid) = (Uid::from_raw(account.uid), Gid::from_raw(account.gid));
    let groups: Vec<Gid> = account.groups.iter().copied().map(Gid::from_raw).collect();
    let switch = || -> io::Result<()> {
        if process::geteuid() != uid {
            // Or it could not open `/dev/stdout` again.
            let files = [stdio::stdin(), stdio::stdout(), stdio::stderr()];
            let mut own = files.iter().skip(usize::from(!has_input));
            own.try_for_each(|file| rustix::fs::fchown(file.as_fd(), Some(uid), None))?;
        }
        match thread::set_thread_groups(&groups) {
            // A namespace with one user may not change its groups.
            Ok(()) | Err(Errno::PERM) => {}
            Err(error) => return Err(error.into()),
        }
        thread::set_thread_res_gid(gid, gid, gid)?;
        thread::set_thread_res_uid(uid, uid, uid)?;
        if uid.is_root() { Ok(()) } else { keep_capabilities(CapabilitySet::empty()) }
    };
    switch().map_err(|error| {
        let message = format!("cannot become user {}:{}", account.uid, account.gid);
        match error.kind() {
            io::ErrorKind::InvalidInput => Error::new(ErrorKind::Unsupported, message)
                .with_cause("the sandbox has no such id")
                .with_hint("ids above 65535 are not mapped, and a second user needs subordinate ids: run `pinfold doctor`"),
            kind => Error::new(kind.into(), message).with_cause(error),
        }
    })
}

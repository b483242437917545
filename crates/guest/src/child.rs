//! How a forked child of the guest becomes part of the workload.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{OpenOptionsExt, chown};
use std::os::unix::net::UnixStream;
use std::path::Path;

use pinfold_core::{Command, Context, Error, ErrorKind, Result};
use pinfold_wire::{FileOp, encode};
use rustix::io::Errno;
use rustix::process::{self, DumpableBehavior, Gid, Resource, Rlimit, Signal, Uid};
use rustix::stdio;
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::account::Account;
use crate::{Workload, files, program, sweep, sys};

/// An error may quote the host's words; this keeps what the guest must remember small.
const MAX_REPORT: usize = 8 << 10;

#[derive(Clone, Copy)]
pub(crate) enum Work<'a> {
    Command(&'a Command),
    File(&'a FileOp),
}

/// The child's ends of its standard files.
pub(crate) enum Stdio {
    /// Without a pipe for input it keeps the guest's own, which is `/dev/null`.
    Pipes {
        stdin: Option<OwnedFd>,
        stdout: OwnedFd,
        stderr: OwnedFd,
    },
    Terminal(OwnedFd),
}

/// Starts `work` as job `number`, and returns its pid. Its error, if any, is written to `report`.
///
/// This is a real fork. A child that shared our memory would be faster, but the workload could stop
/// it, or have it killed for memory, and the guest with it.
pub(crate) fn spawn(
    workload: &Workload,
    number: u64,
    work: Work<'_>,
    stdio: &Stdio,
    mut report: UnixStream,
) -> io::Result<i32> {
    let birthplace = workload.cgroup.as_ref().and_then(|cgroup| cgroup.birthplace());
    if let Some(child) = sys::fork(0, birthplace, workload.key)? {
        return Ok(child.as_raw_pid());
    }
    let has_input = !matches!(stdio, Stdio::Pipes { stdin: None, .. });
    let result = leave_guest(workload, number, stdio, &report)
        .context("cannot set the process up")
        .and_then(|()| perform(workload, work, has_input, &report));
    let Err(error) = result else { sys::exit(0) };
    let mut message = encode(&error);
    if message.len() > MAX_REPORT {
        message = encode(&Error::invalid("a name or path is too long"));
    }
    let _ = report.write_all(&message);
    sys::exit(1)
}

/// Gives up all that the workload lacks. No path of the workload's may be touched before this.
fn leave_guest(
    workload: &Workload,
    number: u64,
    stdio: &Stdio,
    report: &UnixStream,
) -> io::Result<()> {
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
    workload.cpus.iter().try_for_each(|cpus| thread::sched_setaffinity(None, cpus))?;
    process::setsid()?;
    let (stdin, stdout, stderr) = match stdio {
        Stdio::Pipes { stdin, stdout, stderr } => (stdin.as_ref(), stdout, stderr),
        Stdio::Terminal(terminal) => {
            process::ioctl_tiocsctty(terminal)?;
            (Some(terminal), terminal, terminal)
        }
    };
    stdin.map(stdio::dup2_stdin).transpose()?;
    stdio::dup2_stdout(stdout)?;
    stdio::dup2_stderr(stderr)?;
    sys::close_all_but(&mut [report.as_raw_fd()])?;
    keep_capabilities(workload.capabilities)
}

fn keep_capabilities(kept: CapabilitySet) -> io::Result<()> {
    let sets =
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    Ok(thread::set_capabilities(None, sets)?)
}

fn perform(
    workload: &Workload,
    work: Work<'_>,
    has_input: bool,
    report: &UnixStream,
) -> Result<()> {
    let command = match work {
        Work::Command(command) => Some(command),
        Work::File(_) => None,
    };
    let user = command.and_then(|command| command.user.as_deref()).or(workload.user.as_deref());
    let account = Account::resolve(user, open_without_waiting)?;
    let workdir = workload.workdir.as_deref().unwrap_or(&account.home);
    // Docker too makes a missing working directory, and enters it before it drops root.
    let entered = std::env::set_current_dir(workdir).or_else(|_| make_workdir(workdir, workload));
    assume(&account, has_input)?;

    let own = command.and_then(|command| command.workdir.as_deref()).map(Path::new);
    let cannot_enter = |dir: &Path, error: io::Error| {
        Error::invalid(format!("cannot enter the working directory `{}`", dir.display()))
            .with_cause(error)
    };
    if workload.workdir.is_some() && own.is_none_or(Path::is_relative) {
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

fn make_workdir(workdir: &Path, workload: &Workload) -> io::Result<()> {
    if workload.workdir.is_some() && !workdir.exists() {
        let owner = Account::resolve(workload.user.as_deref(), open_without_waiting)?;
        fs::create_dir_all(workdir)?;
        chown(workdir, Some(owner.uid), Some(owner.gid))?;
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

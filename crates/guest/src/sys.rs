//! The system calls that `rustix` does not wrap. This is the guest's only `unsafe` code.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_long};
use std::io;
use std::mem::{MaybeUninit, size_of};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;

use rustix::process::{Pid, Signal};

/// Turns the C convention of -1 and `errno` into a `Result`.
pub fn check<T: PartialEq + From<i8>>(result: T) -> io::Result<T> {
    if result == T::from(-1) { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// `struct clone_args`.
#[repr(C)]
#[derive(Default)]
struct CloneArgs {
    flags: u64,
    pidfd: u64,
    child_tid: u64,
    parent_tid: u64,
    exit_signal: u64,
    stack: u64,
    stack_size: u64,
    tls: u64,
    set_tid: u64,
    set_tid_size: u64,
    cgroup: u64,
}

const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// Every flag of clone(2) that makes a namespace.
pub const NAMESPACES: i32 = libc::CLONE_NEWUSER
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWCGROUP;

/// Forks into new `namespaces` and, if one is given, a cgroup v2. The child gets `None`.
///
/// The caller must be its process's only thread, or the child may wait forever on a lock.
pub fn fork(namespaces: i32, cgroup: Option<BorrowedFd<'_>>, key: u64) -> io::Result<Option<Pid>> {
    let (flags, signal) = ((namespaces & NAMESPACES) as u64, libc::SIGCHLD as u64);
    let pid = match cgroup {
        // SAFETY: with only namespace flags and no stack, the child runs on a private copy of our
        // memory, as after fork(2).
        None => unsafe { libc::syscall(libc::SYS_clone, flags | signal, 0, 0, 0, 0) },
        Some(cgroup) => {
            let (flags, cgroup) = (flags | CLONE_INTO_CGROUP, cgroup.as_raw_fd() as u64);
            let args = CloneArgs { flags, exit_signal: signal, cgroup, ..Default::default() };
            // SAFETY: as above; `args` is valid for the size given.
            unsafe { libc::syscall(libc::SYS_clone3, &args, size_of::<CloneArgs>(), 0, 0, 0, key) }
        }
    };
    Ok(Pid::from_raw(check(pid)? as i32))
}

/// From the kernel each time, so that copies of one process's memory get different ones.
pub fn random() -> io::Result<u64> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(u64::from_ne_bytes(bytes))
}

/// Ends the process at once, running no destructor.
pub fn exit(code: i32) -> ! {
    // SAFETY: _exit(2) has no preconditions.
    unsafe { libc::_exit(code) }
}

/// Replaces the process, or returns why it could not.
pub(crate) fn execute(program: &CStr, argv: &[CString], env: &[CString]) -> io::Error {
    let pointers = |strings: &[CString]| -> Vec<*const c_char> {
        strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
    };
    let (argv, env) = (pointers(argv), pointers(env));
    // SAFETY: both arrays end in null and point to C strings that outlive the call.
    unsafe { libc::execve(program.as_ptr(), argv.as_ptr(), env.as_ptr()) };
    io::Error::last_os_error()
}

/// Closes every descriptor from 3 up, except those in `keep`.
///
/// For a process that will never return to the code which owns the others.
pub fn close_all_but(keep: &mut [RawFd]) -> io::Result<()> {
    keep.sort_unstable();
    let mut first = 3;
    // gVisor takes no higher end.
    for kept in keep.iter().chain(&[RawFd::MAX]).map(|fd| *fd as u32) {
        if first < kept {
            // SAFETY: no memory is involved, and by this function's contract the owners of these
            // descriptors never use or drop them again.
            check(unsafe { libc::syscall(libc::SYS_close_range, first, kept - 1, 0) })?;
        }
        first = first.max(kept.saturating_add(1));
    }
    Ok(())
}

/// Makes the caller's cgroup the root of all that it can see.
pub fn enter_cgroup_namespace(key: u64) -> io::Result<()> {
    let flags = c_long::from(libc::CLONE_NEWCGROUP);
    // SAFETY: this flag touches neither memory nor descriptors.
    check(unsafe { libc::syscall(libc::SYS_unshare, flags, 0, 0, 0, 0, key) }).map(drop)
}

/// Makes a non-blocking socket, even of a kind that seccomp keeps from the workload.
pub(crate) fn socket(family: i32, kind: i32, protocol: i32, key: u64) -> io::Result<OwnedFd> {
    let kind = kind | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
    // SAFETY: the call touches no memory, and returns a descriptor with no other owner.
    unsafe {
        let fd = check(libc::syscall(libc::SYS_socket, family, kind, protocol, 0, 0, key))?;
        Ok(OwnedFd::from_raw_fd(fd as RawFd))
    }
}

/// Reads a hard limit of `pid`, or of the caller for 0.
pub(crate) fn hard_limit(pid: i32, resource: u32) -> io::Result<u64> {
    let mut limit = libc::rlimit64 { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is valid for writing.
    check(unsafe { libc::prlimit64(pid, resource, ptr::null(), &mut limit) })?;
    Ok(limit.rlim_max)
}

/// Sets one of the caller's limits.
pub(crate) fn set_limit(resource: u32, value: u64, key: u64) -> io::Result<()> {
    let limit = libc::rlimit64 { rlim_cur: value, rlim_max: value };
    let (resource, old) = (c_long::from(resource), ptr::null_mut::<libc::rlimit64>());
    // SAFETY: `limit` is valid for reading, and nothing is written.
    check(unsafe { libc::syscall(libc::SYS_prlimit64, 0, resource, &limit, old, 0, key) }).map(drop)
}

/// Sends any signal, the real-time ones included, with the targets of kill(2).
pub(crate) fn kill(target: i32, signal: i32) -> io::Result<()> {
    // SAFETY: kill(2) has no preconditions.
    check(unsafe { libc::kill(target, signal) }).map(drop)
}

/// Lets go of a tracee that stopped for `signal`, and delivers that unless tracing caused it.
pub(crate) fn untrace(pid: Pid, signal: Option<i32>) {
    let signal = c_long::from(signal.filter(|signal| *signal != libc::SIGTRAP).unwrap_or(0));
    // SAFETY: this request takes a number in place of a pointer, and touches no memory.
    unsafe { libc::ptrace(libc::PTRACE_DETACH, pid.as_raw_pid(), 0usize, signal) };
}

/// Blocks exactly `signals`.
pub fn block_signals(signals: &[Signal]) -> io::Result<libc::sigset_t> {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: all zeroes is the empty set, and `set` is valid for each call.
    unsafe {
        for signal in signals {
            check(libc::sigaddset(set.as_mut_ptr(), signal.as_raw()))?;
        }
        check(libc::sigprocmask(libc::SIG_SETMASK, set.as_ptr(), ptr::null_mut()))?;
        Ok(set.assume_init())
    }
}

/// Blocks exactly `signals`, and returns a descriptor that is readable while one is pending.
pub fn signal_fd(signals: &[Signal]) -> io::Result<OwnedFd> {
    let set = block_signals(signals)?;
    // SAFETY: `set` is valid, and the new descriptor has no other owner.
    unsafe {
        let fd = check(libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK))?;
        Ok(OwnedFd::from_raw_fd(fd))
    }
}

/// A system call that seccomp is holding.
pub struct Notification {
    id: u64,
    /// The thread that made it.
    pub pid: u32,
    /// Its arguments.
    pub arguments: [u64; 6],
}

impl Notification {
    /// Waits for the next one.
    pub fn receive(listener: BorrowedFd<'_>) -> io::Result<Self> {
        let mut call = MaybeUninit::<libc::seccomp_notif>::zeroed();
        // SAFETY: the request writes one `seccomp_notif`, for which all zeroes is valid too.
        let call = unsafe {
            check(libc::ioctl(
                listener.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_RECV,
                call.as_mut_ptr(),
            ))?;
            call.assume_init()
        };
        Ok(Self { id: call.id, pid: call.pid, arguments: call.data.args })
    }

    /// Has the call return a copy of `file`.
    pub fn answer_with(self, listener: BorrowedFd<'_>, file: BorrowedFd<'_>) -> io::Result<()> {
        let answer = libc::seccomp_notif_addfd {
            id: self.id,
            flags: libc::SECCOMP_ADDFD_FLAG_SEND as u32,
            srcfd: file.as_raw_fd() as u32,
            newfd: 0,
            newfd_flags: libc::O_CLOEXEC as u32,
        };
        // SAFETY: the request reads one `seccomp_notif_addfd`.
        check(unsafe {
            libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &answer)
        })
        .map(drop)
    }

    /// Lets the call go on, or fails it with `refusal`.
    pub fn answer(self, listener: BorrowedFd<'_>, refusal: Option<i32>) -> io::Result<()> {
        let (error, flags) = match refusal {
            Some(errno) => (-errno, 0),
            None => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
        };
        let answer = libc::seccomp_notif_resp { id: self.id, val: 0, error, flags };
        // SAFETY: the request reads one `seccomp_notif_resp`.
        check(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &answer) })
            .map(drop)
    }
}

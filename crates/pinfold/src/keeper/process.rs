//! Becoming the keeper. This is the facade's only `unsafe` code.
//!
//! The keeper needs every provider, so a separate program would be a second copy of the library.
//! Instead the caller's own program is executed again, and a constructor takes it over before `main`.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, fs, io};

use pinfold_core::{Error, ErrorKind};
use rustix::process::DumpableBehavior;

use crate::post::Line;

const NAME: &str = "pinfold-keeper";
/// Set for the keeper alone.
const MARK: &str = "PINFOLD_KEEPER_1";
/// The caller's other variables may hold secrets.
const PASSED_ON: [&str; 2] = ["LD_LIBRARY_PATH", "USER"];

// SAFETY: the C library calls each entry of this section once, before `main`, on the only thread.
#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = take_over;

/// Whether this program was given rights that its caller lacks, by a set-id bit or a capability.
fn is_privileged() -> bool {
    // SAFETY: reading the auxiliary vector has no preconditions.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

extern "C" fn take_over() {
    if env::var_os(MARK).is_none() {
        return;
    }
    // Anyone can set the mark, and would then command a keeper with those rights.
    let status = is_privileged() || detach().and_then(super::serve::run).is_err();
    // SAFETY: the program's own exit handlers must not run, since its `main` never did.
    unsafe { libc::_exit(status.into()) }
}

/// Leaves the caller's process tree, session and descriptors, and returns the socket to it.
fn detach() -> io::Result<UnixStream> {
    // SAFETY: before `main` no thread holds a lock that the child could want, and nothing of ours
    // owns a descriptor. Ignoring a signal installs no code.
    unsafe {
        if libc::fork() != 0 {
            libc::_exit(0);
        }
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
        libc::signal(libc::SIGPIPE, libc::SIG_IGN);
    }
    rustix::process::setsid()?;
    env::set_current_dir("/")?;
    let _ = fs::write("/proc/self/comm", NAME);
    // No core file and no debugger gets at the secrets.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let caller = io::stdin().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdin(rustix::stdio::stdout())?;
    Ok(caller.into())
}

pub(super) fn spawn() -> io::Result<(Child, Line)> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = Command::new(program()?);
    command.arg0(NAME).env_clear().env(MARK, "1");
    command.envs(PASSED_ON.iter().filter_map(|name| Some((name, env::var_os(name)?))));
    command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
    ours.set_nonblocking(true)?;
    Ok((command.spawn()?, Line::new(tokio::net::UnixStream::from_std(ours)?)?))
}

/// This program, unless it is privileged or we are a library that it loaded; then the `pinfold` command.
fn program() -> io::Result<PathBuf> {
    const OWN: &str = "/proc/self/exe";
    // This use also keeps the linker from leaving the constructor out.
    let address = std::hint::black_box(&raw const CONSTRUCTOR).addr();
    let (maps, own) = (fs::read("/proc/self/maps")?, fs::read_link(OWN)?);
    let holds_us = |line: &&str| {
        let mut bounds =
            line.split(['-', ' ']).map(|it| usize::from_str_radix(it, 16).unwrap_or(0));
        bounds.next().zip(bounds.next()).is_some_and(|(start, end)| (start..end).contains(&address))
    };
    let maps = String::from_utf8_lossy(&maps);
    if !is_privileged()
        && maps.lines().find(holds_us).is_some_and(|line| line.ends_with(&*own.to_string_lossy()))
    {
        return Ok(OWN.into());
    }
    // A privileged program must not run what its caller chooses.
    let path = env::var_os("PATH").filter(|_| !is_privileged());
    let dirs = Vec::from_iter(env::split_paths(&path.unwrap_or("/usr/local/bin:/usr/bin".into())));
    let mut commands = dirs.iter().filter(|dir| dir.is_absolute()).map(|dir| dir.join("pinfold"));
    commands.find(|path| Path::is_file(path)).ok_or_else(|| {
        Error::new(ErrorKind::Unavailable, "cannot start pinfold's keeper")
            .with_cause("this program cannot serve as one, and the `pinfold` command was not found")
            .with_hint("install it in /usr/local/bin")
            .into()
    })
}

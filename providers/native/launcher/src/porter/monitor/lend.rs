//! Starting a monitor with no privilege and none of our files, and lending it the files that it cannot open.
//!
//! A monitor opens `/dev/kvm` and the machine's memory by name, for writing. It runs as a user who
//! may not have the first, and must not be able to write the second, which other machines share.
//! So seccomp holds those calls, and we answer them with descriptors of our own.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Child, Command};

use pinfold_guest::sys::Notification;
use rustix::mount::{UnmountFlags, unmount};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::init::jail::place;
use crate::{seccomp, sys};

/// Once this is dropped, the monitor can open nothing for both reading and writing.
pub(super) struct Lender(OwnedFd);

pub(super) fn spawn(command: &mut Command, key: u64) -> io::Result<(Child, Lender)> {
    // Mounts, filters and capabilities can be a thread's own.
    let confined = || {
        sys::unshare_mounts()?;
        for ours in [place::TREES, place::WORK, place::RESUME, "/proc"]
            .into_iter()
            .filter(|it| Path::new(it).exists())
        {
            unmount(ours, UnmountFlags::DETACH)?;
        }
        let none = CapabilitySet::empty();
        thread::set_no_new_privs(true)?;
        thread::set_capabilities(
            None,
            CapabilitySets { effective: none, permitted: none, inheritable: none },
        )?;
        sys::install_filter(&seccomp::for_porter(key))?;
        let listener = sys::install_filter_and_listen(&seccomp::for_lending())?;
        Ok((command.spawn()?, Lender(listener)))
    };
    std::thread::scope(|scope| scope.spawn(confined).join())
        .unwrap_or_else(|_| Err(io::ErrorKind::Other.into()))
}

impl Lender {
    /// Answers the call that is waiting. One for any other path goes on as it was made.
    pub(super) fn answer(&self, files: &[(&str, BorrowedFd<'_>)]) -> io::Result<()> {
        let call = Notification::receive(self.0.as_fd())?;
        let mut path = [0; 32];
        File::open(format!("/proc/{}/mem", call.pid))?.read_at(&mut path, call.arguments[1])?;
        let path = path.split(|byte| *byte == 0).next();
        match files.iter().find(|(name, _)| Some(name.as_bytes()) == path) {
            Some((_, file)) => call.answer_with(self.0.as_fd(), *file),
            None => call.answer(self.0.as_fd(), None),
        }
    }
}

impl AsFd for Lender {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

//! A hold on a launcher that no reuse of its pid can confuse.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::net::unix::pipe::Receiver;

pub(crate) struct Process {
    pidfd: Option<OwnedFd>,
    pub(crate) pid: Option<i32>,
}

impl Process {
    pub(crate) fn open(pid: Pid) -> io::Result<Self> {
        Ok(Self { pidfd: Some(pidfd_open(pid, PidfdFlags::empty())?), pid: Some(pid.as_raw_pid()) })
    }

    /// One in another PID namespace, such as a container that shares our home.
    pub(crate) fn out_of_reach() -> Self {
        Self { pidfd: None, pid: None }
    }

    /// A process that has already ended needs no signal.
    pub(crate) fn signal(&self, signal: Signal) {
        self.pidfd.iter().for_each(|pidfd| _ = pidfd_send_signal(pidfd, signal));
    }

    pub(crate) async fn ended(&self) {
        // A copy, because a runtime takes each descriptor only once. It is waited on, never read.
        let copy = self.pidfd.as_ref().and_then(|pidfd| pidfd.try_clone().ok());
        if let Some(Ok(pidfd)) = copy.map(Receiver::from_owned_fd_unchecked) {
            let _ = pidfd.readable().await;
        }
    }

    pub(crate) async fn ends_within(&self, patience: Duration) -> bool {
        tokio::time::timeout(patience, self.ended()).await.is_ok()
    }
}

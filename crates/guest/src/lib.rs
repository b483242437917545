//! The agent that runs as PID 1 inside a sandbox.
//!
//! It is one thread around one event loop, and never waits for anything that the workload
//! controls. Whatever touches the sandbox's files, be it a command or a file operation, runs in a
//! forked child that has first given up all that sets the guest apart from the workload.

mod cgroup;
mod child;
mod clock;
mod door;
mod files;
mod gvisor;
mod job;
mod jobs;
mod log;
mod network;
mod pause;
mod peer;
mod pipes;
mod procs;
mod program;
mod server;
mod spare;
mod supervise;
mod sweep;
pub mod sys;
mod watchdog;

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use pinfold_core::Result;
use rustix::thread::{CapabilitySet, CpuSet};

pub use cgroup::{Cgroup, CgroupEntry, Freezer};
pub use door::{Arrival, Door};
pub use network::sockets;
pub use supervise::supervise;
pub use sweep::Mark;
pub use watchdog::GuardedDisk;

/// What a launcher hands to the guest.
pub struct Config {
    /// An empty epoll instance. Its watches count against the user who made it, who should not be
    /// one of the workload's.
    pub epoll: OwnedFd,
    /// The stream to the host that started the sandbox, unless it too comes through the door.
    pub creator: Option<UnixStream>,
    /// Where later hosts connect.
    pub door: Door,
    /// How the workload runs.
    pub workload: Workload,
    /// The filesystems that the workload must not fill.
    pub disks: Vec<GuardedDisk>,
    /// The filesystems that the host reads behind our back while it holds the workload still.
    pub flushed: Vec<OwnedFd>,
    /// The seccomp listener that reports `fallocate`, which can fill a disk between two looks.
    pub allocations: Option<OwnedFd>,
}

/// What all commands and file operations have in common.
pub struct Workload {
    /// The image's variables, then the sandbox's.
    pub env: Vec<(String, String)>,
    /// The sandbox's user, as `USER[:GROUP]`.
    pub user: Option<String>,
    /// Where commands start. Left out, they start in their user's home.
    pub workdir: Option<PathBuf>,
    /// The cgroup that holds its limits. Without one, the watchdog holds them.
    pub cgroup: Option<Cgroup>,
    /// Its memory limit, in bytes.
    pub memory: u64,
    /// Its limit on processes and threads.
    pub pids: u32,
    /// The CPUs that it starts on, so that it sizes its thread pools by its limit.
    pub cpus: Option<CpuSet>,
    /// The capabilities of its root user.
    pub capabilities: CapabilitySet,
    /// What tells its commands' trees apart.
    pub mark: Mark,
    /// Passed as the sixth argument of the calls that seccomp allows to the guest alone.
    pub key: u64,
}

/// Serves hosts until one asks for a shutdown. The process must have no other thread.
pub fn serve(config: Config) -> Result<()> {
    config.workload.mark.choose();
    server::Server::new(config)?.run()
}

//! Providers that put a second boundary inside a native sandbox.
//!
//! They share this one's home, and with it images, volumes and names. A snapshot, a mount or a stop
//! is the same work on the same files, whatever runs the workload.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use pinfold_core::{Capabilities, Check, Error, MountMode, Result, Spec, async_trait};
use pinfold_native_plan::{Enclosure, Monitor, Plan};
use pinfold_tunnel::message::{Attachment, Setup};

use crate::Native;

/// What an engine chose for a sandbox, and must choose again for any that goes on from its memory.
pub type Facts = BTreeMap<String, String>;

/// The fact, and the option, that names the directories on a machine's own disk.
pub const LOCAL_DIRS: &str = "local-dirs";

/// A sandbox that is about to start.
pub struct Request<'a> {
    /// What was asked for.
    pub spec: &'a Spec,
    /// Its limit on memory, in bytes.
    pub memory: u64,
    /// Its limit on processes.
    pub pids: u32,
    /// Set if it goes on from saved memory.
    pub saved: Option<&'a Facts>,
}

/// How an engine runs one sandbox.
pub struct Outfit {
    /// What holds the boundary.
    pub monitor: Monitor,
    /// The host's limit on the monitor's memory, in bytes, with the workload's in it.
    pub host_memory: u64,
    /// The host's limit on the monitor's threads.
    pub host_pids: u32,
    /// How long a boot or a restore may take.
    pub patience: Duration,
    /// If set, it is booted once under this name, and all that have the name start from that.
    pub template: Option<String>,
    /// The directories that lie on a machine's own disk.
    pub local_dirs: Vec<PathBuf>,
    /// Whether the image's systemd is its first process.
    pub systemd: bool,
    /// What it chose.
    pub facts: Facts,
}

/// What makes one such provider differ from the next.
#[async_trait]
pub trait Engine: Send + Sync + 'static {
    /// The name that it goes by.
    fn name(&self) -> &'static str;

    /// Turns what a native sandbox can do here into what one of its own can.
    fn adapt(&self, capabilities: &mut Capabilities);

    /// The most memory that a sandbox gets unless it names a limit, in bytes.
    fn max_default_memory(&self) -> u64 {
        u64::MAX
    }

    /// Works out how to run a sandbox. It may block on small files.
    fn outfit(&self, request: &Request<'_>) -> Result<Outfit>;

    /// Adds what it knows to the error of a start.
    fn explain(&self, _spec: &Spec, error: Error) -> Error {
        error
    }

    /// Finds out by trying whether it works here.
    async fn check(&self, provider: &Native) -> Vec<Check>;
}

impl Outfit {
    /// Moves the workload of `plan` behind the boundary, with the limits that it had.
    pub(crate) fn enclose(&self, plan: &mut Plan, resume: Option<PathBuf>) {
        let attach = |mount: &pinfold_core::Mount| Attachment {
            place: mount.guest.clone(),
            is_dir: mount.host.is_dir(),
            writable: mount.mode != MountMode::ReadOnly,
        };
        let setup = Setup {
            env: std::mem::take(&mut plan.env),
            user: plan.user.clone(),
            workdir: plan.workdir.clone(),
            stay_paused: plan.restart,
            cpus: plan.cpus,
            memory: std::mem::replace(&mut plan.memory, self.host_memory),
            pids: std::mem::replace(&mut plan.pids, self.host_pids),
            disk_reserve: if plan.disk.is_some() { 0 } else { plan.disk_reserve },
            read_only: Vec::new(),
            mounts: plan.mounts.iter().map(attach).collect(),
            local_dirs: self.local_dirs.clone(),
            systemd: self.systemd,
            nested: self.monitor.machine().is_some_and(|machine| machine.nested),
        };
        let (monitor, patience) = (self.monitor.clone(), self.patience);
        plan.enclosure =
            Some(Box::new(Enclosure { monitor, resume, setup: Some(setup), patience }));
    }
}

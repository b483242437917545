//! What the native provider tells its launcher, and the layout on disk that both rely on.
//!
//! The launcher is embedded in the provider, so these messages need no version.

mod placement;

use std::path::PathBuf;

use pinfold_core::{Error, Mount, SandboxId};
use serde::{Deserialize, Serialize};

pub use placement::nudge;

/// Names inside the provider's home.
pub mod layout {
    /// Holds a directory for each sandbox, named by its id.
    pub const SANDBOXES: &str = "sandboxes";
    /// Holds a symbolic link for each name, whose text is the sandbox's id.
    pub const NAMES: &str = "names";
    /// Holds what can be made again.
    pub const CACHE: &str = "cache";

    /// In a sandbox's directory: its record. Whoever runs or removes the sandbox holds a POSIX
    /// lock on it. A directory whose record is missing or empty holds nothing of value.
    pub const RECORD: &str = "record.json";
    /// In a sandbox's directory: where its guest listens.
    pub const SOCKET: &str = "guest.sock";
    /// In a sandbox's directory: present if it was ended on purpose and its files were kept.
    pub const STOPPED: &str = "stopped";
}

/// The name that every sandbox gives its machine.
pub const HOSTNAME: &str = "pinfold";

/// How many user and group ids a sandbox has at most.
pub const ID_COUNT: u32 = 65_536;

/// What the launcher is started for.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Run a sandbox.
    Launch(Box<Plan>),
    /// Clean up after a sandbox that nothing is running, unless its record has changed meanwhile.
    Retire(Box<Site>, Keep),
}

/// The launcher's one answer. After [`Report::Ready`] to a launch, the stream belongs to the guest.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// The order was carried out.
    Ready,
    /// Another sandbox or process holds the id.
    IdTaken,
    /// Another sandbox holds the name.
    NameTaken,
    /// It could not be done.
    Failed(Error),
}

/// All that a sandbox occupies on the host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Site {
    /// The provider's home, as a canonical path.
    pub home: PathBuf,
    /// Its id.
    pub id: SandboxId,
    /// Its name.
    pub name: Option<String>,
    /// The content of its record.
    pub record: Vec<u8>,
    /// Where its mounts appear inside, in the plan's order.
    pub mount_points: Vec<PathBuf>,
    /// Its cgroups.
    pub cgroups: Option<Cgroups>,
    /// The host's ids that its files belong to.
    pub ids: Ids,
}

/// Which of a sandbox's files outlive its processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Keep {
    /// None.
    Nothing,
    /// All, if it changed a `cow` mount.
    IfChanged,
    /// All.
    Everything,
}

/// A sandbox to run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// Where it lives.
    pub site: Site,
    /// The launcher's own file.
    pub launcher: PathBuf,
    /// Whether it starts on the files of a stopped sandbox.
    pub restart: bool,
    /// The process that it dies with.
    pub owner: Option<i32>,
    /// What is kept when it ends.
    pub keep: Keep,
    /// The directory that is its root filesystem. Left out, it gets the `host` image.
    pub rootfs: Option<PathBuf>,
    /// Its mounts, with canonical host paths, each after any that contains it.
    pub mounts: Vec<Mount>,
    /// The variables of its commands.
    pub env: Vec<(String, String)>,
    /// Its user.
    pub user: Option<String>,
    /// Where its commands start.
    pub workdir: Option<PathBuf>,
    /// Its limit on CPU time, in cores.
    pub cpus: Option<f64>,
    /// Its limit on memory, in bytes.
    pub memory: u64,
    /// Its limit on processes.
    pub pids: u32,
    /// Its own disk.
    pub disk: Option<Disk>,
    /// The free space that it must leave on the host's disk, in bytes.
    pub disk_reserve: u64,
}

/// A filesystem of fixed size, in a file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Disk {
    /// Its size, in bytes.
    pub size: u64,
    /// The host's `mkfs.ext4`.
    pub mkfs: PathBuf,
}

/// The host's ids that a sandbox may use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Ids {
    /// The caller is root, and maps a range that belongs to no one.
    Root,
    /// The caller's own, and its subordinate users and groups.
    Subordinate(Box<[IdRange; 2]>),
    /// Only the caller's own.
    Single,
}

/// A range from `/etc/subuid` or `/etc/subgid`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IdRange {
    /// Its first id.
    pub start: u32,
    /// How many ids it has.
    pub count: u32,
    /// The set-id program that maps it: `newuidmap` or `newgidmap`. None is needed from inside a
    /// namespace that has the range.
    pub helper: Option<PathBuf>,
}

/// The directories of a workload's cgroup. This is part of the stored record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cgroups {
    /// One for each controller.
    V1 {
        /// For memory.
        memory: PathBuf,
        /// For processes.
        pids: PathBuf,
        /// For CPU time.
        cpu: PathBuf,
        /// For pausing.
        freezer: PathBuf,
    },
    /// One for all. Its parent is shared by the user's sandboxes, and made when first needed.
    V2 {
        /// The directory.
        dir: PathBuf,
        /// Whether the `cpu` controller is available.
        cpu: bool,
    },
}

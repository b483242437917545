//! What the native provider tells its launcher, and the layout on disk that both rely on.
//!
//! The launcher is embedded in the provider, so these messages need no version.

mod enclosure;
mod errand;
mod placement;

use std::path::{Path, PathBuf};

use pinfold_core::{Account, Error, Mount, MountMode, Result, SandboxId};
use serde::{Deserialize, Serialize};

pub use enclosure::{Call, Enclosure, Machine, Monitor, Saving, saved};
pub use errand::{Errand, Subject, Tag, Task};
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
    /// In a sandbox's directory: where its porter listens, if it has one.
    pub const PORTER: &str = "porter.sock";
    /// In a sandbox's directory: the only one that its monitor can write.
    pub const WORK: &str = "monitor";
    /// Beside a sandbox's writable layers: its machine's own disk.
    pub const LOCAL_DISK: &str = "local.img";
    /// In a sandbox's directory: present if it was ended on purpose and its files were kept.
    pub const STOPPED: &str = "stopped";
    /// In a sandbox's directory: what the client keeps about its network and deadlines.
    pub const DESK: &str = "desk";

    /// In the directory of an unpacked layer or a volume: what sandboxes see of it.
    pub const FILES: &str = "files";
    /// In the directory of an unpacked layer: present once all of it is on disk.
    pub const SETTLED: &str = "whole";
}

/// The name that every sandbox gives its machine.
pub const HOSTNAME: &str = "pinfold";

/// How many user and group ids a sandbox has at most.
pub const ID_COUNT: u32 = 65_536;

/// The host id of the root user in root's sandboxes. No distribution gives out ids from this part
/// of the range. Stored files belong to it, so it cannot change.
pub const ROOT_BASE: u32 = 0x7100_0000;

/// A user id and a group id.
pub type Pair = (u32, u32);

/// An account's ids, if a sandbox can have them.
pub fn mappable(account: &Account) -> Result<Pair> {
    match (account.uid, account.gid) {
        ids @ (..ID_COUNT, ..ID_COUNT) => Ok(ids),
        _ => {
            Err(Error::invalid(format!("a sandbox's user and group ids must be below {ID_COUNT}")))
        }
    }
}

/// The `host` image's `/etc/passwd`, or else its `/etc/group`.
pub fn host_account_file(path: &str) -> &'static str {
    match path {
        "/etc/passwd" => {
            "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/tmp:/bin/sh\n"
        }
        _ => "root:x:0:\ntty:x:5:\nnogroup:x:65534:\n",
    }
}

/// What the launcher is started for.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Run a sandbox.
    Launch(Box<Plan>),
    /// Clean up after a sandbox that nothing is running, unless its record has changed meanwhile.
    Retire(Box<Site>, Keep),
    /// Work on stored files.
    Errand(Box<Errand>),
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
    /// The store of images, as a canonical path.
    pub store: PathBuf,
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

impl Site {
    /// The directories that no sandbox may see.
    pub fn state(&self) -> impl Iterator<Item = &Path> {
        [self.home.as_path(), &self.store].into_iter()
    }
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
    /// What its files start from.
    pub base: Base,
    /// Its mounts and volumes, with canonical host paths, each after any that contains it.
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
    /// Its second boundary. With one, the limits above are on the monitor.
    pub enclosure: Option<Box<Enclosure>>,
}

/// What lies under a sandbox's own changes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Base {
    /// The `host` image.
    Host,
    /// A directory.
    Directory(PathBuf),
    /// An image from the store.
    Image {
        /// The directories of its unpacked layers, the topmost first.
        layers: Vec<PathBuf>,
        /// Whether they lie on the `host` image.
        on_host: bool,
        /// The ids of the sandbox's user, which decided how the layers were unpacked.
        user: Pair,
    },
}

impl Plan {
    /// The directory that is its root filesystem, if one is.
    pub fn rootfs(&self) -> Option<&Path> {
        if let Base::Directory(path) = &self.base { Some(path) } else { None }
    }

    /// The unpacked layers of its image, the topmost first.
    pub fn layers(&self) -> &[PathBuf] {
        if let Base::Image { layers, .. } = &self.base { layers } else { &[] }
    }

    /// Whether it sees the host's programs.
    pub fn is_on_host(&self) -> bool {
        matches!(self.base, Base::Host | Base::Image { on_host: true, .. })
    }

    /// Whether a mount is a volume. No other may lie in the provider's home.
    pub fn is_volume(&self, mount: &Mount) -> bool {
        mount.host.starts_with(&self.site.home)
    }

    /// Whether it can change files that the host's users can reach.
    pub fn writes_to_host(&self) -> bool {
        self.mounts.iter().any(|it| it.mode == MountMode::ReadWrite && !self.is_volume(it))
    }

    /// Whether it is a machine with a disk of its own.
    pub fn has_local_disk(&self) -> bool {
        self.enclosure
            .as_ref()
            .and_then(|it| it.monitor.machine())
            .is_some_and(|it| it.mkfs.is_some())
    }

    /// See [`Ids::callers_place`].
    pub fn callers_place(&self, user: Pair) -> Pair {
        self.site.ids.callers_place(user, !self.mounts.is_empty())
    }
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

impl Ids {
    /// The ids, inside, that an ordinary caller takes. Its files belong to root there, unless the
    /// sandbox's user must act as the caller in a mount, or is the only user that there can be.
    pub fn callers_place(&self, user: Pair, has_mounts: bool) -> Pair {
        match self {
            Self::Root => (0, 0),
            Self::Subordinate(_) if !has_mounts => (0, 0),
            Self::Subordinate(_) | Self::Single => user,
        }
    }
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

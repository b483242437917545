use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::text::keywords;
use crate::{Error, Result};

keywords! {
    /// The kind of boundary around a sandbox, weakest first.
    Isolation, "isolation class" {
        /// Landlock and seccomp on a host process.
        Process = "process",
        /// Namespaces, cgroups and seccomp, on the host's kernel.
        Container = "container",
        /// System calls are answered outside the host's kernel.
        UserspaceKernel = "userspace-kernel",
        /// A kernel of its own.
        Vm = "vm",
    }
}

keywords! {
    /// Something that a provider can enforce or do. What it does not declare is refused.
    #[non_exhaustive]
    Feature, "capability" {
        /// The `host` image.
        HostImage = "host-image",
        /// A directory as the root filesystem.
        Rootfs = "rootfs",
        /// An OCI image as the root filesystem.
        OciImage = "oci-image",
        /// A hard limit on CPU time.
        CpuLimit = "cpu-limit",
        /// A hard limit on memory.
        MemoryLimit = "memory-limit",
        /// A hard limit on processes and threads.
        PidsLimit = "pids-limit",
        /// A hard limit on what the sandbox stores.
        DiskLimit = "disk-limit",
        /// Read-only host mounts.
        MountRo = "mount-ro",
        /// Writable host mounts.
        MountRw = "mount-rw",
        /// Private, writable views of host directories.
        MountCow = "mount-cow",
        /// A way out to the public internet.
        PublicNetwork = "public-network",
        /// A GPU.
        Gpu = "gpu",
        /// A choice of region.
        Region = "region",
        /// Sandboxes that outlive their creator.
        Detach = "detach",
        /// Pause and resume, with memory kept.
        Pause = "pause",
        /// Stop and start, with files kept.
        Stop = "stop",
        /// Commands that read standard input.
        Stdin = "stdin",
        /// Commands on a terminal.
        Terminal = "terminal",
        /// A command can open its terminal as `/dev/tty`, as prompts for a password do.
        DevTty = "dev-tty",
        /// Signals to a running command.
        Signal = "signal",
        /// Following a command's log from an offset.
        Attach = "attach",
        /// Watching files for changes.
        Watch = "watch",
        /// More than one user id inside one sandbox.
        ManyUsers = "many-users",
        /// The workload cannot kill, trace or rewrite the agent that serves the sandbox.
        ProtectedGuest = "protected-guest",
        /// Saving a sandbox's files as an image, and starting from one.
        Snapshot = "snapshot",
        /// Comparing a sandbox's files with what it started from.
        Diff = "diff",
        /// Named volumes that outlive sandboxes.
        Volume = "volume",
        /// Allowing and denying hosts and ports, on a running sandbox too, with an audit log.
        NetworkRules = "network-rules",
        /// Credentials that a sandbox can use without seeing them.
        Secret = "secret",
        /// Reaching a server inside from the host.
        Port = "port",
        /// A time to live, and a limit on idleness.
        Timeout = "timeout",
        /// Locks on the files of a mount or volume hold between sandboxes, and against the host.
        SharedLocks = "shared-locks",
        /// Sandboxes that map the same file share its pages, as SQLite's write-ahead log needs.
        SharedMappings = "shared-mappings",
        /// Set-id bits and file capabilities take effect, as `sudo` needs.
        SetId = "set-id",
        /// Setting and listing the extended attributes of files.
        Xattrs = "xattrs",
        /// Named pipes are stored like other files, and so show in a diff and outlast a stop.
        StoredPipes = "stored-pipes",
        /// Snapshots, forks and pauses to disk that keep running processes and their memory.
        MemorySnapshot = "memory-snapshot",
        /// Running with emulated CPUs, where there is no KVM.
        Emulation = "emulation",
        /// Root has every capability, on a kernel of its own.
        RealRoot = "real-root",
        /// The image's systemd as the first process. Needing it starts it.
        Systemd = "systemd",
        /// All that a Docker Engine needs. Needing it adds a disk for its files.
        Docker = "docker",
        /// Loading kernel modules.
        KernelModules = "kernel-modules",
        /// Mounting filesystems that a program inside serves.
        Fuse = "fuse",
        /// `/dev/kvm`, for virtual machines inside. Needing it adds it.
        NestedKvm = "nested-kvm",
    }
}

/// A demand on the provider, written `isolation=CLASS` or as the name of a [`Feature`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Need {
    /// This class of boundary, or a stronger one.
    Isolation(Isolation),
    /// This feature.
    Feature(Feature),
}

impl From<Feature> for Need {
    fn from(feature: Feature) -> Self {
        Self::Feature(feature)
    }
}

impl From<Isolation> for Need {
    fn from(class: Isolation) -> Self {
        Self::Isolation(class)
    }
}

impl FromStr for Need {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once('=') {
            Some((key, class)) if key.eq_ignore_ascii_case("isolation") => {
                class.parse().map(Self::Isolation)
            }
            _ => text.parse().map(Self::Feature),
        }
    }
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Isolation(class) => write!(f, "isolation={class}"),
            Self::Feature(feature) => feature.fmt(f),
        }
    }
}

/// Why a provider lacks a feature here that it has elsewhere.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Shortfall {
    /// What is missing on this machine or account.
    pub reason: String,
    /// How to get it.
    pub fix: String,
}

/// What a provider can do for this caller on this machine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Capabilities {
    /// The boundary around its sandboxes.
    pub isolation: Isolation,
    /// What it enforces or does.
    pub features: BTreeSet<Feature>,
    /// The features that only the set-up of this machine or account keeps from it.
    pub shortfalls: BTreeMap<Feature, Shortfall>,
    /// The keys that it accepts in [`Spec::options`](crate::Spec::options).
    pub options: &'static [&'static str],
}

impl Capabilities {
    /// Capabilities with no shortfall and no options.
    pub fn new(isolation: Isolation, features: impl IntoIterator<Item = Feature>) -> Self {
        let features = features.into_iter().collect();
        Self { isolation, features, shortfalls: BTreeMap::new(), options: &[] }
    }

    /// Adds `feature`, or records what stands in its way.
    pub fn offer(&mut self, feature: Feature, shortfall: Option<Shortfall>) {
        match shortfall {
            None => {
                self.features.insert(feature);
                self.shortfalls.remove(&feature);
            }
            Some(shortfall) => drop(self.shortfalls.insert(feature, shortfall)),
        }
    }

    /// Whether `need` is met.
    pub fn meets(&self, need: impl Into<Need>) -> bool {
        match need.into() {
            Need::Isolation(class) => self.isolation >= class,
            Need::Feature(feature) => self.features.contains(&feature),
        }
    }
}

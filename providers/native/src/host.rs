//! What this machine allows this user, as far as can be seen without starting anything.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use pinfold_core::{
    Capabilities, Error, ErrorKind, Feature, Isolation, Result, Shortfall, system_program,
};
use pinfold_native_plan::Ids;

use crate::cgroups::{Hierarchy, Scope};
use crate::subids;

/// The option for the free space to leave on the host's disk.
pub const DISK_RESERVE: &str = "disk-reserve";
/// The option for the memory that the host must have available before a sandbox starts.
pub const MEMORY_RESERVE: &str = "memory-reserve";

/// The kernel gives the first user namespace this fixed inode.
const INITIAL_USER_NAMESPACE: u64 = 0xefff_fffd;

pub(crate) struct Host {
    ids: Result<Ids, Shortfall>,
    pub(crate) cgroups: Result<Hierarchy, Shortfall>,
    pub(crate) mkfs: Result<PathBuf, Shortfall>,
}

pub(crate) fn shortfall(reason: impl Into<String>, fix: impl Into<String>) -> Shortfall {
    Shortfall { reason: reason.into(), fix: fix.into() }
}

impl Host {
    pub(crate) fn detect() -> Self {
        let is_root = rustix::process::geteuid().is_root();
        let mkfs = match is_root {
            true => system_program("mkfs.ext4")
                .ok_or_else(|| shortfall("mkfs.ext4 is not installed", "install e2fsprogs")),
            false => Err(shortfall(
                "a disk of fixed size needs a loop device, which only root can have",
                "run as root, or leave `--disk` out: the watchdog still guards the host's last free space",
            )),
        };
        let ids = if is_root {
            Ok(Ids::Root)
        } else {
            subids::detect().map(|ranges| Ids::Subordinate(Box::new(ranges)))
        };
        Self { ids, cgroups: Hierarchy::detect(), mkfs }
    }

    pub(crate) fn scope(&self) -> Option<&Scope> {
        self.cgroups.as_ref().ok()?.scope()
    }

    pub(crate) fn ids(&self) -> Ids {
        self.ids.clone().unwrap_or(Ids::Single)
    }

    /// Root inside a user namespace has no spare ids, so the sandbox's root would be itself.
    pub(crate) fn check_caller(&self) -> Result<()> {
        let nested = || {
            Path::new("/proc/self/ns/user")
                .metadata()
                .is_ok_and(|ns| ns.ino() != INITIAL_USER_NAMESPACE)
        };
        match matches!(self.ids, Ok(Ids::Root)) && nested() {
            true => Err(Error::new(
                ErrorKind::Unavailable,
                "cannot run as root inside a user namespace",
            )
            .with_cause("the sandbox's root would be this machine's root")
            .with_hint("run pinfold as an ordinary user")),
            false => Ok(()),
        }
    }

    pub(crate) fn capabilities(&self) -> Capabilities {
        let always = [
            Feature::HostImage,
            Feature::Rootfs,
            Feature::OciImage,
            Feature::Snapshot,
            Feature::Diff,
            Feature::Volume,
            Feature::MountRo,
            Feature::MountRw,
            Feature::MountCow,
            Feature::Detach,
            Feature::Pause,
            Feature::Stop,
            Feature::Stdin,
            Feature::Terminal,
            Feature::DevTty,
            Feature::Signal,
            Feature::Attach,
            Feature::Watch,
            Feature::ProtectedGuest,
            Feature::PublicNetwork,
            Feature::NetworkRules,
            Feature::Secret,
            Feature::Port,
            Feature::Timeout,
            Feature::SharedLocks,
            Feature::SharedMappings,
            Feature::SetId,
            Feature::Xattrs,
            Feature::StoredPipes,
        ];
        let mut capabilities = Capabilities::new(Isolation::Container, always);
        capabilities.options = &[DISK_RESERVE, MEMORY_RESERVE];
        let no_cgroups = || self.cgroups.as_ref().err().cloned();
        capabilities.offer(Feature::MemoryLimit, no_cgroups());
        capabilities.offer(Feature::PidsLimit, no_cgroups());
        capabilities.offer(
            Feature::CpuLimit,
            self.cgroups.as_ref().map_or(no_cgroups(), Hierarchy::cpu_shortfall),
        );
        capabilities.offer(Feature::DiskLimit, self.mkfs.as_ref().err().cloned());
        capabilities.offer(Feature::ManyUsers, self.ids.as_ref().err().cloned());
        capabilities
    }
}

//! Where this user may make cgroups.

use std::fs;
use std::path::{Path, PathBuf};

use pinfold_core::{SandboxId, Shortfall, system_program};
use pinfold_native_plan::Cgroups;
use rustix::fs::Access;

use crate::host::shortfall;
use crate::subids::user_name;

const MOUNT: &str = "/sys/fs/cgroup";

pub(crate) enum Hierarchy {
    /// The caller's own cgroups for memory, processes, CPU and freezing, whose limits thus hold.
    V1([PathBuf; 4]),
    V2 {
        /// The topmost cgroup that is the user's.
        top: PathBuf,
        cpu: bool,
        /// Set when the caller lives outside `top`, as in a login over SSH. Only systemd can move
        /// a process in from there.
        scope: Option<Scope>,
    },
}

/// The way to ask the user's systemd for a scope.
pub(crate) struct Scope {
    pub(crate) systemd_run: PathBuf,
    pub(crate) runtime_dir: PathBuf,
}

fn writable(path: &Path) -> bool {
    rustix::fs::access(path, Access::WRITE_OK).is_ok()
}

impl Hierarchy {
    pub(crate) fn detect() -> Result<Self, Shortfall> {
        let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let member_of = |controller: &str| {
            own.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
                controllers.split(',').any(|name| name == controller).then_some(path)
            })
        };
        if member_of("memory").is_none() {
            return Self::unified(member_of("").unwrap_or(".."));
        }
        let dir = |controller| {
            let mount = Path::new(MOUNT).join(controller);
            let own = mount.join(member_of(controller)?);
            // A container sees its own cgroup as the root of the mount, under the host's name for it.
            if writable(&own) {
                Some(own)
            } else {
                (!own.exists() && writable(&mount)).then_some(mount)
            }
        };
        match ["memory", "pids", "cpu", "freezer"].map(dir) {
            [Some(memory), Some(pids), Some(cpu), Some(freezer)] => {
                Ok(Self::V1([memory, pids, cpu, freezer]))
            }
            _ => Err(shortfall(
                "this machine has cgroup v1, and this user cannot write to it",
                "boot with `systemd.unified_cgroup_hierarchy=1`, or run as root",
            )),
        }
    }

    fn unified(own: &str) -> Result<Self, Shortfall> {
        let ours = |dir: &Path| writable(dir) && writable(&dir.join("cgroup.procs"));
        let own = Path::new(MOUNT).join(own);
        let ancestors = own.ancestors().take_while(|dir| dir.starts_with(MOUNT));
        let (top, scope) = match ancestors.filter(|dir| ours(dir)).last() {
            Some(top) => (top.to_owned(), None),
            None => {
                let uid = rustix::process::geteuid().as_raw();
                let top = Path::new(MOUNT)
                    .join(format!("user.slice/user-{uid}.slice/user@{uid}.service"));
                let runtime_dir = PathBuf::from(format!("/run/user/{uid}"));
                let systemd_run = system_program("systemd-run")
                    .filter(|_| ours(&top) && runtime_dir.join("systemd/private").exists());
                let systemd_run = systemd_run.ok_or_else(|| {
                    shortfall(
                        "no cgroup is delegated to this user",
                        format!("sudo loginctl enable-linger {uid}; in a container, make {MOUNT} writable"),
                    )
                })?;
                (top, Some(Scope { systemd_run, runtime_dir }))
            }
        };
        let read = |file| fs::read_to_string(top.join(file)).unwrap_or_default();
        let controllers = read("cgroup.controllers");
        let has = |name: &str| controllers.split_whitespace().any(|controller| controller == name);
        if let Some(name) = ["memory", "pids"].into_iter().find(|name| !has(name)) {
            let offered = fs::read_to_string(Path::new(MOUNT).join("cgroup.controllers"));
            let fix = match offered.is_ok_and(|offered| offered.contains(name)) {
                true => DELEGATE.into(),
                false => {
                    format!("boot with `cgroup_enable={name}`; a container needs it passed in")
                }
            };
            return Err(shortfall(format!("`{}` lacks the {name} controller", top.display()), fix));
        }
        // Only the machine's root, which has no type, may hold both processes and limited children.
        if top.join("cgroup.type").exists() && !read("cgroup.procs").is_empty() {
            let reason =
                format!("`{}` holds processes, so its children can have no limits", top.display());
            return Err(shortfall(reason, "move those processes into a child cgroup of it first"));
        }
        Ok(Self::V2 { cpu: has("cpu"), top, scope })
    }

    pub(crate) fn cpu_shortfall(&self) -> Option<Shortfall> {
        matches!(self, Self::V2 { cpu: false, .. })
            .then(|| shortfall("the cpu controller is not delegated to this user", DELEGATE))
    }

    /// Set if systemd ends these cgroups, with all that is in them, at the user's last logout.
    pub(crate) fn logout_shortfall(&self) -> Option<Shortfall> {
        let Self::V2 { top, .. } = self else { return None };
        let manager = format!("user@{}.service", rustix::process::geteuid().as_raw());
        let name = user_name();
        let lingers = Path::new("/var/lib/systemd/linger").join(&name).exists();
        (top.ends_with(manager) && !lingers).then(|| {
            shortfall(
                "systemd ends this user's processes after the last logout",
                format!("loginctl enable-linger {name}"),
            )
        })
    }

    pub(crate) fn scope(&self) -> Option<&Scope> {
        match self {
            Self::V2 { scope, .. } => scope.as_ref(),
            Self::V1(_) => None,
        }
    }

    /// A place for a new workload. Ids are unique only within one home, hence the suffix.
    pub(crate) fn place(&self, id: &SandboxId) -> Cgroups {
        let name = format!("pinfold-{id}-{:08x}", fastrand::u32(..));
        match self {
            Self::V1(parents) => {
                let [memory, pids, cpu, freezer] =
                    parents.each_ref().map(|parent| parent.join(&name));
                Cgroups::V1 { memory, pids, cpu, freezer }
            }
            Self::V2 { top, cpu, .. } => {
                Cgroups::V2 { dir: top.join("pinfold").join(name), cpu: *cpu }
            }
        }
    }
}

const DELEGATE: &str = "run `sudo systemctl edit user@.service`, add `[Service]` and `Delegate=cpu memory pids`, and log in again";

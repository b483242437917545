//! gVisor. It works straight on the sandbox's files, so they are on the host at every moment.

use std::fs::{self, File};
use std::io::{self, PipeWriter};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use pinfold_core::{Context, MountMode, Result};
use pinfold_native_plan::{HOSTNAME, Plan};
use rustix::process::{self, Gid, Resource, Uid};
use rustix::thread::{self, CapabilitySet};
use serde_json::json;

use super::{Complaints, Monitor, Premises, Started};
use crate::init::jail::place;
use crate::init::lockdown::{GUEST_ONLY, WORKLOAD};
use crate::init::system::BLANK;
use crate::{seccomp, sys, tenant};

const BUNDLE: &str = "/tmp/bundle";
/// Holds only the tenant's executable, which a restore needs exactly as it was.
const PROGRAMS: &str = "/tmp/tenant";
const TENANT: &str = "tenant";
const CONTAINER: &str = "pinfold";
/// The first release that restores both deleted files and sockets with a peer outside.
const SAVES_ALL: u32 = 20250820;

struct Runsc {
    program: PathBuf,
    platform: String,
    writes_to_host: bool,
}

pub(super) fn start(
    premises: &Premises,
    program: &Path,
    platform: &str,
    complaints: Complaints,
    log: PipeWriter,
) -> Result<Started> {
    let Premises { plan, enclosure, launcher, key, .. } = premises;
    let runsc = Runsc {
        program: program.into(),
        platform: platform.into(),
        writes_to_host: plan.writes_to_host(),
    };
    let start = || -> io::Result<Started> {
        // Any other user would make it map ids, which it cannot do from in here.
        thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)?;
        thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
        sys::install_filter(&seccomp::for_gvisor(*key, plan.writes_to_host()))?;
        [BUNDLE, PROGRAMS].into_iter().try_for_each(fs::create_dir)?;
        let saved = enclosure
            .resume
            .as_ref()
            .map(|_| File::open(Path::new(place::RESUME).join(TENANT)))
            .transpose()?;
        let mut copy = File::options()
            .write(true)
            .create_new(true)
            .mode(0o555)
            .open(Path::new(PROGRAMS).join(TENANT))?;
        io::copy(&mut saved.as_ref().unwrap_or(launcher), &mut copy)?;
        drop(copy);
        fs::write(Path::new(BUNDLE).join("config.json"), describe(plan).to_string())?;

        let ((input, their_output), (their_input, output)) = (io::pipe()?, io::pipe()?);
        // Past the user's ration of pages they only stay small.
        let _ = rustix::pipe::fcntl_setpipe_size(&input, pinfold_wire::WINDOW / 4);
        let _ = rustix::pipe::fcntl_setpipe_size(&output, pinfold_wire::WINDOW / 4);
        let mut command = runsc.command();
        match saved {
            Some(_) => command.args(["restore", "--image-path", place::RESUME]),
            None => command.arg("run"),
        };
        command.args(["--detach", "--bundle", BUNDLE, CONTAINER]);
        command.stdin(their_input).stdout(their_output).stderr(log).spawn()?;
        Ok(Started {
            monitor: Box::new(runsc),
            input: input.into(),
            output: output.into(),
            complaints,
        })
    };
    start().context("cannot start gVisor")
}

/// The container, in the words of the OCI runtime specification.
fn describe(plan: &Plan) -> serde_json::Value {
    let tree = |number: usize| format!("{}/{number}", place::TREES);
    let bind = |source: String, place: &Path, writable| {
        let options = ["rbind", "nosuid", if writable { "rw" } else { "ro" }];
        json!({"type": "bind", "source": source, "destination": place, "options": options})
    };
    let memory = plan.enclosure.as_ref().and_then(|it| it.setup.as_ref()).map_or(0, |it| it.memory);
    let shm = ["mode=1777", "nosuid", &format!("size={}", memory / 2)];
    let programs = Path::new("/").join(BLANK);
    let mut mounts = vec![
        json!({"type": "tmpfs", "source": "shm", "destination": "/dev/shm", "options": shm}),
        bind(PROGRAMS.into(), &programs, false),
    ];
    let own = plan.mounts.iter().zip(1..);
    mounts.extend(
        own.map(|(it, number)| bind(tree(number), &it.guest, it.mode != MountMode::ReadOnly)),
    );

    let capabilities = WORKLOAD | GUEST_ONLY | CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW;
    let capabilities =
        Vec::from_iter(capabilities.iter_names().map(|(name, _)| format!("CAP_{name}")));
    let files = process::getrlimit(Resource::Nofile).current;
    json!({
        "ociVersion": "1.0.2",
        "hostname": HOSTNAME,
        "root": {"path": tree(0)},
        "mounts": mounts,
        "process": {
            "args": [programs.join(TENANT), tenant::GVISOR],
            "cwd": "/",
            "env": ["HOME=/"],
            "user": {"uid": 0, "gid": 0},
            "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
            "rlimits": [{"type": "RLIMIT_NOFILE", "soft": files, "hard": files}],
        },
        "linux": {},
    })
}

impl Runsc {
    fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.env_clear().args(["--root=/tmp/runsc", "--ignore-cgroups", "--overlay2=none"]);
        command.args(["--network=none", "--net-raw", "--platform", &self.platform]);
        // Only the gofer has the mounts in its namespace, and so cannot rename their mount points.
        command.args(self.writes_to_host.then_some("--directfs=false"));
        command
    }
}

/// The date in a version, such as `release-20250820.0` or Debian's `0.0~20240729.0`.
fn release(version: &str) -> Option<u32> {
    version.split(|it: char| !it.is_ascii_digit()).find(|it| it.len() == 8)?.parse().ok()
}

impl Monitor for Runsc {
    fn needs_survey(&self) -> bool {
        true
    }

    fn upgrade(&self) -> Option<&'static str> {
        let output = Command::new(&self.program).env_clear().arg("--version").output().ok();
        let release = output.and_then(|it| release(&String::from_utf8_lossy(&it.stdout)));
        release.is_none_or(|it| it < SAVES_ALL).then_some("install `runsc` 20250820 or later")
    }

    fn save(&mut self, dir: &Path, _with_disk: bool) -> Result<()> {
        let mut command = self.command();
        command
            .args(["checkpoint", "--leave-running", "--compression=none", "--image-path"])
            .arg(dir);
        fs::copy(Path::new(PROGRAMS).join(TENANT), dir.join(TENANT))
            .and_then(|_| super::run(command.arg(CONTAINER)))
            .context("gVisor cannot save the sandbox")
    }
}

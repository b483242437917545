//! The contenders, each set up to run a command in the same root filesystem.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use pinfold::{Client, Spec};
use serde_json::json;
use tokio::runtime::Runtime;

use crate::Result;

pub(crate) struct Bed {
    /// Holds `bin` and `rootfs`.
    pub(crate) dir: PathBuf,
    /// This run's own files.
    pub(crate) scratch: PathBuf,
    pub(crate) client: Client,
    pub(crate) runtime: Runtime,
}

/// Runs `command` until its result is in hand, and fails unless it succeeded.
pub(crate) fn finish(command: &mut Command) -> Result {
    let output = command.output()?;
    match output.status.success() {
        true => Ok(()),
        false => Err(format!(
            "{command:?}: {}: {}",
            output.status,
            String::from_utf8_lossy(&output.stderr)
        )
        .into()),
    }
}

/// For a command that leaves a process behind, which would hold our pipes open.
pub(crate) fn launch(command: &mut Command) -> Result {
    let status =
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status()?;
    if status.success() { Ok(()) } else { Err(format!("{command:?}: {status}").into()) }
}

pub(crate) fn unique_name() -> String {
    format!("bench-{:08x}", fastrand::u32(..))
}

impl Bed {
    pub(crate) fn new(dir: PathBuf) -> Result<Self> {
        let scratch = dir.join("scratch").join(unique_name());
        fs::create_dir_all(scratch.join("run"))?;
        let client = Client::builder().home(scratch.join("pinfold")).build()?;
        Ok(Self {
            dir,
            scratch,
            client,
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
        })
    }

    pub(crate) fn rootfs(&self) -> PathBuf {
        self.dir.join("rootfs")
    }

    pub(crate) fn spec(&self) -> Spec {
        Spec::new().rootfs(self.rootfs())
    }

    pub(crate) fn tool(&self, name: &str, args: &[&str]) -> Command {
        let mut command = Command::new(self.dir.join("bin").join(name));
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").env("HOME", &self.scratch);
        command
            .env("XDG_RUNTIME_DIR", self.scratch.join("run"))
            .env("PINFOLD_HOME", self.client.home());
        command.args(args);
        command
    }

    /// `tool`, with `before`, then `--rootfs`, then `after`.
    pub(crate) fn in_rootfs(&self, tool: &str, before: &[&str], after: &[&str]) -> Command {
        let mut command = self.tool(tool, before);
        command.arg("--rootfs").arg(self.rootfs()).args(after);
        command
    }

    pub(crate) fn pinfold_run(&self) -> Command {
        self.in_rootfs("pinfold", &["run"], &["--", "/bin/true"])
    }

    pub(crate) fn kern_run(&self) -> Command {
        self.in_rootfs("kern", &["box", &unique_name(), "--quiet", "--rm"], &["--", "/bin/true"])
    }

    pub(crate) fn bwrap_run(&self) -> Command {
        let mut command = self.tool(
            "bwrap",
            &["--unshare-all", "--die-with-parent", "--new-session", "--overlay-src"],
        );
        command.arg(self.rootfs()).args([
            "--tmp-overlay",
            "/",
            "--proc",
            "/proc",
            "--dev",
            "/dev",
            "/bin/true",
        ]);
        command
    }

    /// An OCI bundle with pinfold's default limits, a read-only root and no seccomp.
    pub(crate) fn bundle(&self, argv: &[&str]) -> Result<String> {
        let namespaces =
            ["pid", "network", "ipc", "uts", "mount", "cgroup"].map(|kind| json!({ "type": kind }));
        let config = json!({
            "ociVersion": "1.0.2",
            "process": { "args": argv, "cwd": "/", "user": { "uid": 0, "gid": 0 }, "env": ["PATH=/usr/bin:/bin"] },
            "root": { "path": self.rootfs(), "readonly": true },
            "mounts": [
                { "destination": "/proc", "type": "proc", "source": "proc" },
                { "destination": "/dev", "type": "tmpfs", "source": "tmpfs" },
                { "destination": "/dev/pts", "type": "devpts", "source": "devpts", "options": ["newinstance", "ptmxmode=0666"] },
            ],
            "linux": { "namespaces": namespaces, "resources": { "memory": { "limit": 8u64 << 30 }, "pids": { "limit": 4096 } } },
        });
        let bundle = self.scratch.join(unique_name());
        fs::create_dir(&bundle)?;
        fs::write(bundle.join("config.json"), config.to_string())?;
        Ok(bundle.display().to_string())
    }

    /// Waits until pinfold has finished the clean-up that it does after answering.
    pub(crate) fn await_clean_up(&self) -> Result {
        let (sandboxes, began) = (self.client.home().join("native/sandboxes"), Instant::now());
        while fs::read_dir(&sandboxes)?.next().is_some() {
            if began.elapsed() > Duration::from_secs(120) {
                return Err("pinfold left sandboxes behind".into());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}

impl Drop for Bed {
    fn drop(&mut self) {
        self.runtime.block_on(async {
            for info in self.client.list().await.unwrap_or_default() {
                if let Ok(sandbox) = self.client.get(info.id.as_str()).await {
                    let _ = sandbox.destroy().await;
                }
            }
        });
        let _ = launch(&mut self.tool("kern", &["stop", "--all"]));
        let _ = fs::remove_dir_all(&self.scratch);
    }
}

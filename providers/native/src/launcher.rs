//! Starting the embedded launcher.

use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use pinfold_core::{Context, Error, ErrorKind, Result};
use pinfold_native_plan::{Order, Report, nudge};
use pinfold_wire::{decode, record};
use rustix::process::{Pid, Signal};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::runtime::Handle;

use crate::cgroups::Scope;
use crate::process::Process;

/// The embedded program, which is a machine's first process too.
pub static LAUNCHER: &[u8] = include_bytes!(env!("PINFOLD_LAUNCHER"));
/// Differs for any other [`LAUNCHER`].
pub const LAUNCHER_DIGEST: &str = env!("PINFOLD_LAUNCHER_DIGEST");

/// Another version of pinfold may be using its own launcher. One that is removed is put back.
const STALE_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);

/// Our child, the launcher. Unless it is disowned, dropping this tells it to end its sandbox.
pub(crate) struct Warden {
    pub(crate) process: Arc<Process>,
    child: Option<Child>,
    runtime: Handle,
    /// A fork of this process must leave the sandboxes of the original alone.
    parent: u32,
    owned: bool,
}

impl Warden {
    pub(crate) fn disown(&mut self) {
        self.owned = false;
    }
}

impl Drop for Warden {
    fn drop(&mut self) {
        let Some(mut child) = self.child.take().filter(|_| self.parent == std::process::id())
        else {
            return;
        };
        if self.owned {
            self.process.signal(Signal::TERM);
        }
        // Only now, since waiting takes a descriptor, and each one slows every later start.
        if matches!(child.try_wait(), Ok(None)) {
            let process = self.process.clone();
            self.runtime.spawn(async move {
                process.ended().await;
                child.try_wait()
            });
        }
    }
}

/// A launcher that has been given its order.
pub(crate) struct Launch {
    pub(crate) warden: Warden,
    pub(crate) stream: UnixStream,
    complaints: Option<std::process::ChildStderr>,
}

/// A launcher that is waiting for its order. It exits if it is dropped.
pub(crate) struct Idle {
    child: Child,
    socket: std::os::unix::net::UnixStream,
}

impl Idle {
    fn start(launcher: &Path, scope: Option<&Scope>) -> io::Result<Self> {
        let (socket, theirs) = std::os::unix::net::UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        Ok(Self { child: spawn(launcher, scope, theirs.into())?, socket })
    }

    /// Starts one on another CPU, unless it would first have to be installed.
    pub(crate) fn ahead(launcher: &Path, scope: Option<&Scope>) -> Option<Self> {
        let idle = launcher.exists().then(|| Self::start(launcher, scope))?.ok()?;
        nudge(Pid::from_child(&idle.child));
        Some(idle)
    }
}

impl Launch {
    pub(crate) async fn begin(
        launcher: &Path,
        scope: Option<&Scope>,
        idle: Option<Idle>,
        order: &Order,
    ) -> Result<Self> {
        let order = record::to_bytes(order);
        if order.len() > pinfold_wire::MAX_PAYLOAD {
            return Err(Error::new(
                ErrorKind::LimitReached,
                "the sandbox's variables and labels are too large",
            ));
        }
        let begin = async {
            let Idle { mut child, socket } =
                idle.map_or_else(|| Idle::start(launcher, scope), Ok)?;
            // As much as fits goes at once, without a turn of the runtime. If the launcher has
            // died, the missing report says more than this error would.
            let sent = (&socket).write(&order).unwrap_or(order.len());
            let complaints = child.stderr.take();
            let process = Arc::new(Process::open(Pid::from_child(&child))?);
            let warden = Warden {
                process,
                child: Some(child),
                runtime: Handle::current(),
                parent: std::process::id(),
                owned: true,
            };
            let mut stream = UnixStream::from_std(socket)?;
            stream.write_all(&order[sent..]).await?;
            io::Result::Ok(Self { warden, stream, complaints })
        };
        begin.await.with_context(|| format!("cannot start `{}`", launcher.display())).map_err(
            |error| match error.kind() {
                ErrorKind::PermissionDenied => {
                    error.with_hint("set PINFOLD_HOME to a filesystem that is not mounted `noexec`")
                }
                _ => error,
            },
        )
    }

    /// Its answer. After any but [`Report::Ready`], it has cleaned up and gone.
    pub(crate) async fn report(&mut self) -> Report {
        let read = async {
            let mut body =
                vec![0; record::body_len(self.stream.read_u32_le().await?.to_le_bytes())?];
            self.stream.read_exact(&mut body).await?;
            io::Result::Ok(decode(&body)?)
        };
        let report = read.await;
        if !matches!(report, Ok(Report::Ready)) {
            self.warden.process.ended().await;
        }
        report.unwrap_or_else(|_| {
            let mut complaint = String::new();
            self.complaints.take().map(|mut stderr| stderr.read_to_string(&mut complaint));
            Report::Failed(match complaint.trim() {
                "" => Error::new(ErrorKind::Lost, "the sandbox was ended while it was starting"),
                complaint => {
                    Error::new(ErrorKind::Unavailable, "systemd gave the sandbox no cgroup")
                        .with_cause(complaint)
                        .with_hint(
                            "`systemctl --user status` shows the state of this user's systemd",
                        )
                }
            })
        })
    }
}

pub(crate) fn spawn(launcher: &Path, scope: Option<&Scope>, socket: OwnedFd) -> io::Result<Child> {
    let mut command = Command::new(scope.map_or(launcher, |scope| &scope.systemd_run));
    command.env_clear().stdin(socket).stdout(Stdio::null()).stderr(Stdio::null());
    match scope {
        Some(scope) => {
            command.args(["--user", "--scope", "--quiet", "--collect", "--"]).arg(launcher);
            command.env("XDG_RUNTIME_DIR", &scope.runtime_dir).stderr(Stdio::piped())
        }
        None => command.arg0("pinfold-warden"),
    };
    match launcher.metadata().map(|file| file.len()) {
        Ok(len) if len == LAUNCHER.len() as u64 => {}
        found => install(launcher, found.is_ok())?,
    }
    for _ in 0..100 {
        match command.spawn() {
            // Another thread forked while we were writing it, and its child has not yet executed.
            Err(error) if error.kind() == io::ErrorKind::ExecutableFileBusy => {
                std::thread::sleep(Duration::from_millis(5))
            }
            spawned => return spawned,
        }
    }
    command.spawn()
}

fn install(launcher: &Path, is_damaged: bool) -> io::Result<()> {
    let cache = launcher.parent().ok_or(io::ErrorKind::NotFound)?;
    fs::create_dir_all(cache)?;
    for entry in fs::read_dir(cache)?
        .flatten()
        .filter(|entry| entry.file_name().to_string_lossy().starts_with("launcher-"))
    {
        if entry
            .metadata()
            .and_then(|file| file.modified())
            .is_ok_and(|time| time.elapsed().is_ok_and(|age| age > STALE_AFTER))
        {
            let _ = fs::remove_file(entry.path());
        }
    }
    let mut file = tempfile::Builder::new().prefix("launcher-").tempfile_in(cache)?;
    file.write_all(LAUNCHER)?;
    file.as_file().set_permissions(Permissions::from_mode(0o500))?;
    file.as_file().sync_all()?;
    // A sound one stays: whoever runs it executes it again, and ours may be busy for a moment.
    let file = file.into_temp_path();
    match if is_damaged { file.persist(launcher) } else { file.persist_noclobber(launcher) } {
        Err(lost) if lost.error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        named => Ok(named?),
    }
}

//! Owners that are killed, and links that break.

use std::env;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::TryStreamExt;
use pinfold::provider::{Connection, async_trait};
use pinfold::{
    Client, Command, CommandId, Context, ErrorKind, Event, Feature, MountMode, Outcome, Result,
    Sandbox, SandboxId, Spec, State,
};
use pinfold_conformance::{
    Bed, Case, Checked, Probe, Stop, cases, ensure, eventually, new_id, refused, same,
};
use pinfold_link::{Dial, Link, Transport};
use rustix::process::{Flock, FlockType, Signal, fcntl_getlk, kill_process};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use crate::traces;

pub(crate) const CASES: &[Case] = cases![
    killed_owner_leaves_nothing,
    owner_killed_at_any_moment_leaves_nothing,
    result_arrives_through_a_relay_that_drops_idle_links,
    output_is_exact_through_a_relay_that_cuts_frames,
    killed_launcher_loses_a_detached_sandbox_but_not_its_files,
    killed_launcher_of_a_tied_sandbox_is_repaired,
];

/// Set to a directory, whose name is an id, this makes the test binary the owner of a sandbox.
pub(crate) const OWNER: &str = "PINFOLD_TEST_OWNER";

/// Mounts `project`, and waits to be killed.
pub(crate) async fn own_a_sandbox(project: &Path) -> Result<()> {
    let id = project.file_name().unwrap_or_default().to_string_lossy().parse()?;
    let spec = Spec::new().id(id).mount(project, "/w", MountMode::ReadWrite).workdir("/w");
    let sandbox = Client::new()?.create(spec).await?;
    sandbox.exec(Command::shell("exec 9<file; flock 9; setsid sleep 999 & echo up >file")).await?;
    sleep(Duration::from_secs(600)).await;
    std::process::exit(1)
}

struct Owner(Child);

impl Owner {
    fn start(bed: &Bed, id: &SandboxId) -> Checked<Self> {
        bed.file(&format!("{id}/file"), "", 0o644)?;
        let mut command = std::process::Command::new(env::current_exe()?);
        command.env(OWNER, bed.path(id.as_str())).env("PINFOLD_HOME", bed.client().home());
        Ok(Self(command.stdin(Stdio::null()).spawn()?))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Looks only at the host, since a call to the provider might be what cleans up.
async fn nothing_remains(bed: &Bed, id: &SandboxId) -> Checked {
    let held = File::open(bed.path(&format!("{id}/file")))?;
    eventually("its processes, files and cgroups to go", async || {
        let files = directory(bed.client(), id).exists();
        Ok(!files && traces::cgroups(id.as_str()).is_empty() && held.try_lock().is_ok())
    })
    .await?;
    same(bed.names(id.as_str())?, "file")
}

async fn killed_owner_leaves_nothing(bed: &Bed) -> Checked {
    let id = new_id();
    let (owner, file) = (Owner::start(bed, &id)?, bed.path(&format!("{id}/file")));
    eventually("the sandbox to run", async || Ok(file.metadata()?.len() > 0)).await?;
    ensure!(File::open(&file)?.try_lock().is_err(), "its daemon does not hold the lock");
    drop(owner);
    nothing_remains(bed, &id).await
}

async fn owner_killed_at_any_moment_leaves_nothing(bed: &Bed) -> Checked {
    for millis in 0..20 {
        let id = new_id();
        let owner = Owner::start(bed, &id)?;
        sleep(Duration::from_millis(millis)).await;
        drop(owner);
        nothing_remains(bed, &id).await?;
    }
    Ok(())
}

/// Passes a guest's bytes on until the link has been idle, or has carried its share.
struct Relay {
    dir: PathBuf,
    idle: Duration,
    share: u64,
    dials: Arc<AtomicUsize>,
}

#[async_trait]
impl Dial for Relay {
    async fn dial(&self) -> Result<Transport> {
        // A socket's path is limited to 107 bytes.
        let dir = File::open(&self.dir).context("cannot find the sandbox")?;
        let guest = UnixStream::connect(format!("/proc/self/fd/{}/guest.sock", dir.as_raw_fd()));
        let (from_guest, to_guest) = guest.await.context("cannot dial")?.into_split();
        let (reader, mut to_host) = tokio::io::duplex(1 << 16);
        let (mut from_guest, idle) = (from_guest.take(self.share), self.idle);
        tokio::spawn(async move {
            let (mut buffer, mut patience) = (vec![0; 1 << 16], Duration::MAX);
            while let Ok(Ok(len @ 1..)) = timeout(patience, from_guest.read(&mut buffer)).await
                && to_host.write_all(&buffer[..len]).await.is_ok()
            {
                patience = idle;
            }
        });
        self.dials.fetch_add(1, Relaxed);
        Ok(Transport { reader: Box::new(reader), writer: Box::new(to_guest) })
    }
}

/// Runs `script` through a relay, and returns its output once the link has broken several times.
async fn relayed(bed: &Bed, idle: Duration, share: u64, script: &str) -> Checked<String> {
    let (sandbox, dials) = (bed.sandbox().await?, Arc::new(AtomicUsize::new(0)));
    let dir = directory(bed.client(), sandbox.id());
    let link = Link::connect(Relay { dir, idle, share, dials: dials.clone() }).await?;
    let command = Command::shell(format!("echo ran >>/runs; {script}; exit 3"));
    let events = link.spawn(&CommandId::random(), &command).await?.events;
    let mut stdout = Vec::new();
    for event in events.try_collect::<Vec<_>>().await? {
        match event {
            Event::Output(_, bytes) => stdout.extend_from_slice(&bytes),
            Event::Gap(len) => ensure!(len == 0, "{len} bytes were lost"),
            Event::Ended(exit) => same(exit.outcome, Outcome::Exited(3))?,
        }
    }
    ensure!(dials.load(Relaxed) > 2, "the relay did not break the link");
    same(sandbox.sh("cat /runs").await?, "ran")?;
    Ok(String::from_utf8(stdout)?)
}

async fn result_arrives_through_a_relay_that_drops_idle_links(bed: &Bed) -> Checked {
    let script = "echo before; sleep 2; echo after";
    same(relayed(bed, Duration::from_millis(400), u64::MAX, script).await?, "before\nafter\n")
}

async fn output_is_exact_through_a_relay_that_cuts_frames(bed: &Bed) -> Checked {
    let expected: String = (1..=400_000).map(|n| format!("{n}\n")).collect();
    let found = relayed(bed, Duration::MAX, 400_001, "seq 400000").await?;
    ensure!(found == expected, "{} bytes differ from the {} sent", found.len(), expected.len());
    Ok(())
}

/// Kills the process that holds a sandbox's record, and waits for the sandbox to die of it.
async fn kill_launcher(bed: &Bed, sandbox: &Sandbox) -> Checked {
    let mut process = sandbox.spawn(["sleep", "999"]).await?;
    let record = File::open(directory(bed.client(), sandbox.id()).join("record.json"))?;
    let lock = fcntl_getlk(record, &Flock::from(FlockType::WriteLock))?;
    let holder =
        lock.and_then(|lock| lock.pid).ok_or_else(|| Stop::failed("it has no launcher"))?;
    kill_process(holder, Signal::KILL)?;
    same(process.wait().await?.outcome, Outcome::Lost)
}

async fn killed_launcher_loses_a_detached_sandbox_but_not_its_files(bed: &Bed) -> Checked {
    let plain = bed.spec().detached();
    let on_disk = bed.offers(Feature::DiskLimit).then(|| plain.clone().disk(32 << 20));
    for spec in [plain].into_iter().chain(on_disk) {
        let sandbox = bed.create(spec).await?;
        sandbox.write("/file", "work").await?;
        kill_launcher(bed, &sandbox).await?;
        same(sandbox.inspect().await?.state, State::Lost)?;
        refused(sandbox.exec(["true"]).await, ErrorKind::Lost)?;
        sandbox.start().await?;
        same(sandbox.read("/file").await?, b"work")?;
    }
    Ok(())
}

async fn killed_launcher_of_a_tied_sandbox_is_repaired(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().name(bed.mark())).await?;
    kill_launcher(bed, &sandbox).await?;
    same(bed.living().await?, [])?;
    same(traces::cgroups(sandbox.id().as_str()).len(), 0)?;
    bed.create(bed.spec().name(bed.mark())).await?.sh("true").await.map(drop)
}

fn directory(client: &Client, id: &SandboxId) -> PathBuf {
    client.home().join("native/sandboxes").join(id.as_str())
}

//! What only a host with all three local providers can show, and what holds a monitor in.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::future::join;
use pinfold::{ErrorKind, Isolation, Outcome, Prune, Sandbox, Spec, State};
use pinfold_conformance::{
    Bed, Case, Checked, Probe, Stop, cases, ensure, eventually, refused, same,
};
use rustix::process::{Pid, Signal, kill_process};
use tokio::time::sleep;

use crate::harness::traces::{cgroups, entries};

pub(crate) const CASES: &[Case] = cases![
    a_snapshot_from_any_provider_starts_on_the_others,
    volumes_and_names_are_shared_between_providers,
    emulation_is_reported_and_is_no_vm,
    the_monitor_has_no_privilege_and_no_files,
    a_killed_monitor_loses_no_file,
    a_guest_that_is_taken_over_holds_nobody_up,
    a_cold_boot_gives_the_same_machine,
    a_snapshots_memory_goes_with_it,
];

fn on(bed: &Bed, provider: &str) -> Spec {
    let mut spec = bed.spec().provider(provider);
    spec.emulate &= provider == "vm";
    spec
}

async fn a_snapshot_from_any_provider_starts_on_the_others(bed: &Bed) -> Checked {
    // Each of the six moves is between two neighbours here.
    let way = ["native", "gvisor", "vm", "native", "vm", "gvisor", "native"];
    let mut sandbox = bed.create(on(bed, way[0])).await?;
    sandbox.sh("mkdir -m 750 /tree; ln -s log /tree/link; rm /etc/protocols").await?;
    for (step, provider) in way.into_iter().enumerate().skip(1) {
        sandbox.sh(&format!("echo {} >>/tree/link", sandbox.provider())).await?;
        let name = bed.name(&step.to_string());
        sandbox.snapshot(&name).await?;
        sandbox = bed.create(on(bed, provider).from_snapshot(name)).await?;
        let seen = sandbox
            .sh("[ ! -e /etc/protocols ]; echo $(stat -c %a /tree) $(cat /tree/log)")
            .await?;
        same(seen, format!("750 {}", way[..step].join(" ")))?;
    }
    Ok(())
}

async fn volumes_and_names_are_shared_between_providers(bed: &Bed) -> Checked {
    let volume: pinfold::VolumeName = bed.name("data").parse()?;
    let mut all = Vec::new();
    for provider in ["selfhost", "runsc", "native"] {
        let mut spec = on(bed, provider).volume(volume.clone(), "/data");
        spec.emulate = bed.spec().emulate && provider == "selfhost";
        spec.name = all.is_empty().then(|| bed.mark().into());
        let sandbox = bed.create(spec).await?;
        sandbox.sh(&format!("echo {} >>/data/log", sandbox.provider())).await?;
        all.push(sandbox);
    }
    same(all[0].read("/data/log").await?, b"vm\ngvisor\nnative\n")?;
    same(bed.client().volumes().await?.iter().filter(|it| it.name == volume).count(), 1)?;
    same((bed.living().await?.len(), bed.client().get(bed.mark()).await?.provider()), (3, "vm"))?;
    refused(bed.create(on(bed, "native").name(bed.mark())).await, ErrorKind::Conflict)?;
    refused(bed.create(on(bed, "native").id(all[1].id().clone())).await, ErrorKind::Conflict)
        .map(drop)
}

async fn emulation_is_reported_and_is_no_vm(bed: &Bed) -> Checked {
    let spec = bed.spec().emulate();
    for class in [Isolation::UserspaceKernel, Isolation::Vm] {
        refused(bed.create(spec.clone().need(class)).await, ErrorKind::Unsupported)?;
    }
    let info = bed.create(spec.need(Isolation::Container)).await?.inspect().await?;
    same((info.spec.emulate, info.isolation), (true, Isolation::Container))
}

/// The directory in `/proc` of a sandbox's QEMU.
fn monitor(sandbox: &Sandbox) -> Checked<PathBuf> {
    let Some(cgroup) = cgroups(sandbox.id().as_str()).pop() else {
        return Err(Stop::Skipped("without cgroups the monitor cannot be found".into()));
    };
    let members = fs::read_to_string(cgroup.join("cgroup.procs"))?;
    let is_qemu =
        |dir: &PathBuf| fs::read_to_string(dir.join("comm")).is_ok_and(|it| it.starts_with("qemu"));
    members
        .lines()
        .map(|pid| PathBuf::from(format!("/proc/{pid}")))
        .find(is_qemu)
        .ok_or_else(|| Stop::failed("no QEMU is running"))
}

async fn the_monitor_has_no_privilege_and_no_files(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    sandbox.write(format!("/{}", bed.mark()), "").await?;
    let monitor = monitor(&sandbox)?;
    let status = fs::read_to_string(monitor.join("status"))?;
    for line in ["CapPrm:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"] {
        ensure!(status.contains(line), "no `{line}` in {status}");
    }
    ensure!(!status.contains("\nUid:\t0\t"), "it is root");
    for namespace in ["user", "mnt", "net", "pid", "ipc"] {
        let link = |dir: &std::path::Path| fs::read_link(dir.join("ns").join(namespace));
        ensure!(
            link(&monitor)? != link("/proc/self".as_ref())?,
            "it shares our {namespace} namespace"
        );
    }
    for path in
        ["home", "root", "var", "etc/passwd", "trees/0", "proc/1", "resume/memory", bed.mark()]
    {
        ensure!(!monitor.join("root").join(path).exists(), "it sees /{path}");
    }
    // Every machine of this size starts from the same file.
    let is_memory = |fd: &PathBuf| fs::read_link(fd).is_ok_and(|it| it.ends_with("memory"));
    let memory =
        entries(monitor.join("fd")).find(is_memory).ok_or_else(|| Stop::failed("no memory"))?;
    let mode = std::os::unix::fs::MetadataExt::mode(&fs::symlink_metadata(memory)?);
    same(mode & 0o222, 0)
}

async fn a_killed_monitor_loses_no_file(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().detached()).await?;
    sandbox.sh("echo kept >/file").await?;
    let pid =
        monitor(&sandbox)?.file_name().and_then(|pid| Pid::from_raw(pid.to_str()?.parse().ok()?));
    kill_process(pid.ok_or_else(|| Stop::failed("no pid"))?, Signal::KILL)?;
    eventually("the loss", async || Ok(sandbox.inspect().await?.state == State::Lost)).await?;
    sandbox.start().await?;
    same(sandbox.read("/file").await?, b"kept\n")
}

async fn a_cold_boot_gives_the_same_machine(bed: &Bed) -> Checked {
    refused(bed.create(bed.spec().option("boot", "warmish")).await, ErrorKind::InvalidInput)?;
    let cold = bed.create(bed.spec().option("boot", "cold")).await?;
    let look = "uname -a; nproc; grep MemTotal /proc/meminfo; cut -d' ' -f2,3 /proc/mounts";
    let warm = bed.sandbox().await?.sh(look).await?;
    same(cold.fork(1).await?[0].sh(look).await?.lines().count(), warm.lines().count())?;
    same(cold.sh("uname -a; nproc").await?, warm.lines().take(2).collect::<Vec<_>>().join("\n"))
}

async fn a_snapshots_memory_goes_with_it(bed: &Bed) -> Checked {
    let (sandbox, name) = (bed.sandbox().await?, bed.name("gone"));
    let memory =
        bed.client().home().join("native/memories").join(sandbox.snapshot(&name).await?.id.hex());
    ensure!(memory.exists(), "the snapshot has no memory");
    bed.client().images().remove(&name).await?;
    bed.client().prune(Prune::default()).await?;
    ensure!(!memory.exists(), "the memory is still there");
    Ok(())
}

async fn a_guest_that_is_taken_over_holds_nobody_up(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().detached()).await?;
    let script = "
open('/file', 'w').write('kept')
PTRACE_ATTACH = 16
call('ptrace', PTRACE_ATTACH, 1, None, None)
time.sleep(999)";
    let command = sandbox.python_command(script).await?.timeout(Duration::from_secs(15));
    let watching = async {
        sleep(Duration::from_secs(20)).await;
        same(sandbox.inspect().await?.state, State::Running)
    };
    let (output, watched) = join(sandbox.exec(command), watching).await;
    watched?;
    same((output?.outcome, sandbox.inspect().await?.state), (Outcome::TimedOut, State::Stopped))?;
    sandbox.start().await?;
    same(sandbox.read("/file").await?, b"kept")
}

//! Limits: the defaults are there, and those that are named bite.

use pinfold::units::{GIB, MIB};
use pinfold::{Command, Enforcement, ErrorKind, Feature, Limit, Outcome, Sandbox};

use crate::{Bed, Case, Checked, Probe, cases, ensure, refused, same};

pub(super) const CASES: &[Case] = cases![
    defaults_are_bounded_and_honestly_labelled,
    missing_features_are_refused,
    memory_limit_kills_the_hog_and_spares_the_sandbox[MemoryLimit],
    memory_limit_counts_shared_pages_once_and_hidden_ones_too[MemoryLimit],
    pids_limit_refuses_forks[PidsLimit],
    cpu_limit_shows_in_nproc[CpuLimit],
    cpu_limit_throttles[CpuLimit],
    full_disk_breaks_nothing_else[DiskLimit, Detach, Stop],
    disk_limit_covers_cow_mounts[DiskLimit, MountCow],
];

fn hard<T>(value: T) -> Option<Limit<T>> {
    Some(Limit { value, enforcement: Enforcement::Hard })
}

async fn defaults_are_bounded_and_honestly_labelled(bed: &Bed) -> Checked {
    let limits = bed.sandbox().await?.inspect().await?.limits;
    let is_labelled =
        |enforcement, feature| (enforcement == Enforcement::Hard) == bed.offers(feature);
    let memory =
        |it: Limit<u64>| it.value <= 8 * GIB && is_labelled(it.enforcement, Feature::MemoryLimit);
    let pids = |it: Limit<u32>| it.value <= 4096 && is_labelled(it.enforcement, Feature::PidsLimit);
    ensure!(limits.memory.is_some_and(memory) && limits.pids.is_some_and(pids), "{limits:?}");
    ensure!(limits.disk.or(limits.disk_reserve).is_some(), "nothing guards the disk");
    Ok(())
}

async fn missing_features_are_refused(bed: &Bed) -> Checked {
    for feature in Feature::ALL.iter().filter(|feature| !bed.offers(**feature)) {
        bed.refusal_of(*feature).await?;
    }
    Ok(())
}

async fn memory_limit_kills_the_hog_and_spares_the_sandbox(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().memory(256 * MIB)).await?;
    same(sandbox.inspect().await?.limits.memory, hard(256 * MIB))?;
    let daemon = sandbox.sh("sleep 999 & echo $!").await?;
    let hog = sandbox.python_command("held = b'x' * (600 << 20)").await?;
    same(sandbox.exec(hog).await?.outcome, Outcome::OutOfMemory { limit: 256 * MIB })?;
    sandbox.python("held = b'x' * (100 << 20)").await?;
    same(
        sandbox.attempt(&format!("kill -0 {daemon} && exit 137")).await?.outcome,
        Outcome::Exited(137),
    )
}

async fn memory_limit_counts_shared_pages_once_and_hidden_ones_too(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().memory(128 * MIB)).await?;
    let shared = "
held = b'x' * (50 << 20)
for _ in range(4): os.fork() or (time.sleep(0.5), os._exit(0))
assert not any(os.wait()[1] for _ in range(4))";
    sandbox.python(shared).await?;
    let hidden = "
file = os.memfd_create('hidden')
for _ in range(300): os.write(file, bytes(1 << 20))
time.sleep(5)";
    let outcome = sandbox.exec(sandbox.python_command(hidden).await?).await?.outcome;
    same(outcome, Outcome::OutOfMemory { limit: 128 * MIB })
}

/// Proves, with a bounded number of forks, that the sandbox holds at most `limit` processes.
pub(super) async fn verify_pids(sandbox: &Sandbox, limit: u32) -> Checked {
    let script = format!(
        "
children = []
try:
    while len(children) < {limit} * 2:
        children.append(os.fork() or signal.pause())
except BlockingIOError: pass
for child in children:
    os.kill(child, 9)
    os.waitpid(child, 0)
print(len(children) + 1)"
    );
    same(sandbox.python(&script).await?, limit.to_string())
}

async fn pids_limit_refuses_forks(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().pids(20)).await?;
    same(sandbox.inspect().await?.limits.pids, hard(20))?;
    verify_pids(&sandbox, 20).await
}

async fn cpu_limit_shows_in_nproc(bed: &Bed) -> Checked {
    same(bed.create(bed.spec().cpus(1.0)).await?.sh("nproc").await?, "1")
}

async fn cpu_limit_throttles(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().cpus(0.25)).await?;
    let script = "
# A kernel that is throttled as a whole counts that time as used, so this looks for the gaps.
began = last = time.monotonic()
used = 0
while last < began + 1.5:
    now = time.monotonic()
    used, last = used + (now - last) * (now - last < 0.0005), now
print(used / (last - began))";
    let share: f64 = sandbox.python(script).await?.parse()?;
    ensure!(share < 0.33, "it had {share} of a CPU");
    Ok(())
}

async fn overfill(sandbox: &Sandbox, path: &str) -> Checked {
    let output = sandbox.attempt(&format!("head -c {} /dev/zero >{path}", 64 * MIB)).await?;
    ensure!(output.stderr_text().contains("No space left"), "{output:?}");
    Ok(())
}

async fn full_disk_breaks_nothing_else(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().disk(32 * MIB).detached()).await?;
    sandbox.write("/kept", "old").await?;
    overfill(&sandbox, "/tmp/fill").await?;
    let size = sandbox.stat("/tmp/fill").await?.size;
    ensure!((16 * MIB..=32 * MIB).contains(&size), "{size} bytes fitted");
    refused(sandbox.write("/kept", vec![0; 4 << 20]).await, ErrorKind::LimitReached)?;
    // Takes the last blocks and inodes that a large file leaves.
    sandbox.attempt("i=0; while [ $i -lt 20000 ] && echo x >/tmp/$i; do i=$((i+1)); done").await?;
    sandbox.stop().await?;
    sandbox.start().await?;
    same(sandbox.text(Command::from(["cat", "/kept"])).await?, "old")?;
    sandbox.remove("/tmp/fill").await?;
    Ok(sandbox.write("/kept", vec![0; 4 << 20]).await?)
}

async fn disk_limit_covers_cow_mounts(bed: &Bed) -> Checked {
    let spec =
        bed.spec().disk(32 * MIB).mount(bed.dir("cow")?, "/cow", pinfold::MountMode::CopyOnWrite);
    overfill(&bed.create(spec).await?, "/cow/fill").await
}

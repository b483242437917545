//! The watchdog that keeps writers out of the host's last free space.

use pinfold::units::{GIB, MIB};
use pinfold::{Command, ErrorKind, Outcome, Sandbox};
use pinfold_conformance::{Bed, Case, Checked, Probe, Stop, cases, ensure, refused, same};

pub(crate) const CASES: &[Case] = cases![
    watchdog_stops_a_writer_and_spares_the_rest,
    allocation_into_the_reserve_is_refused,
    watchdog_stops_an_upload,
];

const HEADROOM: u64 = 200 * MIB;

/// A sandbox that is near its reserve, and a size far past that which the disk can still take.
async fn near_the_reserve(bed: &Bed) -> Checked<(Sandbox, u64)> {
    let disk = rustix::fs::statvfs(bed.path(""))?;
    let free = disk.f_bavail * disk.f_frsize;
    if free < GIB {
        return Err(Stop::Skipped("the disk has less than 1 GiB free".into()));
    }
    let spec = bed.spec().option("disk-reserve", (free - HEADROOM).to_string());
    Ok((bed.create(spec).await?, (free / 2).min(2 * GIB)))
}

async fn watchdog_stops_a_writer_and_spares_the_rest(bed: &Bed) -> Checked {
    let (sandbox, too_much) = near_the_reserve(bed).await?;
    let script = "echo ready; until [ -e /dev/shm/go ]; do sleep 0.02; done";
    let bystander = sandbox.launch(Command::shell(script)).await?;
    let output = sandbox.attempt(&format!("head -c {too_much} /dev/zero >/fill")).await?;
    let stopped = match &output.outcome {
        Outcome::Killed(Some(why)) => why.kind() == ErrorKind::LimitReached,
        // Where each write passes through pinfold, it can fail instead.
        Outcome::Exited(1) => output.stderr_text().contains("No space left"),
        _ => false,
    };
    ensure!(stopped, "the writer ended as {output:?}");
    sandbox.sh("sleep 0.2; rm /fill; touch /dev/shm/go").await?;
    same(bystander.output().await?.outcome, Outcome::Exited(0))
}

async fn allocation_into_the_reserve_is_refused(bed: &Bed) -> Checked {
    let (sandbox, too_much) = near_the_reserve(bed).await?;
    let script = format!(
        "
fd = os.open('/fill', os.O_CREAT | os.O_WRONLY)
allocate = lambda size: call('fallocate', fd, 0, ctypes.c_int64(0), ctypes.c_int64(size))
# Where nothing can be allocated ahead, libc writes instead, and is stopped as any writer is.
try: allocate(4096); expected = errno.ENOSPC
except OSError: expected = errno.EOPNOTSUPP
refused('allocate({too_much})', expected)
os.posix_fallocate(fd, 0, 4096)"
    );
    sandbox.python(&script).await?;
    same(sandbox.stat("/fill").await?.size, 4096)
}

async fn watchdog_stops_an_upload(bed: &Bed) -> Checked {
    let (sandbox, too_much) = near_the_reserve(bed).await?;
    let chunks = std::iter::repeat_n(Ok(vec![0; MIB as usize].into()), (too_much / MIB) as usize);
    let written = sandbox.write_stream("/fill", Box::pin(futures_util::stream::iter(chunks))).await;
    refused(written, ErrorKind::LimitReached)?;
    refused(sandbox.stat("/fill").await, ErrorKind::NotFound).map(drop)
}

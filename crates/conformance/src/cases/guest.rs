//! The agent that serves a sandbox, which is each command's parent, against its workload.

use std::time::Duration;

use futures_util::future::{Either, select};
use pinfold::units::MIB;
use pinfold::{Command, Outcome, Sandbox};

use super::limits::verify_pids;
use crate::{Bed, Case, Checked, Probe, Stop, cases, ensure, eventually, same};

pub(super) const CASES: &[Case] = cases![
    survives_every_signal[ProtectedGuest],
    cannot_be_traced_or_read[ProtectedGuest],
    cannot_be_slowed_or_limited[ProtectedGuest],
    cannot_be_rewritten[ProtectedGuest],
    cannot_be_hung_on_a_locked_pipe[ProtectedGuest],
    answers_under_a_fork_bomb[PidsLimit],
    answers_under_cpu_spinners,
    answers_under_many_small_memory_hogs[MemoryLimit],
    answers_with_shared_memory_full[MemoryLimit],
];

/// Checks that the guest works, and is the one that ran the earlier commands.
async fn is_unharmed(sandbox: &Sandbox) -> Checked {
    ensure!(!sandbox.commands().await?.is_empty(), "the guest forgot its commands");
    same(sandbox.sh("echo alive").await?, "alive")
}

async fn cannot_be_hung_on_a_locked_pipe(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let script = "
idle, _ = os.openpty()
refused('os.sendfile(1, idle, None, 1)')
refused('os.sendfile(1, idle, 0, 1)')
refused('call(\"splice\", idle, None, 1, None, 1, 0)')
refused('call(\"splice\", idle, ctypes.byref(ctypes.c_int64()), 1, None, 1, 0)')
os.sendfile(1, os.open('/etc/hostname', os.O_RDONLY), 0, 1)";
    same(sandbox.python(script).await?.len(), 1)?;
    is_unharmed(&sandbox).await
}

async fn survives_every_signal(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let script = "for signal in $(seq 64); do kill -$signal $PPID; done; sleep 0.1";
    same(sandbox.attempt(script).await?.outcome, Outcome::Exited(0))?;
    is_unharmed(&sandbox).await
}

async fn cannot_be_traced_or_read(bed: &Bed) -> Checked {
    let script = r#"
guest, PTRACE_SEIZE, PIDFD_GETFD = os.getppid(), 0x4206, 438
refused("call('ptrace', PTRACE_SEIZE, guest, None, None)", errno.EPERM)
refused("call('syscall', PIDFD_GETFD, os.pidfd_open(guest), 0, 0)", errno.EPERM, errno.ENOSYS)
for name in ['mem', 'environ', 'fd/0', 'root/etc/passwd']:
    refused(f"open('/proc/{guest}/{name}', 'rb').read(1)", errno.EACCES, errno.EPERM)"#;
    bed.sandbox().await?.python(script).await.map(drop)
}

async fn cannot_be_slowed_or_limited(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let script = r#"
guest = os.getppid()
refused("os.setpriority(os.PRIO_PROCESS, guest, 19)")
refused("os.sched_setscheduler(guest, os.SCHED_IDLE, os.sched_param(0))")
refused("os.sched_setaffinity(guest, [min(os.sched_getaffinity(0))])")
refused("resource.prlimit(guest, resource.RLIMIT_NOFILE, (3, 3))")
refused("os.write(os.open(f'/proc/{guest}/oom_score_adj', os.O_WRONLY), b'1000')")
# Either would outrank the guest.
refused("os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))")
refused("os.setpriority(os.PRIO_PROCESS, 0, -20)")
nice = os.getpriority(os.PRIO_PROCESS, guest)
try: os.setpriority(os.PRIO_USER, 0, 19)
except OSError: pass
assert os.getpriority(os.PRIO_PROCESS, guest) == nice"#;
    sandbox.python(script).await?;
    is_unharmed(&sandbox).await
}

async fn cannot_be_rewritten(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    // A command that executes `/proc/self/exe` runs the guest's file, where others can get at it.
    let script = r#"
def programs():
    for pid in filter(str.isdigit, os.listdir('/proc')):
        try: yield os.open(f'/proc/{pid}/exe', os.O_PATH)
        except OSError: pass
own, tried = os.stat('/proc/self/exe'), 0
print('ready')
while not tried:
    for fd in programs():
        path, found = f'/proc/self/fd/{fd}', os.fstat(fd)
        if not os.path.samestat(found, own):
            # Each would leave the file as it is.
            refused('os.chmod(path, found.st_mode)')
            refused('os.utime(path, ns=(found.st_atime_ns, found.st_mtime_ns))')
            assert not os.access(path, os.W_OK)
            tried += 1
        os.close(fd)"#;
    let watcher = sandbox.launch(sandbox.python_command(script).await?).await?;
    let running_itself = async {
        for _ in 0..2_000 {
            let itself = Command::new("/proc/self/exe").timeout(Duration::from_secs(1));
            if let Outcome::FailedToStart(_) = sandbox.exec(itself).await?.outcome {
                return Ok(());
            }
        }
        Err(Stop::Skipped("the guest's file was never caught running".into()))
    };
    match select(Box::pin(watcher.output()), Box::pin(running_itself)).await {
        Either::Left((output, _)) => same(
            output.map(|it| (it.stderr_text().into_owned(), it.outcome))?,
            (String::new(), Outcome::Exited(0)),
        )?,
        Either::Right((ended, _)) => ended?,
    }
    is_unharmed(&sandbox).await
}

async fn answers_under_a_fork_bomb(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().pids(32)).await?;
    verify_pids(&sandbox, 32).await?;
    let script = "
print('ready')
while True:
    try: os.fork() or os.setsid()
    except OSError: time.sleep(0.001)";
    let mut bomb = sandbox.launch(sandbox.python_command(script).await?).await?;
    eventually("the bomb to fill the limit", async || Ok(sandbox.stats().await?.pids >= 32))
        .await?;
    bomb.handle().kill().await?;
    same((bomb.wait().await?.outcome, sandbox.stats().await?.pids), (Outcome::Killed(None), 0))?;
    is_unharmed(&sandbox).await
}

async fn answers_under_cpu_spinners(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let script = "for i in $(seq 8); do (while :; do :; done) & done; echo ready; wait";
    let spinners = sandbox.launch(Command::shell(script)).await?;
    is_unharmed(&sandbox).await?;
    spinners.handle().kill().await?;
    is_unharmed(&sandbox).await
}

async fn answers_under_many_small_memory_hogs(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().memory(16 * MIB)).await?;
    // Each is smaller than the guest is with this much output in its log.
    sandbox.attempt("head -c 8000000 /dev/zero").await?;
    let script = "for i in $(seq 24); do
        (dd if=/dev/zero bs=1M count=1 | sleep 1) 2>/dev/null & done; wait";
    let outcome = sandbox.attempt(script).await?.outcome;
    ensure!(outcome != Outcome::Lost, "the guest died");
    sandbox.until("true").await?;
    is_unharmed(&sandbox).await
}

async fn answers_with_shared_memory_full(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().memory(64 * MIB)).await?;
    let output =
        sandbox.attempt(&format!("head -c {} /dev/zero >/dev/shm/fill", 128 * MIB)).await?;
    ensure!(!output.success(), "shared memory is outside the limit");
    sandbox.remove("/dev/shm/fill").await?;
    is_unharmed(&sandbox).await
}

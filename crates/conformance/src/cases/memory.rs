//! Forks, snapshots and pauses that keep running processes.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use futures_util::future::{try_join, try_join_all};
use pinfold::units::MIB;
use pinfold::{
    Command, CommandId, ErrorKind, HostName, MountMode, OnTimeout, Outcome, Sandbox, Secret, State,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::{Bed, Case, Checked, Probe, cases, ensure, eventually, read_until, refused, same};

pub(super) const CASES: &[Case] = cases![
    eight_forks_go_on_from_200_mib_of_state[MemorySnapshot],
    each_fork_has_its_own_randomness_and_the_right_time[MemorySnapshot],
    a_streaming_command_goes_on_in_parent_and_forks[MemorySnapshot],
    open_files_go_on_in_a_fork_of_a_fork[MemorySnapshot, MountCow],
    a_server_answers_in_each_fork[MemorySnapshot, Port],
    a_copy_goes_on_with_the_names_and_authority_that_it_knew[MemorySnapshot, Secret],
    a_fork_can_leave_the_processes_out[MemorySnapshot],
    five_rounds_of_pause_to_disk_keep_everything[MemorySnapshot, Detach, Stop],
    five_rounds_of_automatic_pause_keep_everything[MemorySnapshot, Timeout],
    five_snapshots_of_restored_snapshots_keep_everything[MemorySnapshot],
    a_sandbox_on_disk_can_be_forked_stopped_and_removed[MemorySnapshot, Detach, Stop],
    another_users_sandbox_on_disk_can_be_forked[MemorySnapshot, Detach, MountCow, ManyUsers],
    a_snapshot_that_cannot_go_on_starts_with_its_files[MemorySnapshot, MountRo],
];

/// Starts a process that has run `setup`, and evaluates each line that [`ask`] sends it.
async fn keeper(sandbox: &Sandbox, setup: &str) -> Checked {
    let script = format!(
        "
{setup}
server = socket.create_server(('127.0.0.1', 7000))
print('ready')
while True:
    with server.accept()[0] as peer:
        try: peer.sendall(str(eval(peer.makefile().readline())).encode())
        except ConnectionError: pass"
    );
    sandbox.launch(sandbox.python_command(&script).await?).await.map(drop)
}

async fn ask(sandbox: &Sandbox, expression: &str) -> Checked<String> {
    let (mut stream, mut answer) = (sandbox.dial(7000).await?, String::new());
    stream.write_all(format!("{expression}\n").as_bytes()).await?;
    stream.read_to_string(&mut answer).await?;
    Ok(answer)
}

/// A list in memory and an open file, each of which gets a line from [`append`].
const LINES: &str = "lines, log = [], open('/log', 'a', buffering=1)";

async fn append(sandbox: &Sandbox, round: u32) -> Checked {
    let both = format!("lines.append({round}) or log.write('{round}\\n') and len(lines)");
    same(ask(sandbox, &both).await?, round.to_string())
}

async fn has_five_lines(sandbox: &Sandbox) -> Checked {
    same(ask(sandbox, "lines").await?, "[1, 2, 3, 4, 5]")?;
    same(sandbox.read("/log").await?, b"1\n2\n3\n4\n5\n")
}

async fn eight_forks_go_on_from_200_mib_of_state(bed: &Bed) -> Checked {
    let parent = bed.sandbox().await?;
    // Every page differs, and all are read again.
    let setup = "
import zlib
state = bytearray(os.urandom(1 << 20)) * 200
state[::4096] = os.urandom(200 << 8)
def look(): return zlib.adler32(state[::512]), state[-1]
def change(to): state[-1] = to";
    keeper(&parent, setup).await?;
    let before = ask(&parent, "change(0) or look()").await?;
    let children = parent.fork(8).await?;
    ensure!(children[0].stats().await?.memory_bytes >= 200 * MIB, "a child has too little");
    for (child, mark) in children.iter().zip(1..) {
        same(ask(child, "look()").await?, before.as_str())?;
        ask(child, &format!("change({mark})")).await?;
    }
    let marks = try_join_all([&parent].into_iter().chain(&children).map(|it| ask(it, "state[-1]")));
    same(marks.await?.concat(), "012345678")
}

async fn each_fork_has_its_own_randomness_and_the_right_time(bed: &Bed) -> Checked {
    let parent = bed.sandbox().await?;
    // Reports the first random bytes that it gets after it has stood still, and the time then.
    let setup = "
import threading
seen = []
def watch():
    while True:
        seen.append((os.getrandom(16).hex(), time.time()))
        time.sleep(0.02)
threading.Thread(target=watch).start()";
    keeper(&parent, setup).await?;
    parent.sh("cat /proc/sys/kernel/random/boot_id 2>/dev/null || :").await?;
    parent.pause().await?;
    tokio::time::sleep(Duration::from_secs(3)).await;
    let forked = SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64();
    let children = parent.fork(4).await?;
    parent.resume().await?;

    let (mut values, mut count) = (BTreeSet::new(), 0);
    for sandbox in children.iter().chain([&parent]) {
        // The pause may have fallen between the two calls that make an entry.
        let after = format!("[bytes for bytes, at in seen if at > {forked} - 1][1:2]");
        eventually("the clock to be right", async || Ok(ask(sandbox, &after).await? != "[]"))
            .await?;
        let boot_id = sandbox.sh("cat /proc/sys/kernel/random/boot_id 2>/dev/null || :").await?;
        let own = [sandbox.id().to_string(), ask(sandbox, &after).await?, boot_id];
        count += own.iter().filter(|it| !it.is_empty()).count();
        values.extend(own.into_iter().filter(|it| !it.is_empty()));
        let earliest = SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64() - 1.0;
        let now: f64 = ask(sandbox, "time.time()").await?.parse()?;
        let latest = SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64() + 1.0;
        ensure!((earliest..latest).contains(&now), "its clock says {now} at {latest} - 1");
    }
    same(values.len(), count)
}

async fn a_streaming_command_goes_on_in_parent_and_forks(bed: &Bed) -> Checked {
    let (parent, id) = (bed.sandbox().await?, CommandId::random());
    let script = "echo ready; i=0; until [ -e /stop ]; do echo $((i += 1)); sleep 0.05; done";
    let mut command = Command::shell(script);
    command.id = Some(id.clone());
    let mut stream = parent.launch(command).await?;
    let mut all = Vec::new();
    for _ in 0..3 {
        all.extend(parent.fork(1).await?);
        read_until(&mut stream, "\n").await?;
    }
    for sandbox in all.iter().chain([&parent]) {
        sandbox.write("/stop", "").await?;
        let output = sandbox.attach(&id, 0).await?.output().await?;
        let text = output.stdout_text();
        let is_whole = text.lines().skip(1).zip(1..).all(|(line, count)| line == count.to_string());
        ensure!(output.success() && is_whole, "{:?} after {text:?}", output.outcome);
    }
    same(stream.wait().await?.outcome, Outcome::Exited(0))
}

async fn open_files_go_on_in_a_fork_of_a_fork(bed: &Bed) -> Checked {
    bed.file("project/edited", "host ", 0o644)?;
    bed.file("project/deleted", "", 0o644)?;
    let spec = bed.spec().mount(bed.path("project"), "/w", MountMode::CopyOnWrite);
    let parent = bed.create(spec).await?;
    let setup = "
import mmap
os.remove('/w/deleted')
files = [open(path, 'ab', buffering=0) for path in ['/w/edited', '/tmp/new', '/dev/shm/new']]
mapped = open('/mapped', 'w+b'); mapped.truncate(4096); view = mmap.mmap(mapped.fileno(), 0)
def write(word): [file.write(word) for file in files + [view]]";
    keeper(&parent, setup).await?;
    ask(&parent, "write(b'a')").await?;
    let child = parent.fork(1).await?.remove(0);
    ask(&child, "write(b'b')").await?;
    let grandchild = child.fork(1).await?.remove(0);
    ask(&grandchild, "write(b'c')").await?;
    let look = "echo $(ls /w) $(cat /w/edited /tmp/new /dev/shm/new) $(tr -d '\\0' </mapped)";
    for (sandbox, word) in [(&parent, "a"), (&child, "ab"), (&grandchild, "abc")] {
        same(sandbox.sh(look).await?, format!("edited host {word}{word}{word} {word}"))?;
    }
    same(bed.names("project")?, "deleted edited")
}

async fn a_server_answers_in_each_fork(bed: &Bed) -> Checked {
    let parent = bed.sandbox().await?;
    keeper(&parent, "").await?;
    // This one is the parent's, and must outlast the fork.
    let mut open = parent.dial(7000).await?;
    open.write_all(b"6 * ").await?;
    let child = parent.fork(1).await?.remove(0);
    open.write_all(b"7\n").await?;
    let mut answer = String::new();
    open.read_to_string(&mut answer).await?;
    same(answer, "42")?;
    // The copy of it has broken, or the server would wait on it for ever.
    same(ask(&child, "1 + 1").await?, "2")
}

async fn a_copy_goes_on_with_the_names_and_authority_that_it_knew(bed: &Bed) -> Checked {
    let host = TcpListener::bind("127.0.0.1:0").await?;
    let (name, port) = (HostName::HOST, host.local_addr()?.port());
    let secret = Secret::new("TOKEN", &format!("{name}:1"), "a value that is never sent")?;
    let spec = bed.spec().allow(format!("{name}:{port}").parse()?).secret(secret);
    let parent = bed.create(spec.clone()).await?;
    let setup = format!(
        "
import base64
SUBJECT_KEY_ID = bytes.fromhex('0603551d0e')
def key_id():
    last = open(os.environ['SSL_CERT_FILE']).read().split('-----')[-3]
    return base64.b64decode(last).split(SUBJECT_KEY_ID)[1][:24].hex()
address = socket.gethostbyname('{name}')
def hear(): return socket.create_connection((address, {port})).recv(5).decode()"
    );
    keeper(&parent, &setup).await?;
    let known = ask(&parent, "key_id()").await?;
    parent.snapshot(&bed.name("online")).await?;
    let restored = bed.create(spec.from_snapshot(bed.name("online"))).await?;
    for copy in [&parent.fork(1).await?[0], &restored] {
        let greet = async { Ok(host.accept().await?.0.write_all(b"hello").await?) };
        same(try_join(ask(copy, "hear()"), greet).await?.0, "hello")?;
        same(ask(copy, "key_id()").await?, known.as_str())?;
    }
    Ok(())
}

async fn a_fork_can_leave_the_processes_out(bed: &Bed) -> Checked {
    let parent = bed.sandbox().await?;
    parent.sh("echo kept >/file; sleep 999 >/dev/null 2>&1 &").await?;
    parent.snapshot_files(&bed.name("bare")).await?;
    let restored = bed.create(bed.spec().from_snapshot(bed.name("bare"))).await?;
    for sandbox in [&parent.fork_files(1).await?[0], &restored] {
        same((sandbox.stats().await?.pids, sandbox.read("/file").await?), (0, b"kept\n".to_vec()))?;
    }
    Ok(())
}

async fn five_rounds_of_pause_to_disk_keep_everything(bed: &Bed) -> Checked {
    refused(bed.sandbox().await?.pause_to_disk().await, ErrorKind::WrongState)?;
    let sandbox = bed.create(bed.spec().detached()).await?;
    keeper(&sandbox, LINES).await?;
    for round in 1..=5 {
        append(&sandbox, round).await?;
        sandbox.pause_to_disk().await?;
        sandbox.pause_to_disk().await?;
        sandbox.pause().await?;
        sandbox.start().await?;
        same(sandbox.inspect().await?.state, State::Paused)?;
        refused(sandbox.exec(["true"]).await, ErrorKind::WrongState)?;
        sandbox.resume().await?;
        sandbox.resume().await?;
    }
    has_five_lines(&sandbox).await
}

async fn five_rounds_of_automatic_pause_keep_everything(bed: &Bed) -> Checked {
    let idle = bed.stretched(Duration::from_millis(300)).max(Duration::from_secs(1));
    let sandbox = bed.create(bed.spec().idle(idle).on_timeout(OnTimeout::Pause)).await?;
    let counter = "mkfifo /in /out; while read _ </in; do echo $((count += 1)) >/out; done &";
    sandbox.sh(counter).await?;
    for round in 1..=5 {
        eventually("the pause", async || Ok(sandbox.inspect().await?.state == State::Paused))
            .await?;
        sandbox.resume().await?;
        same(sandbox.sh("echo >/in; cat /out | tee -a /log").await?, round.to_string())?;
    }
    same(sandbox.read("/log").await?, b"1\n2\n3\n4\n5\n")
}

async fn five_snapshots_of_restored_snapshots_keep_everything(bed: &Bed) -> Checked {
    let mut sandbox = bed.create(bed.spec().pids(100)).await?;
    keeper(&sandbox, LINES).await?;
    for round in 1..=5 {
        append(&sandbox, round).await?;
        let name = bed.name(&round.to_string());
        sandbox.snapshot(&name).await?;
        sandbox =
            bed.create(bed.spec().from_snapshot(name).env("ROUND", round.to_string())).await?;
        same(sandbox.sh("echo $ROUND").await?, round.to_string())?;
    }
    same(sandbox.inspect().await?.limits.pids.map(|limit| limit.value), Some(100))?;
    has_five_lines(&sandbox).await?;
    // What its heirs did has not reached an earlier one.
    same(ask(&bed.create(bed.spec().from_snapshot(bed.name("2"))).await?, "lines").await?, "[1, 2]")
}

async fn a_sandbox_on_disk_can_be_forked_stopped_and_removed(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().detached()).await?;
    keeper(&sandbox, LINES).await?;
    append(&sandbox, 1).await?;
    sandbox.pause_to_disk().await?;
    let child = sandbox.fork(1).await?.remove(0);
    append(&child, 2).await?;
    sandbox.stop().await?;
    same(sandbox.inspect().await?.state, State::Stopped)?;
    sandbox.start().await?;
    same((sandbox.stats().await?.pids, sandbox.read("/log").await?), (0, b"1\n".to_vec()))?;
    // A start is a boot, for one that began with another's memory too.
    child.stop().await?;
    child.start().await?;
    same((child.stats().await?.pids, child.read("/log").await?), (0, b"1\n2\n".to_vec()))?;
    child.pause_to_disk().await?;
    child.destroy().await?;
    bed.gone(child.id()).await
}

async fn another_users_sandbox_on_disk_can_be_forked(bed: &Bed) -> Checked {
    let spec = bed.spec().detached().mount(bed.dir("dir")?, "/dir", MountMode::CopyOnWrite);
    let sandbox = bed.create(spec.user("1234")).await?;
    sandbox.sh("sleep 999 >/dev/null 2>&1 &").await?;
    sandbox.pause_to_disk().await?;
    let child = sandbox.fork(1).await?.remove(0);
    same(child.stats().await?.pids, 1)?;
    same(child.sh("id -u").await?, "1234")
}

async fn a_snapshot_that_cannot_go_on_starts_with_its_files(bed: &Bed) -> Checked {
    let (sandbox, name) = (bed.sandbox().await?, bed.name("live"));
    sandbox.sh("echo kept >/file; sleep 999 >/dev/null 2>&1 &").await?;
    sandbox.snapshot(&name).await?;
    let from = bed.spec().from_snapshot(&name);
    let mounted = from.clone().mount(bed.dir("dir")?, "/dir", MountMode::ReadOnly);
    for (spec, pids) in
        [(from.clone(), 1), (from.pids(50), 0), (mounted, 0), (bed.spec().image(name), 0)]
    {
        let copy = bed.create(spec).await?;
        same(
            (copy.inspect().await?.spec.origin.resumes, copy.stats().await?.pids),
            (pids > 0, pids),
        )?;
        same(copy.read("/file").await?, b"kept\n")?;
    }
    Ok(())
}

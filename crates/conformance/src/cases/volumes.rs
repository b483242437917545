//! Named volumes.

use pinfold::{ErrorKind, Prune, Sandbox, Spec, VolumeName};

use crate::{Bed, Case, Checked, Probe, cases, ensure, refused, same};

pub(super) const CASES: &[Case] = cases![
    a_volume_outlives_sandboxes_and_stays_out_of_snapshots[Volume, Snapshot],
    a_volume_takes_appends_renames_locks_git_and_sqlite[Volume],
    a_volumes_locks_hold_between_sandboxes[Volume, SharedLocks],
    two_sandboxes_share_a_database_with_a_write_ahead_log[Volume, SharedLocks, SharedMappings],
    a_volume_belongs_to_each_sandboxes_user[Volume],
    a_volume_keeps_other_owners_and_can_still_be_removed[Volume, ManyUsers],
    a_read_only_volume_is_really_so[Volume],
    a_volume_in_use_cannot_be_removed[Volume, Stop, Detach],
];

const FILL: &str = "
import sqlite3
db = sqlite3.connect('db'); db.execute('pragma journal_mode=wal')
db.execute('create table t as select 42'); db.commit()";
const QUERY: &str = "
import sqlite3
print(*sqlite3.connect('db').execute('select * from t'))";
const LOCK: &str = "
import fcntl
lock = open('lock', 'w'); fcntl.flock(lock, fcntl.LOCK_EX)";
const CONTEND: &str = "
import fcntl
refused('fcntl.flock(os.open(\"lock\", 0), fcntl.LOCK_EX | fcntl.LOCK_NB)', errno.EAGAIN)";
const STAY: &str = "
print('ready'); time.sleep(999)";

fn name(bed: &Bed) -> Checked<VolumeName> {
    Ok(bed.name("data").parse()?)
}

fn with_volume(bed: &Bed) -> Checked<Spec> {
    Ok(bed.spec().volume(name(bed)?, "/data"))
}

/// Two sandboxes that work in the same volume.
async fn sharers(bed: &Bed) -> Checked<(Sandbox, Sandbox)> {
    let spec = with_volume(bed)?.workdir("/data");
    Ok((bed.create(spec.clone()).await?, bed.create(spec).await?))
}

async fn a_volume_outlives_sandboxes_and_stays_out_of_snapshots(bed: &Bed) -> Checked {
    let first = bed.create(with_volume(bed)?).await?;
    first.sh("echo volume >/data/file; echo root >/file").await?;
    first.snapshot(&bed.name("saved")).await?;
    refused(first.fork(1).await, ErrorKind::Unsupported)?;
    first.destroy().await?;
    bed.client().prune(Prune::default()).await?;
    let with = bed.create(with_volume(bed)?.from_snapshot(bed.name("saved"))).await?;
    same(with.sh("cat /file /data/file").await?, "root\nvolume")?;
    bed.create(bed.spec().from_snapshot(bed.name("saved")))
        .await?
        .denies(&["[ -e /data/file ]"])
        .await
}

async fn a_volume_takes_appends_renames_locks_git_and_sqlite(bed: &Bed) -> Checked {
    let (one, other) = sharers(bed).await?;
    one.needs("git").await?;
    one.sh("mkdir a; echo 1 >>a/log; echo 2 >>a/log; git init -q a; cd a; git add .; git commit -qm first").await?;
    one.python("os.rename('a', 'b')").await?;
    same(
        other.sh("cat b/log; git -C b status --short; git -C b log --format=%s").await?,
        "1\n2\nfirst",
    )?;
    let holder = one.launch(one.python_command(&format!("{FILL}{LOCK}{STAY}")).await?).await?;
    same(one.python(&format!("{CONTEND}{QUERY}")).await?, "(42,)")?;
    holder.handle().kill().await?;
    same(other.python(QUERY).await?, "(42,)")
}

async fn a_volumes_locks_hold_between_sandboxes(bed: &Bed) -> Checked {
    let (one, other) = sharers(bed).await?;
    let _holder = one.launch(one.python_command(&format!("{LOCK}{STAY}")).await?).await?;
    other.python(CONTEND).await.map(drop)
}

async fn two_sandboxes_share_a_database_with_a_write_ahead_log(bed: &Bed) -> Checked {
    let (one, other) = sharers(bed).await?;
    let _holder = one.launch(one.python_command(&format!("{FILL}{STAY}")).await?).await?;
    same(other.python(QUERY).await?, "(42,)")
}

async fn a_volume_belongs_to_each_sandboxes_user(bed: &Bed) -> Checked {
    for (user, lines) in [("1234", 1), ("0", 2), ("77", 3)] {
        let sandbox = bed.create(with_volume(bed)?.user(user)).await?;
        let script =
            "umask 077; echo >>/data/log; echo $(stat -c %u /data /data/log) $(wc -l </data/log)";
        same(sandbox.sh(script).await?, format!("{user} {user} {lines}"))?;
    }
    Ok(())
}

async fn a_volume_keeps_other_owners_and_can_still_be_removed(bed: &Bed) -> Checked {
    let first = bed.create(with_volume(bed)?).await?;
    // Unlike a `rw` mount, a volume does not forbid set-id bits elsewhere.
    first.sh("mkdir -m 500 /data/db; seq 99999 >/data/db/f; chown -R 999 /data; touch /x; chmod u+s /x").await?;
    first.destroy().await?;
    let second = bed.create(with_volume(bed)?).await?;
    same(second.sh("stat -c %u /data/db/f").await?, "999")?;
    let (name, volumes) = (name(bed)?, bed.client().volumes().await?);
    let listed = volumes.iter().find(|volume| volume.name == name);
    ensure!(
        listed.is_some_and(|it| it.size > 500_000 && it.used_by == [second.id().clone()]),
        "{listed:?}"
    );
    second.destroy().await?;
    same(bed.client().remove_volume(&name).await?, true)?;
    same(bed.create(with_volume(bed)?).await?.sh("ls -A /data").await?, "")
}

async fn a_read_only_volume_is_really_so(bed: &Bed) -> Checked {
    bed.create(with_volume(bed)?).await?.write("/data/file", "kept").await?;
    let mut spec = with_volume(bed)?;
    spec.volumes[0].read_only = true;
    let sandbox = bed.create(spec).await?;
    sandbox
        .denies(&["echo >/data/file", "touch /data/new", "rm /data/file", "chmod 0 /data"])
        .await?;
    same(sandbox.read("/data/file").await?, b"kept")
}

async fn a_volume_in_use_cannot_be_removed(bed: &Bed) -> Checked {
    // `prune` would take this one.
    refused(
        bed.create(bed.spec().volume("pinfold-cache-a".parse()?, "/a")).await,
        ErrorKind::InvalidInput,
    )?;
    let sandbox = bed.create(with_volume(bed)?.detached()).await?;
    sandbox.write("/data/file", "kept").await?;
    refused(bed.client().remove_volume(&name(bed)?).await, ErrorKind::Conflict)?;
    sandbox.stop().await?;
    refused(bed.client().remove_volume(&name(bed)?).await, ErrorKind::Conflict)?;
    sandbox.start().await?;
    same(sandbox.read("/data/file").await?, b"kept")?;
    sandbox.destroy().await?;
    same(bed.client().remove_volume(&name(bed)?).await?, true)?;
    same(bed.client().remove_volume(&name(bed)?).await?, false)
}

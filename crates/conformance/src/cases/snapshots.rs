//! Saving a sandbox's files, and branching from them.

use std::collections::BTreeSet;

use futures_util::future::try_join;
use pinfold::units::MIB;
use pinfold::{Command, ErrorKind, MountMode, Outcome, Prune, Sandbox, Spec, State};

use crate::{Bed, Case, Checked, Probe, cases, ensure, read_until, refused, same};

pub(super) const CASES: &[Case] = cases![
    a_snapshot_restores_every_kind_of_change[Snapshot],
    a_snapshot_keeps_owners_and_set_id_bits[Snapshot, ManyUsers],
    a_snapshot_keeps_extended_attributes[Snapshot, Xattrs],
    a_snapshot_keeps_settings_but_no_mount[Snapshot, MountCow, MountRo],
    a_snapshot_is_of_one_moment[Snapshot],
    a_snapshot_leaves_each_state_as_it_was[Snapshot, Pause, Stop, Detach],
    commands_wait_for_a_snapshot[Snapshot],
    snapshots_of_snapshots_keep_everything_and_stay_shallow[Snapshot],
    a_snapshot_of_a_directory_needs_it_no_more[Snapshot, Rootfs],
    a_snapshot_keeps_what_a_mount_covers_and_no_mount_point[Snapshot, Rootfs, MountRo],
    a_snapshot_reads_a_disk_of_fixed_size[Snapshot, DiskLimit, Stop],
    a_name_that_a_layer_cannot_hold_is_refused[Snapshot],
    a_snapshot_outlives_the_reuse_of_its_name[Snapshot],
    an_image_in_use_outlives_its_name[Snapshot, Stop, Detach],
    forks_start_alike_and_go_their_own_ways[Snapshot],
    forks_get_the_changes_to_a_cow_mount[Snapshot, MountCow],
    forks_leave_a_streaming_command_alone[Snapshot],
    a_fork_that_would_share_writes_is_refused[Snapshot, MountRw],
];

/// All that a snapshot must keep of a tree.
const LISTING: &str =
    "cd /tree; find . -printf '%p %y %m %U:%G %n %l %T@\\n' -type f -exec cksum {} + | sort";

/// Snapshots `sandbox`, and starts another from that.
async fn restored(bed: &Bed, sandbox: &Sandbox, word: &str) -> Checked<Sandbox> {
    sandbox.snapshot(&bed.name(word)).await?;
    Ok(bed.create(from(bed, word)).await?)
}

fn from(bed: &Bed, word: &str) -> Spec {
    bed.spec().from_snapshot(bed.name(word))
}

async fn a_snapshot_restores_every_kind_of_change(bed: &Bed) -> Checked {
    let first = bed.sandbox().await?;
    let make = r"mkdir /tree; cd /tree; mkdir -p emptied/in gone/in to-file sealed empty
        touch emptied/in/old gone/in/old to-file/old to-dir deleted sealed/in
        head -c 3000000 /dev/urandom >big; echo a >edited; ln edited twin; ln -s /nowhere link
        touch $(printf 'odd\377name') $(printf %0200d 0); mkfifo pipe; chmod 0 deleted; chmod 555 sealed";
    first.sh(make).await?;
    let second = restored(bed, &first, "one").await?;
    same(second.sh(LISTING).await?, first.sh(LISTING).await?)?;

    let change = "cd /tree; rm -r emptied gone to-file to-dir deleted; mkdir emptied to-dir
        touch emptied/new to-file sealed/more; echo b >>big; chmod 600 big; ln -sfn big link";
    second.sh(change).await?;
    let third = restored(bed, &second, "two").await?;
    // Overlayfs gives no true link count for a directory that several layers have.
    let listing = format!("{LISTING} | sed -E 's/( d [0-7]+ [0-9:]+) [0-9]+/\\1/'");
    same(third.sh(&listing).await?, second.sh(&listing).await?)?;
    same(third.sh("ls -A /tree/emptied").await?, "new")
}

async fn a_snapshot_keeps_owners_and_set_id_bits(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let make =
        "mkdir -m 700 /tree; cd /tree; touch a; ln -s a b; chown -h 1234:99 . a b; chmod 6750 a";
    sandbox.sh(make).await?;
    let copy = restored(bed, &sandbox, "owned").await?;
    same(copy.sh(LISTING).await?, sandbox.sh(LISTING).await?)?;
    // A mount moves an ordinary caller's ids, and must not move the files'.
    let spec = from(bed, "owned").user("1234:99").mount(bed.dir("m")?, "/m", MountMode::ReadOnly);
    same(bed.create(spec).await?.sh(LISTING).await?, sandbox.sh(LISTING).await?)
}

async fn a_snapshot_keeps_extended_attributes(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    sandbox.python(r"open('/a', 'w'); os.setxattr('/a', 'user.note', b'\0\n')").await?;
    let copy = restored(bed, &sandbox, "noted").await?;
    same(copy.python("print(os.getxattr('/a', 'user.note'))").await?, r"b'\x00\n'")
}

async fn a_snapshot_keeps_settings_but_no_mount(bed: &Bed) -> Checked {
    let spec = bed.spec().env("A", "saved").env("B", "saved").user("1234").workdir("/start");
    let file = bed.file("file", "secret", 0o644)?;
    let spec = spec.mount(bed.dir("cow")?, "/cow", MountMode::CopyOnWrite).mount(
        file,
        "/file",
        MountMode::ReadOnly,
    );
    let sandbox = bed.create(spec).await?;
    sandbox.sh("touch here /cow/private").await?;
    let info = sandbox.snapshot(&bed.name("set")).await?;
    ensure!(info.tied_to_host, "it does not say that it is tied to this machine: {info:?}");
    let copy = bed.create(from(bed, "set").env("B", "own")).await?;
    same(copy.sh("echo $A $B $(id -u) $PWD *").await?, "saved own 1234 /start here")?;
    copy.denies(&["[ -e /cow ]", "[ -e /file ]"]).await
}

async fn a_snapshot_is_of_one_moment(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    // The two ends of the tree are read far apart, and never differ by more than one line.
    let script =
        "head -c 20000000 /dev/zero >/m; echo ready; while echo >>/a && echo >>/z; do :; done";
    let _writer = sandbox.launch(Command::shell(script)).await?;
    sandbox.until("[ -s /z ]").await?;
    for round in ["one", "two", "three"] {
        // With its memory, the writer would go on in the copy.
        sandbox.snapshot_files(&bed.name(round)).await?;
        let copy = bed.create(from(bed, round)).await?;
        let gap = copy.sh("echo $(($(wc -c </a) - $(wc -c </z)))").await?;
        ensure!(gap == "0" || gap == "1", "the files are {gap} lines apart");
    }
    let size = sandbox.stat("/z").await?.size;
    sandbox.until(&format!("[ $(wc -c </z) -gt {size} ]")).await
}

async fn a_snapshot_leaves_each_state_as_it_was(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().detached()).await?;
    sandbox.write("/file", "kept").await?;
    for state in [State::Running, State::Paused, State::Stopped] {
        match state {
            State::Paused => sandbox.pause().await?,
            State::Stopped => sandbox.stop().await?,
            _ => {}
        }
        same(restored(bed, &sandbox, state.name()).await?.read("/file").await?, b"kept")?;
        same(sandbox.inspect().await?.state, state)?;
    }
    Ok(())
}

async fn commands_wait_for_a_snapshot(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    sandbox.write("/big", vec![1; bed.scaled(40 * MIB) as usize]).await?;
    let (name, done) = (bed.name("busy"), std::cell::Cell::new(false));
    let saving = async { Ok(sandbox.snapshot(&name).await.map(|_| done.set(true))?) };
    let working = async {
        while !done.get() {
            same(sandbox.exec_with_input(["cat"], "fed").await?.stdout_text(), "fed")?;
            same(sandbox.inspect().await?.state, State::Running)?;
        }
        Ok(())
    };
    try_join(saving, working).await.map(drop)
}

async fn snapshots_of_snapshots_keep_everything_and_stay_shallow(bed: &Bed) -> Checked {
    let mut sandbox = bed.sandbox().await?;
    sandbox.sh("mkdir /dir; rm /etc/protocols").await?;
    for round in 1..=20 {
        sandbox.sh(&format!("echo line >>/log; rm -f /dir/*; touch /dir/{round}")).await?;
        sandbox = restored(bed, &sandbox, &round.to_string()).await?;
        same(sandbox.sh("echo $(wc -l </log) $(ls /dir)").await?, format!("{round} {round}"))?;
    }
    sandbox.denies(&["[ -e /etc/protocols ]"]).await?;
    let layers = bed.client().images().inspect(&bed.name("20")).await?.layers;
    ensure!(layers < 20, "it has {layers} layers");
    Ok(())
}

async fn a_snapshot_of_a_directory_needs_it_no_more(bed: &Bed) -> Checked {
    bed.file("root/dir/kept", "old", 0o644)?;
    bed.file("root/dir/deleted", "", 0o644)?;
    let sandbox = bed.create(bed.spec().rootfs(bed.path("root"))).await?;
    sandbox.write("/dir/added", "new").await?;
    sandbox.remove("/dir/deleted").await?;
    ensure!(!sandbox.snapshot(&bed.name("whole")).await?.tied_to_host, "it is tied");
    sandbox.destroy().await?;
    std::fs::remove_dir_all(bed.path("root"))?;
    let copy = bed.create(from(bed, "whole")).await?;
    same(copy.list("/dir").await?.len(), 2)?;
    same([copy.read("/dir/kept").await?, copy.read("/dir/added").await?], [b"old", b"new"])?;
    refused(copy.stat("/usr").await, ErrorKind::NotFound).map(drop)
}

async fn a_snapshot_keeps_what_a_mount_covers_and_no_mount_point(bed: &Bed) -> Checked {
    bed.file("root/covered/file", "below", 0o644)?;
    std::os::unix::fs::symlink("covered", bed.path("root/link"))?;
    let spec = bed.spec().rootfs(bed.path("root"));
    let covering = spec.clone().mount(bed.dir("dir")?, "/covered", MountMode::ReadOnly);
    let linked = spec.mount(bed.file("tool", "", 0o755)?, "/link/tool", MountMode::ReadOnly);
    for (word, spec) in [("covering", covering), ("linked", linked)] {
        let copy = restored(bed, &bed.create(spec).await?, word).await?;
        same(
            (copy.list("/covered").await?.len(), copy.read("/covered/file").await?),
            (1, b"below".to_vec()),
        )?;
    }
    Ok(())
}

async fn a_snapshot_reads_a_disk_of_fixed_size(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().disk(32 * MIB).detached()).await?;
    sandbox.write("/file", "on its disk").await?;
    same(restored(bed, &sandbox, "running").await?.sh("cat /file").await?, "on its disk")?;
    sandbox.stop().await?;
    same(restored(bed, &sandbox, "stopped").await?.sh("cat /file").await?, "on its disk")?;
    sandbox.start().await?;
    same(sandbox.fork(1).await?[0].sh("cat /file").await?, "on its disk")
}

async fn a_name_that_a_layer_cannot_hold_is_refused(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    sandbox.write("/etc/.wh.passwd", "").await?;
    let error = refused(sandbox.snapshot(&bed.name("odd")).await, ErrorKind::InvalidInput)?;
    ensure!(error.to_string().contains("/etc/.wh.passwd"), "it is not named: {error}");
    refused(bed.create(from(bed, "odd")).await, ErrorKind::NotFound)?;
    for bad in ["", "Upper", "host", "../up", "a b"] {
        refused(sandbox.snapshot(bad).await, ErrorKind::InvalidInput)?;
    }
    same(sandbox.sh("echo thawed").await?, "thawed")
}

async fn a_snapshot_outlives_the_reuse_of_its_name(bed: &Bed) -> Checked {
    let (sandbox, name) = (bed.sandbox().await?, bed.name("again"));
    sandbox.write("/file", bed.mark().to_owned()).await?;
    let old = sandbox.snapshot(&name).await?.id;
    sandbox.write("/file", "new").await?;
    same(restored(bed, &sandbox, "again").await?.sh("cat /file").await?, "new")?;
    bed.client().prune(Prune::default()).await?;
    same(
        bed.create(bed.spec().from_snapshot(old.short())).await?.sh("cat /file").await?,
        bed.mark(),
    )?;
    Ok(bed.client().images().remove(old.short()).await?)
}

async fn an_image_in_use_outlives_its_name(bed: &Bed) -> Checked {
    let source = bed.sandbox().await?;
    source.write("/file", bed.mark().to_owned()).await?;
    source.snapshot(&bed.name("used")).await?;
    let sandbox = bed.create(from(bed, "used").detached()).await?;
    bed.client().images().remove(&bed.name("used")).await?;
    same(sandbox.sh("cat /file").await?, bed.mark())?;
    sandbox.stop().await?;
    bed.client().prune(Prune::default()).await?;
    sandbox.start().await?;
    same(restored(bed, &sandbox, "next").await?.sh("cat /file").await?, bed.mark())
}

async fn forks_start_alike_and_go_their_own_ways(bed: &Bed) -> Checked {
    let parent = bed.create(bed.spec().name(bed.mark()).env("A", "b")).await?;
    parent.sh("echo parent >/log").await?;
    let children = parent.fork(4).await?;
    let mut identities = BTreeSet::new();
    for sandbox in children.iter().chain([&parent]) {
        let id = sandbox.id();
        same(
            sandbox.sh(&format!("echo {id} >>/log; echo $A $(cat /log)")).await?,
            format!("b parent {id}"),
        )?;
        identities.extend([id.to_string(), sandbox.sh("od -An -N16 -tx8 /dev/urandom").await?]);
    }
    same(identities.len(), 10)?;
    parent.destroy().await?;
    same(children[3].fork(1).await?[0].sh("wc -l </log").await?, "2")
}

async fn forks_get_the_changes_to_a_cow_mount(bed: &Bed) -> Checked {
    for name in ["edited", "deleted", "emptied/old", "same"] {
        bed.file(&format!("project/{name}"), "host\n", 0o644)?;
    }
    let spec = bed.spec().mount(bed.path("project"), "/tree", MountMode::CopyOnWrite).user("1234");
    let parent = bed.create(spec).await?;
    parent
        .sh("cd /tree; echo more >>edited; rm -r deleted emptied; mkdir emptied; touch emptied/new")
        .await?;
    let child = parent.fork(1).await?.remove(0);
    let listing = "cd /tree; find . -printf '%p %m %U\\n' -type f -exec cksum {} + | sort";
    same(child.sh(listing).await?, parent.sh(listing).await?)?;
    child.sh("rm /tree/edited").await?;
    same(parent.sh("cat /tree/edited").await?, "host\nmore")?;
    same(bed.names("project")?, "deleted edited emptied same")
}

async fn forks_leave_a_streaming_command_alone(bed: &Bed) -> Checked {
    let parent = bed.sandbox().await?;
    let script = "echo ready; until [ -e /stop ]; do echo tick; sleep 0.01; done";
    let mut stream = parent.launch(Command::shell(script)).await?;
    for _ in 0..3 {
        same(parent.fork(1).await?[0].sh("echo child").await?, "child")?;
        read_until(&mut stream, "tick").await?;
    }
    parent.sh("touch /stop").await?;
    same(stream.wait().await?.outcome, Outcome::Exited(0))
}

async fn a_fork_that_would_share_writes_is_refused(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().mount(bed.dir("rw")?, "/rw", MountMode::ReadWrite)).await?;
    refused(sandbox.fork(2).await, ErrorKind::Unsupported)?;
    refused(sandbox.fork(0).await, ErrorKind::InvalidInput)?;
    same(bed.living().await?.len(), 1)
}

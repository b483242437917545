//! Operations on single files and directories.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use futures_util::future::{Either, select};
use futures_util::{StreamExt, TryStreamExt, stream};
use pinfold::ErrorKind::{Conflict, InvalidInput, Io, NotFound, PermissionDenied};
use pinfold::{Bytes, Change, ChangeKind, Command, Error, FileKind, MountMode, Stream};

use super::noise;
use crate::{Bed, Case, Checked, Probe, Stop, cases, ensure, eventually, refused, same};

pub(super) const CASES: &[Case] = cases![
    content_of_any_size_round_trips,
    write_makes_parents_and_keeps_mode_and_links,
    interrupted_write_keeps_the_old_file,
    stat_and_list_describe_without_following,
    directories_are_made_and_removed,
    errors_have_the_right_kind,
    names_need_not_be_text,
    copy_keeps_modes_and_links,
    rename_crosses_mounts[MountRw],
    failed_rename_across_mounts_loses_nothing[MountRw],
    special_files_do_not_hang,
    links_resolve_in_the_sandboxes_view,
    operations_act_as_the_sandboxes_user[ManyUsers],
    watch_reports_changes_in_new_directories[Watch],
    watch_stays_shallow_unless_told[Watch],
    write_abandoned_during_a_pause_is_all_or_nothing[Detach, Pause],
];

async fn content_of_any_size_round_trips(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    for len in [0, 131_073, bed.scaled(70_000_000), 1] {
        let bytes = noise(len);
        sandbox.write("/tmp/file", bytes.clone()).await?;
        same(sandbox.sh("wc -c </tmp/file").await?, len.to_string())?;
        ensure!(sandbox.read("/tmp/file").await? == bytes, "a file of {len} bytes changed");
    }
    Ok(())
}

async fn write_makes_parents_and_keeps_mode_and_links(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().workdir("/project")).await?;
    sandbox.write("a/b/file", "old").await?;
    sandbox.sh("chmod 775 a/b/file; ln -s a/b/file link; ln -s a/new dangling").await?;
    sandbox.write("link", "new").await?;
    sandbox.write("dangling", "er").await?;
    let script =
        "[ -L link -a -L dangling ]; stat -c %a a/b/file a/new; cat /project/a/b/file a/new";
    same(sandbox.sh(script).await?, "775\n644\nnewer")
}

async fn interrupted_write_keeps_the_old_file(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().workdir("/project")).await?;
    sandbox.write("file", "old").await?;
    // More than the link buffers, so the write is well under way when the content ends.
    let start = || stream::iter([Ok(Bytes::from(vec![0; 4 << 20]))]);
    for path in ["file", "new"] {
        let failing = start().chain(stream::iter([Err(Error::new(Io, "the source broke"))]));
        refused(sandbox.write_stream(path, Box::pin(failing)).await, Io)?;

        let (stall, stalled) = tokio::sync::oneshot::channel();
        let stalling = start().chain(stream::once(async {
            let _ = stall.send(());
            std::future::pending().await
        }));
        drop(select(Box::pin(sandbox.write_stream(path, Box::pin(stalling))), stalled).await);
    }
    // A write that wrongly went ahead would need a moment to do so.
    sandbox.until("sleep 0.3; [ \"$(ls -A)\" = file ]").await?;
    same(sandbox.read("file").await?, b"old")
}

async fn stat_and_list_describe_without_following(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().workdir("/project")).await?;
    let script = "printf 12345 >.file; chmod 640 .file; touch -d @1000000000 .file
        ln -s .file link; mkfifo pipe; mkdir dir; cd dir; touch $(seq 3000)";
    sandbox.sh(script).await?;
    let file = sandbox.stat(".file").await?;
    same((file.size, file.mode, file.modified_ms), (5, 0o640, 1_000_000_000_000))?;
    let link = sandbox.stat("/project/link").await?;
    same(link.target.as_deref(), Some(OsStr::new(".file")))?;
    let entries = sandbox.list(".").await?;
    let kinds = [FileKind::File, FileKind::Directory, FileKind::Symlink, FileKind::Other];
    same(entries.iter().map(|entry| entry.kind).collect::<Vec<_>>(), kinds)?;
    same((&entries[0], &entries[2]), (&file, &link))?;
    same(sandbox.list("dir").await?.len(), 3000)
}

async fn directories_are_made_and_removed(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().workdir("/project")).await?;
    for path in ["a/b/c", "a/b/c", "kept/inner"] {
        sandbox.make_dir(path).await?;
    }
    sandbox.sh("ln -s /project/kept a/b/link; ln -s kept link").await?;
    refused(sandbox.remove("a").await, Conflict)?;
    sandbox.remove("a/b/c").await?;
    sandbox.remove_all("a").await?;
    sandbox.remove_all("link").await?;
    same(sandbox.sh("find .").await?, ".\n./kept\n./kept/inner")
}

async fn errors_have_the_right_kind(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().workdir("/project")).await?;
    sandbox.sh("touch file; mkdir dir").await?;
    let error = refused(sandbox.read("missing").await, NotFound)?;
    ensure!(error.to_string().contains("missing"), "the path is not named: {error}");
    refused(sandbox.stat("missing").await, NotFound)?;
    refused(sandbox.list("missing").await, NotFound)?;
    refused(sandbox.remove_all("missing").await, NotFound)?;
    refused(sandbox.rename("missing", "new/name").await, NotFound)?;
    refused(sandbox.copy("missing", "new/name").await, NotFound)?;
    refused(sandbox.read("dir").await, InvalidInput)?;
    refused(sandbox.list("file").await, InvalidInput)?;
    refused(sandbox.write("dir", "x").await, InvalidInput)?;
    refused(sandbox.write("file/below", "x").await, InvalidInput)?;
    refused(sandbox.write("nul\0", "x").await, InvalidInput)?;
    refused(sandbox.copy("dir", "dir/below/it").await, InvalidInput)?;
    refused(sandbox.rename("dir", "dir/below/it").await, InvalidInput)?;
    refused(sandbox.make_dir("file").await, Conflict)?;
    same(sandbox.sh("find . | sort").await?, ".\n./dir\n./file")
}

async fn names_need_not_be_text(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().workdir("/project")).await?;
    let longest = [b'n'; 255];
    for name in [&b"\xff\xfe"[..], b"-rf", b"a b\n'$(c)'*", &longest] {
        let name = Path::new(OsStr::from_bytes(name));
        sandbox.write(name, "first").await?;
        sandbox.write(name, "content").await?;
        same(sandbox.list(".").await?.first().map(|entry| &*entry.name), Some(name))?;
        sandbox.copy("/project", "/tmp/copy").await?;
        sandbox.rename(name, "plain").await?;
        sandbox.remove("plain").await?;
        same(sandbox.read(Path::new("/tmp/copy").join(name)).await?, b"content")?;
    }
    Ok(())
}

const TREE: &str = "mkdir -p tree/empty; echo text >tree/file; chmod 600 tree/file
    echo true >tree/run; chmod 775 tree/run; ln -s file tree/link";

fn describe(dir: &str) -> String {
    format!("cd {dir}; stat -c '%N %A' *; cat link")
}

async fn copy_keeps_modes_and_links(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().workdir("/project")).await?;
    sandbox.sh(TREE).await?;
    sandbox.copy("tree", "new/copy").await?;
    same(sandbox.sh(&describe("new/copy")).await?, sandbox.sh(&describe("tree")).await?)?;
    sandbox.copy("tree/run", "tree/file").await?;
    same(sandbox.sh("cat tree/file new/copy/file").await?, "true\ntext")
}

async fn rename_crosses_mounts(bed: &Bed) -> Checked {
    let spec = bed.spec().workdir("/project").mount(bed.dir("rw")?, "/rw", MountMode::ReadWrite);
    let sandbox = bed.create(spec).await?;
    sandbox.sh(&format!("{TREE}; echo new >file; echo old >/rw/file; ln -s nowhere link")).await?;
    let before = sandbox.sh(&describe("tree")).await?;
    for name in ["tree", "file", "link"] {
        sandbox.rename(name, Path::new("/rw").join(name)).await?;
    }
    same(sandbox.sh(&describe("/rw/tree")).await?, before)?;
    same(sandbox.sh("ls -A; cat /rw/file; readlink /rw/link").await?, "new\nnowhere")
}

async fn failed_rename_across_mounts_loses_nothing(bed: &Bed) -> Checked {
    let spec = bed.spec().workdir("/project").mount(bed.dir("rw")?, "/rw", MountMode::ReadWrite);
    let sandbox = bed.create(spec).await?;
    sandbox.sh("mkdir dir /rw/full; touch dir/a /rw/full/b /rw/file; mkfifo dir/pipe").await?;
    refused(sandbox.rename("dir", "/rw/full").await, Conflict)?;
    refused(sandbox.rename("dir", "/rw/file").await, InvalidInput)?;
    refused(sandbox.rename("dir/a", "/rw/full").await, InvalidInput)?;
    // What cannot be copied must not be removed.
    let place = if sandbox.rename("dir", "/rw/dir").await.is_ok() { "/rw/dir" } else { "dir" };
    sandbox.sh(&format!("[ -f {place}/a -a -p {place}/pipe -a -f /rw/full/b ]")).await.map(drop)
}

async fn special_files_do_not_hang(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    sandbox.sh("mkfifo /tmp/pipe").await?;
    // Whether these succeed is the provider's choice.
    let _ = sandbox.read("/tmp/pipe").await;
    let _ = sandbox.write("/tmp/pipe", "unread").await;
    sandbox.write("/dev/null", "discarded").await?;
    sandbox.read_stream("/dev/zero").await?.try_next().await?;
    sandbox.sh("[ -c /dev/null -a -p /tmp/pipe ]").await.map(drop)
}

async fn links_resolve_in_the_sandboxes_view(bed: &Bed) -> Checked {
    let (sandbox, secret) = (bed.sandbox().await?, bed.file("secret", "host", 0o666)?);
    let climbing = format!("/../../../../..{}", secret.display());
    sandbox.text(Command::from(["ln", "-s", &climbing, "/tmp/link"])).await?;
    refused(sandbox.read("/tmp/link").await, NotFound)?;
    refused(sandbox.read(&climbing).await, NotFound)?;
    sandbox.write("/tmp/link", "sandbox").await?;
    same(sandbox.read(&secret).await?, b"sandbox")?;
    same(std::fs::read(&secret)?, b"host")
}

async fn operations_act_as_the_sandboxes_user(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().user("1234:99").workdir("/project")).await?;
    let script = "mkdir -m 700 closed; echo root >roots; echo root >secret; chmod 600 secret";
    sandbox.text(Command::shell(script).user("0")).await?;
    sandbox.write("dir/file", "x").await?;
    sandbox.copy("roots", "copy").await?;
    same(sandbox.sh("stat -c %u:%g dir dir/file copy | uniq").await?, "1234:99")?;
    refused(sandbox.read("secret").await, PermissionDenied)?;
    refused(sandbox.copy("secret", "stolen").await, PermissionDenied)?;
    refused(sandbox.write("roots", "x").await, PermissionDenied)?;
    refused(sandbox.list("closed").await, PermissionDenied)?;
    refused(sandbox.make_dir("/etc/mine").await, PermissionDenied)?;
    refused(sandbox.remove("/etc/passwd").await, PermissionDenied).map(drop)
}

/// Reads changes up to this one, and returns those before it.
async fn until(changes: &mut Stream<Change>, kind: ChangeKind, path: &str) -> Checked<Vec<Change>> {
    let mut earlier = Vec::new();
    while let Some(change) = changes.try_next().await? {
        if change == (Change { kind, path: path.into() }) {
            return Ok(earlier);
        }
        earlier.push(change);
    }
    Err(Stop::failed(format!("the watch ended before `{path}` was {kind}: {earlier:?}")))
}

async fn watch_reports_changes_in_new_directories(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().workdir("/project")).await?;
    refused(sandbox.watch("missing", true).await, NotFound)?;
    let mut changes = sandbox.watch(".", true).await?;
    for (script, kind, path) in [
        ("mkdir -p a/b; touch a/b/file", ChangeKind::Created, "a/b/file"),
        ("echo more >>a/b/file", ChangeKind::Modified, "a/b/file"),
        ("mv a moved", ChangeKind::Created, "moved/b/file"),
        ("rm moved/b/file", ChangeKind::Removed, "moved/b/file"),
    ] {
        sandbox.sh(script).await?;
        until(&mut changes, kind, path).await?;
    }
    Ok(())
}

async fn watch_stays_shallow_unless_told(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().workdir("/project")).await?;
    sandbox.make_dir("dir").await?;
    let mut changes = sandbox.watch("/project", false).await?;
    sandbox.sh("touch dir/deep shallow").await?;
    same(until(&mut changes, ChangeKind::Created, "shallow").await?, [])
}

async fn write_abandoned_during_a_pause_is_all_or_nothing(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().detached().workdir("/project")).await?;
    // More than a 1 MiB pipe holds, by less than the link's window: the end arrives, and some waits.
    let content = Bytes::from(noise(1_300_000));
    sandbox.write("file", "old").await?;
    let host = bed.client().find(sandbox.id().as_str()).await?;
    let host = host.ok_or_else(|| Stop::failed("the sandbox is not found"))?;
    let (go, gate) = tokio::sync::oneshot::channel();
    let (end, ended) = tokio::sync::oneshot::channel();
    let rest = content.slice(1..);
    let source = stream::iter([Ok(content.slice(..1))])
        .chain(stream::once(async { gate.await.map_or(Ok(Bytes::new()), |()| Ok(rest)) }))
        .chain(stream::once(async { end.send(()) }).filter_map(async |_| None));
    let steps = async {
        eventually("the write to begin", async || Ok(sandbox.stats().await?.pids > 0)).await?;
        sandbox.pause().await?;
        let _ = go.send(());
        // With smaller buffers the end is never sent, and the same must hold.
        let _ = tokio::time::timeout(Duration::from_secs(10), ended).await;
        // The answer shows that all before it has arrived.
        host.stats().await?;
        Checked::Ok(())
    };
    match select(Box::pin(host.write_stream("file", Box::pin(source))), Box::pin(steps)).await {
        Either::Left((early, _)) => return Err(Stop::failed(format!("it ended with {early:?}"))),
        Either::Right((paused, _)) => paused?,
    }
    drop(host);
    // Nothing tells when the sandbox has noticed. Too short a wait only makes the case easier.
    tokio::time::sleep(Duration::from_millis(200)).await;
    sandbox.resume().await?;
    eventually("the write to end", async || Ok(sandbox.stats().await?.pids == 0)).await?;
    let found = sandbox.read("file").await?;
    ensure!(found[..] == *b"old" || found[..] == content[..], "it has {} bytes", found.len());
    same(sandbox.sh("ls -A").await?, "file")
}

//! OCI images, made up layer by layer.

use std::io::Cursor;

use pinfold::{Command, ErrorKind, Outcome, Spec, TerminalSize};
use pinfold_image::{digest_of, oci};
use pinfold_tree::tar::{self, Kind, Member};
use serde_json::{Value, json};

use super::images::busybox;
use crate::{Bed, Case, Checked, Probe, cases, ensure, refused, same};

pub(super) const CASES: &[Case] = cases![
    an_images_settings_hold_everywhere_and_yield_in_order[OciImage, Terminal, Pause, Stop, Snapshot],
    whiteouts_opaque_directories_and_hard_links_stack_up[OciImage],
    modes_survive_and_the_image_can_be_deleted[OciImage],
    owners_and_set_id_bits_survive[OciImage, ManyUsers],
    file_capabilities_take_effect[OciImage, ManyUsers, SetId],
    an_image_of_one_static_binary_works[OciImage],
    an_images_links_do_not_lead_to_the_host[OciImage, MountRo],
    the_deepest_image_starts_and_its_snapshot_is_shallower[OciImage, Snapshot],
    a_hostile_layer_never_gets_a_name[OciImage],
];

type Entry = (Member, Vec<u8>);

fn file(path: &str, mode: u32, content: impl Into<Vec<u8>>) -> Entry {
    let content = content.into();
    (Member::new(path, Kind::File(content.len() as u64), mode), content)
}

fn other(path: &str, mode: u32, kind: Kind) -> Entry {
    (Member::new(path, kind, mode), Vec::new())
}

fn owned((member, content): Entry, id: u32) -> Entry {
    (Member { uid: id, gid: id, ..member }, content)
}

fn archive(entries: &[Entry]) -> Checked<Vec<u8>> {
    let mut bytes = Vec::new();
    for (member, content) in entries {
        tar::write_header(&mut bytes, member)?;
        bytes.extend(content);
        tar::write_padding(&mut bytes, content.len() as u64)?;
    }
    tar::write_end(&mut bytes)?;
    Ok(bytes)
}

/// A layer with a shell and its tools.
fn tools() -> Checked<Vec<Entry>> {
    let names = ["sh", "cat", "find", "id", "ls", "sort", "stat", "touch", "wc"];
    let links =
        names.map(|name| other(&format!("bin/{name}"), 0o777, Kind::Symlink("busybox".into())));
    Ok([file("bin/busybox", 0o755, busybox()?)].into_iter().chain(links).collect())
}

/// Loads an image, and returns the spec of a sandbox on it.
async fn load(bed: &Bed, settings: Value, layers: &[Vec<Entry>]) -> Checked<pinfold::Result<Spec>> {
    let layers = layers.iter().map(|layer| archive(layer)).collect::<Checked<Vec<_>>>()?;
    let (diff_ids, names): (Vec<_>, Vec<_>) = layers
        .iter()
        .enumerate()
        .map(|(index, layer)| (digest_of(layer), format!("{index}.tar")))
        .unzip();
    let rootfs = json!({ "type": "layers", "diff_ids": diff_ids });
    let config = json!({ "architecture": oci::architecture(), "os": "linux", "config": settings, "rootfs": rootfs });
    let manifest = json!([{ "Config": "config", "Layers": names }]);
    let mut files: Vec<_> =
        names.iter().zip(layers).map(|(name, layer)| file(name, 0o644, layer)).collect();
    files.extend(
        [("config", config), ("manifest.json", manifest)]
            .map(|(name, it)| file(name, 0o644, it.to_string())),
    );
    let name = bed.name("image");
    let loaded = bed.client().images().load_from(Cursor::new(archive(&files)?), Some(&name)).await;
    Ok(loaded.map(|_| bed.spec().image(name)))
}

async fn an_images_settings_hold_everywhere_and_yield_in_order(bed: &Bed) -> Checked {
    let report = "#!/bin/sh\necho $(id -u) $HOME $PWD $A $B $C";
    let accounts = "root:x:0:0::/root:/bin/sh\napp:x:1234:1234::/home/app:/bin/sh\n";
    let own = vec![
        file("etc/passwd", 0o644, accounts),
        file("opt/report", 0o755, report),
        file("srv/a", 0o644, ""),
    ];
    let env = ["PATH=/opt:/bin", "A=image", "B=image", "C=image"];
    let settings = json!({ "User": "app", "WorkingDir": "/srv", "Env": env, "Entrypoint": ["echo"], "Cmd": ["hi"] });
    let spec = load(bed, settings, &[tools()?, own]).await??;
    let sandbox =
        bed.create(spec.clone().env("B", "sandbox").env("C", "sandbox").detached()).await?;
    let (report, expected) =
        (Command::new("report").env("C", "command"), "1234 /home/app /srv image sandbox command");
    same(sandbox.text(report.clone()).await?, expected)?;
    same(sandbox.text(report.clone().terminal(TerminalSize::default())).await?, expected)?;
    sandbox.pause().await?;
    sandbox.resume().await?;
    same(sandbox.text(report.clone()).await?, expected)?;
    sandbox.stop().await?;
    sandbox.start().await?;
    same(sandbox.text(report.clone()).await?, expected)?;
    same(sandbox.fork(1).await?[0].text(report.clone()).await?, expected)?;
    same(sandbox.default_command().await?, Command::from(["echo", "hi"]))?;

    let other = bed.create(spec.clone().user("root").workdir("/opt")).await?;
    same(other.text(report.clone()).await?, "0 /root /opt image image command")?;
    same(other.text(report.workdir("/bin")).await?, "0 /root /bin image image command")?;
    refused(bed.create(spec.user("nobody")).await, ErrorKind::InvalidInput).map(drop)
}

async fn whiteouts_opaque_directories_and_hard_links_stack_up(bed: &Bed) -> Checked {
    let plain = |path| file(path, 0o644, path);
    let link = |path, target: &str| other(path, 0o644, Kind::HardLink(target.into()));
    let lower = [
        "t/gone",
        "t/tree/in/file",
        "t/opaque/old",
        "t/again/old",
        "t/kept",
        "t/shared",
        "t/was-file",
    ];
    let upper = vec![
        plain("t/.wh.gone"),
        plain("t/.wh.tree"),
        plain("t/opaque/before"),
        plain("t/opaque/.wh..wh..opq"),
        plain("t/opaque/new"),
        plain("t/.wh.again"),
        plain("t/again/new"),
        other("t/was-file", 0o755, Kind::Directory),
        link("t/across", "t/shared"),
        link("t/across-too", "t/across"),
        plain("t/first"),
        link("t/second", "./t/first"),
    ];
    let spec = load(bed, json!({}), &[tools()?, lower.map(plain).into(), upper]).await??;
    let sandbox = bed.create(spec.workdir("/t")).await?;
    let files = "./across 3 ./across-too 3 ./again/new 1 ./first 2 ./kept 1 ./opaque/before 1 ./opaque/new 1 ./second 2 ./shared 3";
    same(sandbox.sh("echo $(stat -c '%n %h' $(find . ! -type d | sort))").await?, files)?;
    same(
        sandbox.sh("echo $(find . -type d | sort); cat across").await?,
        ". ./again ./opaque ./was-file\nt/shared",
    )
}

async fn modes_survive_and_the_image_can_be_deleted(bed: &Bed) -> Checked {
    let dir = |path, mode| other(path, mode, Kind::Directory);
    let lower = vec![
        dir("sealed", 0o555),
        file("sealed/a", 0o4755, bed.mark()),
        dir("shut", 0),
        file("shut/a", 0, ""),
    ];
    // The upper layer does not describe the directory that it writes into.
    let spec =
        load(bed, json!({}), &[tools()?, lower, vec![file("sealed/b", 0o400, "")]]).await??;
    let sandbox = bed.create(spec).await?;
    same(
        sandbox.sh("echo $(stat -c %a /sealed /sealed/* /shut /shut/*)").await?,
        "555 4755 400 0 0",
    )?;
    sandbox.destroy().await?;
    bed.client().images().remove(&bed.name("image")).await?;
    refused(bed.client().images().inspect(&bed.name("image")).await, ErrorKind::NotFound).map(drop)
}

async fn owners_and_set_id_bits_survive(bed: &Bed) -> Checked {
    let layer = vec![
        owned(other("home", 0o700, Kind::Directory), 1234),
        owned(file("home/theirs", 0o6750, ""), 1234),
        owned(file("far", 0o4755, ""), 3_000_000),
    ];
    let spec = load(bed, json!({ "User": "1234:1234" }), &[tools()?, layer]).await??;
    let mounted = spec.clone().mount(bed.dir("m")?, "/m", pinfold::MountMode::ReadWrite);
    for spec in [spec, mounted] {
        let sandbox = bed.create(spec).await?;
        let owners = "echo $(stat -c %u:%g:%a /bin/busybox /home /home/theirs /far)";
        same(sandbox.sh(owners).await?, "0:0:755 1234:1234:700 1234:1234:6750 65534:65534:755")?;
        sandbox.denies(&["touch /bin/x", "touch /home/x; busybox chown 7 /home/x"]).await?;
    }
    Ok(())
}

async fn file_capabilities_take_effect(bed: &Bed) -> Checked {
    let mut able = file("able/chown", 0o755, busybox()?);
    // Version 2, effective, with CAP_CHOWN.
    let capability = [0x0200_0001u32, 1, 0, 0, 0].map(u32::to_le_bytes).concat();
    able.0.xattrs.push((b"security.capability".into(), capability));
    let layer = vec![able, owned(other("home", 0o700, Kind::Directory), 1234)];
    let spec = load(bed, json!({ "User": "1234:1234" }), &[tools()?, layer]).await??;
    let sandbox = bed.create(spec).await?;
    same(sandbox.sh("touch /home/x; /able/chown 7 /home/x; stat -c %u /home/x").await?, "7")
}

async fn an_image_of_one_static_binary_works(bed: &Bed) -> Checked {
    let spec = load(bed, Value::Null, &[vec![file("busybox", 0o755, busybox()?)]]).await??;
    let sandbox = bed.create(spec).await?;
    sandbox.write("/data/file", "content").await?;
    same(sandbox.text(["/busybox", "cat", "data/file"].into()).await?, "content")?;
    let outcome = sandbox.exec(["bash"]).await?.outcome;
    ensure!(
        matches!(&outcome, Outcome::FailedToStart(e) if e.to_string().contains("bash")),
        "{outcome:?}"
    );
    refused(sandbox.default_command().await, ErrorKind::InvalidInput).map(drop)
}

async fn an_images_links_do_not_lead_to_the_host(bed: &Bed) -> Checked {
    let outside = bed.dir("outside")?;
    bed.file("outside/passwd", "spy:x:7:7::/:/bin/sh\n", 0o644)?;
    let links = ["dev", "etc", "proc", "sys", "tmp", "usr", "mnt"]
        .map(|name| other(name, 0o777, Kind::Symlink(outside.clone())));
    for on_host in ["false", "true"] {
        let settings = json!({ "Labels": { "pinfold.on-host": on_host } });
        let mut spec = load(bed, settings, &[links.to_vec()]).await??;
        if on_host == "true" {
            refused(bed.create(spec.clone()).await, ErrorKind::PermissionDenied)?;
            spec = spec.from_snapshot(bed.name("image"));
        }
        refused(bed.create(spec.clone().user("spy")).await, ErrorKind::InvalidInput)?;
        let sandbox = bed.create(spec.clone()).await?;
        sandbox.write("/tmp/file", "x").await?;
        refused(sandbox.read("/mnt/passwd").await, ErrorKind::NotFound)?;
        let _ = bed
            .create(spec.mount(bed.dir("source")?, "/mnt/point", pinfold::MountMode::ReadOnly))
            .await;
        same(bed.names("outside")?, "passwd")?;
    }
    Ok(())
}

async fn the_deepest_image_starts_and_its_snapshot_is_shallower(bed: &Bed) -> Checked {
    let step = |number: usize| {
        vec![file(&format!("steps/{number}"), 0o644, ""), file("last", 0o644, number.to_string())]
    };
    let mut layers: Vec<_> = [tools()?].into_iter().chain((1..=128).map(step)).collect();
    refused(load(bed, json!({}), &layers).await?, ErrorKind::LimitReached)?;
    layers.pop();
    let sandbox = bed.create(load(bed, json!({}), &layers).await??).await?;
    let count = "echo $(cat /last) $(ls /steps | wc -l)";
    same(sandbox.sh(&format!("touch /steps/own; {count}")).await?, "127 128")?;
    same(sandbox.snapshot(&bed.name("saved")).await?.layers, 65)?;
    same(bed.create(bed.spec().from_snapshot(bed.name("saved"))).await?.sh(count).await?, "127 128")
}

async fn a_hostile_layer_never_gets_a_name(bed: &Bed) -> Checked {
    let secret = bed.file("outside/secret", "secret", 0o644)?;
    let through = other("a", 0o777, Kind::Symlink(bed.path("outside")));
    for layer in [
        vec![file("../../escaped", 0o644, "")],
        vec![through, file("a/secret", 0o644, "")],
        vec![other("link", 0o644, Kind::HardLink(secret.clone()))],
    ] {
        ensure!(load(bed, json!({}), &[layer]).await?.is_err(), "it was taken in");
        refused(bed.client().images().inspect(&bed.name("image")).await, ErrorKind::NotFound)?;
    }
    same(std::fs::read(secret)?, b"secret")
}

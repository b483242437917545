//! Layers made by hand must unpack to the same tree.

use std::fs;

use pinfold_tree::tar::{self, Kind, Member};
use serde_json::json;

use crate::pair::Pair;

/// Prints the file capability of each argument, which busybox cannot.
const GETCAP: &str = r#"#include <stdio.h>
#include <sys/xattr.h>
int main(int count, char **paths) {
    while (*++paths) {
        unsigned words[6] = {0};
        getxattr(*paths, "security.capability", words, sizeof words);
        printf("%s %x %x\n", *paths, words[0] & 1, words[1]);
    }
}"#;

/// `cap_net_bind_service=ep`.
const CAPABILITY: [u8; 20] = [1, 0, 0, 2, 0, 4, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

type Entry = (Member, Vec<u8>);

fn file(path: &str, mode: u32, content: impl Into<Vec<u8>>) -> Entry {
    let content = content.into();
    (Member::new(path, Kind::File(content.len() as u64), mode), content)
}

fn other(path: &str, kind: Kind, mode: u32) -> Entry {
    (Member::new(path, kind, mode), Vec::new())
}

fn directory(path: &str, mode: u32) -> Entry {
    other(path, Kind::Directory, mode)
}

fn link(path: &str, first: &str) -> Entry {
    other(path, Kind::HardLink(first.into()), 0o644)
}

fn owned((member, content): Entry, uid: u32, gid: u32) -> Entry {
    (Member { uid, gid, ..member }, content)
}

fn archive(entries: Vec<Entry>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (member, content) in entries {
        tar::write_header(&mut bytes, &member).unwrap();
        bytes.extend(&content);
        tar::write_padding(&mut bytes, content.len() as u64).unwrap();
    }
    tar::write_end(&mut bytes).unwrap();
    bytes
}

/// Writes the archive `image`, of busybox and then `layers`.
fn write_image(pair: &Pair, layers: Vec<Vec<Entry>>) {
    let busybox = file("bin/busybox", 0o755, fs::read("/bin/busybox").unwrap());
    let base =
        vec![directory("bin", 0o755), busybox, directory("etc", 0o755), directory("tmp", 0o1777)];
    let (mut names, mut ids) = (Vec::new(), Vec::new());
    for (index, layer) in [base].into_iter().chain(layers).enumerate() {
        let name = format!("{index}.tar");
        pair.bed.write(&name, archive(layer));
        ids.push(format!("sha256:{:.64}", pair.bed.script(&format!("sha256sum {name}")).ok()));
        names.push(name);
    }
    let architecture = pair.docker("version -f '{{.Server.Arch}}'");
    let rootfs = json!({ "type": "layers", "diff_ids": ids });
    let config =
        json!({ "architecture": architecture, "os": "linux", "config": {}, "rootfs": rootfs });
    pair.bed.write("config.json", config.to_string());
    let manifest = json!([{ "Config": "config.json", "RepoTags": [pair.name], "Layers": names }]);
    pair.bed.write("manifest.json", manifest.to_string());
    pair.bed.script("tar -cf image *.json *.tar").ok();
}

/// Gives both engines an image, and compares their trees.
#[track_caller]
fn load(pair: &Pair, layers: Vec<Vec<Entry>>) {
    write_image(pair, layers);
    pair.docker("load -i image");
    pair.bed.ok("image load image");
    pair.assert_same_tree();
}

#[test]
#[ignore = "needs Docker: scripts/test docker"]
fn whiteouts_and_replacements_give_the_same_tree() {
    let lower = vec![
        file("gone", 0o644, "gone"),
        file("tree/deep/gone", 0o644, "gone"),
        directory("opaque", 0o750),
        file("opaque/hidden", 0o644, "hidden"),
        file("opaque/sub/hidden", 0o644, "hidden"),
        file("to-directory", 0o644, "file"),
        file("to-file/inside", 0o644, "inside"),
        directory("sealed", 0o555),
        file("sealed/first", 0o444, "first"),
    ];
    let upper = vec![
        file(".wh.gone", 0, ""),
        file(".wh.tree", 0, ""),
        file(".wh.never-there", 0, ""),
        directory("opaque", 0o711),
        file("opaque/before", 0o644, "before"),
        file("opaque/.wh..wh..opq", 0, ""),
        file("opaque/sub/after", 0o644, "after"),
        directory("to-directory", 0o755),
        file("to-file", 0o644, "file"),
        directory("sealed", 0o555),
        file("sealed/second", 0o444, "second"),
    ];
    load(
        &Pair::new(),
        vec![lower, upper, vec![directory("tree", 0o755), file("tree/back", 0o644, "back")]],
    );
}

#[test]
#[ignore = "needs Docker: scripts/test docker"]
fn links_owners_and_privileges_give_the_same_tree() {
    let pair = Pair::new();
    pair.bed.write("getcap.c", GETCAP);
    pair.bed.script("gcc -static -o getcap getcap.c").ok();
    let (mut capable, content) = file("capable", 0o755, "capable");
    capable.xattrs.push((b"security.capability".into(), CAPABILITY.into()));
    let lower = vec![
        file("bin/getcap", 0o755, fs::read(pair.bed.path("getcap")).unwrap()),
        (capable, content),
        file("one", 0o644, "one"),
        link("two", "one"),
        link("three", "one"),
        file("setuid", 0o4755, "setuid"),
        owned(file("setgid", 0o2755, "setgid"), 1000, 50),
        owned(directory("home", 0o1770), 1000, 1001),
        owned(other("home/link", Kind::Symlink("../one".into()), 0o777), 7, 8),
        other("pipe", Kind::Fifo, 0o600),
    ];
    load(&pair, vec![lower, vec![file("three", 0o644, "replaced")]]);
    assert_eq!(pair.assert_same("/bin/getcap /capable /one"), "/capable 1 400\n/one 0 0");
}

#[test]
#[ignore = "needs Docker: scripts/test docker"]
fn a_hard_link_into_a_lower_layer_gives_the_same_tree() {
    let pair = Pair::new();
    let entries = [owned(file("one", 0o644, "one"), 7, 8), owned(link("two", "one"), 7, 8)];
    // Docker's overlay2 refuses such a link, so it gets both names in one layer.
    write_image(&pair, vec![entries.to_vec()]);
    pair.docker("load -i image");
    write_image(&pair, entries.map(|entry| vec![entry]).into());
    pair.bed.ok("image load image");
    pair.assert_same_tree();
}

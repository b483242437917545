//! Trees survive the trip, and hostile archives stay inside their destination.
#![allow(clippy::unwrap_used)]

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use pinfold_core::Result;
use pinfold_tree::{ArchiveWriter, Entry, Extractor, Sink, read_archive, walk};

fn entry(path: &str) -> Entry<'_> {
    Entry { path: Path::new(path), mode: 0o6755, modified: 1 }
}

fn archive(fill: impl FnOnce(&mut ArchiveWriter<Vec<u8>>) -> Result<()>) -> Vec<u8> {
    let mut writer = ArchiveWriter(Vec::new());
    writer.directory(entry("")).and_then(|()| fill(&mut writer)).unwrap();
    writer.finish().unwrap();
    writer.0
}

fn extract(mut archive: &[u8], destination: &Path) -> Result<()> {
    read_archive(&mut archive, &mut Extractor::new(destination)?)
}

fn listing(root: &Path) -> String {
    let script = "find . -printf '%p %y %m %l %Ts\\n' -type f -exec cksum {} + | sort";
    let found = Command::new("sh").args(["-c", script]).current_dir(root).output().unwrap();
    String::from_utf8(found.stdout).unwrap()
}

#[test]
fn a_tree_comes_back_the_same_and_gnu_tar_agrees() {
    let scratch = tempfile::tempdir().unwrap();
    let [source, ours, theirs] = ["source", "ours", "theirs"].map(|name| scratch.path().join(name));
    let long = "n".repeat(200);
    fs::create_dir_all(source.join(&long).join("empty")).unwrap();
    fs::write(source.join(&long).join(&long), vec![7; 600_000]).unwrap();
    fs::write(source.join("secret"), "s").unwrap();
    fs::set_permissions(source.join("secret"), Permissions::from_mode(0o600)).unwrap();
    symlink(format!("{long}/{long}"), source.join("link")).unwrap();

    let mut writer = ArchiveWriter(Vec::new());
    walk(&source, &mut writer).unwrap();
    extract(&writer.0, &ours).unwrap();
    assert_eq!(listing(&ours), listing(&source));

    fs::write(scratch.path().join("tar"), &writer.0).unwrap();
    fs::create_dir(&theirs).unwrap();
    assert!(
        Command::new("tar")
            .args(["xpf", "../tar"])
            .current_dir(&theirs)
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(listing(&theirs), listing(&source));
}

#[test]
fn no_entry_or_link_writes_outside() {
    let scratch = tempfile::tempdir().unwrap();
    let outside = scratch.path().join("outside");
    fs::create_dir(&outside).unwrap();
    let file = |w: &mut ArchiveWriter<_>, path| w.file(entry(path), 1, &mut &b"x"[..]);
    let absolute = format!("{}/x", outside.display());
    let attacks = [
        archive(|w| file(w, "../outside/x")),
        archive(|w| file(w, &absolute)),
        archive(|w| w.symlink(entry("a"), &outside).and_then(|()| file(w, "a/x"))),
        archive(|w| {
            w.symlink(entry("b"), &outside)?;
            w.directory(entry("b")).and_then(|()| file(w, "b/x"))
        }),
        archive(|w| w.symlink(entry(""), &outside)),
    ];
    for attack in attacks {
        assert!(extract(&attack, &scratch.path().join("inside")).is_err());
    }
    let planted =
        archive(|w| w.symlink(entry("c"), &outside.join("x")).and_then(|()| file(w, "c")));
    extract(&planted, &scratch.path().join("inside")).unwrap();
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
    let mode = fs::symlink_metadata(scratch.path().join("inside/c")).unwrap().permissions().mode();
    assert_eq!(mode, 0o100755, "a plain file, without set-id bits");
}

#[test]
fn an_archive_cut_anywhere_fails_and_keeps_the_old_file() {
    let scratch = tempfile::tempdir().unwrap();
    let whole = archive(|w| w.file(entry("f"), 600, &mut &[1; 600][..]));
    for cut in (0..whole.len()).step_by(128) {
        fs::write(scratch.path().join("f"), "old").unwrap();
        assert!(extract(&whole[..cut], scratch.path()).is_err(), "cut at {cut}");
        let content = fs::read(scratch.path().join("f")).unwrap();
        assert!(content == b"old" || content == [1; 600], "cut at {cut}");
        assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 1);
    }
}

//! Hostile layers stay inside their directory, and those past a limit are refused at their header.
#![allow(clippy::unwrap_used)]

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use pinfold_core::{ErrorKind, Result};
use pinfold_layer::{Stack, View, mend, pack, unpack};
use pinfold_tree::tar::{self, Kind, Member};
use tempfile::TempDir;

/// `/tmp` may be a tmpfs without extended attributes.
fn scratch() -> TempDir {
    tempfile::tempdir_in("/var/tmp").unwrap()
}

fn file(path: impl Into<PathBuf>) -> Member {
    Member::new(path, Kind::File(0), 0o644)
}

fn dir(path: &str) -> Member {
    Member::new(path, Kind::Directory, 0o755)
}

fn link(path: &str, target: impl Into<PathBuf>) -> Member {
    Member::new(path, Kind::Symlink(target.into()), 0o777)
}

fn hard_link(path: &str, target: impl Into<PathBuf>) -> Member {
    Member::new(path, Kind::HardLink(target.into()), 0o777)
}

fn archive(members: &[Member]) -> Vec<u8> {
    let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let mut bytes = Vec::new();
    for member in members {
        tar::write_header(&mut bytes, &Member { uid, gid, ..member.clone() }).unwrap();
    }
    tar::write_end(&mut bytes).unwrap();
    bytes
}

fn stack(dirs: &[PathBuf]) -> Stack {
    Stack::new(dirs.iter().map(|dir| File::open(dir).unwrap().into()))
}

fn lay(mut archive: &[u8], dir: &Path, base: &[PathBuf]) -> Result<()> {
    fs::create_dir_all(dir).unwrap();
    let open = || File::open(dir).unwrap().into();
    mend(open(), &stack(base), unpack(&mut archive, open())?.1)
}

/// A directory with one file, which must stay exactly as it is.
struct Outside(PathBuf, [(i64, i64); 2]);

impl Outside {
    fn new(parent: &Path) -> Self {
        let dir = parent.join("outside");
        fs::create_dir(&dir).unwrap();
        fs::write(dir.join("secret"), "secret").unwrap();
        Self(dir.clone(), Self::times(&dir))
    }

    fn times(dir: &Path) -> [(i64, i64); 2] {
        [dir.into(), dir.join("secret")]
            .map(|it: PathBuf| it.metadata().map(|m| (m.ctime(), m.ctime_nsec())).unwrap())
    }

    fn assert_untouched(&self) {
        assert_eq!(Self::times(&self.0), self.1);
        assert_eq!(fs::read_dir(&self.0).unwrap().count(), 1);
        assert_eq!(self.0.join("secret").metadata().unwrap().nlink(), 1);
    }
}

#[test]
fn no_sequence_of_entries_reaches_outside_its_layer() {
    let scratch = scratch();
    let outside = Outside::new(scratch.path());
    let (out, secret) = (outside.0.to_str().unwrap(), outside.0.join("secret"));
    let below = [scratch.path().join("below")];
    lay(&archive(&[link("low", out), link("low-file", &secret)]), &below[0], &[]).unwrap();
    let pieces = [
        link("a", out),
        link("a", "../outside"),
        link("a", &secret),
        link("b/a", "../../outside"),
        link("b", "a"),
        dir("a"),
        dir("b/a"),
        file("a"),
        file("a/secret"),
        file("b/a/new"),
        file("low/new"),
        file("../outside/new"),
        file(outside.0.join("new")),
        file("a/.wh.secret"),
        file("a/.wh..wh..opq"),
        file(".wh..."),
        file("b/.wh.."),
        hard_link("c", "a/secret"),
        hard_link("c", "a"),
        hard_link("c", &secret),
        hard_link("c", "../outside/secret"),
        hard_link("c", "low/secret"),
        hard_link("c", "low-file"),
        Member::new("a", Kind::Fifo, 0o777),
    ];
    let (mut random, mut accepted) = (fastrand::Rng::with_seed(1), 0);
    for round in 0..1500 {
        let members: Vec<_> =
            (0..random.usize(1..5)).map(|_| random.choice(&pieces).unwrap().clone()).collect();
        let layer = scratch.path().join(round.to_string());
        accepted += usize::from(lay(&archive(&members), &layer, &below).is_ok());
        outside.assert_untouched();
        assert!(
            !fs::symlink_metadata(layer.join("c")).is_ok_and(|it| it.is_file() && it.len() > 0),
            "{members:?}"
        );
    }
    assert!((100..1300).contains(&accepted), "{accepted} were accepted");
}

#[test]
fn a_directory_that_keeps_turning_into_a_link_leads_nowhere() {
    let scratch = scratch();
    let (outside, layer) = (Outside::new(scratch.path()), scratch.path().join("layer"));
    fs::create_dir_all(layer.join("a")).unwrap();
    symlink(&outside.0, layer.join("spare")).unwrap();
    let members =
        archive(&[dir("a"), file("a/secret"), file("b"), file("a/new"), file("a/.wh..wh..opq")]);
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let (dir, exchange) = (File::open(&layer).unwrap(), rustix::fs::RenameFlags::EXCHANGE);
            while !done.load(Ordering::Relaxed) {
                let _ = symlink(&outside.0, layer.join("spare"));
                let _ = rustix::fs::renameat_with(&dir, "a", &dir, "spare", exchange);
                let _ = fs::remove_dir_all(layer.join("spare"));
            }
        });
        (0..1000).for_each(|_| _ = lay(&members, &layer, &[]));
        done.store(true, Ordering::Relaxed);
    });
    outside.assert_untouched();
}

#[test]
fn a_layer_cannot_give_orders_to_overlayfs() {
    let scratch = scratch();
    let xattrs = ["user.overlay.redirect", "trusted.overlay.opaque", "user.note"]
        .map(|it| (it.into(), b"y".into()));
    let device = Member::new("device", Kind::Device, 0o666);
    lay(&archive(&[Member { xattrs: xattrs.into(), ..dir("a") }, device]), scratch.path(), &[])
        .unwrap();
    let mut names = [0; 100];
    let len = rustix::fs::listxattr(scratch.path().join("a"), &mut names).unwrap();
    let names = String::from_utf8_lossy(&names[..len]);
    assert!(names.contains("user.note") && !names.contains("overlay"), "{names}");
    assert!(!scratch.path().join("device").exists());
}

#[test]
fn what_is_past_a_limit_is_refused_without_being_read() {
    let scratch = scratch();
    let noted = Member { xattrs: vec![(b"user.a".into(), vec![0; 2 << 20])], ..file("a") };
    let too_much = [
        (Member::new("a", Kind::File(65 << 30), 0o644), "64 GiB"),
        (Member::new("a", Kind::File(u64::MAX >> 1), 0o644), "64 GiB"),
        (file("a/".repeat(600) + "a"), "512 levels"),
        (file("a".repeat(5000)), "4,095 bytes"),
        (noted, "1 MiB"),
        (file("a"), "after its end"),
    ];
    for (member, limit) in too_much {
        // Were it to read on, it would never end.
        let mut endless = BufReader::new(io::Cursor::new(archive(&[member])).chain(io::repeat(0)));
        let error = unpack(&mut endless, File::open(scratch.path()).unwrap().into()).unwrap_err();
        assert!(format!("{error:#}").contains(limit), "{error:#}");
    }
    let cut = archive(&[Member::new("a", Kind::File(5000), 0o644)]);
    assert_ne!(lay(&cut, scratch.path(), &[]).unwrap_err().kind(), ErrorKind::LimitReached);
}

fn packed(changes: &[PathBuf], base: &[PathBuf]) -> Vec<u8> {
    let mut bytes = Vec::new();
    pack(&View { changes: stack(changes), base: stack(base), skip: Vec::new() }, &mut bytes)
        .unwrap();
    bytes
}

#[test]
fn merging_any_of_the_upper_layers_changes_nothing_that_is_seen() {
    let (scratch, mut random) = (scratch(), fastrand::Rng::with_seed(2));
    for round in 0..60 {
        let mut layers: Vec<PathBuf> = Vec::new();
        for depth in 0..5 {
            let mut members = Vec::new();
            for parent in random.choose_multiple(["a", "b", "a/c"], 2) {
                members.extend(
                    Path::new(parent)
                        .ancestors()
                        .take(parent.len() / 2 + 1)
                        .collect::<Vec<_>>()
                        .iter()
                        .rev()
                        .map(|it| dir(it.to_str().unwrap())),
                );
                let name =
                    random.choice(["x", "y", ".wh.x", ".wh.y", ".wh.c", ".wh..wh..opq"]).unwrap();
                members.push(Member { mode: 0o600 + depth, ..file(format!("{parent}/{name}")) });
            }
            members
                .extend(random.choice([None, None, Some(file("b")), Some(file(".wh.b"))]).unwrap());
            let layer = scratch.path().join(format!("{round}-{depth}"));
            lay(&archive(&members), &layer, &layers).unwrap();
            layers.insert(0, layer);
        }
        let (upper, lower) = layers.split_at(random.usize(1..=5));
        let merged = scratch.path().join(format!("{round}-merged"));
        lay(&packed(upper, lower), &merged, lower).unwrap();
        assert!(packed(&[&[merged], lower].concat(), &[]) == packed(&layers, &[]), "round {round}");
    }
}

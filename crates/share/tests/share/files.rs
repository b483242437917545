//! Ordinary use of a tree that belongs to one machine.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};

use pinfold_share::Policy;
use rustix::fs::{RenameFlags, SeekFrom, XattrFlags};
use rustix::io::Errno;

use crate::mount::{Mount, isolated, overlay, sh};
use crate::{PRIVATE, SHARED};

#[test]
fn everyday_operations_reach_the_host() {
    if !isolated() {
        return;
    }
    for (at, policy) in [("private", PRIVATE), ("shared", SHARED)] {
        sh("rm -rf tree; mkdir tree; head -c 1000000 /dev/urandom >random");
        let _mount = Mount::new("tree", at, policy);
        sh(&format!(
            "cd {at}; mkdir -p a/b; echo long-text >a/b/f; echo one >a/b/f; echo two >>a/b/f
            mv a c; ln c/b/f hard; ln -s c/b/f soft; chmod 640 hard; touch -hd @5 soft hard
            cp ../random .; cmp random ../random; sync random .; truncate -s 7 random
            cp /bin/sh .; ./sh -c true; mkfifo pipe; echo hi >pipe & cat pipe; df .; rm sh"
        ));
        for dir in [at, "tree"] {
            let facts = sh(&format!("cd {dir}; cat soft; stat -c '%a %h %s %Y' c/b/f soft; ls"));
            assert_eq!(facts, "one\ntwo\n640 2 8 5\n777 1 5 5\nc\nhard\npipe\nrandom\nsoft");
        }
        let path = |name| format!("{at}/{name}");
        let _listener = UnixListener::bind(path("socket")).unwrap();
        UnixStream::connect(path("socket")).unwrap();
        let (cwd, swap) = (rustix::fs::CWD, RenameFlags::EXCHANGE);
        rustix::fs::renameat_with(cwd, path("c"), cwd, path("random"), swap).unwrap();
        assert_eq!(sh(&format!("cat {at}/random/b/f; wc -c <{at}/c")), "one\ntwo\n7");

        let sparse = File::create(path("sparse")).unwrap();
        sparse.write_all_at(b"x", 1 << 30).unwrap();
        assert_eq!(rustix::fs::seek(&sparse, SeekFrom::Data(0)), Ok(1 << 30));
    }
}

#[test]
fn a_deleted_file_works_while_it_is_open() {
    if !isolated() {
        return;
    }
    sh("mkdir tree");
    let _mount = Mount::new("tree", "vm", PRIVATE);
    let said = sh("cd vm; exec 3<>f; mkfifo p; exec 4<>p; rm f p; echo text >&3
        chmod 600 /dev/fd/3; stat -Lc '%a %h %s' /dev/fd/3; cat /dev/fd/3; stat -Lc %F /dev/fd/4");
    assert_eq!(said, "600 0 5\ntext\nfifo");
}

#[test]
fn new_files_belong_to_their_maker() {
    if !isolated() {
        return;
    }
    sh("mkdir -p tree/group; chmod 2777 tree/group");
    if std::os::unix::fs::chown("tree/group", None, Some(9)).is_err() {
        return println!("skipped: only one user is mapped");
    }
    let _mount = Mount::new("tree", "vm", PRIVATE);
    sh("cd vm; touch setid; chmod 6777 setid; setpriv --reuid 7 --regid 8 --clear-groups \
        sh -ec 'touch f group/f; mkdir d; ln -s f l; echo >>setid'; touch mine");
    let owners = sh("cd tree; stat -c %u:%g f group/f d l mine; stat -c %a setid ../vm/setid");
    assert_eq!(owners, "7:8\n7:9\n7:8\n7:8\n0:0\n777\n777");
}

#[test]
fn a_listing_survives_deletions() {
    if !isolated() {
        return;
    }
    sh("mkdir lower; cd lower; seq 1500 | xargs touch");
    overlay();
    let _mount = Mount::new("tree", "vm", PRIVATE);
    let mut names = HashSet::new();
    for entry in fs::read_dir("vm").unwrap().map(Result::unwrap) {
        fs::remove_file(entry.path()).unwrap();
        assert!(names.insert(entry.file_name()));
    }
    assert_eq!((names.len(), sh("ls vm").len()), (1500, 0));
}

#[test]
fn what_is_cached_costs_no_requests() {
    if !isolated() {
        return;
    }
    sh("mkdir -p tree/d; touch tree/d/f; ln -s d tree/l");
    let mount = Mount::new("tree", "vm", PRIVATE);
    let look = || {
        assert!(fs::exists("vm/l/f").unwrap() && !fs::exists("vm/l/missing").unwrap());
        assert_eq!(fs::read_dir("vm/d").unwrap().count(), 1);
        mount.requests()
    };
    (0..2).for_each(|_| _ = look());
    assert_eq!(look(), look());
}

#[test]
fn a_copy_up_is_invisible() {
    if !isolated() {
        return;
    }
    sh("mkdir lower; cd lower; echo old >f; echo old >a; ln a b");
    overlay();
    let _mount = Mount::new("tree", "vm", PRIVATE);
    let (early, numbers) = (File::open("vm/f").unwrap(), sh("stat -c %i vm/f vm/a vm/b"));
    sh("echo new >>vm/f; echo new >>vm/b");
    assert_eq!(std::io::read_to_string(early).unwrap(), "old\nnew\n");
    assert_eq!(sh("stat -c %i vm/f vm/a vm/b"), numbers);
    assert_eq!(sh("cat tree/a tree/b; ls -A tree"), "old\nnew\nold\nnew\na\nb\nf");
}

#[test]
fn mounts_within_are_plain_directories() {
    if !isolated() {
        return;
    }
    sh("mkdir -p tree/a tree/b; cd tree; mount -t tmpfs a a; mount -t tmpfs b b
        touch a/f b/f; mount -o remount,ro b");
    let _mount = Mount::new("tree", "vm", PRIVATE);
    let [a, b] = ["vm/a/f", "vm/b/f"].map(|path| fs::metadata(path).unwrap());
    assert!(a.dev() == b.dev() && a.ino() != b.ino());
    assert_eq!(File::create("vm/b/f").unwrap_err().raw_os_error(), Some(libc::EROFS));
}

#[test]
fn the_root_may_be_a_file() {
    if !isolated() {
        return;
    }
    sh("echo one >file; echo other >copy");
    let mount = Mount::new("file", "vm", PRIVATE);
    assert_eq!(sh("echo two >>vm; cat vm file"), "one\ntwo\none\ntwo");
    mount.move_to("copy");
    assert_eq!(sh("cat vm"), "other");
}

#[test]
fn only_some_extended_attributes_pass() {
    if !isolated() {
        return;
    }
    sh("mkdir tree; touch tree/f");
    let set = |path, name| rustix::fs::setxattr(path, name, b"y", XattrFlags::empty());
    if set("tree/f", "user.overlay.opaque").is_err() {
        return println!("skipped: tmpfs has no user attributes");
    }
    let _mount = Mount::new("tree", "vm", PRIVATE);
    assert_eq!(set("vm/f", "user.a"), Ok(()));
    assert_eq!(set("vm/f", "user.pinfold.a"), Err(Errno::PERM));
    assert_eq!(rustix::fs::removexattr("vm/f", "user.overlay.opaque"), Err(Errno::PERM));
    let get = |name| rustix::fs::getxattr("vm/f", name, &mut [0; 8]);
    assert_eq!([get("user.a"), get("user.overlay.opaque")], [Ok(1), Err(Errno::NODATA)]);
    let mut names = [0; 64];
    let length = rustix::fs::listxattr("vm/f", &mut names).unwrap();
    assert_eq!(&names[..length], b"user.a\0");
}

#[test]
fn the_reserve_stays_free() {
    if !isolated() {
        return;
    }
    sh("mkdir tree; mount -t tmpfs -o size=8m tmpfs tree");
    let _mount = Mount::new("tree", "vm", Policy { reserve: 4 << 20, ..PRIVATE });
    let error = fs::write("vm/big", vec![1; 6 << 20]).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::ENOSPC));
    assert_eq!(fs::metadata("tree/big").unwrap().len(), 4 << 20);
    sh("! mkdir vm/d || exit; echo overwritten 1<>vm/big; truncate -s 1M vm/big; mkdir vm/d");
}

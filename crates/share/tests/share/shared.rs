//! A tree that the host and other machines use too.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::Duration;

use rustix::fs::FlockOperation::{LockExclusive, NonBlockingLockExclusive, NonBlockingLockShared};
use rustix::fs::{fcntl_lock, flock};
use rustix::io::Errno;

use crate::SHARED;
use crate::mount::{Mount, isolated, sh};

fn two_machines() -> [Mount; 2] {
    sh("mkdir tree; touch tree/f");
    ["one", "two"].map(|at| Mount::new("tree", at, SHARED))
}

fn open(path: &str) -> File {
    File::options().read(true).write(true).open(path).unwrap()
}

#[test]
fn changes_show_at_once() {
    if !isolated() {
        return;
    }
    let _mounts = two_machines();
    let said = sh("test ! -e one/g; ls one; echo a >tree/g; cat one/g; exec 3<one/g
        echo b >two/h; mv two/h two/g; cat one/g - <&3; rm tree/f; test ! -e one/f; ls one");
    assert_eq!(said, "f\na\nb\na\ng");
}

#[test]
fn appends_do_not_overwrite_each_other() {
    if !isolated() {
        return;
    }
    let _mounts = two_machines();
    let mut logs = ["one/f", "two/f"].map(|path| File::options().append(true).open(path).unwrap());
    (0..4).for_each(|turn| logs[turn % 2].write_all(turn.to_string().as_bytes()).unwrap());
    assert_eq!(fs::read("tree/f").unwrap(), b"0123");
}

#[test]
fn locks_hold_between_machines_and_over_a_restore() {
    if !isolated() {
        return;
    }
    let mounts = two_machines();
    for lock in [|file: &File, how| flock(file, how), |file: &File, how| fcntl_lock(file, how)] {
        let (first, second) = (open("one/f"), open("two/f"));
        lock(&first, NonBlockingLockExclusive).unwrap();
        assert_eq!(lock(&second, NonBlockingLockShared), Err(Errno::AGAIN));
        let waiter = thread::spawn(move || lock(&second, LockExclusive));
        thread::sleep(Duration::from_millis(30));
        mounts[1].move_to("tree");
        thread::sleep(Duration::from_millis(10));
        assert!(!waiter.is_finished());
        drop(first);
        waiter.join().unwrap().unwrap();

        let (first, second) = (open("one/f"), open("two/f"));
        lock(&first, LockExclusive).unwrap();
        mounts[0].move_to("tree");
        assert_eq!(lock(&second, NonBlockingLockShared), Err(Errno::AGAIN));
    }
}

#[test]
fn a_lock_shows_a_write_that_left_the_time_unchanged() {
    if !isolated() {
        return;
    }
    let _mounts = two_machines();
    let (file, mut content) = (open("one/f"), [0; 1]);
    for text in ["a", "b", "c"] {
        // A time to come stands in for a clock that has not ticked.
        sh(&format!("echo {text} >tree/f; touch -d @9000000000 tree/f"));
        flock(&file, LockExclusive).unwrap();
        file.read_exact_at(&mut content, 0).unwrap();
        assert_eq!(content, text.as_bytes());
    }
}

#[test]
fn a_signal_ends_the_wait_for_a_lock() {
    if !isolated() {
        return;
    }
    let _mounts = two_machines();
    assert_eq!(sh("flock tree/f flock -w 0.05 -E 9 one/f true || echo $?"), "9");
}

#[test]
fn nothing_privileged_lands_on_the_host() {
    if !isolated() {
        return;
    }
    let _mounts = two_machines();
    let said = sh("chmod u+s one/f || echo refused; mknod one/w c 0 0 || echo refused
        mkdir one/d; chmod g+s one/d; chmod 6755 tree/f; echo >>one/f; stat -c %a tree/f");
    assert_eq!(said, "refused\nrefused\n755");
    let (capability, flags) = ([0, 0, 0, 2].repeat(5), rustix::fs::XattrFlags::empty());
    let outcome = rustix::fs::setxattr("one/f", "security.capability", &capability, flags);
    assert_eq!(outcome, Err(Errno::PERM));
}

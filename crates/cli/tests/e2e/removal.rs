//! `rm` works from every state, can be repeated, and leaves nothing.

use std::fs::File;

use rustix::process::Signal;

use crate::bed::{Bed, wait_until};
use crate::traces::{GUEST, WARDEN};

/// Makes `box`, with a command and files that are awkward to remove, and brings it to `state`.
fn bring_to(bed: &Bed, state: &str) {
    bed.ok("create --name box");
    bed.ok("exec box -- sh -c 'mkdir -p /a/b; chown 7:7 /a/b; chmod 0 /a/b /a; sleep 1000 &'");
    match state {
        "paused" => drop(bed.ok("pause box")),
        "stopped" => drop(bed.ok("stop box")),
        "lost" => assert!(bed.traces.signal(WARDEN, Signal::KILL)),
        _ => {}
    }
    wait_until(state, || bed.state("box") == state);
}

#[test]
fn from_every_state_and_twice() {
    let bed = Bed::new();
    for state in ["running", "paused", "stopped", "lost"] {
        bring_to(&bed, state);
        assert_eq!(bed.call("rm box").exits(0).stderr, "");
        bed.traces.assert_none();
        assert!(bed.call("rm box").exits(0).stderr.contains("no sandbox `box`"));
    }
}

#[test]
fn from_several_processes_at_once() {
    let bed = Bed::new();
    for state in ["running", "paused", "stopped", "lost"] {
        bring_to(&bed, state);
        let racers: Vec<_> = (0..6).map(|_| bed.start("rm box")).collect();
        racers.into_iter().for_each(|racer| _ = racer.wait().ok());
        bed.traces.assert_none();
    }
}

#[test]
fn during_a_stalled_start() {
    let bed = Bed::new();
    // A home's first start takes this lock, which holds it midway.
    let cache = File::open(bed.traces.home.join("cache")).unwrap();
    cache.lock().unwrap();
    let create = bed.start("create --name box");
    wait_until("the name is taken", || bed.traces.home.join("names/box").is_symlink());
    // Until then it goes by the warden's name, and would be stopped too.
    wait_until("the guest has its own name", || bed.traces.has_process(GUEST));
    assert!(bed.traces.signal(WARDEN, Signal::STOP));
    cache.unlock().unwrap();
    bed.ok("rm box");
    bed.ok("rm box");
    create.wait().fails_with("while it was starting");
    bed.traces.assert_none();
    bed.ok("create --name box");
}

#[test]
fn when_the_guest_does_not_answer() {
    let bed = Bed::with_box();
    assert!(bed.traces.signal(GUEST, Signal::STOP));
    bed.ok("rm box");
    bed.traces.assert_none();
}

#[test]
fn under_a_running_command() {
    let bed = Bed::with_box();
    for (name, line) in [("box", "exec box"), ("tied", "run --name tied")] {
        let running = bed.start(&format!("{line} -- sh -c 'echo ready; sleep 1000'"));
        let running = running.until("ready");
        bed.ok(&format!("rm {name}"));
        assert!(running.wait().exits(125).stderr.contains("sandbox"));
    }
    bed.traces.assert_none();
}

#[test]
fn one_bad_name_spares_none_of_the_rest() {
    let bed = Bed::with_box();
    bed.call("rm a/b box").fails_with("a/b");
    bed.traces.assert_none();
}

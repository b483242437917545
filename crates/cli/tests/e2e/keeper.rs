//! The process that looks after detached sandboxes comes when it is needed, and may be killed.

use std::cell::Cell;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use rustix::process::{Signal, geteuid};
use serde_json::json;

use crate::bed::{Bed, Running, wait_until};
use crate::crashes::at_random_moments;
use crate::traces::{GUEST, KEEPER, WARDEN};

/// Returns once its socket is closed too, which takes the death of its last thread.
fn kill_keeper(bed: &Bed) {
    let dir = File::open(bed.traces.home.join("../store/keeper"));
    let listens = |dir: &File| {
        UnixStream::connect(format!("/proc/self/fd/{}/keeper-1.sock", dir.as_raw_fd())).is_ok()
    };
    wait_until("the keeper is dead", || {
        !bed.traces.signal(KEEPER, Signal::KILL) && !dir.as_ref().is_ok_and(listens)
    });
}

/// With no call to pinfold, which might be what does it.
fn wait_until_none_runs(bed: &Bed) {
    wait_until("no sandbox runs", || ![WARDEN, GUEST].iter().any(|it| bed.traces.has_process(it)));
}

#[test]
fn it_comes_with_a_deadline_and_goes_with_the_last() {
    let bed = Bed::new();
    bed.ok("create --name endless --idle never");
    bed.ok("exec endless -- true");
    assert!(!bed.traces.home.join("../store/keeper").exists());
    for (beginning, ending) in [("create --name box", "stop box"), ("start box", "rm box")] {
        bed.ok(beginning);
        assert!(bed.traces.has_process(KEEPER));
        bed.ok(ending);
        // Calls that have no use for it do not keep it.
        wait_until("it exits", || {
            bed.ok("ls");
            !bed.traces.has_process(KEEPER)
        });
    }
    assert_eq!(bed.state("endless"), "running");
}

#[test]
fn it_stays_for_a_stopped_sandbox_that_it_must_destroy() {
    let bed = Bed::new();
    bed.ok("create --name box --ttl 1h --on-timeout destroy");
    let keeper = bed.traces.pids(KEEPER);
    bed.ok("stop box");
    std::thread::sleep(std::time::Duration::from_secs(3));
    assert_eq!(bed.traces.pids(KEEPER), keeper);
    bed.ok("rm box");
    bed.traces.assert_none();
}

#[test]
fn a_run_needs_none() {
    let bed = Bed::new();
    bed.script("unset HTTPS_PROXY; pinfold run --ttl 1h --idle 1h --allow a.test -- true").ok();
    let ended = bed.call("run --ttl 300ms -- sleep 1000");
    assert!(ended.stderr.contains("timed out: its time to live was over"), "{ended:?}");
    assert!(!bed.traces.home.join("../store/keeper").exists());
    bed.traces.assert_none();
}

#[test]
fn a_home_has_one_however_many_ask_at_once() {
    let bed = Bed::new();
    for line in ["create", "ls"] {
        let racers: Vec<_> = (0..6).map(|_| bed.start(line)).collect();
        racers.into_iter().for_each(|racer| assert_eq!(racer.wait().exits(0).stderr, ""));
        wait_until("there is one keeper", || bed.traces.pids(KEEPER).len() == 1);
        kill_keeper(&bed);
    }
    assert_eq!(bed.ok("ls -q --state running").lines().count(), 6);
}

#[test]
fn it_holds_nothing_of_its_callers() {
    let bed = Bed::new();
    // The substitution ends only when every copy of the pipe is closed.
    let id = bed.script("id=$(PRIVATE=x pinfold create 2>&1 3>&1 9>&1); echo $id").ok();
    assert_eq!(bed.state(&id), "running");
    let process = format!("/proc/{}", bed.traces.pids(KEEPER)[0].as_raw_pid());
    let variables = fs::read_to_string(format!("{process}/environ"));
    if geteuid().is_root() {
        assert_eq!(variables.unwrap(), "PINFOLD_KEEPER_1=1\0");
        assert_eq!(fs::read_link(format!("{process}/cwd")).unwrap().as_os_str(), "/");
    } else {
        assert!(variables.is_err(), "the user's other processes can look into it");
    }
}

#[test]
fn a_killed_keeper_harms_no_sandbox() {
    let bed = Bed::new();
    bed.ok("create --name box --ttl 1h");
    let daemon = bed.ok("exec box -- sh -c 'sleep 1000 & echo $!'");
    let extended = bed.json("extend box 1h --json");
    kill_keeper(&bed);
    bed.ok(&format!("exec box -- sh -c 'kill -0 {daemon}'"));
    assert!(bed.traces.has_process(KEEPER));
    assert_eq!(bed.json("inspect box --json")["deadline_ms"], extended["deadline_ms"]);
    bed.ok("rm box");

    for limit in ["--ttl 1s", "--idle 1s"] {
        bed.ok(&format!("create {limit}"));
        kill_keeper(&bed);
        bed.ok("ls");
        wait_until_none_runs(&bed);
    }
}

#[test]
fn any_call_applies_a_deadline_that_passed_while_it_was_dead() {
    let bed = Bed::new();
    bed.ok("create --id box --ttl 1h");
    let desk = bed.traces.home.join("sandboxes/box/desk");
    for call in ["ls", "run -- true", "rm absent", "image ls", "volume ls", "prune"] {
        bed.ok("start box");
        let guest = bed.traces.pids(GUEST);
        kill_keeper(&bed);
        let overdue = json!({ "format": 1, "deadline_ms": 1 });
        fs::write(desk.join("state.json"), overdue.to_string()).unwrap();
        assert_eq!(bed.traces.pids(GUEST), guest);
        bed.ok(call);
        assert!(!bed.traces.pids(GUEST).contains(&guest[0]), "it outlived `{call}`");
        wait_until_none_runs(&bed);
    }
    bed.call("exec box -- true").fails_with("it timed out, as its time to live was over");
}

#[test]
fn a_lost_sandbox_says_so_and_starts_with_its_deadline() {
    let bed = Bed::new();
    let deadline = bed.json("create --name box --ttl 1h --json")["deadline_ms"].take();
    bed.ok("exec box -- touch /kept");
    // As in a power cut.
    wait_until("all are dead", || !bed.traces.kill_all());
    bed.call("exec box -- true").fails_with("was lost");
    bed.ok("start box");
    assert!(bed.traces.has_process(KEEPER));
    bed.ok("exec box -- test -e /kept");
    assert_eq!(bed.json("inspect box --json")["deadline_ms"], deadline);
}

/// Kills the client, the keeper or both, in turn, and then waits for the deadline to be applied.
fn strike(bed: &Bed, round: &Cell<u32>, running: Running) {
    let victims = round.replace(round.get() + 1) % 3;
    if victims != 0 {
        running.signal(Signal::KILL);
    }
    if victims != 1 {
        kill_keeper(bed);
    }
    running.wait();
    if victims != 1 {
        bed.ok("ls");
    }
    wait_until_none_runs(bed);
}

#[test]
fn no_kill_during_a_create_leaves_a_sandbox_without_its_deadline() {
    let (bed, round) = (Bed::new(), Cell::new(0));
    at_random_moments(&bed, 18, "create --name box --ttl 200ms", |running| {
        strike(&bed, &round, running);
        bed.ok("rm box");
    });
}

#[test]
fn no_kill_during_a_start_or_an_extension_leaves_a_sandbox_without_its_deadline() {
    let (bed, round) = (Bed::new(), Cell::new(0));
    bed.ok("create --name kept --ttl 200ms");
    wait_until_none_runs(&bed);
    at_random_moments(&bed, 12, "start kept", |running| strike(&bed, &round, running));
    // So short a time may be up before a start is over.
    bed.call("start kept");
    at_random_moments(&bed, 12, "extend kept 20ms", |running| {
        strike(&bed, &round, running);
        bed.call("start kept");
    });
}

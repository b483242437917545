//! Any pinfold process may be killed at any instant.

use std::thread::sleep;
use std::time::Instant;

use rustix::process::Signal;

use crate::bed::{Bed, Running, is_slow, wait_until};
use crate::traces::{GUEST, WARDEN};

const BUSY: &str = "sh -c 'setsid sleep 1000 & echo ready; sleep 1000'";

/// Starts pinfold `count` times, and calls `strike` at moments spread over the time that it takes.
pub(crate) fn at_random_moments(bed: &Bed, count: usize, line: &str, strike: impl Fn(Running)) {
    let start = || Running::start(bed.command("pinfold").args(line.split(' ')));
    let time = |_| {
        let began = Instant::now();
        start().wait().ok();
        let took = began.elapsed();
        bed.ok("rm box");
        took
    };
    let span = (0..3).map(time).min().unwrap();
    let seed = std::env::var("PINFOLD_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(seed);
    for _ in 0..if is_slow() { count / 4 } else { count } {
        let running = start();
        sleep(span.mul_f64(random.f64() * 1.2));
        strike(running);
    }
}

#[test]
fn a_killed_run_leaves_nothing() {
    let bed = Bed::new();
    bed.write("project/file", "");
    let line = "run --rm --mount project:/a:rw --mount project:/b:cow -- touch /tmp/x /b/y";
    at_random_moments(&bed, 120, line, |running| {
        running.signal(Signal::KILL);
        running.wait();
        // At once, or the next run would repair what this one left.
        bed.traces.assert_none();
    });
    assert_eq!(bed.script("ls -A project").ok(), "file");
}

#[test]
fn a_killed_run_takes_its_commands_with_it() {
    let bed = Bed::new();
    let running = bed.start(&format!("run --name box -- {BUSY}")).until("ready");
    running.signal(Signal::KILL);
    bed.traces.assert_none();
}

#[test]
fn a_killed_run_keeps_its_changes_to_a_cow_mount() {
    let bed = Bed::new();
    let work = "sh -c 'echo work >/m/file; echo ready; sleep 1000'";
    let running = bed.start(&format!("run --name box --mount .:/m:cow -- {work}")).until("ready");
    running.signal(Signal::KILL);
    wait_until("it is stopped", || bed.state("box") == "stopped");
    bed.ok("start box");
    assert_eq!(bed.ok("exec box -- cat /m/file"), "work");
}

#[test]
fn the_next_call_repairs_what_a_killed_warden_left() {
    let bed = Bed::new();
    for (with_caller, next_call) in [(false, "ls"), (true, "ls"), (true, "run -- true")] {
        let running = bed.start(&format!("run --name box -- {BUSY}")).until("ready");
        if with_caller {
            running.signal(Signal::STOP);
        }
        assert!(bed.traces.signal(WARDEN, Signal::KILL));
        if with_caller {
            running.signal(Signal::KILL);
        } else {
            assert!(running.wait().exits(125).stderr.contains("sandbox"));
        }
        wait_until("its processes end", || {
            [WARDEN, GUEST, "sleep"].iter().all(|name| !bed.traces.has_process(name))
        });
        bed.ok(next_call);
        bed.traces.assert_none();
    }
}

#[test]
fn everything_killed_at_once_is_repaired() {
    let bed = Bed::new();
    for line in ["run --name box -- true", "create --name box"] {
        at_random_moments(&bed, 20, line, |running| {
            running.signal(Signal::STOP);
            wait_until("all are dead", || !bed.traces.kill_all());
            running.wait();
            bed.ok("ls");
            bed.ok("rm box");
            bed.traces.assert_none();
        });
    }
}

#[test]
fn a_detached_sandbox_is_lost_with_its_files_kept() {
    let bed = Bed::with_box();
    for (victim, paused) in [(WARDEN, false), (GUEST, false), (WARDEN, true), (GUEST, true)] {
        bed.ok("exec box -- sh -c 'printf x >>/root/log; sleep 1000 &'");
        if paused {
            bed.ok("pause box");
        }
        assert!(bed.traces.signal(victim, Signal::KILL));
        wait_until("it is lost", || bed.state("box") == "lost");
        bed.call("exec box -- true").fails_with("was lost");
        bed.ok("start box");
        assert!(!bed.traces.has_process("sleep"));
    }
    assert_eq!(bed.ok("exec box -- cat /root/log"), "xxxx");
    bed.ok("rm box");
    bed.traces.assert_none();
}

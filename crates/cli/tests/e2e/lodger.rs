//! The process that keeps an ordinary user's subordinate ids between runs is only a cache.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use rustix::process::{Signal, geteuid, kill_process};

use crate::bed::{Bed, is_slow, skip, wait_until};
use crate::traces::LODGER;

/// A bed in which no sandbox has run yet, if this user gets a lodger at all.
fn new_bed() -> Option<Bed> {
    if geteuid().is_root() || Bed::new().call("run --need many-users -- true").status != 0 {
        skip("only an ordinary user with subordinate ids has a lodger");
        return None;
    }
    Some(Bed::new())
}

/// A run leaves none if its guest is slow to exit, since the warden then has to kill it.
fn run_until_there_is_a_lodger(bed: &Bed) {
    let appears = |_| {
        sleep(Duration::from_millis(if is_slow() { 250 } else { 25 }));
        bed.traces.lodger().is_some()
    };
    wait_until("there is a lodger", || {
        (0..20).any(appears) || {
            bed.ok("run -- true");
            false
        }
    });
}

fn with_lodger() -> Option<Bed> {
    let bed = new_bed()?;
    bed.ok("run -- true");
    run_until_there_is_a_lodger(&bed);
    Some(bed)
}

#[test]
fn runs_are_the_same_with_and_without_a_lodger() {
    let as_another = "run -u 1234 --mount .:/m:rw -- sh -c 'touch /m/made; stat -c %u /m/made'";
    let chown = "run -- sh -c 'mkdir -m 700 /d; touch /d/f; chown -R 77:88 /d; stat -c %u:%g /d/f'";
    for (line, expected) in [(as_another, "1234"), (chown, "77:88")] {
        let Some(bed) = new_bed() else { return };
        // The first round leaves the lodger that the second uses.
        for _ in 0..2 {
            assert_eq!(bed.ok(line), expected);
            if line == as_another {
                assert_eq!(bed.path("made").metadata().unwrap().uid(), geteuid().as_raw());
                fs::remove_file(bed.path("made")).unwrap();
            }
            run_until_there_is_a_lodger(&bed);
            bed.traces.assert_none();
        }
    }
}

#[test]
fn a_killed_lodger_harms_no_sandbox() {
    let Some(bed) = with_lodger() else { return };
    bed.ok("create --name box");
    kill_process(bed.traces.lodger().unwrap().0, Signal::KILL).unwrap();
    wait_until("it is dead", || !bed.traces.has_process(LODGER));
    let chown = "sh -c 'mkdir -m 700 /d; touch /d/f; chown -R 77 /d; stat -c %u /d/f'";
    assert_eq!(bed.ok(&format!("exec box -- {chown}")), "77");
    assert_eq!(bed.ok(&format!("run -- {chown}")), "77");
    run_until_there_is_a_lodger(&bed);
    bed.ok("rm box");
    bed.traces.assert_none();
}

#[test]
fn the_lodger_exits_when_its_home_is_deleted() {
    let Some(bed) = with_lodger() else { return };
    bed.traces.assert_none();
    let (_, post) = bed.traces.lodger().unwrap();
    fs::remove_dir_all(bed.traces.home.parent().unwrap()).unwrap();
    wait_until("it exits", || {
        // As a run would, so that idleness cannot be the reason.
        post.set_modified(SystemTime::now()).unwrap();
        !bed.traces.has_process(LODGER)
    });
}

#[test]
fn the_lodger_exits_when_idle() {
    let Some(bed) = with_lodger() else { return };
    let (_, post) = bed.traces.lodger().unwrap();
    wait_until("it exits", || {
        post.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        !bed.traces.has_process(LODGER)
    });
}

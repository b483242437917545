//! When there is no room, a start waits: visibly, in its turn, and not for ever.

use std::fs::{self, File};
use std::time::{Duration, UNIX_EPOCH};

use pinfold::{Client, ErrorKind, Pool, Spec};
use rustix::process::Signal;

use crate::bed::{Bed, Ended, Running, wait_until};

fn with_ceiling(ceiling: usize) -> Bed {
    let bed = Bed::new();
    bed.write("../home/config.toml", format!("max-sandboxes = {ceiling}"));
    bed
}

/// With its one place taken by `box`.
fn full() -> Bed {
    let bed = with_ceiling(1);
    bed.ok("create --name box");
    bed
}

/// Starts pinfold, and waits until the sandbox `name` is in the queue.
fn enqueue(bed: &Bed, name: &str, line: &str) -> Running {
    let running = bed.start(line);
    wait_until("it is queued", || {
        let queued = bed.json("ls --state queued --json");
        queued.as_array().unwrap().iter().any(|info| info["name"] == name)
    });
    running
}

/// Like `fails_with`, after any note that it was queued.
#[track_caller]
fn gives_up(ended: Ended, text: &str) {
    let stderr = ended.exits(125).stderr;
    assert!(stderr.split_once("error:").is_some_and(|(_, it)| it.contains(text)), "{stderr}");
}

fn impatient(bed: &Bed, line: &str) -> Ended {
    bed.script(&format!("PINFOLD_QUEUE_TIMEOUT=300ms pinfold {line}"))
}

#[test]
fn the_ceiling_holds_across_processes() {
    let bed = Bed::new();
    let start = |number| {
        let count = format!("touch /m/{number}; sleep 0.2; ls /m | wc -l; rm /m/{number}");
        let mut command = bed.command("pinfold");
        command.args(["run", "--mount", ".:/m:rw", "--", "sh", "-c", &count]);
        Running::start(command.env("PINFOLD_MAX_SANDBOXES", "2"))
    };
    for racer in Vec::from_iter((0..8).map(start)) {
        let seen = racer.wait().ok();
        assert!(seen == "1" || seen == "2", "{seen} ran at once");
    }
}

#[test]
fn the_first_to_come_is_the_first_served() {
    let bed = full();
    let waiters = ["d", "a", "c", "b"].map(|name| {
        let line = format!("run --name {name} --mount .:/m:rw -- sh -c 'printf {name} >>/m/order'");
        enqueue(&bed, name, &line)
    });
    bed.ok("rm box");
    waiters.into_iter().for_each(|waiter| _ = waiter.wait().ok());
    assert_eq!(bed.read("order"), "dacb");
}

#[test]
fn a_queued_sandbox_can_be_seen_but_not_used() {
    let bed = full();
    let waiter = enqueue(&bed, "next", "create --name next --ttl 1h");
    let info = bed.json("inspect next --json");
    assert!(info["state"] == "queued" && info["deadline_ms"].is_null(), "{info}");
    for line in ["exec next -- true", "start next", "stop next", "extend next 1h"] {
        bed.call(line).fails_with("queued until there is room");
    }
    bed.call("create --name next").fails_with("already a sandbox named `next`");
    bed.call("create --name box").fails_with("already a sandbox named `box`");
    // A paused sandbox keeps its place, and a stopped one does not.
    bed.ok("pause box");
    assert_eq!(bed.state("next"), "queued");
    bed.ok("stop box");
    assert_eq!(info["id"], waiter.wait().ok());
    assert_eq!(bed.state("next"), "running");
}

#[test]
fn a_wait_has_a_deadline_and_says_what_is_short() {
    let bed = full();
    let ended = impatient(&bed, "create");
    assert!(ended.stderr.contains("within 300ms") && ended.stderr.contains("`queue-timeout`"));
    gives_up(ended, "1 sandbox is running, and `max-sandboxes` is 1");
    bed.ok("rm box");
    gives_up(impatient(&bed, "run --option memory-reserve=900T -- true"), "of memory available");
    gives_up(impatient(&bed, "create --option disk-reserve=900T"), "the host's disk has");
    assert_eq!(bed.ok("ls -q"), "");
    bed.script("PINFOLD_MAX_SANDBOXES=0 pinfold create").fails_with("PINFOLD_MAX_SANDBOXES");
    bed.traces.assert_none();
}

#[test]
fn a_shortage_queues_a_start_with_no_ceiling() {
    let bed = Bed::new();
    for option in ["memory-reserve", "disk-reserve"] {
        let waiter = enqueue(&bed, "big", &format!("create --name big --option {option}=900T"));
        bed.ok("rm big");
        gives_up(waiter.wait(), "while it was queued");
    }
}

#[test]
fn rm_works_on_a_queued_sandbox_twice_and_frees_its_name() {
    let bed = full();
    let waiter = enqueue(&bed, "next", "create --name next");
    assert_eq!(bed.call("rm next").exits(0).stderr, "");
    bed.ok("rm next");
    let second = enqueue(&bed, "next", "run --name next -- echo second");
    gives_up(waiter.wait(), "while it was queued");
    bed.ok("rm box");
    assert_eq!(second.wait().ok(), "second");
    bed.traces.assert_none();
}

#[test]
fn a_repeated_create_waits_for_one_place() {
    let bed = full();
    let waiters = [(); 2].map(|()| enqueue(&bed, "next", "create --id same --name next"));
    bed.ok("rm box");
    waiters.into_iter().for_each(|waiter| assert_eq!(waiter.wait().ok(), "same"));
    assert_eq!(impatient(&bed, "create --id same --name next").ok(), "same");
    // An id that is another's name is no way past the ceiling.
    impatient(&bed, "create --id next").exits(125);
    assert_eq!(bed.ok("ls -q"), "same");
}

#[test]
fn a_killed_or_suspended_waiter_does_not_hold_up_the_line() {
    let bed = full();
    let run = |name| enqueue(&bed, name, &format!("run --name {name} -- echo {name}"));
    let [killed, suspended, last] = ["killed", "suspended", "last"].map(run);
    killed.signal(Signal::KILL);
    killed.wait();
    suspended.signal(Signal::STOP);
    // As if that were long ago. The one that still waits renews its ticket.
    for ticket in fs::read_dir(bed.traces.home.join("../store/queue/native")).unwrap() {
        let _ = File::open(ticket.unwrap().path()).and_then(|it| it.set_modified(UNIX_EPOCH));
    }
    bed.ok("rm box");
    assert_eq!(last.wait().ok(), "last");
    suspended.signal(Signal::CONT);
    assert_eq!(suspended.wait().ok(), "suspended");
    bed.traces.assert_none();
}

#[test]
fn a_start_waits_too_and_stop_calls_it_off() {
    let bed = full();
    bed.ok("stop box");
    bed.ok("create --name other");
    let waiter = enqueue(&bed, "box", "start box");
    assert_eq!(bed.state("box"), "queued");
    bed.ok("stop box");
    gives_up(waiter.wait(), "while it was queued");
    assert_eq!(bed.state("box"), "stopped");
    let waiter = enqueue(&bed, "box", "start box");
    bed.ok("rm other");
    waiter.wait().ok();
    assert_eq!(bed.state("box"), "running");
}

#[test]
fn a_fork_gets_all_of_its_places_or_none() {
    let bed = with_ceiling(3);
    bed.ok("create --name box");
    bed.call("fork box --count 3").fails_with("needs 4 sandboxes at once");
    bed.ok("create --name other");
    gives_up(impatient(&bed, "fork box --count 2"), "no room");
    assert_eq!(bed.ok("ls -q").lines().count(), 2);
    let fork = bed.start("fork box --count 2");
    wait_until("a branch is queued", || !bed.ok("ls -q --state queued").is_empty());
    bed.ok("rm other");
    assert_eq!(fork.wait().ok().lines().count(), 2);
}

#[test]
fn a_build_waits_for_one_place() {
    let bed = full();
    bed.write(
        "Dockerfile",
        "FROM host AS a\nRUN touch /a\nFROM host\nCOPY --from=a /a /\nRUN true",
    );
    gives_up(impatient(&bed, "build ."), "no room");
    bed.ok("rm box");
    impatient(&bed, "build .").ok();
    assert_eq!(bed.ok("ls -q"), "");
}

#[test]
fn a_pool_under_a_ceiling_does_not_hang() {
    let bed = Bed::new();
    let client = Client::builder().home(bed.traces.home.parent().unwrap());
    let client = client.max_sandboxes(1.try_into().unwrap()).build().unwrap();
    let steps = async {
        let refusal = Pool::new(&client, Spec::new(), 2).await.err().unwrap();
        assert_eq!(refusal.kind(), ErrorKind::LimitReached);
        let pool = Pool::new(&client, Spec::new(), 1).await.unwrap();
        let mut held = pool.take().await.unwrap();
        for _ in 0..3 {
            // The refill is first in line, and so gets the place.
            while client.list().await.unwrap().len() < 2 {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            let (next, released) = tokio::join!(pool.take(), held.release());
            held = released.and(next).unwrap();
            assert!(held.exec(["true"]).await.unwrap().success());
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime
        .block_on(async { tokio::time::timeout(Duration::from_secs(240), steps).await })
        .unwrap();
    drop(runtime);
    bed.traces.assert_none();
}

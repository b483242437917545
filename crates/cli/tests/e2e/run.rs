//! `run` stands in for its command: status, output, input and signals.

use std::os::unix::fs::MetadataExt;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::bed::{Bed, lacks, skip, wait_until};

#[test]
fn the_exit_status_tells_what_happened() {
    let bed = Bed::new();
    for status in [0, 1, 42, 124, 137, 255] {
        assert_eq!(bed.call(&format!("run -- sh -c 'exit {status}'")).exits(status).stderr, "");
    }
    bed.call("run -- sh -c 'kill -TERM $$'").exits(143);
    bed.call("run -- sh -c 'kill -KILL $$'").exits(137);
    bed.call("run --timeout 0.2s -- sleep 1000").exits(124).complains("timed out");
    bed.call("run --mount missing:/m -- true").fails_with("missing");
    bed.call("run -- /etc/passwd").exits(126).complains("/etc/passwd");
    bed.call("run -- /tmp").exits(126).complains("/tmp");
    bed.call("run -- no-such-program").exits(127).complains("no-such-program");
    bed.traces.assert_none();
}

#[test]
fn json_is_one_object_with_a_typed_outcome() {
    let bed = Bed::new();
    for (line, status, expected) in [
        (
            "-- sh -c 'echo out; echo err >&2; exit 3'",
            3,
            json!({"outcome": "exited", "exit_code": 3, "signal": null,
                   "stdout": "out\n", "stderr": "err\n", "dropped_bytes": 0}),
        ),
        (
            "-- sh -c 'kill $$'",
            143,
            json!({"outcome": "signaled", "exit_code": null, "signal": 15}),
        ),
        ("--timeout 0.2 -- sleep 1000", 124, json!({"outcome": "timed_out", "exit_code": null})),
        ("-- no-such-program", 127, json!({"outcome": "failed_to_start", "exit_code": null})),
        (r"-- printf 'a\377'", 0, json!({"stdout": "a\u{fffd}"})),
    ] {
        let ended = bed.call(&format!("run --json {line}")).exits(status);
        let result: Value = serde_json::from_str(&ended.stdout).unwrap();
        for (key, value) in expected.as_object().unwrap() {
            assert_eq!(result.get(key), Some(value), "{key} of {line}");
        }
        assert!(result["duration_ms"].is_u64() && ended.stderr.is_empty(), "{ended:?}");
    }
}

#[test]
fn a_named_memory_limit_bites_or_is_refused() {
    let bed = Bed::new();
    let hog = "--memory 32m -- sh -c 'head -c 256M /dev/zero | tail'";
    if !bed.has_cgroups() {
        bed.call(&format!("run {hog}")).fails_with("memory-limit");
        return;
    }
    let ended = bed.call(&format!("run {hog}")).exits(137);
    assert!(ended.stderr.contains("32 MiB") && ended.stderr.contains("--memory"), "{ended:?}");
    assert!(bed.call(&format!("run --json {hog}")).stdout.contains(r#""out_of_memory""#));
    bed.traces.assert_none();
}

#[test]
fn input_is_passed_only_on_request_and_exactly() {
    let bed = Bed::new();
    let mut random = fastrand::Rng::with_seed(1);
    bed.write("data", (0..1_000_003).map(|_| random.u8(..)).collect::<Vec<_>>());
    bed.script("pinfold run -i -- cat <data >copy; cmp data copy").ok();
    assert_eq!(bed.ok("run -- cat <data"), "");
    assert_eq!(bed.ok("run -i -- cat <&-"), "");
    assert_eq!(bed.script("yes | pinfold run -i -- head -n 1").ok(), "y");
}

#[test]
fn the_environment_is_only_what_was_asked_for() {
    let bed = Bed::new();
    let show = r#"sh -c 'echo "$A $B ${SECRET-unset} $PWD $(id -un)"'"#;
    let line = format!("B=host SECRET=x pinfold run -e A=b=c -e B -w /tmp -u nobody -- {show}");
    assert_eq!(bed.script(&line).ok(), "b=c host unset /tmp nobody");
    assert_eq!(bed.ok("run printf '%s,' --json -i '' 'a b'"), "--json,-i,,a b,");
}

#[test]
fn any_user_writes_to_a_mount_as_the_caller() {
    let bed = Bed::new();
    bed.ok("run -u 1234 --mount .:/m:rw -- touch /m/file");
    assert_eq!(bed.path("file").metadata().unwrap().uid(), rustix::process::geteuid().as_raw());
    bed.traces.assert_none();
}

#[test]
fn a_closed_output_ends_the_command_quietly() {
    let bed = Bed::new();
    let ended = bed.script("{ pinfold run -- yes || echo $? >status; } | head -n 1").exits(0);
    assert_eq!((&*ended.stdout, &*ended.stderr, &*bed.read("status")), ("y\n", "", "141\n"));
    bed.call("run -- echo lost >/dev/full").fails_with("No space left");
    bed.traces.assert_none();
}

#[test]
fn signals_reach_the_command() {
    let bed = Bed::new();
    for signal in [Signal::INT, Signal::TERM, Signal::QUIT] {
        let number = signal.as_raw();
        let script = format!("trap \"exit 7\" {number}; echo ready; sleep 1000 & wait");
        let running = bed.start(&format!("run -- sh -c '{script}'")).until("ready");
        running.signal(signal);
        running.wait().exits(7);
    }
    bed.traces.assert_none();
}

#[test]
fn a_command_that_ignores_signals_is_killed() {
    let bed = Bed::new();
    let deaf = r#"run -- sh -c 'trap "" INT TERM; echo ready; sleep 1000'"#;
    let running = bed.start(deaf).until("ready");
    running.signal(Signal::TERM);
    running.wait().exits(143);

    let mut running = bed.start(deaf).until("ready");
    wait_until("a repeated Ctrl-C ends it", || {
        running.signal(Signal::INT);
        running.has_ended()
    });
    running.wait().exits(130);
    bed.traces.assert_none();
}

#[test]
fn a_run_that_changed_a_cow_mount_is_kept_unless_told_otherwise() {
    let bed = Bed::new();
    bed.write("project/file", "old");
    let change = "--mount project:/work:cow -- sh -c 'echo new >/work/file'";
    assert_eq!(bed.ok("run --mount project:/work:cow -- cat /work/file"), "old");
    assert_eq!(bed.call(&format!("run --rm {change}")).exits(0).stderr, "");
    bed.traces.assert_none();

    let note = bed.call(&format!("run {change}")).exits(0).stderr;
    let id = bed.ok("ls -q");
    for action in ["diff", "apply", "rm"] {
        assert!(note.contains(&format!("pinfold {action} {id}")), "{note}");
    }
    assert_eq!(bed.state(&id), "stopped");
    bed.ok(&format!("start {id}"));
    assert_eq!(bed.ok(&format!("exec {id} -- cat /work/file")), "new");
    assert_eq!(bed.read("project/file"), "old");
    bed.ok(&format!("rm {id}"));
    bed.traces.assert_none();
}

#[test]
fn a_mount_point_in_a_cow_mount_is_no_change() {
    let bed = Bed::new();
    bed.script("mkdir project data; touch note").ok();
    let mounts = "--mount project:/work:cow --mount data:/work/new/data --mount note:/work/note";
    assert_eq!(bed.call(&format!("run {mounts} -- true")).exits(0).stderr, "");
    bed.traces.assert_none();
    for change in ["touch /work/beside", "touch /work/new/beside", "mkdir /work/new/empty"] {
        bed.ok(&format!("run --name box {mounts} -- {change}"));
        assert_eq!(bed.state("box"), "stopped", "{change}");
        bed.ok("rm box");
    }
    assert_eq!(bed.script("ls -A project").ok(), "");
    bed.traces.assert_none();
}

#[test]
fn a_filesystem_below_a_rw_mount_is_read_only() {
    if !rustix::process::geteuid().is_root() {
        return skip("only root can mount a filesystem");
    }
    if lacks(&["unshare", "mount"]) {
        return;
    }
    let bed = Bed::new();
    let script = "mkdir -p project/below; mount -t tmpfs none project/below
        echo seen >project/below/file
        pinfold run --mount project:/m:rw -- sh -c 'cat /m/below/file; touch /m/new /m/below/new'";
    bed.write("script", script);
    let ended = bed.script("unshare -m sh -e script").exits(1);
    assert!(ended.stdout == "seen\n" && ended.stderr.contains("Read-only"), "{ended:#?}");
    assert!(bed.path("project/new").exists());
    bed.traces.assert_none();
}

//! A detached sandbox and its commands, from `create` on.

use rustix::process::Signal;
use serde_json::json;

use crate::bed::{Bed, lacks, wait_until};

#[test]
fn a_sandbox_is_listed_and_described() {
    let bed = Bed::new();
    assert_eq!(bed.json("ls --json"), json!([]));
    let id = bed.ok("create --name box --label team=red -e A=hidden -w /tmp");
    let listed = bed.json("ls --json");
    let fields = ["id", "name", "provider", "state"].map(|key| &listed[0][key]);
    assert_eq!(fields, [&id, "box", "native", "running"]);
    let inspected = bed.json(&format!("inspect {id} --json"));
    listed[0].as_object().unwrap().iter().for_each(|(key, it)| assert_eq!(&inspected[key], it));
    assert_eq!(bed.ok("ls -q"), id);
    let table = bed.ok("ls");
    let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().take(4).collect();
    assert_eq!(row, [&id, "box", "native", "running"]);

    let text = bed.ok("inspect box");
    let enforcement = if bed.has_cgroups() { "4096 (hard)" } else { "4096 (soft)" };
    assert!(text.contains("team=red") && text.contains(enforcement), "{text}");
    assert!(!text.contains("hidden"), "{text}");
    assert_eq!(bed.ok("exec box -- sh -c 'echo $A $PWD'"), "hidden /tmp");
    assert_eq!(bed.ok("exec box -e A=own -w / -- sh -c 'echo $A $PWD'"), "own /");
}

#[test]
fn a_create_with_an_id_can_be_repeated() {
    let (bed, id) = (Bed::new(), format!("chosen-{}", fastrand::u32(..)));
    assert_eq!(bed.ok(&format!("create --id {id}")), id);
    assert_eq!(bed.json(&format!("create --id {id} --json"))["id"], id);
    bed.call(&format!("create --id {id} -e A=b")).fails_with("another spec");
    assert_eq!(bed.ok("ls -q"), id);
}

#[test]
fn a_detached_command_is_attached_to_and_runs_once() {
    let bed = Bed::with_box();
    let job = "sh -c 'echo first; until [ -e /tmp/go ]; do sleep .1; done; echo second; exit 4'";
    let id = bed.ok(&format!("exec box --detach -- {job}"));
    let onlooker = bed.start(&format!("attach box {id}")).until("first");
    onlooker.signal(Signal::INT);
    onlooker.wait().exits(130);
    assert_eq!(bed.json("ps box --json")[0]["state"], "running");

    bed.ok("exec box -- touch /tmp/go");
    assert_eq!(bed.call(&format!("attach box {id}")).exits(4).stdout, "first\nsecond\n");
    assert_eq!(bed.call(&format!("attach box {id} --offset 6")).exits(4).stdout, "second\n");
    assert!(bed.ok("ps box").contains("exited (4)"));

    for _ in 0..2 {
        bed.ok("exec box --id once -- sh -c 'echo ran >>/tmp/count'");
    }
    assert_eq!(bed.ok("exec box -- cat /tmp/count"), "ran");
    bed.call("exec box --detach -- no-such-program").exits(127).complains("no-such-program");
}

#[test]
fn kill_ends_a_command_or_signals_it() {
    let bed = Bed::with_box();
    for (id, flag, status, outcome) in [("a", "", 137, "killed"), ("b", "-s term", 143, "signaled")]
    {
        let started = bed.json(&format!("exec box -d --json --id {id} -- sleep 1000"));
        assert_eq!(started, json!({ "id": id }));
        bed.ok(&format!("kill box {id} {flag}"));
        let ended = bed.call(&format!("attach box {id} --json")).exits(status);
        assert!(ended.stdout.contains(&format!(r#""outcome":"{outcome}""#)), "{ended:?}");
    }
    assert!(!bed.traces.has_process("sleep"));
}

#[test]
fn stats_count_the_workload() {
    let bed = Bed::with_box();
    bed.ok("exec box -d -- sleep 1000");
    let stats = bed.json("stats box --json");
    assert!(stats["pids"] == 1 && stats["cpu_ms"].is_u64(), "{stats}");
    assert!(stats["memory_bytes"].as_u64() > Some(0), "{stats}");
    assert!(bed.ok("stats box").contains("memory"));
}

#[test]
fn pause_freezes_commands_until_resume() {
    let bed = Bed::new();
    bed.write("shared/beat", "");
    bed.ok("create --name box --mount shared:/shared:rw");
    bed.ok("exec box -d -- sh -c 'while :; do echo >>/shared/beat; sleep .01; done'");
    let beats = || bed.read("shared/beat").len();
    wait_until("it beats", || beats() > 0);
    bed.ok("pause box");
    let frozen = beats();
    bed.ok("pause box");
    assert_eq!(bed.state("box"), "paused");
    bed.call("exec box -- true").fails_with("resume");
    bed.ok("run -- sleep .2");
    assert_eq!(beats(), frozen);
    bed.ok("resume box");
    assert_eq!(bed.state("box"), "running");
    wait_until("it beats again", || beats() > frozen);
}

#[test]
fn stop_ends_processes_and_start_finds_the_files() {
    let bed = Bed::with_box();
    for _ in 0..2 {
        bed.ok("exec box -- sh -c 'echo line >>/root/log; sleep 1000 &'");
        bed.ok("stop box");
        bed.ok("stop box");
        assert!(bed.state("box") == "stopped" && !bed.traces.has_process("sleep"));
        bed.call("exec box -- true").fails_with("pinfold start");
        bed.ok("start box");
        bed.ok("start box");
    }
    assert_eq!(bed.ok("exec box -- cat /root/log"), "line\nline");
}

#[test]
fn concurrent_creates_of_one_name_make_one_sandbox() {
    let bed = Bed::new();
    let racers: Vec<_> = (0..8).map(|_| bed.start("create --name box")).collect();
    let (won, lost): (Vec<_>, Vec<_>) =
        racers.into_iter().map(|racer| racer.wait()).partition(|ended| ended.status == 0);
    assert_eq!(won.len(), 1, "{won:#?} {lost:#?}");
    lost.into_iter().for_each(|ended| _ = ended.fails_with("already a sandbox named `box`"));
    assert_eq!(bed.ok("ls -q"), won[0].stdout.trim());
    bed.ok("rm box");
    bed.traces.assert_none();
}

#[test]
fn doctor_gives_a_fix_for_all_that_is_not_ok() {
    let bed = Bed::new();
    let report = bed.json("doctor --json");
    assert_eq!(report[0]["provider"], "native");
    for check in report[0]["checks"].as_array().unwrap() {
        assert!(check["verdict"] == "ok" || check["fix"].is_string(), "{check}");
    }
    bed.traces.assert_none();
}

#[test]
fn completions_know_the_commands_and_flags() {
    let bed = Bed::new();
    for shell in ["bash", "zsh", "fish"] {
        let script = bed.ok(&format!("completions {shell}"));
        assert!(script.contains("inspect") && script.contains("memory"), "{shell}");
    }
    if !lacks(&["bash"]) {
        let complete = "source <(pinfold completions bash); COMP_WORDS=(pinfold run --mem)
                        COMP_CWORD=2; _pinfold pinfold --mem run; echo $COMPREPLY";
        assert_eq!(bed.script(&format!("bash -c '{complete}'")).ok(), "--memory");
    }
}

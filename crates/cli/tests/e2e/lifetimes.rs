//! Repeated creates, the flags and settings for timeouts, and the filters of `ls`.

use std::io::Write;
use std::net::TcpListener;
use std::thread;

use rustix::process::Signal;
use serde_json::Value;

use crate::bed::{Bed, Running, is_slow, lacks};
use crate::crashes::at_random_moments;

#[test]
fn a_killed_create_can_be_repeated() {
    let bed = Bed::new();
    at_random_moments(&bed, 16, "create --id box --ttl 1h", |running| {
        running.signal(Signal::KILL);
        running.wait();
        assert!(bed.json("create --id box --ttl 1h --json")["deadline_ms"].is_u64());
        bed.call("create --id box --ttl 2h").fails_with("another spec");
        assert_eq!(bed.ok("ls -q"), "box");
        bed.ok("rm box");
    });
}

#[test]
fn a_repeated_create_completes_the_network_and_secrets() {
    if lacks(&["bash"]) {
        return;
    }
    let (bed, listener) = (Bed::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || listener.incoming().flatten().for_each(|mut it| _ = it.write(b"hi\n")));
    let create = |host: &str| {
        let line = format!(
            "create --id box --json --allow host.pinfold.internal:{port} --secret TOKEN@{host}"
        );
        let mut command = bed.command("pinfold");
        command.args(line.split(' ')).env_remove("HTTPS_PROXY").env("TOKEN", "a-long-secret-value");
        Running::start(&mut command)
    };
    let began = std::time::Instant::now();
    create("a.test").wait().ok();
    let (span, rounds) = (began.elapsed(), if is_slow() { 2 } else { 8 });
    for round in 0..=rounds {
        let info: Value = serde_json::from_str(&create("a.test").wait().ok()).unwrap();
        assert!(info["missing_secrets"] == Value::Array(vec![]) && info["fault"].is_null());
        let greeting =
            format!("exec box -- bash -c 'head -1 </dev/tcp/host.pinfold.internal/{port}'");
        assert_eq!(bed.ok(&greeting), "hi");
        create("b.test").wait().fails_with("another spec");
        assert_eq!(bed.ok("ls -q"), "box");
        bed.ok("rm box");
        if round < rounds {
            let running = create("a.test");
            thread::sleep(span * round / rounds);
            running.signal(Signal::KILL);
            running.wait();
        }
    }
}

#[test]
fn a_killed_owner_takes_a_sandbox_with_a_network_and_a_deadline_with_it() {
    let bed = Bed::new();
    let mut command = bed.command("pinfold");
    command.args("run --ttl 1h --allow a.test -- sh -c".split(' ')).arg("echo ready; sleep 1000");
    Running::start(command.env_remove("HTTPS_PROXY")).until("ready").signal(Signal::KILL);
    bed.traces.assert_none();
}

#[test]
fn the_idle_limit_is_15_minutes_unless_set() {
    let bed = Bed::new();
    let idle = |variable: &str, flags: &str| {
        let json = bed.script(&format!("PINFOLD_IDLE={variable} pinfold create --json {flags}"));
        serde_json::from_str::<Value>(&json.ok()).unwrap()["idle_ms"].as_u64()
    };
    assert_eq!(idle("", "--name box"), Some(900_000));
    assert!(bed.ok("inspect box").contains("15m"));
    assert_eq!(idle("", "--idle never"), None);
    bed.write("../home/config.toml", "idle = '2h'");
    assert_eq!(idle("", ""), Some(7_200_000));
    assert_eq!(idle("Never", ""), None);
    assert_eq!(idle("never", "--idle 1h"), Some(3_600_000));
    bed.script("PINFOLD_IDLE=soon pinfold create").fails_with("PINFOLD_IDLE");
}

#[test]
fn a_command_that_a_timeout_cuts_short_says_so() {
    let bed = Bed::new();
    bed.ok(if is_slow() { "create --name box --ttl 20s" } else { "create --name box --ttl 1s" });
    let stderr = bed.call("exec box -- sleep 1000").exits(125).stderr;
    assert!(stderr.contains("its time to live was over"), "{stderr}");
}

#[test]
fn a_bad_timeout_is_refused() {
    let bed = Bed::new();
    for (flags, complaint) in
        [("--ttl 0", "time to live"), ("--idle soon", "soon"), ("--on-timeout halt", "halt")]
    {
        bed.call(&format!("create {flags}")).fails_with(complaint);
    }
    bed.call("extend absent 1h").fails_with("no sandbox `absent`");
    bed.traces.assert_none();
}

#[test]
fn ls_filters_by_label_state_and_provider() {
    let bed = Bed::new();
    bed.ok("create --id a --label team=red --label note=x=y");
    bed.ok("create --id b --label team=blue");
    bed.ok("create --id c");
    bed.ok("stop b");
    bed.ok("pause c");
    for (filter, expected) in [
        ("--label team", "a b"),
        ("--label team=red", "a"),
        ("--label team=", ""),
        ("--label team --label note=x=y", "a"),
        ("--state stopped,paused", "b c"),
        ("--state stopped --state running --label team=blue", "b"),
        ("--provider native", "a b c"),
    ] {
        assert_eq!(bed.ok(&format!("ls -q {filter}")).replace('\n', " "), expected, "{filter}");
    }
    assert!(bed.ok("ls --label note").ends_with("note=x=y,team=red"));
    assert_eq!(bed.json("ls --json --state lost"), Value::Array(vec![]));
    bed.call("ls --state asleep").fails_with("asleep");
    bed.call("ls --provider absent").fails_with("absent");
}

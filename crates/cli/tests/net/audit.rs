//! The log of decisions, and the advice that is drawn from it.

use serde_json::Value;

use crate::site::Site;

fn summary(decision: &Value) -> String {
    ["action", "host", "port", "allowed"].map(|key| decision[key].to_string()).join(" ")
}

/// What is between the backquotes of pinfold's advice.
fn advice(stderr: &str) -> &str {
    let (_, advice) = stderr.split_once("if you trust that").expect(stderr);
    advice.split('`').nth(1).unwrap()
}

#[test]
#[ignore = "needs tests/internet/run"]
fn every_decision_is_logged() {
    let site = Site::with_box("--allow $WEB:443 --allow $FAR --secret TOKEN@$WEB");
    let script = "get -H \"Authorization: Bearer $TOKEN\" https://$WEB
        ! get http://$WEB; ! get http://$OTHER; ! get -H \"Host: $OTHER\" http://$FAR";
    site.inside(script).ok();
    let all = Vec::from_iter(site.audit("").iter().map(summary));
    for (action, zone, rest) in [
        ("lookup", "web", "null true"),
        ("connect", "web", "443 true"),
        ("secret", "web", "443 true"),
        ("connect", "web", "80 false"),
        ("lookup", "other", "null false"),
        ("request", "other", "80 false"),
    ] {
        let line = format!("{action:?} {:?} {rest}", site.name(zone));
        assert!(all.contains(&line), "no {line} in {all:#?}");
    }
    let denied = Vec::from_iter(site.audit("--denied").iter().map(summary));
    assert_eq!(denied, Vec::from_iter(all.into_iter().filter(|it| it.ends_with("false"))));
    site.ok("stop box");
    assert!(site.ok("audit box").contains(&format!("{}:443", site.name("web"))));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn the_printed_command_allows_what_was_denied() {
    let site = Site::with_box("--allow $FAR:443");
    for url in ["https://$WEB", "http://$FAR", "http://[2001:db8:2::10]", "http://10.9.0.10"] {
        let get = format!("get {url}");
        site.host(advice(&site.denied(&get, "denied").stderr)).ok();
        assert_eq!(site.inside(&get).exits(0).stderr, "");
    }
    // An earlier command's denials do not explain this failure.
    assert_eq!(site.inside("false").exits(1).stderr, "");
}

#[test]
#[ignore = "needs tests/internet/run"]
fn run_prints_the_flag_and_writes_its_log() {
    let site = Site::new();
    let run = |flags: &str| {
        let get = "curl -fsSL \"https://$WEB/redirect?https://$OTHER\"";
        site.host(&format!("pinfold run --audit log --allow $WEB {flags} -- {get}"))
    };
    let failed = run("").exits(6);
    assert_eq!(run(advice(&failed.stderr)).ok(), site.hello("other"));
    let log = site.bed.read("log");
    let log = Vec::from_iter(log.lines().map(|it| summary(&serde_json::from_str(it).unwrap())));
    for line in [r#""lookup" "@" null false"#, r#""connect" "@" 443 true"#] {
        assert!(log.contains(&line.replace('@', &site.name("other"))), "{log:#?}");
    }
    site.bed.traces.assert_none();
}

#[test]
#[ignore = "needs tests/internet/run"]
fn a_server_that_is_down_is_not_called_a_denial() {
    let site = Site::with_box("--allow $WEB --allow $HIDDEN");
    let refused = site.denied("get http://$WEB:81", "Connection refused");
    let unknown = site.denied("get http://$HIDDEN", "the host finds no such name");
    assert!(!(refused.stderr + &unknown.stderr).contains("denied"));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn a_run_that_times_out_keeps_its_log() {
    let site = Site::new();
    let script = "sh -c \"curl -fsS http://$OTHER; sleep 1000\"";
    let ended = site.host(&format!("pinfold run --allow $WEB --ttl 5s --audit log -- {script}"));
    assert!(ended.exits(124).stderr.contains(&format!("--allow {}", site.name("other"))));
    assert!(site.host("cat log").ok().contains(&site.name("other")));
}

//! How long an open port lasts.

use rustix::process::Signal;
use serde_json::json;

use crate::bed::{Bed, wait_until};
use crate::traces::KEEPER;

#[test]
fn asking_again_gives_the_same_url_and_the_list_has_it() {
    let bed = Bed::with_box();
    assert_eq!(bed.json("port box --json"), json!([]));
    let lines = ["port box 3000", "port box 3000 --tcp", "port box 3001 --public"];
    let urls = lines.map(|line| bed.ok(line));
    assert_eq!(lines.map(|line| bed.ok(line)), urls);
    let (table, list) = (bed.ok("port box"), bed.json("port box --json"));
    assert_eq!(Vec::from_iter(table.lines().filter_map(|it| it.split(' ').next_back())), urls);
    let list = list.as_array().unwrap().iter().map(|it| json!([it["port"], it["access"]]));
    assert_eq!(
        json!(Vec::from_iter(list)),
        json!([[3000, "token"], [3000, "tcp"], [3001, "public"]])
    );
}

#[test]
fn closing_a_port_voids_its_token_and_ends_its_connections() {
    let (bed, port) = Bed::with_preview();
    bed.serve("box", "127.0.0.1", 3001);
    let (tcp, neighbour) = (bed.port("box 3000 --tcp"), bed.port("box 3001"));
    let [mut events, mut socket, mut plain] = [&port, &port, &tcp].map(|it| it.connect());
    events.ask("GET /events HTTP/1.1", "").head().unwrap().is(200, "");
    plain.ask("GET /events HTTP/1.1", "").head().unwrap().is(200, "");
    let cookie = port.cookie(&port.token);
    let upgrade = [&cookie, "Connection: Upgrade", "Upgrade: websocket", "Sec-WebSocket-Key: a"];
    socket.send("GET /socket HTTP/1.1", &upgrade, b"");
    socket.head().unwrap().is(101, "");

    bed.ok("port box 3000 --close");
    assert!(port.is_closed());
    assert!(events.is_ended() && socket.is_ended() && plain.is_ended());
    assert_eq!(bed.ok("port box").lines().count(), 1);
    neighbour.visit().is(200, "hello");
    bed.ok("port box 3000 --close");

    let again = bed.port(&format!("box 3000 --listen {}", port.address));
    port.visit().is(403, "token");
    again.visit().is(200, "hello");
}

#[test]
fn a_url_works_again_after_a_stop_and_a_start() {
    let (bed, port) = Bed::with_preview();
    bed.ok("stop box");
    wait_until("it is closed", || port.is_closed());
    assert!(bed.ok("port box").contains(&port.url));
    bed.call("port box 3001").fails_with("pinfold start");
    bed.ok("start box");
    bed.serve("box", "127.0.0.1", 3000);
    port.visit().is(200, "hello");
}

#[test]
fn the_next_call_restores_the_previews_of_a_killed_keeper() {
    let (bed, port) = Bed::with_preview();
    for call in ["ls", "exec box -- true", "port box"] {
        assert!(bed.traces.signal(KEEPER, Signal::KILL));
        wait_until("it is gone", || !bed.traces.has_process(KEEPER) && port.is_closed());
        bed.ok(call);
        wait_until(&format!("`{call}` restores it"), || !port.is_closed());
        port.visit().is(200, "hello");
        port.get("/", &[]).is(403, "token");
    }
}

#[test]
fn a_fork_has_none_of_its_parents_ports() {
    let (bed, port) = Bed::with_preview();
    let fork = bed.ok("fork box");
    assert_eq!(bed.json(&format!("port {fork} --json")), json!([]));
    let own = bed.port(&format!("{fork} 3000"));
    own.get(&format!("/?pinfold_token={}", port.token), &[]).is(403, "token");
    port.visit().is(200, "hello");
}

#[test]
fn removing_a_sandbox_closes_its_ports() {
    let (bed, port) = Bed::with_preview();
    let mut visitor = port.connect();
    visitor.ask("GET / HTTP/1.1", "").reply().unwrap().is(200, "hello");
    bed.ok("rm box");
    assert!(visitor.is_ended());
    wait_until("it is closed", || port.is_closed());
    bed.traces.assert_none();
}

#[test]
fn a_run_has_ports_for_as_long_as_it_lasts() {
    let bed = Bed::new();
    let wait = "echo ready; until [ -e /tmp/done ]; do sleep 0.1; done";
    let run = bed.start(&format!("run --name job -- sh -c '{wait}'")).until("ready");
    bed.serve("job", "127.0.0.1", 3000);
    let port = bed.port("job 3000");
    port.visit().is(200, "hello");
    // The sandbox may end before this command has.
    bed.call("exec job -- touch /tmp/done");
    run.wait().ok();
    wait_until("it is closed", || port.is_closed());
    bed.traces.assert_none();
}

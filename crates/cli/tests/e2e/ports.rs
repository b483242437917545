//! Who gets into a sandbox's ports, and from where.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};

use crate::bed::{Bed, is_slow, lacks, wait_until};
use crate::ports_bed::noise;

/// Gives `client` the printed URL of each kind of server, and then that of a redirect.
fn reaches_every_server(client: &str) {
    let bed = Bed::new();
    bed.script("unset HTTPS_PROXY; pinfold create --name ruled --allow unused.test").ok();
    bed.ok("create --name closed");
    let has_v6 = TcpListener::bind("[::1]:0").is_ok();
    let hosts = ["127.0.0.1", "0.0.0.0"].into_iter().chain(has_v6.then_some("::1"));
    for (host, port) in hosts.zip(3000..) {
        for sandbox in ["closed", "ruled"] {
            bed.serve(sandbox, host, port);
            let url = bed.ok(&format!("port {sandbox} {port}"));
            assert_eq!(bed.script(&format!("{client} '{url}'")).ok(), "hello", "{sandbox} {host}");
        }
    }
    let port = bed.port("closed 3000");
    let url = port.url.replace("/?", "/away?");
    assert_eq!(bed.script(&format!("{client} '{url}'")).ok(), "hello");
    assert!(!bed.seen("closed").contains(&port.token));
}

#[test]
fn the_printed_url_works_in_urllib() {
    let script = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode())";
    reaches_every_server(&format!("python3 -c '{script}'"));
}

#[test]
fn the_printed_url_works_in_curl() {
    if !lacks(&["curl"]) {
        reaches_every_server("curl -fsSL");
    }
}

#[test]
fn the_printed_url_works_in_node() {
    if !lacks(&["node"]) {
        let script = "fetch(process.argv[1]).then(it => it.text()).then(console.log)";
        reaches_every_server(&format!("node -e '{script}'"));
    }
}

#[test]
fn a_token_opens_its_one_port_and_no_other() {
    let (bed, port) = Bed::with_preview();
    bed.ok("create --name other");
    let others = ["box 3001", "other 3000"].map(|it| bed.port(it));
    let attempts = |token: &str| {
        [
            port.get(&format!("/?pinfold_token={token}"), &[]),
            port.get("/", &[&port.cookie(token)]),
            port.get("/", &[&format!("X-Pinfold-Token: {token}")]),
        ]
        .map(|reply| reply.status)
    };
    port.get("/", &[]).is(403, "pinfold port");
    port.get("/socket", &["Connection: Upgrade", "Upgrade: websocket"]).is(403, "token");
    let (long, wrong) = (port.token.clone() + "A", "A".repeat(port.token.len()));
    for token in ["", &port.token[..8], &long, &wrong, &others[0].token, &others[1].token] {
        assert_eq!(attempts(token), [403; 3], "{token}");
    }
    port.get("/", &[&others[0].cookie(&others[0].token)]).is(403, "token");
    assert_eq!(bed.seen("box"), "");
    assert_eq!(attempts(&port.token), [200; 3]);

    // One request's token does not vouch for the next on the same connection.
    let mut visitor = port.connect();
    visitor.ask("GET / HTTP/1.1", "").reply().unwrap().is(200, "hello");
    visitor.send("GET / HTTP/1.1", &[], b"");
    visitor.reply().unwrap().is(403, "token");
}

#[test]
fn the_server_sees_all_but_the_token() {
    let (bed, port) = Bed::with_preview();
    let token = &port.token;
    let cookies = format!("{}; a=1; pinfold_preview_1=another; b=2", port.cookie(token));
    let (header, referer) = (format!("X-Pinfold-Token: {token}"), format!("Referer: {}", port.url));
    let target = format!("/p?x=%20&pinfold_token={token}&y");
    port.get(&target, &[&cookies, &header, &referer]).is(200, "hello");
    port.get("/", &[&header, &format!("{referer}&é")]).is(200, "hello");
    port.get("/", &[&header, "Referer: http://kept.test/"]).is(200, "hello");
    let seen = bed.seen("box");
    assert!(!seen.contains(token) && !seen.to_lowercase().contains("pinfold"), "{seen}");
    for kept in ["GET /p?x=%20&y HTTP", ": a=1; b=2\n", "kept.test", &port.address.to_string()] {
        assert!(seen.contains(kept), "no {kept} in {seen}");
    }

    // Nor can it set the cookie of a preview.
    let cookies = ["a=1", "pinfold_preview_1=x", "b=2"].map(|it| format!("Set-Cookie: {it}\r\n"));
    let raw = format!("HTTP/1.0 200 OK\r\n{}\r\n", cookies.concat());
    let reply = port.connect().ask("POST /raw HTTP/1.1", raw).reply().unwrap();
    assert_eq!(reply.header("set-cookie"), ["a=1", "b=2"]);
}

#[test]
fn only_a_browser_is_sent_on_to_an_address_without_the_token() {
    let (_bed, port) = Bed::with_preview();
    let target = format!("//other.test/?a=1&pinfold_token={}", port.token);
    for sign in ["Sec-Fetch-Dest: document", "Upgrade-Insecure-Requests: 1"] {
        let reply = port.get(&target, &[sign]).is(302, "");
        assert_eq!(reply.header("location"), ["/other.test/?a=1"]);
        assert!(reply.header("set-cookie")[0].contains("HttpOnly"));
    }
    port.get(&target, &["Accept: text/html, */*"]).is(200, "hello");
}

#[test]
fn the_cookie_is_no_use_to_a_page_of_another_origin() {
    let (bed, port) = Bed::with_preview();
    let get = |headers: &[&str]| port.get("/", &[&[&*port.cookie(&port.token)], headers].concat());
    get(&[&format!("Origin: http://{}:1", port.address.ip())]).is(403, "another origin");
    get(&["Origin: null"]).is(403, "another origin");
    get(&["Sec-Fetch-Site: same-site", "Sec-Fetch-Dest: script"]).is(403, "another origin");
    assert_eq!(bed.seen("box"), "");
    get(&[&format!("Origin: http://{}", port.address)]).is(200, "hello");
    get(&["Sec-Fetch-Site: same-origin", "Origin: null"]).is(200, "hello");
    get(&["Sec-Fetch-Site: cross-site", "Sec-Fetch-Dest: document"]).is(200, "hello");
}

#[test]
fn a_preview_can_be_made_public_and_protected_again() {
    let (bed, first) = Bed::with_preview();
    let public = bed.port("box 3000 --public");
    assert_eq!(public.url, format!("http://{}/", public.address));
    assert!(first.is_closed());
    public.get("/", &["Host: rebound.test"]).is(403, "localhost");
    public.get("/", &["Host: localhost.rebound.test:80"]).is(403, "localhost");
    assert_eq!(bed.seen("box"), "");
    public.visit().is(200, "hello");
    for host in ["LocalHost:80", "app.localhost", "[::1]:80"] {
        public.get("/", &[&format!("Host: {host}")]).is(200, "hello");
    }

    let again = bed.port("box 3000");
    assert!(public.is_closed());
    again.get("/", &[]).is(403, "token");
    again.get(&format!("/?pinfold_token={}", first.token), &[]).is(403, "token");
    again.visit().is(200, "hello");
}

#[test]
fn each_preview_has_a_loopback_address_of_its_own() {
    let bed = Bed::with_box();
    bed.ok("create --name other");
    let ports = ["box 3000", "box 3001 --public", "other 3000", "box 3000 --tcp"];
    let mut hosts = ports.map(|it| bed.port(it).address.ip());
    hosts.sort();
    assert!(hosts.iter().all(|it| it.is_loopback()), "{hosts:?}");
    assert!(hosts.windows(2).all(|pair| pair[0] != pair[1]), "{hosts:?}");
    // It is bound to that address, and not to all of them.
    let port = bed.port("box 3000").address.port();
    assert!(TcpStream::connect((Ipv4Addr::new(127, 0, 0, 77), port)).is_err());
}

#[test]
fn listen_chooses_the_address() {
    let (bed, _) = Bed::with_preview();
    let wide = bed.call("port box 3000 --listen 0.0.0.0").exits(0);
    assert!(wide.stderr.contains("other machines can reach 0.0.0.0:"), "{wide:?}");
    assert!(wide.stdout.starts_with("http://127.0.0.1:"), "{wide:?}");
    assert!(bed.ok("port box").contains("0.0.0.0:"));

    let port = bed.port("box 3000 --listen 127.0.0.78");
    assert_eq!(port.address.ip(), Ipv4Addr::new(127, 0, 0, 78));
    assert_eq!(bed.port(&format!("box 3000 --listen {}", port.address)), port);
    // An address that is taken leaves the old opening as it was.
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let number = taken.local_addr().unwrap().port();
    bed.call(&format!("port box 3000 --listen {number}")).fails_with("cannot listen on 127.0.0.1:");
    port.visit().is(200, "hello");
    assert!(bed.call("port box 3000 --listen nowhere").stderr.contains("0.0.0.0:8080"));
}

#[test]
fn tcp_carries_a_greeting_a_half_close_and_bulk_both_ways() {
    let bed = Bed::with_box();
    let server = "import socket
peer = socket.create_server(('127.0.0.1', 5432)); print('ready', flush=True); peer = peer.accept()[0]
peer.sendall(b'greeting\\n'); peer.sendall(peer.makefile('rb').read())";
    bed.write("echo.py", server);
    let port = bed.port("box 5432 --tcp");
    assert_eq!(port.url, format!("tcp://127.0.0.1:{}", port.address.port()));
    let server = bed.start("exec box -- python3 -c \"$(cat echo.py)\"").until("ready");
    let (mut visitor, sent) = (port.connect(), noise(if is_slow() { 7 } else { 70 }));
    assert_eq!(visitor.line().unwrap(), "greeting");
    visitor.stream.get_mut().write_all(&sent).unwrap();
    visitor.stream.get_mut().shutdown(Shutdown::Write).unwrap();
    let mut received = Vec::new();
    visitor.stream.read_to_end(&mut received).unwrap();
    assert!(received == sent, "{} of {} bytes", received.len(), sent.len());
    server.wait().ok();

    // With nobody there, the visitor is not left to think that the answer was empty.
    wait_until("it is reset", || {
        TcpStream::connect(port.address).and_then(|mut it| it.read(&mut [0])).is_err()
    });
}

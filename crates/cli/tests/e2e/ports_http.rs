//! What a preview makes of the many ways to speak HTTP.

use std::io::ErrorKind;

use crate::bed::{Bed, is_slow};
use crate::ports_bed::noise;

#[test]
fn a_port_can_be_opened_before_its_server() {
    let bed = Bed::with_box();
    let opened = bed.call("port box 3000").exits(0);
    assert!(opened.stderr.contains("nothing listens"), "{opened:?}");
    let port = bed.port("box 3000");
    port.visit().is(502, "nothing listens on the sandbox's port 3000");
    bed.serve("box", "127.0.0.1", 3000);
    port.visit().is(200, "hello");
    assert_eq!(bed.call("port box 3000").stderr, "");
}

#[test]
fn one_connection_carries_every_kind_of_reply() {
    let (_bed, port) = Bed::with_preview();
    let mut visitor = port.connect();
    let head = visitor.ask("HEAD / HTTP/1.1", "").head().unwrap().is(200, "");
    assert_eq!(head.header("content-length"), ["5"]);
    for raw in [
        "HTTP/1.0 200 OK\r\n\r\nwhole",
        "HTTP/1.0 200 OK\r\nContent-Length: 5\r\n\r\nwhole",
        "HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n\
         2\r\nwh\r\n3\r\nole\r\n0\r\n\r\n",
        "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 2\r\n\
         Transfer-Encoding: chunked\r\n\r\n5\r\nwhole\r\n0\r\n\r\n",
        "HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\nConnection: close\r\n\r\nwhole",
    ] {
        assert_eq!(visitor.ask("POST /raw HTTP/1.1", raw).reply().unwrap().body, b"whole", "{raw}");
    }
    visitor.ask("POST /raw HTTP/1.1", "HTTP/1.0 304 Same\r\n\r\n").head().unwrap().is(304, "");
    visitor.ask("POST /raw HTTP/1.1", "SSH-2.0-x\r\n").reply().unwrap().is(502, "broke off");
    visitor.ask("GET / HTTP/1.0", "").reply().unwrap().is(200, "hello");
}

#[test]
fn large_bodies_pass_whole_both_ways() {
    let (_bed, port) = Bed::with_preview();
    let (mut visitor, sent) = (port.connect(), noise(if is_slow() { 3 } else { 30 }));
    assert!(visitor.ask("POST /echo HTTP/1.1", &sent).reply().unwrap().body == sent);

    let chunk = |it: &[u8]| [format!("{:x}\r\n", it.len()).as_bytes(), it, b"\r\n"].concat();
    let chunks = Vec::from_iter(sent.chunks(70_001).chain([&[][..]]).map(chunk)).concat();
    let headers = [&*port.cookie(&port.token), "Transfer-Encoding: chunked"];
    visitor.send("POST /echo HTTP/1.1", &headers, &chunks);
    assert!(visitor.reply().unwrap().body == sent);

    // Only the end of the connection marks the end of this body.
    let raw = [b"HTTP/1.0 200 OK\r\n\r\n", &sent[..]].concat();
    for line in ["POST /raw HTTP/1.1", "POST /raw HTTP/1.0"] {
        assert!(visitor.ask(line, &raw).reply().unwrap().body == sent, "{line}");
    }
}

#[test]
fn a_reply_that_is_cut_short_does_not_look_whole() {
    let (_bed, port) = Bed::with_preview();
    for rest in ["Content-Length: 9\r\n\r\npart", "Transfer-Encoding: chunked\r\n\r\n4\r\npart\r\n"]
    {
        for line in ["POST /raw HTTP/1.1", "POST /raw HTTP/1.0"] {
            let reply = port.connect().ask(line, format!("HTTP/1.1 200 OK\r\n{rest}")).reply();
            let kind = reply.expect_err(line).kind();
            assert!(
                matches!(kind, ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset),
                "{kind}"
            );
        }
    }
}

#[test]
fn a_visitors_connection_outlives_a_restart_of_the_server() {
    let bed = Bed::with_box();
    let server = bed.serve("box", "127.0.0.1", 3000);
    let mut visitor = bed.port("box 3000").connect();
    visitor.ask("GET / HTTP/1.1", "").reply().unwrap().is(200, "hello");
    bed.ok(&format!("kill box {server}"));
    bed.call(&format!("attach box {server}"));
    bed.serve("box", "127.0.0.1", 3000);
    visitor.ask("GET / HTTP/1.1", "").reply().unwrap().is(200, "hello");

    // A server that drops a kept connection is seen to, so that the client can ask again.
    let dropped = visitor.ask("POST /raw HTTP/1.1", "").head();
    assert_eq!(dropped.unwrap_err().kind(), ErrorKind::UnexpectedEof);
}

use rustls::{ClientConfig, ClientConnection, RootCertStore};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;
use crate::Authorities;
use crate::pump::tests::pair;

const GOOD: &str = "GET / HTTP/1.1\r\nHost: good.test\r\n\r\n";
const EVIL: &str = "GET / HTTP/1.1\r\nHost: evil.test\r\n\r\n";

/// Sends `bytes` in pieces of at most `piece`, after the server has said `greeting`. Returns
/// whether the screen let all of it pass, and what the server got.
async fn send(port: u16, greeting: &str, bytes: &[u8], piece: usize) -> (bool, Vec<u8>) {
    let ((mut client, inside), (outside, mut server)) = (pair().await, pair().await);
    let claim = |name: &str| if name == "good.test" { Ok(()) } else { Err(Denial::new("no")) };
    let screen = async {
        let judge = Judge { port, is_strict: true, claim: &claim };
        let ended = Screen::new(&inside, &outside, judge, None).run(true).await;
        drop((inside, outside));
        !matches!(ended, Err(Fault::Denied(..)))
    };
    let talk = async {
        client.read_exact(&mut vec![0; greeting.len()]).await.unwrap();
        let mut random = fastrand::Rng::with_seed(piece as u64);
        let mut rest = bytes;
        while !rest.is_empty() {
            let (now, later) = rest.split_at(random.usize(1..=piece).min(rest.len()));
            let _ = client.write_all(now).await;
            tokio::task::yield_now().await;
            rest = later;
        }
        let _ = client.shutdown().await;
    };
    let listen = async move {
        let mut received = Vec::new();
        server.write_all(greeting.as_bytes()).await.unwrap();
        let _ = server.read_to_end(&mut received).await;
        received
    };
    let (passed, (), received) = tokio::join!(screen, talk, listen);
    (passed, received)
}

fn hello(name: &str, record: Option<usize>) -> Vec<u8> {
    let config = ClientConfig::builder_with_provider(Authorities::crypto());
    let config = config.with_safe_default_protocol_versions().unwrap();
    let mut config = config.with_root_certificates(RootCertStore::empty()).with_no_client_auth();
    config.max_fragment_size = record;
    let mut client =
        ClientConnection::new(config.into(), name.to_owned().try_into().unwrap()).unwrap();
    let mut bytes = Vec::new();
    while client.wants_write() {
        client.write_tls(&mut bytes).unwrap();
    }
    bytes
}

#[tokio::test]
async fn honest_traffic_passes_unchanged_however_it_is_split() {
    let post = "POST /x HTTP/1.1\r\nHost: good.test:80\r\n";
    let sized = format!("{post}Content-Length: {}\r\n\r\n{EVIL}", EVIL.len());
    let chunked = format!("{post}Transfer-Encoding: chunked\r\n\r\n23\r\n{EVIL}\r\n0\r\n\r\n");
    let requests = [GOOD, &sized, &chunked, GOOD].concat().into_bytes();
    let everywhere = [requests, hello("good.test", None), hello("good.test", Some(32))];
    let elsewhere =
        [&b"EHLO a\r\nMAIL"[..], b"hello", POSTGRES_TLS, b"*1\r\n", b"\n", b" 42", &[b'x'; 70_000]];
    let cases = everywhere.iter().flat_map(|it| [(80, &it[..]), (9000, it)]);
    for (port, bytes) in cases.chain(elsewhere.map(|it| (9000, it))) {
        for piece in [1, 7, 4096].into_iter().filter(|piece| bytes.len() / piece < 2000) {
            assert_eq!(send(port, "220 hi\r\n", bytes, piece).await, (true, bytes.into()));
        }
    }
}

#[tokio::test]
async fn no_request_for_another_host_arrives() {
    let post = "POST / HTTP/1.1\r\nHost: good.test\r\n";
    let texts = [
        EVIL.into(),
        format!("{GOOD}{EVIL}"),
        format!("\r\n\r\n{EVIL}"),
        EVIL.replace("\r\n", "\n"),
        EVIL.replace("HTTP", "http"),
        EVIL.replace("GET ", "GET\t"),
        EVIL.replace("GET", "SSH-2.0-x"),
        EVIL.replace("GET", &"X".repeat(100)),
        GOOD.replace("\r\n\r\n", "\r\nHost: evil.test\r\n\r\n"),
        GOOD.replace("\r\n\r\n", "\r\n Host: evil.test\r\n\r\n"),
        GOOD.replace("good.test", "evil.test@good.test"),
        GOOD.replace("GET /", "GET http://evil.test/"),
        GOOD.replace("GET /", "CONNECT good.test:80") + EVIL,
        format!("{post}Upgrade: websocket\r\nConnection: upgrade\r\n\r\n{EVIL}"),
        format!("{post}Content-Length: 0\r\nContent-Length: 35\r\n\r\n{EVIL}"),
        format!("{post}Content-Length: 40\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n{EVIL}"),
        format!("{post}Transfer-Encoding: chunked\r\n\r\n23;\n0\r\n{EVIL}\r\n0\r\n\r\n"),
        format!("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n{EVIL}"),
    ];
    let after_alert = [&b"\x15\x03\x03\0\x02\x01\x5a"[..], &hello("evil.test", None)].concat();
    let postgres = [POSTGRES_TLS, &hello("evil.test", None)].concat();
    let greetings = [hello("evil.test", None), hello("evil.test", Some(32)), after_alert, postgres];
    for bytes in texts.map(String::into_bytes).into_iter().chain(greetings) {
        for (port, piece) in [(80, 4096), (80, 1), (9000, 4096), (9000, 1)] {
            let (passed, received) = send(port, "", &bytes, piece).await;
            let received = String::from_utf8_lossy(&received);
            assert!(!passed && !received.contains("evil.test\r\n"), "{received:?}");
            assert!(!received.contains("evil") || !received.contains('\n'), "{received:?}");
        }
    }
}

#[tokio::test]
async fn a_web_port_takes_only_what_names_its_server() {
    for bytes in [&hello("192.0.2.1", None)[..], b"GET / HTTP/1.0\r\n\r\n", b"GET /\r\n", b"\0\x01"]
    {
        assert_eq!(send(443, "", bytes, 4096).await, (false, Vec::new()));
        assert!(send(9000, "", bytes, 4096).await.0);
    }
    assert!(send(443, "", b"SSH-2.0-OpenSSH\r\n", 3).await.0);
}

#[tokio::test]
async fn only_a_protocol_without_hosts_can_be_switched_to() {
    let offer = |it| GOOD.replace("\r\n\r\n", &format!("\r\nUpgrade: {it}\r\n\r\n")) + "\u{1}frame";
    let accepted = "HTTP/1.1 101 Switching Protocols\r\n\r\n";
    let bytes = offer("websocket").into_bytes();
    assert_eq!(send(80, accepted, &bytes, 4096).await, (true, bytes));
    assert_eq!(send(80, accepted, offer("h2c").as_bytes(), 4096).await, (false, GOOD.into()));
}

#[tokio::test]
async fn a_websocket_can_follow_other_requests() {
    let offer = GOOD.replace("\r\n\r\n", "\r\nUpgrade: websocket\r\n\r\n");
    let bytes = [GOOD.as_bytes(), offer.as_bytes(), b"\x81\x80mask"].concat();
    assert_eq!(send(80, "HTTP/1.1 200 OK\r\n", &bytes, 9).await, (true, bytes));
    assert!(!send(80, "", &[GOOD.as_bytes(), b"\x81\x80mask"].concat(), 9).await.0);
}

#[tokio::test]
async fn a_proxy_cannot_quote_its_login_and_a_reply_is_not_held_up() {
    let ((mut client, inside), (outside, mut proxy)) = (pair().await, pair().await);
    let copying = copy_covered(&outside, &inside, "Basic YW5uOnBAc3M");
    let talk = async {
        proxy.write_all(b"a Basic YW5uOnBAc3M= b Basic%20YW5uOnBAc3M%3D").await.unwrap();
        let mut page = [0; 45];
        client.read_exact(&mut page).await.unwrap();
        drop(proxy);
        String::from_utf8_lossy(&page).replace('*', "")
    };
    assert_eq!(tokio::join!(copying, talk).1, "a = b %3D");
}

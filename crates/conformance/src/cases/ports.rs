//! The way from the host to a server inside.

use pinfold::{Access, ErrorKind, Opening, Process, Sandbox};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::{Bed, Case, Checked, Probe, cases, ensure, eventually, read_until, refused, same};

pub(super) const CASES: &[Case] = cases![
    dial_reaches_a_server_on_its_loopback[Port],
    tcp_opening_closes_each_direction_on_its_own[Port],
    preview_needs_its_own_token[Port],
    closing_ends_an_opening_and_its_connections[Port],
];

const PORT: u16 = 3000;

/// Starts a server that runs `statement` with each `peer` in turn.
async fn serve(sandbox: &Sandbox, statement: &str) -> Checked<Process> {
    let script = format!(
        "
server = socket.create_server(('127.0.0.1', {PORT}))
print('ready')
while True:
    with server.accept()[0] as peer: {statement}"
    );
    sandbox.launch(sandbox.python_command(&script).await?).await
}

async fn rest(stream: &mut TcpStream) -> Checked<String> {
    let mut text = String::new();
    stream.read_to_string(&mut text).await?;
    Ok(text)
}

/// Has a server that answers only once it has read everything.
async fn shouts_back(mut stream: TcpStream) -> Checked {
    stream.write_all(b"question").await?;
    stream.shutdown().await?;
    same(rest(&mut stream).await?, "QUESTION")
}

const SHOUT: &str = "peer.sendall(peer.makefile('rb').read().upper())";

async fn dial_reaches_a_server_on_its_loopback(bed: &Bed) -> Checked {
    let (sandbox, other) = (bed.sandbox().await?, bed.sandbox().await?);
    let _server = serve(&sandbox, SHOUT).await?;
    refused(sandbox.dial(PORT + 1).await, ErrorKind::NotFound)?;
    refused(other.dial(PORT).await, ErrorKind::NotFound)?;
    shouts_back(sandbox.dial(PORT).await?).await
}

async fn tcp_opening_closes_each_direction_on_its_own(bed: &Bed) -> Checked {
    let (first, second) = (bed.sandbox().await?, bed.sandbox().await?);
    let _server = serve(&first, SHOUT).await?;
    let opening = first.open_port(PORT, Access::Tcp, None).await?;
    ensure!(opening.address.ip().is_loopback(), "it listens on {}", opening.address);
    shouts_back(TcpStream::connect(opening.address).await?).await?;

    let offer = "peer.send(b'offer'); peer.shutdown(socket.SHUT_WR); print(peer.makefile().read())";
    let mut server = serve(&second, offer).await?;
    let opening = second.open_port(PORT, Access::Tcp, None).await?;
    let mut stream = TcpStream::connect(opening.address).await?;
    same(rest(&mut stream).await?, "offer")?;
    stream.write_all(b"answer").await?;
    drop(stream);
    read_until(&mut server, "answer").await.map(drop)
}

/// Asks at `opening` for the path and query of the URL of `key`.
async fn get(opening: &Opening, key: &Opening) -> Checked<String> {
    let (mut stream, url) = (TcpStream::connect(opening.address).await?, key.url());
    let target = url.splitn(4, '/').last().unwrap_or_default();
    let head = format!("GET /{target} HTTP/1.0\r\nHost: {}\r\n\r\n", opening.address);
    stream.write_all(head.as_bytes()).await?;
    rest(&mut stream).await
}

async fn preview_needs_its_own_token(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let _server =
        serve(&sandbox, "peer.send(b'HTTP/1.0 200 OK\\r\\n\\r\\n' + peer.recv(999))").await?;
    let opening = sandbox.open_port(PORT, Access::Token, None).await?;
    ensure!(opening.address.ip().is_loopback(), "it listens on {}", opening.address);
    same(&sandbox.open_port(PORT, Access::Token, None).await?, &opening)?;
    let reply = get(&opening, &opening).await?;
    ensure!(reply.contains("\r\n\r\nGET / HTTP"), "the server had another request: {reply:?}");
    for access in [Access::Token, Access::Public] {
        let reply = get(&opening, &sandbox.open_port(PORT + 1, access, None).await?).await?;
        ensure!(reply.contains(" 403 ") && !reply.contains("GET /"), "it got in: {reply:?}");
    }
    let public = sandbox.open_port(PORT, Access::Public, None).await?;
    let reply = get(&public, &public).await?;
    ensure!(public.token.is_none() && reply.contains("GET / HTTP"), "it is not public: {reply:?}");
    Ok(())
}

async fn closing_ends_an_opening_and_its_connections(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let _server = serve(&sandbox, "peer.send(b'.'); time.sleep(999)").await?;
    let preview = sandbox.open_port(PORT, Access::Token, None).await?;
    let plain = sandbox.open_port(PORT, Access::Tcp, None).await?;
    let mut stream = TcpStream::connect(plain.address).await?;
    same(stream.read_u8().await?, b'.')?;
    same(sandbox.care().await?.ports, [preview.clone(), plain])?;

    sandbox.close_port(PORT).await?;
    ensure!(rest(&mut stream).await.is_err(), "a connection that was cut looks whole");
    // Another thread's child has a copy of the listener until it execs.
    let is_closed = async || Ok(TcpStream::connect(preview.address).await.is_err());
    eventually("it to stop listening", is_closed).await?;
    same(sandbox.care().await?.ports, [])?;
    let again = sandbox.open_port(PORT, Access::Token, None).await?;
    ensure!(again.token != preview.token, "the old token is back");
    Ok(())
}

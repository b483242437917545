//! The link against scripted guests: hostile ones, and ones whose stream breaks.

use std::path::Path;
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::future::join;
use pinfold_core::{
    Attachment, Command, CommandId, Connection, Error, ErrorKind, Event, Exit, Outcome, Result,
    async_trait,
};
use pinfold_link::{Dial, Link, Transport};
use pinfold_wire::{
    Header, Hello, Kind, MAX_DATA, MAX_PAYLOAD, Reply, Request, WINDOW, decode, encode,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::time::timeout;

/// Hands out prepared streams, and then reports the guest gone.
struct Lines(Mutex<Receiver<DuplexStream>>);

#[async_trait]
impl Dial for Lines {
    async fn dial(&self) -> Result<Transport> {
        let line = self.0.lock().expect("no test panics here").try_recv();
        let line = line.map_err(|_| Error::new(ErrorKind::NotFound, "the guest is gone"))?;
        let (reader, writer) = tokio::io::split(line);
        Ok(Transport { reader: Box::new(reader), writer: Box::new(writer) })
    }
}

struct Guest {
    line: DuplexStream,
    greeted: bool,
    /// The stream of the latest request.
    stream: u32,
}

/// A link, and the guest's end of each stream that it will get when it dials.
async fn link_to<const N: usize>(instances: [u64; N]) -> (Link, [Guest; N]) {
    let (sender, lines) = channel();
    let mut guests = instances.map(|_| {
        let (host, line) = tokio::io::duplex(1 << 16);
        sender.send(host).expect("the receiver is here");
        Guest { line, greeted: false, stream: 0 }
    });
    for (guest, instance) in guests.iter_mut().zip(instances) {
        guest.write(&Hello { instance }.encode()).await;
    }
    (Link::connect(Lines(lines.into())).await.expect("the greeting is right"), guests)
}

impl Guest {
    /// The next request, unless the host hangs up first.
    async fn request(&mut self) -> Option<Request> {
        if !std::mem::replace(&mut self.greeted, true) {
            self.line.read_exact(&mut [0; Hello::LEN]).await.ok()?;
        }
        loop {
            let mut header = [0; Header::LEN];
            self.line.read_exact(&mut header).await.ok()?;
            let Header { len, stream, kind } = Header::decode(header).expect("a valid header");
            let mut payload = vec![0; len];
            self.line.read_exact(&mut payload).await.ok()?;
            if kind == Kind::Open {
                self.stream = stream;
                return Some(decode(&payload).expect("a valid request"));
            }
        }
    }

    /// Says whether the host took the bytes.
    async fn write(&mut self, bytes: &[u8]) -> bool {
        self.line.write_all(bytes).await.is_ok()
    }

    async fn send(&mut self, kind: Kind, payload: &[u8]) -> bool {
        self.write(&frame(self.stream, kind, payload)).await
    }

    async fn reply(&mut self, reply: Reply) {
        self.send(Kind::Reply, &encode(&reply)).await;
    }

    /// Answers the next request as a running command would, and returns it.
    async fn accept(&mut self) -> Option<Request> {
        let request = self.request().await;
        self.reply(Reply::Attached { input: true, started: true }).await;
        request
    }

    async fn exit(&mut self, code: u8) {
        let exit = Exit { outcome: Outcome::Exited(code), duration: Duration::ZERO };
        self.reply(Reply::Ended(exit)).await;
    }
}

fn frame(stream: u32, kind: Kind, payload: &[u8]) -> Vec<u8> {
    [&Header { len: payload.len(), stream, kind }.encode(), payload].concat()
}

fn id() -> CommandId {
    "job".parse().expect("a valid id")
}

fn spawn_request() -> Option<Request> {
    Some(Request::Spawn(id(), Command::new("work")))
}

async fn spawn(link: &Link) -> Result<Attachment> {
    link.spawn(&id(), &Command::new("work")).await
}

/// A command's log as one line of text.
async fn transcript(attachment: Attachment) -> Result<String> {
    let word = |event| match event {
        Event::Output(_, bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        Event::Gap(len) => format!("[{len}]"),
        Event::Ended(exit) => format!(" {:?}", exit.outcome),
    };
    attachment.events.map_ok(word).try_collect().await
}

async fn run(link: &Link) -> Result<String> {
    transcript(spawn(link).await?).await
}

fn kind<T>(result: Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

#[tokio::test]
async fn malformed_frames_are_protocol_errors() {
    let header = |kind, len| Header { len, stream: 3, kind }.encode().to_vec();
    for (what, bytes) in [
        ("a huge reply", header(Kind::Reply, u32::MAX as usize)),
        ("an oversize reply", header(Kind::Reply, MAX_PAYLOAD + 1)),
        ("oversize data", header(Kind::Data, MAX_DATA + 1)),
        ("empty data", header(Kind::Data, 0)),
        ("garbage", b"HTTP/1.1 200 OK\r\n\r\n".to_vec()),
        ("a garbled reply", frame(3, Kind::Reply, &[0xff; 40])),
        ("a reply out of turn", frame(3, Kind::Reply, &encode(&Reply::Done))),
        ("a frame that only hosts send", frame(3, Kind::Close, &[])),
        ("one byte of excess credit", frame(3, Kind::Credit, &1u32.to_le_bytes())),
        ("huge credit", frame(3, Kind::Credit, &u32::MAX.to_le_bytes())),
    ] {
        let (link, [mut guest]) = link_to([1]).await;
        let script = async {
            guest.accept().await;
            assert_eq!(guest.stream, 3);
            guest.write(&bytes).await;
            guest.exit(0).await;
        };
        assert_eq!(kind(join(run(&link), script).await.0), Some(ErrorKind::Protocol), "{what}");
    }
}

#[tokio::test]
async fn a_wrong_greeting_is_a_protocol_error() {
    let ((host, mut guest), (sender, lines)) = (tokio::io::duplex(64), channel());
    sender.send(host).unwrap();
    guest.write_all(b"SSH-2.0-OpenSSH_9").await.unwrap();
    assert_eq!(kind(Link::connect(Lines(lines.into())).await), Some(ErrorKind::Protocol));
}

#[tokio::test]
async fn a_guest_that_ignores_its_window_is_cut_off() {
    const BOUND: usize = WINDOW + 3 * MAX_PAYLOAD;
    for len in [1, MAX_DATA] {
        let (link, [mut guest]) = link_to([1]).await;
        let unread = join(spawn(&link), guest.accept()).await.0.unwrap();
        let (payload, mut held) = (vec![b'x'; len], 0);
        while guest.send(Kind::Data, &payload).await {
            held += pinfold_wire::cost(len);
            assert!(held < BOUND, "the host holds {held} bytes that nobody read");
        }
        assert_eq!(kind(transcript(unread).await), Some(ErrorKind::Protocol));
    }
}

#[tokio::test]
async fn credit_from_a_guest_that_reads_nothing_queues_nothing() {
    let (link, [mut guest]) = link_to([1]).await;
    let mut input = join(spawn(&link), guest.accept()).await.0.unwrap().input.unwrap();
    let credit = (pinfold_wire::cost(MAX_DATA) as u32).to_le_bytes();
    let mut queued = 0;
    loop {
        let writing = input.write(vec![0; MAX_DATA].into());
        match timeout(Duration::from_millis(200), writing).await {
            Ok(Ok(())) => queued += MAX_DATA,
            _ => break,
        }
        assert!(queued <= 2 * WINDOW, "the host queued {queued} bytes that it could not send");
        guest.send(Kind::Credit, &credit).await;
        tokio::task::yield_now().await;
    }
}

#[tokio::test]
async fn endless_records_and_pages_are_protocol_errors() {
    let (link, [mut guest]) = link_to([1]).await;
    let script = async {
        guest.request().await;
        guest.send(Kind::Data, &[0xff; 16]).await;
    };
    assert_eq!(kind(join(link.stat(Path::new("/")), script).await.0), Some(ErrorKind::Protocol));

    let script = async {
        while guest.request().await.is_some() {
            guest.reply(Reply::Commands(Vec::new(), Some(0))).await;
        }
    };
    let listing = async move { link.commands().await };
    assert_eq!(kind(join(listing, script).await.0), Some(ErrorKind::Protocol));
}

#[tokio::test]
async fn an_upload_is_not_done_until_the_guest_says_so() {
    let (link, [mut guest]) = link_to([1]).await;
    let content = Box::pin(futures_util::stream::iter([Ok("content".into())]));
    let written = join(link.write(Path::new("/file"), content), guest.accept()).await.0;
    assert_eq!(kind(written), Some(ErrorKind::Protocol));
}

#[tokio::test]
async fn a_broken_link_resumes_at_the_offset() {
    let (link, [mut first, mut second]) = link_to([1, 1]).await;
    let script = async {
        assert_eq!(first.accept().await, spawn_request());
        first.send(Kind::Data, b"one").await;
        first.reply(Reply::Gap(10)).await;
        first.send(Kind::Stderr, b"two").await;
        first.write(&frame(first.stream, Kind::Data, b"three")[..Header::LEN + 2]).await;
        drop(first);
        assert_eq!(second.accept().await, Some(Request::Attach(id(), 16)));
        second.send(Kind::Data, b"three").await;
        second.exit(3).await;
    };
    assert_eq!(join(run(&link), script).await.0.unwrap(), "one[10]twothree Exited(3)");
}

#[tokio::test]
async fn an_unanswered_spawn_is_repeated_to_the_same_guest() {
    let (link, [mut first, mut second]) = link_to([1, 1]).await;
    let script = async {
        first.request().await;
        drop(first);
        assert_eq!(second.accept().await, spawn_request());
        second.exit(0).await;
    };
    assert_eq!(join(run(&link), script).await.0.unwrap(), " Exited(0)");
}

#[tokio::test]
async fn a_command_is_never_repeated_to_a_new_guest() {
    for answered in [false, true] {
        let (link, [mut old, mut new]) = link_to([1, 2]).await;
        let script = async {
            let _ = if answered { old.accept().await } else { old.request().await };
            drop(old);
            new.request().await
        };
        let (result, request) = join(async move { run(&link).await }, script).await;
        let expected = if answered { Ok(" Lost".to_owned()) } else { Err(ErrorKind::Lost) };
        assert_eq!((result.map_err(|error| error.kind()), request), (expected, None));
    }
}

#[tokio::test]
async fn a_reader_set_aside_while_it_dials_stalls_nobody() {
    let (sender, lines) = channel();
    let [mut first, _silent, mut third] = [(); 3].map(|()| {
        let (host, line) = tokio::io::duplex(1 << 16);
        sender.send(host).unwrap();
        Guest { line, greeted: false, stream: 0 }
    });
    for guest in [&mut first, &mut third] {
        guest.write(&Hello { instance: 1 }.encode()).await;
    }
    let link = Link::connect(Lines(lines.into())).await.unwrap();
    let mut events = join(spawn(&link), first.accept()).await.0.unwrap().events;
    drop(first);
    timeout(Duration::from_millis(200), events.try_next()).await.unwrap_err();
    let script = async {
        third.request().await;
        third.reply(Reply::Done).await;
    };
    timeout(Duration::from_secs(30), join(link.pause(), script)).await.unwrap().0.unwrap();
}

#[tokio::test]
async fn a_guest_that_is_gone_loses_its_command() {
    let (link, [mut guest]) = link_to([1]).await;
    let script = async move { guest.accept().await };
    assert_eq!(join(run(&link), script).await.0.unwrap(), " Lost");
}

//! A small HTTP server on loopback, for what a real registry will not do on demand.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::fixture::Fixture;

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) method: String,
    pub(crate) target: String,
    headers: BTreeMap<String, String>,
    pub(crate) body: String,
    /// How many requests for the same target came before it.
    pub(crate) repeat: usize,
}

impl Request {
    pub(crate) fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    pub(crate) fn is_for(&self, blob: &[u8]) -> bool {
        self.target.contains(pinfold_image::digest_of(blob).hex())
    }
}

pub(crate) enum Reply {
    /// A status, header lines that each end in CRLF, and a body.
    Whole(u16, String, Vec<u8>),
    /// Only this many bytes of the body, and then the connection is closed.
    Cut(Box<Reply>, usize),
    /// Only this many bytes of the body, and then nothing until the client goes.
    Stalled(Box<Reply>, usize),
    /// A tunnel to this port on loopback.
    Tunnel(u16),
}

impl Reply {
    pub(crate) fn ok(body: impl Into<Vec<u8>>) -> Self {
        Self::Whole(200, String::new(), body.into())
    }

    pub(crate) fn status(status: u16, header: &str) -> Self {
        let headers = header.lines().map(|line| format!("{line}\r\n")).collect();
        Self::Whole(status, headers, Vec::new())
    }

    /// What a registry would say that has `image` under every name.
    pub(crate) fn serve(image: &Fixture, request: &Request) -> Self {
        let wanted = request.target.rsplit('/').next().unwrap();
        let from = request.header("range").trim_matches(|c: char| !c.is_ascii_digit()).parse();
        match (image.blobs().remove(wanted), from) {
            (Some(blob), Ok(from)) => {
                let range = format!("Content-Range: bytes {from}-{}/*\r\n", blob.len() - 1);
                Self::Whole(206, range, blob[from..].into())
            }
            (Some(blob), Err(_)) => Self::ok(blob),
            _ if request.target.contains("/manifests/") => Self::ok(image.manifest()),
            _ => Self::status(404, ""),
        }
    }

    fn send(self, mut stream: &TcpStream, limit: usize) -> io::Result<()> {
        match self {
            Self::Whole(status, headers, body) => {
                let len = body.len();
                write!(stream, "HTTP/1.1 {status} X\r\nConnection: close\r\n")?;
                write!(stream, "Content-Length: {len}\r\n{headers}\r\n")?;
                stream.write_all(&body[..len.min(limit)])
            }
            Self::Cut(reply, limit) => reply.send(stream, limit),
            Self::Stalled(reply, limit) => {
                reply.send(stream, limit)?;
                stream.read(&mut [0]).map(drop)
            }
            Self::Tunnel(port) => {
                let far = TcpStream::connect(("127.0.0.1", port))?;
                stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
                let pass = |mut from: &TcpStream, mut to: &TcpStream| {
                    io::copy(&mut from, &mut to).and(to.shutdown(Shutdown::Write))
                };
                thread::scope(|scope| {
                    scope.spawn(|| pass(stream, &far));
                    pass(&far, stream)
                })
            }
        }
    }
}

pub(crate) struct Fake {
    /// Its address and port.
    pub(crate) host: String,
    requests: Arc<Mutex<Vec<Request>>>,
    is_over: Arc<AtomicBool>,
}

fn read_request(stream: &TcpStream) -> Option<Request> {
    let mut input = BufReader::new(stream);
    // Otherwise it is an attempt at TLS.
    input.fill_buf().ok()?.first().filter(|byte| byte.is_ascii_uppercase())?;
    let mut lines = input.by_ref().lines().map_while(Result::ok).take_while(|it| !it.is_empty());
    let first = lines.next()?;
    let mut words = first.split(' ').map(String::from);
    let header = |line: String| line.split_once(": ").map(|(a, b)| (a.to_lowercase(), b.into()));
    let headers: BTreeMap<String, String> = lines.filter_map(header).collect();
    let mut body = vec![0; headers.get("content-length").map_or(0, |len| len.parse().unwrap())];
    input.read_exact(&mut body).ok()?;
    let body = String::from_utf8_lossy(&body).into();
    Some(Request { method: words.next()?, target: words.next()?, headers, body, repeat: 0 })
}

impl Fake {
    pub(crate) fn start(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let host = listener.local_addr().unwrap().to_string();
        let fake = Self { host, requests: Arc::default(), is_over: Arc::default() };
        let (requests, is_over) = (fake.requests.clone(), fake.is_over.clone());
        let attend = Arc::new(move |stream: TcpStream| {
            let mut request = read_request(&stream)?;
            let mut log = requests.lock().unwrap();
            request.repeat = log.iter().filter(|it| it.target == request.target).count();
            log.push(request.clone());
            drop(log);
            answer(&request).send(&stream, usize::MAX).ok()
        });
        thread::spawn(move || {
            for stream in listener.incoming().take_while(|_| !is_over.load(Ordering::Relaxed)) {
                let attend = attend.clone();
                thread::spawn(move || attend(stream.ok()?));
            }
        });
        fake
    }

    /// A registry with `image`, but for the requests that `exception` answers.
    pub(crate) fn serving(
        image: &Fixture,
        exception: impl Fn(&Fixture, &Request) -> Option<Reply> + Send + Sync + 'static,
    ) -> Self {
        let image = image.clone();
        Self::start(move |it| exception(&image, it).unwrap_or_else(|| Reply::serve(&image, it)))
    }

    pub(crate) fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    pub(crate) fn requests_for(&self, blob: &[u8]) -> Vec<Request> {
        self.requests().into_iter().filter(|request| request.is_for(blob)).collect()
    }
}

impl Drop for Fake {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
        let _ = TcpStream::connect(&self.host);
    }
}

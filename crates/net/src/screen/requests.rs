//! The host of every HTTP/1 request on a connection.
//!
//! Where a server could disagree with us about the end of a request, it could be made to see one
//! that we did not. So each head is written anew, and doubtful framing is refused.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use httparse::{EMPTY_HEADER, Request, Status};
use hyper::Uri;
use hyper::http::uri::Authority;

use super::{Screen, refuse};
use crate::dial::Forwarding;
use crate::relay::Fault;

const MAX_HEADERS: usize = 200;

enum Body {
    Sized(u64),
    Chunked,
    /// After `CONNECT`.
    Tunnel,
}

struct Head {
    /// How many of the client's bytes it took.
    len: usize,
    /// What the server gets in their place.
    bytes: Vec<u8>,
    hosts: Vec<String>,
    body: Body,
    asks_to_switch: bool,
}

impl Screen<'_> {
    /// `switched` tells whether the server's first answer was to change protocols.
    pub(super) async fn screen_requests(
        &mut self,
        must_name: bool,
        switched: &AtomicBool,
    ) -> Result<(), Fault> {
        let is_lenient = !self.judge.is_strict && self.forwarding.is_none();
        if self.held.starts_with(b"PRI * HTTP/2") {
            return if is_lenient { Ok(()) } else { refuse("HTTP/2 without TLS hides its host") };
        }
        let (mut passed, mut has_asked) = (0u64, false);
        loop {
            let head = loop {
                if has_asked && (passed == 1 && switched.load(Relaxed) || is_frame(&self.held)) {
                    return Ok(());
                }
                if let Some(head) = parse(&self.held, self.forwarding)? {
                    break head;
                }
                if !self.fill().await? {
                    self.held.truncate(self.sent_ahead);
                    return Ok(());
                }
            };
            head.hosts.iter().try_for_each(|host| self.claim(host))?;
            match head.body {
                _ if must_name && head.hosts.is_empty() => return refuse("it names no host"),
                Body::Tunnel if is_lenient => return Ok(()),
                Body::Tunnel => return refuse("a tunnel could lead anywhere"),
                _ => {}
            }
            let ahead = &self.held[..std::mem::take(&mut self.sent_ahead)];
            let Some(rest) = head.bytes.strip_prefix(ahead) else { return malformed() };
            self.send(rest).await?;
            self.held.drain(..head.len);
            match head.body {
                Body::Sized(len) => self.pass(len).await?,
                _ => self.pass_chunks().await?,
            }
            (passed, has_asked) = (passed + 1, head.asks_to_switch);
        }
    }

    async fn pass_chunks(&mut self) -> Result<(), Fault> {
        loop {
            let len = self.line().await?;
            let digits = self.held[..len - 2].split(|byte| *byte == b';').next();
            let size = number(digits.unwrap_or_default().trim_ascii_end(), 16)?;
            // Without its extensions, in which servers find line ends in different places.
            self.held.drain(..len);
            self.send(format!("{size:x}\r\n").as_bytes()).await?;
            self.pass(size).await?;
            // Trailers are dropped, as a proxy may: some servers take them for the next request.
            loop {
                match self.line().await? {
                    2 => break self.pass(2).await?,
                    len if size == 0 => drop(self.held.drain(..len)),
                    _ => return malformed(),
                }
            }
            if size == 0 {
                return Ok(());
            }
        }
    }

    /// The length of the next line, with its CRLF.
    async fn line(&mut self) -> Result<usize, Fault> {
        loop {
            match memchr::memchr(b'\n', &self.held) {
                Some(end) if self.held[..end].ends_with(b"\r") => return Ok(end + 1),
                Some(_) => return malformed(),
                None => self.fill_more().await?,
            }
        }
    }
}

/// Whether `bytes` start as a WebSocket client's first frame does. Only the first answer can be
/// found among a server's bytes, but one that has not switched takes this for no request and closes.
fn is_frame(bytes: &[u8]) -> bool {
    matches!(bytes, [0x81 | 0x82 | 0x88..=0x8a | 0xc1 | 0xc2, ..])
}

fn malformed<T>() -> Result<T, Fault> {
    refuse("its HTTP is malformed")
}

fn number(digits: &[u8], radix: u32) -> Result<u64, Fault> {
    let text = str::from_utf8(digits).ok().filter(|it| !it.starts_with('+'));
    // Servers with signed lengths would see a larger one as negative.
    let number = text.and_then(|it| u64::from_str_radix(it, radix).ok()).filter(|it| *it < 1 << 60);
    number.map_or_else(malformed, Ok)
}

fn host_of(authority: &[u8]) -> Result<String, Fault> {
    match Authority::try_from(authority) {
        Ok(parsed) if !authority.contains(&b'@') => Ok(parsed.host().into()),
        _ => malformed(),
    }
}

fn parse(bytes: &[u8], forwarding: Option<&Forwarding>) -> Result<Option<Head>, Fault> {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let mut request = Request::new(&mut headers);
    let Status::Complete(len) = request.parse(bytes).or_else(|_| malformed())? else {
        return Ok(None);
    };
    let (Some(method), Some(target), Some(version)) =
        (request.method, request.path, request.version)
    else {
        return malformed();
    };
    let values = |name: &'static str| {
        let named = request.headers.iter().filter(move |it| it.name.eq_ignore_ascii_case(name));
        Vec::from_iter(named.map(|header| header.value))
    };
    let mut hosts = values("host").into_iter().map(host_of).collect::<Result<Vec<_>, _>>()?;
    let mut path = target.to_owned();
    if !target.starts_with('/') && target != "*" {
        let uri: Uri = target.parse().or_else(|_| malformed())?;
        hosts.push(host_of(uri.authority().map_or("", Authority::as_str).as_bytes())?);
        path = uri.path_and_query().map_or("/".into(), ToString::to_string);
    }
    let body = match (&values("content-length")[..], &values("transfer-encoding")[..]) {
        _ if method.eq_ignore_ascii_case("CONNECT") => Body::Tunnel,
        ([], []) => Body::Sized(0),
        ([len], []) => Body::Sized(number(len, 10)?),
        ([], [coding]) if version == 1 && coding.eq_ignore_ascii_case(b"chunked") => Body::Chunked,
        _ => return malformed(),
    };
    // These would go on to requests that we cannot read. Without the offer, HTTP/1 goes on.
    let hides_hosts = |offer: &&[u8]| {
        let offer = String::from_utf8_lossy(offer).to_lowercase();
        ["h2", "http", "tls"].iter().any(|protocol| offer.contains(protocol))
    };
    let offers = values("upgrade");
    let asks_to_switch = !offers.is_empty() && !offers.iter().any(hides_hosts);

    let mut bytes = match forwarding {
        // The proxy would send our own request back, with its login.
        Some(_) if method.eq_ignore_ascii_case("TRACE") => return refuse("TRACE is not passed on"),
        Some(_) if !path.starts_with('/') => return malformed(),
        Some(Forwarding { origin, login }) => {
            format!("{method} {origin}{path} HTTP/1.{version}\r\n{login}")
        }
        None => format!("{method} {target} HTTP/1.{version}\r\n"),
    }
    .into_bytes();
    for header in request.headers.iter() {
        if asks_to_switch || !header.name.eq_ignore_ascii_case("upgrade") {
            bytes.extend([header.name.as_bytes(), b": ", header.value, b"\r\n"].concat());
        }
    }
    bytes.extend(b"\r\n");
    Ok(Some(Head { len, bytes, hosts, body, asks_to_switch }))
}

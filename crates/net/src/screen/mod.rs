//! Reading which name a client asks a server for, since one server may answer for thousands.
//!
//! Only the client's direction is read, and nothing waits for it: a server may speak first.

mod hello;
mod requests;

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use pinfold_core::HostName;
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::dial::Forwarding;
use crate::policy::Denial;
use crate::pump::{pump, pump_all, send};
use crate::relay::{self, Fault};
use crate::secrets::Mask;

/// Where servers are shared, and so where a client must say whom it wants.
const WEB_PORTS: [u16; 4] = [80, 443, 8080, 8443];
/// The longest greeting, request head or line.
const MAX_HEAD: usize = 64 << 10;
/// How a PostgreSQL client asks for TLS. Hosted databases go by the name in the greeting that follows.
const POSTGRES_TLS: &[u8] = b"\0\0\0\x08\x04\xd2\x16\x2f";

/// What a client's claims are held against.
pub(crate) struct Judge<'a> {
    pub(crate) port: u16,
    /// Whether a name that cannot be read counts as one that is not allowed.
    pub(crate) is_strict: bool,
    pub(crate) claim: &'a (dyn Fn(&str) -> Result<(), Denial> + Sync),
}

pub(crate) struct Screen<'a> {
    inside: &'a TcpStream,
    outside: &'a TcpStream,
    judge: Judge<'a>,
    forwarding: Option<&'a Forwarding>,
    /// What has been read and not yet passed.
    held: Vec<u8>,
    /// How much of that was sent ahead, because it could not yet be a whole line.
    sent_ahead: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Protocol {
    Tls,
    Http,
    Ssh,
    Postgres,
    Other,
}

/// Nothing, while `start` could still turn out to be more than one of them.
fn recognise(start: &[u8]) -> Option<Protocol> {
    match start {
        [] | [20..=24] => return None,
        [20..=24, 3, ..] => return Some(Protocol::Tls),
        _ if start.starts_with(POSTGRES_TLS) => return Some(Protocol::Postgres),
        _ if POSTGRES_TLS.starts_with(start) => return None,
        _ => {}
    }
    // Servers differ in what they forgive, so whatever one might take for a request counts.
    let text = start.trim_ascii_start();
    if !text.iter().find(|it| !it.is_ascii_graphic()).is_none_or(u8::is_ascii_whitespace) {
        return Some(Protocol::Other);
    }
    let Some(end) = memchr::memchr(b'\n', text) else {
        return (start.len() >= MAX_HEAD).then_some(Protocol::Other);
    };
    Some(if text[..end].windows(5).any(|word| word.eq_ignore_ascii_case(b"HTTP/")) {
        Protocol::Http
    } else if start.starts_with(b"SSH-2.0-") {
        Protocol::Ssh
    } else {
        Protocol::Other
    })
}

fn refuse<T>(reason: &str) -> Result<T, Fault> {
    Err(Fault::Denied(String::new(), Denial::new(reason)))
}

impl<'a> Screen<'a> {
    pub(crate) fn new(
        inside: &'a TcpStream,
        outside: &'a TcpStream,
        judge: Judge<'a>,
        forwarding: Option<&'a Forwarding>,
    ) -> Self {
        Self { inside, outside, judge, forwarding, held: Vec::new(), sent_ahead: 0 }
    }

    /// All that was read, if the client speaks first and opens with a TLS greeting for `name`.
    pub(crate) async fn take_hello_for(&mut self, name: &HostName) -> Option<Vec<u8>> {
        let (outside, mut first) = (self.outside, [0]);
        tokio::select! {
            filled = self.fill() => filled.ok().filter(|_| self.held.first() == Some(&22))?,
            _ = outside.peek(&mut first) => return None,
        };
        let asked = self.read_hello().await.ok()??;
        (HostName::new(&asked)? == *name).then(|| std::mem::take(&mut self.held))
    }

    /// Relays the connection to its end.
    pub(crate) async fn run(mut self, is_screened: bool) -> Result<(), Fault> {
        let (inside, outside, switched) = (self.inside, self.outside, AtomicBool::new(false));
        let login = self.forwarding.and_then(Forwarding::credential);
        let outward = async {
            if is_screened {
                self.screen(&switched).await?;
            }
            self.pass(self.held.len() as u64).await?;
            self.held = Vec::new();
            pump_all(inside, outside).await
        };
        let inward = async {
            if is_screened {
                let mut status = [0; 12];
                outside.peek(&mut status).await.map_err(|_| Fault::Source)?;
                switched.store(status == *b"HTTP/1.1 101", Relaxed);
            }
            match login {
                Some(login) => copy_covered(outside, inside, login).await,
                None => pump_all(outside, inside).await,
            }
        };
        relay::join(inside, outside, outward, inward).await
    }

    /// Returns once all that follows may pass unread.
    async fn screen(&mut self, switched: &AtomicBool) -> Result<(), Fault> {
        let must_name = self.forwarding.is_some()
            || self.judge.is_strict && WEB_PORTS.contains(&self.judge.port);
        let protocol = loop {
            match recognise(&self.held) {
                Some(Protocol::Postgres) if !must_name => {
                    self.pass(POSTGRES_TLS.len() as u64).await?
                }
                Some(protocol) => break protocol,
                None => {
                    // A client of some other protocol may be waiting for an answer to this much.
                    if !must_name {
                        self.send(&self.held[self.sent_ahead..]).await?;
                        self.sent_ahead = self.held.len();
                    }
                    if !self.fill().await? {
                        self.held.truncate(self.sent_ahead);
                        return Ok(());
                    }
                }
            }
        };
        match protocol {
            Protocol::Http => self.screen_requests(must_name, switched).await,
            _ if self.forwarding.is_some() => refuse("a proxy takes only HTTP on port 80"),
            Protocol::Tls => match self.read_hello().await {
                Ok(Some(name)) => self.claim(&name),
                Ok(None) if must_name => refuse("its TLS greeting names no server"),
                Err(Fault::Denied(..)) if !self.judge.is_strict => Ok(()),
                read => read.map(drop),
            },
            Protocol::Ssh => Ok(()),
            _ if must_name => refuse("it is neither HTTP nor TLS, on a web port"),
            _ => Ok(()),
        }
    }

    fn claim(&self, name: &str) -> Result<(), Fault> {
        (self.judge.claim)(name).map_err(|denial| Fault::Denied(name.into(), denial))
    }

    /// Reads more, and says whether there was any.
    async fn fill(&mut self) -> Result<bool, Fault> {
        if self.held.len() >= MAX_HEAD {
            return refuse("its greeting or request head is longer than 64 KiB");
        }
        loop {
            self.inside.readable().await.map_err(|_| Fault::Source)?;
            tokio::task::coop::consume_budget().await;
            self.held.reserve(4096);
            match self.inside.try_read_buf(&mut self.held) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => return read.map(|len| len > 0).map_err(|_| Fault::Source),
            }
        }
    }

    /// Reads more of something that has begun.
    async fn fill_more(&mut self) -> Result<(), Fault> {
        self.fill().await?.then_some(()).ok_or(Fault::Source)
    }

    /// Passes the next `len` bytes unread.
    async fn pass(&mut self, len: u64) -> Result<(), Fault> {
        let held = len.min(self.held.len() as u64) as usize;
        let unsent = std::mem::take(&mut self.sent_ahead)..held;
        self.send(&self.held[unsent]).await?;
        self.held.drain(..held);
        match pump(self.inside, self.outside, len - held as u64).await? {
            0 => Ok(()),
            _ => Err(Fault::Source),
        }
    }

    async fn send(&self, bytes: &[u8]) -> Result<(), Fault> {
        send(self.outside, bytes).await
    }
}

/// Copies a proxy's replies without our `login`, which its error pages may quote.
async fn copy_covered(proxy: &TcpStream, inside: &TcpStream, login: &str) -> Result<(), Fault> {
    // A reply need not end in a line break, so what may begin a login cannot wait for ever.
    const LULL: Duration = Duration::from_millis(25);
    let (mut mask, mut held, mut buffer) = (Mask::default(), Vec::new(), vec![0; 32 << 10]);
    mask.add(login);
    loop {
        let patience = if held.is_empty() { Duration::MAX } else { LULL };
        let read = proxy.async_io(Interest::READABLE, || proxy.try_read(&mut buffer));
        let read = timeout(patience, read).await;
        match read {
            Ok(Ok(len @ 1..)) => send(inside, &mask.feed(&mut held, &buffer[..len])).await?,
            _ => send(inside, &std::mem::take(&mut held)).await?,
        }
        match read {
            Ok(Ok(0)) => return Ok(()),
            Ok(Err(_)) => return Err(Fault::Source),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests;

//! Reaching a server that the policy has allowed, directly or through the company's proxy.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use pinfold_core::HostName;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::proxy::Proxy;
use crate::resolve::{Resolver, Unresolved};
use crate::{Authorities, Proxies, relay};

const PATIENCE: Duration = Duration::from_secs(30);
/// How long one address has before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
const MAX_ATTEMPTS: usize = 4;
const MAX_PROXY_REPLY: usize = 16 << 10;
const PLAIN_HTTP: u16 = 80;

/// How the host itself gets out.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Upstream {
    /// The proxies in the way.
    pub proxies: Proxies,
    /// The authorities that the gateway and the sandbox trust besides their system's.
    pub authorities: Authorities,
}

/// What turns a plain request into one for a proxy. Most proxies refuse to tunnel to port 80.
pub(crate) struct Forwarding {
    /// The start of an absolute URL.
    pub(crate) origin: String,
    pub(crate) login: String,
}

impl Forwarding {
    /// What the proxy is sent as a login, without the padding that a URL would write otherwise.
    pub(crate) fn credential(&self) -> Option<&str> {
        Some(self.login.split_once(": ")?.1.trim_end().trim_end_matches('='))
    }
}

impl Upstream {
    /// Keeps the proxies and the company's authorities of `old`, where this names none. A call from
    /// another shell must not lead round them.
    pub fn or(mut self, old: &Self) -> Self {
        if self.proxies == Proxies::default() {
            self.proxies = old.proxies.clone();
        }
        if self.authorities.added().is_empty() && !old.authorities.added().is_empty() {
            self.authorities = old.authorities.clone();
        }
        self
    }
}

pub(crate) struct Dialer {
    upstream: Upstream,
    /// For the proxies' own names.
    resolver: Resolver,
    tls: OnceLock<Arc<ClientConfig>>,
}

pub(crate) fn authority(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

impl Dialer {
    pub(crate) fn new(upstream: Upstream) -> Self {
        Self { upstream, resolver: Resolver::new(), tls: OnceLock::new() }
    }

    pub(crate) fn proxy(&self, host: &str, port: u16) -> io::Result<Option<Proxy>> {
        match host == HostName::HOST {
            true => Ok(None),
            false => Ok(self.upstream.proxies.choose(host, port, port == PLAIN_HTTP)?),
        }
    }

    pub(crate) fn has_proxy(&self, host: &str) -> bool {
        [PLAIN_HTTP, 443].iter().any(|port| !matches!(self.proxy(host, *port), Ok(None)))
    }

    pub(crate) async fn through(
        &self,
        proxy: Proxy,
        host: &str,
        port: u16,
    ) -> io::Result<(TcpStream, Option<Forwarding>)> {
        let place = authority(&proxy.host, proxy.port);
        let dial = async {
            let addresses = match HostName::new(&proxy.host) {
                Some(name) => self.resolver.resolve(&name, PATIENCE).await,
                None => proxy.host.parse().map(|it| vec![it]).or(Err(Unresolved::NoSuchName)),
            };
            let addresses = addresses.map_err(|why| io::Error::other(why.describe()))?;
            let mut stream = direct(&addresses, proxy.port).await?;
            if proxy.uses_tls {
                stream = bridge(self.secure(stream, &proxy.host).await?).await?;
            }
            let (target, login) = (authority(host, port), proxy.login);
            if port == PLAIN_HTTP {
                let origin = format!("http://{}", target.trim_end_matches(":80"));
                return Ok((stream, Some(Forwarding { origin, login })));
            }
            let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n");
            stream.write_all(request.as_bytes()).await?;
            expect_tunnel(&mut stream).await.map(|()| (stream, None))
        };
        let dialed = async { timeout(PATIENCE, dial).await? }.await;
        dialed.map_err(|error| io::Error::other(format!("the proxy {place}: {error}")))
    }

    /// Starts TLS, and verifies that the other end is `host`.
    pub(crate) async fn secure(
        &self,
        stream: TcpStream,
        host: &str,
    ) -> io::Result<TlsStream<TcpStream>> {
        let builder = ClientConfig::builder_with_provider(Authorities::crypto());
        let builder = builder.with_safe_default_protocol_versions().map_err(io::Error::other)?;
        let config = self.tls.get_or_init(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(self.upstream.authorities.all());
            Arc::new(builder.with_root_certificates(roots).with_no_client_auth())
        });
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        timeout(PATIENCE, TlsConnector::from(config.clone()).connect(name, stream)).await?
    }
}

/// Connects to whichever of `addresses` answers first, with the two families taking turns.
pub(crate) async fn direct(addresses: &[IpAddr], port: u16) -> io::Result<TcpStream> {
    let rank = |index: usize| {
        addresses[..index].iter().filter(|it| it.is_ipv4() == addresses[index].is_ipv4()).count()
    };
    let mut order = Vec::from_iter(0..addresses.len().min(64));
    order.sort_by_key(|index| rank(*index));
    let mut waiting = order.into_iter().take(MAX_ATTEMPTS).map(|index| addresses[index]);
    let race = async {
        let mut attempts = FuturesUnordered::new();
        let mut failure = io::ErrorKind::AddrNotAvailable.into();
        loop {
            attempts.extend(waiting.next().map(|it| TcpStream::connect(SocketAddr::new(it, port))));
            tokio::select! {
                ended = attempts.next() => match ended {
                    Some(Ok(stream)) => return Ok(stream),
                    Some(Err(error)) => failure = error,
                    None => return Err(failure),
                },
                () = sleep(HEAD_START) => {}
            }
        }
    };
    timeout(PATIENCE, race).await?.inspect(relay::tune)
}

/// Reads the proxy's answer and nothing after it, since the server may speak first.
async fn expect_tunnel(stream: &mut TcpStream) -> io::Result<()> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_PROXY_REPLY {
        head.push(stream.read_u8().await?);
    }
    match head.get(9..12).unwrap_or_default() {
        [b'2', ..] => Ok(()),
        b"407" => Err(io::Error::other(
            "it wants a login; repeat a rule with `pinfold net`, which reads HTTPS_PROXY anew",
        )),
        status => Err(io::Error::other(format!("it answered {}", status.escape_ascii()))),
    }
}

/// A plain socket that leads into `stream`, for a relay that moves pages between sockets. It is TCP,
/// since no other kind can pass on a reset.
async fn bridge(stream: TlsStream<TcpStream>) -> io::Result<TcpStream> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let near = TcpStream::connect(listener.local_addr()?).await?;
    let mut far = loop {
        // Any other caller is a stranger.
        let (far, caller) = listener.accept().await?;
        if caller == near.local_addr()? {
            break far;
        }
    };
    [&near, &far].into_iter().for_each(relay::tune);
    relay::reset_on_close(&far, true);
    tokio::spawn(async move {
        let (from_proxy, mut to_proxy) = tokio::io::split(stream);
        let (mut from_near, mut to_near) = far.split();
        // A proxy that has stopped reading may still have something to say.
        let outward = async {
            let mut buffer = vec![0; 16 << 10];
            while let len @ 1.. = from_near.read(&mut buffer).await? {
                if to_proxy.write_all(&buffer[..len]).await.and(to_proxy.flush().await).is_err() {
                    break;
                }
            }
            let _ = to_proxy.shutdown().await;
            io::Result::Ok(())
        };
        let inward = async {
            tokio::io::copy(&mut Lenient(from_proxy), &mut to_near).await?;
            to_near.shutdown().await
        };
        let is_whole = tokio::try_join!(outward, inward).is_ok();
        relay::reset_on_close(&far, !is_whole);
    });
    Ok(near)
}

/// What a TLS server sends. Many close without TLS's own goodbye, and browsers and curl take that
/// for an end. A reset is still an error.
pub(crate) struct Lenient<T>(pub(crate) T);

impl<T: AsyncRead + Unpin> AsyncRead for Lenient<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Poll::Ready(match ready!(Pin::new(&mut self.0).poll_read(context, buffer)) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            read => read,
        })
    }
}

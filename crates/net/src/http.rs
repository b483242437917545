//! What the two HTTP proxies, for secrets and for previews, have in common.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{Builder as Client, SendRequest};
use hyper::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::server::conn::http1::Builder as Server;
use hyper::service::service_fn;
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::lock;

pub(crate) type Body = UnsyncBoxBody<Bytes, hyper::Error>;
pub(crate) type Sender = SendRequest<Incoming>;

/// How long a client may keep a connection without asking anything.
const IDLE: Duration = Duration::from_secs(75);
const MAX_BUFFER: usize = 256 << 10;

/// An answer of our own, as plain text.
pub(crate) fn notice(status: StatusCode, text: &str) -> Response<Body> {
    let body = Full::from(format!("pinfold: {text}\n")).map_err(|never| match never {});
    let mut response = Response::new(body.boxed_unsync());
    *response.status_mut() = status;
    response.headers_mut().extend([
        (CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8")),
        (X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff")),
        (CACHE_CONTROL, HeaderValue::from_static("no-store")),
    ]);
    response
}

/// Starts to speak HTTP to a server. The future moves the bytes, and ends with the connection.
pub(crate) async fn client(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> hyper::Result<(Sender, impl Future<Output = hyper::Result<()>> + Send)> {
    let mut client = Client::new();
    client.preserve_header_case(true).max_buf_size(MAX_BUFFER);
    let (sender, connection) = client.handshake(TokioIo::new(stream)).await?;
    Ok((sender, connection.with_upgrades()))
}

/// The client's and the server's side of a connection that may leave HTTP.
#[derive(Clone, Default)]
pub(crate) struct Switch(Arc<Mutex<Option<[OnUpgrade; 2]>>>);

impl Switch {
    /// Passes `request` on, and notes whether the server switched protocols.
    pub(crate) async fn send(
        &self,
        sender: &mut Sender,
        mut request: Request<Incoming>,
    ) -> hyper::Result<Response<Incoming>> {
        let client = hyper::upgrade::on(&mut request);
        sender.ready().await?;
        let mut response = sender.send_request(request).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            *lock(&self.0) = Some([client, hyper::upgrade::on(&mut response)]);
        }
        Ok(response)
    }

    pub(crate) fn has_happened(&self) -> bool {
        lock(&self.0).is_some()
    }

    /// The two streams, if there was a switch.
    pub(crate) async fn streams(&self) -> Option<[TokioIo<Upgraded>; 2]> {
        let [client, server] = lock(&self.0).take()?;
        Some([client.await.ok()?, server.await.ok()?].map(TokioIo::new))
    }
}

/// Answers a client's requests, until it leaves or `closing` and the last answer have ended.
/// Returns whether the connection ended in good order.
pub(crate) async fn serve<F: Future<Output = Response<Body>>>(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    answer: impl Fn(Request<Incoming>) -> F,
    closing: impl Future<Output = ()>,
) -> bool {
    let service = service_fn(|request| {
        let answer = answer(request);
        async { Ok::<_, Infallible>(answer.await) }
    });
    let mut server = Server::new();
    server.timer(TokioTimer::new()).header_read_timeout(IDLE).max_buf_size(MAX_BUFFER);
    server.preserve_header_case(true).auto_date_header(false);
    let connection = server.serve_connection(TokioIo::new(stream), service).with_upgrades();
    let mut connection = std::pin::pin!(connection);
    tokio::select! {
        biased;
        ended = &mut connection => return ended.is_ok(),
        () = closing => connection.as_mut().graceful_shutdown(),
    }
    connection.await.is_ok()
}

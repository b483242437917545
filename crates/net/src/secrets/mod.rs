//! Putting secrets into requests, and taking them out of replies.
//!
//! Only a TLS connection to a secret's own host comes here. It is ended with a certificate that
//! the sandbox alone trusts, and made again, verified, to the real server.

mod authority;
mod client;
mod frames;
mod mask;
mod vault;

use std::future::pending;
use std::io;
use std::sync::Mutex;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderValue};
use hyper::http::uri::Authority as Place;
use hyper::{Method, Request, Response, StatusCode};
use pinfold_core::HostName;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

pub use self::authority::Authority;
pub(crate) use self::mask::Mask;
pub use self::vault::Vault;
use crate::audit::{Action, Decision};
use crate::connection::Connection;
use crate::dial::Lenient;
use crate::http::{self, Body, Sender, Switch, notice};
use crate::lock;
use crate::policy::{Denial, Grant};

struct Exchange<'a> {
    connection: &'a Connection,
    name: &'a HostName,
    /// The error says why the server is not to be trusted.
    server: Result<tokio::sync::Mutex<Sender>, String>,
    switch: Switch,
    /// It keeps every value that was sent, since one may be replaced while a reply still holds it.
    mask: Mutex<Mask>,
}

/// Serves a connection whose first bytes, `hello`, have been read.
pub(crate) async fn intercept(
    connection: &Connection,
    name: &HostName,
    hello: Vec<u8>,
    inside: TcpStream,
    outside: TcpStream,
) {
    let gateway = &connection.gateway;
    let Some(Ok(config)) = gateway.authority.as_ref().map(|it| it.config_for(name)) else { return };
    let inside = client::Client { hello: hello.into(), socket: inside };
    let mut driver = JoinSet::new();
    let verify = async {
        let outside = gateway.dialer().secure(outside, name.as_str()).await?;
        let (reader, writer) = tokio::io::split(outside);
        let outside = tokio::io::join(Lenient(reader), writer);
        let (sender, moving) = http::client(outside).await.map_err(io::Error::other)?;
        driver.spawn(moving);
        io::Result::Ok(sender.into())
    };
    let (inside, server) = tokio::join!(TlsAcceptor::from(config).accept(inside), verify);
    let inside = match inside {
        Ok(inside) => inside,
        Err(error) => {
            let reason = format!("the client refused pinfold's TLS for a secret's host: {error}");
            return gateway
                .audit
                .record(connection.decision(Action::Secret, Err(Denial::new(reason))));
        }
    };
    let server = server.map_err(|error| format!("cannot verify {name}: {error}"));
    let exchange =
        Exchange { connection, name, server, switch: Switch::default(), mask: Mutex::default() };
    let server_left = async {
        match driver.join_next().await {
            Some(_) if !exchange.switch.has_happened() => {}
            _ => pending().await,
        }
    };
    http::serve(inside, |request| exchange.answer(request), server_left).await;
    if let Some([client, server]) = exchange.switch.streams().await {
        let mask = lock(&exchange.mask).clone();
        let (mut from_client, mut to_client) = tokio::io::split(client);
        let (from_server, mut to_server) = tokio::io::split(server);
        let upward = async {
            tokio::io::copy(&mut from_client, &mut to_server).await?;
            to_server.shutdown().await?;
            pending::<io::Result<()>>().await
        };
        tokio::select! {
            _ = upward => {}
            _ = frames::copy(&mask, from_server, &mut to_client) => {}
        }
        let _ = to_client.shutdown().await;
    }
}

impl Exchange<'_> {
    fn record(&self, verdict: Result<Grant, Denial>) {
        self.connection.gateway.audit.record(self.connection.decision(Action::Secret, verdict));
    }

    async fn answer(&self, mut request: Request<Incoming>) -> Response<Body> {
        let refuse = |status, denial: Denial| {
            let response = last_word(status, &denial.reason);
            self.record(Err(denial));
            response
        };
        let server = match &self.server {
            Ok(server) => server,
            Err(reason) => return refuse(StatusCode::BAD_GATEWAY, Denial::new(reason)),
        };
        if let Err(reason) = self.check(&request) {
            return refuse(StatusCode::FORBIDDEN, Denial::new(reason));
        }
        let (vault, port) = (&self.connection.gateway.vault, self.connection.port());
        let used = vault.inject(self.name, port, request.headers_mut(), &mut lock(&self.mask));
        match used {
            Ok(used) => used.into_iter().for_each(|secret| {
                self.record(Ok(Grant { reason: format!("--secret {secret}"), by_name: true }))
            }),
            Err(variable) => {
                let reason = format!(
                    "the secret {variable} is no longer in memory; give it again with `pinfold secret`"
                );
                return refuse(StatusCode::SERVICE_UNAVAILABLE, Denial::new(reason));
            }
        }
        // A secret in a compressed reply could not be found.
        let headers = request.headers_mut();
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
        if !headers
            .get_all(header::UPGRADE)
            .iter()
            .all(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket"))
        {
            headers.remove(header::UPGRADE);
        }
        match self.switch.send(&mut *server.lock().await, request).await {
            Ok(response) if is_encoded(&response) => refuse(
                StatusCode::BAD_GATEWAY,
                Denial::new(format!(
                    "{} sent a compressed reply, which may hide a secret",
                    self.name
                )),
            ),
            Ok(response) => self.scrub(response),
            Err(error) => {
                let failure = format!("{} broke off: {error}", self.name);
                let grant = Grant { reason: "its host has a secret".into(), by_name: true };
                let response = last_word(StatusCode::BAD_GATEWAY, &failure);
                let decision = self.connection.decision(Action::Request, Ok(grant));
                self.connection
                    .gateway
                    .audit
                    .record(Decision { failure: Some(failure), ..decision });
                response
            }
        }
    }

    /// The server may be shared, and would hand a request for another host to whoever owns that.
    fn check(&self, request: &Request<Incoming>) -> Result<(), String> {
        let is_ours = |place: &[u8]| {
            let host = Place::try_from(place).ok().and_then(|it| HostName::new(it.host()));
            host.as_ref() == Some(self.name) && !place.contains(&b'@')
        };
        let hosts = Vec::from_iter(request.headers().get_all(header::HOST));
        let target = request.uri().authority().map(|it| it.as_str().as_bytes());
        if !matches!(hosts[..], [host] if is_ours(host.as_bytes())) || !target.is_none_or(is_ours) {
            return Err(format!("a request on this connection must be for {}", self.name));
        }
        let is_method = |it: &Method| it.as_str().eq_ignore_ascii_case(request.method().as_str());
        match [Method::TRACE, Method::CONNECT].iter().any(is_method) {
            true => Err(format!("{} is not passed on to a secret's host", request.method())),
            false => Ok(()),
        }
    }

    fn scrub(&self, response: Response<Incoming>) -> Response<Body> {
        let mask = lock(&self.mask).clone();
        let (mut head, body) = response.into_parts();
        head.extensions.remove::<ReasonPhrase>();
        mask.cover_headers(&mut head.headers);
        Response::from_parts(head, mask.cover_body(body).boxed_unsync())
    }
}

/// Ends the connection, so that refusals come no faster than connections may.
fn last_word(status: StatusCode, text: &str) -> Response<Body> {
    let mut response = notice(status, text);
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    response
}

fn is_encoded(response: &Response<Incoming>) -> bool {
    let has_other = |name, plain: &[u8]| {
        response.headers().get_all(name).iter().any(|it| !it.as_bytes().eq_ignore_ascii_case(plain))
    };
    has_other(header::CONTENT_ENCODING, b"identity")
        || has_other(header::TRANSFER_ENCODING, b"chunked")
}

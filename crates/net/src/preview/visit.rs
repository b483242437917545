//! One HTTP client's connection to a preview.

use std::future::pending;
use std::sync::{Arc, Mutex};

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, HeaderValue, LOCATION, SET_COOKIE};
use hyper::{Method, Request, Response, StatusCode, Version};
use tokio::io::copy_bidirectional;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use super::door::{self, Entry};
use super::{Dial, Opening, connect};
use crate::http::{self, Body, Sender, Switch, notice};
use crate::{Traffic, lock};

pub(super) struct Visit {
    opening: Arc<Opening>,
    dial: Dial,
    traffic: Traffic,
    /// The connection to the server, between requests.
    server: Mutex<Option<Sender>>,
    drivers: Mutex<JoinSet<hyper::Result<()>>>,
    switch: Switch,
}

impl Visit {
    pub(super) fn new(opening: Arc<Opening>, dial: Dial, traffic: Traffic) -> Self {
        let (server, drivers, switch) = Default::default();
        Self { opening, dial, traffic, server, drivers, switch }
    }

    pub(super) async fn serve(self, visitor: TcpStream) {
        http::serve(visitor, |request| self.answer(request), pending()).await;
        if let Some([mut client, mut server]) = self.switch.streams().await {
            let _busy = self.traffic.begin();
            let _ = copy_bidirectional(&mut client, &mut server).await;
        }
    }

    async fn answer(&self, mut request: Request<Incoming>) -> Response<Body> {
        let cookie = match door::check(&self.opening, &mut request) {
            Entry::Refused(why) => return notice(StatusCode::FORBIDDEN, why),
            Entry::Admitted => None,
            Entry::Welcomed(cookie) => Some(cookie),
        };
        let mut response = match cookie.as_ref().and_then(|_| tidy_address(&request)) {
            Some(redirect) => redirect,
            None => self
                .pass_on(request)
                .await
                .unwrap_or_else(|why| notice(StatusCode::BAD_GATEWAY, &why)),
        };
        cookie.map(|cookie| response.headers_mut().append(SET_COOKIE, cookie));
        response
    }

    async fn pass_on(&self, request: Request<Incoming>) -> Result<Response<Body>, String> {
        let busy = self.traffic.begin();
        let mut server = self.server().await?;
        let sent = self.switch.send(&mut server, request).await;
        let mut response =
            sent.map_err(|error| format!("the sandbox's server broke off: {error}"))?;
        *lock(&self.server) = Some(server);

        // The visitor's connection need not end with the server's.
        *response.version_mut() = Version::HTTP_11;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            response.headers_mut().remove(CONNECTION);
        }
        let headers = response.headers_mut();
        if headers.get_all(SET_COOKIE).iter().any(door::is_ours) {
            headers.remove(SET_COOKIE);
        }
        // A stream of events keeps the sandbox awake for as long as it lasts.
        let while_busy = move |frame| (frame, &busy).0;
        Ok(response.map(|body| body.map_frame(while_busy).boxed_unsync()))
    }

    async fn server(&self) -> Result<Sender, String> {
        let kept = lock(&self.server).take();
        if let Some(mut server) = kept
            && server.ready().await.is_ok()
        {
            return Ok(server);
        }
        let stream = connect(&self.dial, self.opening.port).await.map_err(|it| it.to_string())?;
        let (server, moving) = http::client(stream).await.map_err(|it| it.to_string())?;
        let mut drivers = JoinSet::new();
        drivers.spawn(moving);
        *lock(&self.drivers) = drivers;
        Ok(server)
    }
}

/// Sends a browser on to the same page without the token, which the page's scripts could read.
fn tidy_address(request: &Request<Incoming>) -> Option<Response<Body>> {
    let accepts = request.headers().get(hyper::header::ACCEPT)?.as_bytes();
    let mode = request.headers().get("sec-fetch-dest").map(HeaderValue::as_bytes);
    // Not in a frame, which may be denied the cookie.
    let is_page = mode.map_or(accepts.starts_with(b"text/html"), |mode| mode == b"document");
    (is_page && request.method() == Method::GET).then_some(())?;
    // With one slash, since two would name another site.
    let place =
        format!("/{}", request.uri().path_and_query()?.as_str().trim_start_matches(['/', '\\']));
    let mut response = notice(StatusCode::FOUND, "on to the preview");
    response.headers_mut().insert(LOCATION, place.try_into().ok()?);
    Some(response)
}

//! One HTTP client's connection to a preview.

use std::future::pending;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{
    CONNECTION, CONTENT_LENGTH, HOST, HeaderValue, LOCATION, SET_COOKIE, TRANSFER_ENCODING,
};
use hyper::{Request, Response, StatusCode, Version};
use rustix::net::sockopt::set_socket_linger;
use tokio::io::copy_bidirectional;
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::task::JoinSet;

use super::door::{self, Entry};
use super::{Dial, Opening, connect};
use crate::http::{self, Body, Sender, Switch, notice};
use crate::{Traffic, lock};

struct Visit {
    opening: Arc<Opening>,
    dial: Dial,
    traffic: Traffic,
    /// The visitor's socket, kept so that we choose how it closes.
    socket: OwnedFd,
    hang_up: Notify,
    /// The connection to the server, between requests.
    server: Mutex<Option<Sender>>,
    drivers: Mutex<JoinSet<hyper::Result<()>>>,
    switch: Switch,
}

pub(super) async fn serve(visitor: TcpStream, opening: Arc<Opening>, dial: Dial, traffic: Traffic) {
    let Ok(socket) = visitor.as_fd().try_clone_to_owned() else { return };
    let (hang_up, server, drivers, switch) = Default::default();
    let visit = Visit { opening, dial, traffic, socket, hang_up, server, drivers, switch };
    tokio::select! {
        is_whole = http::serve(visitor, |request| visit.answer(request), pending()) => if is_whole {
            let _ = set_socket_linger(&visit.socket, None);
        },
        () = visit.hang_up.notified() => return,
    }
    if let Some([mut client, mut server]) = visit.switch.streams().await {
        let _busy = visit.traffic.begin();
        let _ = copy_bidirectional(&mut client, &mut server).await;
    }
}

impl Visit {
    async fn answer(&self, mut request: Request<Incoming>) -> Response<Body> {
        let cookie = match door::check(&self.opening, &mut request) {
            Entry::Refused(why) => return notice(StatusCode::FORBIDDEN, why),
            Entry::Admitted => return self.pass_on(request).await,
            Entry::Welcomed(cookie) => cookie,
        };
        let mut response = match tidy_address(&request) {
            Some(redirect) => redirect,
            None => {
                let host = request.headers().get(HOST).cloned();
                let mut response = self.pass_on(request).await;
                if let Some(place) = self.onward(&response, host) {
                    response.headers_mut().insert(LOCATION, place);
                }
                response
            }
        };
        response.headers_mut().append(SET_COOKIE, cookie);
        response
    }

    /// Where the server redirects to, with the token, if that is within this preview.
    fn onward(&self, response: &Response<Body>, host: Option<HeaderValue>) -> Option<HeaderValue> {
        let location = response.headers().get(LOCATION)?.to_str().ok()?;
        let token = self.opening.token.as_ref().filter(|_| response.status().is_redirection())?;
        door::with_token(location, host?.to_str().ok()?, token)
    }

    async fn pass_on(&self, request: Request<Incoming>) -> Response<Body> {
        let busy = self.traffic.begin();
        if request.version() == Version::HTTP_10 {
            // It knows no chunks, so only a reset can tell it that a body was cut short.
            let _ = set_socket_linger(&self.socket, Some(Duration::ZERO));
        }
        let mut response = match self.exchange(request).await {
            Ok(response) => response,
            Err(why) => return notice(StatusCode::BAD_GATEWAY, &why),
        };
        // The visitor's connection need not end with the server's.
        *response.version_mut() = Version::HTTP_11;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            response.headers_mut().remove(CONNECTION);
        }
        let headers = response.headers_mut();
        // The body was read by its chunks, so a length could only mislead the visitor.
        if headers.contains_key(TRANSFER_ENCODING) {
            headers.remove(CONTENT_LENGTH);
        }
        if headers.get_all(SET_COOKIE).iter().any(door::is_ours) {
            let all = Vec::from_iter(headers.get_all(SET_COOKIE).iter().cloned());
            headers.remove(SET_COOKIE);
            for cookie in all.into_iter().filter(|it| !door::is_ours(it)) {
                headers.append(SET_COOKIE, cookie);
            }
        }
        // A stream of events keeps the sandbox awake for as long as it lasts.
        let while_busy = move |frame| (frame, &busy).0;
        response.map(|body| body.map_frame(while_busy).boxed_unsync())
    }

    async fn exchange(&self, request: Request<Incoming>) -> Result<Response<Incoming>, String> {
        let kept = self.kept().await;
        let was_kept = kept.is_some();
        let mut server = match kept {
            Some(server) => server,
            None => self.connect().await?,
        };
        match self.switch.send(&mut server, request).await {
            Ok(response) => {
                *lock(&self.server) = Some(server);
                Ok(response)
            }
            // A server may close an idle connection just as it is used. Clients know when it is safe
            // to ask again after that, but would take a 502 for the answer.
            Err(error) if was_kept && !error.is_parse() => {
                self.hang_up.notify_one();
                pending().await
            }
            Err(error) => Err(format!("the sandbox's server broke off: {error}")),
        }
    }

    async fn kept(&self) -> Option<Sender> {
        let mut server = lock(&self.server).take()?;
        server.ready().await.ok().map(|()| server)
    }

    async fn connect(&self) -> Result<Sender, String> {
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
    door::is_navigation(request).then_some(())?;
    // With one slash, since two would name another site.
    let place =
        format!("/{}", request.uri().path_and_query()?.as_str().trim_start_matches(['/', '\\']));
    let mut response = notice(StatusCode::FOUND, "on to the preview");
    response.headers_mut().insert(LOCATION, place.try_into().ok()?);
    Some(response)
}

//! What went wrong with a request, and whether it is worth another.

use std::io::{self, Read};
use std::time::{Duration, SystemTime};

use pinfold_core::{Error, ErrorKind};
use serde_json::Value;

use super::http::Answer;

pub(super) type Attempt<T> = Result<T, Failure>;

pub(super) struct Failure {
    pub(super) error: Error,
    pub(super) nature: Nature,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Nature {
    /// It would only happen again.
    Final,
    /// Nothing answered, or not in TLS.
    Unreachable,
    /// The connection broke, or the server stumbled.
    Passing,
    /// The server wants fewer requests, and may have said for how long.
    Throttled(Option<Duration>),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, nature: Nature::Final }
    }
}

impl Failure {
    /// A request to `host` that got no answer. `proxy` is the one that it went through.
    pub(super) fn unanswered(host: &str, proxy: Option<&str>, error: ureq::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
        let (io, tls) = match &error {
            ureq::Error::Io(io) => (Some(io), io.get_ref().and_then(|it| it.downcast_ref())),
            ureq::Error::Rustls(tls) => (None, Some(tls)),
            _ => (None, None),
        };
        let cause = match (&error, tls) {
            (_, Some(rustls::Error::InvalidMessage(_))) => "it does not answer in TLS".into(),
            (ureq::Error::Timeout(_), _) => "it did not answer in time".into(),
            _ => io.map_or_else(|| error.to_string(), io::Error::to_string),
        };
        let route = proxy.map_or(String::new(), |proxy| format!(" through the proxy `{proxy}`"));
        let failure = Error::new(ErrorKind::Unavailable, format!("cannot reach `{host}`{route}"))
            .with_cause(cause);
        let (nature, hint) = match (tls, io.map(io::Error::kind)) {
            (Some(rustls::Error::InvalidCertificate(_)), _) => (
                Nature::Final,
                "if its certificate comes from a private authority, set PINFOLD_CA_FILE to that authority's PEM file".into(),
            ),
            (Some(rustls::Error::InvalidMessage(_)), _) => (Nature::Unreachable, allow_plain(host)),
            (_, Some(BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof)) => {
                (Nature::Passing, "try again".into())
            }
            _ if proxy.is_some() => {
                (Nature::Unreachable, "check the image's name, HTTPS_PROXY and NO_PROXY".into())
            }
            _ => (
                Nature::Unreachable,
                "check the image's name and the network; behind a proxy, set HTTPS_PROXY\n\
                 with no network, `pinfold image load` takes an archive"
                    .into(),
            ),
        };
        Self { error: failure.with_hint(hint), nature }
    }

    /// An answer whose body did not all arrive.
    pub(super) fn cut(host: &str, cause: io::Error) -> Self {
        let error = Error::new(ErrorKind::Unavailable, format!("the connection to `{host}` broke"));
        Self { error: error.with_cause(cause).with_hint("try again"), nature: Nature::Passing }
    }

    /// An answer with a status other than the one hoped for.
    pub(super) fn refused(mut answer: Answer) -> Self {
        let status = answer.response.status();
        let (kind, nature) = match status.as_u16() {
            401 | 403 | 407 => (ErrorKind::PermissionDenied, Nature::Final),
            404 => (ErrorKind::NotFound, Nature::Final),
            429 => (ErrorKind::LimitReached, Nature::Throttled(retry_after(&answer))),
            408 | 500 | 502..=504 | 520..=524 => (
                ErrorKind::Unavailable,
                retry_after(&answer).map_or(Nature::Passing, |wait| Nature::Throttled(Some(wait))),
            ),
            _ => (ErrorKind::Protocol, Nature::Final),
        };
        let mut error = Error::new(kind, format!("`{}` answered {status}", answer.url.authority()));
        // What a server says of a login may quote it.
        if kind != ErrorKind::PermissionDenied
            && let Ok(body) = serde_json::from_reader::<_, Value>(answer.body().take(1 << 16))
            && let Some(message) = body["errors"][0]["message"].as_str()
        {
            error = error.with_cause(format!("{message:.300}"));
        }
        if status == 403 {
            error = error
                .with_cause("the login has expired or lacks this right, or this network is barred")
                .with_hint("check the name, or `docker login` to the registry again");
        }
        if kind == ErrorKind::LimitReached {
            error = error.with_hint("try later, log in for a higher limit, or set PINFOLD_MIRRORS");
        }
        Self { error, nature }
    }
}

pub(super) fn allow_plain(host: &str) -> String {
    format!(
        "if you trust the network on the way, set PINFOLD_INSECURE_REGISTRIES={host} to allow plain HTTP"
    )
}

fn retry_after(answer: &Answer) -> Option<Duration> {
    let text = answer.header("retry-after")?;
    text.parse().map(Duration::from_secs).ok().or_else(|| {
        let time = httpdate::parse_http_date(text).ok()?;
        Some(time.duration_since(SystemTime::now()).unwrap_or_default())
    })
}

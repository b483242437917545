//! Single requests: routes, TLS, timeouts and redirects.

use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::sync::Mutex;
use std::time::Duration;

use pinfold_core::{Error, ErrorKind, Result};
use pinfold_net::{Authorities, Proxies};
use pinfold_tree::BUFFER;
use ureq::http::{self, Method, Response};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Proxy, ProxyProtocol, SendBody};

use super::Registries;
use super::failure::{Attempt, Failure, allow_plain};
use super::url::Url;
use crate::index::too_large;
use crate::transfer::lock;
use crate::{Transfer, oci};

/// For the name, and again for the connection and its handshake.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A cache may fetch a blob, and a registry check one, before it says anything.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REDIRECTS: usize = 10;

pub(super) struct Request<'a> {
    pub(super) method: Method,
    pub(super) url: Url,
    pub(super) headers: Vec<(&'static str, String)>,
    pub(super) body: Body<'a>,
}

#[derive(Clone, Copy)]
pub(super) enum Body<'a> {
    None,
    Bytes(&'a [u8]),
    /// A whole file of this length, which counts as progress.
    File(&'a File, u64),
}

impl<'a> Request<'a> {
    pub(super) fn new(method: Method, url: Url) -> Self {
        Self { method, url, headers: Vec::new(), body: Body::None }
    }

    pub(super) fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    pub(super) fn body(self, media_type: &str, body: Body<'a>) -> Self {
        Self { body, ..self.header("content-type", media_type) }
    }
}

pub(super) struct Answer {
    /// Who gave it, after any redirects.
    pub(super) url: Url,
    pub(super) response: Response<ureq::Body>,
}

impl Answer {
    pub(super) fn status(&self) -> u16 {
        self.response.status().as_u16()
    }

    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    pub(super) fn location(&self) -> Result<Url> {
        let message = || format!("`{}` answered with no location", self.url.authority());
        let location = self.header("location");
        self.url.follow(location.ok_or_else(|| Error::new(ErrorKind::Protocol, message()))?)
    }

    pub(super) fn success(self) -> Attempt<Self> {
        if self.response.status().is_success() { Ok(self) } else { Err(Failure::refused(self)) }
    }

    pub(super) fn body(&mut self) -> BufReader<impl Read> {
        BufReader::with_capacity(BUFFER, self.response.body_mut().as_reader())
    }

    pub(super) fn document(&mut self) -> Attempt<Vec<u8>> {
        let mut bytes = Vec::new();
        let read = self.body().take(oci::MAX_DOCUMENT + 1).read_to_end(&mut bytes);
        match read.map_err(|error| Failure::cut(self.url.authority(), error))? as u64 {
            ..=oci::MAX_DOCUMENT => Ok(bytes),
            _ => Err(too_large(&format!("a document from `{}`", self.url.authority())).into()),
        }
    }
}

/// The proxy, and whether there is a certificate to verify.
type Route = (Option<Proxy>, bool);

/// The connections of one transfer.
pub(super) struct Http<'a> {
    settings: &'a Registries,
    pub(super) transfer: &'a Transfer,
    agents: Mutex<Vec<(Route, Agent)>>,
}

impl<'a> Http<'a> {
    pub(super) fn new(settings: &'a Registries, transfer: &'a Transfer) -> Self {
        Self { settings, transfer, agents: Mutex::default() }
    }

    fn is_insecure(&self, url: &Url) -> bool {
        self.settings.insecure.iter().any(|host| host.0.eq_ignore_ascii_case(url.authority()))
    }

    pub(super) fn allows_plain(&self, url: &Url) -> bool {
        url.is_loopback() || self.is_insecure(url)
    }

    /// Follows redirects. Only the origin of `request` gets its body and the `authorization`.
    pub(super) fn send(&self, request: &Request, authorization: Option<&str>) -> Attempt<Answer> {
        let mut url = request.url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let authorization = authorization.filter(|_| url.is_same_origin(&request.url));
            let answer = Answer { response: self.send_to(&url, request, authorization)?, url };
            let has_body = !matches!(request.body, Body::None);
            url = match answer.status() {
                301..=303 if !has_body => answer.location()?,
                307 | 308 => answer.location()?,
                _ => return Ok(answer),
            };
            if has_body && !url.is_same_origin(&request.url) {
                return Ok(answer);
            }
        }
        let message = format!("`{}` redirects without end", request.url.authority());
        Err(Error::new(ErrorKind::Protocol, message).into())
    }

    fn send_to(
        &self,
        url: &Url,
        request: &Request,
        authorization: Option<&str>,
    ) -> Attempt<Response<ureq::Body>> {
        let host = url.authority();
        if url.is_plain() && !self.allows_plain(url) {
            let message = format!("`{host}` would be reached over plain HTTP");
            return Err(Error::new(ErrorKind::PermissionDenied, message)
                .with_hint(allow_plain(host))
                .into());
        }
        let agent = self.agent(url)?;
        let mut head = http::Request::builder().method(request.method.clone()).uri(url.uri());
        let headers = request.headers.iter().map(|(name, value)| (*name, value.as_str()));
        for (name, value) in headers.chain(authorization.map(|value| ("authorization", value))) {
            head = head.header(name, value);
        }
        let send = || match request.body {
            Body::None => agent.run(head.body(())?),
            Body::Bytes(bytes) => agent.run(head.body(bytes)?),
            Body::File(mut file, len) => {
                file.rewind()?;
                let mut meter = self.transfer.meter(file);
                let head = head.header("content-length", len);
                let sent = agent.run(head.body(SendBody::from_reader(&mut meter))?);
                if !sent.as_ref().is_ok_and(|response| response.status().is_success()) {
                    self.transfer.retreat(meter.count);
                }
                sent
            }
        };
        send().map_err(|error| {
            let proxy = agent.config().proxy().map(|it| format!("{}:{}", it.host(), it.port()));
            Failure::unanswered(host, proxy.as_deref(), error)
        })
    }

    fn agent(&self, url: &Url) -> Result<Agent> {
        pinfold_net::prepare_lookups();
        let proxy = proxy_for(url)?;
        let verifies = proxy.as_ref().is_some_and(|it| it.protocol() == ProxyProtocol::Https)
            || !url.is_plain() && !self.is_insecure(url);
        let (route, mut agents) = ((proxy, verifies), lock(&self.agents));
        if let Some((_, agent)) = agents.iter().find(|(known, _)| *known == route) {
            return Ok(agent.clone());
        }
        let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(Authorities::crypto());
        let tls = match verifies {
            true => tls.root_certs(RootCerts::Specific(self.roots()?.into())),
            false => tls.disable_verification(true),
        };
        let config = Agent::config_builder()
            .proxy(route.0.clone())
            .tls_config(tls.build())
            .user_agent(concat!("pinfold/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(STALL_TIMEOUT))
            .timeout_per_write(Some(STALL_TIMEOUT));
        let agent = config.build().new_agent();
        let twin = agent.clone();
        self.transfer.on_stop(|| twin.shutdown());
        agents.push((route, agent.clone()));
        Ok(agent)
    }

    fn roots(&self) -> Result<Vec<Certificate<'static>>> {
        let all = Authorities::new(self.settings.ca_file.as_deref())?.all();
        Ok(all.iter().map(|it| Certificate::from_der(it).to_owned()).collect())
    }
}

/// The proxy that leads to `url`. ureq's own choice takes one proxy for both schemes, and knows
/// neither subdomains nor address ranges.
fn proxy_for(url: &Url) -> Result<Option<Proxy>> {
    if url.is_loopback() {
        return Ok(None);
    }
    let proxy = Proxies::from_env().choose(&url.host(), url.port(), url.is_plain())?;
    let unusable = |_| Error::invalid("the proxy's login must be percent-encoded");
    proxy.map(|proxy| Proxy::new(&proxy.url).map_err(unusable)).transpose()
}

//! One repository on one server: its login, and patience with its failures.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use pinfold_core::{Error, ErrorKind, Result};
use ureq::http::Method;

use super::failure::{Attempt, Failure, Nature};
use super::http::{Answer, Http, Request};
use super::url::Url;
use super::{Place, auth, credentials};
use crate::transfer::lock;

/// The first wait, which doubles with each failure in a row.
const FIRST_WAIT: Duration = Duration::from_millis(200);
const RETRIES: u32 = 5;
/// Together about two minutes, for a server that throttles without saying for how long.
const THROTTLED_RETRIES: u32 = 9;
const LONGEST_WAIT: Duration = Duration::from_secs(120);
/// What a mirror gets, since there is somewhere else to go.
const MIRROR_RETRIES: u32 = 1;
const LONGEST_MIRROR_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Mirror,
    Source,
    Destination,
}

pub(super) struct Repository<'a> {
    http: &'a Http<'a>,
    place: Place,
    name: String,
    role: Role,
    /// The address of its server's API.
    root: OnceLock<Result<Url>>,
    authorization: Mutex<Option<String>>,
    has_answered: AtomicBool,
}

impl<'a> Repository<'a> {
    pub(super) fn new(http: &'a Http<'a>, place: Place, name: &str, role: Role) -> Self {
        let (name, root) = (format!("{}{name}", place.prefix), OnceLock::new());
        let (authorization, has_answered) = Default::default();
        Self { http, place, name, role, root, authorization, has_answered }
    }

    pub(super) fn host(&self) -> &str {
        &self.place.host
    }

    fn root(&self) -> Result<&Url> {
        let find = || {
            let at = |scheme| Url::parse(&format!("{scheme}://{}/v2/", self.host()));
            let root = at(self.place.scheme.unwrap_or("https"))?;
            if self.place.scheme.is_some() || !self.http.allows_plain(&root) {
                return Ok(root);
            }
            match self.http.send(&Request::new(Method::GET, root.clone()), None) {
                Ok(_) => Ok(root),
                Err(Failure { error, nature: Nature::Final }) => Err(error),
                Err(_) => at("http"),
            }
        };
        self.root.get_or_init(find).as_ref().map_err(Clone::clone)
    }

    /// A request for something under the repository, such as `manifests/latest`.
    pub(super) fn request<'b>(&self, method: Method, path: &str) -> Result<Request<'b>> {
        Ok(Request::new(method, self.root()?.follow(&format!("/v2/{}/{path}", self.name))?))
    }

    /// Sends `request`, and once more if the server first wants a login or a fresh token.
    pub(super) fn send(&self, request: &Request) -> Attempt<Answer> {
        let root = self.root()?;
        if !request.url.is_same_origin(root) {
            return self.http.send(request, None);
        }
        let used = lock(&self.authorization).clone();
        let answer = self.http.send(request, used.as_deref())?;
        self.has_answered.store(true, Ordering::Relaxed);
        // A host that we were redirected to has no claim on this one's login.
        let is_refusal = |it: &Answer| it.status() == 401 && it.url.is_same_origin(root);
        if !is_refusal(&answer) {
            return Ok(answer);
        }
        let mut current = lock(&self.authorization);
        let mut login = Ok(None);
        // Unless another thread has renewed it meanwhile.
        let is_renewed = *current != used;
        if !is_renewed {
            // Public images need none, so trouble with it matters only if we are refused.
            login = credentials::find(self.host());
            let actions = if self.role == Role::Destination { "pull,push" } else { "pull" };
            let scope = format!("repository:{}:{actions}", self.name);
            let login = login.as_ref().ok().and_then(Option::as_ref);
            *current = auth::authorize(self.http, &answer, &scope, login)?;
        }
        let fresh = current.clone();
        drop(current);
        let answer = fresh.map(|fresh| self.http.send(request, Some(&fresh))).transpose()?;
        if let Some(answer) = answer.filter(|answer| !is_refusal(answer)) {
            return Ok(answer);
        }
        let host = self.host();
        let denied = Error::new(ErrorKind::PermissionDenied, format!("`{host}` denies access"));
        let log_in = format!("`docker login {}`", crate::reference::canonical(host));
        Err(Failure::from(match login? {
            None if !is_renewed => denied
                .with_cause(format!("`{}` does not exist, or needs a login", self.name))
                .with_hint(format!(
                    "check the name, or put a login in Docker's config.json, as {log_in} does"
                )),
            _ => denied
                .with_cause(format!("the login is wrong, or has no such right to `{}`", self.name))
                .with_hint(format!("check the name, or {log_in} again")),
        }))
    }

    /// Repeats `attempt` while its failures may pass. It sets its argument if it got further than
    /// the ones before, which starts the count afresh.
    pub(super) fn persist<T>(&self, mut attempt: impl FnMut(&mut bool) -> Attempt<T>) -> Result<T> {
        let mut failures = 0;
        loop {
            let mut got_further = false;
            let Failure { error, nature } = match attempt(&mut got_further) {
                Ok(done) => return Ok(done),
                Err(failure) => failure,
            };
            failures = if got_further { 0 } else { failures };
            let Some(wait) = self.wait(nature, failures) else { return Err(error) };
            let remedy = format!("trying again in {:.1} s", wait.as_secs_f32());
            self.http.transfer.setback(&error, &remedy)?;
            self.http.transfer.sleep(wait)?;
            failures += 1;
        }
    }

    /// How long to wait before another attempt, if there is to be one.
    fn wait(&self, nature: Nature, failures: u32) -> Option<Duration> {
        let (retries, asked) = match nature {
            Nature::Final => return None,
            // More likely a typo or no network than a hiccup.
            Nature::Unreachable if !self.has_answered.load(Ordering::Relaxed) => return None,
            Nature::Unreachable | Nature::Passing => (RETRIES, Duration::ZERO),
            Nature::Throttled(asked) => (THROTTLED_RETRIES, asked.unwrap_or_default()),
        };
        let (retries, longest) = match self.role {
            Role::Mirror => (MIRROR_RETRIES, LONGEST_MIRROR_WAIT),
            _ => (retries, LONGEST_WAIT),
        };
        // The spread keeps many clients from coming back together.
        let wait = || asked.max(FIRST_WAIT * (1 << failures)).mul_f32(1.0 + fastrand::f32() / 4.0);
        (failures < retries && asked <= longest).then(wait)
    }
}

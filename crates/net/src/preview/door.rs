//! Who gets into a preview. Its token is taken out of each request, so the sandbox never sees it.

use std::net::IpAddr;

use hyper::header::{COOKIE, HOST, HeaderValue, REFERER};
use hyper::http::uri::Authority;
use hyper::{Request, Uri};

use super::Opening;

pub(super) const PARAMETER: &str = "pinfold_token";
const HEADER: &str = "x-pinfold-token";
/// Followed by the port, for those who put several previews on one address.
const COOKIE_PREFIX: &str = "pinfold_preview_";

pub(super) enum Entry {
    Refused(&'static str),
    Admitted,
    /// The token came in the URL. This cookie will stand for it from now on.
    Welcomed(HeaderValue),
}

/// Takes as long wherever the two differ.
fn is_same(a: &[u8], b: &[u8]) -> bool {
    let difference = a.iter().zip(b).fold(0, |all, (a, b)| std::hint::black_box(all | (a ^ b)));
    a.len() == b.len() && difference == 0
}

pub(super) fn is_ours(cookie: &HeaderValue) -> bool {
    cookie.as_bytes().trim_ascii_start().starts_with(COOKIE_PREFIX.as_bytes())
}

pub(super) fn check<B>(opening: &Opening, request: &mut Request<B>) -> Entry {
    let in_url = take_parameter(request);
    let cookie = format!("{COOKIE_PREFIX}{}=", opening.address.port());
    let cookies = take_cookies(request);
    let in_header = request.headers_mut().remove(HEADER);
    let tells_token = |it: &HeaderValue| it.to_str().is_ok_and(|url| url.contains(PARAMETER));
    if request.headers().get(REFERER).is_some_and(tells_token) {
        request.headers_mut().remove(REFERER);
    }
    let Some(token) = &opening.token else {
        // A web site can point a name of its own at our address, and would then read what it got.
        return match !opening.address.ip().is_loopback() || is_for_this_machine(request) {
            true => Entry::Admitted,
            false => Entry::Refused("open this preview by its address, or as `localhost`"),
        };
    };
    let fits = |given: &[u8]| is_same(given, token.as_bytes());
    let mut others = cookies.iter().filter_map(|it| it.strip_prefix(cookie.as_bytes()));
    // With `Strict`, a link from another site would lose it on the redirect.
    let welcome = HeaderValue::try_from(format!("{cookie}{token}; Path=/; HttpOnly; SameSite=Lax"));
    match welcome {
        Ok(welcome) if in_url.is_some_and(|it| fits(it.as_bytes())) => Entry::Welcomed(welcome),
        _ if others.any(fits) || in_header.is_some_and(|it| fits(it.as_bytes())) => Entry::Admitted,
        _ => Entry::Refused("this preview needs its token; `pinfold port` prints the whole URL"),
    }
}

fn is_for_this_machine<B>(request: &Request<B>) -> bool {
    let Some(host) = request.headers().get(HOST) else { return true };
    Authority::try_from(host.as_bytes()).is_ok_and(|place| {
        let host = place.host().trim_matches(['[', ']']);
        host.parse::<IpAddr>().is_ok() || host == "localhost" || host.ends_with(".localhost")
    })
}

fn take_parameter<B>(request: &mut Request<B>) -> Option<String> {
    fn value(pair: &str) -> Option<&str> {
        pair.strip_prefix(PARAMETER)?.strip_prefix('=')
    }
    let pairs = request.uri().query()?.split('&');
    let token = pairs.clone().find_map(value)?.to_owned();
    let rest = Vec::from_iter(pairs.filter(|pair| value(pair).is_none())).join("&");
    let mark = if rest.is_empty() { "" } else { "?" };
    *request.uri_mut() = Uri::try_from(format!("{}{mark}{rest}", request.uri().path())).ok()?;
    Some(token)
}

/// Removes and returns the cookies of all previews.
fn take_cookies<B>(request: &mut Request<B>) -> Vec<Vec<u8>> {
    let headers = request.headers().get_all(COOKIE).iter();
    let all = headers.flat_map(|it| it.as_bytes().split(|byte| *byte == b';'));
    let (ours, theirs): (Vec<_>, Vec<_>) = all
        .map(|it| it.trim_ascii().to_vec())
        .partition(|it| it.starts_with(COOKIE_PREFIX.as_bytes()));
    if !ours.is_empty() {
        request.headers_mut().remove(COOKIE);
        let rest = HeaderValue::try_from(theirs.join(&b"; "[..])).ok().filter(|it| !it.is_empty());
        request.headers_mut().extend(rest.map(|rest| (COOKIE, rest)));
    }
    ours
}

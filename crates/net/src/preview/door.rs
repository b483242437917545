//! Who gets into a preview. Its token is taken out of each request, so the sandbox never sees it.

use std::net::IpAddr;

use hyper::header::{COOKIE, HOST, HeaderValue, ORIGIN, REFERER};
use hyper::http::uri::Authority;
use hyper::{Method, Request, Uri};
use memchr::memmem;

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
    let tells_token =
        |it: &HeaderValue| memmem::find(it.as_bytes(), PARAMETER.as_bytes()).is_some();
    if request.headers().get_all(REFERER).iter().any(tells_token) {
        request.headers_mut().remove(REFERER);
    }
    let Some(token) = &opening.token else {
        // A web site can point a name of its own at our address, and would then read what it got.
        return match !opening.address.ip().to_canonical().is_loopback()
            || is_for_this_machine(request)
        {
            true => Entry::Admitted,
            false => Entry::Refused("open this preview by its address, or as `localhost`"),
        };
    };
    let fits = |given: &[u8]| is_same(given, token.as_bytes());
    let has_cookie = cookies.iter().filter_map(|it| it.strip_prefix(cookie.as_bytes())).any(fits);
    // With `Strict`, a link from another site would lose it on the redirect.
    let welcome = HeaderValue::try_from(format!("{cookie}{token}; Path=/; HttpOnly; SameSite=Lax"));
    match welcome {
        Ok(welcome) if in_url.is_some_and(|it| fits(it.as_bytes())) => Entry::Welcomed(welcome),
        _ if in_header.is_some_and(|it| fits(it.as_bytes())) => Entry::Admitted,
        _ if has_cookie && !is_from_another_origin(request) => Entry::Admitted,
        _ if has_cookie => Entry::Refused("a page of another origin needs this preview's token"),
        _ => Entry::Refused(
            "this preview needs its token, as `?pinfold_token=` or in `X-Pinfold-Token`; \
             `pinfold port` prints the whole URL",
        ),
    }
}

fn header<'a, B>(request: &'a Request<B>, name: &str) -> Option<&'a [u8]> {
    request.headers().get(name).map(HeaderValue::as_bytes)
}

/// Whether a browser is loading a page into a tab, and not into a frame.
pub(super) fn is_navigation<B>(request: &Request<B>) -> bool {
    request.method() == Method::GET
        && match header(request, "sec-fetch-dest") {
            Some(place) => place == b"document",
            // Plain HTTP to another machine gets only this. `Accept` would match scripts as well.
            None => header(request, "upgrade-insecure-requests").is_some(),
        }
}

/// `SameSite` ignores ports, so a browser lends the cookie to every page on the same address.
fn is_from_another_origin<B>(request: &Request<B>) -> bool {
    match (header(request, "sec-fetch-site"), header(request, ORIGIN.as_str())) {
        (Some(b"same-origin" | b"none"), _) | (None, None) => false,
        (Some(_), _) => !is_navigation(request),
        // A WebSocket says no more than this.
        (None, Some(origin)) => {
            let place = origin.strip_prefix(b"http://").or(origin.strip_prefix(b"https://"));
            place.is_none() || place != header(request, HOST.as_str())
        }
    }
}

/// A redirect's `location` with the token, for a client that keeps no cookies. The sandbox wrote
/// it, so it gets none if any client could read it as leading away from `host`.
pub(super) fn with_token(location: &str, host: &str, token: &str) -> Option<HeaderValue> {
    let own = location.strip_prefix("http://").and_then(|it| it.strip_prefix(host));
    let rest = own.filter(|rest| rest.starts_with('/')).unwrap_or(location);
    let has_scheme = rest.split(['/', '?', '#']).next()?.contains(':');
    let is_plain = rest.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\');
    (is_plain && !has_scheme && !rest.starts_with("//")).then_some(())?;
    let (place, fragment) = location.split_at(location.find('#').unwrap_or(location.len()));
    let mark = if place.contains('?') { '&' } else { '?' };
    format!("{place}{mark}{PARAMETER}={token}{fragment}").try_into().ok()
}

fn is_for_this_machine<B>(request: &Request<B>) -> bool {
    let Some(host) = request.headers().get(HOST) else { return true };
    Authority::try_from(host.as_bytes()).is_ok_and(|place| {
        let host = place.host().trim_matches(['[', ']']).to_ascii_lowercase();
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_token_follows_only_a_redirect_that_stays_here() {
        let follow = |location| with_token(location, "127.1.2.3:80", "T");
        for (location, expected) in [
            ("/login", "/login?pinfold_token=T"),
            ("./a?next=http://b#c?", "./a?next=http://b&pinfold_token=T#c?"),
            ("http://127.1.2.3:80/a", "http://127.1.2.3:80/a?pinfold_token=T"),
        ] {
            assert_eq!(follow(location).unwrap(), expected);
        }
        for location in [
            "//other.test/",
            "/\\other.test/",
            "/\t/other.test/",
            " //other.test/",
            "https:other.test",
            "http://other.test/",
            "http://127.1.2.3:8080/",
            "http://127.1.2.3:80@other.test/",
        ] {
            assert_eq!(follow(location), None, "{location}");
        }
    }
}

//! Answering a registry's challenge, with a login or with a token got for one.

use std::collections::BTreeMap;

use pinfold_core::{Error, ErrorKind};
use serde::Deserialize;
use ureq::http::Method;

use super::credentials::{Login, parse_secret};
use super::failure::Attempt;
use super::http::{Answer, Body, Http, Request};
use super::url;

/// A scheme and its parameters, whose names are in lower case.
type Challenge = (String, BTreeMap<String, String>);

/// Reads a `WWW-Authenticate` header, which may hold several challenges.
fn challenges(mut text: &str) -> Vec<Challenge> {
    let mut found: Vec<Challenge> = Vec::new();
    loop {
        text = text.trim_start_matches([' ', '\t', ',']);
        if text.is_empty() {
            return found;
        }
        let (word, rest) = text.split_at(text.find([' ', '\t', ',', '=']).unwrap_or(text.len()));
        let Some(rest) = rest.trim_start().strip_prefix('=') else {
            found.push((word.to_ascii_lowercase(), BTreeMap::new()));
            text = rest;
            continue;
        };
        let (mut value, mut chars) = (String::new(), rest.trim_start().chars());
        let end = if chars.as_str().starts_with('"') { chars.next() } else { Some(',') };
        while let Some(c) = chars.next().filter(|c| Some(*c) != end) {
            value.extend(if c == '\\' { chars.next() } else { Some(c) });
        }
        if let Some((_, parameters)) = found.last_mut() {
            parameters.insert(word.to_ascii_lowercase(), value.trim().into());
        }
        text = chars.as_str();
    }
}

/// The `Authorization` that may turn `refusal` into access to `scope`, if there is one.
pub(super) fn authorize(
    http: &Http,
    refusal: &Answer,
    scope: &str,
    login: Option<&Login>,
) -> Attempt<Option<String>> {
    let headers = refusal.response.headers().get_all("www-authenticate");
    let offered: Vec<_> = headers.iter().flat_map(|it| it.to_str()).flat_map(challenges).collect();
    let bearer = offered.iter().find(|(scheme, it)| scheme == "bearer" && it.contains_key("realm"));
    let parameters = match (bearer, login) {
        (_, Some(Login::Token(token))) => return Ok(Some(format!("Bearer {token}"))),
        (Some((_, parameters)), _) => parameters,
        (None, Some(Login::Basic(header))) => return Ok(Some(header.clone())),
        (None, _) => return Ok(None),
    };
    let realm = refusal.url.follow(&parameters["realm"])?;
    let mut pairs = Vec::from_iter(parameters.get("service").map(|it| ("service", it.as_str())));
    // Ours covers the whole transfer, and theirs may be spelled in a way of their own.
    let theirs = parameters.get("scope").into_iter().flat_map(|it| it.split_whitespace());
    let scopes: Vec<_> =
        [scope].into_iter().chain(theirs.filter(|it| !scope.starts_with(it))).collect();
    let answer = if let Some(Login::Identity(token)) = login {
        let scopes = scopes.join(" ");
        pairs.extend([("grant_type", "refresh_token"), ("refresh_token", token)]);
        pairs.extend([("client_id", "pinfold"), ("scope", &scopes)]);
        let form = url::encode(&pairs);
        let request = Request::new(Method::POST, realm)
            .body("application/x-www-form-urlencoded", Body::Bytes(form.as_bytes()));
        http.send(&request, None)?
    } else {
        pairs.extend(scopes.iter().map(|scope| ("scope", *scope)));
        let basic = if let Some(Login::Basic(header)) = login { Some(&**header) } else { None };
        http.send(&Request::new(Method::GET, realm.with_query(&pairs)?), basic)?
    };
    // OAuth refuses a grant with 400.
    if matches!(answer.status(), 400 | 401 | 403) {
        return Ok(None);
    }
    token(answer.success()?).map(|token| Some(format!("Bearer {token}")))
}

fn token(mut answer: Answer) -> Attempt<String> {
    #[derive(Deserialize)]
    struct Grant {
        token: Option<String>,
        access_token: Option<String>,
    }
    let failure = format!("`{}` gave no token", answer.url.authority());
    let grant: Grant = parse_secret(&answer.document()?, failure.clone())?;
    let token = grant.token.into_iter().chain(grant.access_token).find(|it| !it.is_empty());
    Ok(token.ok_or_else(|| Error::new(ErrorKind::Protocol, failure))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn challenges_may_share_a_header_and_quote_commas() {
        let text = r#"Basic realm="a \"b\"", BEARER Realm = "https://t/?a=b",service=r ,scope="x:pull,push""#;
        let expected = r#"[("basic", {"realm": "a \"b\""}), ("bearer", {"realm": "https://t/?a=b", "scope": "x:pull,push", "service": "r"})]"#;
        assert_eq!(format!("{:?}", challenges(text)), expected);
        for odd in ["=", "a=\"", "a b==", "\\", "x y=\"\\"] {
            challenges(odd);
        }
    }
}

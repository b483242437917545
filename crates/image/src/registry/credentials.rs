//! The logins in Docker's `config.json`, and in the helpers that it names.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use pinfold_core::{Context, Error, ErrorKind, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::oci::or_default;
use crate::reference::{HUB, canonical};

/// What Docker Hub's login is filed under.
const HUB_KEY: &str = "https://index.docker.io/v1/";

/// It has no `Debug`, so that it cannot end up in a message.
pub(super) enum Login {
    /// The value of a header with a user and a password.
    Basic(String),
    /// What the token service takes in exchange for a token.
    Identity(String),
    /// What the registry takes as it is.
    Token(String),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Config {
    #[serde(deserialize_with = "or_default")]
    auths: BTreeMap<String, Stored>,
    #[serde(deserialize_with = "or_default")]
    cred_helpers: BTreeMap<String, String>,
    creds_store: Option<String>,
}

#[derive(Deserialize)]
struct Stored {
    auth: Option<String>,
    username: Option<String>,
    password: Option<String>,
    identitytoken: Option<String>,
    registrytoken: Option<String>,
}

fn basic(user: &str, password: &str) -> Login {
    Login::Basic(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))))
}

fn given(text: &Option<String>) -> Option<&str> {
    text.as_deref().map(str::trim).filter(|text| !text.is_empty())
}

/// The parser's own message would quote the text.
pub(super) fn parse_secret<T: DeserializeOwned>(bytes: &[u8], failure: String) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| {
        let (line, column) = (error.line(), error.column());
        Error::invalid(failure)
            .with_cause(format!("unexpected JSON at line {line}, column {column}"))
    })
}

/// Keys are hosts, or the addresses that people gave to `docker login`.
fn entry<'a, T>(entries: &'a BTreeMap<String, T>, host: &str) -> Option<&'a T> {
    let names_host = |key: &str| {
        let key = key.split_once("://").map_or(key, |(_, rest)| rest);
        canonical(key.split('/').next().unwrap_or(key).trim()) == host
    };
    entries.get(host).or_else(|| entries.iter().find(|(key, _)| names_host(key)).map(|it| it.1))
}

pub(super) fn find(host: &str) -> Result<Option<Login>> {
    let dir = env::var_os("DOCKER_CONFIG").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    let Some(dir) = dir.or_else(|| Some(env::home_dir()?.join(".docker"))) else { return Ok(None) };
    let (path, host) = (dir.join("config.json"), canonical(host));
    let failure = || format!("cannot read `{}`", path.display());
    let text = match fs::read_to_string(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read.with_context(failure)?,
    };
    let config: Config = match text.trim_start_matches('\u{feff}').trim_end() {
        "" => return Ok(None),
        text => parse_secret(text.as_bytes(), failure())?,
    };
    let helper = entry(&config.cred_helpers, &host).or(config.creds_store.as_ref());
    if let Some(helper) = helper.filter(|helper| !helper.is_empty())
        && let Some(login) = ask(helper, if host == HUB { HUB_KEY } else { &host })?
    {
        return Ok(Some(login));
    }
    let Some(stored) = entry(&config.auths, &host) else { return Ok(None) };
    let token = given(&stored.registrytoken).map(|token| Login::Token(token.into()));
    let token = token.or_else(|| given(&stored.identitytoken).map(|it| Login::Identity(it.into())));
    let Some(auth) = given(&stored.auth).filter(|_| token.is_none()) else {
        let password = stored.password.as_deref().unwrap_or_default();
        return Ok(token.or_else(|| given(&stored.username).map(|user| basic(user, password))));
    };
    // `echo USER:PASSWORD | base64` wraps its lines, and encodes a newline.
    let pair = BASE64_STANDARD.decode(auth.split_whitespace().collect::<String>()).ok();
    let pair = pair.and_then(|pair| String::from_utf8(pair).ok()).unwrap_or_default();
    let (user, password) =
        pair.trim_end_matches(['\r', '\n']).split_once(':').ok_or_else(|| {
            Error::invalid(failure())
                .with_cause(format!("the `auth` of `{host}` is not USER:PASSWORD in base64"))
        })?;
    Ok(Some(basic(user, password)))
}

fn ask(helper: &str, key: &str) -> Result<Option<Login>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Reply {
        #[serde(default)]
        username: String,
        #[serde(default)]
        secret: String,
    }
    let program = format!("docker-credential-{helper}");
    let failure = || format!("cannot get a login from `{program}`");
    let run = || {
        // With a slash it would be looked for under the working directory.
        if helper.contains('/') {
            return Err(io::ErrorKind::InvalidFilename.into());
        }
        let mut command = Command::new(&program);
        command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn()?;
        // It need not listen.
        let _ = child.stdin.take().map(|mut input| input.write_all(key.as_bytes()));
        child.wait_with_output()
    };
    let output = run().with_context(failure)?;
    if output.status.success() {
        return Ok(match parse_secret(&output.stdout, failure())? {
            Reply { secret, .. } if secret.is_empty() => None,
            Reply { username, secret } if username == "<token>" => Some(Login::Identity(secret)),
            Reply { username, secret } => Some(basic(&username, &secret)),
        });
    }
    match String::from_utf8_lossy(&output.stdout).contains("credentials not found") {
        true => Ok(None),
        false => Err(Error::new(ErrorKind::Unavailable, failure())
            .with_cause(output.status)
            .with_hint(format!("`echo {key} | {program} get` shows why"))),
    }
}

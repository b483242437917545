//! Logins and tokens: where they come from, and where they never go.

use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::json;

use crate::bed::Bed;
use crate::fake::{Fake, Reply};
use crate::fixture::{Fixture, oci_layout, tar};
use crate::registry::{Issuer, LOGIN, Registry, basic, lacks_registry};

const CONFIG: &str = "../home/.docker/config.json";

#[test]
fn a_login_comes_from_dockers_configuration_or_its_helpers() {
    if lacks_registry() {
        return;
    }
    let bed = Bed::new();
    let registry = Registry::start(&bed);
    let (host, name) = (&*registry.host, registry.publish("app", &Fixture::noisy(1)));
    let pull = || bed.call(&format!("image pull {name}"));
    let (user, password) = LOGIN.split_once(':').unwrap();

    let saved = json!({ "auths": { format!("http://{host}/v2/"): { "username": user, "password": password } } });
    bed.write(CONFIG, format!("\u{feff}{saved:#}\n").replace('\n', "\r\n"));
    pull().ok();
    let elsewhere = format!("DOCKER_CONFIG=none pinfold image pull {name}");
    bed.script(&elsewhere).fails_with("needs a login").complains("docker login");

    bed.write_program(
        "../bin/docker-credential-test",
        &format!(
            "#!/bin/sh\n[ \"$1 $(cat)\" = 'get {host}' ] && echo '{}'",
            json!({ "Username": user, "Secret": password })
        ),
    );
    bed.docker_config(json!({ "credsStore": "test", "auths": { host: {} } }));
    pull().ok();
    bed.docker_config(json!({ "credsStore": "absent", "credHelpers": { host: "test" } }));
    pull().ok();
    bed.docker_config(json!({ "credsStore": "absent" }));
    pull().fails_with("docker-credential-absent");

    bed.log_in(host, "me:hunter2");
    let wrong = pull().fails_with("the login is wrong").stderr;
    bed.docker_config(json!({ "auths": { host: "hunter2" } }));
    let damaged = pull().fails_with("config.json").stderr;
    for secret in ["hunter2", &basic("me:hunter2")[6..]] {
        assert!(!wrong.contains(secret) && !damaged.contains(secret), "{wrong}{damaged}");
    }
}

#[test]
fn tokens_are_got_with_a_password_an_identity_or_nothing() {
    if lacks_registry() {
        return;
    }
    let bed = Bed::new();
    let issuer = Issuer::new(&bed);
    let realm = Fake::start(move |request| {
        let asked = format!("{}{}", request.target, request.body);
        let is_known = request.header("authorization") == basic(LOGIN)
            || request.body.contains("grant_type=refresh_token&refresh_token=a%2Bb");
        let may_push = is_known && asked.contains("scope=repository%3Aapp%3Apull%2Cpush");
        let token = issuer.token("app", if may_push { &["pull", "push"] } else { &["pull"] });
        let key = if request.method == "POST" { "access_token" } else { "token" };
        match asked.contains("service=service") {
            true => Reply::ok(json!({ key: token }).to_string()),
            false => Reply::status(400, ""),
        }
    });
    let registry = Registry::with_tokens(&bed, &format!("http://{}/token", realm.host));
    let (host, image) = (&*registry.host, Fixture::noisy(1 << 20));
    bed.write("app.tar", tar(&oci_layout(&[("app:1", &image)])));
    bed.ok("image load app.tar");

    let push = |tag| bed.call(&format!("image push app:1 {host}/app:{tag}"));
    assert!(push("a").exits(125).stderr.contains("needs a login"));
    bed.log_in(host, LOGIN);
    push("b").ok();
    bed.docker_config(json!({ "auths": { host: { "auth": "bWU6", "identitytoken": "a+b" } } }));
    push("c").ok();

    // A public image needs no login, so one that cannot be had does not matter.
    let fresh = Bed::new();
    fresh.docker_config(json!({ "credsStore": "absent" }));
    assert_eq!(fresh.ok(&format!("image pull {host}/app:c")), image.id());
}

#[test]
fn a_token_that_expires_midway_is_renewed() {
    let (bed, image, issued) = (Bed::new(), Fixture::noisy(1), AtomicUsize::new(0));
    let registry = Fake::serving(&image, move |image, request| {
        if request.target.starts_with("/token") {
            let token = issued.fetch_add(1, Ordering::Relaxed).to_string();
            return Some(Reply::ok(json!({ "token": token }).to_string()));
        }
        let valid = if request.is_for(image.top()) { "Bearer 1" } else { "Bearer 0" };
        let challenge =
            format!("WWW-Authenticate: Bearer realm=\"http://{}/token\"", request.header("host"));
        (request.header("authorization") != valid).then(|| Reply::status(401, &challenge))
    });
    assert_eq!(bed.ok(&format!("image pull {}/app", registry.host)), image.id());
}

#[test]
fn a_login_goes_to_no_mirror_and_follows_no_redirect() {
    let (bed, image) = (Bed::new(), Fixture::noisy(1));
    let asks = |request: &crate::fake::Request| {
        let realm = format!("http://{}/token", request.header("host"));
        Reply::status(401, &format!("WWW-Authenticate: Bearer realm=\"{realm}\", Basic"))
    };
    let mirror = Fake::start(asks);
    let storage =
        Fake::serving(&image, move |_, it| it.target.starts_with("/v2/nosy").then(|| asks(it)));
    let moved = format!("Location: http://{}", storage.host);
    let registry = Fake::serving(&image, move |_, request| match request.header("authorization") {
        given if given != basic(LOGIN) => {
            Some(Reply::status(401, "WWW-Authenticate: Basic realm=\"r\""))
        }
        _ => request
            .target
            .contains("/blobs/")
            .then(|| Reply::status(307, &format!("{moved}{}", request.target))),
    });
    let host = &registry.host;
    bed.log_in(host, LOGIN);
    bed.call(&format!("image pull {host}/nosy")).exits(125);
    bed.ok(&format!("image pull {host}/app --mirror {host}={}", mirror.host));
    for requests in [mirror.requests(), storage.requests()] {
        assert!(!requests.is_empty());
        assert!(requests.iter().all(|it| it.header("authorization").is_empty()), "{requests:#?}");
    }
}

#[test]
fn plain_http_is_used_only_for_a_registry_that_is_listed() {
    let (bed, image) = (Bed::new(), Fixture::noisy(1));
    // As a proxy, it stands in for every host.
    let proxy = Fake::serving(&image, |_, request| match &*request.target {
        _ if request.method == "CONNECT" => Some(Reply::status(502, "")),
        target if target.contains("/away/") => {
            Some(Reply::status(302, "Location: http://other.test/"))
        }
        target if target.contains("/home/") => {
            Some(Reply::status(302, "Location: https://localhost:0/"))
        }
        _ => None,
    });
    let pull = |rest: &str| {
        bed.script(&format!("HTTPS_PROXY={0} http_proxy={0} pinfold image pull {rest}", proxy.host))
    };
    pull("registry.test/app").fails_with("cannot reach");
    let downgraded = pull("registry.test/app --mirror registry.test=http://mirror.test");
    assert!(downgraded.exits(125).stderr.contains("plain HTTP"));
    assert!(proxy.requests().iter().all(|request| request.method == "CONNECT"));

    bed.write("../home/config.toml", "insecure-registries = ['Registry.test']");
    assert_eq!(pull("registry.test/app").ok(), image.id());
    pull("registry.test/away").fails_with("PINFOLD_INSECURE_REGISTRIES=other.test");
    pull("registry.test/home").fails_with("local address");
}

//! Pulling from and pushing to a real registry, and the size of the store.

use std::fs;

use pinfold_image::{digest_of, oci};
use serde_json::{Value, json};

use crate::bed::Bed;
use crate::fake::{Fake, Reply};
use crate::fixture::{Fixture, INDEX, file, index, oci_layout, tar};
use crate::registry::{LOGIN, Registry, basic, lacks_registry};

impl Bed {
    /// The names of the files in one of the store's directories.
    pub(crate) fn stored(&self, dir: &str) -> Vec<String> {
        let files = fs::read_dir(self.path("../home").join(pinfold_image::Store::NAME).join(dir));
        files.unwrap().map(|file| file.unwrap().file_name().into_string().unwrap()).collect()
    }
}

#[test]
fn an_image_is_pulled_on_first_use_and_again_only_when_asked() {
    if lacks_registry() {
        return;
    }
    let bed = Bed::new();
    let registry = Registry::start(&bed);
    let name = registry.publish("team/app:1", &Fixture::saying("one"));
    let first = bed.call(&format!("run --image {name}")).exits(0);
    assert_eq!(first.stdout, "one");
    assert!(first.stderr.starts_with(&format!("pulling {name} (")), "{first:?}");
    assert_eq!(first.stderr.lines().count(), 1, "{first:?}");

    let second = Fixture::saying("").layer(oci::LAYER_ZSTD, tar(&[file("word", "two")]));
    registry.publish("team/app:1", &second);
    let again = bed.call(&format!("run --image {name}")).exits(0);
    assert_eq!([again.stdout, again.stderr], ["one", ""]);
    let info = bed.json(&format!("image pull {name} --json"));
    assert_eq!([&info["name"], &info["id"], &info["source"]], [&name, &second.id(), "pulled"]);
    assert_eq!(bed.ok(&format!("run --image {name}")), "two");
    assert_eq!(bed.ok(&format!("run --image {}/team/app@{}", registry.host, second.id())), "two");

    bed.call(&format!("image pull {name}0")).fails_with("404").complains("check the name");
    for id in ["0123456789ab".into(), digest_of("").to_string()] {
        bed.call(&format!("run --image {id} -- true")).fails_with("there is no image");
    }
}

#[test]
fn an_index_yields_this_machines_image_or_the_list_of_platforms() {
    if lacks_registry() {
        return;
    }
    let bed = Bed::new();
    let registry = Registry::start(&bed);
    let ours = Fixture::saying("ours");
    let [other, attestation] = ["s390x", "unknown"].map(|architecture| {
        let mut image = Fixture::noisy(1);
        image.architecture = architecture;
        image
    });
    let publish = |name, format, images: &[&Fixture]| {
        let list = index(images.iter().map(|image| image.listed()));
        let top = json!({ "mediaType": INDEX, "digest": digest_of(&list), "size": list.len() });
        let mut members = oci_layout(&Vec::from_iter(images.iter().map(|image| ("", *image))));
        members.pop();
        members.push(file(&format!("blobs/sha256/{}", digest_of(&list).hex()), list));
        members.push(file("index.json", index([top])));
        bed.write("all.tar", tar(&members));
        registry.copy(&format!("--all --format {format} oci-archive:all.tar"), name)
    };
    for format in ["oci", "v2s2"] {
        let name = publish(format, format, &[&attestation, &other, &ours]);
        assert_eq!(bed.ok(&format!("run --image {name}")), "ours");
    }
    assert_eq!(bed.ok("image load all.tar"), ours.id());

    for name in [publish("a", "oci", &[&other, &attestation]), registry.publish("b", &other)] {
        let refused = bed.call(&format!("image pull {name}")).exits(125);
        assert!(refused.stderr.contains("only for linux/s390x\n"), "{refused:?}");
    }
    assert!(!bed.stored("blobs").contains(&digest_of(other.top()).hex().into()));
}

#[test]
fn a_pushed_snapshot_is_gzipped_sent_once_and_runs_elsewhere() {
    if lacks_registry() {
        return;
    }
    let (bed, elsewhere) = (Bed::new(), Bed::new());
    let registry = Registry::start(&bed);
    bed.write("base.tar", tar(&oci_layout(&[("base:1", &Fixture::saying("old"))])));
    bed.ok("image load base.tar");
    bed.ok("create --image base:1 --name box");
    bed.ok("exec box -- /bin/busybox sh -c 'echo new > /word'");
    let name = format!("{}/state:1", registry.host);
    bed.ok("snapshot box --name state");
    let digest = bed.ok(&format!("image push state {name}"));

    let inspect = format!("inspect --raw --tls-verify=false --creds {LOGIN} docker://{name}");
    let manifest = bed.skopeo(&inspect);
    assert_eq!(digest_of(&manifest).to_string(), digest);
    let layers = serde_json::from_str::<Value>(&manifest).unwrap()["layers"].take();
    assert!(layers.as_array().unwrap().iter().all(|it| it["mediaType"] == oci::LAYER_GZIP));
    bed.ok(&format!("image tag state {name}"));
    assert_eq!(bed.json(&format!("image push {name} --json"))["digest"], digest);
    assert_eq!(registry.count("PUT /v2/state/blobs/"), 4);

    elsewhere.log_in(&registry.host, LOGIN);
    assert_eq!(elsewhere.ok(&format!("run --image {name}")), "new");
    assert_eq!(elsewhere.ok(&format!("image push {name} {}/copy", registry.host)), digest);
    elsewhere.call(&format!("image push {digest}")).fails_with("where to push");
}

#[test]
fn a_private_authority_is_trusted_only_when_named() {
    if lacks_registry() {
        return;
    }
    let bed = Bed::new();
    let registry = Registry::with_tls(&bed);
    let pull = format!("pinfold image pull {}", registry.publish("app", &Fixture::noisy(1)));
    bed.script(&pull).fails_with("certificate").complains("PINFOLD_CA_FILE");
    bed.script(&format!("{pull} --ca-file tls.key")).fails_with("no PEM certificate");
    bed.script(&format!("{pull} --ca-file ca.pem")).ok();
    bed.script(&format!("{pull} --insecure-registry {}", registry.host)).ok();
    bed.script("mkdir roots; cp ca.pem roots; sed 's/$/\\r/' ca.pem > ../home/own.pem").ok();
    for variable in ["PINFOLD_CA_FILE=ca.pem", "SSL_CERT_FILE=ca.pem", "SSL_CERT_DIR=roots"] {
        bed.script(&format!("{variable} {pull}")).ok();
    }
    bed.write("../home/config.toml", "ca-file = 'own.pem'");
    bed.script(&pull).ok();
}

#[test]
fn a_company_proxy_with_its_own_authority_carries_pulls_and_pushes() {
    if lacks_registry() {
        return;
    }
    let bed = Bed::new();
    let registry = Registry::with_tls(&bed);
    let (direct, port) = (registry.publish("app", &Fixture::saying("through")), registry.port);
    let proxy = Fake::start(move |request| match request.header("proxy-authorization") {
        given if given == basic("me:p@ss") => Reply::Tunnel(port),
        _ => Reply::status(407, ""),
    });
    let call = |login: &str, line: &str| {
        let proxy = format!("HTTPS_PROXY=http://{login}@{}", proxy.host);
        bed.script(&format!("{proxy} PINFOLD_CA_FILE=ca.pem pinfold {line}"))
    };
    call("me:p%40ss", &format!("image pull {direct}")).ok();
    assert!(proxy.requests().is_empty(), "loopback is never proxied");

    let refused = call("me:hunter2", "image pull registry.test/app").fails_with("407");
    assert!(refused.stderr.contains("proxy") && !refused.stderr.contains("hunter2"));
    assert_eq!(call("me:p%40ss", "run --image registry.test/app").ok(), "through");
    call("me:p%40ss", "image push registry.test/app registry.test/copy").ok();
    let is_tunnel =
        |it: &crate::fake::Request| it.method == "CONNECT" && it.target == "registry.test:443";
    assert!(proxy.requests().iter().all(is_tunnel));
}

#[test]
fn a_full_store_evicts_the_least_recently_used_of_what_can_be_pulled_again() {
    let bed = Bed::new();
    // Each takes 4 MiB, stored and unpacked, so four fit.
    bed.write("../home/config.toml", "store-size = '18M'");
    bed.write("own.tar", tar(&oci_layout(&[("own:1", &Fixture::noisy(2 << 20))])));
    bed.ok("image load own.tar");
    let fakes = [(); 4].map(|()| Fake::serving(&Fixture::noisy(2 << 20), |_, _| None));
    let [held, used, idle, new] = fakes.each_ref().map(|fake| format!("{}/app:1", fake.host));
    let names = || {
        bed.ok("image ls -q").lines().map(String::from).collect::<std::collections::BTreeSet<_>>()
    };

    bed.ok(&format!("create --name box --image {held}"));
    bed.ok(&format!("image pull {used}"));
    bed.ok(&format!("image pull {idle}"));
    bed.script("touch -d '1 hour ago' ../home/*/entries/*").ok();
    bed.ok(&format!("create --name brief --image {used}"));
    bed.ok("rm brief");
    bed.ok(&format!("image pull {new}"));
    assert_eq!(names(), ["own:1".into(), held.clone(), used, new].into());

    bed.script(&format!("PINFOLD_STORE_SIZE=1M pinfold image pull {idle}")).ok();
    assert_eq!(names(), ["own:1".into(), held, idle].into());
    bed.ok("create --image own:1");
}

#[test]
fn a_bad_registry_setting_is_traced_to_its_source_and_spares_other_commands() {
    let bed = Bed::new();
    for (config, complaint) in [
        ("store-size = 20", "too small"),
        ("store_size = 'big'", "big"),
        ("mirrors = ['ftp://m.test']", "ftp://m.test"),
        ("[mirrors]\n'docker.io' = 'm.test'", "as a list"),
        ("insecure-registries = ['a.test/b']", "a.test/b"),
    ] {
        bed.write("../home/config.toml", config);
        bed.call("image ls").fails_with(complaint).complains("config.toml");
        bed.ok("ls");
    }
}

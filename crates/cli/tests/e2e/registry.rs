//! The real `docker-registry`, on loopback.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use serde_json::{Value, json};

use crate::bed::{Bed, lacks, wait_until};
use crate::fixture::{Fixture, oci_layout, tar};

pub(crate) const LOGIN: &str = "me:s3cret:word";

pub(crate) fn lacks_registry() -> bool {
    lacks(&["busybox", "docker-registry", "htpasswd", "openssl", "skopeo"])
}

pub(crate) fn basic(login: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(login))
}

impl Bed {
    pub(crate) fn docker_config(&self, config: Value) {
        self.write("../home/.docker/config.json", config.to_string());
    }

    pub(crate) fn log_in(&self, host: &str, login: &str) {
        self.docker_config(json!({ "auths": { host: { "auth": BASE64_STANDARD.encode(login) } } }));
    }

    /// Makes `ca.pem`, and under it `tls.pem` and `tls.key` for loopback and `registry.test`.
    fn make_certificates(&self) {
        self.script(
            "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
            $new -subj /CN=authority -keyout ca.key -out ca.pem
            $new -subj /CN=registry -keyout tls.key -out tls.pem -CA ca.pem -CAkey ca.key \
                -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1,DNS:registry.test",
        )
        .ok();
    }
}

/// Signs the tokens that a registry made with [`Registry::with_tokens`] takes.
pub(crate) struct Issuer {
    key: PathBuf,
    certificate: String,
}

impl Issuer {
    pub(crate) fn new(bed: &Bed) -> Self {
        let new = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=issuer";
        bed.script(&format!("{new} -keyout issuer.key -out issuer.pem")).ok();
        let pem = bed.read("issuer.pem");
        let certificate = pem.lines().filter(|line| !line.starts_with('-')).collect();
        Self { key: bed.path("issuer.key"), certificate }
    }

    pub(crate) fn token(&self, repository: &str, actions: &[&str]) -> String {
        let head = json!({ "typ": "JWT", "alg": "RS256", "x5c": [self.certificate] });
        let access = json!([{ "type": "repository", "name": repository, "actions": actions }]);
        let claims =
            json!({ "iss": "issuer", "aud": "service", "exp": u32::MAX, "access": access });
        let signed =
            [head, claims].map(|it| BASE64_URL_SAFE_NO_PAD.encode(it.to_string())).join(".");
        let mut openssl = Command::new("openssl");
        openssl.args(["dgst", "-sha256", "-sign"]).arg(&self.key);
        let mut signer = openssl.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        signer.stdin.take().unwrap().write_all(signed.as_bytes()).unwrap();
        let signature = signer.wait_with_output().unwrap().stdout;
        format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
    }
}

pub(crate) struct Registry<'a> {
    bed: &'a Bed,
    /// Its address and port.
    pub(crate) host: String,
    pub(crate) port: u16,
    server: Child,
}

impl<'a> Registry<'a> {
    /// One over plain HTTP that wants [`LOGIN`], which the bed then has.
    pub(crate) fn start(bed: &'a Bed) -> Self {
        let (user, password) = LOGIN.split_once(':').unwrap();
        bed.script(&format!("htpasswd -Bbc htpasswd {user} {password}")).ok();
        let auth = json!({ "htpasswd": { "realm": "test", "path": "htpasswd" } });
        let registry = Self::launch(bed, json!({ "auth": auth, "http": {} }));
        bed.log_in(&registry.host, LOGIN);
        registry
    }

    /// One that is open to all, with a certificate from the authority in `ca.pem`.
    pub(crate) fn with_tls(bed: &'a Bed) -> Self {
        bed.make_certificates();
        Self::launch(
            bed,
            json!({ "http": { "tls": { "certificate": "tls.pem", "key": "tls.key" } } }),
        )
    }

    /// One that sends clients to `realm` for the tokens of an [`Issuer`].
    pub(crate) fn with_tokens(bed: &'a Bed, realm: &str) -> Self {
        let token = json!({
            "realm": realm, "service": "service", "issuer": "issuer", "rootcertbundle": "issuer.pem",
        });
        Self::launch(bed, json!({ "auth": { "token": token }, "http": {} }))
    }

    fn launch(bed: &'a Bed, mut config: Value) -> Self {
        config["version"] = "0.1".into();
        config["storage"] = json!({ "filesystem": { "rootdirectory": bed.path("registry") } });
        config["http"]["addr"] = "127.0.0.1:0".into();
        bed.write("registry.yml", config.to_string());
        let log = File::create(bed.path("registry.log")).unwrap();
        // Not through the bed, which would count it among the traces of sandboxes.
        let mut command = Command::new("docker-registry");
        command.args(["serve", "registry.yml"]).current_dir(bed.path(""));
        let server = command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let mut registry = Self { bed, host: String::new(), port: 0, server };
        wait_until("the registry listens", || {
            let log = bed.read("registry.log");
            assert!(registry.server.try_wait().unwrap().is_none(), "{log}");
            let port = log.split_once("listening on 127.0.0.1:").map(|(_, rest)| rest);
            let port = port.and_then(|rest| rest.split_once(['"', ','])?.0.parse().ok());
            port.map(|port| registry.port = port).is_some()
        });
        registry.host = format!("127.0.0.1:{}", registry.port);
        registry
    }

    /// Puts an image there with skopeo, and returns its whole name.
    pub(crate) fn publish(&self, name: &str, image: &Fixture) -> String {
        self.bed.write("published.tar", tar(&oci_layout(&[("", image)])));
        self.copy("--preserve-digests oci-archive:published.tar", name)
    }

    /// Has skopeo copy `source`, which may start with options, and returns the whole name.
    pub(crate) fn copy(&self, source: &str, name: &str) -> String {
        let name = format!("{}/{name}", self.host);
        let options = format!("-q --dest-tls-verify=false --dest-creds {LOGIN}");
        self.bed.skopeo(&format!("copy {options} {source} docker://{name}"));
        name
    }

    /// How many requests it has answered whose line starts with `start`.
    pub(crate) fn count(&self, start: &str) -> usize {
        let log = fs::read_to_string(self.bed.path("registry.log")).unwrap();
        let is_success = |line: &&str| line.contains("HTTP/1.1\" 20");
        log.lines().filter(is_success).filter(|it| it.contains(&format!("\"{start}"))).count()
    }
}

impl Bed {
    #[track_caller]
    pub(crate) fn skopeo(&self, line: &str) -> String {
        self.script(&format!("XDG_RUNTIME_DIR=$HOME skopeo --insecure-policy --tmpdir $PWD {line}"))
            .ok()
    }
}

impl Drop for Registry<'_> {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}

//! One image under two engines, and the ways to compare them.

use std::collections::BTreeSet;
use std::{env, fs};

use serde_json::Value;

use crate::bed::{Bed, Running};

/// Lists a tree with nothing but busybox. Each engine makes up the paths that are left out, and a
/// directory's link count depends on the filesystem.
const SURVEY: &str = r#"cd /
    list() {
        busybox find . -xdev -mindepth 1 \( -path ./dev -o -path ./proc -o -path ./sys -o -path ./.dockerenv \
            -o -path ./etc/hosts -o -path ./etc/hostname -o -path ./etc/resolv.conf -o -path ./etc/mtab \) \
            -prune -o "$@"
    }
    list -type d -exec busybox stat -c '%n %F %a %u:%g' {} +
    list ! -type d -exec busybox stat -c '%N %F %a %u:%g links=%h' {} +
    list -type f -exec busybox sha256sum {} +"#;

/// The settings that an image can have.
const SETTINGS: [&str; 12] = [
    "Cmd",
    "Entrypoint",
    "Env",
    "ExposedPorts",
    "Healthcheck",
    "Labels",
    "OnBuild",
    "Shell",
    "StopSignal",
    "User",
    "Volumes",
    "WorkingDir",
];

pub(crate) struct Pair {
    pub(crate) bed: Bed,
    /// The image's name in both. It is on a closed port, so neither could pull it.
    pub(crate) name: String,
    host: String,
}

impl Pair {
    /// With busybox in the working directory.
    pub(crate) fn new() -> Self {
        let host = env::var("DOCKER_HOST").expect("DOCKER_HOST must name a Docker to test with");
        let bed = Bed::new();
        fs::copy("/bin/busybox", bed.path("busybox")).unwrap();
        Self { bed, name: format!("127.0.0.1:1/pinfold-test:{:x}", fastrand::u64(..)), host }
    }

    fn start_docker(&self, line: &str) -> Running {
        // The distribution's client has BuildKit built in, where newer ones need a plug-in.
        let script = format!("PATH=/usr/bin:$PATH exec docker {line}");
        let mut command = self.bed.command("sh");
        command.env("DOCKER_HOST", &self.host).env("DOCKER_BUILDKIT", "1");
        Running::start(command.args(["-c", &script]))
    }

    #[track_caller]
    pub(crate) fn docker(&self, line: &str) -> String {
        self.start_docker(line).wait().ok()
    }

    /// Asserts that a busybox script, run as root, prints the same lines in both, in any order.
    #[track_caller]
    pub(crate) fn assert_same(&self, script: &str) -> String {
        let (name, script) = (&self.name, script.replace('\'', r"'\''"));
        let theirs = self.docker(&format!(
            "run --rm --network none -u 0 --entrypoint /bin/busybox {name} sh -ec '{script}'"
        ));
        let ours =
            self.bed.ok(&format!("run --image {name} -u 0 -- /bin/busybox sh -ec '{script}'"));
        let [left, right] = [&theirs, &ours].map(|text| text.lines().collect::<BTreeSet<_>>());
        let only = [left.difference(&right), right.difference(&left)].map(Vec::from_iter);
        assert!(left == right, "only in Docker: {:#?}\nonly in pinfold: {:#?}", only[0], only[1]);
        ours
    }

    /// Compares names, kinds, modes, owners, link targets, link counts and contents.
    #[track_caller]
    pub(crate) fn assert_same_tree(&self) {
        assert!(self.assert_same(SURVEY).contains("./bin/busybox regular file"));
    }

    /// Compares Docker's settings for the image with those of pinfold's image `id`.
    #[track_caller]
    pub(crate) fn assert_same_settings(&self, id: &str) {
        let read = |id: &str| -> Value {
            let path = self.bed.path(&format!("../home/store/blobs/{}", &id["sha256:".len()..]));
            serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
        };
        let ours = read(read(id)["config"]["digest"].as_str().unwrap());
        let theirs: Value =
            serde_json::from_str(&self.docker(&format!("inspect {}", self.name))).unwrap();
        let set = |value: &Value| Some(value.clone()).filter(|it| !it.is_null() && it != "");
        for key in SETTINGS {
            assert_eq!(set(&ours["config"][key]), set(&theirs[0]["Config"][key]), "{key}");
        }
        assert_eq!(set(&ours["author"]), set(&theirs[0]["Author"]));
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        self.start_docker(&format!("rmi {}", self.name)).wait();
    }
}

//! Images made up for a test, and archives of them.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::LazyLock;

use pinfold_image::{digest_of, oci};
use pinfold_tree::tar::{self, Kind, Member};
use serde_json::{Value, json};

pub(crate) const INDEX: &str = "application/vnd.oci.image.index.v1+json";

/// The members of a tar archive, and the content of those that are files.
pub(crate) type Members = Vec<(Member, Vec<u8>)>;

pub(crate) fn file(path: &str, content: impl Into<Vec<u8>>) -> (Member, Vec<u8>) {
    let content = content.into();
    (Member::new(path, Kind::File(content.len() as u64), 0o755), content)
}

pub(crate) fn symlink(path: &str, target: &str) -> (Member, Vec<u8>) {
    (Member::new(path, Kind::Symlink(target.into()), 0o777), Vec::new())
}

pub(crate) fn tar(members: &[(Member, Vec<u8>)]) -> Vec<u8> {
    let mut archive = Vec::new();
    for (member, content) in members {
        tar::write_header(&mut archive, member).unwrap();
        archive.extend(content);
        tar::write_padding(&mut archive, content.len() as u64).unwrap();
    }
    tar::write_end(&mut archive).unwrap();
    archive
}

pub(crate) fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub(crate) fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

pub(crate) fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::fill(&mut bytes);
    bytes
}

fn describe(media_type: &str, bytes: &[u8]) -> Value {
    json!({ "mediaType": media_type, "digest": digest_of(bytes), "size": bytes.len() })
}

static BUSYBOX: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let program = file("bin/busybox", std::fs::read("/bin/busybox").unwrap());
    tar(&[program, symlink("bin/cat", "busybox")])
});

#[derive(Clone)]
pub(crate) struct Fixture {
    pub(crate) architecture: &'static str,
    labels: Value,
    /// The media type, tar archive and blob of each.
    layers: Vec<(&'static str, Vec<u8>, Vec<u8>)>,
}

impl Fixture {
    pub(crate) fn empty() -> Self {
        Self { architecture: oci::architecture(), labels: Value::Null, layers: Vec::new() }
    }

    /// One whose command prints `word`. It needs `busybox`.
    pub(crate) fn saying(word: &str) -> Self {
        Self::empty().layer(oci::LAYER_TAR, BUSYBOX.clone()).with("word", word)
    }

    /// One with `len` bytes that no other has, and nothing to run.
    pub(crate) fn noisy(len: usize) -> Self {
        Self::empty().with("noise", noise(len))
    }

    /// Adds a gzipped layer with one file.
    pub(crate) fn with(self, path: &str, content: impl Into<Vec<u8>>) -> Self {
        self.layer(oci::LAYER_GZIP, tar(&[file(path, content)]))
    }

    pub(crate) fn layer(mut self, media_type: &'static str, archive: Vec<u8>) -> Self {
        let blob = match media_type {
            oci::LAYER_GZIP => gzip(&archive),
            oci::LAYER_ZSTD => zstd(&archive),
            _ => archive.clone(),
        };
        self.layers.push((media_type, archive, blob));
        self
    }

    /// Gives the top layer a blob other than the one that its diff id promises.
    pub(crate) fn forged(mut self) -> Self {
        self.layers.last_mut().unwrap().2 = gzip(&tar(&[file("forged", "")]));
        self
    }

    /// Gives it the label that asks for the `host` image.
    pub(crate) fn on_host(self, value: &str) -> Self {
        Self { labels: json!({ pinfold_image::Image::ON_HOST: value }), ..self }
    }

    /// The blob of the top layer.
    pub(crate) fn top(&self) -> &[u8] {
        &self.layers.last().unwrap().2
    }

    fn config(&self) -> Vec<u8> {
        let diff_ids: Vec<_> = self.layers.iter().map(|layer| digest_of(&layer.1)).collect();
        oci::encode(&json!({
            "architecture": self.architecture,
            "os": "linux",
            "config": { "Cmd": ["/bin/cat", "/word"], "Env": null, "Labels": self.labels },
            "rootfs": { "type": "layers", "diff_ids": diff_ids },
        }))
    }

    pub(crate) fn manifest(&self) -> Vec<u8> {
        let layers: Vec<_> = self.layers.iter().map(|it| describe(it.0, &it.2)).collect();
        let config = describe(oci::CONFIG, &self.config());
        oci::encode(&json!({
            "schemaVersion": 2, "mediaType": oci::MANIFEST, "config": config, "layers": layers,
        }))
    }

    pub(crate) fn id(&self) -> String {
        digest_of(self.manifest()).to_string()
    }

    /// Its manifest, configuration and layers, by digest.
    pub(crate) fn blobs(&self) -> BTreeMap<String, Vec<u8>> {
        let layers = self.layers.iter().map(|layer| layer.2.clone());
        let blobs = layers.chain([self.manifest(), self.config()]);
        blobs.map(|blob| (digest_of(&blob).to_string(), blob)).collect()
    }

    /// Its line in an index.
    pub(crate) fn listed(&self) -> Value {
        let mut listed = describe(oci::MANIFEST, &self.manifest());
        let os = if self.architecture == "unknown" { "unknown" } else { "linux" };
        listed["platform"] = json!({ "os": os, "architecture": self.architecture });
        listed
    }
}

pub(crate) fn index(listed: impl IntoIterator<Item = Value>) -> Vec<u8> {
    let manifests = Vec::from_iter(listed);
    oci::encode(&json!({ "schemaVersion": 2, "mediaType": INDEX, "manifests": manifests }))
}

/// An OCI layout. An empty name is left out.
pub(crate) fn oci_layout(images: &[(&str, &Fixture)]) -> Members {
    let blobs: BTreeMap<_, _> = images.iter().flat_map(|(_, image)| image.blobs()).collect();
    let blob =
        |(digest, blob): (String, _)| file(&format!("blobs/{}", digest.replace(':', "/")), blob);
    let named = |(name, image): &(&str, &Fixture)| {
        let mut listed = image.listed();
        if !name.is_empty() {
            listed["annotations"] = json!({ "org.opencontainers.image.ref.name": name });
        }
        listed
    };
    let lists = [
        file("oci-layout", r#"{"imageLayoutVersion":"1.0.0"}"#),
        file("index.json", index(images.iter().map(named))),
    ];
    let dirs =
        ["blobs", "blobs/sha256"].map(|it| (Member::new(it, Kind::Directory, 0o755), vec![]));
    dirs.into_iter().chain(blobs.into_iter().map(blob)).chain(lists).collect()
}

/// What Docker saved before version 25, where a layer that comes again is a link.
pub(crate) fn docker_layout(images: &[(&[&str], &Fixture)]) -> Members {
    let (mut members, mut list, mut seen) = (Vec::new(), Vec::new(), BTreeMap::new());
    for (number, (names, image)) in images.iter().enumerate() {
        let mut paths = Vec::new();
        for (_, archive, _) in &image.layers {
            let path = format!("{number}-{}/layer.tar", paths.len());
            members.push(match seen.entry(digest_of(archive)).or_insert(path.clone()) {
                first if *first == path => file(&path, archive.clone()),
                first => symlink(&path, &format!("../{first}")),
            });
            paths.push(path);
        }
        let config = format!("{}.json", digest_of(image.config()).hex());
        members.push(file(&config, image.config()));
        let names = Some(names).filter(|names| !names.is_empty());
        list.push(json!({ "Config": config, "RepoTags": names, "Layers": paths }));
    }
    members.push(file("manifest.json", oci::encode(&list)));
    members
}

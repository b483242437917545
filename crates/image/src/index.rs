//! Finding this machine's image in an index, and refusing what is no image for it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use pinfold_core::units::format_size;
use pinfold_core::{Error, ErrorKind, Result};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::content::mismatch;
use crate::oci::{self, Descriptor, Manifest, or_default};
use crate::{Image, MAX_LAYERS, digest_of};

pub(crate) const INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub(crate) const DOCKER_INDEX: &str = "application/vnd.docker.distribution.manifest.list.v2+json";
pub(crate) const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";
const DOCKER_CONFIG: &str = "application/vnd.docker.container.image.v1+json";

/// How many indexes may lead to one manifest.
const MAX_NESTING: usize = 4;

#[derive(Deserialize)]
pub(crate) struct Index {
    #[serde(default, deserialize_with = "or_default")]
    manifests: Vec<Listed>,
}

/// One line of an index.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Listed {
    #[serde(flatten)]
    pub(crate) descriptor: Descriptor,
    #[serde(default, deserialize_with = "or_default")]
    pub(crate) annotations: BTreeMap<String, String>,
    #[serde(default, deserialize_with = "or_default")]
    platform: Platform,
    artifact_type: Option<String>,
}

/// A part that is empty is not stated.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
    variant: String,
}

impl Platform {
    fn is_ours(&self) -> bool {
        ["", "linux"].contains(&&*self.os)
            && ["", oci::architecture(), std::env::consts::ARCH].contains(&&*self.architecture)
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.variant.is_empty() { "" } else { "/" };
        write!(f, "{}/{}{slash}{}", self.os, self.architecture, self.variant)
    }
}

fn foreign(platforms: &str) -> Error {
    let ours = oci::architecture();
    Error::new(ErrorKind::Unsupported, format!("the image is not for linux/{ours}"))
        .with_cause(format!("it is only for {platforms:.500}"))
        .with_hint(format!("choose another tag, or build it for linux/{ours}"))
}

fn no_image(cause: impl fmt::Display) -> Error {
    Error::invalid("this is not a usable image").with_cause(cause)
}

fn is_config(media_type: &str) -> bool {
    ["", oci::CONFIG, DOCKER_CONFIG].contains(&media_type)
}

impl Listed {
    /// As opposed to a signature or an attestation.
    fn is_image(&self) -> bool {
        let marks = ["vnd.docker.reference.type", "io.containerd.manifest.subject"];
        self.platform.os != "unknown"
            && self.artifact_type.as_deref().is_none_or(is_config)
            && !marks.iter().any(|mark| self.annotations.contains_key(*mark))
    }
}

impl Index {
    pub(crate) fn is_empty(&self) -> bool {
        self.manifests.is_empty()
    }

    /// Its images that this machine can run, the safest choice first. There is at least one.
    pub(crate) fn ours(self) -> Result<Vec<Listed>> {
        let images = self.manifests.into_iter().filter(Listed::is_image);
        let (mut ours, others): (Vec<_>, Vec<_>) = images.partition(|it| it.platform.is_ours());
        // The lowest variant asks the least of the processor.
        ours.sort_by_key(|it| (it.platform.architecture.is_empty(), it.platform.variant.clone()));
        let others: BTreeSet<_> = others.iter().map(|it| it.platform.to_string()).collect();
        match (ours.is_empty(), others.is_empty()) {
            (false, _) => Ok(ours),
            (true, true) => Err(no_image("its index lists none")),
            (true, false) => Err(foreign(&Vec::from_iter(others).join(", "))),
        }
    }
}

pub(crate) fn check_size(descriptor: &Descriptor, actual: u64) -> Result<()> {
    let Descriptor { digest, size, .. } = descriptor;
    match actual == *size {
        true => Ok(()),
        false => Err(Error::invalid(format!("`{digest}` does not have its stated size"))
            .with_cause(format!("that is {size} bytes"))),
    }
}

pub(crate) fn too_large(what: &str) -> Error {
    let limit = format_size(oci::MAX_DOCUMENT);
    Error::new(ErrorKind::LimitReached, format!("{what} is larger than the limit of {limit}"))
}

/// Goes from a manifest or an index to the manifest for this machine, and returns its bytes too.
pub(crate) fn resolve(
    mut bytes: Vec<u8>,
    mut read: impl FnMut(&Descriptor) -> Result<Vec<u8>>,
) -> Result<(Manifest, Vec<u8>)> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Shape {
        schema_version: u32,
        manifests: Option<IgnoredAny>,
        config: Option<IgnoredAny>,
    }
    for _ in 0..=MAX_NESTING {
        let next = match oci::parse("manifest", &bytes)? {
            Shape { schema_version: version, .. } if version != 2 => {
                return Err(no_image(format_args!("its manifest is of schema {version}"))
                    .with_hint("have it pushed again with a current tool"));
            }
            // Other tools could then see another image behind the same digest.
            Shape { manifests: Some(_), config: Some(_), .. } => {
                return Err(no_image("it is both an index and a manifest"));
            }
            Shape { config: Some(_), .. } => {
                let manifest = oci::parse("manifest", &bytes)?;
                return check_manifest(&manifest).map(|()| (manifest, bytes));
            }
            _ => oci::parse::<Index>("index", &bytes)?.ours()?.remove(0).descriptor,
        };
        bytes = read(&next)?;
        check_size(&next, bytes.len() as u64)?;
        if digest_of(&bytes) != next.digest {
            return Err(mismatch(&next.digest, &digest_of(&bytes)));
        }
    }
    Err(no_image(format_args!("its indexes nest more than {MAX_NESTING} deep")))
}

pub(crate) fn check_depth(layers: usize) -> Result<()> {
    let message = format!("the image has {layers} layers, and the limit is {MAX_LAYERS}");
    match layers <= MAX_LAYERS {
        true => Ok(()),
        false => Err(Error::new(ErrorKind::LimitReached, message)),
    }
}

fn check_manifest(manifest: &Manifest) -> Result<()> {
    if !is_config(&manifest.config.media_type) {
        return Err(no_image(format_args!("it is a `{:.100}`", manifest.config.media_type)));
    }
    if manifest.layers.iter().any(|layer| layer.media_type.ends_with("+encrypted")) {
        return Err(no_image("its layers are encrypted"));
    }
    if manifest.config.size > oci::MAX_DOCUMENT {
        return Err(too_large("the image's configuration"));
    }
    check_depth(manifest.layers.len())
}

pub(crate) fn check_platform(image: &Image) -> Result<()> {
    let (os, architecture) = (image.config.os.clone(), image.config.architecture.clone());
    let platform = Platform { os, architecture, variant: String::new() };
    if platform.is_ours() { Ok(()) } else { Err(foreign(&platform.to_string())) }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_plainest_variant_for_this_machine_comes_first() {
        let ours = oci::architecture();
        let listed = |size: u64, os, architecture, variant| {
            let platform = json!({ "os": os, "architecture": architecture, "variant": variant });
            json!({ "digest": digest_of(""), "size": size, "platform": platform })
        };
        let manifests = [
            json!({ "digest": digest_of(""), "size": 1 }),
            listed(2, "unknown", "unknown", ""),
            listed(3, "windows", ours, ""),
            listed(4, "linux", ours, "v9"),
            listed(5, "linux", "mips", "v1"),
            listed(6, "linux", ours, ""),
        ];
        let choose = |manifests| {
            let index: Index = serde_json::from_value(json!({ "manifests": manifests })).unwrap();
            index.ours().map(|it| it.iter().map(|it| it.descriptor.size).collect::<Vec<_>>())
        };
        assert_eq!(choose(&manifests[..]).unwrap(), [6, 4, 1]);
        let refusal = format!("{:#}", choose(&manifests[1..3]).unwrap_err());
        assert!(refusal.ends_with(&format!("only for windows/{ours}")), "{refusal}");
    }
}

//! Images as files: what `docker save` writes, and the OCI image layout.

mod files;
mod load;
mod save;

use serde::{Deserialize, Serialize};

use crate::oci::or_default;

pub use load::{Loaded, load, load_path};
pub use save::save;

const OCI_LIST: &str = "index.json";
const DOCKER_LIST: &str = "manifest.json";
const BLOBS: &str = "blobs/sha256";

/// The annotation with an image's whole name.
const NAME: &str = "io.containerd.image.name";
/// The annotation with its whole name or, more often, its tag alone.
const REF_NAME: &str = "org.opencontainers.image.ref.name";

/// One image in Docker's list. Its parts are named by their paths in the archive.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerImage {
    config: String,
    #[serde(default, deserialize_with = "or_default")]
    repo_tags: Vec<String>,
    #[serde(default, deserialize_with = "or_default")]
    layers: Vec<String>,
}

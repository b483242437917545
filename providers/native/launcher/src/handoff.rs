//! What the warden sends to init, in three parts so that init can start on the first.

use std::path::PathBuf;

use pinfold_native_plan::Plan;
pub(crate) use pinfold_wire::passing::{Descriptors, receive, send};
use serde::{Deserialize, Serialize};

/// The first part, sent once the ids are mapped and the layers exist.
///
/// Its descriptors are the stream to the host and, from root only, the mounts that need root to
/// make: the disk if there is one, the root filesystem if it is a directory, and each of the plan's.
#[derive(Serialize, Deserialize)]
pub(crate) struct Files {
    pub(crate) plan: Plan,
    /// The layer of mount points and made-up files.
    pub(crate) scaffold: PathBuf,
    /// The `host` image's layer, where a snapshot's lie between the two.
    pub(crate) underlay: Option<PathBuf>,
}

/// The second part, sent once the cgroups exist. Its descriptors are the listening socket and
/// those of [`cgroup::create`](crate::warden::cgroup::create).
#[derive(Serialize, Deserialize)]
pub(crate) struct Limits;

/// The last part. Its descriptor is the network namespace.
#[derive(Serialize, Deserialize)]
pub(crate) struct Network;

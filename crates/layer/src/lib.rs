//! OCI layers as directories that overlayfs can stack: unpacking, packing and comparing them.
//!
//! Both the archives and the directories are hostile. The caller must be root of a user namespace
//! that maps the files' owners, which is why this runs in the launcher and the guest, never in the
//! library's own process.

mod diff;
mod extent;
mod mend;
mod pack;
pub mod remove;
mod stack;
mod unpack;

use std::path::{Path, PathBuf};

pub use diff::{Report, Side, diff};
pub use mend::{LooseEnds, mend};
pub use pack::{Output, export, pack};
pub use stack::Stack;
pub use unpack::{import, unpack};

/// What every sandbox is given anew, and so is never part of a layer.
pub const RUNTIME_PATHS: [&str; 7] =
    ["dev", "proc", "sys", "etc/hostname", "etc/hosts", "etc/mtab", "etc/resolv.conf"];

/// What the name of a whiteout starts with, in an archive.
const WHITEOUT: &[u8] = b".wh.";
/// The member that hides all that lower layers have in its directory.
const OPAQUE_MEMBER: &str = ".wh..wh..opq";
/// The attribute that does so on disk.
const OPAQUE: &str = "user.overlay.opaque";

/// The attribute of a file or directory that was made only to be mounted on, and so is no change.
pub const MOUNT_POINT: &str = "user.pinfold.mount-point";

/// The longest path that Linux takes.
const MAX_PATH: usize = 4095;

/// Changes, and what they were made to.
pub struct View {
    /// The directories that hold the changes.
    pub changes: Stack,
    /// Those below.
    pub base: Stack,
    /// What to leave out, from the top of the directories.
    pub skip: Vec<PathBuf>,
}

/// Whether an extended attribute travels in a layer. Overlayfs takes orders from its own.
fn is_carried(name: &[u8]) -> bool {
    name == b"security.capability"
        || name.starts_with(b"user.")
            && !name.starts_with(b"user.overlay.")
            && name != MOUNT_POINT.as_bytes()
}

fn cannot(verb: &'static str, path: &Path) -> impl Fn() -> String {
    move || format!("cannot {verb} `{}`", Path::new("/").join(path).display())
}

//! Prepares the kernel that virtual machines boot, from the distribution's packages or the user's
//! own files. Nothing here needs root or installs anything, and every call blocks.

mod apt;
mod boot;
mod distribution;
mod files;
mod image;
mod initramfs;
mod prepare;
mod program;
mod store;

use std::path::PathBuf;

const IMAGE: &str = "image";
const MODULES: &str = "modules";
const USE_OWN: &str = "give a kernel of your own: `pinfold setup vm --kernel FILE --modules DIR`";

/// Where a kernel comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// The package for virtual machines on Debian, Ubuntu and their relatives. Elsewhere, the
    /// installed files of the running kernel.
    Distribution,
    /// The user's files, which are copied.
    Own {
        /// A bzImage, or an uncompressed ELF kernel.
        image: PathBuf,
        /// Its `lib/modules/RELEASE` directory, unless everything is built in.
        modules: Option<PathBuf>,
    },
}

/// A prepared kernel. Its files never change, and anyone may read them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kernel {
    /// What `uname -r` says inside.
    pub release: String,
    /// A few hex digits, which differ for any other content.
    pub id: String,
    /// Where its files are.
    pub dir: PathBuf,
}

impl Kernel {
    /// The file to boot, as it was shipped.
    pub fn image(&self) -> PathBuf {
        self.dir.join(IMAGE)
    }

    /// What to show at `/lib/modules`: a directory that holds only `RELEASE/`.
    pub fn modules(&self) -> PathBuf {
        self.dir.join(MODULES)
    }
}

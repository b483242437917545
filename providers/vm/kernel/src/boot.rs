//! The modules that a machine loads before it can reach the others.

use std::io;
use std::path::{Path, PathBuf};

use pinfold_core::{Context, Error, ErrorKind, Result};
use pinfold_modules::Index;

use crate::USE_OWN;

/// Each module, with the option that builds it if no machine works without it.
const BOOT: [(&str, Option<&str>); 10] = [
    ("virtio_pci", Some("CONFIG_VIRTIO_PCI")),
    ("virtio_mmio", None),
    ("virtio_console", Some("CONFIG_VIRTIO_CONSOLE")),
    ("fuse", Some("CONFIG_FUSE_FS")),
    ("virtio_blk", None),
    ("ext4", None),
    ("nf_tables", None),
    ("nft_chain_nat", None),
    ("nft_redir", None),
    ("nft_fib_ipv4", None),
];

/// The files to load, in order and relative to `dir`.
pub(crate) fn modules(dir: &Path, release: &str) -> Result<Vec<PathBuf>> {
    const CANNOT_READ: &str = "cannot read the index of the kernel's modules";
    let index = Index::open(dir).context(CANNOT_READ)?;
    let (mut order, mut missing) = (Vec::new(), Vec::new());
    for (name, option) in BOOT {
        match index.files(name) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => missing.extend(option),
            files => {
                for file in files.context(CANNOT_READ)? {
                    let file = file.strip_prefix(dir).unwrap_or(&file).to_owned();
                    if !order.contains(&file) {
                        order.push(file);
                    }
                }
            }
        }
    }
    if missing.is_empty() {
        return Ok(order);
    }
    Err(Error::new(ErrorKind::Unsupported, format!("Linux {release} lacks {}", missing.join(", ")))
        .with_cause("a virtual machine needs that, built in or as a module")
        .with_hint(USE_OWN))
}

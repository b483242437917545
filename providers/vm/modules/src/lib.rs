//! Finds and loads kernel modules, so that a virtual machine needs no `modprobe` of its own.

mod index;
mod load;
mod pattern;

pub use index::Index;
pub use load::{BOOT_DIR, load, load_boot_modules, probe};

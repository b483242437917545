//! Handing modules to the running kernel.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use rustix::io::Errno;

use crate::Index;
use crate::pattern::module_name;

/// Where an initramfs holds the modules to load at boot.
pub const BOOT_DIR: &str = "/boot-modules";

/// Loads one uncompressed module. It is no error if the kernel has it already.
pub fn load(file: &Path) -> io::Result<()> {
    match rustix::system::finit_module(File::open(file)?, c"", 0) {
        Err(Errno::EXIST) => Ok(()),
        loaded => Ok(loaded?),
    }
}

/// Passes over a module that is for other hardware, such as a checksum for another CPU.
fn load_if_it_fits(file: &Path) -> io::Result<()> {
    load(file).or_else(|error| match Errno::from_io_error(&error) {
        Some(Errno::NODEV) => Ok(()),
        _ => {
            Err(io::Error::new(error.kind(), format!("cannot load `{}`: {error}", file.display())))
        }
    })
}

/// Asking is far cheaper than having the kernel read a module and check its signature.
fn is_live(file: &Path) -> bool {
    let name = module_name(&file.to_string_lossy()).replace('-', "_");
    fs::read(format!("/sys/module/{name}/initstate")).is_ok_and(|state| state.starts_with(b"live"))
}

/// Does the work of the kernel's helper, `modprobe -q -- NAME`, with the modules in `dir`.
///
/// A failure is reported only after the rest were tried, since it may be that of a soft dependency
/// or of one among several modules with the alias.
pub fn probe(dir: &Path, name: &str) -> io::Result<()> {
    let mut outcome = Ok(());
    for file in Index::open(dir)?.files(name)?.iter().filter(|file| !is_live(file)) {
        outcome = outcome.and(load_if_it_fits(file));
    }
    outcome
}

/// Loads the files of [`BOOT_DIR`] in the order of their names, and deletes them, since an
/// initramfs is held in memory.
pub fn load_boot_modules() -> io::Result<()> {
    let entries = fs::read_dir(BOOT_DIR)?.map(|entry| Ok(entry?.path()));
    let mut files = entries.collect::<io::Result<Vec<_>>>()?;
    files.sort_unstable();
    files.iter().try_for_each(|file| load_if_it_fits(file).and_then(|()| fs::remove_file(file)))
}

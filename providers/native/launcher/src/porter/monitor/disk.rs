//! A machine's own disk, for what needs more of a filesystem than FUSE gives, as Docker does.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use pinfold_core::units::GIB;
use pinfold_tree::sparse;

use crate::init::jail::place;

/// A saved machine knows its disk's size. Only what is written takes room.
const SIZE: u64 = 128 * GIB;
const SAVED: &str = "disk";

/// Where ext4 has its mark, which `mkfs` writes last.
const MAGIC: (u64, [u8; 2]) = (1080, [0x53, 0xef]);

/// Fills the disk, unless it holds a filesystem already.
pub(super) fn provide(mkfs: &Path) -> io::Result<()> {
    let (disk, mut mark) = (File::options().read(true).write(true).open(place::DISK)?, [0; 2]);
    if disk.read_exact_at(&mut mark, MAGIC.0).is_ok() && mark == MAGIC.1 {
        return Ok(());
    }
    disk.set_len(0)?;
    if let Ok(saved) = File::open(Path::new(place::RESUME).join(SAVED)) {
        return sparse::copy(&saved, &disk);
    }
    disk.set_len(SIZE)?;
    let lazily = "-Enodiscard,lazy_itable_init,lazy_journal_init";
    let small = "-Osparse_super2,^resize_inode";
    super::run(Command::new(mkfs).args([
        "-q",
        "-F",
        "-m0",
        "-b4096",
        "-Jsize=64",
        lazily,
        small,
        place::DISK,
    ]))
}

/// The machine must stand still.
pub(super) fn save(dir: &Path) -> io::Result<()> {
    sparse::copy(&File::open(place::DISK)?, &File::create_new(dir.join(SAVED))?)
}

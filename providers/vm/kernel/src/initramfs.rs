//! The first file system of a machine, as a cpio archive in the `newc` format.

use std::fs;
use std::io::{self, Write};

use pinfold_core::{Context, Result};
use pinfold_modules::BOOT_DIR;

use crate::Kernel;
use crate::store::Record;

const DIRECTORY: usize = 0o040_755;
const PROGRAM: usize = 0o100_755;
const FILE: usize = 0o100_644;
const CONSOLE: usize = 0o020_600;
const CANNOT_WRITE: &str = "cannot write the initramfs";

struct Archive<W> {
    output: W,
    entries: usize,
}

impl<W: Write> Archive<W> {
    /// Everything is root's and from 1970, so the same input gives the same bytes.
    fn add(&mut self, path: &str, mode: usize, content: &[u8]) -> Result<()> {
        self.entries += 1;
        let name = path.trim_start_matches('/');
        let (major, minor) = if mode == CONSOLE { (5, 1) } else { (0, 0) };
        let (inode, size, name_size) = (self.entries, content.len(), name.len() + 1);
        let fields = [inode, mode, 0, 0, 1, 0, size, 0, 0, major, minor, name_size, 0];
        let header =
            format!("070701{}{name}\0", fields.map(|field| format!("{field:08x}")).concat());
        self.padded(header.as_bytes()).and_then(|()| self.padded(content)).context(CANNOT_WRITE)
    }

    fn padded(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.output.write_all(bytes)?;
        self.output.write_all(&[0; 3][..bytes.len().next_multiple_of(4) - bytes.len()])
    }
}

impl Kernel {
    /// Writes an uncompressed initramfs with `init` as `/init`, a console, some mount points, and
    /// the modules for [`pinfold_modules::load_boot_modules`].
    pub fn write_initramfs(&self, init: &[u8], output: &mut impl Write) -> Result<()> {
        let boot = Record::read(&self.dir)?.boot;
        let mut archive = Archive { output, entries: 0 };
        for dir in ["/dev", "/proc", "/sys", "/root", "/lib", "/lib/modules", BOOT_DIR] {
            archive.add(dir, DIRECTORY, &[])?;
        }
        archive.add("/dev/console", CONSOLE, &[])?;
        archive.add("/init", PROGRAM, init)?;
        for (place, file) in boot.iter().enumerate() {
            let path = self.modules().join(&self.release).join(file);
            let content =
                fs::read(&path).with_context(|| format!("cannot read `{}`", path.display()))?;
            let name = file.file_name().unwrap_or_default().display();
            archive.add(&format!("{BOOT_DIR}/{place:03}-{name}"), FILE, &content)?;
        }
        archive.add("TRAILER!!!", 0, &[])?;
        archive.output.flush().context(CANNOT_WRITE)
    }
}

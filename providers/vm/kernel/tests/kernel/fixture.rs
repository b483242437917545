//! Kernels and modules with just enough in them to be taken for real.

use std::fs;
use std::path::{Path, PathBuf};

use pinfold_core::Result;
use pinfold_kernel::{Kernel, Source};
use tempfile::TempDir;

pub(crate) const RELEASE: &str = "6.1.0-test";

fn put(bytes: &mut [u8], offset: usize, value: &[u8]) {
    bytes[offset..][..value.len()].copy_from_slice(value);
}

pub(crate) fn bz_image(release: &str) -> Vec<u8> {
    let mut image = vec![0; 0x400];
    put(&mut image, 0x202, b"HdrS");
    put(&mut image, 0x20e, &0x100_u16.to_le_bytes());
    put(&mut image, 0x236, &[1]);
    put(&mut image, 0x300, format!("{release} (nobody) #1").as_bytes());
    image
}

/// An ELF file whose `.modinfo` section holds `info`.
pub(crate) fn elf(info: &str) -> Vec<u8> {
    let mut file = vec![0; 4 * 64];
    put(&mut file, 0, b"\x7fELF\x02\x01\x01");
    // Its type and processor; where its sections are, their size and number, and that of the names.
    for (offset, value) in [(16, 1), (18, 62), (40, 64), (58, 64), (60, 3), (62, 1)] {
        file[offset] = value;
    }
    for (header, name, content) in [(128, 1, "\0.shstrtab\0.modinfo"), (192, 11, info)] {
        let start = file.len();
        put(&mut file, header, &[name]);
        put(&mut file, header + 24, &start.to_le_bytes());
        put(&mut file, header + 32, &(content.len() + 1).to_le_bytes());
        file.extend(content.bytes().chain([0]));
    }
    file.extend([0; 8]);
    file
}

pub(crate) fn names(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// A home, and the files of a kernel that has all it needs.
pub(crate) struct Bed {
    pub(crate) home: PathBuf,
    pub(crate) image: PathBuf,
    pub(crate) modules: PathBuf,
    _dir: TempDir,
}

impl Bed {
    pub(crate) fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let [home, image, modules] = ["home", "vmlinuz", RELEASE].map(|name| dir.path().join(name));
        let bed = Self { home, image, modules, _dir: dir };
        fs::create_dir_all(bed.modules.join("kernel")).unwrap();
        fs::write(&bed.image, bz_image(RELEASE)).unwrap();
        bed.write("modules.builtin", "kernel/virtio_pci.ko\nkernel/virtio_console.ko\n");
        bed.write("kernel/fuse.ko", elf("alias=fs-fuse"));
        bed
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.modules.join(name), content).unwrap();
    }

    pub(crate) fn source(&self) -> Source {
        Source::Own { image: self.image.clone(), modules: Some(self.modules.clone()) }
    }

    pub(crate) fn prepare(&self) -> Result<Kernel> {
        Kernel::prepare(&self.home, &self.source(), &|_| {})
    }
}

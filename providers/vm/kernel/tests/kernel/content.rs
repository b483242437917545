//! What is accepted, and what is made of it.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use flate2::write::GzEncoder;
use pinfold_core::ErrorKind;
use pinfold_kernel::{Kernel, Source};

use crate::fixture::{Bed, RELEASE, bz_image, elf, names};

fn assert_plain_and_readable(path: &Path) {
    let mode = path.symlink_metadata().unwrap().mode();
    assert!(matches!(mode, 0o040_755 | 0o100_644), "{}: {mode:o}", path.display());
    for entry in fs::read_dir(path).into_iter().flatten() {
        assert_plain_and_readable(&entry.unwrap().path());
    }
}

/// The name, mode and content of each entry.
fn initramfs(kernel: &Kernel) -> Vec<(String, usize, Vec<u8>)> {
    let (mut archive, mut entries) = (Vec::new(), Vec::new());
    kernel.write_initramfs(b"hello", &mut archive).unwrap();
    let mut rest = &archive[..];
    while !rest.is_empty() {
        let text = |start, len| str::from_utf8(&rest[start..start + len]).unwrap();
        let field = |place: usize| usize::from_str_radix(text(6 + 8 * place, 8), 16).unwrap();
        assert_eq!(text(0, 6), "070701");
        let (start, len) = ((110 + field(11)).next_multiple_of(4), field(6));
        entries.push((text(110, field(11) - 1).into(), field(1), rest[start..][..len].into()));
        rest = &rest[(start + len).next_multiple_of(4)..];
    }
    entries
}

#[test]
fn modules_are_stored_plain_and_boot_in_order() {
    let bed = Bed::new();
    let (ext4, sum) = (elf("softdep=pre: crc32c"), elf("alias=crc32c"));
    bed.write("kernel/ext4.ko.zst", zstd::encode_all(&ext4[..], 1).unwrap());
    let mut gzip = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&sum).unwrap();
    bed.write("kernel/sum.ko.gz", gzip.finish().unwrap());
    bed.write("kernel/unused.ko", elf("alias=unused"));
    symlink(&bed.modules, bed.modules.join("build")).unwrap();
    fs::set_permissions(&bed.image, Permissions::from_mode(0o600)).unwrap();

    let kernel = bed.prepare().unwrap();
    assert_plain_and_readable(&kernel.dir);
    assert_eq!(fs::read(kernel.image()).unwrap(), bz_image(RELEASE));
    assert_eq!(names(&kernel.modules()), [RELEASE]);
    assert!(kernel.modules().join(RELEASE).join("modules.dep.bin").exists());
    let expected = [
        ("dev/console", 0o020_600, Vec::new()),
        ("init", 0o100_755, b"hello".into()),
        ("boot-modules/000-fuse.ko", 0o100_644, elf("alias=fs-fuse")),
        ("boot-modules/001-sum.ko", 0o100_644, sum),
        ("boot-modules/002-ext4.ko", 0o100_644, ext4),
        ("TRAILER!!!", 0, Vec::new()),
    ];
    let mut entries = initramfs(&kernel);
    entries.retain(|(_, mode, _)| *mode != 0o040_755);
    assert_eq!(entries, expected.map(|(name, mode, content)| (name.to_owned(), mode, content)));
}

#[test]
fn a_kernel_without_modules_states_its_own_release() {
    let bed = Bed::new();
    for image in [bz_image("6.9.1"), elf("Linux version %s\0Linux version 6.9.1 (nobody)")] {
        fs::write(&bed.image, image).unwrap();
        let source = Source::Own { image: bed.image.clone(), modules: None };
        let kernel = Kernel::prepare(&bed.home, &source, &|_| {}).unwrap();
        assert_eq!(names(&kernel.modules()), ["6.9.1"]);
        assert!(initramfs(&kernel).iter().any(|(name, ..)| name == "boot-modules"));
    }
}

#[test]
fn what_cannot_boot_is_refused_with_the_reason() {
    let bed = Bed::new();
    bed.write("modules.builtin", "kernel/virtio_pci.ko\n");
    assert_eq!(
        bed.prepare().unwrap_err().to_string(),
        "Linux 6.1.0-test lacks CONFIG_VIRTIO_CONSOLE"
    );
    for (image, expected) in [
        (bz_image("6.2.0"), "the kernel is 6.2.0, but the modules are for 6.1.0-test"),
        (bz_image(RELEASE)[..0x210].into(), "is not a Linux kernel"),
        (elf("a program"), "is not a Linux kernel"),
        (Vec::new(), "is not a Linux kernel"),
    ] {
        fs::write(&bed.image, image).unwrap();
        let error = bed.prepare().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(expected) && error.hint().is_some(), "{error}");
    }
    assert_eq!(Kernel::current(&bed.home), Ok(None));
}

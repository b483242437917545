//! Telling a kernel from any other file, and reading its release.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use pinfold_core::{Context, Error, Result};

/// Offsets in a bzImage, from the kernel's `Documentation/arch/x86/boot.rst`.
const SETUP: usize = 0x200;
const MAGIC: usize = 0x202;
const VERSION_POINTER: usize = 0x20e;
const LOAD_FLAGS: usize = 0x236;
/// As far as a pointer of 16 bits, and the text that it points to, can reach.
const HEAD: u64 = 66 << 10;

const ELF_64: &[u8] = b"\x7fELF\x02\x01";
const ELF_MACHINE: usize = 18;
const X86_64: u16 = 62;
const BANNER: &[u8] = b"Linux version ";

/// Whether `text` starts as `6.1` does, which `depmod` demands, and is safe as a file name.
pub(crate) fn is_release(text: &str) -> bool {
    let digits = |part: &str| part.starts_with(|first: char| first.is_ascii_digit());
    let numbered = text.split_once('.').is_some_and(|(major, rest)| digits(major) && digits(rest));
    numbered && text.len() <= 64 && text.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'/')
}

fn release_at(bytes: &[u8], offset: usize) -> Option<String> {
    let word = bytes.get(offset..)?.split(|byte| matches!(byte, b' ' | 0)).next()?;
    str::from_utf8(word).ok().filter(|word| is_release(word)).map(str::to_owned)
}

fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    bytes.get(offset..)?.first_chunk().copied().map(u16::from_le_bytes)
}

fn head(path: &Path) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    // Opening a pipe would wait for a writer.
    if path.metadata()?.is_file() {
        File::open(path)?.take(HEAD).read_to_end(&mut head)?;
    }
    Ok(head)
}

/// The release of the kernel at `path`. A bzImage need not state one.
pub(crate) fn release(path: &Path) -> Result<Option<String>> {
    let cannot_read = || format!("cannot read the kernel `{}`", path.display());
    let refuse = |cause: &str| {
        Error::invalid(format!("`{}` is not a Linux kernel for x86_64", path.display()))
            .with_cause(cause)
            .with_hint("give `--kernel` a bzImage, such as `/boot/vmlinuz-*`, or a `vmlinux`")
    };
    let head = head(path).with_context(cannot_read)?;
    if head.starts_with(ELF_64) {
        if u16_at(&head, ELF_MACHINE) != Some(X86_64) {
            return Err(refuse("it is for another processor"));
        }
        let all = fs::read(path).with_context(cannot_read)?;
        let mut banners = all.windows(BANNER.len()).enumerate().filter(|(_, text)| *text == BANNER);
        let release = banners.find_map(|(offset, _)| release_at(&all, offset + BANNER.len()));
        return release.map(Some).ok_or_else(|| refuse("it is some other program"));
    }
    if !head.get(MAGIC..).is_some_and(|rest| rest.starts_with(b"HdrS")) {
        return Err(refuse("it is neither a bzImage nor a 64-bit ELF file"));
    }
    if u16_at(&head, LOAD_FLAGS).is_none_or(|flags| flags & 1 == 0) {
        return Err(refuse("it has no 64-bit entry point"));
    }
    let pointer = u16_at(&head, VERSION_POINTER).filter(|&pointer| pointer != 0);
    Ok(pointer.and_then(|pointer| release_at(&head, SETUP + usize::from(pointer))))
}

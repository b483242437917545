//! The compressed files that `ADD` looks into.

use std::io::{self, BufRead, BufReader, Read};

use bzip2::read::MultiBzDecoder;
use lzma_rust2::XzReader;
use pinfold_tree::BUFFER;

use super::tree::Content;

/// Room for a dictionary of 128 MiB, twice that of `xz -9`.
const MAX_XZ_KIB: u32 = 129 << 10;

/// Undoes gzip, zstd, xz or bzip2, and passes anything else through. A stream that needs too much
/// memory fails with [`io::ErrorKind::OutOfMemory`] as it is read.
pub(super) fn decompress(content: Content<'_>) -> io::Result<Box<dyn BufRead + Send + '_>> {
    let mut magic = Vec::new();
    content.take(10).read_to_end(&mut magic)?;
    let input = io::Cursor::new(magic.clone()).chain(content);
    Ok(match magic[..] {
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            let decoder = XzReader::new_mem_limit(BufReader::new(input), true, MAX_XZ_KIB);
            Box::new(BufReader::with_capacity(BUFFER, decoder))
        }
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => {
            Box::new(BufReader::with_capacity(BUFFER, MultiBzDecoder::new(input)))
        }
        _ => pinfold_image::decompress(input)?,
    })
}

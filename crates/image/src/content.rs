//! Hashing, checking and decompressing streams.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;

use pinfold_core::{Digest, Error};
use pinfold_tree::BUFFER;
use ring::digest::{Context, SHA256};

use crate::oci;

/// Works out a [`Digest`] piece by piece.
#[derive(Clone)]
pub struct Hasher(Context);

impl Default for Hasher {
    fn default() -> Self {
        Self(Context::new(&SHA256))
    }
}

impl Hasher {
    /// Adds bytes.
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    /// The digest of all that was added.
    pub fn digest(&self) -> Digest {
        let sum = self.0.clone().finish();
        Digest::from_bytes(sum.as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }
}

/// The digest of `bytes`.
pub fn digest_of(bytes: impl AsRef<[u8]>) -> Digest {
    let mut hasher = Hasher::default();
    hasher.update(bytes.as_ref());
    hasher.digest()
}

pub(crate) fn mismatch(expected: &Digest, actual: &Digest) -> Error {
    Error::invalid(format!("the content of `{expected}` does not match its digest"))
        .with_cause(format!("it hashes to `{actual}`"))
}

/// A reader that fails, in place of ending, unless what it gave has the expected digest.
pub struct Verified<R> {
    input: R,
    hasher: Hasher,
    expected: Digest,
}

impl<R: Read> Verified<R> {
    /// Checks `input` against `expected`.
    pub fn new(input: R, expected: Digest) -> Self {
        Self { input, hasher: Hasher::default(), expected }
    }
}

impl<R: Read> Read for Verified<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.input.read(buffer)?;
        self.hasher.update(&buffer[..len]);
        if len == 0 && !buffer.is_empty() && self.hasher.digest() != self.expected {
            return Err(mismatch(&self.expected, &self.hasher.digest()).into());
        }
        Ok(len)
    }
}

/// How a stream is compressed. Like Docker we go by its first bytes, since media types are often
/// wrong.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Packing {
    Plain,
    Gzip,
    Zstd,
}

impl Packing {
    fn of(magic: &[u8]) -> Self {
        match magic {
            [0x1f, 0x8b, 8, _] => Self::Gzip,
            // A frame, or a skippable one.
            [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Self::Zstd,
            _ => Self::Plain,
        }
    }

    pub(crate) fn of_file(file: &File) -> io::Result<Self> {
        let mut magic = [0; 4];
        file.read_at(&mut magic, 0).map(|len| Self::of(&magic[..len]))
    }

    /// That of a layer.
    pub(crate) fn media_type(self) -> &'static str {
        match self {
            Self::Plain => oci::LAYER_TAR,
            Self::Gzip => oci::LAYER_GZIP,
            Self::Zstd => oci::LAYER_ZSTD,
        }
    }
}

/// Undoes gzip or zstd, and passes anything else through.
pub fn decompress<'a>(
    mut input: impl Read + Send + 'a,
) -> io::Result<Box<dyn BufRead + Send + 'a>> {
    let mut magic = Vec::new();
    input.by_ref().take(4).read_to_end(&mut magic)?;
    let packing = Packing::of(&magic);
    let input = BufReader::with_capacity(BUFFER, io::Cursor::new(magic).chain(input));
    Ok(match packing {
        Packing::Gzip => {
            Box::new(BufReader::with_capacity(BUFFER, flate2::bufread::MultiGzDecoder::new(input)))
        }
        Packing::Zstd => {
            Box::new(BufReader::with_capacity(BUFFER, zstd::Decoder::with_buffer(input)?))
        }
        Packing::Plain => Box::new(input),
    })
}

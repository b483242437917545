//! Hashing, checking and decompressing streams.

use std::io::{self, BufRead, BufReader, Read};

use pinfold_core::{Digest, Error};
use pinfold_tree::BUFFER;
use ring::digest::{Context, SHA256};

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

/// Undoes gzip or zstd, and passes anything else through. Like Docker it goes by the first bytes,
/// since media types are often wrong.
pub fn decompress<'a>(
    mut input: impl Read + Send + 'a,
) -> io::Result<Box<dyn BufRead + Send + 'a>> {
    let mut magic = Vec::new();
    input.by_ref().take(4).read_to_end(&mut magic)?;
    let input = BufReader::with_capacity(BUFFER, io::Cursor::new(magic.clone()).chain(input));
    Ok(match magic[..] {
        [0x1f, 0x8b, 8, _] => {
            Box::new(BufReader::with_capacity(BUFFER, flate2::bufread::MultiGzDecoder::new(input)))
        }
        // A frame, or a skippable one.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            Box::new(BufReader::with_capacity(BUFFER, zstd::Decoder::with_buffer(input)?))
        }
        _ => Box::new(input),
    })
}

use std::sync::{Mutex, MutexGuard, PoisonError};

use bytes::Bytes;

/// Below this, the allocator keeps freed memory by itself.
const SMALL: usize = 32 << 10;
const MAX_SPARES: usize = 12;
const PAGE: usize = 4096;

static SPARES: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

fn spares() -> MutexGuard<'static, Vec<Vec<u8>>> {
    SPARES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A buffer for one piece of a stream. Its content is arbitrary until it is filled.
///
/// Large ones are used again, since fresh pages cost more than the copy that fills them. They also
/// start on a page: some CPUs copy three times slower to an address just past the start of one,
/// which is where the allocator puts large blocks.
pub struct Chunk {
    block: Vec<u8>,
    start: usize,
    len: usize,
}

impl Chunk {
    /// The largest size that is used again.
    pub const SIZE: usize = 256 << 10;

    /// A buffer of `len` bytes.
    pub fn new(len: usize) -> Self {
        if !(SMALL..=Self::SIZE).contains(&len) {
            return Self { block: vec![0; len], start: 0, len };
        }
        let block = spares().pop().unwrap_or_else(|| vec![0; Self::SIZE + PAGE]);
        Self { start: block.as_ptr().align_offset(PAGE), block, len }
    }

    /// Its first `len` bytes.
    pub fn freeze(mut self, len: usize) -> Bytes {
        self.len = len.min(self.len);
        if self.len < SMALL { Bytes::copy_from_slice(&self) } else { Bytes::from_owner(self) }
    }

    /// Frees the buffers that are waiting to be used again.
    pub fn release_spares() {
        *spares() = Vec::new();
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        if self.block.len() == Self::SIZE + PAGE && spares().len() < MAX_SPARES {
            spares().push(std::mem::take(&mut self.block));
        }
    }
}

impl std::ops::Deref for Chunk {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.block[self.start..][..self.len]
    }
}

impl std::ops::DerefMut for Chunk {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.block[self.start..][..self.len]
    }
}

impl AsRef<[u8]> for Chunk {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

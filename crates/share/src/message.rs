//! Taking requests apart and putting replies together.

use rustix::io::Errno;

use crate::{MAX_MESSAGE, Result};

const REPLY_HEADER: usize = 16;
const NAME_MAX: usize = 255;

/// A request's header, and as much of its body as is still unread.
pub(crate) struct Request<'a> {
    pub(crate) opcode: u32,
    pub(crate) unique: u64,
    pub(crate) node: u64,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    rest: &'a [u8],
}

impl<'a> Request<'a> {
    pub(crate) fn parse(message: &'a [u8]) -> Result<Self> {
        let mut request = Self { opcode: 0, unique: 0, node: 0, uid: 0, gid: 0, rest: message };
        if request.u32()? as usize != message.len() || message.len() > MAX_MESSAGE {
            return Err(Errno::INVAL);
        }
        request.opcode = request.u32()?;
        [request.unique, request.node] = request.u64s()?;
        [request.uid, request.gid, _, _] = request.u32s()?;
        Ok(request)
    }

    pub(crate) fn bytes(&mut self, length: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..length).ok_or(Errno::INVAL)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.bytes(N)?.try_into().map_err(|_| Errno::INVAL)
    }

    pub(crate) fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_ne_bytes)
    }

    pub(crate) fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_ne_bytes)
    }

    pub(crate) fn u32s<const N: usize>(&mut self) -> Result<[u32; N]> {
        let mut values = [0; N];
        for value in &mut values {
            *value = self.u32()?;
        }
        Ok(values)
    }

    pub(crate) fn u64s<const N: usize>(&mut self) -> Result<[u64; N]> {
        let mut values = [0; N];
        for value in &mut values {
            *value = self.u64()?;
        }
        Ok(values)
    }

    /// The bytes before the next NUL.
    pub(crate) fn string(&mut self) -> Result<&'a [u8]> {
        let length = self.rest.iter().position(|&byte| byte == 0).ok_or(Errno::INVAL)?;
        Ok(&self.bytes(length + 1)?[..length])
    }

    /// A string that can only mean an entry of the directory that it is used in.
    pub(crate) fn name(&mut self) -> Result<&'a [u8]> {
        match self.string()? {
            b"" | b"." | b".." => Err(Errno::INVAL),
            name if name.contains(&b'/') => Err(Errno::INVAL),
            name if name.len() > NAME_MAX => Err(Errno::NAMETOOLONG),
            name => Ok(name),
        }
    }
}

/// A reply's body, behind room for its header.
pub(crate) struct Reply(Vec<u8>);

impl Reply {
    pub(crate) fn new() -> Self {
        let mut bytes = Vec::with_capacity(160);
        bytes.resize(REPLY_HEADER, 0);
        Self(bytes)
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len() - REPLY_HEADER
    }

    pub(crate) fn bytes(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    pub(crate) fn u32s(&mut self, values: &[u32]) {
        values.iter().for_each(|value| self.bytes(&value.to_ne_bytes()));
    }

    pub(crate) fn u64s(&mut self, values: &[u64]) {
        values.iter().for_each(|value| self.bytes(&value.to_ne_bytes()));
    }

    pub(crate) fn zeros(&mut self, length: usize) {
        self.0.resize(self.0.len() + length, 0);
    }

    /// Appends what `read` puts in a buffer of `most` bytes.
    pub(crate) fn fill(
        &mut self,
        most: usize,
        read: impl FnOnce(&mut [u8]) -> Result<usize>,
    ) -> Result<()> {
        let start = self.0.len();
        self.zeros(most);
        let length = read(&mut self.0[start..])?;
        self.0.truncate(start + length);
        Ok(())
    }

    /// The whole message that answers request `unique`.
    pub(crate) fn answer(self, unique: u64, outcome: Result<()>) -> Vec<u8> {
        match outcome {
            Ok(()) => self.finish(0, unique),
            Err(error) => Self::new().finish(-error.raw_os_error(), unique),
        }
    }

    pub(crate) fn notification(self, code: i32) -> Vec<u8> {
        self.finish(code, 0)
    }

    fn finish(mut self, status: i32, unique: u64) -> Vec<u8> {
        let length = self.0.len() as u32;
        self.0[..4].copy_from_slice(&length.to_ne_bytes());
        self.0[4..8].copy_from_slice(&status.to_ne_bytes());
        self.0[8..REPLY_HEADER].copy_from_slice(&unique.to_ne_bytes());
        self.0
    }
}

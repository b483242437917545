use pinfold_core::{Chunk, Error, ErrorKind, Result};

use crate::violation;

/// Messages are positional, so any change to one, other than a new last variant, needs a new version.
pub const VERSION: u8 = 1;

/// The largest payload: a command with Linux's 2 MiB of arguments fits.
pub const MAX_PAYLOAD: usize = 4 << 20;

/// The largest payload of a data frame.
pub const MAX_DATA: usize = Chunk::SIZE;

/// How much a sender may have in flight on one stream, by [`cost`]. It may start a frame while any
/// of its window is left.
pub const WINDOW: usize = 1 << 20;

/// What a frame takes from the window. The fixed part bounds what a flood of tiny frames can hold.
pub const fn cost(payload: usize) -> usize {
    payload + 64
}

const MAGIC: &[u8; 7] = b"PINFOLD";

/// The first bytes in each direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    /// Differs each time that a guest starts, so that a host which dials again can tell whether
    /// its commands are still there. Hosts send 0.
    pub instance: u64,
}

impl Hello {
    /// Its size on the wire.
    pub const LEN: usize = 16;

    /// Its bytes.
    pub fn encode(self) -> [u8; Self::LEN] {
        let mut bytes = [VERSION; Self::LEN];
        bytes[..7].copy_from_slice(MAGIC);
        bytes[8..].copy_from_slice(&self.instance.to_le_bytes());
        bytes
    }

    /// Reads it, and checks the version.
    pub fn decode(bytes: [u8; Self::LEN]) -> Result<Self> {
        let [magic @ .., version, a, b, c, d, e, f, g, h] = bytes;
        if magic != *MAGIC {
            return Err(violation("its greeting is wrong"));
        }
        if version != VERSION {
            let message = format!("the sandbox speaks protocol {version}, and this is {VERSION}");
            return Err(Error::new(ErrorKind::Protocol, message)
                .with_hint("restart it with `pinfold stop` and `pinfold start`; its files stay"));
        }
        Ok(Self { instance: u64::from_le_bytes([a, b, c, d, e, f, g, h]) })
    }
}

/// What a frame carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// From the host: a [`Request`](crate::Request) that opens the stream.
    Open = 1,
    /// From the guest: a [`Reply`](crate::Reply).
    Reply,
    /// Input, output or file content.
    Data,
    /// From the guest: a command's standard error.
    Stderr,
    /// Gives window back, as a little-endian `u32`.
    Credit,
    /// From the host: the input is complete.
    End,
    /// From the host: it will read no more, though it may still write.
    Mute,
    /// From the host: it has left the stream.
    Close,
}

/// What precedes each payload: its length, its stream and its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The length of the payload.
    pub len: usize,
    /// The stream. Hosts use odd numbers; even ones are kept for streams that the guest opens.
    pub stream: u32,
    /// What the payload is.
    pub kind: Kind,
}

impl Header {
    /// Its size on the wire.
    pub const LEN: usize = 9;

    /// Its bytes.
    pub fn encode(self) -> [u8; Self::LEN] {
        let mut bytes = [self.kind as u8; Self::LEN];
        bytes[..4].copy_from_slice(&(self.len as u32).to_le_bytes());
        bytes[4..8].copy_from_slice(&self.stream.to_le_bytes());
        bytes
    }

    /// Reads it, and checks the length against the kind before anything is allocated.
    pub fn decode(bytes: [u8; Self::LEN]) -> Result<Self> {
        let [a, b, c, d, e, f, g, h, kind] = bytes;
        let (kind, lengths) = match kind {
            1 => (Kind::Open, 1..=MAX_PAYLOAD),
            2 => (Kind::Reply, 1..=MAX_PAYLOAD),
            3 => (Kind::Data, 1..=MAX_DATA),
            4 => (Kind::Stderr, 1..=MAX_DATA),
            5 => (Kind::Credit, 4..=4),
            6 => (Kind::End, 0..=0),
            7 => (Kind::Mute, 0..=0),
            8 => (Kind::Close, 0..=0),
            _ => return Err(violation(format_args!("unknown frame kind {kind}"))),
        };
        let len = u32::from_le_bytes([a, b, c, d]) as usize;
        if !lengths.contains(&len) {
            return Err(violation(format_args!("a {kind:?} frame of {len} bytes")));
        }
        Ok(Self { len, stream: u32::from_le_bytes([e, f, g, h]), kind })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_round_trip_and_oversize_ones_are_refused() {
        let header = Header { len: MAX_DATA, stream: 7, kind: Kind::Stderr };
        assert_eq!(Header::decode(header.encode()), Ok(header));
        assert!(Header::decode(Header { len: MAX_DATA + 1, ..header }.encode()).is_err());
        assert!(Header::decode([0xff; Header::LEN]).is_err());
    }

    #[test]
    fn another_version_is_named() {
        let mut bytes = Hello { instance: 9 }.encode();
        assert_eq!(Hello::decode(bytes), Ok(Hello { instance: 9 }));
        bytes[7] = 200;
        assert!(Hello::decode(bytes).unwrap_err().to_string().contains("protocol 200"));
    }
}

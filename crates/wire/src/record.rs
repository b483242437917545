//! Messages inside a plain byte stream, each after its length as a little-endian `u32`.

use std::io::{self, Read, Write};

use pinfold_core::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{MAX_PAYLOAD, decode, encode, violation};

/// The bytes of one record.
pub fn to_bytes(message: &impl Serialize) -> Vec<u8> {
    let body = encode(message);
    [&(body.len() as u32).to_le_bytes()[..], &body].concat()
}

/// The length of the message that follows `prefix`.
pub fn body_len(prefix: [u8; 4]) -> Result<usize> {
    match u32::from_le_bytes(prefix) as usize {
        len @ ..=MAX_PAYLOAD => Ok(len),
        len => Err(violation(format_args!("a record of {len} bytes"))),
    }
}

/// Writes one record.
pub fn write(output: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    output.write_all(&to_bytes(message))
}

/// Reads one record, and nothing beyond it.
pub fn read<T: DeserializeOwned>(input: &mut impl Read) -> io::Result<T> {
    let mut prefix = [0; 4];
    input.read_exact(&mut prefix)?;
    let mut body = vec![0; body_len(prefix)?];
    input.read_exact(&mut body)?;
    Ok(decode(&body)?)
}

/// The first record in `bytes` and its whole length, if all of it is there.
pub fn peek<T: DeserializeOwned>(bytes: &[u8]) -> Result<Option<(T, usize)>> {
    let Some((prefix, rest)) = bytes.split_first_chunk() else { return Ok(None) };
    let Some(body) = rest.get(..body_len(*prefix)?) else { return Ok(None) };
    Ok(Some((decode(body)?, prefix.len() + body.len())))
}

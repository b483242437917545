//! Covering secrets in a server's WebSocket messages.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::mask::Mask;

const FINAL: u8 = 0x80;
/// These bits mean an extension, such as compression.
const RESERVED: u8 = 0x70;
const CONTROL: u8 = 0x08;
/// A frame that is no longer than this stays in one piece.
const PART: u64 = 64 << 10;

fn frame(kind: u8, payload: &[u8]) -> Vec<u8> {
    match payload.len() {
        len @ ..126 => [&[kind, len as u8], payload].concat(),
        len @ ..0x10000 => [&[kind, 126], &(len as u16).to_be_bytes()[..], payload].concat(),
        len => [&[kind, 127], &(len as u64).to_be_bytes()[..], payload].concat(),
    }
}

/// A secret may lie across the fragments of a message, so those are cut anew, as a proxy may.
pub(super) async fn copy(
    mask: &Mask,
    server: impl AsyncRead + Unpin,
    client: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    let (mut server, mut held) = (BufReader::new(server), Vec::new());
    loop {
        let [mut kind, short] = server.read_u16().await?.to_be_bytes();
        let is_control = kind & CONTROL != 0;
        let mut left = match short {
            ..126 if kind & RESERVED == 0 => short.into(),
            126 if kind & (RESERVED | CONTROL) == 0 => server.read_u16().await?.into(),
            127 if kind & (RESERVED | CONTROL) == 0 => server.read_u64().await?,
            _ => return Err(io::ErrorKind::InvalidData.into()),
        };
        loop {
            let mut part = vec![0; left.min(PART) as usize];
            left -= server.read_exact(&mut part).await? as u64;
            let ready = if is_control {
                mask.cover(&mut part);
                frame(kind, &part)
            } else if left == 0 && kind & FINAL != 0 {
                frame(kind, &[mask.feed(&mut held, &part), std::mem::take(&mut held)].concat())
            } else {
                frame(kind & !FINAL, &mask.feed(&mut held, &part))
            };
            client.write_all(&ready).await?;
            client.flush().await?;
            if left == 0 {
                break;
            }
            // The rest continues it.
            kind &= FINAL;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_long_frame_is_cut_into_fragments_and_covered_across_them() {
        let mut mask = Mask::default();
        mask.add("s3cr3t");
        let filler = vec![b'\n'; PART as usize - 3];
        let (sent, mut got) = (frame(0x82, &[&filler[..], b"s3cr3t!"].concat()), Vec::new());
        copy(&mask, &[sent, frame(0x81, &[b'a'; 126])].concat()[..], &mut got).await.unwrap_err();
        let expected = [frame(0x02, &filler), frame(0x80, b"******!"), frame(0x81, &[b'a'; 126])];
        assert!(got == expected.concat());
    }
}

//! The clerk's answer, in frames.

use std::io::{self, BufRead, BufWriter, Write};
use std::os::unix::net::UnixStream;

use pinfold_core::{Chunk, Difference, Result};
use pinfold_layer::{Report, Side};
use pinfold_native_plan::Tag;
use pinfold_tree::transfer;
use pinfold_wire::encode;

pub(super) struct Output<'a>(BufWriter<&'a UnixStream>);

/// Turns each write into a frame.
pub(super) struct Tagged<'a, 'b>(pub(super) &'a mut Output<'b>, pub(super) Tag);

impl<'a> Output<'a> {
    pub(super) fn new(host: &'a UnixStream) -> Self {
        let _ = rustix::net::sockopt::set_socket_send_buffer_size(host, pinfold_wire::WINDOW);
        Self(BufWriter::new(host))
    }

    pub(super) fn send(&mut self, tag: Tag, bytes: &[u8]) -> io::Result<()> {
        bytes.chunks(Chunk::SIZE).try_for_each(|chunk| {
            self.0.write_all(&[tag as u8])?;
            self.0.write_all(&(chunk.len() as u32).to_le_bytes())?;
            self.0.write_all(chunk)
        })
    }

    pub(super) fn finish(mut self, result: &Result<()>) -> io::Result<()> {
        self.send(Tag::End, &encode(result)).and_then(|()| self.0.flush())
    }
}

impl Write for Tagged<'_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.send(self.1, bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Report for Output<'_> {
    fn difference(&mut self, difference: Difference) -> io::Result<()> {
        self.send(Tag::Difference, &encode(&difference))
    }

    fn content(&mut self, side: Side, size: u64, content: &mut impl BufRead) -> io::Result<()> {
        let tag = if side == Side::Before { Tag::Before } else { Tag::After };
        transfer(content, &mut Tagged(self, tag), size)
    }
}

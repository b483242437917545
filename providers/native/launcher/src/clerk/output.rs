//! The clerk's answer, in frames.

use std::fs::File;
use std::io::{self, BufRead, BufWriter, Read, Write};
use std::os::unix::net::UnixStream;

use pinfold_core::{Chunk, Difference, Result};
use pinfold_layer::{Report, Side};
use pinfold_native_plan::Tag;
use pinfold_tree::{BUFFER, read_buffered, transfer};
use pinfold_wire::encode;

pub(super) struct Output<'a>(BufWriter<&'a UnixStream>);

/// Turns each write into a frame.
struct Tagged<'a, 'b>(&'a mut Output<'b>, Tag);

/// An archive as the answer.
pub(super) struct Archive<'a, 'b>(BufWriter<Tagged<'a, 'b>>);

impl<'a> Output<'a> {
    pub(super) fn new(host: &'a UnixStream) -> Self {
        let _ = rustix::net::sockopt::set_socket_send_buffer_size(host, pinfold_wire::WINDOW);
        Self(BufWriter::new(host))
    }

    pub(super) fn send(&mut self, tag: Tag, bytes: &[u8]) -> io::Result<()> {
        let mut chunks = bytes.chunks(Chunk::SIZE);
        chunks.try_for_each(|it| self.header(tag, it.len()).and_then(|()| self.0.write_all(it)))
    }

    fn header(&mut self, tag: Tag, len: usize) -> io::Result<()> {
        self.0.write_all(&[tag as u8])?;
        self.0.write_all(&(len as u32).to_le_bytes())
    }

    /// Sends a frame by reference to a file's pages, which saves two copies.
    fn send_pages(&mut self, file: &File, len: usize) -> io::Result<()> {
        self.header(Tag::Data, len).and_then(|()| self.0.flush())?;
        let mut left = len;
        while left > 0
            && let Ok(sent @ 1..) = rustix::fs::sendfile(self.0.get_ref(), file, None, left)
        {
            left -= sent;
        }
        // Not every file can be sent that way, and a real fault shows here as well.
        let mut rest = vec![0; left];
        let read = { file }.read_exact(&mut rest);
        self.0.write_all(&rest).and(read)
    }

    pub(super) fn archive(&mut self) -> Archive<'_, 'a> {
        Archive(BufWriter::with_capacity(Chunk::SIZE, Tagged(self, Tag::Data)))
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

impl Write for Archive<'_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl pinfold_layer::Output for Archive<'_, '_> {
    fn write_file(&mut self, file: File, size: u64) -> io::Result<()> {
        if size <= BUFFER as u64 {
            return transfer(&mut read_buffered(file, size), self, size);
        }
        self.0.flush()?;
        let mut starts = (0..size).step_by(Chunk::SIZE);
        starts.try_for_each(|at| {
            self.0.get_mut().0.send_pages(&file, Chunk::SIZE.min((size - at) as usize))
        })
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

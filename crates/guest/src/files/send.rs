//! Sending files to the guest's pipe by reference to their pages, which saves two copies.

use std::fs::File;
use std::io::{self, BufRead, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;

use pinfold_core::Result;
use pinfold_tree::{ArchiveWriter, BUFFER, Entry, Sink, read_buffered};
use rustix::fs::sendfile;

/// Sends `file` from its position to its end, but no more than `limit` bytes. Returns how many.
pub(super) fn send(mut file: &File, pipe: &mut BufWriter<File>, limit: u64) -> io::Result<u64> {
    pipe.flush()?;
    let mut sent = 0;
    // Seccomp allows this call only with an offset.
    if let Ok(mut offset) = file.stream_position() {
        let most = |sent: u64| (limit - sent).min(1 << 30) as usize;
        while let Ok(len @ 1..) = sendfile(pipe.get_ref(), file, Some(&mut offset), most(sent)) {
            sent += len as u64;
        }
        file.seek(SeekFrom::Start(offset))?;
    }
    // Not every file can be sent that way, and a real fault shows here as well.
    Ok(sent + io::copy(&mut file.take(limit - sent), pipe)?)
}

/// An archive on the pipe.
pub(super) struct Archive(pub(super) ArchiveWriter<BufWriter<File>>);

impl Sink for Archive {
    fn directory(&mut self, entry: Entry<'_>) -> Result<()> {
        self.0.directory(entry)
    }

    fn file(&mut self, entry: Entry<'_>, size: u64, content: &mut impl BufRead) -> Result<()> {
        self.0.file(entry, size, content)
    }

    fn open_file(&mut self, entry: Entry<'_>, size: u64, file: File) -> Result<()> {
        if size <= BUFFER as u64 {
            return self.file(entry, size, &mut read_buffered(file, size));
        }
        self.0.file_from(entry, size, |pipe| match send(&file, pipe, size)? == size {
            true => Ok(()),
            false => Err(io::ErrorKind::UnexpectedEof.into()),
        })
    }

    fn symlink(&mut self, entry: Entry<'_>, target: &Path) -> Result<()> {
        self.0.symlink(entry, target)
    }

    fn finish(&mut self) -> Result<()> {
        self.0.finish()
    }
}

//! Trees as tar archives.

use std::io::{self, BufRead, Write};
use std::path::Path;
use std::time::Duration;

use pinfold_core::{Context, Error, Result};

use crate::tar::{self, Kind, Member};
use crate::{Entry, Sink, transfer};

/// A [`Sink`] that writes an archive. Give it a buffered writer.
pub struct ArchiveWriter<W>(pub W);

impl<W: Write> ArchiveWriter<W> {
    /// Adds a file, of which `fill` writes exactly `size` bytes.
    pub fn file_from(
        &mut self,
        entry: Entry<'_>,
        size: u64,
        fill: impl FnOnce(&mut W) -> io::Result<()>,
    ) -> Result<()> {
        self.header(entry, Kind::File(size))?;
        fill(&mut self.0)
            .and_then(|()| tar::write_padding(&mut self.0, size))
            .with_context(cannot_send(entry))
    }

    fn header(&mut self, entry: Entry<'_>, kind: Kind) -> Result<()> {
        let modified = Duration::from_secs(entry.modified);
        let member = Member { modified, ..Member::new(entry.path, kind, entry.mode) };
        tar::write_header(&mut self.0, &member).with_context(cannot_send(entry))
    }
}

fn cannot_send(entry: Entry<'_>) -> impl FnOnce() -> String {
    move || format!("cannot send `{}`", Path::new(".").join(entry.path).display())
}

impl<W: Write> Sink for ArchiveWriter<W> {
    fn directory(&mut self, entry: Entry<'_>) -> Result<()> {
        self.header(entry, Kind::Directory)
    }

    fn file(&mut self, entry: Entry<'_>, size: u64, content: &mut impl BufRead) -> Result<()> {
        self.file_from(entry, size, |output| transfer(content, output, size))
    }

    fn symlink(&mut self, entry: Entry<'_>, target: &Path) -> Result<()> {
        self.header(entry, Kind::Symlink(target.into()))
    }

    fn finish(&mut self) -> Result<()> {
        tar::write_end(&mut self.0).context("cannot finish the archive")
    }
}

/// Feeds an archive, which may be hostile, to `sink`. Entry paths are relative and free of `..`.
pub fn read_archive(input: &mut impl BufRead, sink: &mut impl Sink) -> Result<()> {
    let unreadable = |cause| Error::invalid("cannot read the archive").with_cause(cause);
    let mut reader = tar::Reader::new(input);
    while let Some(member) = reader.next_member()? {
        if member.path.has_root() {
            return Err(tar::outside(&member.path));
        }
        let path = tar::confined(&member.path)?;
        let entry = Entry { path: &path, mode: member.mode, modified: member.modified.as_secs() };
        match member.kind {
            Kind::File(size) => sink.file(entry, size, reader.content())?,
            Kind::Directory => sink.directory(entry)?,
            Kind::Symlink(target) => sink.symlink(entry, &target)?,
            _ => {
                let cause = format!("`{}` is not a file, directory or link", path.display());
                return Err(unreadable(cause));
            }
        }
    }
    if reader.is_complete() { sink.finish() } else { Err(unreadable("it ended early".into())) }
}

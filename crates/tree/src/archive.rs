//! Trees as GNU tar archives. The `tar` crate handles single headers only: its reader would hold a
//! name of any length in memory, and takes an archive cut between two entries for a whole one.

use std::ffi::OsStr;
use std::io::{self, BufRead, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use pinfold_core::{Context, Error, Result};
use tar::{EntryType, Header};

use crate::{Entry, Sink, transfer};

const BLOCK: usize = 512;
const SHORT_NAME: usize = 100;
const MAX_NAME: u64 = 64 << 10;

fn padding(size: u64) -> usize {
    size.wrapping_neg() as usize % BLOCK
}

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
        self.header(entry, EntryType::Regular, size, b"")
            .and_then(|()| fill(&mut self.0))
            .and_then(|()| self.0.write_all(&[0; BLOCK][..padding(size)]))
            .with_context(cannot_send(entry))
    }

    fn header(
        &mut self,
        entry: Entry<'_>,
        kind: EntryType,
        size: u64,
        link: &[u8],
    ) -> io::Result<()> {
        let name = match entry.path.as_os_str().as_bytes() {
            b"" => b".",
            name => name,
        };
        for (long, text) in [(EntryType::GNULongName, name), (EntryType::GNULongLink, link)] {
            if text.len() > SHORT_NAME {
                let carrier = Entry { path: Path::new("././@LongLink"), mode: 0, modified: 0 };
                self.header(carrier, long, text.len() as u64 + 1, b"")?;
                self.0.write_all(text)?;
                self.0.write_all(&[0; BLOCK][..=padding(text.len() as u64 + 1)])?;
            }
        }
        let mut header = Header::new_gnu();
        let fields = header.as_old_mut();
        for (field, text) in [(&mut fields.name, name), (&mut fields.linkname, link)] {
            let len = text.len().min(SHORT_NAME);
            field[..len].copy_from_slice(&text[..len]);
        }
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(entry.mode);
        header.set_mtime(entry.modified);
        header.set_uid(0);
        header.set_gid(0);
        header.set_cksum();
        self.0.write_all(header.as_bytes())
    }
}

fn cannot_send(entry: Entry<'_>) -> impl FnOnce() -> String {
    move || format!("cannot send `{}`", Path::new(".").join(entry.path).display())
}

impl<W: Write> Sink for ArchiveWriter<W> {
    fn directory(&mut self, entry: Entry<'_>) -> Result<()> {
        self.header(entry, EntryType::Directory, 0, b"").with_context(cannot_send(entry))
    }

    fn file(&mut self, entry: Entry<'_>, size: u64, content: &mut impl BufRead) -> Result<()> {
        self.file_from(entry, size, |output| transfer(content, output, size))
    }

    fn symlink(&mut self, entry: Entry<'_>, target: &Path) -> Result<()> {
        self.header(entry, EntryType::Symlink, 0, target.as_os_str().as_bytes())
            .with_context(cannot_send(entry))
    }

    fn finish(&mut self) -> Result<()> {
        let end = self.0.write_all(&[0; 2 * BLOCK]);
        end.and_then(|()| self.0.flush()).context("cannot finish the archive")
    }
}

const UNREADABLE: &str = "cannot read the archive";

/// Feeds an archive, which may be hostile, to `sink`. Entry paths are relative and free of `..`.
pub fn read_archive(input: &mut impl BufRead, sink: &mut impl Sink) -> Result<()> {
    let (mut long_name, mut long_link) = (None, None);
    let mut block = [0; BLOCK];
    loop {
        input.read_exact(&mut block).context(UNREADABLE)?;
        if block == [0; BLOCK] {
            input.read_exact(&mut block).context(UNREADABLE)?;
            return sink.finish();
        }
        let mut header = Header::from_byte_slice(&block).clone();
        let recorded = header.cksum().ok();
        header.set_cksum();
        if header.cksum().ok() != recorded {
            return Err(Error::invalid(UNREADABLE).with_cause("a header is damaged"));
        }
        let size = header.entry_size().context(UNREADABLE)?;
        match header.entry_type() {
            EntryType::GNULongName => long_name = Some(read_name(input, size)?),
            EntryType::GNULongLink => long_link = Some(read_name(input, size)?),
            kind => {
                let path = confined(&long_name.take().map_or(header.path_bytes(), Into::into))?;
                let link = long_link.take().map(Into::into).or(header.link_name_bytes());
                let mode = header.mode().context(UNREADABLE)?;
                let entry = Entry { path: &path, mode, modified: header.mtime().unwrap_or(0) };
                match (kind, size, link) {
                    (EntryType::Regular, ..) => sink.file(entry, size, input)?,
                    (EntryType::Directory, 0, _) => sink.directory(entry)?,
                    (EntryType::Symlink, 0, Some(target)) => {
                        sink.symlink(entry, Path::new(OsStr::from_bytes(&target)))?;
                    }
                    _ => {
                        let cause =
                            format!("`{}` is not a file, directory or link", path.display());
                        return Err(Error::invalid(UNREADABLE).with_cause(cause));
                    }
                }
            }
        }
        input.read_exact(&mut block[..padding(size)]).context(UNREADABLE)?;
    }
}

fn read_name(input: &mut impl BufRead, size: u64) -> Result<Vec<u8>> {
    if size > MAX_NAME {
        return Err(Error::invalid(UNREADABLE).with_cause(format!("a name is {size} bytes long")));
    }
    let mut name = vec![0; size as usize];
    input.read_exact(&mut name).context(UNREADABLE)?;
    name.truncate(name.iter().position(|byte| *byte == 0).unwrap_or(name.len()));
    Ok(name)
}

fn confined(name: &[u8]) -> Result<PathBuf> {
    let path = Path::new(OsStr::from_bytes(name));
    let parts = path.components().filter(|part| *part != Component::CurDir);
    parts
        .map(|part| match part {
            Component::Normal(name) => Ok(name),
            _ => Err(Error::invalid(UNREADABLE)
                .with_cause(format!("`{}` lies outside the tree", path.display()))),
        })
        .collect()
}

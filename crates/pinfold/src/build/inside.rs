//! A sandbox's files, for a thread that may block.

use std::ffi::OsString;
use std::io::{self, BufReader, Read};
use std::path::Path;
use std::time::Duration;

use futures_util::TryStreamExt;
use pinfold_core::{ByteStream, Bytes, Error, ErrorKind, FileKind, Result};
use pinfold_tree::BUFFER;
use pinfold_tree::tar::{self, Kind, Member};
use tokio::runtime::Handle;

use super::tree::{Tree, Unwanted, Visitor};
use crate::Sandbox;

/// What the kernel fills, and no image holds.
pub(super) const VIRTUAL: [&str; 3] = ["dev", "proc", "sys"];

pub(super) struct Inside {
    pub(super) sandbox: Sandbox,
    runtime: Handle,
}

impl Inside {
    pub(super) fn new(sandbox: Sandbox) -> Self {
        Self { sandbox, runtime: Handle::current() }
    }
}

impl Tree for Inside {
    fn stat(&self, path: &Path) -> Result<Option<Member>> {
        let info = match self.runtime.block_on(self.sandbox.stat(Path::new("/").join(path))) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            info => info?,
        };
        let kind = match info.kind {
            FileKind::File => Kind::File(info.size),
            FileKind::Directory => Kind::Directory,
            FileKind::Symlink => Kind::Symlink(info.target.unwrap_or_default().into()),
            FileKind::Other => Kind::Device,
        };
        let modified = Duration::from_millis(info.modified_ms.try_into().unwrap_or(0));
        let member = Member::new(path, kind, info.mode & 0o7777);
        Ok(Some(Member { uid: info.uid, gid: info.gid, modified, ..member }))
    }

    fn list(&self, path: &Path) -> Result<Vec<(OsString, bool)>> {
        let entries = self.runtime.block_on(self.sandbox.list(Path::new("/").join(path)))?;
        let stored = entries
            .into_iter()
            .filter(|it| !VIRTUAL.iter().any(|dir| path.join(&it.name) == Path::new(dir)));
        Ok(stored.map(|it| (it.name.into(), it.kind == FileKind::Directory)).collect())
    }

    fn read(&self, path: &Path, _: Unwanted<'_>, visit: Visitor<'_>) -> Result<()> {
        let path = Path::new("/").join(path);
        let export = async { self.sandbox.shared.connection().await?.export(&path).await };
        let stream = self.runtime.block_on(export)?;
        let input = Blocking { stream, chunk: Bytes::new(), runtime: &self.runtime };
        let mut archive = tar::Reader::new(BufReader::with_capacity(BUFFER, input));
        while let Some(mut member) = archive.next_member()? {
            member.path = tar::confined(&member.path)?;
            if let Kind::HardLink(first) = &mut member.kind {
                *first = tar::confined(first)?;
            }
            visit(member, archive.content())?;
        }
        let cut =
            || Error::new(ErrorKind::Protocol, format!("`{}` arrived in part", path.display()));
        archive.is_complete().then_some(()).ok_or_else(cut)
    }
}

struct Blocking<'a> {
    stream: ByteStream,
    chunk: Bytes,
    runtime: &'a Handle,
}

impl Read for Blocking<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty()
            && let Some(chunk) = self.runtime.block_on(self.stream.try_next())?
        {
            self.chunk = chunk;
        }
        let len = buffer.len().min(self.chunk.len());
        (&self.chunk.split_to(len)[..]).read(buffer)
    }
}

//! Comparing changes with what they were made to.

use std::ffi::OsStr;
use std::io::{self, BufRead};
use std::path::Path;

use pinfold_core::{Contents, Context, Difference, FileKind, Result, Version};
use pinfold_tree::{MAX_DEPTH, read_buffered, too_deep};
use rustix::fs::{self, FileType};

use crate::stack::Found;
use crate::{Stack, View, cannot};

/// Which version of a file some bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The old one.
    Before,
    /// The new one.
    After,
}

/// Takes what [`diff`] finds.
pub trait Report {
    /// Takes a path that differs.
    fn difference(&mut self, difference: Difference) -> io::Result<()>;

    /// Takes the next `size` bytes of `content` as one version of the latest path.
    fn content(&mut self, side: Side, size: u64, content: &mut impl BufRead) -> io::Result<()>;
}

/// Reports what differs at and under `under`, in a `view` that a sandbox sees at `top`.
pub fn diff(
    view: &View,
    top: &Path,
    under: &Path,
    contents: Contents,
    report: &mut impl Report,
) -> Result<()> {
    let mut differ = Differ { view, top, under, contents, report, on_the_way: Vec::new() };
    differ.directory(Path::new(""), &view.changes, &view.base, false)
}

struct Differ<'a, R> {
    view: &'a View,
    top: &'a Path,
    under: &'a Path,
    contents: Contents,
    report: &'a mut R,
    /// New directories that may have been made only to lead to a mount point.
    on_the_way: Vec<Difference>,
}

impl<R: Report> Differ<'_, R> {
    /// With `hides`, what `changes` lacks is gone.
    fn directory(&mut self, path: &Path, changes: &Stack, base: &Stack, hides: bool) -> Result<()> {
        if path.iter().count() > MAX_DEPTH {
            return Err(too_deep());
        }
        let list = |stack: &Stack| stack.names().with_context(cannot("read", &self.top.join(path)));
        let mut names = list(changes)?;
        if hides {
            names.append(&mut list(base)?);
        }
        for name in names {
            let path = path.join(&name);
            let inside = self.top.join(&path);
            let is_asked = inside.starts_with(self.under);
            if self.view.skip.contains(&path) || !is_asked && !self.under.starts_with(&inside) {
                continue;
            }
            let waiting = self.on_the_way.len();
            let mut visit = || -> io::Result<_> {
                let holds_more = self.compare(&path, &name, changes, base, is_asked)?;
                holds_more.then(|| Ok((changes.enter(&name)?, base.enter(&name)?.0))).transpose()
            };
            if let Some(((changes, is_opaque), base)) =
                visit().with_context(cannot("read", &inside))?
            {
                self.directory(&path, &changes, &base, hides || is_opaque)?;
            }
            self.on_the_way.truncate(waiting);
        }
        Ok(())
    }

    /// Says whether either side is a directory.
    fn compare(
        &mut self,
        path: &Path,
        name: &OsStr,
        changes: &Stack,
        base: &Stack,
        is_asked: bool,
    ) -> io::Result<bool> {
        let (old, mut new) = (base.get(name)?, changes.get(name)?);
        if new.as_ref().map(Found::is_absence).transpose()? == Some(true) {
            new = None;
        }
        let holds_more = old.iter().chain(&new).any(|found| found.kind().is_dir());
        let [before, after] = [&old, &new].map(|found| found.as_ref().map(version).transpose());
        let (before, after) = (before?, after?);
        let [old, new] = [old, new].map(|found| found.filter(|it| it.kind().is_file()));
        let is_same = || old.as_ref().zip(new.as_ref()).map_or(Ok(true), |(a, b)| same_bytes(a, b));
        if !is_asked || before == after && is_same()? {
            return Ok(holds_more);
        }
        let [old, new] = [old, new].map(|found| found.map(|it| it.open()).transpose());
        let (old, new) = (old?, new?);
        // Overlayfs marks the files that it has copied up.
        let was_copied = |file| fs::fgetxattr(file, "user.overlay.origin", &mut [0u8; 0]).is_ok();
        let sizes = [&before, &after].map(|version| version.as_ref().map_or(0, |it| it.size));
        let leads_to_mount =
            before.is_none() && holds_more && self.view.skip.iter().any(|it| it.starts_with(path));
        let edited = new.as_ref().is_some_and(was_copied);
        self.on_the_way.push(Difference { path: self.top.join(path), before, after, edited });
        if !leads_to_mount {
            self.on_the_way.drain(..).try_for_each(|it| self.report.difference(it))?;
        }
        for (side, file, size) in [(Side::Before, old, sizes[0]), (Side::After, new, sizes[1])] {
            let is_wanted = match self.contents {
                Contents::None => false,
                Contents::After => side == Side::After,
                Contents::Both(limit) => sizes.iter().all(|size| *size <= limit),
            };
            if let Some(file) = file.filter(|_| is_wanted) {
                self.report.content(side, size, &mut read_buffered(file, size))?;
            }
        }
        Ok(holds_more)
    }
}

fn version(found: &Found<'_>) -> io::Result<Version> {
    let (kind, size, target) = match found.kind() {
        FileType::RegularFile => (FileKind::File, found.stat.st_size as u64, None),
        FileType::Directory => (FileKind::Directory, 0, None),
        FileType::Symlink => (FileKind::Symlink, 0, Some(found.target()?.into())),
        _ => (FileKind::Other, 0, None),
    };
    Ok(Version { kind, mode: found.stat.st_mode & 0o7777, size, target })
}

fn same_bytes(a: &Found<'_>, b: &Found<'_>) -> io::Result<bool> {
    let size = a.stat.st_size as u64;
    let (mut a, mut b) = (read_buffered(a.open()?, size), read_buffered(b.open()?, size));
    loop {
        let (left, right) = (a.fill_buf()?, b.fill_buf()?);
        let len = left.len().min(right.len());
        if len == 0 || left[..len] != right[..len] {
            return Ok(left.is_empty() && right.is_empty());
        }
        a.consume(len);
        b.consume(len);
    }
}

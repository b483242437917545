//! From directories to an archive.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pinfold_core::{Context, Error, ErrorKind, Result};
use pinfold_tree::tar::{self, Kind, Member};
use pinfold_tree::{MAX_DEPTH, read_buffered, too_deep, transfer};
use rustix::fs::{self, Dev, FileType};
use rustix::io::Errno;

use crate::extent::{Extent, too_much};
use crate::stack::Found;
use crate::{MAX_PATH, OPAQUE_MEMBER, RUNTIME_PATHS, Stack, View, WHITEOUT, cannot, is_carried};

/// The most that Linux allows for the names of a file's extended attributes, and for each value.
const MAX_XATTR: usize = 64 << 10;
/// Well below what a reader takes for one member.
const MAX_XATTRS: usize = 512 << 10;

/// How much memory a sandbox can make us spend on its hard links.
const MAX_LINKED: usize = 128 << 20;

/// Where an archive goes.
pub trait Output: Write + Sized {
    /// Writes exactly `size` bytes of `file`.
    fn write_file(&mut self, file: File, size: u64) -> io::Result<()> {
        transfer(&mut read_buffered(file, size), self, size)
    }
}

impl Output for Vec<u8> {}
impl Output for BufWriter<File> {}

/// Writes the changes in `view` as one layer, or refuses if that could not be unpacked again.
/// Equal changes give equal bytes.
pub fn pack(view: &View, output: &mut impl Output) -> Result<()> {
    let mut packer = Packer {
        output,
        skip: &view.skip,
        device: None,
        linked: HashMap::new(),
        linked_bytes: 0,
        extent: Extent::default(),
    };
    packer.directory(Path::new(""), &view.changes, &view.base)?;
    tar::write_end(output).context("cannot finish the layer")
}

/// Writes the file or tree at `path`, as `.`, without the mounts below it.
pub fn export(path: &Path, output: &mut impl Output) -> Result<()> {
    let failure = || format!("cannot read `{}`", path.display());
    let path = path.canonicalize().with_context(failure)?;
    let parent = File::open(path.parent().unwrap_or(&path)).with_context(failure)?;
    let name = path.file_name().unwrap_or(".".as_ref());
    let device = Some(fs::stat(&path).with_context(failure)?.st_dev);
    let below = |runtime| Some(Path::new("/").join(runtime).strip_prefix(&path).ok()?.to_owned());
    let skip: Vec<PathBuf> = RUNTIME_PATHS.into_iter().filter_map(below).collect();
    let mut packer = Packer {
        output,
        skip: &skip,
        device,
        linked: HashMap::new(),
        linked_bytes: 0,
        extent: Extent::default(),
    };
    packer.entry(Path::new(""), name, &Stack::new([parent.into()]), &Stack::default())?;
    tar::write_end(output).context("cannot finish the archive")
}

/// An entry as a member, and its content. Sockets and devices have no place in a layer.
pub(crate) fn describe(
    path: &Path,
    found: &Found<'_>,
) -> io::Result<Option<(Member, Option<File>)>> {
    let (kind, file) = match found.kind() {
        FileType::RegularFile => (Kind::File(found.stat.st_size as u64), Some(found.open()?)),
        FileType::Directory => (Kind::Directory, Some(found.open()?)),
        FileType::Symlink => (Kind::Symlink(found.target()?), None),
        FileType::Fifo => (Kind::Fifo, None),
        _ => return Ok(None),
    };
    let stat = &found.stat;
    let member = Member {
        path: path.into(),
        kind,
        mode: stat.st_mode & 0o7777,
        uid: stat.st_uid,
        gid: stat.st_gid,
        modified: Duration::new(stat.st_mtime.max(0) as u64, stat.st_mtime_nsec as u32),
        xattrs: file.as_ref().map(xattrs).transpose()?.unwrap_or_default(),
    };
    Ok(Some((member, file)))
}

fn xattrs(file: &File) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let (mut buffer, mut xattrs) = ([MaybeUninit::uninit(); MAX_XATTR], Vec::new());
    let names = match fs::flistxattr(file, &mut buffer) {
        Err(Errno::NOTSUP) => Vec::new(),
        listed => listed?.0.to_vec(),
    };
    for name in names.split(|byte| *byte == 0).filter(|name| is_carried(name)) {
        match fs::fgetxattr(file, name, &mut buffer) {
            // A capability for the root of another namespace, which means nothing here.
            Err(Errno::OVERFLOW) => {}
            value => xattrs.push((name.to_vec(), value?.0.to_vec())),
        }
    }
    if xattrs.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > MAX_XATTRS {
        return Err(too_much("512 KiB of extended attributes on one file").into());
    }
    xattrs.sort();
    Ok(xattrs)
}

struct Packer<'a, W> {
    output: &'a mut W,
    skip: &'a [PathBuf],
    /// The filesystem to stay on.
    device: Option<Dev>,
    /// The first name of each file that has several.
    linked: HashMap<(Dev, u64), PathBuf>,
    linked_bytes: usize,
    extent: Extent,
}

impl<W: Output> Packer<'_, W> {
    fn directory(&mut self, path: &Path, changes: &Stack, base: &Stack) -> Result<()> {
        for name in changes.names().with_context(cannot("read", path))? {
            let path = path.join(&name);
            if !self.skip.contains(&path) {
                check_name(&path, &name)?;
                self.entry(&path, &name, changes, base)?;
            }
        }
        Ok(())
    }

    fn entry(&mut self, path: &Path, name: &OsStr, changes: &Stack, base: &Stack) -> Result<()> {
        let mut write = || -> io::Result<Option<(Stack, Stack)>> {
            let Some(found) = changes.topmost(name)? else { return Ok(None) };
            if found.is_absence()? {
                // One that hides nothing would show up in listings as a broken entry.
                if base.get(name)?.is_some() {
                    let whiteout = [WHITEOUT, name.as_bytes()].concat();
                    self.marker(path.with_file_name(OsStr::from_bytes(&whiteout)))?;
                }
                return Ok(None);
            }
            if !found.kind().is_dir() {
                return self.member(path, &found).map(|()| None);
            }
            if self.device.is_some_and(|device| device != found.stat.st_dev) {
                return Ok(None);
            }
            self.member(path, &found)?;
            let ((changes, is_opaque), (base, _)) = (changes.enter(name)?, base.enter(name)?);
            if is_opaque && !base.is_empty() {
                self.marker(path.join(OPAQUE_MEMBER))?;
                return Ok(Some((changes, Stack::default())));
            }
            Ok(Some((changes, base)))
        };
        match write().with_context(cannot("read", path))? {
            Some((changes, base)) => self.directory(path, &changes, &base),
            None => Ok(()),
        }
    }

    fn marker(&mut self, path: PathBuf) -> io::Result<()> {
        let member = Member::new(path, Kind::File(0), 0);
        self.extent.add(&member)?;
        tar::write_header(self.output, &member)
    }

    fn member(&mut self, path: &Path, found: &Found<'_>) -> io::Result<()> {
        let Some((mut member, file)) = describe(path, found)? else { return Ok(()) };
        if found.stat.st_nlink > 1 && member.kind != Kind::Directory {
            let identity = (found.stat.st_dev, found.stat.st_ino);
            let first = self.linked.entry(identity).or_insert_with(|| path.into());
            if first != path {
                member.kind = Kind::HardLink(first.clone());
            } else {
                self.linked_bytes += path.as_os_str().len() + size_of::<((Dev, u64), PathBuf)>();
            }
            if self.linked_bytes > MAX_LINKED {
                return Err(too_much("128 MiB of names of hard-linked files").into());
            }
        }
        self.extent.add(&member)?;
        tar::write_header(self.output, &member)?;
        let (Kind::File(size), Some(file)) = (member.kind, file) else { return Ok(()) };
        self.output.write_file(file, size)?;
        tar::write_padding(self.output, size)
    }
}

/// Refuses what would not come back as it is.
fn check_name(path: &Path, name: &OsStr) -> Result<()> {
    if path.iter().count() > MAX_DEPTH {
        return Err(too_deep());
    }
    let refuse = |kind, cause| {
        Err(Error::new(kind, cannot("save", path)())
            .with_cause(cause)
            .with_hint("rename or remove it"))
    };
    match name.as_bytes().starts_with(WHITEOUT) {
        true => refuse(
            ErrorKind::InvalidInput,
            "in a layer, a name that starts with `.wh.` means a deletion",
        ),
        false if path.as_os_str().len() > MAX_PATH => {
            refuse(ErrorKind::LimitReached, "its path is too long")
        }
        false => Ok(()),
    }
}

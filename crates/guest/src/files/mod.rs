//! File operations. Each runs in a child of its own, as the sandbox's user and under its limits,
//! with its data on standard input and output.

mod watch;
mod write;

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, BufReader, BufWriter, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use pinfold_core::{Context, Error, FileInfo, FileKind, Result};
use pinfold_tree::{ArchiveWriter, BUFFER, Extractor, read_archive, walk};
use pinfold_wire::{FileOp, record};
use rustix::stdio;

fn cannot(verb: &str, path: &Path) -> impl Fn() -> String {
    move || format!("cannot {verb} `{}`", path.display())
}

/// Standard files without the line buffering of `std`.
fn raw(fd: BorrowedFd<'_>) -> Result<File> {
    fd.try_clone_to_owned().map(File::from).context("cannot open a standard file")
}

pub(crate) fn perform(op: &FileOp, report: &UnixStream) -> Result<()> {
    let output = || raw(stdio::stdout()).map(|file| BufWriter::with_capacity(BUFFER, file));
    let input = || raw(stdio::stdin()).map(|file| BufReader::with_capacity(BUFFER, file));
    match op {
        FileOp::Stat(path) => {
            stat(path.as_ref(), output()?).with_context(cannot("read", path.as_ref()))
        }
        FileOp::List(path) => {
            list(path.as_ref(), output()?).with_context(cannot("list", path.as_ref()))
        }
        FileOp::MakeDir(path) => {
            fs::create_dir_all(path).with_context(cannot("make", path.as_ref()))
        }
        FileOp::Rename(from, to) => rename(from.as_ref(), to.as_ref()),
        FileOp::Copy(from, to) => copy(from.as_ref(), to.as_ref()),
        FileOp::Remove(path, recursive) => remove(path.as_ref(), *recursive),
        FileOp::Read(path) => {
            read(path.as_ref(), output()?).with_context(cannot("read", path.as_ref()))
        }
        FileOp::Write(path) => write::write(path.as_ref(), input()?, report)
            .with_context(cannot("write", path.as_ref())),
        FileOp::ReadTree(path) => walk(path.as_ref(), &mut ArchiveWriter(output()?)),
        FileOp::WriteTree(path) => {
            read_archive(&mut input()?, &mut Extractor::new(&prepare(path.as_ref())?)?)
        }
        FileOp::Watch(path, recursive) => watch::watch(path.as_ref(), *recursive, output()?)
            .with_context(cannot("watch", path.as_ref())),
    }
}

/// Makes the parents of `path`, and returns where opening it would lead.
fn prepare(path: &Path) -> Result<PathBuf> {
    let mut target = path.to_owned();
    // A link may dangle, which `canonicalize` refuses. The kernel too gives up after 40.
    for _ in 0..40 {
        let parent = target.parent().unwrap_or(Path::new(""));
        match fs::read_link(&target) {
            Ok(link) => target = parent.join(link),
            Err(_) => {
                return fs::create_dir_all(parent)
                    .map(|()| target.clone())
                    .with_context(cannot("write", path));
            }
        }
    }
    Err(rustix::io::Errno::LOOP).with_context(cannot("write", path))
}

fn describe(path: &Path, name: &OsStr, metadata: &Metadata) -> FileInfo {
    let kind = match metadata.file_type() {
        kind if kind.is_file() => FileKind::File,
        kind if kind.is_dir() => FileKind::Directory,
        kind if kind.is_symlink() => FileKind::Symlink,
        _ => FileKind::Other,
    };
    FileInfo {
        name: name.into(),
        kind,
        size: metadata.len(),
        mode: metadata.mode() & 0o7777,
        uid: metadata.uid(),
        gid: metadata.gid(),
        modified_ms: metadata
            .mtime()
            .saturating_mul(1000)
            .saturating_add(metadata.mtime_nsec() / 1_000_000),
        target: metadata.is_symlink().then(|| fs::read_link(path).ok()).flatten().map(Into::into),
    }
}

fn stat(path: &Path, mut output: impl Write) -> io::Result<()> {
    let name = path.file_name().unwrap_or(path.as_os_str());
    record::write(&mut output, &describe(path, name, &fs::symlink_metadata(path)?))?;
    output.flush()
}

fn list(path: &Path, mut output: impl Write) -> io::Result<()> {
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        match entry.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            metadata => record::write(
                &mut output,
                &describe(&entry.path(), &entry.file_name(), &metadata?),
            )?,
        }
    }
    output.flush()
}

fn read(path: &Path, mut output: BufWriter<File>) -> io::Result<()> {
    let mut file = open_for_reading(path)?;
    io::copy(&mut file, &mut output)?;
    output.flush()
}

/// A named pipe with no writer would hold the host for ever; this way it reads as empty.
fn open_for_reading(path: &Path) -> io::Result<File> {
    use rustix::fs::{Mode, OFlags};
    let file =
        rustix::fs::open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY, Mode::empty())?;
    rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
    Ok(file.into())
}

fn remove(path: &Path, recursive: bool) -> Result<()> {
    let removed =
        fs::symlink_metadata(path).and_then(|metadata| match (metadata.is_dir(), recursive) {
            (false, _) => fs::remove_file(path),
            (true, false) => fs::remove_dir(path),
            (true, true) => fs::remove_dir_all(path),
        });
    removed.with_context(cannot("remove", path))
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    let source = fs::canonicalize(from).with_context(cannot("read", from))?;
    let target = std::path::absolute(prepare(to)?).with_context(cannot("write", to))?;
    let nearest = target.ancestors().find_map(|path| path.canonicalize().ok());
    if nearest.is_some_and(|nearest| nearest.starts_with(&source)) {
        return Err(Error::invalid(format!("cannot copy `{}` into itself", from.display())));
    }
    walk(from, &mut Extractor::new(&target)?)
}

fn rename(from: &Path, to: &Path) -> Result<()> {
    let failure = || format!("cannot move `{}` to `{}`", from.display(), to.display());
    fs::symlink_metadata(from)
        .and(fs::create_dir_all(to.parent().unwrap_or(to)))
        .with_context(failure)?;
    match fs::rename(from, to) {
        // Across mounts, and for any directory that came with the image.
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {}
        renamed => return renamed.with_context(failure),
    }
    if fs::read_dir(to).is_ok_and(|mut entries| entries.next().is_some()) && !to.is_symlink() {
        return Err(rustix::io::Errno::NOTEMPTY).with_context(failure);
    }
    if to.is_symlink() || from.is_symlink() && to.is_file() {
        fs::remove_file(to).with_context(failure)?;
    }
    match fs::read_link(from) {
        Ok(target) => std::os::unix::fs::symlink(target, to).with_context(failure)?,
        Err(_) => copy(from, to)?,
    }
    remove(from, true)
}

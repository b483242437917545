//! File operations. Each runs in a child of its own, as the sandbox's user and under its limits,
//! with its data on standard input and output.

mod send;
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
use rustix::fs::{Access, Mode, OFlags};
use rustix::io::Errno;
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
        FileOp::ReadTree(path) => walk(path.as_ref(), &mut send::Archive(ArchiveWriter(output()?))),
        FileOp::WriteTree(path) => {
            read_archive(&mut input()?, &mut Extractor::new(&prepare(path.as_ref())?)?)
        }
        FileOp::Export(path) => pinfold_layer::export(path.as_ref(), &mut output()?),
        FileOp::Import(path, how) => pinfold_layer::import(&mut input()?, path.as_ref(), *how),
        FileOp::Watch(path, recursive) => watch::watch(path.as_ref(), *recursive, output()?)
            .with_context(cannot("watch", path.as_ref())),
    }
}

fn make_parent(dir: &Path) -> io::Result<()> {
    fs::create_dir_all(dir).map_err(|error| match error.kind() {
        io::ErrorKind::AlreadyExists => Errno::NOTDIR.into(),
        _ => error,
    })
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
                return make_parent(parent)
                    .map(|()| target.clone())
                    .with_context(cannot("write", path));
            }
        }
    }
    Err(Errno::LOOP).with_context(cannot("write", path))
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
    send::send(&open_now(path, OFlags::RDONLY)?, &mut output, u64::MAX)?;
    output.flush()
}

/// A named pipe with nobody at its other end would hold the host for ever. This way it reads as
/// empty, and cannot be written.
fn open_now(path: &Path, access: OFlags) -> io::Result<File> {
    let file = rustix::fs::open(path, access | OFlags::NONBLOCK | OFlags::NOCTTY, Mode::empty())?;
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

/// Whether `path`, which need not exist, leads to `source` or below it.
fn is_within(path: &Path, source: &Path) -> bool {
    let path = Path::new(".").join(path);
    let nearest = path.ancestors().find_map(|path| path.canonicalize().ok());
    nearest.is_some_and(|nearest| nearest.starts_with(source))
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    let source = fs::canonicalize(from).with_context(cannot("read", from))?;
    // Checked before any parent is made, and again once a dangling link has been followed.
    let outside = |path: &Path| match is_within(path, &source) {
        true => Err(Error::invalid(format!("cannot copy `{}` into itself", from.display()))),
        false => Ok(()),
    };
    outside(to)?;
    let target = prepare(to)?;
    outside(&target)?;
    walk(from, &mut Extractor::new(&target)?)
}

fn rename(from: &Path, to: &Path) -> Result<()> {
    let failure = || format!("cannot move `{}` to `{}`", from.display(), to.display());
    let source = fs::symlink_metadata(from).with_context(failure)?;
    let parent = to.parent().unwrap_or(to);
    if source.is_dir() && from.canonicalize().is_ok_and(|from| is_within(parent, &from)) {
        return Err(Error::invalid(format!("cannot move `{}` into itself", from.display())));
    }
    make_parent(parent).with_context(failure)?;
    match fs::rename(from, to) {
        // Across mounts, and for any directory that came with the image.
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {}
        renamed => return renamed.with_context(failure),
    }
    check_move(from, &source, to).with_context(failure)?;
    if to.is_symlink() || source.is_symlink() && to.is_file() {
        fs::remove_file(to).with_context(failure)?;
    }
    match fs::read_link(from) {
        Ok(target) => std::os::unix::fs::symlink(target, to).with_context(failure)?,
        Err(_) => copy(from, to)?,
    }
    remove(from, true)
}

/// Refuses what the kernel would have, and what a copy would leave out, before anything changes.
fn check_move(from: &Path, source: &Metadata, to: &Path) -> io::Result<()> {
    rustix::fs::access(Path::new(".").join(from.parent().unwrap_or(from)), Access::WRITE_OK)?;
    match (source.is_dir(), fs::symlink_metadata(to).map(|target| target.is_dir())) {
        (false, Ok(true)) => return Err(Errno::ISDIR.into()),
        (true, Ok(false)) => return Err(Errno::NOTDIR.into()),
        (true, Ok(true)) if fs::read_dir(to)?.next().is_some() => {
            return Err(Errno::NOTEMPTY.into());
        }
        _ => {}
    }
    let mut pending = Vec::from_iter(source.is_dir().then(|| from.to_owned()));
    while let Some(dir) = pending.pop() {
        for entry in fs::read_dir(dir)? {
            let (path, kind) = entry.and_then(|entry| Ok((entry.path(), entry.file_type()?)))?;
            if kind.is_dir() {
                pending.push(path);
            } else if !kind.is_file() && !kind.is_symlink() {
                let cause = format!("`{}` is a special file, and cannot be copied", path.display());
                return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
            }
        }
    }
    Ok(())
}

//! Writing one file so that it is replaced whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, fchown};
use std::os::unix::net::UnixStream;
use std::path::Path;

use pinfold_tree::Staged;
use rustix::fs::{Access, Mode, OFlags};
use rustix::io::Errno;
use rustix::pipe::{SpliceFlags, splice};

pub(super) fn write(
    path: &Path,
    mut input: BufReader<File>,
    mut report: &UnixStream,
) -> io::Result<()> {
    let old = fs::metadata(path).ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return io::copy(&mut input, &mut super::open_now(path, OFlags::WRONLY)?).map(drop);
    }
    if old.is_some() {
        // A rename would get past the old file's permissions.
        rustix::fs::access(path, Access::WRITE_OK)?;
    }
    if path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        return Err(Errno::ISDIR.into());
    }
    let target = super::prepare(path)?;
    let (Some(parent), Some(name)) = (target.parent(), target.file_name()) else {
        return Err(Errno::NOENT.into());
    };
    let parent = rustix::fs::open(
        Path::new(".").join(parent),
        OFlags::PATH | OFlags::DIRECTORY,
        Mode::empty(),
    )?;
    let mode = old.as_ref().map_or(0o666, |old| old.mode() & 0o777);
    let mut staged = Staged::new(parent.as_fd(), Mode::from_raw_mode(mode))?;
    // This saves a copy, and seccomp allows it only with an offset. A real fault shows below too.
    let (mut offset, flags) = (0, SpliceFlags::empty());
    while let Ok(1..) =
        splice(input.get_ref(), None, &*staged.file(), Some(&mut offset), 1 << 30, flags)
    {}
    staged.file().seek(SeekFrom::Start(offset))?;
    io::copy(&mut input, staged.file())?;
    // The guest sends this byte only if the host said that the input was complete.
    report.read_exact(&mut [0])?;

    if let Some(old) = old {
        // Only root may keep another user's ownership; anyone else gets the file, as with an editor.
        let _ = fchown(&*staged.file(), Some(old.uid()), Some(old.gid()));
        rustix::fs::fchmod(&*staged.file(), Mode::from_raw_mode(mode))?;
    }
    staged.commit(name)
}

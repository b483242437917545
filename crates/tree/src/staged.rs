use std::ffi::OsStr;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Seek};
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

/// A file that takes its name only when it is complete. Dropped before that, it leaves nothing.
pub struct Staged<'a> {
    dir: BorrowedFd<'a>,
    file: File,
    /// Its name meanwhile. Where it needs none, not even SIGKILL leaves anything behind.
    temporary: Option<String>,
}

/// A name that nothing else in a directory has.
pub(crate) fn temporary_name() -> String {
    format!(".pinfold-{:016x}", RandomState::new().hash_one(std::process::id()))
}

impl<'a> Staged<'a> {
    /// Starts a file in `dir`, with `mode` less the umask.
    pub fn new(dir: BorrowedFd<'a>, mode: Mode) -> io::Result<Self> {
        let flags = OFlags::RDWR | OFlags::CLOEXEC;
        #[cfg(target_os = "linux")]
        if let Ok(file) = fs::openat(dir, ".", flags | OFlags::TMPFILE, mode) {
            return Ok(Self { dir, file: file.into(), temporary: None });
        }
        let name = temporary_name();
        let file = fs::openat(dir, &name, flags | OFlags::CREATE | OFlags::EXCL, mode)?.into();
        Ok(Self { dir, file, temporary: Some(name) })
    }

    /// The file, to fill in.
    pub fn file(&mut self) -> &mut File {
        &mut self.file
    }

    /// Gives the file its name, in place of any file or link that has it.
    pub fn commit(&mut self, name: &OsStr) -> io::Result<()> {
        let temporary = match &self.temporary {
            Some(temporary) => temporary,
            None => {
                let own = format!("/proc/self/fd/{}", self.file.as_raw_fd());
                let link = |name: &OsStr| {
                    fs::linkat(fs::CWD, &own, self.dir, name, AtFlags::SYMLINK_FOLLOW)
                };
                match link(name) {
                    Err(Errno::EXIST) => {}
                    linked => return Ok(linked?),
                }
                let temporary = temporary_name();
                link(temporary.as_ref())?;
                self.temporary.insert(temporary)
            }
        };
        let old = fs::statat(self.dir, name, AtFlags::SYMLINK_NOFOLLOW)
            .map(|old| FileType::from_raw_mode(old.st_mode));
        if matches!(
            old,
            Ok(FileType::CharacterDevice
                | FileType::BlockDevice
                | FileType::Fifo
                | FileType::Socket)
        ) {
            return Err(io::Error::new(
                io::ErrorKind::AlreadyExists,
                "a special file is in the way",
            ));
        }
        match fs::renameat(self.dir, temporary, self.dir, name) {
            // A file that is itself a mount cannot be replaced, only rewritten.
            Err(Errno::BUSY) => {
                let flags = OFlags::WRONLY | OFlags::TRUNC | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                let mut mounted = File::from(fs::openat(self.dir, name, flags, Mode::empty())?);
                self.file.rewind()?;
                io::copy(&mut self.file, &mut mounted).map(drop)
            }
            renamed => Ok(renamed.map(|()| self.temporary = None)?),
        }
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        if let Some(name) = &self.temporary {
            let _ = fs::unlinkat(self.dir, name, AtFlags::empty());
        }
    }
}

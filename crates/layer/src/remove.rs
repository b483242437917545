//! Removing a tree that a workload made, however deep it goes.

use std::ffi::{CString, OsStr};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RawDir, SeekFrom};
use rustix::io::Errno;

const DIRECTORY: OFlags =
    OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// A directory above the current one.
struct Parent {
    inode: u64,
    /// The name in it that we went down by, and those that are still to be visited.
    entered: CString,
    pending: Vec<CString>,
}

/// Removes all that is in `dir`, except the entry `spare`. It follows no link, and holds one
/// descriptor and no stack frame for any depth.
pub fn empty(mut dir: OwnedFd, spare: Option<&str>) -> io::Result<()> {
    let mut parents: Vec<Parent> = Vec::new();
    let mut pending = remove_files(&dir, spare)?;
    loop {
        if let Some(entered) = pending.pop() {
            if fs::unlinkat(&dir, &entered, AtFlags::REMOVEDIR).is_ok() {
                continue;
            }
            let inode = fs::fstat(&dir)?.st_ino;
            dir = fs::openat(&dir, &entered, DIRECTORY, Mode::empty())?;
            parents.push(Parent { inode, entered, pending });
            pending = remove_files(&dir, None)?;
        } else if let Some(parent) = parents.pop() {
            dir = fs::openat(&dir, "..", DIRECTORY, Mode::empty())?;
            if fs::fstat(&dir)?.st_ino != parent.inode {
                return Err(io::Error::other("a directory moved while it was being removed"));
            }
            fs::unlinkat(&dir, &parent.entered, AtFlags::REMOVEDIR)?;
            pending = parent.pending;
        } else {
            return Ok(());
        }
    }
}

/// Removes the file or tree `name`, if there is one.
pub fn entry(dir: BorrowedFd<'_>, name: &OsStr) -> io::Result<()> {
    match fs::unlinkat(dir, name, AtFlags::empty()) {
        Err(Errno::NOENT) => Ok(()),
        Err(Errno::ISDIR) => {
            empty(fs::openat(dir, name, DIRECTORY, Mode::empty())?, None)?;
            Ok(fs::unlinkat(dir, name, AtFlags::REMOVEDIR)?)
        }
        removed => Ok(removed?),
    }
}

/// Returns the directories, which it leaves.
fn remove_files(dir: &OwnedFd, spare: Option<&str>) -> io::Result<Vec<CString>> {
    fs::seek(dir, SeekFrom::Start(0))?;
    let mut buffer = [MaybeUninit::uninit(); 8 << 10];
    let (mut entries, mut directories) = (RawDir::new(dir, &mut buffer), Vec::new());
    while let Some(entry) = entries.next().transpose()? {
        let name = entry.file_name();
        if [".", ".."].into_iter().chain(spare).any(|kept| kept.as_bytes() == name.to_bytes()) {
            continue;
        }
        let removed = match entry.file_type() {
            FileType::Directory => Err(Errno::ISDIR),
            _ => fs::unlinkat(dir, name, AtFlags::empty()),
        };
        match removed {
            Err(Errno::ISDIR) => directories.push(name.to_owned()),
            Err(Errno::NOENT) => {}
            removed => removed?,
        }
    }
    Ok(directories)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tree_deeper_than_any_path_goes_and_links_are_not_followed() {
        let (scratch, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        std::fs::write(outside.path().join("precious"), "").unwrap();
        std::fs::write(scratch.path().join("spared"), "").unwrap();
        let open = || fs::open(scratch.path(), DIRECTORY, Mode::empty()).unwrap();
        let mut dir = open();
        for _ in 0..3000 {
            fs::mkdirat(&dir, "deep", Mode::RWXU).unwrap();
            fs::symlinkat(outside.path(), &dir, "link").unwrap();
            dir = fs::openat(&dir, "deep", DIRECTORY, Mode::empty()).unwrap();
        }
        drop(dir);
        empty(open(), Some("spared")).unwrap();
        assert_eq!(std::fs::read_dir(scratch.path()).unwrap().count(), 1);
        assert!(outside.path().join("precious").exists());
    }
}

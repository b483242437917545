//! The changes to a `cow` mount that a fork takes over with its parent's memory.

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, XattrFlags};

/// Marks the files that stand for one of the host's, as overlayfs does when it copies one up.
/// Without that, `apply` would take them for new, and miss that the user has deleted theirs.
pub(super) fn mark_edits(lower: &OwnedFd, upper: &OwnedFd) -> io::Result<()> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    for entry in Dir::read_from(upper)? {
        let entry = entry?;
        let name = entry.file_name();
        let kind = |dir| {
            let found = fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
            Some(FileType::from_raw_mode(found.st_mode))
        };
        let open = |dir| fs::openat(dir, name, flags, Mode::empty());
        match kind(lower).filter(|it| kind(upper) == Some(*it) && name != c"." && name != c"..") {
            Some(FileType::RegularFile) => {
                fs::fsetxattr(open(upper)?, "user.overlay.origin", &[], XattrFlags::empty())?;
            }
            Some(FileType::Directory) => {
                let below = open(upper)?;
                let is_opaque = fs::fgetxattr(&below, "user.overlay.opaque", &mut [0u8; 0]).is_ok();
                if let (Ok(lower), false) = (open(lower), is_opaque) {
                    mark_edits(&lower, &below)?;
                }
            }
            _ => {}
        }
    }
    Ok(())
}

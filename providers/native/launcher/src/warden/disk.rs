//! A sandbox's own filesystem, for a hard limit on what it stores.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::Command;

use pinfold_core::units::format_size;
use pinfold_core::{Context, Error, ErrorKind, Result};
use pinfold_native_plan::Disk;
use rustix::fs::{self, FallocateFlags, Mode, OFlags};
use rustix::mount::MountAttrFlags;

use crate::init::mounts::new_filesystem;
use crate::sys;

pub(super) const IMAGE: &str = "disk.img";

/// Returns the filesystem as a mount that is attached nowhere, and so ends with its last user.
/// A `new` one is made first, if that leaves the host the reserve given with it.
pub(crate) fn mount(dir: BorrowedFd<'_>, new: Option<(&Disk, u64)>) -> Result<OwnedFd> {
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::CLOEXEC;
    let image = fs::openat(dir, IMAGE, flags, Mode::RUSR | Mode::WUSR)
        .context("cannot open the sandbox's disk")?;
    // Two mounts of one image would corrupt it, and the loop device keeps this lock until the
    // last one is gone.
    fs::flock(&image, fs::FlockOperation::LockExclusive)
        .context("cannot lock the sandbox's disk")?;
    new.map_or(Ok(()), |(disk, reserve)| format(&image, disk, reserve))?;
    let (path, _held_until_mounted) = attach(&image).context("cannot get a loop device")?;
    // Initialising inode tables would punch holes in the space that we reserved.
    let options = [("source", path.as_str()), ("noinit_itable", "")];
    new_filesystem("ext4", &options, MountAttrFlags::empty())
        .context("cannot mount the sandbox's disk")
}

fn format(image: &OwnedFd, disk: &Disk, reserve: u64) -> Result<()> {
    let failure = || format!("cannot make a disk of {}", format_size(disk.size));
    let host = fs::fstatvfs(image).with_context(failure)?;
    let room = (host.f_bavail * host.f_frsize).saturating_sub(reserve);
    if disk.size > room {
        let cause = format!("the host has {} to spare", format_size(room));
        return Err(Error::new(ErrorKind::LimitReached, failure()).with_cause(cause));
    }
    // Reserved in full: a write that the host could not store would damage the filesystem.
    fs::fallocate(image, FallocateFlags::empty(), 0, disk.size).with_context(failure)?;
    let mut mkfs = Command::new(&disk.mkfs);
    mkfs.args([
        "-q",
        "-F",
        "-m0",
        "-b4096",
        "-Enodiscard,lazy_itable_init,lazy_journal_init",
        "/proc/self/fd/0",
    ]);
    let output =
        image.try_clone().and_then(|image| mkfs.stdin(image).output()).with_context(failure)?;
    match output.status.success() {
        true => Ok(()),
        false => Err(Error::new(ErrorKind::Io, failure())
            .with_cause(String::from_utf8_lossy(&output.stderr).trim())),
    }
}

fn attach(image: &OwnedFd) -> io::Result<(String, File)> {
    let control = File::open("/dev/loop-control")?;
    loop {
        let path = format!("/dev/loop{}", sys::free_loop(control.as_fd())?);
        let device = File::options().read(true).write(true).open(&path)?;
        match sys::bind_loop(device.as_fd(), image.as_fd()) {
            // Another process took it first.
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
            bound => return bound.map(|()| (path, device)),
        }
    }
}

//! Mounts as descriptors: made apart from any tree, then put in place.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{self, CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags,
};

use crate::sys::restrict_mounts;

pub(crate) const INERT: MountAttrFlags =
    MountAttrFlags::MOUNT_ATTR_NOSUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);
pub(super) const READ_ONLY: MountAttrFlags = INERT.union(MountAttrFlags::MOUNT_ATTR_RDONLY);

/// The longest value that `fsconfig` takes.
const MAX_OPTION: usize = 255;

const DEVPTS_MAGIC: fs::FsWord = 0x1cd1;

/// Opens a host path. It was canonical when the client saw it, so a link in it is one that another
/// sandbox has put there since.
pub(crate) fn open_source(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    Ok(fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

/// A copy of the mount at a host path, and with `recursive` of those below it.
pub(crate) fn clone_tree(path: &Path, recursive: bool) -> io::Result<OwnedFd> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    flags.set(OpenTreeFlags::AT_RECURSIVE, recursive);
    Ok(mount::open_tree(open_source(path)?, "", flags | OpenTreeFlags::AT_EMPTY_PATH)?)
}

/// A new filesystem. An option with an empty value is a flag.
pub(crate) fn new_filesystem(
    kind: &str,
    options: &[(&str, &str)],
    flags: MountAttrFlags,
) -> io::Result<OwnedFd> {
    let context = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in options {
        match *value {
            "" => mount::fsconfig_set_flag(&context, *key)?,
            value => mount::fsconfig_set_string(&context, *key, value)?,
        }
    }
    mount::fsconfig_create(&context)?;
    Ok(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?)
}

/// An overlay of `lowers`, the topmost first. Without `durable` it never syncs, not even when it is
/// unmounted, where it would otherwise wait for all that anyone has written to the host's disk.
pub(super) fn overlay(
    lowers: &[BorrowedFd<'_>],
    [upper, work]: &[OwnedFd; 2],
    durable: bool,
    flags: MountAttrFlags,
) -> io::Result<OwnedFd> {
    // These paths need no quoting, and tell the workload nothing about the host's.
    let name = |fd: BorrowedFd<'_>| format!("/proc/self/fd/{}", fd.as_raw_fd());
    let spot = lowers.first().map(|top| format!("{}/proc", name(*top))).unwrap_or_default();
    let lowers = lowers.iter().copied().map(name).collect::<Vec<_>>().join(":");
    let (upper, work) = (name(upper.as_fd()), name(work.as_fd()));
    let options = [
        ("source", "overlay"),
        ("lowerdir", &lowers),
        ("upperdir", &upper),
        ("workdir", &work),
        ("userxattr", ""),
        ("volatile", ""),
    ];
    let options = &options[..options.len() - usize::from(durable)];
    if lowers.len() <= MAX_OPTION {
        return new_filesystem("overlay", options, flags);
    }
    // The old call takes a page of options, but needs a place. So many layers are an image's, with
    // the scaffold on top.
    let words = options[1..].iter().map(|(key, value)| {
        if value.is_empty() { key.to_string() } else { format!("{key}={value}") }
    });
    let data = std::ffi::CString::new(words.collect::<Vec<_>>().join(","))?;
    mount::mount("overlay", &spot, "overlay", mount::MountFlags::empty(), &*data)?;
    let copy = copy_of(&open_place(&spot)?)?;
    restrict_mounts(copy.as_fd(), flags, None)?;
    mount::unmount(&spot, mount::UnmountFlags::DETACH)?;
    Ok(copy)
}

/// Puts `tree` at `path` under `dir`, or on `dir` itself for an empty path.
pub(crate) fn attach(tree: impl AsFd, dir: impl AsFd, path: &str) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(mount::move_mount(tree, "", dir, path, flags)?)
}

/// Shows `source`, with the mounts below it, at `target`. Where paths are safe to use, this takes
/// half the time of a copy and an [`attach`].
pub(crate) fn bind(source: impl AsRef<Path>, target: &str) -> io::Result<()> {
    Ok(mount::mount_bind_recursive(source.as_ref(), target)?)
}

pub(crate) fn bind_read_only(source: impl AsRef<Path>, target: &str) -> io::Result<()> {
    bind(source, target)?;
    restrict_mounts(open_place(target)?.as_fd(), READ_ONLY, None)
}

pub(crate) fn open_place(path: impl rustix::path::Arg) -> io::Result<OwnedFd> {
    Ok(fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

/// A copy of the mounts at and below `place`.
pub(super) fn copy_of(place: &OwnedFd) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    Ok(mount::open_tree(
        place,
        "",
        flags | OpenTreeFlags::AT_EMPTY_PATH | OpenTreeFlags::AT_RECURSIVE,
    )?)
}

/// Opens `path` as the sandbox would see it. The links on the way may be the workload's.
pub(crate) fn resolve(root: impl AsFd, path: &Path) -> rustix::io::Result<OwnedFd> {
    let confined = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    loop {
        match fs::openat2(&root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), confined) {
            // Any mount or rename on the machine makes the kernel doubt a `..`.
            Err(Errno::AGAIN) => {}
            opened => return opened,
        }
    }
}

/// Finds the place for a mount at `path`, or makes it if that is on one of the `private` devices.
pub(super) fn mount_point(
    root: BorrowedFd<'_>,
    path: &Path,
    is_dir: bool,
    private: &[fs::Dev],
) -> io::Result<OwnedFd> {
    let (mut place, mut walked) = (resolve(root, Path::new("/"))?, PathBuf::new());
    let mut names =
        path.components().filter(|part| matches!(part, Component::Normal(_))).peekable();
    while let Some(name) = names.next() {
        walked.push(name);
        if matches!(resolve(root, &walked), Err(Errno::NOENT)) {
            // Anywhere but in a layer of our own, this would leave something on the host.
            if !private.contains(&fs::fstat(&place)?.st_dev) {
                return Err(io::Error::new(
                    io::ErrorKind::NotFound,
                    "it is missing, and lies inside another mount",
                ));
            }
            let (name, is_last) = (name.as_os_str(), names.peek().is_none());
            match is_dir || !is_last {
                true => fs::mkdirat(&place, name, Mode::from_raw_mode(0o755))?,
                false => fs::mknodat(&place, name, fs::FileType::RegularFile, Mode::RUSR, 0)?,
            }
            if is_last {
                let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                let made = fs::openat(&place, name, flags, Mode::empty())?;
                // Unmarked, it merely shows in a snapshot.
                let _ =
                    fs::fsetxattr(made, pinfold_layer::MOUNT_POINT, b"y", fs::XattrFlags::empty());
            }
        }
        place = resolve(root, &walked)?;
    }
    // The guest relies on these being what the kernel made.
    let identity = |fd: &OwnedFd| fs::fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
    let vital =
        [identity(&resolve(root, Path::new("/"))?)?, identity(&resolve(root, Path::new("/dev"))?)?];
    if vital.contains(&identity(&place)?)
        || [fs::PROC_SUPER_MAGIC, DEVPTS_MAGIC].contains(&fs::fstatfs(&place)?.f_type)
    {
        return Err(vital_place());
    }
    if is_directory(&place)? != is_dir {
        return Err(if is_dir { Errno::NOTDIR } else { Errno::ISDIR }.into());
    }
    Ok(place)
}

pub(super) fn vital_place() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, "the sandbox needs that place for itself")
}

pub(super) fn is_directory(file: impl AsFd) -> io::Result<bool> {
    Ok(fs::FileType::from_raw_mode(fs::fstat(file)?.st_mode).is_dir())
}

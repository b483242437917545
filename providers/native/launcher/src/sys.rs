//! The system calls that `rustix` does not wrap. This is the launcher's only `unsafe` code.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::io;
use std::mem::{MaybeUninit, size_of};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;

use pinfold_guest::sys::check;
use rustix::mount::MountAttrFlags;
use rustix::process::{Pid, WaitOptions, waitpid};

/// Undoes what the caller ignored, as `nohup` does, which every command would inherit.
pub(crate) fn reset_signals() {
    // The C library's wrapper would leave out the two that its own `posix_spawn` ignores.
    let default_action = [0u64; 4];
    for signal in 1..=64 {
        // SAFETY: all zeroes is the kernel's `sigaction` for the default, which runs none of our
        // code. Signals whose action is fixed fail.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &default_action, 0, 8) };
    }
}

pub(crate) fn set_filesystem_uid(uid: u32) {
    // SAFETY: setfsuid(2) has no preconditions.
    unsafe { libc::setfsuid(uid) };
}

/// Executes `program` with one argument and no variables, or returns why it could not.
pub(crate) fn execute(program: BorrowedFd<'_>, name: &CStr) -> io::Error {
    let argv = [name.as_ptr(), ptr::null()];
    let (fd, flags) = (program.as_raw_fd(), libc::AT_EMPTY_PATH);
    // SAFETY: both arrays end in null, and the strings outlive the call.
    unsafe {
        libc::syscall(
            libc::SYS_execveat,
            fd,
            c"".as_ptr(),
            argv.as_ptr(),
            argv[1..].as_ptr(),
            flags,
        )
    };
    io::Error::last_os_error()
}

/// Runs `work` in a child that shares our memory and descriptors but has credentials and
/// namespaces of its own, and waits for it. The caller must be its process's only thread.
pub(crate) fn in_child(mut work: &mut dyn FnMut()) -> io::Result<()> {
    extern "C" fn enter(work: *mut libc::c_void) -> libc::c_int {
        // SAFETY: this is the pointer made below, whose owner is suspended until we exit.
        unsafe { (*work.cast::<&mut dyn FnMut()>())() };
        0
    }
    // On our own stack, all of its pages would be touched and stay with the warden.
    let mut stack = Box::<[u128]>::new_uninit_slice(2048);
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES | libc::SIGCHLD;
    // SAFETY: CLONE_VFORK suspends our only thread, so the child alone uses our memory, its
    // thread-local part included. Its 32 KiB of stack are aligned, and ample for a few file calls.
    let child = check(unsafe {
        libc::clone(enter, stack.as_mut_ptr_range().end.cast(), flags, (&raw mut work).cast())
    })?;
    Ok(waitpid(Pid::from_raw(child), WaitOptions::empty()).map(drop)?)
}

/// Moves the caller into a new network namespace.
pub(crate) fn unshare_network() -> io::Result<()> {
    // SAFETY: this flag touches neither memory nor descriptors.
    check(unsafe { libc::unshare(libc::CLONE_NEWNET) }).map(drop)
}

/// Gives the calling thread a copy of its mount namespace.
pub(crate) fn unshare_mounts() -> io::Result<()> {
    // SAFETY: this flag touches neither memory nor descriptors.
    check(unsafe { libc::unshare(libc::CLONE_NEWNS) }).map(drop)
}

/// Brings up `lo` in the network namespace of `socket`.
pub(crate) fn raise_loopback(socket: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: all zeroes is a valid `ifreq`, which is what the request reads.
    unsafe {
        let mut request = MaybeUninit::<libc::ifreq>::zeroed().assume_init();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_RUNNING) as _;
        check(libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request)).map(drop)
    }
}

/// Sets `flags` on a tree of mounts and cuts it off from the host's. With `ids`, a user
/// namespace, the tree also shows its files' owners as that namespace maps them.
pub(crate) fn restrict_mounts(
    tree: BorrowedFd<'_>,
    flags: MountAttrFlags,
    ids: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: u64::from(flags.bits()) | ids.map_or(0, |_| libc::MOUNT_ATTR_IDMAP),
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: ids.map_or(0, |ids| ids.as_raw_fd() as u64),
    };
    set_mount_attributes(tree, libc::AT_RECURSIVE, &attributes)
}

/// Makes the topmost mount of `tree` writable.
pub(crate) fn allow_writes(tree: BorrowedFd<'_>) -> io::Result<()> {
    let attr_clr = libc::MOUNT_ATTR_RDONLY;
    set_mount_attributes(
        tree,
        0,
        &libc::mount_attr { attr_set: 0, attr_clr, propagation: 0, userns_fd: 0 },
    )
}

fn set_mount_attributes(
    tree: BorrowedFd<'_>,
    flags: i32,
    attributes: &libc::mount_attr,
) -> io::Result<()> {
    let (tree, flags, size) =
        (tree.as_raw_fd(), flags | libc::AT_EMPTY_PATH, size_of::<libc::mount_attr>());
    // SAFETY: `attributes` is valid for the size given, and the path is a C string.
    check(unsafe {
        libc::syscall(libc::SYS_mount_setattr, tree, c"".as_ptr(), flags, attributes, size)
    })
    .map(drop)
}

/// Installs a filter on the calling thread.
pub(crate) fn install_filter(program: &[libc::sock_filter]) -> io::Result<()> {
    set_filter(program, 0).map(drop)
}

/// Like [`install_filter`], and returns its listener.
pub(crate) fn install_filter_and_listen(program: &[libc::sock_filter]) -> io::Result<OwnedFd> {
    let listener = set_filter(program, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER)?;
    // SAFETY: with this flag the result is a descriptor that has no other owner.
    Ok(unsafe { OwnedFd::from_raw_fd(listener as _) })
}

fn set_filter(program: &[libc::sock_filter], flags: libc::c_ulong) -> io::Result<libc::c_long> {
    let len = program.len().try_into().map_err(io::Error::other)?;
    let program = libc::sock_fprog { len, filter: program.as_ptr().cast_mut() };
    // SAFETY: the kernel only reads the program.
    check(unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program)
    })
}

/// Mixes `seed` into the kernel's randomness, and has all later output depend on it.
pub(crate) fn reseed(random: BorrowedFd<'_>, seed: [u8; 32]) -> io::Result<()> {
    const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
    const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
    /// `struct rand_pool_info`: a count of bits, a count of bytes, and those.
    #[repr(C)]
    struct Entropy(i32, i32, [u8; 32]);
    // SAFETY: the first request reads the two counts and 32 bytes, and the second takes no argument.
    unsafe {
        check(libc::ioctl(random.as_raw_fd(), RNDADDENTROPY, &Entropy(256, 32, seed)))?;
        check(libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG)).map(drop)
    }
}

/// The number of a loop device that is free at this moment.
pub(crate) fn free_loop(control: BorrowedFd<'_>) -> io::Result<i32> {
    const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4c82;
    // SAFETY: the request takes no argument.
    check(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE) })
}

/// Binds `file` to a loop device, which frees itself when its last user is gone.
pub(crate) fn bind_loop(device: BorrowedFd<'_>, file: BorrowedFd<'_>) -> io::Result<()> {
    const LOOP_CONFIGURE: libc::Ioctl = 0x4c0a;
    const LO_FLAGS_AUTOCLEAR: u32 = 4;
    /// `struct loop_config`, with the fields that stay zero run together.
    #[repr(C, align(8))]
    struct LoopConfig {
        fd: u32,
        before: [u32; 14],
        flags: u32,
        after: [u32; 60],
    }
    let config = LoopConfig {
        fd: file.as_raw_fd() as u32,
        before: [0; 14],
        flags: LO_FLAGS_AUTOCLEAR,
        after: [0; 60],
    };
    // SAFETY: the request reads the 304 bytes of one `loop_config`.
    check(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE, &config) }).map(drop)
}

/// The CPU's time stamp counter, where it has one.
pub(crate) fn time_stamp() -> Option<u64> {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every such CPU has the instruction, which touches no memory.
    return Some(unsafe { std::arch::x86_64::_rdtsc() });
    #[cfg(not(target_arch = "x86_64"))]
    None
}

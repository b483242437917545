//! What is particular to a virtual machine, on the inside.

mod rooms;

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use pinfold_core::{Context, Result};
use pinfold_native_plan::HOSTNAME;
use pinfold_tunnel::message::{Attachment, channel};
use pinfold_tunnel::{Device, Tunnel};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::CWD;
use rustix::mount::{MountAttrFlags, MountFlags, mount};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::time::{ClockId, clock_settime};

pub(super) use self::rooms::{Rooms, join};
use crate::init::mounts::{INERT, attach, new_filesystem};

/// The name under which the kernel runs us when it needs a module.
pub(crate) const MODPROBE: &str = "/modprobe";
const MODULES: &str = "/lib/modules";
/// Shown in place of the kernel's own, which all copies of a machine would share.
const BOOT_ID: &str = "/boot_id";

/// Brings the machine up as far as the tunnel. Returns that, and the root filesystem.
pub(super) fn boot() -> Result<(Tunnel, OwnedFd)> {
    let settle = || -> io::Result<()> {
        for (kind, place) in [("devtmpfs", "/dev"), ("proc", "/proc"), ("sysfs", "/sys")] {
            mount(kind, place, kind, MountFlags::empty(), None)?;
        }
        symlink("init", MODPROBE)?;
        File::create(BOOT_ID)?;
        fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")?;
        fs::write("/proc/self/oom_score_adj", "-1000")?;
        setrlimit(Resource::Nofile, Rlimit { current: Some(65_536), maximum: Some(1 << 20) })?;
        rustix::system::sethostname(HOSTNAME.as_bytes())?;
        pinfold_capture::raise_loopback()
    };
    settle().context("cannot set the machine up")?;
    pinfold_modules::load_boot_modules().context("cannot load the kernel's modules")?;
    let port = open_port().context("cannot open the port to the host")?;
    let connect = || -> io::Result<(Tunnel, OwnedFd)> {
        let mut tunnel = Tunnel::new(port.try_clone()?.into(), port.into())?;
        let root = share(&mut tunnel, channel::ROOT, None)?;
        attach(share(&mut tunnel, channel::MODULES, None)?, CWD, MODULES)?;
        // Only now, since a request for a module needs the tunnel.
        fs::write("/proc/sys/kernel/modprobe", MODPROBE)?;
        Ok((tunnel, root))
    };
    connect().context("cannot mount the machine's files")
}

/// The port appears some time after its driver, and reads as ended until the host has opened it.
fn open_port() -> io::Result<File> {
    let deadline = Instant::now() + Duration::from_secs(30);
    let mut port = None;
    while Instant::now() < deadline {
        if port.is_none() {
            let is_port = |path: &PathBuf| path.to_string_lossy().starts_with("/dev/vport");
            let path = fs::read_dir("/dev")?.flatten().map(|entry| entry.path()).find(is_port);
            port = path.and_then(|path| File::options().read(true).write(true).open(path).ok());
        }
        let is_open = |port: &mut File| {
            let mut fds = [PollFd::new(port, PollFlags::OUT)];
            poll(&mut fds, Some(&Timespec::default())).is_ok() && fds[0].revents() == PollFlags::OUT
        };
        if let Some(port) = port.take_if(is_open) {
            return Ok(port);
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    Err(io::ErrorKind::TimedOut.into())
}

/// A filesystem whose requests go through this channel. Making it waits for none.
pub(super) fn share(
    tunnel: &mut Tunnel,
    number: u32,
    mount: Option<&Attachment>,
) -> io::Result<OwnedFd> {
    let device =
        File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/fuse")?;
    let (fd, is_dir) = (device.as_raw_fd().to_string(), mount.is_none_or(|it| it.is_dir));
    let options = [
        ("source", "pinfold"),
        ("fd", &fd),
        ("rootmode", if is_dir { "40000" } else { "100000" }),
        ("user_id", "0"),
        ("group_id", "0"),
        ("allow_other", ""),
        ("default_permissions", ""),
    ];
    let mut flags = mount.map_or(MountAttrFlags::empty(), |_| INERT);
    flags.set(MountAttrFlags::MOUNT_ATTR_RDONLY, mount.is_some_and(|it| !it.writable));
    let tree = new_filesystem("fuse", &options, flags | MountAttrFlags::MOUNT_ATTR_NOATIME)?;
    tunnel.attach(number, Ok(Device(device)));
    Ok(tree)
}

pub(super) fn set_clock(now: Duration) -> io::Result<()> {
    Ok(clock_settime(ClockId::Realtime, now.try_into().map_err(io::Error::other)?)?)
}

/// Gives a copy of a machine randomness and an identity of its own.
pub(super) fn renew(seed: [u8; 32]) -> io::Result<()> {
    crate::sys::reseed(File::open("/dev/urandom")?.as_fd(), seed)?;
    let id = fs::read("/proc/sys/kernel/random/uuid")?;
    File::options().write(true).open(BOOT_ID)?.write_all_at(&id, 0)
}

/// The directory of the running kernel's modules, under `all`.
fn own_modules(all: &Path) -> PathBuf {
    all.join(&*rustix::system::uname().release().to_string_lossy())
}

/// The kernel passes the module's name last.
pub(crate) fn modprobe() -> i32 {
    let name = std::env::args_os().next_back().unwrap_or_default();
    pinfold_modules::probe(&own_modules(MODULES.as_ref()), &name.to_string_lossy())
        .map_or(1, |()| 0)
}

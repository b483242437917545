//! Mounting a share in a mount namespace of the test's own.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use pinfold_share::{MAX_MESSAGE, Policy, Share};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::thread::{CapabilitiesSecureBits, set_capabilities_secure_bits};

const INSIDE: &str = "PINFOLD_SHARE_TEST_DIR";

/// Runs the calling test again in a namespace, in a small tmpfs. True only in that run.
pub(crate) fn isolated() -> bool {
    if let Some(dir) = std::env::var_os(INSIDE) {
        rustix::mount::mount("tmpfs", &dir, "tmpfs", MountFlags::empty(), c"size=64m").unwrap();
        rustix::process::umask(Mode::empty());
        std::env::set_current_dir(dir).unwrap();
        return true;
    }
    let flags = if rustix::process::geteuid().is_root() { "-m" } else { "-Urm" };
    if let Err(error) = File::options().read(true).write(true).open("/dev/fuse") {
        println!("skipped: /dev/fuse: {error}");
    } else if !Command::new("unshare").args([flags, "true"]).status().is_ok_and(|it| it.success()) {
        println!("skipped: cannot make a mount namespace");
    } else {
        let (dir, mut again) = (tempfile::tempdir().unwrap(), Command::new("unshare"));
        again.arg(flags).arg(std::env::current_exe().unwrap()).env(INSIDE, dir.path());
        let output = again.args(["--exact", thread::current().name().unwrap()]).output().unwrap();
        let said = [output.stdout, output.stderr].concat();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&said));
    }
    false
}

/// The output of a script that must succeed.
#[track_caller]
pub(crate) fn sh(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).env("LC_ALL", "C").output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().to_owned()
}

pub(crate) fn point_at(path: impl AsRef<Path>) -> OwnedFd {
    rustix::fs::open(path.as_ref(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).unwrap()
}

/// Mounts `lower` under an empty upper layer, at `tree`.
pub(crate) fn overlay() {
    sh("mkdir upper work tree");
    let options = c"lowerdir=lower,upperdir=upper,workdir=work,userxattr";
    rustix::mount::mount("overlay", "tree", "overlay", MountFlags::empty(), options).unwrap();
}

struct Pump {
    device: File,
    share: Mutex<Share>,
    requests: AtomicUsize,
    stopped: AtomicBool,
}

pub(crate) struct Mount {
    at: PathBuf,
    policy: Policy,
    pump: Arc<Pump>,
    thread: Option<JoinHandle<()>>,
}

impl Pump {
    fn run(&self) {
        set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP).unwrap();
        let mut buffer = vec![0; MAX_MESSAGE];
        while !self.stopped.load(SeqCst) {
            let pause = Timespec { tv_sec: 0, tv_nsec: 2_000_000 };
            let _ = poll(&mut [PollFd::new(&self.device, PollFlags::IN)], Some(&pause));
            let mut share = self.share.lock().unwrap();
            match (&self.device).read(&mut buffer) {
                Ok(length) => {
                    self.requests.fetch_add(1, SeqCst);
                    share.handle(&buffer[..length]).unwrap();
                }
                Err(_) if share.is_waiting() => share.retry(),
                Err(_) => {}
            }
            self.drain(&mut share);
        }
    }

    fn drain(&self, share: &mut Share) {
        while let Some(reply) = share.reply() {
            if let Err(error) = (&self.device).write(&reply) {
                assert_ne!(error.raw_os_error(), Some(libc::EINVAL), "{reply:?}");
            }
        }
    }
}

impl Mount {
    pub(crate) fn new(root: &str, at: &str, policy: Policy) -> Self {
        let kind = fs::metadata(root).unwrap().mode() & libc::S_IFMT;
        sh(&format!("{} {at}", if kind == libc::S_IFDIR { "mkdir" } else { "touch" }));
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let device = File::from(rustix::fs::open("/dev/fuse", flags, Mode::empty()).unwrap());
        let options = format!(
            "fd={},rootmode={kind:o},user_id=0,group_id=0,default_permissions,allow_other",
            device.as_raw_fd()
        );
        let options = std::ffi::CString::new(options).unwrap();
        rustix::mount::mount("share", at, "fuse", MountFlags::empty(), &*options).unwrap();
        let share = Mutex::new(Share::new(point_at(root), policy).unwrap());
        let pump = Arc::new(Pump { device, share, requests: 0.into(), stopped: false.into() });
        let running = pump.clone();
        let thread = thread::spawn(move || {
            // A kernel left without answers would hang the test.
            if std::panic::catch_unwind(|| running.run()).is_err() {
                std::process::abort();
            }
        });
        Self { at: at.into(), policy, pump, thread: Some(thread) }
    }

    /// Saves the share, and goes on with one restored at `root`.
    pub(crate) fn move_to(&self, root: &str) {
        let (mut share, mut saved) = (self.pump.share.lock().unwrap(), Vec::new());
        share.save(&mut saved).unwrap();
        // Its locks end with it.
        *share = Share::new(point_at("."), self.policy).unwrap();
        let mut input = &saved[..];
        *share = Share::restore(point_at(root), self.policy, &mut input).unwrap();
        assert!(input.is_empty());
        self.pump.drain(&mut share);
    }

    pub(crate) fn requests(&self) -> usize {
        self.pump.requests.load(SeqCst)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = rustix::mount::unmount(&self.at, UnmountFlags::DETACH);
        self.pump.stopped.store(true, SeqCst);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

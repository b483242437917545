//! The read-only layer that pinfold adds to a root filesystem.
//!
//! It holds the mount points and the made-up files, so that a start creates none, and so that no
//! image can put a link where a mount goes. For the `host` image it is all that lies outside `/usr`.

use std::fs::{self, File, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use pinfold_core::{Context, Result, inside};
use pinfold_layer::remove;
use pinfold_native_plan::layout::CACHE;
use pinfold_native_plan::{Cgroups, HOSTNAME, Ids, Plan, ROOT_BASE, host_account_file};

use crate::init::system::{BLANK, DEVICES, PROGRAM_DIRS, program_dirs};

const HOST_IMAGE_FILES: &[(&str, &str)] = &[
    ("etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n"),
    ("etc/protocols", "ip 0 IP\nicmp 1 ICMP\ntcp 6 TCP\nudp 17 UDP\nipv6-icmp 58 IPv6-ICMP\n"),
    // `/usr` is read-only, so pip and npm install under `~/.local`.
    ("etc/pip.conf", "[global]\nbreak-system-packages = true\nroot-user-action = ignore\n"),
    ("root/.npmrc", "prefix=/root/.local\n"),
];

/// What programs need from the host's `/etc` in order to start: the loader's cache, the
/// alternatives, the CA roots as each distribution keeps them, and Java's settings.
const FROM_HOST: &[&str] = &[
    "/etc/ld.so.cache",
    "/etc/alternatives",
    "/etc/ssl/certs",
    "/etc/ssl/cert.pem",
    "/etc/ca-certificates/extracted",
    "/etc/pki/ca-trust/extracted",
    "/etc/pki/tls/cert.pem",
    "/etc/crypto-policies/back-ends",
    "/etc/java",
];

/// The layers that a sandbox needs, as paths from the provider's home.
pub(crate) struct Scaffold {
    pub(crate) top: PathBuf,
    /// The `host` image, where a snapshot's layers lie between the two.
    pub(crate) bottom: Option<PathBuf>,
    /// Shared locks, to hold for as long as they are in use.
    pub(super) locks: Vec<File>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// What every sandbox needs.
    Bare,
    /// That, and the places for the host's programs.
    OverHost,
    /// The whole `host` image.
    Host,
}

/// Finds the layers in the cache, or builds them.
pub(crate) fn obtain(plan: &Plan) -> Result<Scaffold> {
    let (top, bottom) = match (plan.is_on_host(), plan.layers()) {
        (false, _) => (Kind::Bare, None),
        (true, []) => (Kind::Host, None),
        (true, _) => (Kind::OverHost, Some(Kind::Host)),
    };
    let (top, lock) = obtain_one(plan, top)?;
    let (bottom, other) = bottom.map(|kind| obtain_one(plan, kind)).transpose()?.unzip();
    Ok(Scaffold { top, bottom, locks: [lock].into_iter().chain(other).collect() })
}

fn obtain_one(plan: &Plan, kind: Kind) -> Result<(PathBuf, File)> {
    let split_cgroups = matches!(plan.site.cgroups, Some(Cgroups::V1 { .. }));
    let word = ["bare", "over", "host"][kind as usize];
    let family = format!("{word}{}-", if split_cgroups { 1 } else { 2 });
    let mut stamp = DefaultHasher::new();
    plan.launcher.file_name().hash(&mut stamp);
    for path in FROM_HOST.iter().filter(|_| kind != Kind::Bare) {
        fs::symlink_metadata(path)
            .map(|it| (it.ino(), it.ctime(), it.ctime_nsec()))
            .ok()
            .hash(&mut stamp);
    }
    let path = Path::new(CACHE).join(format!("{family}{:016x}", stamp.finish()));
    let obtain = || -> io::Result<File> {
        if let Ok(lock) = hold(&path) {
            return Ok(lock);
        }
        // One builder at a time, which is also the only one to remove anything.
        let cache = File::open(CACHE)?;
        cache.lock()?;
        if !path.exists() {
            remove_unused(&family)?;
            let draft = Path::new(CACHE).join(format!("{family}draft"));
            let builder = Builder {
                root: &draft,
                owner: matches!(plan.site.ids, Ids::Root).then_some(ROOT_BASE),
            };
            builder.system(split_cgroups)?;
            match kind {
                Kind::Bare => {}
                Kind::OverHost => {
                    program_dirs(plan).try_for_each(|dir| builder.dir(&dir[1..], 0o755))?
                }
                Kind::Host => builder.host_image()?,
            }
            // After a power cut the name must not stand for empty files.
            rustix::fs::syncfs(&cache)?;
            fs::rename(&draft, &path)?;
        }
        hold(&path)
    };
    let lock = obtain()
        .with_context(|| format!("cannot prepare `{}`", plan.site.home.join(&path).display()))?;
    Ok((path, lock))
}

/// Keeps a cached directory from being removed.
pub(super) fn hold(path: &Path) -> io::Result<File> {
    let dir = File::open(path)?;
    dir.lock_shared()?;
    // It is renamed before it is emptied.
    path.metadata().map(|_| dir)
}

fn remove_unused(family: &str) -> io::Result<()> {
    let doomed = Path::new(CACHE).join(format!("{family}doomed"));
    let clear = || File::open(&doomed).and_then(|dir| remove::empty(dir.into(), None));
    let _ = clear();
    for entry in fs::read_dir(CACHE)? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with(family)
            && let Ok(dir) = File::open(entry.path())
            && dir.try_lock().is_ok()
        {
            fs::rename(entry.path(), &doomed)?;
            clear()?;
            fs::remove_dir(&doomed)?;
        }
    }
    Ok(())
}

struct Builder<'a> {
    root: &'a Path,
    /// The host id of the sandbox's root, where that is not the caller.
    owner: Option<u32>,
}

impl Builder<'_> {
    fn system(&self, split_cgroups: bool) -> io::Result<()> {
        let dirs = ["proc", "dev/pts", "dev/shm", "sys/devices/system/cpu", "sys/fs/cgroup", BLANK];
        let controllers =
            ["sys/fs/cgroup/memory", "sys/fs/cgroup/cpu"].into_iter().filter(|_| split_cgroups);
        dirs.into_iter().chain(controllers).try_for_each(|dir| self.dir(dir, 0o755))?;
        self.dir("tmp", 0o1777)?;
        DEVICES.iter().try_for_each(|device| self.file(&device[1..], ""))?;
        for (link, target) in [
            ("dev/fd", "/proc/self/fd"),
            ("dev/stdin", "/proc/self/fd/0"),
            ("dev/stdout", "/proc/self/fd/1"),
            ("dev/stderr", "/proc/self/fd/2"),
            ("dev/ptmx", "pts/ptmx"),
            ("etc/mtab", "/proc/mounts"),
        ] {
            self.add(link, |path| symlink(target, path))?;
        }
        self.file("etc/hostname", &format!("{HOSTNAME}\n"))?;
        self.file("etc/resolv.conf", &format!("nameserver {}\n", inside::NAME_SERVER))?;
        // A name with a dot lets git make up an author, where it would otherwise refuse to commit.
        let own = format!("127.0.1.1 {HOSTNAME}.localdomain {HOSTNAME}");
        self.file(
            "etc/hosts",
            &format!("127.0.0.1 localhost\n::1 localhost ip6-localhost\n{own}\n"),
        )
    }

    fn host_image(&self) -> io::Result<()> {
        let dirs = ["home", "mnt", "opt", "run", "srv", "var/cache", "var/lib", "var/log"];
        dirs.into_iter().try_for_each(|dir| self.dir(dir, 0o755))?;
        self.dir("root", 0o700)?;
        self.dir("var/tmp", 0o1777)?;
        self.add("var/run", |path| symlink("../run", path))?;
        self.add("etc/os-release", |path| symlink("../usr/lib/os-release", path))?;
        for path in ["/etc/passwd", "/etc/group"] {
            self.file(&path[1..], host_account_file(path))?;
        }
        HOST_IMAGE_FILES.iter().try_for_each(|(name, content)| self.file(name, content))?;
        for dir in PROGRAM_DIRS.iter().filter(|dir| Path::new(dir).exists()) {
            match fs::read_link(dir) {
                Ok(target) => self.add(&dir[1..], |path| symlink(target, path))?,
                Err(_) => self.dir(&dir[1..], 0o755)?,
            }
        }
        let is_java = |path: &PathBuf| path.to_string_lossy().starts_with("/etc/java-");
        let javas = fs::read_dir("/etc")?.flatten().map(|entry| entry.path()).filter(is_java);
        FROM_HOST.iter().map(PathBuf::from).chain(javas).try_for_each(|path| self.copy(&path))
    }

    /// Copies what everyone on the host may read, and leaves out the rest.
    fn copy(&self, source: &Path) -> io::Result<()> {
        let (Ok(metadata), Ok(name)) = (fs::symlink_metadata(source), source.strip_prefix("/"))
        else {
            return Ok(());
        };
        if metadata.is_symlink() {
            self.add(name, |path| symlink(fs::read_link(source)?, path))
        } else if metadata.is_file() && metadata.mode() & 0o004 != 0 {
            let Ok(content) = fs::read(source) else { return Ok(()) };
            // Servers keep keys beside their certificates, and not always with the right mode.
            let is_key = String::from_utf8_lossy(&content).contains("PRIVATE KEY-----");
            if is_key { Ok(()) } else { self.add(name, |path| fs::write(path, content)) }
        } else if metadata.is_dir() && metadata.mode() & 0o005 == 0o005 {
            self.dir(name, 0o755)?;
            fs::read_dir(source)?.try_for_each(|entry| self.copy(&entry?.path()))
        } else {
            Ok(())
        }
    }

    fn file(&self, name: &str, content: &str) -> io::Result<()> {
        self.add(name, |path| fs::write(path, content))
    }

    fn dir(&self, name: impl AsRef<Path>, mode: u32) -> io::Result<()> {
        self.add(name, |path| {
            fs::create_dir(path)
                .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
        })
    }

    fn add(
        &self,
        name: impl AsRef<Path>,
        make: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        if let Some(parent) =
            name.as_ref().parent().filter(|parent| !self.root.join(parent).exists())
        {
            self.dir(parent, 0o755)?;
        }
        let path = self.root.join(name);
        make(&path).and_then(|()| lchown(path, self.owner, self.owner))
    }
}

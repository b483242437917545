//! A sandbox's directory, from the claim on its id to its removal.
//!
//! The steps are ordered so that a kill at any point leaves a state that the next call can read:
//! the record names all that will be made before any of it is, and is emptied only after the
//! cgroups and the name are gone.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use pinfold_core::{Context, MountMode, Result};
use pinfold_layer::remove;
use pinfold_native_plan::layout::{
    LOCAL_DISK, NAMES, PORTER, RECORD, SANDBOXES, SOCKET, STOPPED, WORK,
};
use pinfold_native_plan::{Ids, Keep, Plan, ROOT_BASE, Report, Site};
use rustix::fs::{AtFlags, FlockOperation, Gid, Mode, OFlags, Uid, openat, unlinkat};
use rustix::io::Errno;

use super::disk;

const DIRECTORY: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);
const NEXT_RECORD: &str = "record.next";

/// The directories of one overlay: the root's, or that of the mount with this index.
pub(crate) fn layer_names(mount: Option<usize>) -> [String; 2] {
    ["upper", "work"].map(|name| mount.map_or(name.into(), |index| format!("{name}-{index}")))
}

/// The sandbox's directory, from the provider's home.
pub(crate) fn path(site: &Site) -> PathBuf {
    Path::new(SANDBOXES).join(site.id.as_str())
}

/// The sole right to a sandbox's directory, which ends with this process.
pub(super) struct Claim {
    dir: OwnedFd,
    record: File,
    /// Holds the layers in place of the directory, if the sandbox has one.
    disk: Option<OwnedFd>,
}

impl Claim {
    /// Claims the id and the name of the sandbox in `plan`, and writes its record.
    pub(super) fn new(plan: &Plan) -> Result<Self, Report> {
        let site = &plan.site;
        let claimed = if plan.restart { Self::again(site) } else { Self::first(site) };
        let claim = claimed.context("cannot write the sandbox's record").map_err(Report::Failed)?;
        let claim = claim.ok_or(Report::IdTaken)?;
        let Some(name) = site.name.as_ref().filter(|_| !plan.restart) else { return Ok(claim) };
        let report = match symlink(site.id.as_str(), Path::new(NAMES).join(name)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Report::NameTaken,
            named => match named.context("cannot record the sandbox's name") {
                Ok(()) => return Ok(claim),
                Err(error) => Report::Failed(error),
            },
        };
        let _ = claim.retire(site, Keep::Nothing, true);
        Err(report)
    }

    fn first(site: &Site) -> Result<Option<Self>> {
        match rustix::fs::mkdir(path(site), Mode::RWXU) {
            Err(Errno::EXIST) => return Ok(None),
            made => made.with_context(|| format!("cannot write in `{}`", site.home.display()))?,
        }
        let Some(mut claim) = Self::existing(site, Some(b""))? else { return Ok(None) };
        match claim.record.write_all(&site.record).context("cannot write the sandbox's record") {
            Ok(()) => Ok(Some(claim)),
            Err(error) => claim.retire(site, Keep::Nothing, true).and(Err(error)),
        }
    }

    fn again(site: &Site) -> Result<Option<Self>> {
        let Some(mut claim) = Self::existing(site, None)? else { return Ok(None) };
        if rustix::fs::statat(&claim.dir, STOPPED, AtFlags::empty()).is_err() {
            return Ok(None);
        }
        let replace = || -> io::Result<File> {
            let mut next = lock(claim.dir.as_fd(), NEXT_RECORD)?.ok_or(Errno::BUSY)?;
            next.set_len(0)?;
            next.write_all(&site.record)?;
            next.sync_all()?;
            rustix::fs::renameat(&claim.dir, NEXT_RECORD, &claim.dir, RECORD)?;
            unlinkat(&claim.dir, STOPPED, AtFlags::empty())?;
            Ok(next)
        };
        claim.record = replace().context("cannot write the sandbox's record")?;
        Ok(Some(claim))
    }

    /// Claims a directory that exists, unless another process has it or its record is not `expected`.
    pub(super) fn existing(site: &Site, expected: Option<&[u8]>) -> Result<Option<Self>> {
        let claim = || -> io::Result<Option<Self>> {
            let dir = rustix::fs::open(path(site), DIRECTORY, Mode::empty())?;
            let Some(mut record) = lock(dir.as_fd(), RECORD)? else { return Ok(None) };
            let mut content = Vec::new();
            record.read_to_end(&mut content)?;
            let current = record.metadata()?.nlink() > 0
                && expected.map_or(!content.is_empty(), |it| it == content);
            Ok(current.then_some(Self { dir, record, disk: None }))
        };
        match claim() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            claimed => claimed.context("cannot lock the sandbox's record"),
        }
    }

    pub(super) fn dir(&self) -> BorrowedFd<'_> {
        self.dir.as_fd()
    }

    pub(super) fn disk(&self) -> Option<BorrowedFd<'_>> {
        self.disk.as_ref().map(AsFd::as_fd)
    }

    fn store(&self) -> BorrowedFd<'_> {
        self.disk().unwrap_or(self.dir())
    }

    /// Makes the writable layers of the root and of each `cow` mount.
    pub(super) fn make_layers(&mut self, plan: &Plan, disk: Option<OwnedFd>) -> Result<()> {
        self.disk = disk;
        let cows = plan
            .mounts
            .iter()
            .enumerate()
            .filter(|(_, mount)| mount.mode == MountMode::CopyOnWrite);
        let make = |name: String| -> rustix::io::Result<()> {
            match rustix::fs::mkdirat(self.store(), &name, Mode::from_raw_mode(0o755)) {
                Err(Errno::EXIST) => return Ok(()),
                made => made?,
            }
            let (uid, gid) = (Some(Uid::from_raw(ROOT_BASE)), Some(Gid::from_raw(ROOT_BASE)));
            match plan.site.ids {
                Ids::Root => rustix::fs::chownat(self.store(), &name, uid, gid, AtFlags::empty()),
                _ => Ok(()),
            }
        };
        let layers = [None].into_iter().chain(cows.map(|(index, _)| Some(index)));
        layers
            .flat_map(layer_names)
            .try_for_each(make)
            .context("cannot make the sandbox's writable layer")
    }

    /// Anyone may write them, for the client and the monitor are different users. Only the client
    /// can enter the directory that they are in.
    pub(super) fn make_monitors_files(&self, plan: &Plan) -> io::Result<()> {
        match rustix::fs::mkdirat(&self.dir, WORK, Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => {
                rustix::fs::chmodat(&self.dir, WORK, Mode::from_raw_mode(0o777), AtFlags::empty())?
            }
            Err(error) => return Err(error.into()),
        }
        if plan.has_local_disk() {
            let disk = openat(
                self.store(),
                LOCAL_DISK,
                OFlags::RDONLY | OFlags::CREATE | OFlags::CLOEXEC,
                Mode::RUSR,
            )?;
            rustix::fs::fchmod(disk, Mode::from_raw_mode(0o666))?;
        }
        Ok(())
    }

    pub(super) fn listen(&self, name: &str) -> Result<OwnedFd> {
        // A socket's path is limited to 107 bytes, whatever the length of ours.
        let listener = UnixListener::bind(format!("/proc/self/fd/{}/{name}", self.dir.as_raw_fd()));
        listener.map(Into::into).context("cannot make the sandbox's socket")
    }

    /// Makes the record and the name survive a power cut.
    pub(super) fn make_durable(&self) -> Result<()> {
        let sync = || -> io::Result<()> {
            self.record.sync_all()?;
            rustix::fs::fsync(&self.dir)?;
            [SANDBOXES, NAMES].into_iter().try_for_each(|dir| File::open(dir)?.sync_all())
        };
        sync().context("cannot write the sandbox's record")
    }

    /// Keeps or removes the files of a sandbox whose processes and cgroups are gone.
    pub(super) fn retire(self, site: &Site, keep: Keep, on_purpose: bool) -> Result<()> {
        let retired = match keep {
            Keep::Everything => self.shelve(on_purpose),
            Keep::IfChanged if self.has_changes(site) => {
                // A tied sandbox's writes were never synced.
                let synced = rustix::fs::syncfs(&self.dir);
                synced.map_err(Into::into).and_then(|()| self.shelve(true))
            }
            Keep::IfChanged | Keep::Nothing => self.remove(site),
        };
        retired
            .with_context(|| format!("cannot clean up `{}`", site.home.join(path(site)).display()))
    }

    /// Whether any `cow` mount was written to. In doubt, it was.
    fn has_changes(&self, site: &Site) -> bool {
        let store = PathBuf::from(format!("/proc/self/fd/{}", self.store().as_raw_fd()));
        let mut mounts = site.mount_points.iter().enumerate();
        store.join(disk::IMAGE).exists()
            || mounts.any(|(index, guest)| {
                let [upper, _] = layer_names(Some(index));
                holds_changes(&store.join(upper), guest, &site.mount_points).unwrap_or(true)
            })
    }

    fn shelve(&self, on_purpose: bool) -> io::Result<()> {
        for socket in [SOCKET, PORTER] {
            let _ = unlinkat(&self.dir, socket, AtFlags::empty());
        }
        if on_purpose {
            // A second name for the record takes no space, so this works on a full disk.
            match rustix::fs::linkat(&self.dir, RECORD, &self.dir, STOPPED, AtFlags::empty()) {
                Err(Errno::EXIST) => {}
                marked => marked?,
            }
        }
        Ok(())
    }

    fn remove(self, site: &Site) -> io::Result<()> {
        drop(self.disk);
        if let Some(link) = site.name.as_ref().map(|name| Path::new(NAMES).join(name))
            && fs::read_link(&link).is_ok_and(|id| id == Path::new(site.id.as_str()))
        {
            fs::remove_file(link)?;
        }
        self.record.set_len(0)?;
        remove::empty(self.dir.try_clone()?, Some(RECORD))?;
        unlinkat(&self.dir, RECORD, AtFlags::empty())?;
        match rustix::fs::rmdir(path(site)) {
            // Another process took the bare directory for debris, and is removing it.
            Err(Errno::NOENT | Errno::NOTEMPTY) => Ok(()),
            removed => Ok(removed?),
        }
    }
}

/// Whether `upper`, shown at `guest`, holds more than the way to other mounts, which we made.
fn holds_changes(upper: &Path, guest: &Path, mount_points: &[PathBuf]) -> io::Result<bool> {
    let entries = match fs::read_dir(upper) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
        entries => entries?,
    };
    for entry in entries {
        let entry = entry?;
        let inside = guest.join(entry.file_name());
        let on_the_way = entry.file_type()?.is_dir()
            && mount_points.iter().any(|point| point.starts_with(&inside));
        if !mount_points.contains(&inside)
            && (!on_the_way || holds_changes(&entry.path(), &inside, mount_points)?)
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// A POSIX lock, because others can ask which process holds it.
fn lock(dir: BorrowedFd<'_>, name: &str) -> io::Result<Option<File>> {
    let file = openat(
        dir,
        name,
        OFlags::RDWR | OFlags::CREATE | OFlags::CLOEXEC,
        Mode::RUSR | Mode::WUSR,
    )?;
    match rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::AGAIN | Errno::ACCESS) => Ok(None),
        locked => Ok(Some(locked.map(|()| file.into())?)),
    }
}

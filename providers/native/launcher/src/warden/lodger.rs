//! Keeping an ordinary user's subordinate ids at hand between runs.
//!
//! Mapping them takes two set-id programs, which cost a third of a start. So after a run that ends
//! in good order, an idle process stays for a while in a namespace that has them mapped. A warden
//! that enters it may map them itself. No sandbox depends on the lodger, and it may be killed at
//! any time.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use pinfold_guest::sys::{block_signals, close_all_but, exit, fork};
use pinfold_native_plan::layout::CACHE;
use pinfold_native_plan::{IdRange, Ids};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::process::{Flock, FlockType, Pid, fcntl_getlk};

use super::ids::{Layout, Namespace};

/// How long a lodger stays after its last use.
const IDLE: Duration = Duration::from_secs(30);

/// The lodger holds a lock on this file, whose time says when it was last used.
fn post([users, groups]: &[IdRange; 2]) -> PathBuf {
    Path::new(CACHE)
        .join(format!("ids-{}+{}-{}+{}", users.start, users.count, groups.start, groups.count))
}

fn holder(post: &File) -> Option<Pid> {
    fcntl_getlk(post, &Flock::from(FlockType::WriteLock)).ok()??.pid
}

/// Enters the lodger's namespace, if there is a lodger, and returns `ids` without their helpers.
pub(crate) fn borrow(ids: &Ids) -> Option<Ids> {
    let Ids::Subordinate(ranges) = ids else { return None };
    let post = File::open(post(ranges)).ok()?;
    let lodger = holder(&post)?;
    // Only if it still holds the lock is this the process that we asked about.
    Namespace::of(lodger).ok().filter(|_| holder(&post) == Some(lodger))?.enter().ok()?;
    let _ = post.set_modified(SystemTime::now());
    let within = ranges.clone().map(|range| IdRange { helper: None, ..range });
    Some(Ids::Subordinate(Box::new(within)))
}

/// Leaves a lodger behind, unless there is one. The caller must still be in the host's namespace.
pub(super) fn leave(ids: &Ids) {
    let Ids::Subordinate(ranges) = ids else { return };
    if ranges[0].helper.is_some() && matches!(fork(0, None, 0), Ok(None)) {
        exit(keep(ids, &post(ranges)).is_err().into());
    }
}

fn keep(ids: &Ids, path: &Path) -> io::Result<()> {
    close_all_but(&mut [])?;
    block_signals(&[])?;
    rustix::thread::set_name(c"pinfold-ids")?;
    let post = File::options().create(true).append(true).open(path)?;
    if holder(&post).is_some() {
        return Ok(());
    }
    Namespace::scratch(ids, Layout::Unchanged)?.enter()?;
    std::env::set_current_dir("/")?;
    // The lock comes last, since it tells others that the namespace is ready.
    fcntl_lock(&post, FlockOperation::NonBlockingLockExclusive)?;
    post.set_modified(SystemTime::now())?;
    loop {
        std::thread::sleep(Duration::from_secs(1));
        let file = post.metadata()?;
        let is_deleted = file.nlink() == 0;
        if is_deleted || !file.modified()?.elapsed().is_ok_and(|idle| idle < IDLE) {
            return Ok(());
        }
    }
}

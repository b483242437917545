//! Pausing to disk.
//!
//! A sandbox's own saved memory is true only while its files stay as they were. So it is made
//! while the workload is paused, and removed before the workload runs again.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use pinfold_core::{Context, Error, ErrorKind, Result, SandboxId};
use pinfold_native_plan::{Keep, saved};
use pinfold_tree::sparse;
use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags, linkat, openat};
use rustix::io::Errno;

use super::{Draft, FAILURE};
use crate::Native;
use crate::clerk::blocking;
use crate::enclosed::in_time;
use crate::home::{MEMORY, missing};
use crate::record::Record;
use crate::scratch::{Lock, Locked};

const WHILE_LOCKED: Duration = Duration::from_millis(5);

impl Native {
    pub(super) async fn put_to_sleep(&self, id: &SandboxId) -> Result<()> {
        let _turn = self.turn(id).await?;
        let (entry, _) = self.settled_entry(id).await?.ok_or_else(|| missing(id))?;
        if entry.asleep {
            return Ok(());
        }
        let (record, was_paused) =
            (entry.record().ok_or_else(|| missing(id))??, self.is_marked_paused(id));
        self.drop_own_memory(id).await?;
        let link = self.pause_enclosed(id).await?;
        let save = async {
            in_time(link.hold()).await?;
            // A machine stands still for as long as this call lasts, or its disk would move on.
            let (draft, call) = self.save(id, &record, true, false).await?;
            let dir = self.home.dir(id);
            // The files must survive whatever the memory does.
            blocking(move || {
                File::open(&dir).and_then(|it| Ok(rustix::fs::syncfs(it)?)).context(FAILURE)?;
                draft.name(&dir.join(MEMORY)).map(|()| call)
            })
            .await
        };
        match save.await {
            Ok(_call) => self.end(id, Keep::Everything).await,
            Err(error) if was_paused => Err(error),
            Err(error) => self.run_on(id).await.and(Err(error)),
        }
    }

    async fn run_on(&self, id: &SandboxId) -> Result<()> {
        self.drop_own_memory(id).await?;
        in_time(async { self.link(id).await?.resume().await }).await?;
        self.mark_paused(id, false)
    }

    /// Resumes a sandbox that has an engine, from disk if need be.
    pub(crate) async fn wake(&self, id: &SandboxId) -> Result<()> {
        let _turn = self.turn(id).await?;
        if self.home.entry(id)?.is_some_and(|entry| entry.asleep) {
            self.restart(id).await?;
        }
        self.run_on(id).await
    }

    /// Only one process at a time may put a sandbox to sleep, wake it or stop it.
    pub(crate) async fn turn(&self, id: &SandboxId) -> Result<Lock> {
        loop {
            match Lock::exclusive(&self.home.dir(id)).context("cannot lock the sandbox")? {
                Locked::Yes(lock) => return Ok(lock),
                Locked::Missing => return Err(missing(id)),
                Locked::Busy => tokio::time::sleep(WHILE_LOCKED).await,
            }
        }
    }

    pub(crate) async fn drop_own_memory(&self, id: &SandboxId) -> Result<()> {
        let (office, dir) = (self.office(), self.home.dir(id).join(MEMORY));
        while dir.exists() {
            let (office, dropped) = (office.clone(), dir.clone());
            blocking(move || office.drop_memory(&dropped)).await?;
            if dir.exists() {
                tokio::time::sleep(WHILE_LOCKED).await;
            }
        }
        Ok(())
    }

    /// The memory of a sandbox that is paused to disk, for another to start from.
    pub(crate) fn copy_own_memory(
        &self,
        id: &SandboxId,
        record: &Record,
        durable: bool,
    ) -> Result<Draft> {
        if record.engine.as_ref().is_some_and(|it| it.facts.contains_key(crate::LOCAL_DIRS)) {
            let message = format!("cannot copy the memory of `{id}` while it is paused to disk");
            return Err(Error::new(ErrorKind::WrongState, message)
                .with_hint(format!("run `pinfold resume {id}` first")));
        }
        let draft = self.draft_memory(id, record, durable)?;
        let state = self.home.dir(id).join(MEMORY).join(saved::STATE);
        link_all(&state, &draft.dir.join(saved::STATE)).context(FAILURE).map(|()| draft)
    }
}

/// The monitor could have put links among them, so none is followed.
fn link_all(from: &Path, to: &Path) -> io::Result<()> {
    let open = |dir, name: &OsStr, flags| {
        openat(dir, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
    };
    let from = open(CWD, from.as_os_str(), OFlags::DIRECTORY)?;
    fs::create_dir(to)?;
    fs::set_permissions(to, Permissions::from_mode(0o755))?;
    for entry in Dir::read_from(&from)? {
        let entry = entry?;
        if !entry.file_type().is_file() {
            continue;
        }
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        match linkat(&from, name, CWD, to.join(name), AtFlags::empty()) {
            // Linux refuses a link to what a subordinate id wrote.
            Err(Errno::PERM) => {
                let copy = File::create_new(to.join(name))?;
                sparse::copy(&open(from.as_fd(), name, OFlags::NONBLOCK)?.into(), &copy)?;
                copy.set_permissions(Permissions::from_mode(0o644))?;
                copy.sync_all()?;
            }
            linked => linked?,
        }
    }
    File::open(to)?.sync_all()
}

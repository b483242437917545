//! Carrying out a plan, so that a kill at any point leaves what another apply can finish.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::BorrowedFd;
use std::path::Path;

use pinfold_core::{Context, Error, ErrorKind, FileKind, Result, SandboxId};
use pinfold_tree::{Room, Staged};
use rustix::fs::{self, Access, AtFlags, Gid, Mode, Uid};
use rustix::io::Errno;
use rustix::process::geteuid;

use super::Omission;
use super::host::{Found, Host, cannot};
use super::judge::state;
use super::ledger::{Ledger, State};
use super::plan::{Fate, Plan, Step};

/// Up to this many files are synced one by one. More are left to one sync of their filesystem.
const FEW: usize = if cfg!(target_os = "linux") { 64 } else { usize::MAX };
const SET_GROUP: u32 = 0o2000;

/// The mode of a read-only directory that must be opened up meanwhile.
fn locked(step: &Step) -> Option<u32> {
    let found = step.found.filter(|found| step.entered && found.kind == FileKind::Directory)?;
    (found.mode & 0o200 == 0 && found.owner.0 == geteuid().as_raw()).then_some(found.mode)
}

/// Fails if the host would refuse a step, as far as that can be known beforehand.
pub(super) fn check(plan: &Plan) -> Result<()> {
    let (mut host, me) = (Host::default(), geteuid());
    for (path, step) in plan.steps.iter().filter(|(_, step)| step.finds(FileKind::Directory)) {
        let dir = host.directory(path).with_context(cannot("open", path))?;
        if step.entered {
            match fs::accessat(dir, ".", Access::WRITE_OK, AtFlags::EACCESS) {
                Err(Errno::ACCESS) if locked(step).is_some() => {}
                allowed => allowed.with_context(cannot("write in", path))?,
            }
        }
        let is_mine = me.is_root() || step.found.is_some_and(|it| it.owner.0 == me.as_raw());
        if step.acts() && step.after.is_directory() && !is_mine {
            return Err(Errno::PERM).with_context(cannot("change the mode of", path));
        }
        if plan.parent(path).is_none() {
            let written = plan.under(path).filter(|(_, step)| step.acts());
            let size = written.map(|(_, step)| step.content.1).sum();
            Room::default().take(dir, size).with_context(cannot("write in", path))?;
        }
    }
    Ok(())
}

pub(super) fn all(
    plan: &Plan,
    ledger: &mut Ledger,
    save: impl Fn(&Ledger) -> Result<()>,
) -> Result<()> {
    let count = plan.steps.values().filter(|step| step.acts()).count();
    let mut writer = Writer { host: Host::default(), spool: &plan.spool.file, syncs: count <= FEW };
    announce(plan, ledger);
    if count > 0 {
        save(ledger)?;
        let written = writer.change(plan);
        let closed = writer.close(plan);
        written.and(closed).map_err(|error| {
            error.with_hint(
                "part of the changes may be on the host; once this is put right, apply again",
            )
        })?;
    }
    conclude(plan, ledger, &mut writer.host)?;
    save(ledger)
}

/// Notes all that the host may come to hold, so that none of it is taken for the user's work.
fn announce(plan: &Plan, ledger: &mut Ledger) {
    for step in plan.steps.values() {
        // Objects that the sandbox has packed stay on the host, and must not look lost next time.
        let is_packed =
            step.fate == Fate::Leave(Omission::GitObjects) && step.after == State::Absent;
        let is_settled = step.fate == Fate::Same || is_packed;
        if !(is_settled || step.acts() || step.entered) {
            continue;
        }
        let entry = ledger.entries.entry(step.guest.clone()).or_default();
        if is_settled {
            entry.applied = Some(step.after.clone());
        }
        if step.finds(FileKind::Directory) && (step.acts() || step.entered) {
            entry.inode = step.found.map(|found| found.stamp.inode);
        }
        let mut states: Vec<_> =
            locked(step).map(|it| State::directory(it | 0o200)).into_iter().collect();
        if step.acts() {
            states.push(step.after.clone());
            states.extend((step.clears() || step.found.is_none()).then_some(State::Absent));
            if step.after.is_directory() && !step.finds(FileKind::Directory) {
                states.push(State::directory(0o700));
                entry.made = true;
            }
            let shared =
                step.found.filter(|it| it.has_other_names && it.kind != FileKind::Directory);
            ledger.unlinked.extend(shared.filter(|_| step.fate == Fate::Write).map(|it| it.stamp));
        }
        states.retain(|state| !entry.pending.contains(state));
        entry.pending.extend(states);
    }
}

/// Notes how things stand now.
fn conclude(plan: &Plan, ledger: &mut Ledger, host: &mut Host) -> Result<()> {
    let open = ledger.entries.iter_mut().filter(|(_, entry)| !entry.pending.is_empty());
    for (guest, entry) in open {
        let Some(path) = plan.cows.on_host(guest) else { continue };
        let failure = cannot("read", &path);
        let now = match plan.steps.get(&path).filter(|step| step.guest == *guest) {
            Some(step) if step.acts() || step.fate == Fate::Same => step.after.clone(),
            // An apply that was killed got this far, and so the two sides no longer differ.
            None if guest.starts_with(&plan.scope) => {
                let found = host.look(&path).with_context(failure)?;
                state(host, &path, found).with_context(failure)?
            }
            _ => continue,
        };
        entry.made &= now.is_directory();
        if std::mem::take(&mut entry.pending).contains(&now) {
            entry.applied = Some(now);
        }
    }
    for (path, step) in &plan.steps {
        let is_touched = step.after.is_directory() && (step.entered || step.acts());
        if let Some(entry) = ledger.entries.get_mut(&step.guest).filter(|_| is_touched) {
            let found = host.look(path).with_context(cannot("read", path))?;
            (entry.inode, entry.changed) = found.map(|it| (it.stamp.inode, it.changed)).unzip();
        }
    }
    Ok(())
}

struct Writer<'a> {
    host: Host,
    spool: &'a File,
    syncs: bool,
}

impl Writer<'_> {
    fn change(&mut self, plan: &Plan) -> Result<()> {
        for (path, step) in &plan.steps {
            let opened = locked(step).map(|mode| self.set_mode(path, mode | 0o200));
            opened.transpose().with_context(cannot("write in", path))?;
        }
        let acting = || plan.steps.iter().filter(|(_, step)| step.acts());
        for (path, step) in acting().rev().filter(|(_, step)| step.clears()) {
            self.remove(path, step).with_context(cannot("remove", path))?;
        }
        acting()
            .try_for_each(|(path, step)| self.put(path, step).with_context(cannot("write", path)))
    }

    /// Gives directories their modes, and makes it all durable: the sandbox may be removed next.
    fn close(&mut self, plan: &Plan) -> Result<()> {
        let mut result = Ok(());
        for (path, step) in plan.steps.iter().rev() {
            let mode = match step.after {
                State::Directory(mode) if step.acts() => Some(mode),
                _ if step.acts() => continue,
                _ => locked(step),
            };
            let mut close = || -> io::Result<()> {
                mode.map(|mode| self.set_mode(path, mode)).transpose()?;
                if self.syncs && step.entered {
                    self.host.open(path)?.sync_all()?;
                }
                #[cfg(target_os = "linux")]
                if !self.syncs && plan.parent(path).is_none() {
                    fs::syncfs(self.host.open(path)?)?;
                }
                Ok(())
            };
            result = result.and(close().with_context(cannot("finish the directory", path)));
        }
        result
    }

    fn set_mode(&mut self, path: &Path, mode: u32) -> io::Result<()> {
        self.host.directory(path)?;
        let dir = self.host.open(path)?;
        // Whether a directory passes its group on is the host's business.
        let set_group = Found::from(fs::fstat(&dir)?).mode & SET_GROUP;
        Ok(fs::fchmod(dir, Mode::from_raw_mode((mode | set_group) as _))?)
    }

    /// Fails if a file is no longer the one that was judged.
    fn confirm(&mut self, path: &Path, expected: Option<Found>) -> io::Result<()> {
        match self.host.look(path)?.map(|it| it.stamp) == expected.map(|it| it.stamp) {
            true => Ok(()),
            false => {
                let message = format!("`{}` changed during the apply", path.display());
                Err(Error::new(ErrorKind::Conflict, message).into())
            }
        }
    }

    fn remove(&mut self, path: &Path, step: &Step) -> io::Result<()> {
        let flags = match step.finds(FileKind::Directory) {
            true => AtFlags::REMOVEDIR,
            false => self.confirm(path, step.found).map(|()| AtFlags::empty())?,
        };
        let (dir, name) = self.host.place(path)?;
        Ok(fs::unlinkat(dir, name, flags)?)
    }

    fn put(&mut self, path: &Path, step: &Step) -> io::Result<()> {
        if step.after == State::Absent
            || step.after.is_directory() && step.finds(FileKind::Directory)
        {
            return Ok(());
        }
        self.confirm(path, step.found.filter(|_| !step.clears()))?;
        let (dir, name) = self.host.place(path)?;
        let (uid, gid) = owner(dir, step)?;
        // An ordinary user can keep only a group that they are in.
        let tolerate =
            |error| if geteuid().is_root() && error != Errno::PERM { Err(error) } else { Ok(()) };
        let own = |name: &_| {
            fs::chownat(dir, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW).or_else(tolerate)
        };
        match step.after {
            State::File(mode, _) => {
                let mut staged = Staged::new(dir, Mode::RUSR | Mode::WUSR)?;
                let (file, (start, len)) = (staged.file(), step.content);
                self.spool.seek(SeekFrom::Start(start))?;
                io::copy(&mut self.spool.take(len), file)?;
                fs::fchmod(&*file, Mode::from_raw_mode(mode as _))?;
                fs::fchown(&*file, uid, gid).or_else(tolerate)?;
                if self.syncs {
                    file.sync_all()?;
                }
                staged.commit(name)
            }
            State::Link(_) => {
                let temporary = format!(".pinfold-{}", SandboxId::random());
                fs::symlinkat(&step.target, dir, &temporary)?;
                let placed =
                    own(temporary.as_ref()).and_then(|()| fs::renameat(dir, &temporary, dir, name));
                Ok(placed.inspect_err(|_| _ = fs::unlinkat(dir, &temporary, AtFlags::empty()))?)
            }
            _ => Ok(fs::mkdirat(dir, name, Mode::RWXU).and_then(|()| own(name))?),
        }
    }
}

/// Whom a new file is given to: the owner of the one that it replaces, or of its directory.
fn owner(dir: BorrowedFd<'_>, step: &Step) -> io::Result<(Option<Uid>, Option<Gid>)> {
    let is_root = geteuid().is_root();
    let (uid, gid) = match step.found {
        Some(found) => found.owner,
        None if is_root => Found::from(fs::fstat(dir)?).owner,
        None => return Ok((None, None)),
    };
    Ok((is_root.then(|| Uid::from_raw(uid)), Some(Gid::from_raw(gid))))
}

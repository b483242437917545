//! Deciding each step of an apply, before anything is written.
//!
//! Nobody kept the host's files as the sandbox first saw them. So the user has changed a path if it
//! is not what the last apply left there or, before any, if its ctime is later than the sandbox.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::Metadata;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use pinfold_core::{Context, Error, ErrorKind, FileKind, Result};
use pinfold_image::digest_of;

use super::guard::Guard;
use super::host::{Found, Host, cannot};
use super::ledger::{Entry, Ledger, State};
use super::plan::{Fate, Plan, Role, Step};
use super::{Conflict, Omission, index};

const NEWER: Fate = Fate::Leave(Omission::HostIsNewer);

struct Judge<'a> {
    host: Host,
    ledger: &'a Ledger,
    dawn: Dawn,
    force: bool,
}

pub(super) fn all(plan: &mut Plan, ledger: &Ledger, home: &Path, force: bool) -> Result<()> {
    let mut judge = Judge { host: Host::default(), ledger, dawn: Dawn::new(ledger.since), force };
    for mount in plan.cows.reaching(&plan.scope) {
        judge.dawn.suit(&mount.host);
        let found = judge.host.look(&mount.host).with_context(cannot("open", &mount.host))?;
        if found.is_none_or(|found| found.kind != FileKind::Directory) {
            return Err(Error::new(ErrorKind::NotFound, cannot("apply to", &mount.host)())
                .with_cause("it is gone, or it or a directory above it has become a link")
                .with_hint("put the directory back, or use `pinfold cp`"));
        }
    }
    for (path, step) in &mut plan.steps {
        step.found = judge.host.look(path).with_context(cannot("read", path))?;
    }
    recognise_renames(plan, &mut judge.host);
    let paths: Vec<PathBuf> = plan.steps.keys().cloned().collect();
    let mut guard = Guard::new(plan, ledger, judge.dawn, home);
    let bars: Vec<_> = plan.steps.iter().map(|(path, step)| guard.bars(path, step)).collect();
    for (path, barred) in paths.iter().zip(bars) {
        revise(plan, path, |plan, step| judge.decide(plan, path, step, barred))?;
    }
    for path in paths.iter().rev() {
        revise(plan, path, |plan, step| judge.reconcile(plan, path, step))?;
    }
    Ok(())
}

/// A file that the sandbox renamed looks like one that it edited and the user then deleted. Takes
/// it for renamed if the sandbox has given up a file of that name or content.
fn recognise_renames(plan: &mut Plan, host: &mut Host) {
    let is_orphan = |step: &Step| step.edited && step.found.is_none();
    let orphans = plan.steps.values().filter(|step| is_orphan(step));
    let sizes: BTreeSet<u64> = orphans.map(|step| step.content.1).collect();
    let (mut names, mut digests) = (BTreeSet::new(), BTreeSet::new());
    for (path, step) in plan.steps.iter().filter(|(_, step)| !sizes.is_empty() && !step.edited) {
        let Some(file) = step.found.filter(|found| found.kind == FileKind::File) else { continue };
        names.insert(path.file_name().map(OsStr::to_owned));
        if sizes.contains(&file.stamp.size) {
            digests.extend(host.digest(path, file.stamp.size).ok());
        }
    }
    for (path, step) in plan.steps.iter_mut().filter(|(_, step)| is_orphan(step)) {
        let is_copy = matches!(&step.after, State::File(_, digest) if digests.contains(digest));
        step.edited = !is_copy && !names.contains(&path.file_name().map(OsStr::to_owned));
    }
}

/// Changes one step in the light of the others.
fn revise(
    plan: &mut Plan,
    path: &Path,
    change: impl FnOnce(&mut Plan, &mut Step) -> io::Result<()>,
) -> Result<()> {
    let Some((key, mut step)) = plan.steps.remove_entry(path) else { return Ok(()) };
    change(plan, &mut step).with_context(cannot("read", path))?;
    plan.steps.insert(key, step);
    Ok(())
}

/// The moment from which a time on the host may be later than the sandbox.
#[derive(Clone, Copy)]
pub(super) struct Dawn(i64);

impl Dawn {
    const SECOND: i64 = 1_000_000_000;

    /// The end of the millisecond `since`.
    fn new(since: u64) -> Self {
        Self((since as i64).saturating_add(1).saturating_mul(1_000_000))
    }

    /// Moves back to the start of its second, if the filesystem of `dir` keeps whole ones only. One
    /// time is no proof of that, as a clock that ticks 250 times a second lands on them too.
    fn suit(&mut self, dir: &Path) {
        let is_coarse =
            |it: Metadata| [it.atime_nsec(), it.mtime_nsec(), it.ctime_nsec()] == [0; 3];
        if dir.metadata().is_ok_and(is_coarse) {
            self.0 -= self.0 % Self::SECOND;
        }
    }

    /// Whether a time, in nanoseconds, may be after the sandbox was created.
    pub(super) fn precedes(self, time: i64) -> bool {
        time >= self.0
    }
}

pub(super) fn state(host: &mut Host, path: &Path, found: Option<Found>) -> io::Result<State> {
    let Some(Found { kind, mode, stamp, .. }) = found else { return Ok(State::Absent) };
    Ok(match kind {
        FileKind::Directory => State::directory(mode),
        FileKind::Symlink => State::Link(digest_of(host.target(path)?.as_bytes())),
        FileKind::Other => State::Special,
        FileKind::File => match host.digest(path, stamp.size) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => State::Unread,
            digest => State::file(mode, digest?),
        },
    })
}

impl Judge<'_> {
    fn is_late(&self, found: Found) -> bool {
        self.dawn.precedes(found.changed)
    }

    /// Decides a step by itself and by its directory's.
    fn decide(
        &mut self,
        plan: &Plan,
        path: &Path,
        step: &mut Step,
        barred: Option<Omission>,
    ) -> io::Result<()> {
        let (parent, entry) = (plan.parent(path), self.ledger.entries.get(&step.guest));
        let outer = match (parent, path.parent()) {
            (None, Some(outer)) => self.host.look(outer)?,
            _ => parent.and_then(|parent| parent.found),
        };
        // A name cannot arrive in a directory without moving that directory's ctime.
        let may_be_new = outer.is_some_and(|outer| self.is_late(outer));
        let stranger =
            step.found.filter(|found| may_be_new && self.is_stranger(&step.guest, *found, entry));
        // A rename moves a directory's ctime alone, and a change to its names moves its mtime too.
        let looks_moved = stranger.is_some_and(|dir| dir.changed != dir.stamp.modified);
        step.moved = looks_moved || parent.is_some_and(|parent| parent.moved);
        step.in_doubt = stranger.is_some() || parent.is_some_and(|parent| parent.in_doubt);

        step.stirred = match step.found.filter(|found| found.kind == FileKind::Directory) {
            Some(dir) => self.is_late(dir) && entry.and_then(|it| it.changed) != Some(dir.changed),
            None => parent.is_some_and(|parent| parent.stirred),
        };

        let now = match step.found.filter(|found| found.kind == FileKind::File) {
            Some(file) if entry.is_none() && file.stamp.size != step.content.1 => State::Unread,
            _ => state(&mut self.host, path, step.found)?,
        };
        if step.role == Role::Passage && now.is_directory() {
            step.after = now.clone();
        }
        step.fate = match parent.and_then(passed_down).or(barred) {
            _ if now == step.after && now != State::Special => Fate::Same,
            Some(reason) => Fate::Leave(reason),
            None if now == State::Special || step.after == State::Special => {
                Fate::Leave(Omission::Special)
            }
            None => self.weigh(step, parent, entry, &now, may_be_new),
        };
        Ok(())
    }

    /// Whether it is a directory that has changed, and that we do not know to belong at `guest`.
    fn is_stranger(&self, guest: &Path, found: Found, entry: Option<&Entry>) -> bool {
        let is_known = entry.is_some_and(|entry| {
            entry.inode == Some(found.stamp.inode) || entry.made && !entry.pending.is_empty()
        });
        found.kind == FileKind::Directory
            && self.is_late(found)
            && !is_known
            && self.ledger.census.get(guest) != Some(&found.stamp.inode)
    }

    /// Tells whose difference it is.
    fn weigh(
        &self,
        step: &Step,
        parent: Option<&Step>,
        entry: Option<&Entry>,
        now: &State,
        may_be_new: bool,
    ) -> Fate {
        let applied = entry.and_then(|entry| entry.applied.as_ref());
        if applied == Some(now) || entry.is_some_and(|entry| entry.pending.contains(now)) {
            return Fate::Write;
        }
        // In a directory that is the sandbox's own, what the user adds later looks deleted.
        let in_own = parent.filter(|parent| parent.after.is_directory());
        let in_own =
            in_own.and_then(|it| self.ledger.entries.get(&it.guest)).is_some_and(|it| it.made);
        if applied == Some(&step.after) || in_own && entry.is_none() && step.after == State::Absent
        {
            return NEWER;
        }
        let conflict = match step.found {
            _ if step.moved => Conflict::Moved,
            None if applied.is_some() || step.before.is_some() => Conflict::Deleted,
            None if step.edited && step.stirred => Conflict::Deleted,
            None => return Fate::Write,
            Some(found) if applied.is_none() && self.is_untouched(step, found, may_be_new) => {
                match step.in_doubt {
                    true => Conflict::Moved,
                    false => return Fate::Write,
                }
            }
            Some(_) => Conflict::Changed,
        };
        let was_written = step.found.is_some_and(|found| found.changed == found.stamp.modified);
        match (now, &step.after) {
            // Only a mode is at stake, and the user's stays unless all that they did was a write.
            (State::File(_, old), State::File(_, new)) if old == new && was_written => Fate::Write,
            (State::File(_, old), State::File(_, new)) if old == new && !self.force => NEWER,
            (State::Directory(_), State::Directory(_)) if !self.force => NEWER,
            _ => Fate::Conflict(conflict),
        }
    }

    fn is_untouched(&self, step: &Step, found: Found, may_be_new: bool) -> bool {
        // The provider sees what is under a filesystem that is mounted within the host's directory.
        let was_seen = step.before.is_some_and(|(kind, size)| {
            kind == found.kind && (kind != FileKind::File || size == found.stamp.size)
        });
        let is_old = !self.dawn.precedes(found.stamp.modified);
        let only_linked = found.kind != FileKind::Directory
            && (self.ledger.unlinked.contains(&found.stamp)
                || found.has_other_names && is_old && !may_be_new);
        was_seen && (!self.is_late(found) || only_linked)
    }

    /// Decides a step again, now that those under it are final.
    fn reconcile(&mut self, plan: &mut Plan, path: &Path, step: &mut Step) -> io::Result<()> {
        let is_directory = step.finds(FileKind::Directory);
        if step.entered && !is_directory {
            if !step.acts() {
                let conflict = step.found.map_or(Conflict::Deleted, |_| Conflict::Changed);
                step.fate = Fate::Conflict(conflict);
            }
        } else if step.role != Role::Wanted {
            if step.fate != Fate::Same {
                step.fate = Fate::Idle;
            }
        } else if step.acts() && is_directory && step.clears() {
            step.fate = self.removal(plan, path, step)?;
        } else if step.fate == Fate::Conflict(Conflict::Changed) && step.finds(FileKind::File) {
            step.fate = index::fate(plan, &mut self.host, path)?.unwrap_or(step.fate);
        }
        if let Some(parent) = path.parent().and_then(|parent| plan.steps.get_mut(parent)) {
            parent.entered |= step.acts() && (step.clears() || !is_directory);
        }
        Ok(())
    }

    /// A directory goes only if all that it holds does.
    fn removal(&mut self, plan: &Plan, path: &Path, step: &Step) -> io::Result<Fate> {
        let names = self.host.names(path)?;
        let inner: Vec<_> = names.iter().map(|name| plan.steps.get(&path.join(name))).collect();
        Ok(if inner.iter().any(Option::is_none) && !self.force {
            Fate::Conflict(Conflict::Changed)
        } else if !inner.iter().all(|inner| inner.is_some_and(Step::acts)) {
            Fate::Leave(Omission::NotEmpty)
        } else if step.fate == Fate::Conflict(Conflict::Changed) && !inner.is_empty() {
            // Its ctime is no news: any name that the user added is a conflict of its own.
            Fate::Write
        } else {
            step.fate
        })
    }
}

/// Why all that is under a step is left out with it.
fn passed_down(parent: &Step) -> Option<Omission> {
    let Fate::Leave(reason) = parent.fate else { return None };
    let may_hold = parent.finds(FileKind::Directory) || reason == Omission::HostIsNewer;
    (!(parent.after.is_directory() && may_hold)).then_some(reason)
}

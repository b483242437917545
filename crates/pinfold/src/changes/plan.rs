//! The steps of an apply: what the sandbox has at each path, and what is to become of it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::ops::Bound;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use pinfold_core::{
    Context, DiffEvent, Difference, DifferenceKind, Error, ErrorKind, FileKind, Mount, Result,
};
use pinfold_image::{Hasher, digest_of};
use pinfold_tree::{MAX_DEPTH, Room, too_deep};

use super::cows::Cows;
use super::events::{Allowance, garbled};
use super::git::fold;
use super::host::Found;
use super::ledger::State;
use super::{Applied, AppliedChange, Conflict, LeftOut, Omission, Spool};

const MAX_TARGET: usize = 4095;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    /// It is none of this apply's business.
    Idle,
    /// The two sides agree.
    Same,
    Write,
    /// It is written only by force.
    Conflict(Conflict),
    Leave(Omission),
}

/// Why a path has a step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// It differs, and was asked for.
    Wanted,
    /// It differs, and lies above what was asked for.
    Above,
    /// It is a directory on the way to another.
    Passage,
}

pub(super) struct Step {
    pub(super) guest: PathBuf,
    pub(super) role: Role,
    /// The kind and size that the provider saw on the host.
    pub(super) before: Option<(FileKind, u64)>,
    pub(super) after: State,
    pub(super) edited: bool,
    /// Where a file's content is in the spool, and its length.
    pub(super) content: (u64, u64),
    pub(super) target: OsString,
    /// What is on the host.
    pub(super) found: Option<Found>,
    pub(super) fate: Fate,
    /// Whether it is, or is in, a directory that the user moved into place.
    pub(super) moved: bool,
    /// Whether that cannot be ruled out, so that an old file here may be one the sandbox never saw.
    pub(super) in_doubt: bool,
    /// Whether the user may have changed the names in this directory, or the nearest that exists.
    pub(super) stirred: bool,
    /// Whether a name in this directory is written or removed.
    pub(super) entered: bool,
}

impl Step {
    fn passage(guest: &Path) -> Self {
        Self {
            guest: guest.components().collect(),
            role: Role::Passage,
            before: None,
            after: State::directory(0o755),
            edited: false,
            content: (0, 0),
            target: OsString::new(),
            found: None,
            fate: Fate::Idle,
            moved: false,
            in_doubt: false,
            stirred: false,
            entered: false,
        }
    }

    pub(super) fn acts(&self) -> bool {
        matches!(self.fate, Fate::Write | Fate::Conflict(_))
    }

    pub(super) fn finds(&self, kind: FileKind) -> bool {
        self.found.is_some_and(|found| found.kind == kind)
    }

    /// Whether what is on the host must go first, since no rename can replace it.
    pub(super) fn clears(&self) -> bool {
        let changes_kind = self.finds(FileKind::Directory) != self.after.is_directory();
        self.found.is_some() && (changes_kind || self.after == State::Absent)
    }
}

pub(super) struct Plan {
    pub(super) cows: Cows,
    /// The path inside that was asked for.
    pub(super) scope: PathBuf,
    pub(super) spool: Spool,
    /// By path on the host, so a directory comes just before what it holds. Every directory from
    /// the top of a mount down to a step has one too.
    pub(super) steps: BTreeMap<PathBuf, Step>,
    allowance: Allowance,
}

impl Plan {
    pub(super) fn new(cows: Cows, scope: PathBuf, spool: Spool) -> Self {
        Self { cows, scope, spool, steps: BTreeMap::new(), allowance: Allowance::default() }
    }

    /// Takes in the changes to one mount.
    pub(super) fn read(
        &mut self,
        mount: &Mount,
        events: impl Iterator<Item = Result<DiffEvent>>,
    ) -> Result<()> {
        let mut latest: Option<(Difference, u64, Hasher)> = None;
        for event in events {
            match (event?, &mut latest) {
                (DiffEvent::Path(next), latest) => {
                    latest.take().map(|it| self.add(mount, it)).transpose()?;
                    let is_near =
                        next.path.starts_with(&self.scope) || self.scope.starts_with(&next.path);
                    if is_near && self.cows.holding(&next.path) == Some(mount) {
                        self.allowance.take(&next)?;
                        // A huge sparse file fails now, and not once it has filled the disk.
                        let size = next.after.as_ref().map_or(0, |after| after.size);
                        if size > pinfold_tree::BUFFER as u64 {
                            Room::default().take(&self.spool.file, size).context(Spool::FAILURE)?;
                        }
                        *latest = Some((next, self.spool.len, Hasher::default()));
                    }
                }
                (DiffEvent::After(bytes), Some((_, _, hasher))) => {
                    hasher.update(&bytes);
                    self.spool.append(&bytes)?;
                }
                _ => {}
            }
        }
        latest.map_or(Ok(()), |it| self.add(mount, it))
    }

    fn add(&mut self, mount: &Mount, read: (Difference, u64, Hasher)) -> Result<()> {
        let (Difference { path, before, after, edited }, start, hasher) = read;
        let wrong = |what| garbled(format!("`{}` {what}", path.display()));
        let host = self.cows.on_host(&path).ok_or_else(|| wrong("is in no mount"))?;
        if path.iter().count() > MAX_DEPTH {
            return Err(too_deep());
        }
        let len = self.spool.len - start;
        let target = after.as_ref().and_then(|it| it.target.clone()).unwrap_or_default();
        let is_target = (1..=MAX_TARGET).contains(&target.len()) && !target.as_bytes().contains(&0);
        let after = match after.map(|it| (it.kind, it.mode, it.size)) {
            Some((FileKind::Directory, mode, _)) => State::directory(mode),
            _ if path == mount.guest => return Err(wrong("is a mount, and no directory")),
            Some((FileKind::File, mode, size)) if size == len => State::file(mode, hasher.digest()),
            Some((FileKind::Symlink, ..)) if is_target => State::Link(digest_of(target.as_bytes())),
            Some((FileKind::Other, ..)) => State::Special,
            Some(_) => return Err(wrong("came with the wrong content")),
            None => State::Absent,
        };

        let above = path.ancestors().zip(host.ancestors()).skip(1);
        for (guest, host) in above.take_while(|(guest, _)| guest.starts_with(&mount.guest)) {
            match self.steps.get(host) {
                None => _ = self.steps.insert(host.into(), Step::passage(guest)),
                Some(step) if step.guest != guest => return Err(twice(host)),
                Some(step) if step.after.is_directory() || after == State::Absent => break,
                Some(_) => return Err(wrong("is in no directory")),
            }
        }
        let role = if path.starts_with(&self.scope) { Role::Wanted } else { Role::Above };
        let (before, content) = (before.map(|it| (it.kind, it.size)), (start, len));
        let step = Step { role, before, after, edited, content, target, ..Step::passage(&path) };
        match self.steps.get(&host) {
            Some(other) if other.guest != path => Err(twice(&host)),
            Some(_) if step.after != State::Absent => Err(wrong("is out of order")),
            _ => Ok(_ = self.steps.insert(host, step)),
        }
    }

    pub(super) fn parent(&self, path: &Path) -> Option<&Step> {
        self.steps.get(path.parent()?)
    }

    /// The steps at and under a path on the host.
    pub(super) fn under(&self, path: &Path) -> impl Iterator<Item = (&PathBuf, &Step)> {
        let later = self.steps.range::<Path, _>((Bound::Included(path), Bound::Unbounded));
        later.take_while(move |(inner, _)| inner.starts_with(path))
    }

    pub(super) fn report(&self) -> Applied {
        let mut applied = Applied::default();
        for (host, step) in &self.steps {
            let forced = match step.fate {
                Fate::Write => None,
                Fate::Conflict(conflict) => Some(conflict),
                Fate::Leave(reason) if step.role == Role::Wanted => {
                    let is_objects =
                        |it: &&Path| it.file_name().is_some_and(|it| fold(it) == "objects");
                    let objects = step.guest.ancestors().find(is_objects);
                    let path =
                        objects.filter(|_| reason == Omission::GitObjects).unwrap_or(&step.guest);
                    let covers = |it: &LeftOut| it.reason == reason && path.starts_with(&it.path);
                    if !applied.left_out.last().is_some_and(covers) {
                        applied.left_out.push(LeftOut { path: path.into(), reason });
                    }
                    continue;
                }
                _ => continue,
            };
            let kind = match (step.found, &step.after) {
                (None, _) => DifferenceKind::Added,
                (_, State::Absent) => DifferenceKind::Deleted,
                _ => DifferenceKind::Modified,
            };
            let (path, host) = (step.guest.clone(), host.clone());
            applied.changes.push(AppliedChange { kind, path, host, forced });
        }
        applied
    }
}

fn twice(host: &Path) -> Error {
    Error::new(ErrorKind::Conflict, format!("two mounts changed `{}`", host.display()))
        .with_hint("apply one at a time, by naming its path inside")
}

//! Bringing the changes to `cow` mounts back to the host.

use std::fmt::{self, Write};
use std::path::{Path, PathBuf};

use pinfold_core::text::Printable;
use pinfold_core::{Contents, DifferenceKind, Error, ErrorKind, Result, SandboxInfo};
use serde::Serialize;

use super::cows::Cows;
use super::ledger::Ledger;
use super::plan::Plan;
use super::{Spool, absolute, judge, write};
use crate::Sandbox;
use crate::bridge::blocking;
use crate::sandbox::Shared;

/// How many conflicts an error names.
const MAX_NAMED: usize = 20;

/// How [`Sandbox::apply`] goes about it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Apply {
    /// Only work out what would happen.
    pub dry_run: bool,
    /// Take the sandbox's side in every conflict. What is left out stays out.
    pub force: bool,
}

/// What [`Sandbox::apply`] did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Applied {
    /// What it changed on the host.
    pub changes: Vec<AppliedChange>,
    /// What it did not bring back. A directory stands for the changes under it.
    pub left_out: Vec<LeftOut>,
}

/// One change to the host.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AppliedChange {
    /// What happened.
    pub kind: DifferenceKind,
    /// The path inside.
    pub path: PathBuf,
    /// The path on the host.
    pub host: PathBuf,
    /// The conflict that was overridden, if there was one.
    pub forced: Option<Conflict>,
}

/// A change that was not brought back.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LeftOut {
    /// The path inside.
    pub path: PathBuf,
    /// Why not.
    pub reason: Omission,
}

/// What the user did, since the sandbox was made, to a path that the sandbox changed too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Conflict {
    /// Changed or made it.
    Changed,
    /// Deleted it.
    Deleted,
    /// Moved it, or a directory above it, into place.
    Moved,
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Changed => "changed or made on the host",
            Self::Deleted => "deleted on the host",
            Self::Moved => "its directory may have been moved into place on the host",
        })
    }
}

/// Why a change is not brought back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Omission {
    /// It could make git run a program, or change git's configuration.
    GitSetting,
    /// It would delete or replace a git repository.
    GitRepository,
    /// It would delete or rewrite objects in a git repository.
    GitObjects,
    /// It is in pinfold's own home.
    Home,
    /// It is, or would replace, a device, socket or pipe.
    Special,
    /// The host has a later version of its own.
    HostIsNewer,
    /// It would remove a directory that still holds something.
    NotEmpty,
}

impl fmt::Display for Omission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::GitSetting => "it could configure git or make it run a program",
            Self::GitRepository => "it would delete or replace a git repository",
            Self::GitObjects => "git's objects are only ever added to",
            Self::Home => "it is part of pinfold's own state",
            Self::Special => "it is a special file",
            Self::HostIsNewer => "the host's version is newer",
            Self::NotEmpty => "the directory holds something that stays",
        })
    }
}

impl Sandbox {
    /// Makes its changes to `cow` mounts, at and under `path`, on the host. It may be in any state.
    ///
    /// If any would undo what the user has done since it was created, nothing is written and the
    /// error is a [conflict](ErrorKind::Conflict). No link is followed, and git's hooks and
    /// configuration are left out. It can be repeated, after more work or after an interruption.
    pub async fn apply(&self, path: impl AsRef<Path>, how: Apply) -> Result<Applied> {
        let (path, info) = (absolute(path.as_ref())?, self.describe_for_diff().await?);
        let (shared, cows) = (self.shared.clone(), Cows::of(&info.spec));
        let mounts = cows.reaching(&path);
        if mounts.is_empty() {
            let message = format!("`{}` has no `cow` mount at `{}`", name(&info), path.display());
            return Err(Error::invalid(message).with_hint(
                "`pinfold inspect` lists its mounts, and `pinfold cp` copies any file out",
            ));
        }
        let mut plan = Plan::new(cows, path, Spool::new(&shared.client)?);
        let still = self.shared.backend.provider.hold_still(self.id()).await?;
        for mount in mounts {
            // All of the mount, since a change needs the directories above it.
            let events = self.events(&*still, &info, &mount.guest, Contents::After).await?;
            plan = blocking(move || plan.read(&mount, events).map(|()| plan)).await?;
        }
        still.release().await?;
        blocking(move || carry_out(&shared, &info, plan, how)).await
    }
}

fn carry_out(sandbox: &Shared, info: &SandboxInfo, mut plan: Plan, how: Apply) -> Result<Applied> {
    let client = &sandbox.client;
    // Another sandbox may be on its way to the same files.
    let _turn = client.notes().lock()?;
    let mut ledger = Ledger::of(sandbox, info)?;
    judge::all(&mut plan, &ledger, client.home(), how.force)?;
    let applied = plan.report();
    if !how.force && applied.changes.iter().any(|change| change.forced.is_some()) {
        return Err(refusal(name(info), &plan, &applied));
    }
    write::check(&plan)?;
    if !how.dry_run {
        write::all(&plan, &mut ledger, |ledger| ledger.write(client, &info.id))?;
    }
    Ok(applied)
}

fn name(info: &SandboxInfo) -> &str {
    info.name.as_deref().unwrap_or(info.id.as_str())
}

fn refusal(sandbox: &str, plan: &Plan, applied: &Applied) -> Error {
    let conflicts: Vec<_> =
        applied.changes.iter().filter_map(|it| Some((it, it.forced?))).collect();
    let mut hint = String::from("both sides changed:\n");
    for (change, conflict) in conflicts.iter().take(MAX_NAMED) {
        let _ = writeln!(hint, "  {} ({conflict})", Printable(&change.host.to_string_lossy()));
    }
    if let more @ 1.. = conflicts.len().saturating_sub(MAX_NAMED) {
        let _ = writeln!(hint, "  and {more} more, which `--dry-run --force` lists");
    }
    let first = conflicts.first().map(|(change, _)| change);
    let mount = first.and_then(|change| plan.cows.holding(&change.path));
    let mount = mount.map_or(Path::new("/"), |mount| &mount.guest).display();
    let _ = write!(
        hint,
        "`--force` takes the sandbox's versions, `pinfold diff {sandbox} {mount} --patch` shows them,\n\
         and `pinfold cp {sandbox}:PATH DEST` copies one out to merge"
    );
    let first = first.map_or(Path::new(""), |change| &change.host).display();
    let cause = match conflicts.len() {
        1 => format!("`{first}` conflicts with the host"),
        count => format!("`{first}` and {} more conflict with the host", count - 1),
    };
    Error::new(ErrorKind::Conflict, format!("nothing of `{sandbox}` was applied"))
        .with_cause(cause)
        .with_hint(hint)
}

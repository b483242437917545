//! What an apply never writes: pinfold's own state, and what would make git act for the sandbox.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use pinfold_core::FileKind;

use super::git::{self, fold};
use super::judge::Dawn;
use super::ledger::{Ledger, State};
use super::plan::{Plan, Step};
use super::{Omission, index};

/// The names by which git knows a repository, whatever its directory is called.
const MARKERS: [&str; 4] = ["HEAD", "objects", "refs", "commondir"];
/// What must not come to life because a repository appears around it.
const SETTINGS: [&str; 4] = ["config", "config.worktree", "hooks", "commondir"];

/// One name on the way from `/` to a path.
struct Level {
    path: PathBuf,
    folded: String,
    is_repository: bool,
    /// It is a repository on the host already.
    exists: bool,
    /// The directories in it are repositories, as in `.git/modules`.
    holds_repositories: bool,
    /// It would become a repository, with settings that are there already.
    would_awaken: bool,
    loses_history: bool,
}

pub(super) struct Guard<'a> {
    plan: &'a Plan,
    ledger: &'a Ledger,
    dawn: Dawn,
    /// Whole trees, by their folded names, and whether each is pinfold's home.
    trees: BTreeSet<(Vec<String>, bool)>,
    /// The directory and name of each marker that the sandbox has.
    markers: BTreeSet<(&'a Path, &'static str)>,
    levels: Vec<Level>,
}

impl<'a> Guard<'a> {
    pub(super) fn new(plan: &'a Plan, ledger: &'a Ledger, dawn: Dawn, home: &Path) -> Self {
        let mounts = plan.cows.reaching(&plan.scope);
        let above = mounts.iter().flat_map(|mount| mount.host.ancestors());
        let mut worktrees: BTreeSet<&Path> = above.filter(|dir| has(dir, ".git")).collect();
        let mut markers = BTreeSet::new();
        for (path, step) in &plan.steps {
            let (Some(dir), Some(name)) = (path.parent(), path.file_name().map(fold)) else {
                continue;
            };
            worktrees.extend((name == ".git").then_some(dir));
            worktrees
                .extend((step.finds(FileKind::Directory) && has(path, ".git")).then_some(&**path));
            let marker = MARKERS.into_iter().find(|marker| marker.eq_ignore_ascii_case(&name));
            markers.extend(marker.filter(|_| step.after != State::Absent).map(|it| (dir, it)));
        }
        let named = worktrees.into_iter().flat_map(git::named_paths).map(|path| (path, false));
        let trees = named.chain([(home.into(), true)]).flat_map(|(path, is_home)| {
            git::spellings(&path).map(move |path| (path.iter().map(fold).collect(), is_home))
        });
        Self { plan, ledger, dawn, trees: trees.collect(), markers, levels: Vec::new() }
    }

    /// Why a step must be left out. It is cheapest in the order of the plan.
    pub(super) fn bars(&mut self, path: &Path, step: &Step) -> Option<Omission> {
        while self.levels.pop_if(|level| !path.starts_with(&level.path)).is_some() {}
        for name in path.iter().skip(self.levels.len()) {
            let outer = self.levels.last().map_or(Path::new(""), |level| &level.path);
            self.levels.push(self.level(outer.join(name)));
        }
        let names: Vec<&str> = self.levels.iter().map(|level| &*level.folded).collect();
        let is_link = matches!(step.after, State::Link(_));
        for (tree, is_home) in &self.trees {
            let in_line = tree.iter().zip(&names).all(|(a, b)| a == b);
            // A link above a tree would put another in its place.
            if in_line && (names.len() >= tree.len() || is_link || step.finds(FileKind::Symlink)) {
                return Some(if *is_home { Omission::Home } else { Omission::GitSetting });
            }
        }

        let (own, outer) = self.levels.split_last()?;
        if own.exists && !(step.after.is_directory() && step.finds(FileKind::Directory)) {
            return Some(Omission::GitRepository);
        }
        let is_marker = MARKERS.iter().any(|marker| marker.eq_ignore_ascii_case(&own.folded));
        if own.folded == ".git" && !step.after.is_directory()
            || is_marker && outer.last().is_some_and(|level| level.would_awaken)
        {
            return Some(Omission::GitSetting);
        }
        let is_index = own.folded == "index" || own.folded.starts_with("sharedindex.");
        if let Some(repository) = outer.last().filter(|level| level.is_repository && is_index)
            && matches!(step.after, State::File(..))
            && !index::is_confined(self.plan, &repository.path, step)
        {
            return Some(Omission::GitSetting);
        }
        let mut repositories = outer.iter().enumerate().filter(|(_, level)| level.is_repository);
        repositories.find_map(|(depth, level)| match level.loses_history {
            true => Some(Omission::GitRepository),
            false => bars_within(&names[depth + 1..], step),
        })
    }

    fn level(&self, path: PathBuf) -> Level {
        let folded = path.file_name().map_or("/".into(), fold);
        let outer = self.levels.last();
        let mut level = Level {
            is_repository: false,
            exists: false,
            holds_repositories: false,
            would_awaken: false,
            loses_history: false,
            folded,
            path,
        };
        let (path, step) = (&*level.path, self.plan.steps.get(&level.path));
        let by_place = level.folded == ".git" || outer.is_some_and(|it| it.holds_repositories);
        let is_plain = |it: &Step| !it.after.is_directory() && !it.finds(FileKind::Directory);
        if !by_place && step.is_some_and(is_plain) {
            return level;
        }
        let is_marked = |has: &dyn Fn(&'static str) -> bool| {
            has("HEAD") && (has("objects") && has("refs") || has("commondir"))
        };
        let will_have = |name| self.markers.contains(&(path, name)) || has(path, name);
        let (was_marked, will_be_marked) =
            (is_marked(&|name| has(path, name)), is_marked(&will_have));
        level.is_repository = by_place || will_be_marked;
        level.exists = was_marked || level.folded == ".git" && path.symlink_metadata().is_ok();
        // A submodule's name may have slashes in it.
        level.holds_repositories = outer.is_some_and(|outer| {
            outer.is_repository && matches!(&*level.folded, "modules" | "worktrees")
                || outer.holds_repositories && !will_have("HEAD")
        });
        level.would_awaken =
            will_be_marked && !level.exists && SETTINGS.iter().any(|it| has(path, it));
        level.loses_history = level.exists && self.loses_history(path);
        level
    }

    /// Whether objects that the user had are gone with no pack to hold them, as after
    /// `rm -rf .git && git init`.
    fn loses_history(&self, repository: &Path) -> bool {
        let is_lost = |step: &Step| {
            step.after == State::Absent
                && step.finds(FileKind::File)
                && step.found.is_some_and(|it| !self.dawn.precedes(it.stamp.modified))
                && !self.ledger.entries.contains_key(&step.guest)
        };
        let is_new = |step: &Step| step.found.is_none() && matches!(step.after, State::File(..));
        let [objects, packs, info] =
            ["objects", "objects/pack", "objects/info"].map(|it| repository.join(it));
        self.plan.under(&objects).any(|(path, step)| is_lost(step) && !path.starts_with(&info))
            && !self.plan.under(&packs).any(|(_, step)| is_new(step))
    }
}

/// This follows links, as git would. It only ever adds to what is left out.
fn has(dir: &Path, name: &str) -> bool {
    dir.join(name).symlink_metadata().is_ok()
}

/// Why a step is left out whose folded names within a repository are these.
fn bars_within(names: &[&str], step: &Step) -> Option<Omission> {
    let is_setting = match names {
        // Git reads through a link, and writes through one too.
        _ if matches!(step.after, State::Link(_)) || step.finds(FileKind::Symlink) => true,
        ["hooks" | "commondir" | "gitdir", ..] | ["remotes" | "branches", _, ..] => true,
        [name, ..] if name.split('.').next() == Some("config") => true,
        ["info", "attributes", ..] | ["objects", "info", "alternates" | "http-alternates", ..] => {
            true
        }
        // These hold commands, and the names of merge programs. Finishing with them is harmless.
        ["rebase-merge" | "rebase-apply" | "sequencer", ..] => step.after != State::Absent,
        _ => false,
    };
    let is_object = match names {
        ["objects", "info", ..] | ["objects", "pack", "multi-pack-index"] => false,
        ["objects", ..] => step.found.is_some(),
        _ => false,
    };
    is_setting.then_some(Omission::GitSetting).or(is_object.then_some(Omission::GitObjects))
}

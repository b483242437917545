//! Finding paths in the context or in a sandbox, by the same rules.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use pinfold_core::{Error, ErrorKind, Result};
use pinfold_dockerfile::Glob;
use pinfold_tree::tar::{Kind, Member};
use pinfold_tree::{MAX_DEPTH, too_deep};

/// As many as Linux follows.
const MAX_LINKS: usize = 40;
/// How many names a pattern may meet again, in directories that links give several paths.
const MAX_REPEATS: usize = 1 << 16;

/// The bytes of a regular file.
pub(super) type Content<'a> = &'a mut (dyn Read + Send);

/// Takes the members of a tree, each directory before what it holds.
pub(super) type Visitor<'a> = &'a mut dyn FnMut(Member, Content<'_>) -> Result<()>;

/// Says whether a member, and all that is under it, is unwanted.
pub(super) type Unwanted<'a> = &'a dyn Fn(&Member) -> bool;

/// Files to copy from or to. Paths are relative to its root and have no link in them; see
/// [`resolve`]. Every call blocks.
pub(super) trait Tree: Send + Sync {
    /// Describes a path, if it exists.
    fn stat(&self, path: &Path) -> Result<Option<Member>>;

    /// The names in a directory, each with whether it is a directory.
    fn list(&self, path: &Path) -> Result<Vec<(OsString, bool)>>;

    /// Visits `path`, whose own name is empty, and all under it. It need not heed `unwanted`.
    fn read(&self, path: &Path, unwanted: Unwanted<'_>, visit: Visitor<'_>) -> Result<()>;
}

/// Where a path leads.
pub(super) struct Resolved {
    pub(super) path: PathBuf,
    /// How many of its last names do not exist.
    pub(super) missing: usize,
    pub(super) is_directory: bool,
}

/// Follows every link in `path` as if the tree were all there is, so that none leads out of it.
pub(super) fn resolve(tree: &dyn Tree, path: &Path) -> Result<Resolved> {
    let reversed = |path: &Path| -> Vec<OsString> {
        let names =
            path.components().filter(|it| !matches!(it, Component::RootDir | Component::CurDir));
        names.rev().map(|name| name.as_os_str().into()).collect()
    };
    let mut at = Resolved { path: PathBuf::new(), missing: 0, is_directory: true };
    let (mut pending, mut links) = (reversed(path), 0);
    while let Some(name) = pending.pop() {
        if name == ".." {
            at.path.pop();
            at.missing = at.missing.saturating_sub(1);
            at.is_directory = at.missing == 0;
            continue;
        }
        at.path.push(name);
        let found = if at.is_directory { tree.stat(&at.path)? } else { None };
        match found.map(|member| member.kind) {
            Some(Kind::Symlink(target)) if links < MAX_LINKS => {
                at.path.pop();
                if target.has_root() {
                    at.path.clear();
                }
                pending.extend(reversed(&target));
                links += 1;
            }
            // A loop of links leads nowhere.
            None | Some(Kind::Symlink(_)) => {
                (at.missing, at.is_directory) = (at.missing + 1, false)
            }
            Some(kind) => at.is_directory = kind == Kind::Directory,
        }
    }
    Ok(at)
}

/// Describes `path`, following every link in it but a final one.
pub(super) fn locate(tree: &dyn Tree, path: &Path) -> Result<Option<Member>> {
    let Some((parent, name)) = path.parent().zip(path.file_name()) else { return tree.stat(path) };
    let parent = resolve(tree, parent)?;
    if parent.is_directory { tree.stat(&parent.path.join(name)) } else { Ok(None) }
}

/// The paths that exist and match `pattern`, in order. With `recursive`, a `**` spans directories.
pub(super) fn expand(tree: &dyn Tree, pattern: &str, recursive: bool) -> Result<BTreeSet<PathBuf>> {
    let mut repeats = 0;
    let mut paths = BTreeSet::from([PathBuf::new()]);
    for part in pattern.split('/').filter(|part| !part.is_empty()) {
        let glob = Glob::is_pattern(part).then(|| Glob::new(part)).transpose()?;
        let mut listed = BTreeSet::new();
        let mut list = |path: &Path| {
            let found = resolve(tree, path)?;
            let names = if found.is_directory { tree.list(&found.path)? } else { Vec::new() };
            repeats += if listed.insert(found.path) { 0 } else { names.len() };
            if repeats > MAX_REPEATS {
                let message = format!("`{pattern}` meets over 65,536 names again through links");
                return Err(Error::new(ErrorKind::LimitReached, message)
                    .with_hint("use fewer wildcards, or put the links in .dockerignore"));
            }
            Ok(names)
        };
        let mut pending = Vec::from_iter(std::mem::take(&mut paths));
        while let Some(path) = pending.pop() {
            match &glob {
                None => paths.extend(locate(tree, &path.join(part))?.map(|_| path.join(part))),
                Some(_) if path.iter().count() > MAX_DEPTH => return Err(too_deep()),
                Some(_) if recursive && part == "**" => {
                    let directories =
                        list(&path)?.into_iter().filter(|(_, is_directory)| *is_directory);
                    pending.extend(directories.map(|(name, _)| path.join(name)));
                    paths.insert(path);
                }
                Some(glob) => {
                    // Docker would silently miss a file with a name such as `[id].js`.
                    let matches =
                        |name: &OsStr| name == part || glob.matches(&name.to_string_lossy());
                    let names = list(&path)?.into_iter().filter(|(name, _)| matches(name));
                    paths.extend(names.map(|(name, _)| path.join(name)));
                }
            }
        }
    }
    Ok(paths)
}

/// `base` and then `rest`, with no slash at the end even if `rest` is empty.
pub(super) fn joined(base: &Path, rest: &Path) -> PathBuf {
    base.components().chain(rest.components()).collect()
}

//! Reading what a transfer names, and the digest of that.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use pinfold_core::{Context, Digest, Error, ErrorKind, Result};
use pinfold_dockerfile::{Glob, Source, Transfer, clean};
use pinfold_image::Hasher;
use pinfold_tree::tar::{self, Kind, Member};

use super::packed::decompress;
use super::tree::{Content, Tree, expand, joined, locate, resolve};
use crate::bridge::blocking;

/// What a member is to the destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// It goes under that directory. With an empty path, it only calls for the directory.
    Entry,
    /// It is a file that was named by itself, and so may become the destination.
    Lone,
    /// It is an archive to unpack there.
    Archive,
}

pub(super) type Taker<'a> = &'a mut dyn FnMut(Role, Member, Content<'_>) -> Result<()>;

/// A path that a source names.
struct Match {
    role: Role,
    /// What is there, under a path with no link in it.
    found: Member,
    /// Its path under the destination.
    name: PathBuf,
    /// With `--parents`, the directory that `name` starts from.
    base: PathBuf,
}

/// Fails if a source is missing, or cannot be unpacked.
pub(super) fn check(tree: &dyn Tree, transfer: &Transfer) -> Result<()> {
    transfer.sources.iter().try_for_each(|source| match source {
        Source::Path(path) => find(tree, transfer, path).map(drop),
        Source::Inline { .. } => Ok(()),
    })
}

pub(super) async fn digest(tree: Arc<dyn Tree>, transfer: Arc<Transfer>) -> Result<Digest> {
    blocking(move || read(&*tree, &transfer, &mut |_, _, _| Ok(()))).await
}

/// Gives the sources to `take`, and returns the digest of all that it was given but the times.
pub(super) fn read(tree: &dyn Tree, transfer: &Transfer, take: Taker<'_>) -> Result<Digest> {
    let mut reader =
        Reader { tree, transfer, take, hasher: Hasher::default(), waiting: Vec::new() };
    for source in &transfer.sources {
        match source {
            Source::Path(path) => {
                find(tree, transfer, path)?.iter().try_for_each(|it| reader.read(it))?
            }
            Source::Inline { name, content } => {
                let kind = Kind::File(content.len() as u64);
                let member = Member::new(tar::confined(name.as_ref())?, kind, 0o644);
                let modified = UNIX_EPOCH.elapsed().unwrap_or_default();
                reader.give(Role::Lone, Member { modified, ..member }, &mut content.as_bytes())?;
            }
        }
    }
    Ok(reader.hasher.digest())
}

fn find(tree: &dyn Tree, transfer: &Transfer, source: &str) -> Result<Vec<Match>> {
    let missing = |path: &Path| {
        let message = |place| format!("there is no `{}` in {place}", path.display());
        match &transfer.from {
            Some(from) => Error::new(ErrorKind::NotFound, message(format!("`{from}`"))),
            None => Error::new(ErrorKind::NotFound, message("the context".into())).with_hint(
                "a build sees only what is inside its directory and not in .dockerignore, even through a link",
            ),
        }
    };
    let rooted = |path| clean(&format!("/{path}"));
    let paths = expand(tree, &rooted(source), transfer.parents)?;
    if paths.is_empty() && !Glob::is_pattern(source) {
        return Err(missing(source.as_ref()));
    }
    let pivot =
        source.split_once("/./").map_or(0, |(base, _)| Path::new(&rooted(base)).iter().count() - 1);
    let (mut matches, mut previous) = (Vec::new(), None::<&PathBuf>);
    for path in &paths {
        // A `**` also matches what is inside a directory that it has matched.
        if previous.is_some_and(|previous| path.starts_with(previous)) {
            continue;
        }
        previous = Some(path);
        let found = match transfer.parents {
            true => locate(tree, path)?,
            false => {
                let target = resolve(tree, path)?;
                if target.missing == 0 { tree.stat(&target.path)? } else { None }
            }
        };
        let found = found.ok_or_else(|| missing(path))?;
        let own_name = || path.file_name().unwrap_or_default().into();
        let (role, name) = match found.kind {
            _ if transfer.parents => (Role::Entry, path.iter().skip(pivot).collect()),
            Kind::Directory => (Role::Entry, PathBuf::new()),
            Kind::File(_) if transfer.unpack && is_archive(tree, &found.path)? => {
                (Role::Archive, own_name())
            }
            _ => (Role::Lone, own_name()),
        };
        matches.push(Match {
            role,
            found,
            name: tar::confined(&name)?,
            base: path.iter().take(pivot).collect(),
        });
    }
    Ok(matches)
}

/// Like Docker, this goes by a file's content and not by its name.
fn is_archive(tree: &dyn Tree, path: &Path) -> Result<bool> {
    let mut is_tar = false;
    tree.read(path, &|_| false, &mut |_, content| {
        let Ok(mut input) = decompress(content) else { return Ok(()) };
        match input.fill_buf() {
            Ok(_) => is_tar = matches!(tar::Reader::new(input).next_member(), Ok(Some(_))),
            Err(error) if error.kind() == io::ErrorKind::OutOfMemory => {
                let message = format!("cannot look into `{}`", path.display());
                return Err(Error::new(ErrorKind::LimitReached, message)
                    .with_cause("its dictionary takes over 128 MiB")
                    .with_hint("compress it with `xz -9` or less, or COPY it"));
            }
            Err(_) => {}
        }
        Ok(())
    })?;
    Ok(is_tar)
}

struct Reader<'a> {
    tree: &'a dyn Tree,
    transfer: &'a Transfer,
    take: Taker<'a>,
    hasher: Hasher,
    /// Excluded directories above the latest member, which are needed if something in them is.
    waiting: Vec<Member>,
}

impl Reader<'_> {
    fn read(&mut self, Match { role, found, name, base }: &Match) -> Result<()> {
        let (tree, exclude) = (self.tree, &self.transfer.exclude);
        self.waiting.clear();
        for parent in name.ancestors().skip(1).filter(|_| self.transfer.parents) {
            let directory = tree.stat(&resolve(tree, &joined(base, parent))?.path)?;
            self.waiting.splice(..0, directory.map(|it| Member { path: parent.into(), ..it }));
        }
        if !matches!(found.kind, Kind::Directory | Kind::File(_)) {
            return self.offer(
                *role,
                Member { path: name.clone(), ..found.clone() },
                &mut io::empty(),
            );
        }
        let unwanted = |member: &Member| {
            let path = joined(name, &member.path);
            exclude.excludes(&path)
                && !(member.kind == Kind::Directory && exclude.may_spare_under(&path))
        };
        tree.read(&found.path, &unwanted, &mut |mut member, content| {
            let (source, path) = (joined(&found.path, &member.path), joined(name, &member.path));
            if let Kind::HardLink(first) = &mut member.kind {
                *first = joined(name, first);
                if exclude.excludes(first) {
                    // The name that came with its content was excluded.
                    return tree.read(&source, &|_| false, &mut |file, content| {
                        self.offer(*role, Member { path: path.clone(), ..file }, content)
                    });
                }
            }
            self.offer(*role, Member { path, ..member }, content)
        })
    }

    /// Gives a member on, unless it is excluded.
    fn offer(&mut self, role: Role, member: Member, content: Content<'_>) -> Result<()> {
        self.waiting.retain(|directory| member.path.starts_with(&directory.path));
        if self.transfer.exclude.excludes(&member.path) {
            self.waiting.extend((member.kind == Kind::Directory).then_some(member));
            return Ok(());
        }
        for directory in std::mem::take(&mut self.waiting) {
            self.give(Role::Entry, directory, &mut io::empty())?;
        }
        self.give(role, member, content)
    }

    fn give(&mut self, role: Role, member: Member, content: Content<'_>) -> Result<()> {
        // The directory whose contents are copied is not copied itself, as a rule.
        let timeless = match member.path.as_os_str().is_empty() && !self.transfer.with_root {
            true => None,
            false => Some(Member { modified: Duration::ZERO, ..member.clone() }),
        };
        self.hasher.update(format!("{role:?} {timeless:?}").as_bytes());
        let size = if let Kind::File(size) = member.kind { size } else { 0 };
        let mut content = Hashed { input: content.take(size), hasher: &mut self.hasher };
        let path = member.path.clone();
        (self.take)(role, member, &mut content)?;
        let rest = io::copy(&mut content, &mut io::sink());
        rest.map(drop).with_context(|| format!("cannot read `{}`", path.display()))
    }
}

/// Hashes a file as it is read, and fails if that is shorter than was said.
struct Hashed<'a, R> {
    input: io::Take<R>,
    hasher: &'a mut Hasher,
}

impl<R: Read> Read for Hashed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.input.read(buffer)?;
        if len == 0 && !buffer.is_empty() && self.input.limit() > 0 {
            return Err(io::Error::other("it shrank while it was read"));
        }
        self.hasher.update(&buffer[..len]);
        Ok(len)
    }
}

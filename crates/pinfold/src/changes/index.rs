//! Git's index, which both sides rewrite all the time, and which git trusts.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use pinfold_core::units::MIB;

use super::Omission;
use super::git::{self, fold};
use super::host::Host;
use super::plan::{Fate, Plan, Step};

const MAX_INDEX: u64 = 256 * MIB;
/// The longest name whose length an entry's flags can hold.
const MAX_NAME: usize = 0xfff;
const HAS_MORE_FLAGS: usize = 0x4000;

/// Settles a conflict on git's index where that loses nothing. Even `git status` rewrites it, on
/// both sides, so otherwise nearly every apply would be refused.
pub(super) fn fate(plan: &Plan, host: &mut Host, path: &Path) -> io::Result<Option<Fate>> {
    if !path.ends_with("index") || host.look(&path.with_file_name("HEAD"))?.is_none() {
        return Ok(None);
    }
    let heads = ["HEAD", "logs/HEAD", "refs/heads"].map(|name| path.with_file_name(name));
    let has_moved = heads.iter().any(|head| plan.under(head).any(|(_, step)| step.acts()));
    let index = host.read(path, MAX_INDEX)?;
    Ok(match (index.starts_with(b"DIRC"), has_moved) {
        (false, _) => None,
        (true, false) => Some(Fate::Leave(Omission::HostIsNewer)),
        (true, true) => is_a_stored_tree(&index).then_some(Fate::Write),
    })
}

/// Whether nothing is staged in an index: staging sets the count at the root of its cached tree
/// to -1.
fn is_a_stored_tree(index: &[u8]) -> bool {
    let root = index.windows(10).rfind(|it| it.starts_with(b"TREE") && it[4] == 0 && it[8] == 0);
    root.is_some_and(|root| root[9].is_ascii_digit())
}

/// Whether the sandbox's index lists only files of the worktree. A checkout writes whatever is
/// listed, be it `.git/hooks/post-checkout` or `../.profile`.
pub(super) fn is_confined(plan: &Plan, repository: &Path, step: &Step) -> bool {
    let (start, len) = step.content;
    let mut index = vec![0; len.min(MAX_INDEX) as usize];
    plan.spool.file.read_exact_at(&mut index, start).is_ok()
        && check_names(&index, git::id_length(repository)).is_some()
}

fn check_names(mut index: &[u8], id_length: usize) -> Option<()> {
    let number = |bytes: &[u8]| bytes.iter().fold(0, |sum, byte| sum << 8 | usize::from(*byte));
    let header = index.split_off(..12)?.strip_prefix(b"DIRC")?;
    let (version, count, mut name) = (number(&header[..4]), number(&header[4..]), Vec::new());
    for _ in 0..count {
        let whole = index.len();
        let flags = number(&index.split_off(..42 + id_length)?[40 + id_length..]);
        index.split_off(..if flags & HAS_MORE_FLAGS == 0 { 0 } else { 2 })?;
        // From version 4, a name starts with how much of the last one to drop.
        let dropped = match (version, index) {
            (2 | 3, _) => name.len(),
            (4, [low @ ..0x80, ..]) => index.split_off(..1).map(|_| usize::from(*low))?,
            (4, [high, low @ ..0x80, ..]) => index
                .split_off(..2)
                .map(|_| (usize::from(*high) - 0x7f) << 7 | usize::from(*low))?,
            _ => return None,
        };
        name.truncate(name.len().checked_sub(dropped)?);
        name.extend(index.split_off(..index.iter().position(|byte| *byte == 0)?)?);
        index.split_off(..if version == 4 { 1 } else { 8 - (whole - index.len()) % 8 })?;

        let escapes = |part: &[u8]| part == b".." || fold(OsStr::from_bytes(part)) == ".git";
        let is_outside = name.starts_with(b"/") || name.split(|byte| *byte == b'/').any(escapes);
        if is_outside || name.len() >= MAX_NAME || name.len() != flags & MAX_NAME {
            return None;
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_lists_nothing_outside_the_worktree() {
        let passes = |name: &str| {
            let mut index =
                [&b"DIRC\0\0\0\x02\0\0\0\x01"[..], &[0; 61], &[name.len() as u8]].concat();
            index.extend(name.bytes().chain([0; 8]));
            assert_eq!(check_names(&index[..index.len() - 8], 20), None);
            check_names(&index, 20).is_some()
        };
        assert!(passes("src/.gitignore"));
        assert_eq!(["../a", "/a", "a/.GIT/config"].map(passes), [false; 3]);
    }
}

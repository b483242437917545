//! Changes as a patch in git's format.

use std::borrow::Cow;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use pinfold_core::units::MIB;
use pinfold_core::{DiffEvent, Difference, FileKind, Result, Version};
use similar::algorithms::{Capture, Replace, myers};
use similar::{DiffOp, DiffTag, group_diff_ops};

use super::Spool;
use super::events::garbled;
use super::git::fold;

/// The largest file whose lines are shown.
pub(super) const MAX_TEXT: u64 = 8 * MIB;
const MAX_LINES: usize = 1_000_000;
/// How far git looks for the NUL that makes a file binary.
const SNIFF: usize = 8000;
const CONTEXT: usize = 3;
/// After these, hunks are still right but no longer the smallest.
const TIME_FOR_A_FILE: Duration = Duration::from_secs(1);
const TIME_FOR_ALL: Duration = Duration::from_secs(10);
const LINK_MODE: u32 = 0o120000;

/// One side of a change, as git sees it.
#[derive(Clone, Copy)]
struct Blob<'a> {
    mode: u32,
    /// Unless it is too large.
    content: Option<&'a [u8]>,
}

pub(super) fn write(
    events: impl Iterator<Item = Result<DiffEvent>>,
    base: &Path,
    spool: &mut Spool,
) -> Result<()> {
    let (mut latest, mut contents) = (None, [Vec::new(), Vec::new()]);
    let mut time_left = TIME_FOR_ALL;
    let mut finish = |difference: Option<Difference>, contents: [Vec<u8>; 2]| {
        let Some(difference) = difference else { return Ok(()) };
        let began = Instant::now();
        let text = describe(&difference, &contents, base, began + time_left.min(TIME_FOR_A_FILE));
        time_left = time_left.saturating_sub(began.elapsed());
        spool.append(&text)
    };
    for event in events {
        let (content, bytes) = match event? {
            DiffEvent::Path(next) => {
                finish(latest.replace(next), std::mem::take(&mut contents))?;
                continue;
            }
            DiffEvent::Before(bytes) => (&mut contents[0], bytes),
            DiffEvent::After(bytes) => (&mut contents[1], bytes),
        };
        if (content.len() + bytes.len()) as u64 > MAX_TEXT {
            return Err(garbled("a file is longer than it was said to be"));
        }
        content.extend_from_slice(&bytes);
    }
    finish(latest, contents)
}

fn describe(change: &Difference, contents: &[Vec<u8>; 2], base: &Path, until: Instant) -> Vec<u8> {
    let Difference { path, before, after, .. } = change;
    let name = path.strip_prefix(base).ok().filter(|name| !name.as_os_str().is_empty());
    let name = name.unwrap_or(path.file_name().unwrap_or_default().as_ref());
    let mut text = Vec::new();
    if name.iter().any(|part| fold(part) == ".git") {
        return text;
    }
    let is_small = before.iter().chain(after).all(|version| version.size <= MAX_TEXT);
    let old = before.as_ref().and_then(|it| blob(it, is_small.then_some(&contents[0])));
    let new = after.as_ref().and_then(|it| blob(it, is_small.then_some(&contents[1])));
    match (old, new) {
        // Git has no single entry for a change of kind.
        (Some(a), Some(b)) if (a.mode == LINK_MODE) != (b.mode == LINK_MODE) => {
            entry(&mut text, name, old, None, until);
            entry(&mut text, name, None, new, until);
        }
        _ => entry(&mut text, name, old, new, until),
    }
    text
}

fn blob<'a>(version: &'a Version, content: Option<&'a [u8]>) -> Option<Blob<'a>> {
    match version.kind {
        FileKind::File if version.mode & 0o100 == 0 => Some(Blob { mode: 0o100644, content }),
        FileKind::File => Some(Blob { mode: 0o100755, content }),
        FileKind::Symlink => {
            Some(Blob { mode: LINK_MODE, content: Some(version.target.as_ref()?.as_bytes()) })
        }
        FileKind::Directory | FileKind::Other => None,
    }
}

fn entry(text: &mut Vec<u8>, name: &Path, old: Option<Blob>, new: Option<Blob>, until: Instant) {
    let modes = match (old.map(|it| it.mode), new.map(|it| it.mode)) {
        (None, Some(mode)) => format!("new file mode {mode:o}\n"),
        (Some(mode), None) => format!("deleted file mode {mode:o}\n"),
        (Some(old), Some(new)) if old != new => format!("old mode {old:o}\nnew mode {new:o}\n"),
        _ => String::new(),
    };
    let contents = [old, new].map(|side| side.map_or(Some(&[][..]), |blob| blob.content));
    let is_same = contents[0].is_some() && contents[0] == contents[1];
    if is_same && modes.is_empty() {
        return;
    }
    let [a, b] = ["a/", "b/"].map(|prefix| quoted(prefix, name));
    text.extend(format!("diff --git {a} {b}\n{modes}").as_bytes());
    if is_same {
        return;
    }
    let [a, b] = [old.and(Some(&*a)), new.and(Some(&*b))].map(|it| it.unwrap_or("/dev/null"));
    let [Some(old), Some(new)] = contents.map(|content| lines(content?)) else {
        return text.extend(format!("Binary files {a} and {b} differ\n").as_bytes());
    };
    // The tab tells `patch` where a name with spaces ends.
    let [a, b] =
        [a, b].map(|it| if it.contains(' ') { Cow::from(format!("{it}\t")) } else { it.into() });
    text.extend(format!("--- {a}\n+++ {b}\n").as_bytes());
    let mut edits = Replace::new(Capture::new());
    let Ok(()) =
        myers::diff_deadline(&mut edits, &old, 0..old.len(), &new, 0..new.len(), Some(until));
    for edits in group_diff_ops(edits.into_inner().into_ops(), CONTEXT) {
        hunk(text, &edits, &old, &new);
    }
}

/// The lines of a file, with their ends, unless it is not text.
fn lines(content: &[u8]) -> Option<Vec<&[u8]>> {
    let lines = content.split_inclusive(|byte| *byte == b'\n');
    let is_binary = content.iter().take(SNIFF).any(|byte| *byte == 0);
    (!is_binary && lines.clone().nth(MAX_LINES).is_none()).then(|| lines.collect())
}

fn hunk(text: &mut Vec<u8>, edits: &[DiffOp], old: &[&[u8]], new: &[&[u8]]) {
    let [from, to] = [DiffOp::old_range, DiffOp::new_range].map(|range| {
        let start = edits.first().map_or(0, |edit| range(edit).start);
        match edits.iter().map(|edit| range(edit).len()).sum() {
            0 => format!("{start},0"),
            1 => format!("{}", start + 1),
            len @ 2usize.. => format!("{},{len}", start + 1),
        }
    });
    text.extend(format!("@@ -{from} +{to} @@\n").as_bytes());
    let mut show = |sign, lines: &[&[u8]]| {
        for line in lines {
            text.push(sign);
            text.extend(*line);
            if !line.ends_with(b"\n") {
                text.extend(b"\n\\ No newline at end of file\n");
            }
        }
    };
    for edit in edits {
        if edit.tag() == DiffTag::Equal {
            show(b' ', &old[edit.old_range()]);
        } else {
            show(b'-', &old[edit.old_range()]);
            show(b'+', &new[edit.new_range()]);
        }
    }
}

/// A name as git writes it: in quotes, with escapes, unless it is all plain ASCII.
fn quoted(prefix: &str, name: &Path) -> String {
    let mut text = String::from(prefix);
    for &byte in name.as_os_str().as_bytes() {
        match byte {
            b'"' | b'\\' | b'\t' | b'\n' | b'\r' => text.extend(char::from(byte).escape_default()),
            b' '..=b'~' => text.push(byte.into()),
            _ => text += &format!("\\{byte:03o}"),
        }
    }
    if text.contains('\\') { format!("\"{text}\"") } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patch(name: &str, old: &[u8], new: &[u8], until: Instant) -> String {
        let [old, new] = [old, new].map(|it| Some(Blob { mode: 0o100644, content: Some(it) }));
        let mut text = Vec::new();
        entry(&mut text, name.as_ref(), old, new, until);
        String::from_utf8(text).unwrap()
    }

    #[test]
    fn names_and_last_lines_are_written_as_git_does() {
        let expected = r#"diff --git "a/\303\251\n\"" "b/\303\251\n\""
--- "a/\303\251\n\""
+++ "b/\303\251\n\""
@@ -1,2 +1,2 @@
 same
-old
+new
\ No newline at end of file
"#;
        let later = Instant::now() + TIME_FOR_ALL;
        assert_eq!(patch("é\n\"", b"same\nold\n", b"same\nnew", later), expected);
        assert!(patch("f", b"a", b"\0", later).ends_with("\nBinary files a/f and b/f differ\n"));
    }

    #[test]
    fn a_hunk_made_without_time_is_still_whole() {
        let text = |step| (0..5000).map(|n| format!("{}\n", n * step % 97)).collect::<String>();
        let (old, new) = (text(5), text(7));
        let patch = patch("f", old.as_bytes(), new.as_bytes(), Instant::now());
        let count = |sign| patch.lines().skip(3).filter(|line| line.starts_with(sign)).count();
        assert!(count('+') > 0 && count('+') == count('-'));
    }
}

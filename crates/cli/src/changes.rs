//! `diff` and `apply`.

use std::fmt::Write as _;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use clap::Args;
use futures_util::TryStreamExt;
use pinfold::text::Printable;
use pinfold::{Apply, ByteStream, Client, Context, DifferenceKind, Result, Version};
use serde_json::{Value, json};

use crate::args::{Format, Target};
use crate::{print, stdio};

#[derive(Args)]
#[command(after_help = "\
Examples:
  pinfold diff dev
  pinfold diff dev /work --patch | git apply

A `cow` mount is compared with the host as it is now, and all else with the image.")]
pub(crate) struct DiffArgs {
    #[command(flatten)]
    target: Target,
    /// Show only what is at and under this path inside
    #[arg(default_value = "/")]
    path: PathBuf,
    /// Print a patch in git's format, with names relative to PATH
    #[arg(short, long, conflicts_with = "json")]
    patch: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  pinfold apply dev --dry-run
  pinfold apply dev /work/src

If you have changed any of the same files, nothing is written. Git's hooks and configuration are
always left out.")]
pub(crate) struct ApplyArgs {
    #[command(flatten)]
    target: Target,
    /// Apply only what is at and under this path inside
    #[arg(default_value = "/")]
    path: PathBuf,
    /// List what would happen, and write nothing
    #[arg(short = 'n', long)]
    dry_run: bool,
    /// Overwrite your own changes where they conflict
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    format: Format,
}

fn line(kind: DifferenceKind, path: &Path) -> String {
    let letter = match kind {
        DifferenceKind::Added => 'A',
        DifferenceKind::Modified => 'M',
        DifferenceKind::Deleted => 'D',
    };
    format!("{letter} {}", Printable(&path.to_string_lossy()))
}

pub(crate) async fn diff(client: &Client, args: DiffArgs) -> Result<()> {
    let sandbox = client.get(&args.target.sandbox).await?;
    if args.patch {
        return print_patch(sandbox.patch(&args.path).await?).await;
    }
    let differences = sandbox.diff(&args.path).await?.into_iter();
    if !args.format.json {
        return print::data(
            &differences.map(|it| line(it.kind(), &it.path) + "\n").collect::<String>(),
        );
    }
    let version = |version: &Version| {
        let target = version.target.as_ref().map(|target| target.to_string_lossy());
        json!({ "kind": version.kind, "mode": version.mode, "size": version.size, "target": target })
    };
    print::json(&Value::from_iter(differences.map(|it| {
        json!({
            "path": it.path.to_string_lossy(),
            "change": it.kind(),
            "before": it.before.as_ref().map(version),
            "after": it.after.as_ref().map(version),
        })
    })))
}

async fn print_patch(mut patch: ByteStream) -> Result<()> {
    let (is_terminal, mut unfinished) = (io::stdout().is_terminal(), Vec::new());
    while let Some(mut bytes) = patch.try_next().await? {
        if is_terminal {
            // By whole lines, since a chunk may end within a character.
            let last = bytes.iter().rposition(|byte| *byte == b'\n');
            let rest = bytes.split_off(last.map_or(0, |last| last + 1));
            if !bytes.is_empty() {
                unfinished.extend_from_slice(&bytes);
                bytes = escaped(&std::mem::take(&mut unfinished)).into();
            }
            unfinished.extend_from_slice(&rest);
        }
        match stdio::write_all(io::stdout(), &bytes) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            written => written.context("cannot write to standard output")?,
        }
    }
    Ok(())
}

/// Lines that cannot drive a terminal.
fn escaped(lines: &[u8]) -> String {
    let mut text = String::new();
    for chunk in lines.utf8_chunks() {
        for piece in chunk.valid().split_inclusive(['\n', '\t']) {
            let body = piece.trim_end_matches(['\n', '\t']);
            let _ = write!(text, "{}{}", Printable(body), &piece[body.len()..]);
        }
        let _ = write!(text, "{}", chunk.invalid().escape_ascii());
    }
    text
}

pub(crate) async fn apply(client: &Client, args: ApplyArgs) -> Result<()> {
    let ApplyArgs { target, path, dry_run, force, format } = args;
    let applied = client.get(&target.sandbox).await?.apply(path, Apply { dry_run, force }).await?;
    if format.json {
        let changes = applied.changes.iter().map(|it| {
            let (path, host) = (it.path.to_string_lossy(), it.host.to_string_lossy());
            json!({ "path": path, "host": host, "change": it.kind, "forced": it.forced })
        });
        let left_out = applied.left_out.iter();
        let left_out =
            left_out.map(|it| json!({ "path": it.path.to_string_lossy(), "reason": it.reason }));
        let (changes, left_out) = (Value::from_iter(changes), Value::from_iter(left_out));
        return print::json(
            &json!({ "dry_run": dry_run, "changes": changes, "left_out": left_out }),
        );
    }
    let mut text = String::new();
    for change in &applied.changes {
        let forced = change.forced.map(|conflict| format!("  (forced: {conflict})"));
        let _ = writeln!(text, "{}{}", line(change.kind, &change.path), forced.unwrap_or_default());
    }
    print::data(&text)?;
    for it in &applied.left_out {
        print::note(&format!("left out {}: {}", Printable(&it.path.to_string_lossy()), it.reason));
    }
    if applied.changes.is_empty() {
        print::note("there is nothing to apply");
    } else if dry_run {
        print::note("this was a dry run, and nothing was written");
    }
    Ok(())
}

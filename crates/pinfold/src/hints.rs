//! Advice that only the host can give.

use std::env;
use std::path::{Path, PathBuf};

use pinfold_core::{Error, ErrorKind, Root, Shortfall};

use crate::sandbox::Shared;

/// If the `host` image lacks a program that the host has elsewhere, says how to bring it in.
pub(crate) async fn for_missing_program(error: Error, program: &Path, sandbox: &Shared) -> Error {
    if error.kind() != ErrorKind::NotFound || error.hint().is_some() {
        return error;
    }
    let on_host_image = sandbox
        .backend
        .provider
        .inspect(&sandbox.id)
        .await
        .is_ok_and(|info| info.spec.root == Root::Host);
    match locate(program).filter(|_| on_host_image).and_then(|found| advice(&found)) {
        Some(hint) => error.with_hint(hint),
        None => error,
    }
}

/// If the last of a failed command's output shows that it wanted a second user, says how to get one.
pub(crate) fn for_missing_users(output: &[u8], shortfall: &Shortfall) -> Option<Error> {
    let is_symptom = |line: &str| {
        let names_ids = ["chown", "chgrp", "ownership", "uid", "gid", "group"]
            .iter()
            .any(|word| line.contains(word));
        names_ids && line.contains("Invalid argument") || line.contains("setgroups")
    };
    String::from_utf8_lossy(output).lines().any(is_symptom).then(|| {
        Error::new(
            ErrorKind::Unsupported,
            "the command needed a second user or group, and this sandbox has only one",
        )
        .with_cause(&shortfall.reason)
        .with_hint(&shortfall.fix)
    })
}

fn locate(program: &Path) -> Option<PathBuf> {
    let found = match program.components().count() {
        1 => env::split_paths(&env::var_os("PATH")?)
            .map(|dir| dir.join(program))
            .find(|path| path.is_file()),
        _ => Some(program.to_owned()),
    };
    found?.canonicalize().ok().filter(|path| path.is_file())
}

fn advice(found: &Path) -> Option<String> {
    let dir = found.parent()?;
    // A program in a `bin` usually needs the `lib` beside it, but a home or a tool's own
    // directory, such as `~/.cargo`, holds credentials.
    let is_prefix = |prefix: &&Path| {
        let hidden =
            prefix.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        let too_wide = prefix.parent().is_none()
            || env::home_dir().is_some_and(|home| home.starts_with(prefix));
        dir.ends_with("bin") && prefix.join("lib").is_dir() && !hidden && !too_wide
    };
    let needed = dir.parent().filter(is_prefix).unwrap_or(found).display().to_string();
    let found = found.display().to_string();
    Some(format!(
        "the host has it: add `--mount {}` and run `{}`",
        quote(&format!("{needed}:{needed}")),
        quote(&found)
    ))
}

/// Makes `word` safe to paste into a shell.
fn quote(word: &str) -> String {
    match word.chars().all(|c| c.is_alphanumeric() || "/._-:+@".contains(c)) {
        true => word.into(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

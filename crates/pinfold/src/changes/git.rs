//! What an apply must know about git's names and settings. Git itself is never run.

use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};
use std::{env, fs};

const MAX_CONFIGS: usize = 64;

/// A name as the most forgiving filesystem would compare it.
pub(super) fn fold(name: &OsStr) -> String {
    let is_ignored = |c: &char| matches!(c, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    let name: String = name.to_string_lossy().chars().filter(|c| !is_ignored(c)).collect();
    match name.trim_end_matches(['.', ' ']).to_uppercase().to_lowercase() {
        short if short == "git~1" => ".git".into(),
        folded => folded,
    }
}

/// A path as it is written, and with the links resolved that exist on its way.
pub(super) fn spellings(path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let tidy = |path: &Path| {
        path.components().fold(PathBuf::new(), |mut tidy, part| {
            match part {
                Component::ParentDir => _ = tidy.pop(),
                part => tidy.push(part),
            }
            tidy
        })
    };
    let resolve =
        |known: &Path| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?));
    let resolved = path.ancestors().find_map(resolve);
    [Some(tidy(path)), resolved.as_deref().map(tidy)].into_iter().flatten()
}

fn text(path: &Path) -> Option<String> {
    let bytes = path.is_file().then(|| fs::read(path).ok())??;
    Some(String::from_utf8_lossy(&bytes).into())
}

/// The path that a file such as a submodule's `.git` holds after `prefix`.
fn pointed_to(file: &Path, prefix: &str) -> Option<PathBuf> {
    Some(file.with_file_name(text(file)?.strip_prefix(prefix)?.trim()))
}

fn common_dir(repository: &Path) -> PathBuf {
    pointed_to(&repository.join("commondir"), "").unwrap_or(repository.into())
}

/// How many bytes the ids of a repository's objects have.
pub(super) fn id_length(repository: &Path) -> usize {
    let config = text(&common_dir(repository).join("config")).unwrap_or_default();
    let format = variables(&config).into_iter().rfind(|(key, _)| key == "extensions.objectformat");
    if format.is_some_and(|(_, format)| format == "sha256") { 32 } else { 20 }
}

/// What git runs or is configured by, for the worktree at `top`, wherever that is: its hooks'
/// directory, the targets of hooks that are links, included files and the file monitor.
pub(super) fn named_paths(top: &Path) -> Vec<PathBuf> {
    let own = pointed_to(&top.join(".git"), "gitdir:").unwrap_or(top.join(".git"));
    let common = common_dir(&own);
    let home = env::home_dir().unwrap_or_default();
    let settings = env::var_os("XDG_CONFIG_HOME").map_or(home.join(".config"), PathBuf::from);
    let mut configs = vec![
        "/etc/gitconfig".into(),
        settings.join("git/config"),
        home.join(".gitconfig"),
        common.join("config"),
        own.join("config.worktree"),
    ];
    configs.extend(env::var_os("GIT_CONFIG_GLOBAL").map(PathBuf::from));
    let (mut hooks, mut named) = (vec![common.join("hooks")], Vec::new());
    while let Some(config) = configs.pop().filter(|_| named.len() < MAX_CONFIGS) {
        for (key, value) in text(&config).iter().flat_map(|text| variables(text)) {
            let path = value.strip_prefix("~/").map_or(PathBuf::from(&value), |it| home.join(it));
            match &*key {
                "core.hookspath" => hooks.push(top.join(path)),
                "core.fsmonitor" if value.contains('/') => named.push(top.join(path)),
                "include.path" | "includeif.path" => configs.push(config.with_file_name(path)),
                _ => {}
            }
        }
        named.push(config);
    }
    for dir in hooks {
        for hook in fs::read_dir(&dir).into_iter().flatten().flatten() {
            named.extend(fs::read_link(hook.path()).map(|target| dir.join(target)));
        }
        // Husky's hooks only call those in the directory above.
        named.push(dir.parent().filter(|_| dir.ends_with("_")).unwrap_or(&dir).into());
    }
    named.retain(|path| path.is_absolute() && !spellings(path).any(|it| top.starts_with(it)));
    named
}

/// The `section.key`, in lower case, and the value of each line of a configuration file.
fn variables(text: &str) -> Vec<(String, String)> {
    let (mut section, mut variables) = ("", Vec::new());
    for mut line in text.lines().map(str::trim) {
        if let Some((header, rest)) = line.strip_prefix('[').and_then(|it| it.split_once(']')) {
            (section, line) = (header.split_whitespace().next().unwrap_or_default(), rest);
        }
        let Some((key, written)) = line.split_once('=') else { continue };
        let (mut value, mut is_quoted, mut chars) = (String::new(), false, written.chars());
        while let Some(c) = chars.next() {
            match c {
                '"' => is_quoted = !is_quoted,
                '\\' => value.extend(chars.next()),
                '#' | ';' if !is_quoted => break,
                _ => value.push(c),
            }
        }
        variables.push((format!("{section}.{}", key.trim()).to_lowercase(), value.trim().into()));
    }
    variables
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_name_folds_to_one() {
        for name in [".GIT", ".git. ", "Git~1", ".g\u{200c}it"] {
            assert_eq!(fold(name.as_ref()), ".git");
        }
        assert_eq!(fold("hoo\u{212a}\u{17f}".as_ref()), "hooks");
    }

    #[test]
    fn variables_are_read_with_quotes_and_comments() {
        let read =
            variables("[Core] hooksPath = \"a #b\" ; c\n[includeIf \"gitdir:x\"]\n\tpath=../d\n");
        let expected = [("core.hookspath", "a #b"), ("includeif.path", "../d")];
        assert_eq!(read, expected.map(|(key, value)| (key.into(), value.into())));
    }
}

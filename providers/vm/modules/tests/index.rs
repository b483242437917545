//! Looking modules up in made-up indexes.

#![cfg(test)]

use std::{fs, io};

use pinfold_modules::{Index, probe};
use tempfile::TempDir;

const DEP: &str = "\
net/nat.ko: net/track.ko lib/sum.ko
net/track.ko: lib/sum.ko
lib/sum.ko:
arch/crc-fast.ko:
lib/crc_plain.ko:
fs/after.ko:
";
const ALIAS: &str = "\
# Aliases extracted from modules themselves.
alias crc crc_fast
alias crc crc_plain
alias pci:v00001AF4d*sv0[0-2]* after
alias after sum
";

fn tree(softdep: &str, newline: &str) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    let builtin = "kernel/fs/built-in.ko\n";
    for (name, text) in [("dep", DEP), ("alias", ALIAS), ("softdep", softdep), ("builtin", builtin)]
    {
        fs::write(dir.path().join(format!("modules.{name}")), text.replace('\n', newline)).unwrap();
    }
    dir
}

fn files(dir: &TempDir, name: &str) -> io::Result<String> {
    let files = Index::open(dir.path())?.files(name)?;
    assert!(files.iter().all(|file| file.starts_with(dir)));
    let names: Vec<_> =
        files.iter().map(|file| file.file_stem().unwrap().to_str().unwrap()).collect();
    Ok(names.join(" "))
}

#[test]
fn names_and_aliases_give_files_in_order_with_either_line_ending() {
    for newline in ["\n", "\r\n"] {
        let dir = tree("softdep sum after\nsoftdep sum pre: absent crc post: after\n", newline);
        for (name, expected) in [
            ("nat", "crc-fast crc_plain sum track nat"),
            ("crc_fast", "crc-fast"),
            ("crc-plain", "crc_plain"),
            ("pci:v00001AF4d1000sv01", "after"),
            ("after", "after"),
            ("built_in", ""),
        ] {
            assert_eq!(files(&dir, name).unwrap(), expected, "{name}");
        }
        for name in ["", "*", "na", "lib/sum.ko", "pci:v00001AF4d1000sv03"] {
            assert_eq!(files(&dir, name).unwrap_err().kind(), io::ErrorKind::NotFound, "{name}");
        }
    }
}

#[test]
fn a_cycle_of_soft_dependencies_keeps_the_hard_order() {
    let dir =
        tree("softdep sum pre: nat sum\nsoftdep nat pre: after\nsoftdep after pre: nat\n", "\n");
    for name in ["sum", "track", "nat", "after"] {
        let all = files(&dir, name).unwrap();
        assert_eq!(all.matches("after").count(), 1, "{name}");
        assert_eq!(all.replace("after", "").split_whitespace().collect::<String>(), "sumtracknat");
    }
}

#[test]
fn an_index_is_read_only_if_the_answer_needs_it() {
    let dir = tree("", "\n");
    fs::remove_file(dir.path().join("modules.softdep")).unwrap();
    fs::remove_file(dir.path().join("modules.alias")).unwrap();
    fs::create_dir(dir.path().join("modules.alias")).unwrap();
    assert_eq!(files(&dir, "track").unwrap(), "sum track");
    assert_eq!(files(&dir, "crc").unwrap_err().kind(), io::ErrorKind::IsADirectory);
}

#[test]
fn a_probe_names_the_file_that_failed() {
    let dir = tree("", "\n");
    probe(dir.path(), "built-in").unwrap();
    let error = probe(dir.path(), "track").unwrap_err().to_string();
    assert!(error.contains("lib/sum.ko"), "{error}");
}

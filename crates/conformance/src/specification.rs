//! Holds `docs/specification.md` to the tests that it names. It reads the checkout, so it is not an
//! integration test: those are copied elsewhere and run as other users.

use std::path::Path;
use std::{fs, io};

/// All the Rust source below `dir`.
fn sources(dir: &Path) -> io::Result<String> {
    let mut text = String::new();
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        if path.is_dir() && !path.ends_with("target") {
            text += &sources(&path)?;
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            text += &fs::read_to_string(path)?;
        }
    }
    Ok(text)
}

#[test]
fn every_promise_names_tests_that_exist() -> io::Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let code = sources(&root.join("crates"))? + &sources(&root.join("providers"))?;
    let page = fs::read_to_string(root.join("docs/specification.md"))?;
    let rows: Vec<_> = page.lines().filter(|line| line.starts_with("| P")).collect();
    assert!(!rows.is_empty(), "the page has no promises");
    for (row, number) in rows.into_iter().zip(1..) {
        assert!(row.starts_with(&format!("| P{number} |")), "expected P{number}: {row}");
        let tests = row.rsplit('|').nth(1).unwrap_or_default();
        let names: Vec<_> = tests.split('`').skip(1).step_by(2).collect();
        assert!(!names.is_empty(), "P{number} names no test");
        for name in names {
            assert!(code.contains(&format!("fn {name}(")), "P{number}: there is no `{name}`");
        }
    }
    Ok(())
}

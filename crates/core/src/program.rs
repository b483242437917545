use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::{Context, Result};

/// Finds a system program. The caller's PATH may lack `sbin`, or start with a project's own files.
pub fn system_program(name: &str) -> Option<PathBuf> {
    let dirs = [
        "/usr/sbin",
        "/usr/bin",
        "/sbin",
        "/bin",
        "/run/wrappers/bin",
        "/run/current-system/sw/bin",
    ];
    let runnable =
        |path: &PathBuf| path.metadata().is_ok_and(|file| file.permissions().mode() & 0o111 != 0);
    dirs.iter().map(|dir| Path::new(dir).join(name)).find(runnable)
}

/// Finds a program that users often install by hand: the one that `variable` names, or else in
/// `/usr/local/bin` or the system's directories. The path is canonical.
pub fn find_program(name: &str, variable: &str) -> Result<Option<PathBuf>> {
    let Some(named) = std::env::var_os(variable).filter(|value| !value.is_empty()) else {
        let local = Some(Path::new("/usr/local/bin").join(name)).filter(|path| path.is_file());
        return Ok(local
            .or_else(|| system_program(name))
            .and_then(|path| path.canonicalize().ok()));
    };
    let failure = || format!("cannot use `{}`, which {variable} names", named.display());
    Path::new(&named).canonicalize().map(Some).with_context(failure)
}

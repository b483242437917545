use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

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

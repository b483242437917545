//! Finding and executing a command's program.

use std::ffi::{CString, OsStr};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use pinfold_core::{Command, Error, ErrorKind};

use crate::{Workload, sys};
use pinfold_core::Account;

/// Replaces this process with `command`, or returns why it could not.
pub(crate) fn execute(command: &Command, workload: &Workload, account: &Account) -> Error {
    let defaults = [
        Some(("HOME", account.home.as_os_str())),
        command.terminal.map(|_| ("TERM", "xterm".as_ref())),
    ];
    let defaults = defaults.into_iter().flatten().map(|(key, value)| (key.as_ref(), value));
    let sandbox = workload.env.iter().map(|(key, value)| (key.as_ref(), value.as_ref()));
    let own = command.env.iter().map(|(key, value)| (&**key, &**value));
    let mut env = std::collections::BTreeMap::<&OsStr, &OsStr>::new();
    env.extend(defaults.chain(sandbox).chain(own));

    let search = env.get(OsStr::new("PATH")).copied().unwrap_or_default();
    let strings = (
        env.iter()
            .map(|(key, value)| CString::new([key.as_bytes(), b"=", value.as_bytes()].concat()))
            .collect(),
        command.argv.iter().map(|word| CString::new(word.as_bytes())).collect(),
    );
    let ((Ok::<Vec<_>, _>(env), Ok::<Vec<_>, _>(argv)), Some(program)) =
        (strings, command.argv.first())
    else {
        return Error::invalid("the command is empty or contains a NUL byte");
    };
    let attempt = |path: &Path| match CString::new(path.as_os_str().as_bytes()) {
        Ok(path) => sys::execute(&path, &argv, &env),
        Err(error) => error.into(),
    };

    let program = Path::new(program);
    if program.as_os_str().as_bytes().contains(&b'/') {
        return explain(program, attempt(program));
    }
    let mut first_found: Option<(PathBuf, io::Error)> = None;
    // A failed exec costs far more than a look.
    for path in
        std::env::split_paths(search).map(|dir| dir.join(program)).filter(|path| path.is_file())
    {
        let error = attempt(&path);
        first_found.get_or_insert((path, error));
    }
    match first_found {
        Some((path, error)) => explain(&path, error),
        None => not_found(program).with_cause(format!("it is not in PATH ({})", search.display())),
    }
}

fn not_found(program: &Path) -> Error {
    Error::new(ErrorKind::NotFound, format!("the sandbox has no program `{}`", program.display()))
}

fn explain(program: &Path, error: io::Error) -> Error {
    let cannot_run = |kind| Error::new(kind, format!("cannot run `{}`", program.display()));
    match error.raw_os_error() {
        Some(libc::ENOENT) if !program.exists() => not_found(program),
        Some(libc::ENOENT) => cannot_run(ErrorKind::NotFound)
            .with_cause("the sandbox lacks its interpreter or dynamic loader")
            .with_hint("check its `#!` line, which must not end in a carriage return"),
        Some(libc::ENOEXEC) => cannot_run(ErrorKind::InvalidInput)
            .with_cause("it is neither a program for this machine nor a script with a `#!` line"),
        _ => cannot_run(error.kind().into()).with_cause(error),
    }
}

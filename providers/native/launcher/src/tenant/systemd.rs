//! Giving PID 1 to the image's systemd, with the guest beside it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use pinfold_core::{Context, Error, ErrorKind, Result};
use pinfold_guest::sys;
use rustix::process;

const PROGRAMS: [&str; 2] = ["/usr/lib/systemd/systemd", "/lib/systemd/systemd"];
/// Where `systemctl` finds it.
const SOCKET: &str = "/run/systemd/private";

/// What is switched off, under `/run`. The first two would empty or cover `/tmp`, where commands
/// are at work by then, and where a directory of the host's may be. Nobody is at the consoles.
const MASKED: [&str; 4] = [
    "tmpfiles.d/tmp.conf",
    "systemd/system/tmp.mount",
    "systemd/system/console-getty.service",
    "systemd/system/getty.target",
];

/// Returns in a child, once systemd takes orders. The porter decides how long that may take.
pub(super) fn start() -> Result<()> {
    const FAILURE: &str = "cannot start systemd";
    let program = PROGRAMS.into_iter().find(|path| Path::new(path).is_file()).ok_or_else(|| {
        Error::new(ErrorKind::NotFound, FAILURE)
            .with_cause("the image does not have it")
            .with_hint("install the `systemd` package in the image, or leave out `--need systemd`")
    })?;
    settle().context(FAILURE)?;
    if sys::fork(0, None, 0).context(FAILURE)?.is_some() {
        super::machine::join().and_then(|()| sys::block_signals(&[])).context(FAILURE)?;
        // There is no firmware, console or boot loader for it to look after.
        return Err(Command::new(program).env_clear().env("container", "pinfold").exec())
            .context(FAILURE);
    }
    process::setsid()
        .and_then(|_| process::set_child_subreaper(Some(process::getpid())))
        .context(FAILURE)?;
    while !Path::new(SOCKET).exists() {
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

fn settle() -> io::Result<()> {
    for path in MASKED.map(|name| Path::new("/run").join(name)) {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        symlink("/dev/null", path)?;
    }
    // Without this file it is a first boot, which enables every unit and asks questions.
    let _ = File::create_new("/etc/machine-id");
    Ok(())
}

//! Whether the disk has room for a sandbox's memory.

use std::fs;
use std::os::unix::fs::MetadataExt;

use pinfold_core::units::{format_size, parse_size};
use pinfold_core::{Context, Error, ErrorKind, Result};

use crate::init::jail::place;

/// Refuses a save that would cut into `reserve`, for which the watchdog would end the sandbox.
pub(super) fn check(reserve: u64, with_disk: bool) -> Result<()> {
    let disk = rustix::fs::statvfs(place::WORK).context("cannot measure the disk")?;
    let spare = (disk.f_bavail * disk.f_frsize).saturating_sub(reserve);
    let needed = estimate(with_disk);
    if needed <= spare {
        return Ok(());
    }
    Err(Error::new(ErrorKind::LimitReached, "cannot save the sandbox's memory")
        .with_cause(format!(
            "it takes about {}, and the host's disk has {} to spare",
            format_size(needed),
            format_size(spare)
        ))
        .with_hint("free some space, or use `--files-only`"))
}

/// All that the monitor's processes have of their own, and the files that go with that.
fn estimate(with_disk: bool) -> u64 {
    let entries = |dir| fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let own = |status: String| -> u64 {
        let sizes = status.lines().filter_map(|line| line.split_once(':'));
        let sizes = sizes.filter(|(label, _)| ["RssAnon", "RssShmem", "VmSwap"].contains(label));
        sizes.flat_map(|(_, size)| parse_size(size.trim())).sum()
    };
    let resident: u64 =
        entries("/proc").flat_map(|dir| fs::read_to_string(dir.join("status"))).map(own).sum();
    let files = entries(place::RESUME).filter(|path| path.ends_with("memory"));
    let files = files.chain(with_disk.then(|| place::DISK.into()));
    resident + files.flat_map(fs::metadata).map(|file| file.blocks() * 512).sum::<u64>()
}

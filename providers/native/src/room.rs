//! Whether the host has room for another sandbox.

use pinfold_core::units::{MIB, format_size, parse_size};
use pinfold_core::{Context, Result, Spec};
use pinfold_tree::default_reserve;

use crate::Native;
use crate::host::{DISK_RESERVE, MEMORY_RESERVE};

const MAX_MEMORY_RESERVE: u64 = 512 * MIB;

pub(crate) fn lack_of_memory(spec: &Spec) -> Result<Option<String>> {
    let system = rustix::system::sysinfo();
    let [total, free] = [system.totalram, system.freeram].map(|it| it * u64::from(system.mem_unit));
    let named = spec.options.get(MEMORY_RESERVE).map(|size| parse_size(size)).transpose()?;
    let reserve = named.unwrap_or((total / 20).min(MAX_MEMORY_RESERVE));
    // The file is slower to read, and adds only the caches that could be dropped.
    let available = if free >= reserve { None } else { available_memory() };
    Ok(available.filter(|available| *available < reserve).map(|available| {
        let [available, reserve] = [available, reserve].map(format_size);
        format!("the host has {available} of memory available, and keeps {reserve} in reserve")
    }))
}

fn available_memory() -> Option<u64> {
    let table = std::fs::read_to_string("/proc/meminfo").ok()?;
    parse_size(table.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?).ok()
}

impl Native {
    pub(crate) fn disk_reserve_and_free(&self, spec: &Spec) -> Result<(u64, u64)> {
        let disk = rustix::fs::statvfs(self.home.path()).context("cannot measure the disk")?;
        let named = spec.options.get(DISK_RESERVE).map(|size| parse_size(size)).transpose()?;
        let [total, free] = [disk.f_blocks, disk.f_bavail].map(|blocks| blocks * disk.f_frsize);
        Ok((named.unwrap_or(default_reserve(total)), free))
    }

    pub(crate) fn lack_of_disk(&self, spec: &Spec) -> Result<Option<String>> {
        let (reserve, free) = self.disk_reserve_and_free(spec)?;
        Ok((free < reserve).then(|| {
            let [free, reserve] = [free, reserve].map(format_size);
            format!("the host's disk has {free} free, and keeps {reserve} in reserve")
        }))
    }
}

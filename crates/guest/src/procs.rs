//! The workload's processes, as `/proc` shows them.

use std::fs;

use pinfold_core::Stats;

use crate::gvisor;

fn numbered(dir: &str) -> impl Iterator<Item = i32> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// It is 1, unless the sandbox has an init of its own.
pub(crate) fn own_pid() -> i32 {
    rustix::process::getpid().as_raw_pid()
}

/// Every process but the guest, in rising order.
pub(crate) fn pids() -> Vec<i32> {
    let own = own_pid();
    numbered("/proc").filter(|pid| *pid != own).collect()
}

/// The pid that was given out last.
pub(crate) fn newest_pid() -> i32 {
    let loadavg = fs::read_to_string("/proc/loadavg").unwrap_or_default();
    loadavg.split_whitespace().last().and_then(|pid| pid.parse().ok()).unwrap_or(0)
}

/// The number on the line that starts with `label`, or 0.
pub(crate) fn field(text: &str, label: &str) -> u64 {
    let rest = text.lines().find_map(|line| line.strip_prefix(label));
    rest.and_then(|rest| rest.split_whitespace().next()?.parse().ok()).unwrap_or(0)
}

/// A process may end at any moment, and then reads as empty.
fn read(pid: i32, file: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default())
        .into_owned()
}

/// The parts of `/proc/PID/stat` that matter here. Times are in ticks.
#[derive(Default)]
pub(crate) struct Stat {
    pub(crate) stopped: bool,
    /// Whether it is neither stopped nor dead.
    pub(crate) live: bool,
    pub(crate) session: i32,
    pub(crate) threads: u64,
    /// With that of the children that it has reaped.
    pub(crate) system_time: u64,
    own_time: u64,
    reaped_time: u64,
    /// Counts shared pages in full, so a sum of these is an upper bound.
    pub(crate) resident_bytes: u64,
}

pub(crate) fn stat(pid: i32) -> Stat {
    let text = read(pid, "stat");
    // The name before this bracket is the workload's to choose.
    let Some((_, rest)) = text.rsplit_once(") ") else { return Stat::default() };
    let fields: Vec<u64> = rest.split(' ').map(|field| field.parse().unwrap_or(0)).collect();
    let column = |number: usize| fields.get(number - 3).copied().unwrap_or(0);
    Stat {
        stopped: rest.starts_with('T'),
        live: rest.starts_with(['R', 'S', 'D']),
        session: column(6) as i32,
        threads: column(20),
        system_time: column(15) + column(17),
        own_time: column(14) + column(15),
        reaped_time: column(16) + column(17),
        resident_bytes: match rest.starts_with('Z').then(|| other_thread(pid)).flatten() {
            Some(thread) => field(&read(thread, "status"), "VmRSS:") << 10,
            None => column(24) * rustix::param::page_size() as u64,
        },
    }
}

/// A process whose first thread has exited shows its memory only through another.
fn other_thread(pid: i32) -> Option<i32> {
    numbered(&format!("/proc/{pid}/task")).filter(|thread| *thread != pid).last()
}

/// What it, and the children that it has reaped, have written to disks. In gVisor, to anything.
pub(crate) fn written_bytes(pid: i32) -> u64 {
    field(&read(pid, "io"), if gvisor::is_the_kernel() { "wchar:" } else { "write_bytes:" })
}

/// The memory that the kernel cannot drop: each process's share, and the total.
pub(crate) fn memory(pids: &[i32]) -> (Vec<u64>, u64) {
    if gvisor::is_the_kernel() {
        let total = gvisor::memory();
        return (gvisor::shares(pids, total), total);
    }
    let (mut private, mut mapped) = (0, 0);
    let shares = pids.iter().map(|pid| {
        let rollup = |pid| Some(read(pid, "smaps_rollup")).filter(|text| !text.is_empty());
        let [anonymous, swapped, shared] =
            match rollup(*pid).or_else(|| rollup(other_thread(*pid)?)) {
                Some(rollup) => {
                    ["Pss_Anon:", "SwapPss:", "Pss_Shmem:"].map(|label| field(&rollup, label) << 10)
                }
                // A kernel may be built without that file.
                None => [stat(*pid).resident_bytes, 0, 0],
            };
        private += anonymous + swapped;
        mapped += shared;
        anonymous + swapped + shared
    });
    (shares.collect(), private + mapped.max(shm_bytes()))
}

pub(crate) fn shm_bytes() -> u64 {
    rustix::fs::statvfs("/dev/shm").map_or(0, |shm| (shm.f_blocks - shm.f_bfree) * shm.f_frsize)
}

/// The CPU time of all processes so far, the dead ones too.
pub(crate) fn cpu_ms() -> u64 {
    let living: u64 = pids().into_iter().map(stat).map(|it| it.own_time + it.reaped_time).sum();
    (stat(own_pid()).reaped_time + living) * 1000 / rustix::param::clock_ticks_per_second()
}

pub(crate) fn stats(except: Option<i32>) -> Stats {
    let pids: Vec<i32> = pids().into_iter().filter(|pid| Some(*pid) != except).collect();
    Stats {
        cpu_ms: cpu_ms(),
        memory_bytes: memory(&pids).1,
        pids: pids.iter().map(|pid| stat(*pid).threads as u32).sum(),
    }
}

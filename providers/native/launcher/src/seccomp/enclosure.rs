//! The filters on either side of a second boundary.

use libc::{ENOSYS, EOPNOTSUPP};
use pinfold_guest::Mark;

use super::bpf::Action::{Allow, Ask, Fail};
use super::bpf::{self, Rule, Test};
use super::{allowed, marks, rules, rules_for_host_files};

/// For a machine's porter and its monitor: what a native workload may do. The porter guards the
/// host's files and free space itself.
pub(crate) fn for_porter(key: u64) -> Vec<libc::sock_filter> {
    let mut rules = rules(key);
    rules.push((libc::SYS_fallocate, Rule::by_default(Allow)));
    bpf::compile(allowed::all(), &rules)
}

/// Holds a monitor's calls to open a file for reading and writing.
pub(crate) fn for_lending() -> Vec<libc::sock_filter> {
    let for_both = Test::masked(2, libc::O_ACCMODE as u32, libc::O_RDWR as u32);
    bpf::compile_exceptions(&[
        (libc::SYS_openat, Rule::by_default(Allow).when([for_both], Ask)),
        // One call could fill the disk, between two looks of the watchdog.
        (libc::SYS_fallocate, Rule::by_default(Fail(EOPNOTSUPP))),
    ])
}

/// For gVisor, which builds namespaces and mounts, and then puts narrower filters of its own on top.
pub(crate) fn for_gvisor(key: u64, writes_to_host: bool) -> Vec<libc::sock_filter> {
    use libc::{SYS_clone, SYS_mount, SYS_pivot_root, SYS_setns, SYS_umount2, SYS_unshare};
    let mut rules = rules(key);
    let building = [
        SYS_clone,
        SYS_unshare,
        SYS_setns,
        SYS_mount,
        SYS_umount2,
        SYS_pivot_root,
        libc::SYS_prlimit64,
    ];
    rules.extend(building.map(|call| (call, Rule::by_default(Allow))));
    // Nothing could judge an allocation: a process can have one listener, and gVisor needs it.
    let punches = Test::has_any(1, libc::FALLOC_FL_PUNCH_HOLE as u32);
    rules.push((libc::SYS_fallocate, Rule::by_default(Fail(EOPNOTSUPP)).when([punches], Allow)));
    rules.push((libc::SYS_clone3, Rule::by_default(Fail(ENOSYS))));
    if writes_to_host {
        rules.extend(rules_for_host_files());
    }
    bpf::compile(allowed::all(), &rules)
}

/// For a workload inside, which may do anything but change its mark.
pub(crate) fn for_marks(mark: Mark, key: u64) -> Vec<libc::sock_filter> {
    let mut rules = Vec::from(marks(mark, key, Allow));
    if mark == Mark::Resident {
        // In gVisor a splice that waits for a pipe may go on to wait for its file, for ever.
        // Programs take this error for a descriptor that needs a plain read and write.
        let never_waits = Test::has_any(5, libc::SPLICE_F_NONBLOCK);
        let rule = Rule::by_default(Fail(libc::EINVAL)).when([never_waits], Allow);
        rules.push((libc::SYS_splice, rule));
    }
    bpf::compile_exceptions(&rules)
}

//! The seccomp policy. Init installs it once, and the guest and all its children inherit it.

mod allowed;
mod bpf;
mod enclosure;

use std::ffi::c_long;

use libc::{EAFNOSUPPORT, EINVAL, ENOSYS, ENOTTY, EPERM, EPROTONOSUPPORT};
use pinfold_guest::Mark;
use pinfold_guest::sys::NAMESPACES;

use self::bpf::Action::{Allow, Ask, Fail};
use self::bpf::{Action, Rule, Test};
pub(crate) use self::enclosure::{for_gvisor, for_lending, for_marks, for_porter};

#[cfg(target_arch = "x86_64")]
const SETRLIMIT: c_long = libc::SYS_setrlimit;
#[cfg(target_arch = "aarch64")]
const SETRLIMIT: c_long = 164;
#[cfg(target_arch = "x86_64")]
const SENDFILE: c_long = libc::SYS_sendfile;
#[cfg(target_arch = "aarch64")]
const SENDFILE: c_long = 71;

/// The filter. A call that passes `key` as its sixth argument comes from the guest.
pub(crate) fn program(key: u64, writes_to_host: bool) -> Vec<libc::sock_filter> {
    let mut rules = rules(key);
    if writes_to_host {
        rules.extend(rules_for_host_files());
    }
    bpf::compile(allowed::all(), &rules)
}

fn rules(key: u64) -> Vec<(c_long, Rule)> {
    let from_guest = || Test::is_wide(5, key);
    let sharing = libc::CLONE_FILES | libc::CLONE_FS | libc::CLONE_SYSVSEM;
    let mut rules = vec![
        (
            libc::SYS_clone,
            Rule::by_default(Allow).when([Test::has_any(0, NAMESPACES as u32)], Fail(EPERM)),
        ),
        // Its flags are behind a pointer. Every libc falls back to `clone`.
        (libc::SYS_clone3, Rule::by_default(Fail(ENOSYS)).when(from_guest(), Allow)),
        (
            libc::SYS_unshare,
            Rule::by_default(Fail(EPERM))
                .when([Test::masked(0, !sharing as u32, 0)], Allow)
                .when(from_guest(), Allow),
        ),
        // The guest checks that it leaves the disk's reserve.
        (
            libc::SYS_fallocate,
            Rule::by_default(Ask)
                .when([Test::has_any(1, libc::FALLOC_FL_PUNCH_HOLE as u32)], Allow),
        ),
        // While these wait for a socket or a terminal they keep their pipe locked, and the guest
        // would hang on its end of it, past any signal. With an offset the other side is a file.
        // Programs take this error for a descriptor that needs a plain read and write.
        (SENDFILE, Rule::by_default(Allow).when(Test::is_wide(2, 0), Fail(EINVAL))),
        (
            libc::SYS_splice,
            Rule::by_default(Allow).when(
                [1, 3].into_iter().flat_map(|it| Test::is_wide(it, 0)).collect::<Vec<_>>(),
                Fail(EINVAL),
            ),
        ),
        (libc::SYS_ioctl, ioctls()),
        (libc::SYS_socket, sockets().when(from_guest(), Allow)),
        (
            libc::SYS_socketpair,
            Rule::by_default(Fail(EAFNOSUPPORT)).when([Test::is(0, libc::AF_UNIX as u32)], Allow),
        ),
        // Plain Linux, a 32-bit or old `uname`, no address randomisation (for debuggers), or a query.
        (
            libc::SYS_personality,
            Rule::by_default(Fail(EPERM))
                .when([Test::masked(0, !0x0006_0008, 0)], Allow)
                .when([Test::is(0, u32::MAX)], Allow),
        ),
    ];
    rules.extend(marks(Mark::Locks, key, Fail(EPERM)));
    rules
}

/// A resource limit marks a command's tree. Changing it only seems to work, since PAM sets every
/// limit and gives up on an error. `on_init` is the verdict on changing any limit of PID 1.
fn marks(mark: Mark, key: u64, on_init: Action) -> [(c_long, Rule); 2] {
    let on_any = Rule::by_default(Allow)
        .when(Test::is_wide(2, 0), Allow)
        .when(Test::is_wide(5, key), Allow)
        .when([Test::is(0, 1)], on_init)
        .when([Test::is(1, mark as u32)], Fail(0));
    let on_own = Rule::by_default(Allow).when([Test::is(0, mark as u32)], Fail(0));
    [(SETRLIMIT, on_own), (libc::SYS_prlimit64, on_any)]
}

fn ioctls() -> Rule {
    // FS_IOC_RESVSP, FS_IOC_RESVSP64 and FS_IOC_ZERO_RANGE are `fallocate` by other names.
    let allocate = [0x4030_5828, 0x4030_582a, 0x4030_5839];
    // These type on a terminal, or load a line discipline's module.
    let terminal = [libc::TIOCSTI, libc::TIOCLINUX, libc::TIOCSETD].map(|request| request as u32);
    let refuse = |errno| move |rule: Rule, request| rule.when([Test::is(1, request)], Fail(errno));
    let rule = allocate.into_iter().fold(Rule::by_default(Allow), refuse(ENOTTY));
    terminal.into_iter().fold(rule, refuse(EPERM))
}

/// Other families reach past the network namespace (vsock) or load rarely used kernel code.
fn sockets() -> Rule {
    let family = |family| Test::is(0, family as u32);
    let protocol = |protocol| Test::is(2, protocol as u32);
    let mut rule = Rule::by_default(Fail(EPROTONOSUPPORT)).when([family(libc::AF_UNIX)], Allow);
    for netlink in [libc::NETLINK_ROUTE, libc::NETLINK_SOCK_DIAG] {
        rule = rule.when([family(libc::AF_NETLINK), protocol(netlink)], Allow);
    }
    // AF_INET and AF_INET6 differ in one bit.
    let internet = Test::masked(0, !(libc::AF_INET ^ libc::AF_INET6) as u32, libc::AF_INET as u32);
    // Protocol 0 with any other type of socket would mean SCTP or DCCP.
    for kind in [libc::SOCK_STREAM, libc::SOCK_DGRAM] {
        rule = rule.when([internet, Test::masked(1, 0xf, kind as u32), protocol(0)], Allow);
    }
    [libc::IPPROTO_TCP, libc::IPPROTO_UDP, libc::IPPROTO_ICMP, libc::IPPROTO_ICMPV6]
        .into_iter()
        .fold(rule, |rule, known| rule.when([internet, protocol(known)], Allow))
}

/// In a `rw` mount the workload acts as the caller, so a set-id file or a device that it made
/// would lend the caller's rights to anyone on the host.
fn rules_for_host_files() -> Vec<(c_long, Rule)> {
    let set_id = |mode| Test::has_any(mode, libc::S_ISUID | libc::S_ISGID);
    let chmod = |mode| Rule::by_default(Allow).when([set_id(mode)], Fail(EPERM));
    // Unless it creates a file, the mode of an `open` is whatever the register held.
    let creates = (libc::O_CREAT | libc::O_TMPFILE & !libc::O_DIRECTORY) as u32;
    let open = |flags| {
        Rule::by_default(Allow)
            .when([Test::has_any(flags, creates), set_id(flags + 1)], Fail(EPERM))
    };
    // Of the devices, only the character device 0:0 needs no privilege.
    let mknod =
        |mode| chmod(mode).when([Test::masked(mode, libc::S_IFMT, libc::S_IFCHR)], Fail(EPERM));
    vec![
        (libc::SYS_fchmod, chmod(1)),
        (libc::SYS_fchmodat, chmod(2)),
        (allowed::FCHMODAT2, chmod(2)),
        (libc::SYS_openat, open(2)),
        (libc::SYS_openat2, Rule::by_default(Fail(ENOSYS))),
        (libc::SYS_mknodat, mknod(2)),
        (
            libc::SYS_renameat2,
            Rule::by_default(Allow).when([Test::has_any(4, libc::RENAME_WHITEOUT)], Fail(EPERM)),
        ),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_chmod, chmod(1)),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_creat, chmod(1)),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_open, open(1)),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_mknod, mknod(1)),
    ]
}

#[cfg(test)]
mod tests {
    use super::bpf::{Action, NATIVE, interpret};
    use super::*;

    const KEY: u64 = 0x1122_3344_5566_7788;

    fn decides(writes_to_host: bool, number: c_long, given: &[u64], expected: Action) {
        let mut args = [0; 6];
        args[..given.len()].copy_from_slice(given);
        let decision = interpret(&program(KEY, writes_to_host), NATIVE, number, args);
        assert_eq!(decision, expected.code(), "call {number} with {given:x?}");
    }

    #[test]
    fn every_number_without_a_rule_is_allowed_only_if_listed() {
        let ruled: Vec<c_long> = rules(KEY).iter().map(|(number, _)| *number).collect();
        for number in (0..600).chain([0x4000_0001, -1]).filter(|number| !ruled.contains(number)) {
            let listed =
                [allowed::EVERYWHERE, allowed::ON_THIS_ARCHITECTURE].concat().contains(&number);
            let refusal = Fail(if (0..470).contains(&number) { EPERM } else { ENOSYS });
            decides(false, number, &[], if listed { Allow } else { refusal });
        }
    }

    #[test]
    fn another_architecture_is_killed() {
        let decision = interpret(&program(KEY, false), 0x4000_0003, 1, [0; 6]);
        assert_eq!(decision, libc::SECCOMP_RET_KILL_PROCESS);
    }

    #[test]
    fn only_the_whole_key_opens_the_guests_calls() {
        let locks = libc::RLIMIT_LOCKS.into();
        decides(false, libc::SYS_clone3, &[0, 0, 0, 0, 0, KEY], Allow);
        decides(false, libc::SYS_clone3, &[0, 0, 0, 0, 0, KEY as u32 as u64], Fail(ENOSYS));
        decides(false, libc::SYS_prlimit64, &[0, locks, 8, 0, 0, KEY], Allow);
        decides(false, libc::SYS_prlimit64, &[0, locks, 1 << 32], Fail(0));
        decides(false, libc::SYS_prlimit64, &[1 << 32 | 1, 7, 8], Fail(EPERM));
        decides(false, libc::SYS_prlimit64, &[1, locks, 0, 8], Allow);
        let [netlink, filters] = [libc::AF_NETLINK, libc::NETLINK_NETFILTER].map(|it| it as u64);
        decides(false, libc::SYS_socket, &[netlink, 3, filters, 0, 0, KEY], Allow);
        decides(false, libc::SYS_socket, &[netlink, 3, filters], Fail(EPROTONOSUPPORT));
    }

    #[test]
    fn high_bits_do_not_smuggle_a_request_or_a_family() {
        decides(false, libc::SYS_ioctl, &[0, 1 << 32 | libc::TIOCSTI], Fail(EPERM));
        decides(
            false,
            libc::SYS_socket,
            &[1 << 32 | libc::AF_VSOCK as u64, 1],
            Fail(EPROTONOSUPPORT),
        );
        decides(false, libc::SYS_socket, &[libc::AF_INET6 as u64, 0x8_0001], Allow);
        decides(false, libc::SYS_socket, &[libc::AF_INET as u64, 5], Fail(EPROTONOSUPPORT));
    }

    #[test]
    fn set_id_modes_are_refused_only_beside_a_writable_mount() {
        decides(false, libc::SYS_fchmod, &[3, 0o4755], Allow);
        decides(true, libc::SYS_fchmod, &[3, 0o4755], Fail(EPERM));
        decides(true, libc::SYS_openat, &[0, 0, libc::O_TMPFILE as u64, 0o2755], Fail(EPERM));
        decides(true, libc::SYS_openat, &[0, 0, libc::O_DIRECTORY as u64, 0o2755], Allow);
    }
}

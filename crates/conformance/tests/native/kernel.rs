//! The protections that come from namespaces, capabilities, seccomp and cgroups.

use std::fs;
use std::path::PathBuf;

use pinfold::{Client, Command, Feature, MountMode, TerminalSize};
use pinfold_conformance::{Bed, Case, Checked, Probe, cases, ensure, new_id, same};

use crate::traces;

pub(crate) const CASES: &[Case] = cases![
    every_namespace_is_its_own,
    root_inside_is_not_the_hosts_root,
    no_namespace_or_mount_can_be_made,
    seccomp_refuses_what_needs_no_privilege,
    terminal_takes_no_injected_input,
    capabilities_are_few,
    proc_and_sys_are_masked,
    devices_are_few,
    host_abstract_sockets_are_out_of_reach,
    default_limits_reach_the_kernel,
    state_cannot_be_mounted_or_uncovered,
    guest_memory_stays_flat_under_a_flood,
    state_cannot_be_swapped_through_a_rw_mount,
];

async fn every_namespace_is_its_own(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    for kind in ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"] {
        let link = format!("/proc/self/ns/{kind}");
        let inside = sandbox.text(["readlink", &link].into()).await?;
        ensure!(fs::read_link(&link)?.as_os_str() != &*inside, "it shares {inside}");
    }
    Ok(())
}

async fn root_inside_is_not_the_hosts_root(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    same(sandbox.sh("id -u").await?, "0")?;
    // Read from the host. Inside, a map is relative to the parent namespace, maybe the lodger's.
    let script = format!("echo ready; sleep 999; : {}", bed.mark());
    let _process = sandbox.launch(Command::shell(script)).await?;
    let maps_if_marked = |dir: PathBuf| {
        let read = |name| fs::read_to_string(dir.join(name)).ok();
        read("cmdline").filter(|line| line.contains(bed.mark()))?;
        Some(read("uid_map")? + &read("gid_map")?)
    };
    let maps: String = traces::entries("/proc").filter_map(maps_if_marked).collect();
    let to_root = |line: &str| line.split_whitespace().nth(1) == Some("0");
    ensure!(!maps.is_empty() && !maps.lines().any(to_root), "its ids are {maps}");
    same(sandbox.sh("stat -c %u /usr/bin /dev/null").await?, "65534\n65534")
}

async fn no_namespace_or_mount_can_be_made(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let script = r#"
NEWUSER, NEWNS, NEWNET, CLONE3, FSOPEN = 0x10000000, 0x20000, 0x40000000, 435, 430
CLONE = {'x86_64': 56, 'aarch64': 220}[os.uname().machine]
for flag in NEWUSER, NEWNS, NEWNET:
    refused("call('unshare', flag)", errno.EPERM)
refused("call('syscall', CLONE, NEWUSER | signal.SIGCHLD, None, None, None, None)", errno.EPERM)
refused("call('syscall', CLONE3, (ctypes.c_uint64 * 8)(NEWUSER), 64)", errno.ENOSYS)
refused("call('mount', b'none', b'/mnt', b'tmpfs', 0, None)", errno.EPERM)
refused("call('umount2', b'/proc/sys', 2)", errno.EPERM)
refused("call('syscall', FSOPEN, b'tmpfs', 0)", errno.EPERM)"#;
    sandbox.python(script).await?;
    same(sandbox.sh("cat /proc/sys/user/max_user_namespaces").await?, "0")
}

async fn seccomp_refuses_what_needs_no_privilege(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    same(sandbox.sh("grep Seccomp: /proc/self/status").await?, "Seccomp:\t2")?;
    // Without the filter, these arguments would give another error or none.
    let script = r#"
KEYCTL, BPF, PERF, USERFAULTFD = {
    'x86_64': (250, 321, 298, 323), 'aarch64': (219, 280, 241, 282)}[os.uname().machine]
IO_URING_SETUP = 425
for number in KEYCTL, BPF, PERF, USERFAULTFD, IO_URING_SETUP:
    refused(f"call('syscall', {number}, 1, None, None, None, None)", errno.EPERM, errno.ENOSYS)
refused("socket.socket(socket.AF_VSOCK)")
refused("socket.socket(socket.AF_ALG, socket.SOCK_SEQPACKET)")
refused("socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 15)")"#;
    sandbox.python(script).await.map(drop)
}

async fn terminal_takes_no_injected_input(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let script =
        "import fcntl, termios\nrefused(\"fcntl.ioctl(1, termios.TIOCSTI, b'x')\", errno.EPERM)";
    let command = sandbox.python_command(script).await?.terminal(TerminalSize::default());
    sandbox.text(command).await.map(drop)
}

async fn capabilities_are_few(bed: &Bed) -> Checked {
    /// Docker's default set, less MKNOD, NET_RAW and AUDIT_WRITE.
    const ALLOWED: u64 = 0x8004_05fb;
    let sandbox = bed.sandbox().await?;
    let sets = || Command::shell("grep ^Cap /proc/self/status | cut -f2");
    for set in sandbox.text(sets()).await?.lines() {
        same(u64::from_str_radix(set, 16)? & !ALLOWED, 0)?;
    }
    if bed.offers(Feature::ManyUsers) {
        let held = sandbox.text(sets().user("1234")).await?;
        same(held.lines().filter(|set| *set == "0000000000000000").count(), 4)?;
    }
    Ok(())
}

async fn proc_and_sys_are_masked(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let script = "cd /proc; cat cmdline interrupts keys key-users timer_list; head -c 1 kcore
        find acpi bus fs irq scsi -mindepth 1
        find /sys/firmware /sys/kernel /sys/class /sys/block /sys/module -mindepth 1 -maxdepth 1
        find /proc/sys /sys -type f -writable";
    same(sandbox.attempt(script).await?.stdout_text(), "")?;
    let own = sandbox.sh("cut -d: -f3 /proc/self/cgroup | sort -u").await?;
    same(own, "/")
}

async fn devices_are_few(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let devices = sandbox.sh("cd /dev; for it in * */*; do [ ! -c $it -a ! -b $it ] || [ -L $it -o -L ${it%/*} ] || echo $it; done").await?;
    same(devices.replace('\n', " "), "full null random tty urandom zero pts/ptmx")?;
    sandbox.denies(&["mknod /tmp/null c 1 3"]).await
}

async fn host_abstract_sockets_are_out_of_reach(bed: &Bed) -> Checked {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixListener};
    let _host = UnixListener::bind_addr(&SocketAddr::from_abstract_name(bed.mark())?)?;
    let connect = format!("socket.socket(socket.AF_UNIX).connect(chr(0) + '{}')", bed.mark());
    let script = format!("refused({connect:?}, errno.ECONNREFUSED)");
    bed.sandbox().await?.python(&script).await.map(drop)
}

async fn default_limits_reach_the_kernel(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    if !bed.offers(Feature::MemoryLimit) {
        let limits =
            sandbox.python("print(resource.getrlimit(resource.RLIMIT_NPROC)[1], os.nice(0))");
        let limits = limits.await?;
        let (pids, nice) = limits.split_once(' ').unwrap_or_default();
        ensure!(
            (1..=4096).contains(&pids.parse::<i64>()?) && nice.parse::<i8>()? >= 10,
            "{limits}"
        );
        return Ok(());
    }
    let dirs = crate::traces::cgroups(sandbox.id().as_str());
    let read = |names: &[&str]| -> Option<u64> {
        let mut files = dirs.iter().flat_map(|dir| names.iter().map(|name| dir.join(name)));
        files.find_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok())
    };
    let memory = sandbox.inspect().await?.limits.memory.map(|limit| limit.value >> 16);
    same(read(&["memory.max", "memory.limit_in_bytes"]).map(|bytes| bytes >> 16), memory)?;
    same(read(&["pids.max"]), Some(4096))?;
    let low = read(&["cpu.weight"]).is_some_and(|weight| weight < 100)
        || read(&["cpu.shares"]).is_some_and(|shares| shares < 1024);
    ensure!(low || !bed.offers(Feature::CpuLimit), "its CPU weight is not low");
    Ok(())
}

async fn state_cannot_be_mounted_or_uncovered(bed: &Bed) -> Checked {
    let home = bed.client().home();
    bed.sandbox().await?.snapshot(&bed.name("private")).await?;
    for dir in ["native/sandboxes", "store/blobs"] {
        let inner = bed.spec().mount(home.join(dir), "/state", MountMode::ReadOnly);
        ensure!(bed.create(inner).await.is_err(), "{dir} can be mounted");
    }
    for mode in [MountMode::ReadWrite, MountMode::CopyOnWrite] {
        let sandbox = bed.create(bed.spec().mount(home, "/state", mode)).await?;
        same(sandbox.sh("ls -A /state/native; ls -A /state/store").await?, "")?;
        sandbox
            .denies(&[
                "umount /state/native",
                "touch /state/native/file",
                "touch /state/store/file",
            ])
            .await?;
    }
    Ok(())
}

async fn guest_memory_stays_flat_under_a_flood(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    for _ in 0..40 {
        sandbox.spawn(Command::shell("head -c 5000000 /dev/zero")).await?.wait().await?;
    }
    let peak: u64 = sandbox.sh("grep VmHWM /proc/1/status | tr -dc 0-9").await?.parse()?;
    ensure!(peak < 100_000, "the guest grew to {peak} KiB for 200 MB of output");
    Ok(())
}

/// The host runs a program from the home, so a sandbox must not put its own in that place.
async fn state_cannot_be_swapped_through_a_rw_mount(bed: &Bed) -> Checked {
    let client = Client::builder().home(bed.path("project/.state/pinfold")).build()?;
    let spec = bed.spec().id(new_id()).mount(bed.dir("project")?, "/w", MountMode::ReadWrite);
    let sandbox = client.create(spec).await?;
    let script = "for dir in /w/.state /w/.state/pinfold /w/.state/pinfold/*; do
        if mv $dir $dir.aside; then mv $dir.aside $dir; echo $dir; fi; done";
    let moved = sandbox.sh(script).await;
    sandbox.destroy().await?;
    same(moved?, "")
}

//! What a normal server has: real root, systemd, Docker, kernel modules, FUSE and KVM.

use std::fs;
use std::time::Duration;

use pinfold::{ErrorKind, Feature, MountMode};

use crate::{Bed, Case, Checked, Probe, Stop, cases, ensure, eventually, refused, same};

pub(super) const CASES: &[Case] = cases![
    needs_are_refused_with_the_provider_that_meets_them,
    root_rules_the_kernel[RealRoot],
    systemd_boots_and_runs_services[Systemd, MountRw],
    systemd_must_be_in_the_image[Systemd, Rootfs],
    docker_finds_what_an_engine_needs[Docker],
    docker_files_outlive_a_stop_and_reach_a_fork[Docker, Detach, Stop, MemorySnapshot],
    pause_reaches_other_cgroups[Docker, Pause, MountRw],
    modules_load_by_hand_and_on_demand[KernelModules],
    fuse_serves_a_mount[Fuse],
    kvm_runs_code[NestedKvm],
];

async fn needs_are_refused_with_the_provider_that_meets_them(bed: &Bed) -> Checked {
    for feature in
        [Feature::Docker, Feature::KernelModules].into_iter().filter(|it| !bed.offers(*it))
    {
        let error = refused(bed.create(bed.spec().need(feature)).await, ErrorKind::Unsupported)?;
        let mut words = error.hint().unwrap_or_default().split([' ', ',', ';']);
        ensure!(words.any(|word| word == "vm"), "the hint is {:?}", error.hint());
    }
    same(bed.living().await?.len(), 0)
}

async fn root_rules_the_kernel(bed: &Bed) -> Checked {
    let script = "
last = int(open('/proc/sys/kernel/cap_last_cap').read())
assert f'CapEff:\\t{(2 << last) - 1:016x}' in open('/proc/self/status').read()
assert open('/proc/self/uid_map').read().split() == ['0', '0', '4294967295']
with open('/proc/sys/vm/swappiness', 'w') as setting: setting.write('7')
call('mount', b'tmpfs', b'/mnt', b'tmpfs', 0, None)
os.mknod('/mnt/zero', stat.S_IFCHR | 0o600, os.makedev(1, 5))
assert os.read(os.open('/mnt/zero', os.O_RDONLY), 1) == b'\\0'
socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
os.nice(-5)
os.setuid(1000)
refused('os.nice(-5)')";
    bed.create(bed.spec().need(Feature::RealRoot)).await?.python(script).await.map(drop)
}

async fn systemd_boots_and_runs_services(bed: &Bed) -> Checked {
    bed.file("tmp/kept", "", 0o644)?;
    let spec =
        bed.spec().need(Feature::Systemd).mount(bed.path("tmp"), "/tmp", MountMode::ReadWrite);
    let sandbox = match bed.create(spec).await {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return Err(Stop::Skipped(format!("{error:#}")));
        }
        created => created?,
    };
    let unit = "[Service]\nType=oneshot\nMemoryMax=64M\n\
        ExecStart=cp /sys/fs/cgroup/system.slice/probe.service/memory.max /tmp/limit\n";
    sandbox.write("/etc/systemd/system/probe.service", unit).await?;
    same(
        sandbox.sh("systemctl start probe; cat /proc/1/comm /tmp/limit").await?,
        "systemd\n67108864",
    )?;
    // Left to itself, it empties `/tmp` at boot.
    sandbox.sh("test -e /tmp/kept").await.map(drop)
}

async fn systemd_must_be_in_the_image(bed: &Bed) -> Checked {
    let spec = bed.spec().need(Feature::Systemd).rootfs(bed.dir("root")?);
    let error = refused(bed.create(spec).await, ErrorKind::NotFound)?;
    ensure!(error.hint().is_some_and(|hint| hint.contains("`systemd` package")), "{error:#}");
    same(bed.living().await?.len(), 0)
}

async fn docker_finds_what_an_engine_needs(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().need(Feature::Docker)).await?;
    sandbox.needs("ip").await?;
    sandbox.sh("ip link add hub type bridge; ip link add port master hub up type veth").await?;
    let script = "
NEW_MOUNTS_AND_NETWORK, ALL_PRIVATE, DETACH = 0x40020000, 0x44000, 2
def put(path, text):
    with open(path, 'w') as file: file.write(text)
put('/sys/fs/cgroup/cgroup.subtree_control', '+cpu +memory +pids')
os.mkdir('/sys/fs/cgroup/container')
put('/sys/fs/cgroup/container/pids.max', '1')
put('/sys/fs/cgroup/container/cgroup.procs', '0')
refused('os.fork()', errno.EAGAIN)

os.chdir('/var/lib/docker')
for name in 'lower/hidden/file', 'lower/gone', 'upper/hidden', 'work', 'root': os.makedirs(name)
os.setxattr('upper/hidden', 'trusted.overlay.opaque', b'y')
call('unshare', NEW_MOUNTS_AND_NETWORK)
call('mount', None, b'/', None, ALL_PRIVATE, None)
call('mount', b'overlay', b'root', b'overlay', 0, b'lowerdir=lower,upperdir=upper,workdir=work')
os.chdir('root')
call('pivot_root', b'.', b'.')
call('umount2', b'.', DETACH)
os.rmdir('/gone')
print(os.listdir('/'), os.listdir('/hidden'))";
    same(sandbox.python(script).await?, "['hidden'] []")
}

async fn docker_files_outlive_a_stop_and_reach_a_fork(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().need(Feature::Docker).detached()).await?;
    sandbox.sh("echo stopped >/var/lib/docker/log").await?;
    sandbox.stop().await?;
    sandbox.start().await?;
    sandbox.sh("echo forked >>/var/lib/docker/log").await?;
    for fork in sandbox.fork(1).await? {
        fork.sh("echo own >>/var/lib/docker/log").await?;
        // Only a restart reads the disk, and not the memory that was copied with it.
        fork.stop().await?;
        fork.start().await?;
        same(fork.sh("cat /var/lib/docker/log").await?, "stopped\nforked\nown")?;
    }
    let reread = "sync; echo 3 >/proc/sys/vm/drop_caches; cat /var/lib/docker/log";
    same(sandbox.sh(reread).await?, "stopped\nforked")
}

async fn pause_reaches_other_cgroups(bed: &Bed) -> Checked {
    let ticks = bed.file("shared/ticks", "", 0o644)?;
    let spec =
        bed.spec().need(Feature::Docker).mount(bed.path("shared"), "/mnt", MountMode::ReadWrite);
    let sandbox = bed.create(spec).await?;
    let script = "mkdir /sys/fs/cgroup/container
        (echo 0 >/sys/fs/cgroup/container/cgroup.procs; while sleep 0.02; do echo; done) >/mnt/ticks 2>&1 &";
    sandbox.sh(script).await?;
    let count = || fs::read(&ticks).map(|bytes| bytes.len());
    eventually("a tick", async || Ok(count()? > 0)).await?;
    sandbox.sh("grep -q . /sys/fs/cgroup/container/cgroup.procs").await?;
    sandbox.pause().await?;
    let paused = count()?;
    tokio::time::sleep(Duration::from_secs(1)).await;
    same(count()?, paused)?;
    sandbox.resume().await?;
    eventually("another tick", async || Ok(count()? > paused)).await
}

async fn modules_load_by_hand_and_on_demand(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().need(Feature::KernelModules)).await?;
    sandbox.needs("modprobe").await?;
    sandbox
        .sh("modprobe dummy numdummies=2; test -e /sys/class/net/dummy1; modprobe -r dummy")
        .await?;
    sandbox.denies(&["test -e /sys/module/dummy", "modprobe no-such-module"]).await?;
    sandbox.needs("ip").await?;
    sandbox.sh("ip link add wanted type dummy; test -e /sys/module/dummy").await.map(drop)
}

async fn fuse_serves_a_mount(bed: &Bed) -> Checked {
    let script = "
import struct
INIT, STATFS = 26, 17
device = os.open('/dev/fuse', os.O_RDWR)
call('mount', b'probe', b'/mnt', b'fuse', 0, b'fd=%d,rootmode=40000,user_id=0,group_id=0' % device)
if os.fork():
    os.close(device)
    sys.exit(print(os.statvfs('/mnt').f_blocks))
for expected, answer in (INIT, struct.pack('II56x', 7, 31)), (STATFS, struct.pack('Q72x', 1234)):
    _, operation, number = struct.unpack_from('IIQ', os.read(device, 1 << 20))
    assert operation == expected, operation
    os.write(device, struct.pack('IiQ', 16 + len(answer), 0, number) + answer)";
    same(bed.create(bed.spec().need(Feature::Fuse)).await?.python(script).await?, "1234")
}

async fn kvm_runs_code(bed: &Bed) -> Checked {
    let script = "
import mmap, struct
from fcntl import ioctl
CREATE_VM, CREATE_CPU, SET_MEMORY, RUN = 0xae01, 0xae41, 0x4020ae46, 0xae80
machine = ioctl(os.open('/dev/kvm', os.O_RDWR), CREATE_VM)
# Where a CPU begins: mov al, 6; mov bl, 7; mul bl; out 0x80, al
memory = mmap.mmap(-1, 4096)
memory[0xff0:0xff8] = bytes.fromhex('b006b307f6e3e680')
address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
ioctl(machine, SET_MEMORY, struct.pack('IIQQQ', 0, 0, 0xfffff000, 4096, address))
cpu = ioctl(machine, CREATE_CPU)
report = mmap.mmap(cpu, 8192)
ioctl(cpu, RUN)
port, offset = struct.unpack_from('2xH4xQ', report, 32)
print(port, report[offset])";
    let sandbox = bed.create(bed.spec().need(Feature::NestedKvm)).await?;
    same(sandbox.python(script).await?, "128 42")?;
    bed.sandbox().await?.denies(&["test -e /dev/kvm"]).await
}

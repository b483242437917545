//! QEMU. Its machine has no network device, no display, and one serial port for the tunnel.

use std::fs::{self, File};
use std::io::{self, PipeWriter, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use pinfold_core::units::MIB;
use pinfold_core::{Context, Error, ErrorKind, Result};
use pinfold_guest::sys::random;
use pinfold_native_plan::Machine;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::thread::{self, CapabilitiesSecureBits, CapabilitySet};

use super::lend::{self, Lender};
use super::memory::Memory;
use super::qmp::Qmp;
use super::{Complaints, Monitor, Premises, Started, disk, rate};
use crate::init::jail::place;
use crate::{seccomp, sys, tenant};

/// The name under which QEMU asks for the machine's memory.
const MEMORY: &str = "/memory";
/// The state of the CPUs and devices.
const DEVICES: &str = "devices";
/// Where QEMU writes that, in the only directory that it can.
const HANDOVER: &str = "/tmp/devices";
const MAX_DEVICES: u64 = 32 * MIB;

/// Debian 12's and Ubuntu 22.04's QEMU have this type, and later ones keep it as it was, so saved
/// machines outlive an upgrade.
const MACHINE: &str = "pc-q35-6.2,memory-backend=ram,sata=off,usb=off,smbus=off,smm=off,vmport=off,suppress-vmdesc=on";
const OWN_SANDBOX: &str = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";

struct Qemu {
    pid: u32,
    qmp: Qmp,
    memory: Memory,
    has_disk: bool,
}

pub(super) fn start(
    premises: &Premises,
    machine: &Machine,
    mut complaints: Complaints,
    log: PipeWriter,
) -> Result<Started> {
    let Premises { enclosure, kvm, key, .. } = premises;
    machine
        .mkfs
        .iter()
        .try_for_each(|mkfs| disk::provide(mkfs))
        .context("cannot make the machine's disk")?;
    let start = || -> io::Result<(Qemu, UnixStream)> {
        let memory = Memory::open(machine.ram, enclosure.resume.is_some())?;
        let ((link, their_link), (control, their_control)) =
            (UnixStream::pair()?, UnixStream::pair()?);
        for end in [&link, &their_link] {
            rustix::net::sockopt::set_socket_send_buffer_size(end, pinfold_wire::WINDOW)?;
        }
        let mut command = describe(machine);
        let mut theirs = Vec::new();
        let mut pass = |fd: OwnedFd| -> io::Result<i32> {
            fcntl_setfd(&fd, FdFlags::empty())?;
            Ok(theirs.push_mut(fd).as_raw_fd())
        };
        for (id, socket) in [("link", their_link), ("control", their_control)] {
            command.args(["-chardev", &format!("socket,id={id},fd={}", pass(socket.into())?)]);
        }
        match enclosure.resume {
            Some(_) => command.args(["-incoming", &format!("fd:{}", pass(saved_devices()?)?)]),
            None => command.args([
                "-kernel",
                place::KERNEL,
                "-initrd",
                place::INITRAMFS,
                "-append",
                &kernel_line(machine),
            ]),
        };
        let (child, lender) = lend::spawn(command.stdout(log.try_clone()?).stderr(log), random()?)?;
        sys::install_filter(&seccomp::for_porter(*key))?;
        drop((command, theirs));

        let mut qmp = Qmp::begin(control, enclosure.patience)?;
        let kvm = kvm.as_ref().map(|kvm| ("/dev/kvm", kvm.as_fd()));
        let files = Vec::from_iter(kvm.into_iter().chain([(MEMORY, memory.base.as_fd())]));
        lend_until_built(&lender, &mut qmp, &files, Instant::now() + enclosure.patience)?;
        keep_only_file_rights()?;
        Ok((Qemu { pid: child.id(), qmp, memory, has_disk: machine.mkfs.is_some() }, link))
    };
    let (qemu, link) = start().map_err(|cause| {
        let error = complaints.explain(Error::new(ErrorKind::Unavailable, "cannot start QEMU"));
        if std::error::Error::source(&error).is_some() { error } else { error.with_cause(cause) }
    })?;
    let output = link.try_clone().context("cannot start QEMU")?.into();
    Ok(Started { monitor: Box::new(qemu), input: link.into(), output, complaints })
}

/// All that must be the same when the machine is restored.
fn describe(machine: &Machine) -> Command {
    let (accelerator, cpu) = match (machine.emulated, machine.nested) {
        // Emulated vector instructions are slower than the loops that they replace.
        (true, false) => (
            "tcg,thread=multi,tb-size=256",
            "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+cx16,+rdrand,-svm",
        ),
        (true, true) => (
            "tcg,thread=multi,tb-size=256",
            "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+cx16,+rdrand,+svm,+npt",
        ),
        (false, false) => ("kvm", "host,-vmx,-svm"),
        (false, true) => ("kvm", "host"),
    };
    let memory =
        format!("memory-backend-file,id=ram,size={},mem-path={MEMORY},share=off", machine.ram);
    let mut command = Command::new(&machine.program);
    command.env_clear().args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"]);
    command.args([
        "-sandbox",
        OWN_SANDBOX,
        "-machine",
        MACHINE,
        "-accel",
        accelerator,
        "-cpu",
        cpu,
    ]);
    command.args(["-smp", &machine.cpus.to_string(), "-m", &(machine.ram / MIB).to_string()]);
    command.args(["-object", &memory, "-global", "migration.send-configuration=off"]);
    command.args(["-serial", "stdio", "-mon", "control,mode=control"]);
    command.args([
        "-device",
        "virtio-serial-pci,max_ports=2",
        "-device",
        "virtserialport,chardev=link,nr=1",
    ]);
    if machine.mkfs.is_some() {
        // QEMU would otherwise open it for writing only after a restore, when it no longer may.
        let opening = "auto-read-only=off,file.locking=off";
        let drive = format!(
            "if=none,id=disk,format=raw,werror=report,discard=unmap,{opening},file={}",
            place::DISK
        );
        command.args(["-drive", &drive, "-device", "virtio-blk-pci,drive=disk"]);
    }
    command
}

fn kernel_line(machine: &Machine) -> String {
    // Emulated CPUs do not speculate, and with random addresses QEMU would translate each program anew.
    let emulated = if machine.emulated {
        // With 0 the kernel measures it.
        let khz = rate::khz().unwrap_or(0);
        format!("mitigations=off norandmaps tsc=reliable tsc_early_khz={khz} no_timer_check")
    } else {
        String::new()
    };
    // No device needs a bounce buffer, and every template would hold one.
    let always = "console=ttyS0 quiet panic=-1 swiotlb=1";
    // As on a large host, it is the limit that ends a hog, and not a refused allocation.
    format!("{always} sysctl.vm.overcommit_memory=1 {emulated} -- {}", tenant::LINUX)
}

/// Later versions of QEMU take a stream from no regular file.
fn saved_devices() -> io::Result<OwnedFd> {
    let state = fs::read(Path::new(place::RESUME).join(DEVICES))?;
    let (ours, theirs) = UnixStream::pair()?;
    std::thread::Builder::new().spawn(move || io::Write::write_all(&mut &ours, &state))?;
    Ok(theirs.into())
}

fn lend_until_built(
    lender: &Lender,
    qmp: &mut Qmp,
    files: &[(&str, std::os::fd::BorrowedFd<'_>)],
    deadline: Instant,
) -> io::Result<()> {
    loop {
        let mut fds =
            [lender.as_fd(), qmp.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let left = deadline.saturating_duration_since(Instant::now()).try_into().ok();
        if poll(&mut fds, left.as_ref())? == 0 {
            return Err(io::ErrorKind::TimedOut.into());
        }
        let [call, line] = fds.map(|fd| fd.revents());
        if call.contains(PollFlags::IN) {
            lender.answer(files)?;
        }
        if !line.is_empty() && qmp.read_line()? {
            return Ok(());
        }
    }
}

/// From here on we serve files as any of the sandbox's users, and read the monitor's memory.
fn keep_only_file_rights() -> io::Result<()> {
    rustix::process::umask(rustix::fs::Mode::empty());
    thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
    let mut sets = thread::capabilities(None)?;
    sets.permitted -=
        CapabilitySet::SYS_ADMIN | CapabilitySet::SYS_RESOURCE | CapabilitySet::SYS_CHROOT;
    sets.effective = sets.permitted;
    Ok(thread::set_capabilities(None, sets)?)
}

impl Monitor for Qemu {
    fn prepare_save(&mut self, dir: &Path) -> io::Result<()> {
        self.memory.save_base(dir)
    }

    fn save(&mut self, dir: &Path, with_disk: bool) -> Result<()> {
        let mut save = || -> io::Result<()> {
            self.qmp.order("stop", "")?;
            // Despite its name, this is any machine's state without its memory.
            self.qmp.order(
                "xen-save-devices-state",
                &format!(r#""filename":"{HANDOVER}","live":false"#),
            )?;
            let unfollowed = libc::O_NOFOLLOW | libc::O_NONBLOCK;
            let state = File::options().read(true).custom_flags(unfollowed).open(HANDOVER)?;
            io::copy(&mut state.take(MAX_DEVICES), &mut File::create_new(dir.join(DEVICES))?)?;
            fs::remove_file(HANDOVER)?;
            self.memory.save_changes(self.pid, dir)?;
            if with_disk && self.has_disk { disk::save(dir) } else { Ok(()) }
        };
        let saved = save();
        // The memory is true only for the disk as it is now, so a machine that keeps its disk waits.
        if with_disk || saved.is_err() {
            self.run_on();
        }
        saved.context("cannot save the machine")
    }

    fn run_on(&mut self) {
        let _ = self.qmp.order("cont", "");
    }
}

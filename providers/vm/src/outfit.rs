//! From what the user asked for to a machine.

use std::fs::{self, File, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use pinfold_core::units::MIB;
use pinfold_core::{Context, Error, ErrorKind, Feature, Result, Spec, find_program, text};
use pinfold_kernel::Kernel;
use pinfold_native::{
    Facts, LAUNCHER, LAUNCHER_DIGEST, LOCAL_DIRS, Machine, Monitor, Outfit, Request,
};

use crate::BOOT;

pub(crate) const EMULATE: &str =
    "`--emulate` runs machines without KVM: slowly, and with a container's isolation";

/// What must be the same for a machine that goes on from another's memory.
pub(crate) const KERNEL: &str = "kernel";
const CPUS: &str = "cpus";
const RAM: &str = "ram";

/// What the kernel and the guest need beside the workload. The kernel's share grows with the rest.
const OWN_MEMORY: u64 = 160 * MIB;
/// QEMU, its translated code, and the porter.
const MONITOR_MEMORY: u64 = 512 * MIB;
const MAX_DEFAULT_CPUS: usize = 16;
const MAX_CPUS: f64 = 255.0;

/// Overlays cannot have their writable layer on FUSE.
const DOCKER_DIRS: [&str; 3] = ["/var/lib/docker", "/var/lib/containerd", "/var/lib/containers"];

pub(crate) fn qemu() -> Result<PathBuf> {
    if !cfg!(target_arch = "x86_64") {
        return Err(Error::new(ErrorKind::Unavailable, "the vm provider needs an x86-64 host"));
    }
    find_program("qemu-system-x86_64", "PINFOLD_QEMU")?.ok_or_else(|| {
        Error::new(ErrorKind::Unavailable, "QEMU is not installed")
            .with_hint("install QEMU 6.2 or later (`sudo apt install qemu-system-x86`), or name it in PINFOLD_QEMU")
    })
}

pub(crate) fn kernel(home: &Path, id: Option<&String>) -> Result<Kernel> {
    let found = id.map_or_else(|| Kernel::current(home), |id| Kernel::by_id(home, id))?;
    found.ok_or_else(|| {
        Error::new(ErrorKind::Unavailable, "there is no kernel for virtual machines")
            .with_hint("run `pinfold setup vm`")
    })
}

pub(crate) fn check_kvm() -> Result<()> {
    File::options().read(true).write(true).open("/dev/kvm").map(drop).map_err(|error| {
        let fix = match error.kind() {
            io::ErrorKind::PermissionDenied => "run `sudo usermod -aG kvm $USER`, and log in again",
            _ => "turn virtualisation on in the firmware, or nested virtualisation in the cloud",
        };
        Error::new(ErrorKind::Unavailable, "cannot open /dev/kvm")
            .with_cause(error)
            .with_hint(format!("{fix}\n{EMULATE}"))
    })
}

pub(crate) fn outfit(
    home: &Path,
    Request { spec, memory, saved, .. }: &Request<'_>,
) -> Result<Outfit> {
    let needs = |feature: Feature| spec.needs.contains(&feature.into());
    let (local_dirs, has_template) =
        (local_dirs(spec, needs(Feature::Docker))?, uses_template(spec)?);
    let fact = |name: &str| saved.and_then(|facts| facts.get(name));
    let (program, kernel) = (qemu()?, kernel(home, fact(KERNEL))?);
    if !spec.emulate {
        check_kvm()?;
    }
    let host_cpus =
        || std::thread::available_parallelism().map_or(1, usize::from).min(MAX_DEFAULT_CPUS) as u32;
    let cpus = spec.limits.cpus.map_or_else(host_cpus, |cpus| cpus.ceil().min(MAX_CPUS) as u32);
    let ram = memory.saturating_add(OWN_MEMORY + memory / 32) / (2 * MIB) * (2 * MIB);
    let mkfs = (!local_dirs.is_empty()).then(crate::mkfs).transpose();
    let dir = kernel.dir.canonicalize().context("cannot open the kernel")?;
    let kernel = Kernel { dir, ..kernel };
    let machine = Machine {
        program,
        kernel: kernel.image(),
        initramfs: initramfs(&kernel)?,
        modules: kernel.modules(),
        emulated: spec.emulate,
        nested: needs(Feature::NestedKvm),
        cpus: fact(CPUS).and_then(|it| it.parse().ok()).unwrap_or(cpus),
        ram: fact(RAM).and_then(|it| it.parse().ok()).unwrap_or(ram),
        mkfs: mkfs.map_err(|it| Error::new(ErrorKind::Unavailable, it.reason).with_hint(it.fix))?,
    };
    let facts =
        [(KERNEL, kernel.id), (CPUS, machine.cpus.to_string()), (RAM, machine.ram.to_string())];
    let on_disk = Vec::from_iter(local_dirs.iter().map(|dir| dir.to_string_lossy())).join(", ");
    let facts = facts.into_iter().chain((!on_disk.is_empty()).then_some((LOCAL_DIRS, on_disk)));
    Ok(Outfit {
        host_memory: machine.ram.saturating_add(MONITOR_MEMORY),
        host_pids: machine.cpus + 256,
        // Some hosts have a KVM on which a kernel hangs, and only a boot can tell.
        patience: Duration::from_secs(if spec.emulate { 180 } else { 30 }),
        template: has_template.then(|| template_name(&machine)),
        monitor: Monitor::Qemu(machine),
        local_dirs,
        systemd: needs(Feature::Systemd),
        facts: Facts::from_iter(facts.map(|(name, value)| (name.into(), value))),
    })
}

fn uses_template(spec: &Spec) -> Result<bool> {
    match spec.options.get(BOOT).map(|it| it.to_ascii_lowercase()).as_deref() {
        None | Some("template") => Ok(true),
        Some("cold") => Ok(false),
        Some(other) => Err(text::unknown("way to boot", other, ["template", "cold"])),
    }
}

fn local_dirs(spec: &Spec, for_docker: bool) -> Result<Vec<PathBuf>> {
    let named =
        spec.options.get(LOCAL_DIRS).into_iter().flat_map(|list| list.split(',')).map(str::trim);
    let mut dirs = Vec::from_iter(
        named.chain(DOCKER_DIRS.into_iter().filter(|_| for_docker)).map(PathBuf::from),
    );
    dirs.sort();
    dirs.dedup();
    let is_plain = |dir: &Path| {
        dir.has_root()
            && dir.parent().is_some()
            && dir.components().all(|it| it != Component::ParentDir)
    };
    match dirs.iter().find(|dir| !is_plain(dir)) {
        Some(dir) => {
            Err(Error::invalid(format!("`{}` cannot lie on the machine's disk", dir.display()))
                .with_hint(format!(
                    "give absolute paths other than `/`, such as `{LOCAL_DIRS}=/data,/srv`"
                )))
        }
        None => Ok(dirs),
    }
}

/// Differs for any machine that would boot into another state. The image is no part of that.
fn template_name(machine: &Machine) -> String {
    let Machine { program, kernel: _, initramfs, modules: _, emulated, nested, cpus, ram, mkfs } =
        machine;
    let mut name = DefaultHasher::new();
    let monitor = program.metadata().ok().map(|it| (it.len(), it.mtime()));
    // A home can move to another host, and a booted kernel has chosen its code and its clock's
    // rate by the CPU.
    let host = fs::read("/proc/sys/kernel/random/boot_id").ok();
    (monitor, host, initramfs, emulated, nested, cpus, ram, mkfs.is_some()).hash(&mut name);
    format!("{:016x}", name.finish())
}

/// The archive for this kernel and this pinfold, which is made when it is first needed.
fn initramfs(kernel: &Kernel) -> Result<PathBuf> {
    const PREFIX: &str = "initramfs-";
    const FAILURE: &str = "cannot write the machine's initramfs";
    let path = kernel.dir.join(format!("{PREFIX}{LAUNCHER_DIGEST}"));
    if path.exists() {
        return Ok(path);
    }
    let is_stale = |entry: &fs::DirEntry| {
        let age =
            entry.metadata().and_then(|it| it.modified()).ok().and_then(|it| it.elapsed().ok());
        entry.file_name().to_string_lossy().starts_with(PREFIX)
            && age > Some(Duration::from_secs(24 * 3600))
    };
    for entry in fs::read_dir(&kernel.dir).context(FAILURE)?.flatten().filter(is_stale) {
        let _ = fs::remove_file(entry.path());
    }
    let draft =
        tempfile::Builder::new().prefix(PREFIX).tempfile_in(&kernel.dir).context(FAILURE)?;
    let mut output = BufWriter::new(draft.as_file());
    kernel.write_initramfs(LAUNCHER, &mut output)?;
    output.flush().context(FAILURE)?;
    drop(output);
    let finish = || -> io::Result<()> {
        draft.as_file().set_permissions(Permissions::from_mode(0o644))?;
        draft.as_file().sync_all()?;
        Ok(draft.persist(&path).map(drop)?)
    };
    finish().context(FAILURE).map(|()| path)
}

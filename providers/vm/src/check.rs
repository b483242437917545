//! Finding out whether machines run here, by booting one.

use std::path::Path;

use pinfold_core::{Check, Spec, Verdict};
use pinfold_native::Native;

use crate::outfit::{kernel, qemu};

const OWN_KERNEL: &str =
    "grep -q 'hypervisor' /proc/cpuinfo && grep -q '^pinfold / fuse' /proc/mounts";

pub(crate) async fn check(home: &Path, provider: &Native) -> Vec<Check> {
    let mut checks = vec![
        Check::of("monitor", qemu().map(|path| path.display().to_string()), Verdict::Failed),
        Check::of("kernel", kernel(home, None).map(|kernel| kernel.release), Verdict::Failed),
    ];
    if checks.iter().any(|check| check.verdict == Verdict::Failed) {
        return checks;
    }
    let mut spec = Spec::new();
    let mut booted = provider.probe("kvm", spec.clone(), OWN_KERNEL, Verdict::Degraded).await;
    if booted.verdict != Verdict::Ok {
        spec = spec.emulate();
        checks.push(booted);
        booted = provider.probe("emulation", spec.clone(), OWN_KERNEL, Verdict::Failed).await;
    }
    let works = booted.verdict == Verdict::Ok;
    checks.push(booted);
    if works {
        checks.extend(provider.probe_features(&spec).await);
    }
    checks
}

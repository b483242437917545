//! Sandboxes on gVisor, which answers their system calls outside the host's kernel.
//!
//! `runsc` runs inside a native sandbox, which gives it its files, ids and limits.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use pinfold_core::units::MIB;
use pinfold_core::{
    Capabilities, Check, Error, ErrorKind, Feature, Isolation, Provider, Result, Shortfall, Spec,
    Verdict, async_trait, find_program, text,
};
use pinfold_native::{
    DISK_RESERVE, Engine, Facts, MEMORY_RESERVE, Monitor, Native, Outfit, Request,
};

/// The name that this provider goes by.
pub const NAME: &str = "gvisor";

/// The option for gVisor's way to catch system calls.
const PLATFORM: &str = "platform";
const PLATFORMS: [&str; 3] = ["systrap", "kvm", "ptrace"];

/// What the host allows beyond the workload's limit: gVisor itself, and what a workload can take
/// between two looks of the watchdog inside.
const HEADROOM: u64 = 384 * MIB;

/// The provider. `home` is a directory of its own, beside the native provider's.
pub fn open(home: &Path) -> Result<impl Provider + use<>> {
    Native::with_engine(home, Gvisor::default())
}

#[derive(Default)]
struct Gvisor {
    /// Set if the caller has no subordinate ids. `runsc` must be root, whoever the sandbox's user is.
    single_id: OnceLock<Shortfall>,
}

fn runsc() -> Result<PathBuf> {
    find_program("runsc", "PINFOLD_RUNSC")?.ok_or_else(|| {
        Error::new(ErrorKind::Unavailable, "gVisor is not installed").with_hint(
            "install `runsc` of July 2024 or later (`sudo apt install runsc`, on Debian 12 from \
             bookworm-backports), or name it in PINFOLD_RUNSC",
        )
    })
}

#[async_trait]
impl Engine for Gvisor {
    fn name(&self) -> &'static str {
        NAME
    }

    fn adapt(&self, capabilities: &mut Capabilities) {
        use Feature::{
            DevTty, ProtectedGuest, SetId, SharedLocks, SharedMappings, StoredPipes, Xattrs,
        };
        capabilities.isolation = Isolation::UserspaceKernel;
        capabilities.options = &[DISK_RESERVE, MEMORY_RESERVE, PLATFORM];
        let lacking =
            [DevTty, ProtectedGuest, SharedLocks, SharedMappings, SetId, Xattrs, StoredPipes];
        capabilities.features.retain(|feature| !lacking.contains(feature));
        if let Some(shortfall) = capabilities.shortfalls.get(&Feature::ManyUsers) {
            self.single_id.get_or_init(|| shortfall.clone());
        }
        // gVisor counts them itself.
        capabilities.offer(Feature::PidsLimit, None);
    }

    fn outfit(&self, Request { spec, memory, pids, saved }: &Request<'_>) -> Result<Outfit> {
        if let Some(Shortfall { reason, fix }) = self.single_id.get() {
            return Err(Error::new(ErrorKind::Unavailable, "gVisor needs subordinate ids")
                .with_cause(reason)
                .with_hint(fix));
        }
        let asked =
            saved.unwrap_or(&spec.options).get(PLATFORM).map_or(PLATFORMS[0], String::as_str);
        let platform = PLATFORMS.into_iter().find(|it| it.eq_ignore_ascii_case(asked));
        let platform =
            platform.ok_or_else(|| text::unknown("gVisor platform", asked, PLATFORMS))?;
        Ok(Outfit {
            monitor: Monitor::Runsc { program: runsc()?, platform: platform.into() },
            host_memory: memory.saturating_add(HEADROOM + memory / 8),
            // Each process inside takes a few threads outside.
            host_pids: (pids * 4 + 512).min(1 << 22),
            patience: Duration::from_secs(120),
            template: None,
            local_dirs: Vec::new(),
            systemd: false,
            facts: Facts::from([(PLATFORM.into(), platform.into())]),
        })
    }

    async fn check(&self, provider: &Native) -> Vec<Check> {
        let first =
            provider.probe("sandbox", Spec::new(), "dmesg | grep -q gVisor", Verdict::Failed).await;
        match first.verdict {
            Verdict::Failed => vec![first],
            _ => [first].into_iter().chain(provider.probe_features(&Spec::new()).await).collect(),
        }
    }
}

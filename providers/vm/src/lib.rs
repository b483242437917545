//! Sandboxes as virtual machines, each with a kernel of its own.
//!
//! The monitor runs inside a native sandbox, which confines it and holds the machine's files.

mod check;
mod outfit;
mod setup;

use std::path::{Path, PathBuf};

use pinfold_core::units::GIB;
use pinfold_core::{
    Capabilities, Check, Error, ErrorKind, Feature, Isolation, Provider, Result, Shortfall, Spec,
    async_trait, system_program,
};
pub use pinfold_kernel::Source as KernelSource;
use pinfold_native::{DISK_RESERVE, Engine, LOCAL_DIRS, MEMORY_RESERVE, Native, Outfit, Request};
pub use setup::set_up;

/// The name that this provider goes by.
pub const NAME: &str = "vm";

/// The option that says whether a machine starts from a template, or boots.
const BOOT: &str = "boot";

/// The provider. `home` is a directory of its own, beside the native provider's.
pub fn open(home: &Path) -> Result<impl Provider + use<>> {
    Native::with_engine(home, Vm::beside(home))
}

struct Vm {
    /// Holds the kernels.
    home: PathBuf,
}

impl Vm {
    /// Kernels are kept in the native provider's home, which no sandbox can be given.
    fn beside(own_home: &Path) -> Self {
        Self { home: own_home.with_file_name(pinfold_native::NAME) }
    }
}

fn mkfs() -> Result<PathBuf, Shortfall> {
    system_program("mkfs.ext4").ok_or_else(|| Shortfall {
        reason: "mkfs.ext4 is not installed".into(),
        fix: "install e2fsprogs".into(),
    })
}

#[async_trait]
impl Engine for Vm {
    fn name(&self) -> &'static str {
        NAME
    }

    fn adapt(&self, capabilities: &mut Capabilities) {
        use Feature::{
            Emulation, Fuse, KernelModules, MemoryLimit, NestedKvm, PidsLimit, RealRoot, Systemd,
        };
        capabilities.isolation = Isolation::Vm;
        capabilities.options = &[DISK_RESERVE, MEMORY_RESERVE, BOOT, LOCAL_DIRS];
        capabilities.features.remove(&Feature::ProtectedGuest);
        capabilities.features.remove(&Feature::SharedMappings);
        for feature in
            [MemoryLimit, PidsLimit, Emulation, RealRoot, Systemd, KernelModules, Fuse, NestedKvm]
        {
            capabilities.offer(feature, None);
        }
        capabilities.offer(Feature::Docker, mkfs().err());
    }

    /// A machine fills all that it has with cached files, which the host cannot take back.
    fn max_default_memory(&self) -> u64 {
        4 * GIB
    }

    fn outfit(&self, request: &Request<'_>) -> Result<Outfit> {
        outfit::outfit(&self.home, request)
    }

    fn explain(&self, spec: &Spec, error: Error) -> Error {
        match !spec.emulate && error.kind() == ErrorKind::Unavailable && error.hint().is_none() {
            true => Error::new(ErrorKind::Unavailable, "a machine does not boot with KVM here")
                .with_cause(format!("{error:#}"))
                .with_hint(outfit::EMULATE),
            false => error,
        }
    }

    async fn check(&self, provider: &Native) -> Vec<Check> {
        check::check(&self.home, provider).await
    }
}

//! The providers that a client knows, by name and alias.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use pinfold_core::{Provider, Result, SandboxInfo, text};

use crate::ward::desk::State;

type Open = dyn Fn(&Path) -> Result<Arc<dyn Provider>> + Send + Sync;

/// A provider's names, and the way to make it when it is first used.
pub struct Registration {
    name: &'static str,
    aliases: &'static [&'static str],
    open: Box<Open>,
    opened: OnceLock<Arc<dyn Provider>>,
}

impl Registration {
    /// `open` gets a directory of the provider's own for its state, which may not exist yet.
    pub fn new<P: Provider + 'static>(
        name: &'static str,
        aliases: &'static [&'static str],
        open: impl Fn(&Path) -> Result<P> + Send + Sync + 'static,
    ) -> Self {
        let open = Box::new(move |home: &Path| Ok(Arc::new(open(home)?) as Arc<dyn Provider>));
        Self { name, aliases, open, opened: OnceLock::new() }
    }

    fn names(&self) -> impl Iterator<Item = &'static str> + use<> {
        [self.name].into_iter().chain(self.aliases.iter().copied())
    }
}

/// The providers that come with pinfold. The first is the default.
pub(crate) fn built_in() -> Vec<Registration> {
    vec![
        #[cfg(target_os = "linux")]
        Registration::new(pinfold_native::NAME, &["local"], |home| {
            pinfold_native::Native::new(home)
        }),
        #[cfg(target_os = "linux")]
        Registration::new(pinfold_gvisor::NAME, &["runsc"], pinfold_gvisor::open),
        #[cfg(target_os = "linux")]
        Registration::new(pinfold_vm::NAME, &["selfhost"], pinfold_vm::open),
    ]
}

#[cfg(target_os = "linux")]
impl crate::Client {
    /// Prepares the kernel that the `vm` provider's new machines boot, and returns its release.
    /// `progress` is told of each step.
    pub async fn set_up_vm(
        &self,
        source: pinfold_vm::KernelSource,
        progress: impl Fn(&str) + Send + 'static,
    ) -> Result<String> {
        let home = self.home().join(pinfold_vm::NAME);
        crate::bridge::blocking(move || pinfold_vm::set_up(&home, &source, &progress)).await
    }
}

pub(crate) struct Registry {
    pub(crate) home: PathBuf,
    pub(crate) entries: Vec<Registration>,
}

/// A provider that is ready for use.
#[derive(Clone)]
pub(crate) struct Backend {
    pub(crate) name: &'static str,
    pub(crate) provider: Arc<dyn Provider>,
}

impl Backend {
    /// Puts the network policy that is now in force in place of the one that the provider knows.
    pub(crate) fn up_to_date(&self, mut info: SandboxInfo) -> Result<SandboxInfo> {
        if let Some(outpost) = self.provider.outpost()
            && let Some(egress) = State::read(&outpost.desk(&info.id))?.egress
        {
            info.spec = info.spec.with_egress(egress);
        }
        Ok(info)
    }
}

impl Registry {
    pub(crate) fn names(&self) -> impl Iterator<Item = &'static str> {
        self.entries.iter().map(|entry| entry.name)
    }

    pub(crate) fn open(&self, name: &str) -> Result<Backend> {
        // From the end, so that a caller's own provider can stand in for a built-in one.
        let found = self
            .entries
            .iter()
            .rfind(|entry| entry.names().any(|known| known.eq_ignore_ascii_case(name)));
        let entry = found.ok_or_else(|| {
            text::unknown("provider", name, self.entries.iter().flat_map(Registration::names))
        })?;
        let provider = match entry.opened.get() {
            Some(provider) => provider,
            None => {
                let provider = (entry.open)(&self.home.join(entry.name))?;
                entry.opened.get_or_init(|| provider)
            }
        };
        Ok(Backend { name: entry.name, provider: provider.clone() })
    }
}

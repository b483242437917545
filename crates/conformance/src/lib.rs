//! The cases that measure whether a provider keeps pinfold's contract.
//!
//! Each [`Case`] works through the [`pinfold`] facade alone, so it runs against any provider. It
//! reports a [`Finding`] rather than panic, and removes whatever it made. A provider's tests can add
//! cases of their own with [`cases!`], [`Bed`] and [`Probe`].

mod bed;
mod cases;
mod check;
mod probe;
#[cfg(test)]
mod specification;

use std::fmt;
use std::path::PathBuf;
use std::pin::Pin;
use std::time::Duration;

use pinfold::{Client, Feature};

pub use bed::{Bed, id_prefix, new_id};
pub use cases::all;
pub use check::{Checked, Stop, eventually, refused, same};
pub use probe::{Probe, read_until};

/// Only a hang should reach this, even under emulation.
const DEADLINE: Duration = Duration::from_secs(120);
const SLOW_DEADLINE: Duration = Duration::from_secs(600);

/// What the cases run against.
#[derive(Clone)]
pub struct Target {
    /// The client that knows the provider.
    pub client: Client,
    /// The provider's name.
    pub provider: String,
    /// Where cases make their host files.
    pub scratch: PathBuf,
    /// Whether its sandboxes' CPUs are emulated.
    pub emulate: bool,
    /// Shrinks the largest transfers to a tenth and extends the deadlines, for a slow machine.
    pub slow: bool,
}

/// One thing that must hold.
#[derive(Clone, Copy)]
pub struct Case {
    /// The module that defines it, whose last part is its area.
    pub module: &'static str,
    /// What holds, as an identifier.
    pub claim: &'static str,
    /// What a provider must offer for it to apply.
    pub needs: &'static [Feature],
    /// Its steps.
    pub body: for<'a> fn(&'a Bed) -> Pin<Box<dyn Future<Output = Checked> + 'a>>,
}

/// Lists functions of the form `async fn(&Bed) -> Checked` as cases, each with its features.
#[macro_export]
macro_rules! cases {
    ($($body:ident $([$($feature:ident),*])?),* $(,)?) => {
        &[$($crate::Case {
            module: module_path!(),
            claim: stringify!($body),
            needs: &[$($(::pinfold::Feature::$feature),*)?],
            body: |bed| Box::pin($body(bed)),
        }),*]
    };
}

/// How a case ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finding {
    /// It holds.
    Passed,
    /// It does not hold.
    Failed(String),
    /// The provider lacks a feature, and was seen to refuse it.
    Declined(String),
    /// The host or the image lacks something that the case works with, so nothing is known.
    Skipped(String),
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Passed => f.write_str("passed"),
            Self::Failed(why) => write!(f, "failed: {why}"),
            Self::Declined(why) => write!(f, "declined: {why}"),
            Self::Skipped(why) => write!(f, "skipped: {why}"),
        }
    }
}

impl Case {
    /// Its stable name, `area::what_holds`.
    pub fn name(&self) -> String {
        format!("{}::{}", self.module.rsplit("::").next().unwrap_or_default(), self.claim)
    }

    /// Runs it, and cleans up after it. Cases may run at the same time.
    pub async fn run(&self, target: &Target) -> Finding {
        match self.attempt(target).await {
            Ok(finding) => finding,
            Err(Stop::Failed(why)) => Finding::Failed(why),
            Err(Stop::Skipped(why)) => Finding::Skipped(why),
        }
    }

    async fn attempt(&self, target: &Target) -> Checked<Finding> {
        let bed = Bed::new(target.clone())?;
        let steps = async {
            match self.needs.iter().find(|feature| !bed.offers(**feature)) {
                Some(feature) => bed.refusal_of(*feature).await.map(Finding::Declined),
                None => (self.body)(&bed).await.map(|()| Finding::Passed),
            }
        };
        let deadline = if target.slow { SLOW_DEADLINE } else { DEADLINE };
        let late = |what| Stop::Failed(format!("{what} took more than {deadline:?}"));
        let found = tokio::time::timeout(deadline, steps).await;
        let cleared = tokio::time::timeout(deadline, bed.clear()).await;
        let finding = found.map_err(|_| late("the case"))??;
        cleared.map_err(|_| late("the clean-up"))?.map(|()| finding)
    }
}

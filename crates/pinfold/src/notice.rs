//! What a caller should hear of, although none of its calls has failed.

use std::fmt;
use std::sync::Arc;

use pinfold_core::{Error, SandboxId};

pub(crate) type Listener = Arc<dyn Fn(&Notice) + Send + Sync>;

/// Something that happened beside a call.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Notice {
    /// A start has to wait, for this reason.
    Queued(String),
    /// A sandbox lacks the values of these secrets. Requests that need one fail.
    SecretsMissing(SandboxId, Vec<String>),
    /// A sandbox did not get its network or a preview back.
    NotRestored(SandboxId, Error),
    /// The keeper has died and cannot be started, so networks, previews and deadlines are down.
    NoKeeper(Error),
    /// A sandbox that this process owns has timed out, for this reason.
    TimedOut(SandboxId, String),
    /// A snapshot is saved or started without processes that it could have had, for this reason.
    FilesOnly(String),
    /// A snapshot or fork lacks these files, which go only with processes.
    LeftOut(String),
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Queued(reason) => write!(f, "queued: {reason}"),
            Self::SecretsMissing(id, variables) => {
                let variables = variables.join(" ");
                write!(
                    f,
                    "`{id}` needs its secrets again, since they are kept in memory only\n\
                     `pinfold secret {id} {variables}` takes them from your environment"
                )
            }
            Self::NotRestored(id, error) => write!(f, "`{id}` is not wholly restored: {error:#}"),
            Self::LeftOut(files) => {
                write!(f, "left out, since it goes only with the processes: {files}")
            }
            Self::NoKeeper(error) => write!(f, "networks and deadlines are down: {error:#}"),
            Self::TimedOut(id, reason) => write!(f, "`{id}` timed out: {reason}"),
            Self::FilesOnly(reason) => write!(f, "files only, without the processes: {reason}"),
        }
    }
}

//! How hosts reach the guest.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;

use pinfold_wire::passing;
use serde::{Deserialize, Serialize};

/// Where hosts come in.
pub enum Door {
    /// A socket that the workload cannot reach.
    Listener(UnixListener),
    /// A stream of [`Arrival`]s, where any listener would be within the workload's reach.
    Handover(UnixStream),
}

/// What comes through a [`Door`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Arrival {
    /// A host. Its descriptor is the stream to it.
    Host,
    /// The guest has been restored from saved memory, for a sandbox with these settings.
    Renewal {
        /// See [`Workload::env`](crate::Workload::env).
        env: Vec<(String, String)>,
        /// The sandbox's user.
        user: Option<String>,
        /// Where commands start.
        workdir: Option<PathBuf>,
        /// Whether a paused workload stays so.
        stay_paused: bool,
    },
}

impl Door {
    /// The next arrival, once the door is readable.
    pub(crate) fn answer(&self) -> io::Result<(Arrival, Option<UnixStream>)> {
        match self {
            Self::Listener(listener) => Ok((Arrival::Host, Some(listener.accept()?.0))),
            Self::Handover(stream) => {
                passing::receive(stream).map(|(arrival, mut fds)| (arrival, fds.take().ok()))
            }
        }
    }
}

impl AsFd for Door {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Listener(listener) => listener.as_fd(),
            Self::Handover(stream) => stream.as_fd(),
        }
    }
}

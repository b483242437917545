//! What the two ends say to each other. The **porter** is outside, and the **tenant** inside.
//!
//! A tenant lives on in saved memory, so a later porter must still understand it. Messages are
//! positional: add only last variants, or raise [`VERSION`] and keep the old ones readable.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use pinfold_core::Result;
use serde::{Deserialize, Serialize};

/// The version of the frames and messages.
pub const VERSION: u32 = 1;

/// The channels that are there from the start.
pub mod channel {
    /// DNS queries and their answers.
    pub const NAMES: u32 = 0;
    /// FUSE, for a machine's root.
    pub const ROOT: u32 = 1;
    /// FUSE, for its kernel's modules.
    pub const MODULES: u32 = 2;
    /// FUSE, for its first mount. The others follow.
    pub const MOUNTS: u32 = 3;
}

/// From the porter. The channels that it opens have odd numbers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Inward {
    /// Starts the guest, or gives a running one new settings. Answered with [`Outward::Began`].
    Begin(Box<Setup>),
    /// Opens a channel to the guest.
    Visit(u32),
    /// Opens a channel to a port. Answered with [`Outward::Dialled`].
    Dial(u32, u16),
    /// Starts to send outgoing traffic here. Answered with [`Outward::Captured`].
    Capture,
    /// Asks for silence until the next wake. Answered with [`Outward::Hushed`].
    Hush,
    /// Ends the silence, and gives the time since the Unix epoch.
    Wake(Duration),
    /// A new porter's first word to a copy of the tenant. The silence lasts until it is renewed.
    Restored,
    /// Like a wake, with a seed for the kernel's randomness. Every porter says it once.
    Renew(Duration, [u8; 32]),
    /// Asks what an older gVisor could not save or restore. Answered with [`Outward::Surveyed`].
    Survey,
}

/// From the tenant. The channels that it opens have even numbers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outward {
    /// It has booted, and has done all that is the same for every sandbox.
    Up(Result<()>),
    /// The guest is ready.
    Began(Result<()>),
    /// Whether anything listened.
    Dialled(u32, bool),
    /// Traffic is being captured.
    Captured(Result<()>),
    /// Opens a channel for a connection that was meant for this address.
    Connect(u32, SocketAddr),
    /// It has handled all that came before.
    Hushed,
    /// The guest has exited, on purpose or not, and its files are written.
    Ended(bool),
    /// The first obstacle to a save, if there is any.
    Surveyed(Option<Obstacle>),
}

/// Something in a workload that is held still, which an older gVisor cannot bring back.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Obstacle {
    /// It lasts as long as a process holds it. The words name both.
    Held(String),
    /// A connection is closing, or the kernel still remembers it. That ends by itself.
    Closing,
}

/// What makes one sandbox differ from another.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    /// The variables of its commands.
    pub env: Vec<(String, String)>,
    /// Its user.
    pub user: Option<String>,
    /// Where its commands start.
    pub workdir: Option<PathBuf>,
    /// Whether a workload that was saved while paused stays so.
    pub stay_paused: bool,
    /// Its limit on CPU time, in cores.
    pub cpus: Option<f64>,
    /// Its limit on memory, in bytes.
    pub memory: u64,
    /// Its limit on processes.
    pub pids: u32,
    /// The free space that it must leave on the host's disks, in bytes.
    pub disk_reserve: u64,
    /// The directories of its root that the host has read-only. Installers ask before they choose a
    /// place, so its own kernel must say so too.
    pub read_only: Vec<PathBuf>,
    /// Its mounts, each after any that contains it.
    pub mounts: Vec<Attachment>,
    /// The directories that lie on a machine's own disk.
    pub local_dirs: Vec<PathBuf>,
    /// Whether the image's systemd is its first process.
    pub systemd: bool,
    /// Whether a machine must have `/dev/kvm`.
    pub nested: bool,
}

/// A mount, as the tenant sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    /// Where it appears.
    pub place: PathBuf,
    /// Whether it is a directory, and not a single file.
    pub is_dir: bool,
    /// Whether it can be changed.
    pub writable: bool,
}

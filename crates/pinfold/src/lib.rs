//! Run untrusted code in a sandbox, under one contract for every kind of boundary.
//!
//! ```no_run
#![doc = include_str!("../examples/hello.rs")]
//! ```
//!
//! A [`Client`] finds providers and sandboxes. A [`Spec`] describes a sandbox, and what a provider
//! cannot enforce is refused before anything starts. A [`Sandbox`] runs a [`Command`] and moves
//! files. [`Images`] holds images and snapshots. A [`Pool`] keeps sandboxes ready.
//! All of it runs on Tokio, with I/O and time enabled.

mod backstop;
mod bridge;
mod build;
mod care;
mod changes;
mod client;
mod files;
mod filter;
mod fork;
mod hints;
mod images;
mod keeper;
mod launch;
mod memory;
mod names;
mod notes;
mod notice;
mod output;
mod pool;
mod post;
mod process;
mod prune;
mod queue;
mod refuse;
mod registry;
mod sandbox;
mod snapshot;
mod transfer;
mod volumes;
mod ward;

pub use pinfold_core::{
    ByteStream, Bytes, Capabilities, Change, ChangeKind, Channel, Check, Chunk, Cidr, Command,
    CommandId, CommandInfo, Context, Difference, DifferenceKind, Digest, Egress, Enforcement,
    Error, ErrorKind, Event, Exit, Feature, FileInfo, FileKind, HostName, Hosts, Input, Isolation,
    Lifetime, Limit, Limits, LimitsInForce, Mount, MountMode, Need, Network, OnTimeout, Origin,
    Outcome, Remains, Result, Root, Rule, SandboxId, SandboxInfo, Secret, Shortfall, Spec, State,
    Stats, Stream, TerminalSize, Verdict, Version, VolumeInfo, VolumeMount, VolumeName, text,
    units,
};

pub use build::{Build, BuildEvent};
pub use changes::{Applied, AppliedChange, Apply, Conflict, LeftOut, Omission};
pub use client::{Client, ClientBuilder};
pub use filter::Filter;
pub use images::{ImageInfo, Images};
pub use notice::Notice;
pub use output::{Collector, Output};
pub use pinfold_image::{Mirror, Progress, RegistryHost, Source};
pub use pinfold_net::{Access, Action, Decision, Opening};
#[cfg(target_os = "linux")]
pub use pinfold_vm::KernelSource;
pub use pool::Pool;
pub use process::{Process, ProcessHandle};
pub use prune::{Prune, Pruned};
pub use registry::Registration;
pub use sandbox::Sandbox;
pub use transfer::{Direction, Pushed, TransferInfo};
pub use ward::request::{Amendment, Care};

/// What a provider implements. Give one to [`ClientBuilder::register`].
pub mod provider {
    pub use pinfold_core::{
        Activity, Attachment, Capture, Connection, Contents, Control, Created, DiffEvent, Import,
        LayerCache, Lease, Memories, Outpost, Part, Provider, Purpose, SavedMemory, Still, Volumes,
        async_trait, inside,
    };
}

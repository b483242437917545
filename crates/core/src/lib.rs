//! The contract between pinfold and its sandbox providers.
//!
//! A [`Provider`] manages sandboxes, and a [`Connection`] works inside one. Everything else here is
//! the plain data that passes through those two traits. Applications use the `pinfold` crate.

mod account;
mod capability;
mod chunk;
mod command;
mod connection;
mod digest;
mod egress;
mod error;
mod file;
mod id;
mod info;
mod lifetime;
mod memory;
mod mount;
mod outpost;
mod program;
mod provider;
mod rule;
mod spec;
mod state;
pub mod text;
pub mod units;

pub use async_trait::async_trait;
pub use bytes::Bytes;

pub use account::Account;
pub use capability::{Capabilities, Feature, Isolation, Need, Shortfall};
pub use chunk::Chunk;
pub use command::{Channel, Command, CommandInfo, Control, Event, Exit, Outcome, TerminalSize};
pub use connection::{Attachment, ByteStream, Connection, Input, Stream};
pub use digest::Digest;
pub use egress::{Egress, Network, Secret};
pub use error::{Context, Error, ErrorKind, Result};
pub use file::{Change, ChangeKind, FileInfo, FileKind, os_path};
pub use id::{CommandId, SandboxId, VolumeName};
pub use info::{Check, Enforcement, Limit, LimitsInForce, SandboxInfo, State, Stats, Verdict};
pub use lifetime::{Lifetime, OnTimeout};
pub use memory::{Memories, Purpose, SavedMemory};
pub use mount::{Mount, MountMode, VolumeMount};
pub use outpost::{Activity, Capture, HEIRLOOMS, Outpost, inside};
pub use program::{find_program, system_program};
pub use provider::{Created, Lease, Provider, Remains};
pub use rule::{Cidr, HostName, Hosts, Rule};
pub use spec::{Limits, Origin, Root, Spec};
pub use state::{
    Contents, DiffEvent, Difference, DifferenceKind, Import, LayerCache, Part, Still, Version,
    VolumeInfo, Volumes,
};

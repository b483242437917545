//! The contract between pinfold and its sandbox providers.
//!
//! A [`Provider`] manages sandboxes, and a [`Connection`] works inside one. Everything else here is
//! the plain data that passes through those two traits. Applications use the `pinfold` crate.

mod capability;
mod chunk;
mod command;
mod connection;
mod error;
mod file;
mod id;
mod info;
mod provider;
mod spec;
pub mod text;
pub mod units;

pub use async_trait::async_trait;
pub use bytes::Bytes;

pub use capability::{Capabilities, Feature, Isolation, Need, Shortfall};
pub use chunk::Chunk;
pub use command::{Channel, Command, CommandInfo, Control, Event, Exit, Outcome, TerminalSize};
pub use connection::{Attachment, ByteStream, Connection, Input, Stream};
pub use error::{Context, Error, ErrorKind, Result};
pub use file::{Change, ChangeKind, FileInfo, FileKind, os_path};
pub use id::{CommandId, SandboxId};
pub use info::{Check, Enforcement, Limit, LimitsInForce, SandboxInfo, State, Stats, Verdict};
pub use provider::{Created, Lease, Provider, Remains};
pub use spec::{Lifetime, Limits, Mount, MountMode, Network, Root, Spec};

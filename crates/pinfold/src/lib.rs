//! Run untrusted code in a sandbox, under one contract for every kind of boundary.
//!
//! ```no_run
#![doc = include_str!("../examples/hello.rs")]
//! ```
//!
//! A [`Client`] finds providers and sandboxes. A [`Spec`] describes a sandbox, and what a provider
//! cannot enforce is refused before anything starts. A [`Sandbox`] runs a [`Command`] and moves
//! files. A [`Pool`] keeps sandboxes ready. All of it runs on Tokio, with I/O and time enabled.

mod client;
mod files;
mod hints;
mod output;
mod pool;
mod process;
mod refuse;
mod registry;
mod sandbox;

pub use pinfold_core::{
    ByteStream, Bytes, Capabilities, Change, ChangeKind, Channel, Check, Chunk, Command, CommandId,
    CommandInfo, Context, Enforcement, Error, ErrorKind, Event, Exit, Feature, FileInfo, FileKind,
    Input, Isolation, Lifetime, Limit, Limits, LimitsInForce, Mount, MountMode, Need, Network,
    Outcome, Remains, Result, Root, SandboxId, SandboxInfo, Shortfall, Spec, State, Stats, Stream,
    TerminalSize, Verdict, text, units,
};

pub use client::{Client, ClientBuilder};
pub use output::{Collector, Output};
pub use pool::Pool;
pub use process::{Process, ProcessHandle};
pub use registry::Registration;
pub use sandbox::Sandbox;

/// What a provider implements. Give one to [`ClientBuilder::register`].
pub mod provider {
    pub use pinfold_core::{
        Attachment, Connection, Control, Created, Lease, Provider, async_trait,
    };
}

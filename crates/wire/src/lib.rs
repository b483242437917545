//! The protocol between pinfold and its guest, over any one byte stream.
//!
//! Each side opens with a [`Hello`], then sends frames. A frame belongs to a stream, which the host
//! opens with a [`Request`] and the guest ends with a final [`Reply`]. Each direction of each
//! stream has its own window, so a slow reader delays nothing but itself.

mod frame;
mod message;
#[cfg(unix)]
pub mod passing;
pub mod record;

pub use frame::{Header, Hello, Kind, MAX_DATA, MAX_PAYLOAD, VERSION, WINDOW, cost};
pub use message::{FileOp, Reply, Request, SocketKind, decode, encode};

use pinfold_core::{Error, ErrorKind};

/// The error for a peer that broke the protocol.
pub fn violation(what: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, "the other side broke the guest protocol").with_cause(what)
}

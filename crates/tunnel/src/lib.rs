//! Many connections over the one byte stream that leads into gVisor or a virtual machine.
//!
//! Each end is one thread around a [`Tunnel`]. A channel joins an [`Endpoint`] on one side to one
//! on the other, with a window in each direction. The two ends agree on channels in
//! [messages](message). The far end may be hostile: all that it sends is bounded.

mod channel;
mod endpoint;
mod frame;
pub mod message;
mod tunnel;

pub use endpoint::{Device, Endpoint, Socket};
pub use frame::MAX_DATA;
pub use tunnel::{Event, Tunnel};

/// Channels below this number are there from the start, and survive a restore.
pub const FIRST_OPENED: u32 = 1024;

/// How many channels there may be at once.
pub const MAX_CHANNELS: usize = 8192;

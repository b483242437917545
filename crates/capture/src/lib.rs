//! Bends all that a sandbox sends out to one port of its own loopback.

mod netlink;
mod rules;

pub use rules::{redirect, route};

/// Every kernel has it. A host's default of BBR would pace even a loopback, with a timer for each burst.
pub const CONGESTION: &str = "reno";

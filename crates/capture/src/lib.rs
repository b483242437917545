//! Bends all that a sandbox sends out to one port of its own.
//!
//! A native sandbox is set up from outside, through borrowed sockets, with [`listen`], [`redirect`]
//! and [`route`]. One with a kernel of its own is set up from inside, with [`listeners`] and [`divert`].

mod iptables;
mod netlink;
mod netstack;
mod nftables;
mod routes;
mod rules;
mod sockets;
mod sys;

use std::io;

pub use netstack::count_queries;
pub use routes::{raise_loopback, route};
pub use rules::redirect;
pub use sockets::{Listeners, destination, listen, listeners, places};

/// Where we listen inside. It is assigned to no service.
pub const PORT: u16 = 4;
/// Where datagrams are sent to be refused. It is assigned to no service either.
const CLOSED_PORT: u16 = 6;
/// Every kernel has it. A host's default of BBR would pace even a loopback, with a timer for each burst.
pub const CONGESTION: &str = "reno";

/// The kernel that a sandbox has to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// Linux in a virtual machine, where the workload may have bridges and containers.
    Linux,
    /// gVisor, with its own network stack. It must run with `--net-raw`.
    Gvisor,
}

/// Sets up addresses, routes and redirect rules. It can be repeated, and may block.
pub fn divert(kernel: Kernel) -> io::Result<()> {
    match kernel {
        Kernel::Linux => {
            // Rules come first, so that no connection finds a route and misses them.
            rules::redirect_machine()?;
            route(&netlink::open(None)?, sockets::has_v6())
        }
        Kernel::Gvisor => netstack::divert(),
    }
}

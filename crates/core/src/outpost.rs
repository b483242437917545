//! What the host needs of a sandbox in order to look after it from outside.

use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::{Result, SandboxId};

/// The addresses that every captured sandbox has in common.
pub mod inside {
    use std::net::{Ipv4Addr, Ipv6Addr};

    use crate::Cidr;

    /// Set aside for benchmarks, and so in no DNS. It holds the two addresses below, and those
    /// that stand in for names.
    pub const RANGE: Cidr = Cidr::v4([198, 18, 0, 0], 15);
    /// The sandbox's name server.
    pub const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
    /// The sandbox itself.
    pub const OWN: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
    /// The sandbox itself, from IPv6's range for benchmarks.
    pub const OWN_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, 2);
    /// The authorities that its programs are told to trust. No snapshot has this place.
    pub const TRUST_FILE: &str = "/dev/shm/.pinfold-ca.pem";
}

/// The files in a [desk](Outpost::desk) that go with saved memory, since processes remember what is in
/// them: the addresses that stand in for names, and the key of the gateway's authority.
pub const HEIRLOOMS: [&str; 2] = ["names", "authority.key"];

/// All that a sandbox tries to send out. Once this is dropped, its attempts fail.
#[async_trait]
pub trait Capture: Send + Sync {
    /// The next TCP connection, as a non-blocking socket, and where it was meant to go.
    async fn accept(&self) -> Result<(TcpStream, SocketAddr)>;

    /// Puts the next DNS query in `buffer`, and returns its length and sender.
    async fn query(&self, buffer: &mut [u8]) -> Result<(usize, SocketAddr)>;

    /// Answers a query, or drops the answer if the sandbox is not reading.
    fn answer(&self, reply: &[u8], sender: SocketAddr);
}

/// The signs of life in a sandbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Activity {
    /// Whether it is frozen.
    pub paused: bool,
    /// For how long no command or file operation has run.
    pub quiet: Duration,
    /// The workload's CPU time so far, in milliseconds.
    pub cpu_ms: u64,
}

/// A provider's means to put its sandboxes under pinfold's gateway, previews and deadlines.
#[async_trait]
pub trait Outpost: Send + Sync {
    /// A directory on the host that the sandbox cannot see, and that is removed with it. Whoever
    /// first needs it makes it; its parent exists for as long as the sandbox does.
    fn desk(&self, id: &SandboxId) -> PathBuf;

    /// Takes over the outgoing traffic of a running or paused sandbox.
    async fn capture(&self, id: &SandboxId) -> Result<Box<dyn Capture>>;

    /// Connects to a port inside, with a non-blocking socket.
    async fn dial(&self, id: &SandboxId, port: u16) -> Result<TcpStream>;

    /// Looks for signs of life. Looking is not one.
    async fn activity(&self, id: &SandboxId) -> Result<Activity>;

    /// How long it has run since the host last paused it or held it still, by the host's own word.
    /// Needed without [`Feature::ProtectedGuest`](crate::Feature::ProtectedGuest).
    fn undisturbed_for(&self, _id: &SandboxId) -> Duration {
        Duration::ZERO
    }

    /// Whether it has tried to reach a network while it had none, since this was last asked.
    async fn missed_a_network(&self, id: &SandboxId) -> Result<bool>;

    /// Returns once the sandbox is neither running nor paused.
    async fn ended(&self, id: &SandboxId);
}

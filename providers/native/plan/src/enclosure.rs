//! Sandboxes whose workload runs behind a second boundary: gVisor, or a virtual machine.
//!
//! Their files, ids, cgroups and network namespace are made as for any other. Where the guest would
//! start, the **porter** does instead. It starts a monitor, and relays between the host and the
//! **tenant** inside that, which starts the guest.

use std::path::PathBuf;
use std::time::Duration;

use pinfold_tunnel::message::Setup;
use pinfold_wire::SocketKind;
use serde::{Deserialize, Serialize};

/// Names inside a directory of saved memory.
pub mod saved {
    /// What the porter wrote. The monitor could write here too, so only a porter reads it.
    pub const STATE: &str = "state";

    /// The changes to the `cow` mount with this index, as a layer.
    pub fn changes(mount: usize) -> String {
        format!("changes-{mount}.tar")
    }
}

/// The second boundary of one sandbox.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Enclosure {
    /// What runs it.
    pub monitor: Monitor,
    /// Memory to go on from, in place of a boot.
    pub resume: Option<PathBuf>,
    /// Left out, the tenant stops short of a guest, to be saved as a template.
    pub setup: Option<Setup>,
    /// How long a boot or a restore may take.
    pub patience: Duration,
}

/// A program that holds a boundary. Its paths are canonical.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Monitor {
    /// gVisor.
    Runsc {
        /// Its executable.
        program: PathBuf,
        /// Its way to catch system calls.
        platform: String,
    },
    /// QEMU.
    Qemu(Machine),
}

/// A virtual machine, whatever monitor runs it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    /// The monitor's executable.
    pub program: PathBuf,
    /// The kernel.
    pub kernel: PathBuf,
    /// An archive with the tenant as its `/init`.
    pub initramfs: PathBuf,
    /// What the machine sees as `/lib/modules`.
    pub modules: PathBuf,
    /// Whether its CPUs are emulated, and not KVM's.
    pub emulated: bool,
    /// Whether they can run machines of their own.
    pub nested: bool,
    /// How many it has.
    pub cpus: u32,
    /// Its memory, in bytes.
    pub ram: u64,
    /// The host's `mkfs.ext4`, if it has a disk of its own.
    pub mkfs: Option<PathBuf>,
}

impl Monitor {
    /// The virtual machine that it runs, if it runs one.
    pub fn machine(&self) -> Option<&Machine> {
        match self {
            Self::Qemu(machine) => Some(machine),
            Self::Runsc { .. } => None,
        }
    }

    /// Its executable.
    pub fn program(&self) -> &PathBuf {
        match self {
            Self::Runsc { program, .. } | Self::Qemu(Machine { program, .. }) => program,
        }
    }

    /// Whether it needs `/dev/kvm`.
    pub fn uses_kvm(&self) -> bool {
        match self {
            Self::Runsc { platform, .. } => platform == "kvm",
            Self::Qemu(machine) => !machine.emulated,
        }
    }
}

/// What a client asks of a porter, one to a connection. The answer is a `Result<()>`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Call {
    /// Makes sockets in the porter's network namespace, and passes them.
    Sockets(Vec<SocketKind>),
    /// Has the sandbox's outgoing traffic repeated in that namespace.
    Capture,
    /// Passes a connection to a port inside.
    Dial(u16),
    /// Saves the memory of a workload that is held still.
    Save(Saving),
}

/// How memory is saved.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Saving {
    /// The new directory, under [`WORK`](crate::layout::WORK). It is removed if it is still there
    /// when the connection ends.
    pub name: String,
    /// Whether it must survive a power cut.
    pub durable: bool,
    /// Whether it is for another sandbox, which needs a copy of the machine's disk. If not, a machine
    /// stands still until the connection ends.
    pub with_disk: bool,
}

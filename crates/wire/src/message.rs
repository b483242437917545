use std::ffi::OsString;

use pinfold_core::{
    Activity, Command, CommandId, CommandInfo, Control, Error, Exit, Import, Result, Stats,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::violation;

/// What the host wants from a new stream. Any request may end in [`Reply::Failed`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Starts a command, or finds it by its id. Answered like [`Request::Attach`] at offset 0.
    Spawn(CommandId, Command),
    /// Follows a log from an offset: [`Reply::Attached`], output and gaps, then [`Reply::Ended`].
    Attach(CommandId, u64),
    /// Acts on a command.
    Control(CommandId, Control),
    /// Lists the commands from this cursor on, starting at 0.
    Commands(u64),
    /// Works on files: data in either direction, then [`Reply::Done`].
    File(FileOp),
    /// Freezes the workload.
    Pause,
    /// Thaws the workload.
    Resume,
    /// Asks whether the workload is frozen.
    Status,
    /// Measures the workload.
    Stats,
    /// Kills the workload, answers, and exits.
    Shutdown,
    /// Freezes the workload until this connection ends. Requests that need it running wait.
    Hold,
    /// Looks for signs of life.
    Activity,
    /// Makes sockets in the sandbox's network, and passes them with [`Reply::Done`]. The stream
    /// to the host must be a Unix socket.
    Sockets(Vec<SocketKind>),
    /// Counts the packets that have found no route since this was last asked.
    Unrouted,
}

/// A socket that is neither bound nor connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SocketKind {
    /// TCP over IPv4.
    Tcp,
    /// TCP over IPv6.
    TcpV6,
    /// UDP over IPv4.
    Udp,
    /// Netlink, for addresses and routes.
    Routes,
    /// Netlink, for nftables.
    Filters,
}

impl SocketKind {
    /// The most that one request may ask for.
    pub const AT_ONCE: usize = 8;
}

/// A file operation. Structured output travels as [`record`](crate::record)s in data frames.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileOp {
    /// Writes one `FileInfo`.
    Stat(OsString),
    /// Writes a `FileInfo` for each entry.
    List(OsString),
    /// Makes a directory and its parents.
    MakeDir(OsString),
    /// Moves the first path to the second.
    Rename(OsString, OsString),
    /// Copies the first path to the second.
    Copy(OsString, OsString),
    /// Removes a path, recursively if the flag is set.
    Remove(OsString, bool),
    /// Writes the file's bytes.
    Read(OsString),
    /// Reads the file's bytes, and commits them only after an `End` frame.
    Write(OsString),
    /// Writes a tar archive.
    ReadTree(OsString),
    /// Reads a tar archive.
    WriteTree(OsString),
    /// Writes `()` once it is watching, recursively if the flag is set, then each `Change`.
    Watch(OsString, bool),
    /// Writes a tar archive with owners and all, as root.
    Export(OsString),
    /// Reads a tar archive with owners and all, as root.
    Import(OsString, Import),
}

/// What the guest says on a stream.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    /// The request succeeded. Final.
    Done,
    /// The request failed. Final.
    Failed(Error),
    /// The command is past its start.
    Attached {
        /// Whether it takes input.
        input: bool,
        /// Whether its program ran.
        started: bool,
    },
    /// This many bytes of the log are gone.
    Gap(u64),
    /// The command ended. Final.
    Ended(Exit),
    /// A page of commands, and the cursor of the next if there is one. Final.
    Commands(Vec<CommandInfo>, Option<u64>),
    /// The state of the workload. Final.
    Status {
        /// Whether it is frozen.
        paused: bool,
    },
    /// What the workload is using. Final.
    Stats(Stats),
    /// The signs of life. Final.
    Activity(Activity),
    /// How many packets found no route. Final.
    Unrouted(u64),
}

/// The bytes of a message.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("messages hold only what postcard can write")
}

/// Reads a message.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(violation)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use pinfold_core::{ErrorKind, Outcome, TerminalSize};

    use super::*;

    fn hex(message: &impl Serialize) -> String {
        encode(message).iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// A running guest outlives an upgrade of the host. If this fails, raise `VERSION`.
    #[test]
    fn the_encoding_matches_its_version() {
        let id: CommandId = "c".parse().unwrap();
        let command = Command::from(["a"]).env("K", "v").workdir("/").user("u").stdin();
        let command = command.timeout(Duration::from_secs(2)).terminal(TerminalSize::default());
        let error = Error::new(ErrorKind::Io, "m").with_cause("c").with_hint("h");
        let exit = Exit { outcome: Outcome::FailedToStart(error), duration: Duration::ZERO };
        let encoded = [
            hex(&Request::Spawn(id.clone(), command)),
            hex(&Request::Control(id, Control::Resize(TerminalSize::default()))),
            hex(&Request::File(FileOp::Watch("w".into(), true))),
            hex(&Request::Shutdown),
            hex(&Reply::Ended(exit)),
            hex(&Reply::Stats(Stats { cpu_ms: 1, memory_bytes: 2, pids: 3 })),
        ];
        let version_1 = [
            "00016300010001610100014b0001760100012f01017501020001011850",
            "020163021850",
            "040a00017701",
            "09",
            "04050b016d0101630101680000",
            "07010203",
        ];
        assert_eq!((crate::VERSION, encoded), (1, version_1.map(String::from)));
    }
}

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::units::{MIB, format_size};
use crate::{CommandId, Error, ErrorKind, Feature, Result};

/// Linux's usual limit on the arguments and environment of one program.
const MAX_ARGUMENT_BYTES: u64 = 2 * MIB;

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TerminalSize {
    /// Its height.
    pub rows: u16,
    /// Its width.
    pub columns: u16,
}

impl Default for TerminalSize {
    fn default() -> Self {
        Self { rows: 24, columns: 80 }
    }
}

/// A program to run in a sandbox. No shell is involved unless the program is one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Command {
    /// Starting an id again attaches to the first run. Random if left out.
    pub id: Option<CommandId>,
    /// The program, looked up in the sandbox's `PATH`, and its arguments.
    pub argv: Vec<OsString>,
    /// Variables, over the sandbox's.
    pub env: Vec<(OsString, OsString)>,
    /// Where it starts; a relative path is taken from the sandbox's working directory.
    pub workdir: Option<OsString>,
    /// Who runs it, as `USER[:GROUP]`, if not the sandbox's user.
    pub user: Option<String>,
    /// When its whole tree is killed. Time spent paused does not count.
    pub timeout: Option<Duration>,
    /// Whether its input is open. Otherwise it reads `/dev/null`.
    pub stdin: bool,
    /// Runs it on a terminal, whose output all counts as standard output.
    pub terminal: Option<TerminalSize>,
}

impl Command {
    /// Runs `program`.
    pub fn new(program: impl Into<OsString>) -> Self {
        Self::default().arg(program)
    }

    /// Runs `script` with `/bin/sh`.
    pub fn shell(script: impl Into<OsString>) -> Self {
        Self::new("/bin/sh").arg("-c").arg(script)
    }

    /// Adds an argument.
    pub fn arg(self, argument: impl Into<OsString>) -> Self {
        self.args([argument])
    }

    /// Adds arguments.
    pub fn args(mut self, arguments: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.argv.extend(arguments.into_iter().map(Into::into));
        self
    }

    /// Sets the id.
    pub fn id(self, id: CommandId) -> Self {
        Self { id: Some(id), ..self }
    }

    /// Sets a variable.
    pub fn env(mut self, key: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.env.push((key.into(), value.into()));
        self
    }

    /// Sets where it starts.
    pub fn workdir(self, directory: impl Into<PathBuf>) -> Self {
        Self { workdir: Some(directory.into().into()), ..self }
    }

    /// Sets who runs it.
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()), ..self }
    }

    /// Sets when its whole tree is killed.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Opens its standard input.
    pub fn stdin(self) -> Self {
        Self { stdin: true, ..self }
    }

    /// Runs it on a terminal.
    pub fn terminal(self, size: TerminalSize) -> Self {
        Self { terminal: Some(size), ..self }
    }

    /// The features that a provider must have to run it.
    pub fn demands(&self) -> impl Iterator<Item = Feature> {
        self.stdin
            .then_some(Feature::Stdin)
            .into_iter()
            .chain(self.terminal.map(|_| Feature::Terminal))
    }

    /// Rejects what no sandbox could run.
    pub fn validate(&self) -> Result<()> {
        if self.argv.first().is_none_or(|program| program.is_empty()) {
            return Err(Error::invalid("the command has no program"));
        }
        if self.argv.iter().chain(&self.workdir).any(|text| text.as_encoded_bytes().contains(&0)) {
            return Err(Error::invalid("an argument or path contains a NUL byte"));
        }
        self.env.iter().try_for_each(|(key, value)| check_variable(key, value))?;
        let variables = self.env.iter().flat_map(|(key, value)| [key, value]);
        let size: u64 = self.argv.iter().chain(variables).map(|text| text.len() as u64 + 1).sum();
        if size > MAX_ARGUMENT_BYTES {
            let limit = format_size(MAX_ARGUMENT_BYTES);
            let message = format!("the arguments and variables are larger than {limit}");
            return Err(Error::new(ErrorKind::LimitReached, message)
                .with_hint("pass large input in a file or on standard input"));
        }
        Ok(())
    }
}

impl<S: Into<OsString>, const N: usize> From<[S; N]> for Command {
    fn from(argv: [S; N]) -> Self {
        Self::default().args(argv)
    }
}

impl<S: Into<OsString>> From<Vec<S>> for Command {
    fn from(argv: Vec<S>) -> Self {
        Self::default().args(argv)
    }
}

pub(crate) fn check_variable(key: &OsStr, value: &OsStr) -> Result<()> {
    let name = key.display();
    if key.is_empty() || key.as_encoded_bytes().iter().any(|byte| b"=\0".contains(byte)) {
        return Err(Error::invalid(format!("`{name}` is not a valid variable name")));
    }
    if value.as_encoded_bytes().contains(&0) {
        return Err(Error::invalid(format!("the value of `{name}` contains a NUL byte")));
    }
    Ok(())
}

/// How a command ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// Its leader exited with this code.
    Exited(u8),
    /// Its leader died of this signal.
    Signaled(u8),
    /// Its timeout passed, and its whole tree was killed.
    TimedOut,
    /// Its whole tree was killed: on request, or by the watchdog for this reason.
    Killed(Option<Error>),
    /// It was killed for passing the sandbox's memory limit.
    OutOfMemory {
        /// The limit, in bytes.
        limit: u64,
    },
    /// Its program never ran.
    FailedToStart(Error),
    /// The sandbox died before it ended.
    Lost,
}

impl Outcome {
    /// Whether it exited with code 0.
    pub fn success(&self) -> bool {
        *self == Self::Exited(0)
    }

    /// The word for this kind of outcome.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Exited(_) => "exited",
            Self::Signaled(_) => "signaled",
            Self::TimedOut => "timed_out",
            Self::Killed(_) => "killed",
            Self::OutOfMemory { .. } => "out_of_memory",
            Self::FailedToStart(_) => "failed_to_start",
            Self::Lost => "lost",
        }
    }

    /// The status that a shell would report. Only [`Outcome::Exited`] can give 0.
    pub fn exit_status(&self) -> u8 {
        match self {
            Self::Exited(code) => *code,
            Self::Signaled(signal) => 128 | signal,
            Self::TimedOut => 124,
            Self::Killed(_) | Self::OutOfMemory { .. } => 137,
            Self::FailedToStart(error) if error.kind() == ErrorKind::NotFound => 127,
            Self::FailedToStart(_) => 126,
            Self::Lost => 125,
        }
    }
}

/// The end of a command.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// How it ended.
    pub outcome: Outcome,
    /// How long it ran.
    pub duration: Duration,
}

/// Which of a command's outputs some bytes came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    /// Standard output, or the terminal.
    Stdout,
    /// Standard error.
    Stderr,
}

/// The next thing in a command's log. Offsets count the bytes of both channels together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// Output. A chunk may end in the middle of a character.
    Output(Channel, Bytes),
    /// This many bytes left the log before the reader came to them.
    Gap(u64),
    /// The command ended. Nothing follows.
    Ended(Exit),
}

/// Something to do to a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Control {
    /// Sends a signal, by its Linux number, to the leader's process group.
    Signal(u8),
    /// Ends its whole tree, even after the leader has exited.
    Kill,
    /// Resizes its terminal.
    Resize(TerminalSize),
}

/// A command that a sandbox remembers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommandInfo {
    /// Its id.
    pub id: CommandId,
    /// The start of its command line, for people.
    pub summary: String,
    /// Whether its input is open.
    pub stdin: bool,
    /// Whether it runs on a terminal.
    pub terminal: bool,
    /// How many bytes it has written: the offset at which new output will appear.
    pub written: u64,
    /// Its end, once it has come.
    pub exit: Option<Exit>,
}

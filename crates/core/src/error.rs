use std::fmt::{self, Display};
use std::io;

use serde::{Deserialize, Serialize};

use crate::text::{Printable, keywords};

/// The result of any pinfold call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

keywords! {
    /// What went wrong, as far as a caller would act on it.
    #[non_exhaustive]
    ErrorKind, "error kind" {
        /// The request makes no sense as written.
        InvalidInput = "invalid_input",
        /// The provider cannot enforce what was asked for, so nothing was started.
        Unsupported = "unsupported",
        /// No such sandbox, command, program or file.
        NotFound = "not_found",
        /// The id, name or path is taken by something else.
        Conflict = "conflict",
        /// The caller, or the sandbox's user, may not do that.
        PermissionDenied = "permission_denied",
        /// The sandbox is paused, stopped or otherwise in no state for this.
        WrongState = "wrong_state",
        /// Memory, disk, processes or a stated limit ran out.
        LimitReached = "limit_reached",
        /// This machine or account cannot run the provider as it is set up.
        Unavailable = "unavailable",
        /// The link to the sandbox broke. The sandbox may be fine.
        Disconnected = "disconnected",
        /// The sandbox died.
        Lost = "lost",
        /// The other side broke the protocol, or speaks another version of it.
        Protocol = "protocol",
        /// Any other failure of the operating system.
        Io = "io",
    }
}

/// The one error type: a kind, a message, its cause and, where there is one, the fix.
///
/// Errors cross process boundaries and may be written by a hostile sandbox, so they hold only
/// text, and display it with control characters escaped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    cause: Option<Cause>,
    hint: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Cause(String);

impl Error {
    /// An error with neither cause nor hint.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), cause: None, hint: None }
    }

    /// An error of kind [`ErrorKind::InvalidInput`].
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// Sets what led to this error.
    pub fn with_cause(mut self, cause: impl Display) -> Self {
        self.cause = Some(Cause(cause.to_string()));
        self
    }

    /// Sets how to fix this error. A hint may span lines.
    pub fn with_hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = Some(hint.into());
        self
    }

    /// Replaces the kind.
    pub fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.kind = kind;
        self
    }

    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// How to fix it, unescaped: pass each line through [`Printable`] before showing it.
    pub fn hint(&self) -> Option<&str> {
        self.hint.as_deref()
    }
}

/// `{}` shows the message, and `{:#}` adds the cause.
impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Printable(&self.message).fmt(f)?;
        match &self.cause {
            Some(cause) if f.alternate() => write!(f, ": {cause}"),
            _ => Ok(()),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.cause.as_ref().map(|cause| cause as _)
    }
}

impl Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Printable(&self.0).fmt(f)
    }
}

impl std::error::Error for Cause {}

impl From<io::ErrorKind> for ErrorKind {
    fn from(kind: io::ErrorKind) -> Self {
        use io::ErrorKind as Io;
        match kind {
            Io::NotFound => Self::NotFound,
            Io::AlreadyExists | Io::DirectoryNotEmpty => Self::Conflict,
            Io::PermissionDenied | Io::ReadOnlyFilesystem => Self::PermissionDenied,
            Io::InvalidInput | Io::InvalidFilename | Io::IsADirectory | Io::NotADirectory => {
                Self::InvalidInput
            }
            Io::StorageFull
            | Io::QuotaExceeded
            | Io::FileTooLarge
            | Io::OutOfMemory
            | Io::ArgumentListTooLong => Self::LimitReached,
            _ => Self::Io,
        }
    }
}

/// Lets an [`Error`] pass through `Read` and `Write`; [`Context`] takes it out again.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

/// Turns a failure of the operating system into an [`Error`] that says what was being done.
pub trait Context<T>: Sized {
    /// Describes the failed step, as in "cannot read `/etc/passwd`".
    fn with_context(self, message: impl FnOnce() -> String) -> Result<T>;

    /// Describes the failed step with fixed words.
    fn context(self, message: &str) -> Result<T> {
        self.with_context(|| message.to_owned())
    }
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn with_context(self, message: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|error| match error.into().downcast::<Error>() {
            Ok(ours) => ours,
            Err(error) => Error::new(error.kind().into(), message()).with_cause(error),
        })
    }
}

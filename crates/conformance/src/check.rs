//! Assertions that return, where the usual ones would panic.

use std::fmt::{Debug, Display};
use std::panic::Location;
use std::time::{Duration, Instant};

use pinfold::{Error, ErrorKind};

/// How long a condition may take to come true.
const PATIENCE: Duration = Duration::from_secs(90);
const MAX_MESSAGE_CHARS: usize = 2_000;

/// The result of a step in a case.
pub type Checked<T = ()> = Result<T, Stop>;

/// Why a case ended early.
#[derive(Debug)]
pub enum Stop {
    /// What it claims is false.
    Failed(String),
    /// It lacks something to work with.
    Skipped(String),
}

impl Stop {
    /// A failure that names the caller's line.
    #[track_caller]
    pub fn failed(why: impl Display) -> Self {
        let why: String = why.to_string().chars().take(MAX_MESSAGE_CHARS).collect();
        Self::Failed(format!("{why} ({})", Location::caller()))
    }
}

impl<E: std::error::Error> From<E> for Stop {
    #[track_caller]
    fn from(error: E) -> Self {
        Self::failed(format_args!("{error:#}"))
    }
}

/// Fails the case, with a formatted message, unless a condition is true.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::Stop::failed(format_args!($($message)+))),
        }
    };
}

/// Fails unless the two are equal.
#[track_caller]
pub fn same<A: PartialEq<B> + Debug, B: Debug>(found: A, expected: B) -> Checked {
    ensure!(found == expected, "expected {expected:?}, found {found:?}");
    Ok(())
}

/// Fails unless `result` is an error of this kind, and returns that.
#[track_caller]
pub fn refused<T>(result: pinfold::Result<T>, kind: ErrorKind) -> Checked<Error> {
    match result {
        Err(error) if error.kind() == kind => Ok(error),
        Err(error) => {
            Err(Stop::failed(format!("expected {kind}, found {}: {error:#}", error.kind())))
        }
        Ok(_) => Err(Stop::failed(format!("expected {kind}, but it succeeded"))),
    }
}

/// Waits until `condition` is true.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> Checked<bool>) -> Checked {
    let began = Instant::now();
    while !condition().await? {
        ensure!(began.elapsed() < PATIENCE, "waited in vain for: {what}");
        let pause = (began.elapsed() / 4).clamp(Duration::from_millis(5), Duration::from_secs(1));
        tokio::time::sleep(pause).await;
    }
    Ok(())
}

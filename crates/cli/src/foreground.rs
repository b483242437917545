//! Standing in for a command: its output, input, signals and exit status become ours.

use std::future::{pending, poll_fn};
use std::io;
use std::task::Poll;
use std::time::Duration;

use futures_util::TryStreamExt;
use pinfold::units::format_size;
use pinfold::{
    Collector, Context, Error, ErrorKind, Event, Input, Outcome, Output, Process, ProcessHandle,
    Result,
};
use serde_json::json;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{Instant, timeout_at};

use crate::args::Format;
use crate::print;
use crate::stdio::{self, Outputs};
use crate::terminal::{self, RawMode};

/// How long a command may outlast a request to end, and the time in which a second Ctrl-C kills it.
const GRACE: Duration = Duration::from_secs(3);

/// Ctrl-].
const DETACH_KEY: u8 = 0x1d;

const INTERRUPT: u8 = libc::SIGINT as u8;
const RESIZE: u8 = libc::SIGWINCH as u8;

/// The signals that we handle. Made before the command starts, so that none is missed.
pub(crate) struct Signals(Vec<(u8, Signal)>);

impl Signals {
    pub(crate) fn catch(terminal: bool) -> Result<Self> {
        let ending = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM].into_iter();
        // `nohup` would be undone by a handler.
        let numbers = ending
            .filter(|number| *number != libc::SIGHUP || !hangup_is_ignored())
            .chain(terminal.then_some(libc::SIGWINCH));
        let signals =
            numbers.map(|number| Ok((number as u8, signal(SignalKind::from_raw(number))?)));
        signals.collect::<io::Result<_>>().map(Self).context("cannot handle signals")
    }

    /// Waits for one that asks us to end, and returns the exit status for it.
    pub(crate) async fn ending(&mut self) -> u8 {
        loop {
            match self.next().await {
                RESIZE => {}
                number => return 128 + number,
            }
        }
    }

    async fn next(&mut self) -> u8 {
        poll_fn(|context| {
            let ready = self.0.iter_mut().find_map(|(number, signal)| {
                signal.poll_recv(context).is_ready().then_some(*number)
            });
            ready.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

#[allow(unsafe_code)]
fn hangup_is_ignored() -> bool {
    let mut action = std::mem::MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action this only writes the current one, and all zeroes is valid too.
    unsafe {
        libc::sigaction(libc::SIGHUP, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// How we stand in.
pub(crate) struct Foreground {
    pub(crate) interactive: bool,
    /// Whether the command runs on a terminal.
    pub(crate) terminal: bool,
    /// Whether we merely look on, so that our own end leaves the command running.
    pub(crate) onlooker: bool,
    pub(crate) format: Format,
}

impl Foreground {
    /// Returns the exit status.
    pub(crate) async fn follow(&self, mut process: Process, signals: Signals) -> Result<u8> {
        let handle = process.handle().clone();
        let input = process.take_input().filter(|_| self.interactive);
        let raw = (self.terminal && input.is_some() && terminal::is_present())
            .then(RawMode::enter)
            .transpose()?;
        let ended = tokio::select! {
            biased;
            ended = self.relay_output(&mut process) => ended,
            left = relay_input(input, self.onlooker && raw.is_some()) => left.map(|()| Err(0)),
            status = self.relay_signals(signals, &handle) => Ok(Err(status)),
        };
        drop(raw);
        if !matches!(ended, Ok(Ok(_))) && !self.onlooker {
            give_up(&handle).await;
        }
        let output = match ended? {
            Ok(output) => output,
            Err(status) => return Ok(status),
        };
        match (self.format.json, complaint(&output.outcome).or_else(|| process.diagnosis())) {
            (true, complaint) => print::json(&to_json(&output, complaint))?,
            (false, complaint) => _ = complaint.as_ref().map(print::error),
        }
        Ok(output.outcome.exit_status())
    }

    /// The inner error is the status to leave with, before the command has ended.
    async fn relay_output(&self, process: &mut Process) -> Result<Result<Output, u8>> {
        let (mut outputs, mut collector) = (Outputs::default(), Collector::default());
        loop {
            let event = process.next().await?;
            let written = match &event {
                _ if self.format.json => Ok(()),
                Event::Output(channel, bytes) => outputs.write(*channel, bytes.clone()).await,
                Event::Gap(len) => outputs.flush().await.map(|()| {
                    print::note(&format!("{len} bytes of output are no longer in the log"))
                }),
                Event::Ended(_) => outputs.flush().await,
            };
            match written {
                // As in `pinfold run -- yes | head`.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                    return Ok(Err(128 + libc::SIGPIPE as u8));
                }
                written => written.context("cannot write the command's output")?,
            }
            if (self.format.json || matches!(event, Event::Ended(_)))
                && let Some(output) = collector.take(event)
            {
                return Ok(Ok(output));
            }
        }
    }

    /// Passes signals on, and returns an exit status once the command has ignored them too long.
    async fn relay_signals(&self, mut signals: Signals, process: &ProcessHandle) -> u8 {
        let (mut deadline, mut interrupted) = (None, None);
        loop {
            let number = match deadline {
                None => signals.next().await,
                Some((at, cause)) => match timeout_at(at, signals.next()).await {
                    Ok(number) => number,
                    Err(_) => return 128 + cause,
                },
            };
            match number {
                RESIZE => _ = process.resize(terminal::size()).await,
                _ if self.onlooker => return 128 + number,
                INTERRUPT
                    if interrupted
                        .replace(Instant::now())
                        .is_some_and(|at| at.elapsed() < GRACE) =>
                {
                    return 128 + number;
                }
                _ => {
                    if number != INTERRUPT {
                        deadline.get_or_insert((Instant::now() + GRACE, number));
                    }
                    // A paused sandbox takes no signal, and the user still wants to leave.
                    if process.signal(number).await.is_err() {
                        return 128 + number;
                    }
                }
            }
        }
    }
}

/// Kills a command that we will no longer follow, without letting that hold us.
pub(crate) async fn give_up(process: &ProcessHandle) {
    let _ = timeout_at(Instant::now() + GRACE, process.kill()).await;
}

/// Returns only if the user detaches, or input was lost.
async fn relay_input(input: Option<Box<dyn Input>>, detachable: bool) -> Result<()> {
    if let Some(mut input) = input {
        let mut chunks = stdio::input();
        while let Some(chunk) = chunks.try_next().await? {
            match detachable.then(|| chunk.iter().position(|key| *key == DETACH_KEY)).flatten() {
                Some(typed) => return input.write(chunk.slice(..typed)).await,
                None => input.write(chunk).await?,
            }
        }
        input.close().await?;
    }
    pending().await
}

/// What to say of an outcome that the command could not explain itself.
fn complaint(outcome: &Outcome) -> Option<Error> {
    let limit = |message: String| Error::new(ErrorKind::LimitReached, message);
    match outcome {
        Outcome::Exited(_) | Outcome::Signaled(_) | Outcome::Killed(None) => None,
        Outcome::Killed(Some(error)) | Outcome::FailedToStart(error) => Some(error.clone()),
        Outcome::TimedOut => Some(limit("the command timed out".into())),
        Outcome::OutOfMemory { limit: bytes } => {
            let message = format!(
                "the command ran out of memory at the sandbox's limit of {}",
                format_size(*bytes)
            );
            Some(limit(message).with_hint("raise it with `--memory`"))
        }
        Outcome::Lost => {
            Some(Error::new(ErrorKind::Lost, "the sandbox ended before the command did"))
        }
    }
}

fn to_json(output: &Output, complaint: Option<Error>) -> serde_json::Value {
    let (exit_code, signal) = match output.outcome {
        Outcome::Exited(code) => (Some(code), None),
        Outcome::Signaled(signal) => (None, Some(signal)),
        _ => (None, None),
    };
    json!({
        "outcome": output.outcome.name(),
        "exit_code": exit_code,
        "signal": signal,
        "stdout": output.stdout_text(),
        "stderr": output.stderr_text(),
        "dropped_bytes": output.dropped_bytes,
        "duration_ms": output.duration.as_millis() as u64,
        "error": complaint,
    })
}

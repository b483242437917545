use std::ffi::OsString;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::future::{Either, select};
use pinfold_core::{
    Attachment, Bytes, CommandId, Control, Error, ErrorKind, Event, Exit, Feature, Input, Outcome,
    Result, Shortfall, TerminalSize,
};

use crate::backstop::Backstop;
use crate::sandbox::Shared;
use crate::{Collector, Output, hints};

/// After a command's input has broken, how long to wait to learn whether its sandbox has died.
const LAST_WORD: Duration = Duration::from_secs(10);

/// How much of its last output may explain why a command failed.
const TAIL: usize = 4096;

/// A command, and one reader's place in its log.
///
/// While this exists and is not read, the command may be held up once its output fills the
/// buffers. Drop it to let the command run on alone.
pub struct Process {
    handle: ProcessHandle,
    attachment: Attachment,
    offset: u64,
    exit: Option<Exit>,
    program: Option<OsString>,
    /// Its last output, where the sandbox lacks something that would show there.
    tail: Option<Vec<u8>>,
    pub(crate) backstop: Option<Backstop>,
}

/// The means to signal, resize or kill a command from anywhere.
#[derive(Clone)]
pub struct ProcessHandle {
    pub(crate) sandbox: Arc<Shared>,
    pub(crate) id: CommandId,
}

impl ProcessHandle {
    /// Sends a signal, by its Linux number, to the leader's process group.
    pub async fn signal(&self, signal: u8) -> Result<()> {
        self.sandbox.require([Feature::Signal])?;
        self.control(Control::Signal(signal)).await
    }

    /// Ends its whole tree, even after the leader has exited, and returns once that is gone.
    pub async fn kill(&self) -> Result<()> {
        self.control(Control::Kill).await
    }

    /// Resizes its terminal.
    pub async fn resize(&self, size: TerminalSize) -> Result<()> {
        self.sandbox.require([Feature::Terminal])?;
        self.control(Control::Resize(size)).await
    }

    fn lack_of_users(&self) -> Option<&Shortfall> {
        self.sandbox.backend.provider.capabilities().shortfalls.get(&Feature::ManyUsers)
    }

    async fn control(&self, control: Control) -> Result<()> {
        self.sandbox.connection().await?.control(&self.id, control).await
    }
}

impl Process {
    pub(crate) fn new(
        handle: ProcessHandle,
        attachment: Attachment,
        offset: u64,
        program: Option<OsString>,
    ) -> Self {
        let tail = handle.lack_of_users().map(|_| Vec::new());
        Self { handle, attachment, offset, exit: None, program, tail, backstop: None }
    }

    /// The command's id.
    pub fn id(&self) -> &CommandId {
        &self.handle.id
    }

    /// The means to signal, resize or kill it.
    pub fn handle(&self) -> &ProcessHandle {
        &self.handle
    }

    /// Whether its program ran. If not, its outcome says why.
    pub fn started(&self) -> bool {
        self.attachment.started
    }

    /// How far this reader has come: the offset from which to attach again.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Takes its standard input, if that is open.
    pub fn take_input(&mut self) -> Option<Box<dyn Input>> {
        self.attachment.input.take()
    }

    /// The next event. Once the command has ended, that is [`Event::Ended`] every time.
    pub async fn next(&mut self) -> Result<Event> {
        loop {
            if let Some(exit) = &mut self.exit {
                if let (Outcome::FailedToStart(error), Some(program)) =
                    (&mut exit.outcome, self.program.take())
                {
                    *error = hints::for_missing_program(
                        error.clone(),
                        program.as_ref(),
                        &self.handle.sandbox,
                    )
                    .await;
                }
                return Ok(Event::Ended(exit.clone()));
            }
            let broken =
                || Error::new(ErrorKind::Disconnected, "the command's log ended before it did");
            let next = self.attachment.events.try_next();
            let event = match &mut self.backstop {
                Some(backstop) => Box::pin(backstop.wait(&self.handle.sandbox, next))
                    .await?
                    .unwrap_or_else(|exit| Ok(Some(Event::Ended(exit)))),
                None => next.await,
            };
            let event = event?.ok_or_else(broken)?;
            let len = match &event {
                Event::Output(_, bytes) => {
                    if let Some(tail) = &mut self.tail {
                        tail.extend_from_slice(&bytes[bytes.len().saturating_sub(TAIL)..]);
                        tail.drain(..tail.len().saturating_sub(TAIL));
                    }
                    bytes.len() as u64
                }
                Event::Gap(len) => *len,
                Event::Ended(exit) => {
                    let exit = self.exit.insert(exit.clone());
                    if exit.outcome == Outcome::Lost
                        && self.handle.sandbox.timed_out.get().is_some()
                    {
                        exit.outcome = Outcome::TimedOut;
                    }
                    continue;
                }
            };
            self.offset = self.offset.saturating_add(len);
            return Ok(event);
        }
    }

    /// After it has failed: what this machine's set-up had to do with that, and the fix, if its
    /// last output shows it.
    pub fn diagnosis(&self) -> Option<Error> {
        let Outcome::Exited(1..) = self.exit.as_ref()?.outcome else { return None };
        hints::for_missing_users(self.tail.as_ref()?, self.handle.lack_of_users()?)
    }

    /// Waits for its end, and discards its output.
    pub async fn wait(&mut self) -> Result<Exit> {
        loop {
            if let Event::Ended(exit) = self.next().await? {
                return Ok(exit);
            }
        }
    }

    /// Closes its input, unless that was taken, and collects the rest of its output.
    pub async fn output(self) -> Result<Output> {
        self.communicate(Bytes::new()).await
    }

    pub(crate) async fn communicate(mut self, bytes: Bytes) -> Result<Output> {
        let (input, handle) = (self.take_input(), self.handle.clone());
        let feeding = async {
            let Some(mut input) = input else { return Ok(()) };
            input.write(bytes).await?;
            input.close().await
        };
        let collecting = async {
            let mut collector = Collector::default();
            loop {
                if let Some(output) = collector.take(self.next().await?) {
                    return Ok(output);
                }
            }
        };
        match select(pin!(collecting), pin!(feeding)).await {
            Either::Left((output, _)) => output,
            Either::Right((Ok(()), collecting)) => collecting.await,
            // Part of its input is lost, so whatever it went on to compute would be wrong.
            Either::Right((Err(error), collecting)) => {
                let _ = handle.kill().await;
                match tokio::time::timeout(LAST_WORD, collecting).await {
                    Ok(Ok(output)) if output.outcome == Outcome::Lost => Ok(output),
                    _ => Err(error),
                }
            }
        }
    }
}

//! Following a command, across broken links.

use std::time::{Duration, Instant};

use futures_util::stream;
use pinfold_core::{
    Attachment, CommandId, CommandInfo, Error, ErrorKind, Event, Exit, Input, Outcome, Result,
};
use pinfold_wire::{Reply, Request, violation};

use crate::session::Session;
use crate::stream::{Incoming, Receiver, Sender};
use crate::{Link, out_of_turn};

/// The waits before each try to dial again, in milliseconds.
const BACKOFF_MS: [u64; 9] = [0, 2, 10, 50, 250, 1_000, 2_000, 4_000, 8_000];

/// Far more pages than the commands that a guest remembers would fill.
const MAX_PAGES: usize = 64;

struct Opened {
    sender: Option<Sender>,
    receiver: Receiver,
    started: bool,
}

async fn open(session: &Session, request: &Request) -> Result<Opened> {
    let (sender, mut receiver) = session.open(request)?;
    match receiver.reply().await? {
        Reply::Attached { input, started } => {
            Ok(Opened { sender: input.then_some(sender), receiver, started })
        }
        _ => Err(out_of_turn()),
    }
}

impl Link {
    /// Sends `request`, which spawns or attaches to `id`, and follows the log from `offset`.
    pub(crate) async fn follow(
        &self,
        request: Request,
        id: &CommandId,
        offset: u64,
    ) -> Result<Attachment> {
        let began = Instant::now();
        let session = self.session().await?;
        let instance = session.instance;
        let Opened { sender, receiver, started } = match open(&session, &request).await {
            Err(error) if error.kind() == ErrorKind::Disconnected => {
                self.reopen(instance, &request, error).await?
            }
            opened => opened?,
        };
        let reader =
            Reader { link: self.clone(), id: id.clone(), instance, offset, receiver, began };
        let events = stream::unfold(Some(reader), |reader| async {
            let mut reader = reader?;
            let event = reader.next().await;
            let more = matches!(event, Ok(Event::Output(..) | Event::Gap(_)));
            Some((event, more.then_some(reader)))
        });
        let input = sender.map(|sender| Box::new(sender) as Box<dyn Input>);
        Ok(Attachment { events: Box::pin(events), input, started })
    }

    /// Repeats `request` on a new link. Only the same guest knows the command's id, so only there
    /// is it safe from running twice.
    async fn reopen(&self, instance: u64, request: &Request, mut failure: Error) -> Result<Opened> {
        let lost = |cause| Error::new(ErrorKind::Lost, "the sandbox was lost").with_cause(cause);
        for wait in BACKOFF_MS {
            if wait > 0 {
                tokio::time::sleep(Duration::from_millis(wait)).await;
            }
            failure = match self.session().await {
                Ok(session) if session.instance != instance => {
                    return Err(lost("it was reset".into()));
                }
                Ok(session) => match open(&session, request).await {
                    Err(error) if error.kind() == ErrorKind::Disconnected => error,
                    opened => return opened,
                },
                Err(error) if error.kind() == ErrorKind::Disconnected => error,
                Err(error) => return Err(lost(error.to_string())),
            };
        }
        Err(failure)
    }

    pub(crate) async fn list_commands(&self) -> Result<Vec<CommandInfo>> {
        let (mut commands, mut cursor) = (Vec::new(), 0);
        for _ in 0..MAX_PAGES {
            let Reply::Commands(page, next) = self.call(&Request::Commands(cursor)).await? else {
                return Err(out_of_turn());
            };
            commands.extend(page);
            match next {
                Some(next) => cursor = next,
                None => return Ok(commands),
            }
        }
        Err(violation("its list of commands never ends"))
    }
}

struct Reader {
    link: Link,
    id: CommandId,
    instance: u64,
    offset: u64,
    receiver: Receiver,
    began: Instant,
}

impl Reader {
    async fn next(&mut self) -> Result<Event> {
        loop {
            let (event, len) = match self.receiver.next().await {
                Ok(Incoming::Data(channel, bytes)) => {
                    let len = bytes.len() as u64;
                    (Event::Output(channel, bytes), len)
                }
                Ok(Incoming::Reply(Reply::Gap(len))) => (Event::Gap(len), len),
                Ok(Incoming::Reply(Reply::Ended(exit))) => (Event::Ended(exit), 0),
                Ok(Incoming::Reply(_)) => return Err(out_of_turn()),
                Err(error) if error.kind() == ErrorKind::Disconnected => {
                    let request = Request::Attach(self.id.clone(), self.offset);
                    match self.link.reopen(self.instance, &request, error.clone()).await {
                        // Input has no offset, so what was on its way may be lost.
                        Ok(opened) if opened.sender.is_some() && self.receiver.was_fed() => {
                            return Err(error);
                        }
                        Ok(opened) => self.receiver = opened.receiver,
                        Err(error) if error.kind() == ErrorKind::Lost => {
                            let duration = self.began.elapsed();
                            return Ok(Event::Ended(Exit { outcome: Outcome::Lost, duration }));
                        }
                        Err(error) => return Err(error),
                    }
                    continue;
                }
                Err(error) => return Err(error),
            };
            self.offset = self.offset.saturating_add(len);
            return Ok(event);
        }
    }
}

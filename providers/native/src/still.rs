//! Reading a sandbox's files while they keep still.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use futures_util::{TryStreamExt, stream};
use pinfold_core::{
    ByteStream, Bytes, Contents, Context, DiffEvent, Error, ErrorKind, MountMode, Part, Purpose,
    Result, SandboxId, SavedMemory, Still, Stream, async_trait,
};
use pinfold_link::Link;
use pinfold_native_plan::{Plan, Subject, Tag, Task, saved};
use pinfold_wire::decode;
use tokio::sync::mpsc;

use crate::Native;
use crate::enclosed::{Standstill, in_time};
use crate::home::missing;
use crate::images::Ready;
use crate::record::Record;

/// How many frames may wait for the caller.
const IN_FLIGHT: usize = 4;

struct Held {
    provider: Native,
    stored: Record,
    /// Whether it is paused to disk.
    asleep: bool,
    plan: Plan,
    warden: Option<i32>,
    /// A start replaces this file, and a removal empties it, before either touches another.
    record: File,
    /// The guest keeps the workload frozen until this closes.
    link: Option<Link>,
    _image: Option<Ready>,
    _standstill: Option<Standstill>,
}

impl Native {
    pub(crate) async fn hold(&self, id: &SandboxId) -> Result<Box<dyn Still>> {
        self.host.check_caller()?;
        let file = self.home.open_record(id)?;
        let (entry, _) = self.settled_entry(id).await?.ok_or_else(|| missing(id))?;
        let record = entry.record().ok_or_else(|| missing(id))??;
        let image = self.ready(&record.spec).await?;
        let standstill = self.mark_held(id);
        let link = match &entry.holder {
            Some(_) => Some(in_time(self.link(id)).await?),
            None => None,
        };
        if let Some(link) = &link {
            in_time(link.hold()).await.map_err(|error| match error.kind() {
                ErrorKind::Protocol => error.with_hint(format!(
                    "an older pinfold started it: run `pinfold stop {id}`, which keeps its files"
                )),
                _ => error,
            })?;
        }
        Ok(Box::new(Held {
            provider: self.clone(),
            plan: self.plan(id, &record, image.as_ref(), true)?,
            stored: record,
            asleep: entry.asleep,
            warden: entry.holder.and_then(|holder| holder.pid),
            record: file,
            link,
            _image: image,
            _standstill: standstill,
        }))
    }
}

impl Held {
    /// The frames of a clerk's answer. It ends when the stream is dropped.
    fn ask<T: Send + 'static>(
        &self,
        task: impl FnOnce(Subject) -> Task,
        read: fn(Tag, Bytes) -> Result<T>,
    ) -> Result<Stream<T>> {
        let subject = Subject { plan: Box::new(self.plan.clone()), warden: self.warden };
        let mut clerk = self.provider.office().start(task(subject))?;
        let (sender, mut receiver) = mpsc::channel(IN_FLIGHT);
        tokio::task::spawn_blocking(move || {
            while let Some(frame) = clerk.next().transpose() {
                let item = frame.and_then(|(tag, bytes)| read(tag, bytes));
                let has_failed = item.is_err();
                if sender.blocking_send(Some(item)).is_err() || has_failed {
                    return;
                }
            }
            let _ = sender.blocking_send(None);
        });
        // Only the clerk's word ends the stream well, not a thread that went away.
        let mut is_over = false;
        Ok(Box::pin(stream::poll_fn(move |context| {
            if is_over {
                return None.into();
            }
            let cut = || {
                Some(Err(Error::new(
                    ErrorKind::Io,
                    "the reading of the sandbox's files was cut short",
                )))
            };
            let item = std::task::ready!(receiver.poll_recv(context)).unwrap_or_else(cut);
            is_over = !matches!(item, Some(Ok(_)));
            item.into()
        })))
    }
}

#[async_trait]
impl Still for Held {
    async fn layer(&self, part: Part) -> Result<ByteStream> {
        self.ask(|subject| Task::Pack(subject, part), |_, bytes| Ok(bytes))
    }

    async fn diff(&self, path: &Path, contents: Contents) -> Result<Stream<DiffEvent>> {
        let event = |tag, bytes: Bytes| match tag {
            Tag::Before => Ok(DiffEvent::Before(bytes)),
            Tag::After => Ok(DiffEvent::After(bytes)),
            _ => decode(&bytes).map(DiffEvent::Path),
        };
        self.ask(|subject| Task::Diff(subject, Path::new("/").join(path), contents), event)
    }

    async fn memory(&self, purpose: Purpose) -> Result<Option<Box<dyn SavedMemory>>> {
        let (Self { provider, stored, plan, .. }, durable) = (self, purpose == Purpose::Snapshot);
        let draft = match (&stored.engine, &self.link) {
            (Some(_), Some(_)) => provider.save(&plan.site.id, stored, durable, true).await?.0,
            (Some(_), None) if self.asleep => {
                provider.copy_own_memory(&plan.site.id, stored, durable)?
            }
            _ => return Ok(None),
        };
        const FAILURE: &str = "cannot store the changes to a `cow` mount";
        for (index, mount) in
            plan.mounts.iter().enumerate().filter(|(_, it)| it.mode == MountMode::CopyOnWrite)
        {
            let mut file =
                File::create_new(draft.path().join(saved::changes(index))).context(FAILURE)?;
            let mut layer = self.layer(Part::Mount(mount.guest.clone())).await?;
            while let Some(bytes) = layer.try_next().await? {
                file.write_all(&bytes).context(FAILURE)?;
            }
        }
        Ok(Some(Box::new(draft)))
    }

    fn only_with_memory(&self) -> Option<String> {
        let disk = self.stored.engine.as_ref()?.facts.get(crate::LOCAL_DIRS)?;
        Some(format!("what is on the machine's own disk, in {disk}"))
    }

    async fn release(self: Box<Self>) -> Result<()> {
        let id = &self.plan.site.id;
        let identity =
            |record: &File| record.metadata().ok().filter(|it| it.len() > 0).map(|it| it.ino());
        let current = self.provider.home.open_record(id).ok().and_then(|record| identity(&record));
        match current.is_some() && current == identity(&self.record) {
            true => Ok(()),
            false => Err(Error::new(
                ErrorKind::Conflict,
                format!("`{id}` was started or removed while its files were being read"),
            )),
        }
    }
}

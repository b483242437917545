//! Finding the memory that a sandbox starts from, and booting a template where there is none.

use std::path::{Path, PathBuf};
use std::time::Duration;

use pinfold_core::{Context, Error, ErrorKind, Lifetime, Result, SandboxId, Spec};
use pinfold_native_plan::layout::DESK;
use pinfold_native_plan::{Keep, Report};

use super::{Note, TEMPLATES, pass_on};
use crate::home::MEMORY;
use crate::images::Ready;
use crate::launcher::Launch;
use crate::record::{Engaged, Record};
use crate::scratch::{Lock, Locked, make_private};
use crate::{Engine, Native, Outfit, Request};

/// A template is as large as a kernel's memory, and each upgrade of anything makes a new one.
const MAX_TEMPLATES: usize = 16;

async fn hold(dir: &Path) -> Result<Option<Lock>> {
    loop {
        match Lock::shared(dir).context("cannot open saved memory")? {
            Locked::Yes(lock) => return Ok(Some(lock)),
            Locked::Missing => return Ok(None),
            Locked::Busy => tokio::time::sleep(Duration::from_millis(1)).await,
        }
    }
}

impl Native {
    /// Starts a sandbox as its engine says, and writes that into `record`.
    pub(crate) async fn enclose(
        &self,
        engine: &dyn Engine,
        id: &SandboxId,
        record: &mut Record,
        image: Option<&Ready>,
        restart: bool,
    ) -> Result<Result<Launch, Report>> {
        let origin = &record.spec.origin;
        let dir = match origin.image.as_ref().filter(|_| origin.resumes) {
            _ if restart => Some(self.home.dir(id).join(MEMORY)).filter(|dir| dir.exists()),
            image => image.map(|image| self.office().memory_of(image)),
        };
        let (mut memory, mut note) = (None, None);
        if let Some(dir) = dir {
            let gone = || Error::new(ErrorKind::NotFound, "the saved memory has been removed");
            let lock = hold(&dir).await?.ok_or_else(gone)?;
            note = Some(Note::read(&dir)?.ok_or_else(gone)?);
            memory = Some((dir, lock));
        }
        let (memory_limit, pids) = record.memory_and_pids();
        let saved = note.as_ref().map(|note| &note.engine.facts);
        let outfit =
            engine.outfit(&Request { spec: &record.spec, memory: memory_limit, pids, saved })?;
        record.engage(Engaged { name: engine.name().into(), facts: outfit.facts.clone() });
        let is_resumed = memory.is_some();
        if let Some(name) = outfit.template.as_ref().filter(|_| !is_resumed) {
            let booted = self.template(name, &outfit, record).await;
            memory = Some(booted.map_err(|error| engine.explain(&record.spec, error))?);
        }
        let mut plan = self.plan(id, record, image, restart)?;
        outfit.enclose(&mut plan, memory.as_ref().map(|(dir, _)| dir.clone()));
        let launched = self.begin(id, plan, record.spec.lifetime == Lifetime::Detached).await;
        if let (Ok(Ok(_)), Some((dir, _)), true) = (&launched, &memory, is_resumed && !restart) {
            pass_on(&dir.join(DESK), &self.home.dir(id).join(DESK))
                .context("cannot give the sandbox its gateway's state")?;
        }
        launched.map_err(|error| match (is_resumed && error.hint().is_none(), restart) {
            (false, _) if memory.is_none() => engine.explain(&record.spec, error),
            (false, _) => error,
            (true, true) => error.with_hint(format!(
                "`pinfold stop {id}` gives up its processes, and `pinfold start {id}` then starts it on its files"
            )),
            (true, false) => error.with_hint(
                "for the files alone, use `--image` in place of `--from`, or fork with `--files-only`",
            ),
        })
    }

    async fn template(
        &self,
        name: &str,
        outfit: &Outfit,
        like: &Record,
    ) -> Result<(PathBuf, Lock)> {
        const FAILURE: &str = "cannot store the template";
        let all = self.home.path().join(TEMPLATES);
        let dir = all.join(name);
        loop {
            if let Some(lock) = hold(&dir).await? {
                return Ok((dir, lock));
            }
            // One boot at a time, and the others wait for its result.
            make_private(&all).context(FAILURE)?;
            match Lock::exclusive(&all).context(FAILURE)? {
                Locked::Yes(_turn) if !dir.exists() => {
                    self.thin_templates().await?;
                    self.boot_template(outfit, like, &dir).await?;
                }
                _ => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    }

    async fn boot_template(&self, outfit: &Outfit, like: &Record, dir: &Path) -> Result<()> {
        let id = SandboxId::random();
        let mut record = self.record(&id, Spec::new().label("pinfold.template", "boot"))?;
        (record.spec.emulate, record.spec.options) = (like.spec.emulate, like.spec.options.clone());
        like.engine.iter().for_each(|engine| record.engage(engine.clone()));
        let mut plan = self.plan(&id, &record, None, false)?;
        outfit.enclose(&mut plan, None);
        plan.enclosure.iter_mut().for_each(|enclosure| enclosure.setup = None);
        let _launch =
            self.begin(&id, plan, false).await?.map_err(|_| crate::lifecycle::busy(&id))?;
        let draft = self.save(&id, &record, true, false).await;
        self.end(&id, Keep::Nothing).await?;
        draft?.0.name(dir)
    }

    /// Makes room for one more, at the cost of the oldest.
    async fn thin_templates(&self) -> Result<()> {
        let office = self.office();
        crate::clerk::blocking(move || {
            let mut all = Vec::from_iter(office.entries(TEMPLATES));
            all.sort_by_key(|entry| {
                std::cmp::Reverse(entry.metadata().and_then(|it| it.modified()).ok())
            });
            all.iter()
                .skip(MAX_TEMPLATES - 1)
                .try_for_each(|entry| office.drop_memory(&entry.path()))
        })
        .await
    }
}

//! Taking the steps of a plan, and the cache that saves taking them again.
//!
//! The images between steps keep their base's settings, and only the last gets the stage's. So a
//! new `LABEL` or `CMD` repeats no step, and costs nothing to store.

use std::collections::BTreeMap;
use std::sync::Arc;

use pinfold_core::{Digest, Feature, Result, Spec};
use pinfold_image::oci::{Config, History};
use pinfold_image::{Image, digest_of};

use super::context::Context;
use super::inside::Inside;
use super::plan::{Action, Files, Plan, Step};
use super::tree::Tree;
use super::{Build, BuildEvent, sources};
use crate::bridge::blocking;
use crate::names::is_local;
use crate::registry::Backend;
use crate::{Client, Sandbox};

/// Raise this when the same step would now give other files.
const CACHE_FORMAT: u32 = 2;

pub(super) struct Builder {
    pub(super) client: Client,
    pub(super) backend: Backend,
    pub(super) build: Build,
    pub(super) context: Arc<Context>,
}

/// A stage as far as it is built.
#[derive(Clone)]
struct Built {
    files: Arc<Image>,
    /// The steps that changed no file, each with its place in the history of `files`.
    notes: Vec<(usize, String)>,
}

/// Where each of a step's [`Action::transfers`] reads.
pub(super) type Trees = Vec<Arc<dyn Tree>>;

/// A step's result, and the digest of each of its transfers as it was read.
pub(super) type Taken = (Arc<Image>, Vec<Digest>);

impl Builder {
    pub(super) fn new(client: Client, build: Build, context: Context) -> Result<Self> {
        let backend = client.backend(build.provider.as_deref())?;
        let builder = Self { client, backend, build, context: Arc::new(context) };
        builder.client.registry.admit(&builder.backend, &builder.spec(""))?;
        Ok(builder)
    }

    pub(super) fn tell(&self, event: BuildEvent<'_>) {
        (self.build.observer)(event);
    }

    pub(super) fn has_many_users(&self) -> bool {
        self.backend.provider.capabilities().meets(Feature::ManyUsers)
    }

    /// That of a step's sandbox on the image with this id.
    pub(super) fn spec(&self, image: impl ToString) -> Spec {
        let mut spec = Spec::new().provider(self.backend.name).from_snapshot(image.to_string());
        (spec.limits, spec.emulate) = (self.build.limits, self.build.emulate);
        spec.user("0").workdir("/")
    }

    pub(super) async fn base_image(&self, name: &str) -> Result<Arc<Image>> {
        let mut config = Config::scratch();
        match name {
            "scratch" => config.config.working_dir = "/".into(),
            "host" => drop(config.config.labels.insert(Image::ON_HOST.into(), "true".into())),
            _ if self.build.pull && !is_local(name) => {
                return self.client.images().fetch(name).await;
            }
            _ => return self.client.images().obtain(name).await,
        }
        let store = self.client.store.clone();
        blocking(move || store.assemble(&config, &[]).map(Arc::new)).await
    }

    pub(super) async fn build(&self, mut plan: Plan) -> Result<Arc<Image>> {
        let total = plan.values().map(|stage| 1 + stage.steps.len()).sum();
        let (mut stages, mut number) = (BTreeMap::<usize, Built>::new(), 0);
        for (index, stage) in &plan {
            let find = |files: &Files| match files {
                Files::Image(image) => Built { files: image.clone(), notes: Vec::new() },
                Files::Stage(index) => stages[index].clone(),
            };
            let mut built = find(&stage.base);
            number += 1;
            self.tell(BuildEvent::Step { number, total, text: &stage.from, cached: false });
            for step in &stage.steps {
                number += 1;
                let begin = |cached| {
                    self.tell(BuildEvent::Step { number, total, text: &step.text, cached })
                };
                let Some(action) = &step.action else {
                    begin(false);
                    built.notes.push((built.files.config.history.len(), step.text.clone()));
                    continue;
                };
                let from = |name: &String| find(&step.inputs[name]).files;
                let origins =
                    action.transfers().iter().map(|it| it.from.as_ref().map(from)).collect();
                let taking = self.step(&built.files, step, action, origins, begin);
                built.files = taking.await.map_err(|error| step.place.blame(error))?;
            }
            stages.insert(*index, built);
        }
        let (target, stage) = plan.pop_last().expect("a plan has its target");
        self.finish(stages[&target].clone(), stage.settings.config).await
    }

    /// `origins` has the image that each of the step's transfers reads, if not the context.
    async fn step(
        &self,
        parent: &Arc<Image>,
        step: &Step,
        action: &Action,
        origins: Vec<Option<Arc<Image>>>,
        begin: impl Fn(bool),
    ) -> Result<Arc<Image>> {
        // `Debug` is unambiguous, and leaves out no field. If it changes, that costs only a miss.
        let what = format!("{CACHE_FORMAT} {} {:?} {action:?}", parent.id(), step.text);
        let key = |sources: &[Digest]| digest_of(format!("{what} {sources:?}"));

        // An image's id stands for its files, and takes no sandbox to learn. Their content is the
        // second resort: it lets the cache hold when a stage was built anew to the same effect.
        let (transfers, mut by_id) = (action.transfers(), Vec::new());
        for (transfer, origin) in transfers.iter().zip(&origins).filter(|_| !self.build.no_cache) {
            by_id.push(match origin {
                Some(image) => image.id().clone(),
                None => sources::digest(self.context.clone(), transfer.clone()).await?,
            });
        }
        if let Some(image) = self.recall(&key(&by_id))? {
            begin(true);
            return Ok(image);
        }
        let (mut trees, mut by_content) = (Trees::new(), by_id);
        for (index, origin) in origins.iter().enumerate() {
            let Some(image) = origin else {
                trees.push(self.context.clone());
                continue;
            };
            trees.push(Arc::new(Inside::new(self.client.create(self.spec(image.id())).await?)));
            if let Some(digest) = by_content.get_mut(index) {
                *digest = sources::digest(trees[index].clone(), transfers[index].clone()).await?;
            }
        }
        let found = self.recall(&key(&by_content))?;
        begin(found.is_some());
        // What counts is what was copied, since the context may have changed since it was hashed.
        let (image, by_content) = match (found, action) {
            (Some(image), _) => (image, by_content),
            (None, Action::Copy(transfer)) => {
                self.copy(parent, &step.text, transfer, &trees[0]).await?
            }
            (None, Action::Run(task)) => self.run(parent, &step.text, task, trees).await?,
        };
        let ids = origins
            .iter()
            .zip(&by_content)
            .map(|(it, read)| it.as_ref().map_or(read, |it| it.id()));
        let mut keys = vec![key(&by_content), key(&ids.cloned().collect::<Vec<_>>())];
        keys.dedup();
        let store = self.client.store.clone();
        blocking(move || {
            keys.iter().try_for_each(|key| store.remember(key, &image)).map(|()| image)
        })
        .await
    }

    fn recall(&self, key: &Digest) -> Result<Option<Arc<Image>>> {
        match self.build.no_cache {
            true => Ok(None),
            false => Ok(self.client.store.recall(key)?.map(Arc::new)),
        }
    }

    /// `parent` with the changes of a sandbox that was made from it.
    pub(super) async fn commit(
        &self,
        sandbox: &Sandbox,
        parent: &Arc<Image>,
        text: &str,
    ) -> Result<Arc<Image>> {
        let still = self.backend.provider.hold_still(sandbox.id()).await?;
        let changes = sandbox.read_changes(&*still, Some(parent)).await?;
        still.release().await?;
        sandbox.layer_on(Some(parent.clone()), changes, parent.config.clone(), text.into()).await
    }

    /// Joins files and settings. No clock is read, so the same steps give the same id.
    async fn finish(
        &self,
        Built { files, notes }: Built,
        mut config: Config,
    ) -> Result<Arc<Image>> {
        config.config.labels.extend(self.build.labels.clone());
        config.created.clone_from(&files.config.created);
        config.rootfs.clone_from(&files.config.rootfs);
        config.history.clone_from(&files.config.history);
        for (at, created_by) in notes.into_iter().rev() {
            let created = config.history[..at].last().and_then(|before| before.created.clone());
            config.history.insert(
                at,
                History { created, created_by, empty_layer: true, ..History::default() },
            );
        }
        let store = self.client.store.clone();
        blocking(move || store.assemble(&config, &files.manifest.layers).map(Arc::new)).await
    }
}

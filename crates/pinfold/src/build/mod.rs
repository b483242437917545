//! Dockerfile builds, through the contract and so on any provider that takes snapshots.
//!
//! A build is planned whole, which refuses what cannot be honoured, before its first step runs.

mod budget;
mod builder;
mod context;
mod copy;
mod inside;
mod load;
mod mounts;
mod packed;
mod place;
mod plan;
mod run;
mod settings;
mod sources;
pub(crate) mod staging;
mod tree;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use pinfold_core::{Channel, Egress, Limits, Result, SandboxId, Secret};
use pinfold_image::Source;

use crate::bridge::blocking;
use crate::names::new_name;
use crate::{Client, Decision, ImageInfo};
use builder::Builder;

/// The description of a build.
#[derive(Clone)]
pub struct Build {
    context: PathBuf,
    recipe: Recipe,
    tags: Vec<String>,
    target: Option<String>,
    args: BTreeMap<String, String>,
    labels: BTreeMap<String, String>,
    no_cache: bool,
    pull: bool,
    provider: Option<String>,
    limits: Limits,
    emulate: bool,
    egress: Egress,
    secrets: Vec<Secret>,
    observer: Arc<dyn Fn(BuildEvent<'_>) + Send + Sync>,
}

#[derive(Clone)]
enum Recipe {
    InContext,
    File(PathBuf),
    Content(Vec<u8>),
}

/// What a build is doing. Its text comes from the Dockerfile or a sandbox, so trust none of it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum BuildEvent<'a> {
    /// A step begins, or was found in the cache.
    Step {
        /// Its number in the whole build, from 1.
        number: usize,
        /// How many steps the build has.
        total: usize,
        /// Its instruction, as written.
        text: &'a str,
        /// Whether its result was found in the cache.
        cached: bool,
    },
    /// Output of the latest step.
    Output(Channel, &'a [u8]),
    /// What the gateway decided during the latest step, which has ended.
    Audit(&'a [Decision]),
    /// The latest step has failed, after it tried to reach a network while it had none.
    NoNetwork,
    /// A build argument that no `ARG` asked for.
    UnusedArg(&'a str),
    /// A `RUN` will go without an optional `secret` or `ssh` mount.
    OmittedMount {
        /// The file and line of the `RUN`.
        place: &'a str,
        /// The mount, as in `type=secret,id=npm`.
        mount: &'a str,
    },
}

impl Build {
    /// Builds the `Dockerfile` in `context`, the directory that `COPY` reads.
    pub fn new(context: impl Into<PathBuf>) -> Self {
        Self {
            context: context.into(),
            recipe: Recipe::InContext,
            tags: Vec::new(),
            target: None,
            args: BTreeMap::new(),
            labels: BTreeMap::new(),
            no_cache: false,
            pull: false,
            provider: None,
            limits: Limits::default(),
            emulate: false,
            egress: Egress::default(),
            secrets: Vec::new(),
            observer: Arc::new(|_| ()),
        }
    }

    /// Reads the Dockerfile from `path`, which need not be in the context.
    pub fn file(self, path: impl Into<PathBuf>) -> Self {
        Self { recipe: Recipe::File(path.into()), ..self }
    }

    /// Takes `content` for the Dockerfile.
    pub fn dockerfile(self, content: impl Into<Vec<u8>>) -> Self {
        Self { recipe: Recipe::Content(content.into()), ..self }
    }

    /// Adds a name for the image. With none, it is kept under its id.
    pub fn tag(mut self, name: impl Into<String>) -> Self {
        self.tags.push(name.into());
        self
    }

    /// Builds this stage, in place of the last.
    pub fn target(self, stage: impl Into<String>) -> Self {
        Self { target: Some(stage.into()), ..self }
    }

    /// Gives an `ARG` its value.
    pub fn arg(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.args.insert(name.into(), value.into());
        self
    }

    /// Adds a label to the image. Those that start with `pinfold.` are refused.
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert(key.into(), value.into());
        self
    }

    /// Takes every step anew. Cache mounts keep their files.
    pub fn no_cache(self, no_cache: bool) -> Self {
        Self { no_cache, ..self }
    }

    /// Pulls each base image, even one that the store has.
    pub fn pull(self, pull: bool) -> Self {
        Self { pull, ..self }
    }

    /// Chooses the provider that runs the steps.
    pub fn provider(self, provider: impl Into<String>) -> Self {
        Self { provider: Some(provider.into()), ..self }
    }

    /// Sets whether the steps run on emulated CPUs. See [`Spec::emulate`](crate::Spec::emulate).
    pub fn emulate(self, emulate: bool) -> Self {
        Self { emulate, ..self }
    }

    /// Sets the limits of each step.
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Sets what each `RUN` can reach, unless it says `--network=none`. The default is nothing.
    pub fn egress(self, egress: Egress) -> Self {
        Self { egress, ..self }
    }

    /// Lets each `RUN` that has a network use a secret. Only its placeholder can end up in a layer.
    pub fn secret(mut self, secret: Secret) -> Self {
        self.secrets.push(secret);
        self
    }

    /// Has `observer` told of the build's progress. The build waits while it runs.
    pub fn observe(self, observer: impl Fn(BuildEvent<'_>) + Send + Sync + 'static) -> Self {
        Self { observer: Arc::new(observer), ..self }
    }
}

impl Client {
    /// Builds an image from a Dockerfile, and describes it under its first name. Dropping the
    /// future ends the build, whose finished steps stay in the cache.
    pub async fn build(&self, build: Build) -> Result<ImageInfo> {
        let names = build.tags.iter().map(|tag| new_name(tag)).collect::<Result<Vec<_>>>()?;
        build.labels.keys().try_for_each(|key| settings::check_label(key))?;
        let loading = build.clone();
        let (dockerfile, context) = blocking(move || loading.load()).await?;
        // It needs several sandboxes at once, and could wait for ever for the second.
        let mut unqueued = self.clone();
        unqueued.admission = None;
        let builder = Builder::new(unqueued, build, context)?;
        let plan = builder.plan(&dockerfile).await?;
        let (id, spec) = (SandboxId::random(), builder.spec("(build)"));
        let _turn = self.wait_turn(&builder.backend, &id, &spec, true).await?;
        let image = builder.build(plan).await?;
        let (images, mut names) = (self.images(), names.into_iter());
        let info = images.admit(image.clone(), names.next(), Source::Built).await?;
        for name in names {
            images.admit(image.clone(), Some(name), Source::Built).await?;
        }
        Ok(info)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_build_can_be_spawned() {
        fn sendable(_: impl Future + Send) {}
        sendable(Client::builder().home("/nonexistent").build().unwrap().build(Build::new(".")));
    }
}

//! From a Dockerfile to the steps that its target needs, with every variable expanded.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::future::BoxFuture;
use pinfold_core::{Error, ErrorKind, Result, text};
use pinfold_dockerfile::{
    Dockerfile, Instruction, MountKind, Place, Statement, Transfer, Variables,
};
use pinfold_image::{Image, oci};

use super::BuildEvent;
use super::budget::Budget;
use super::builder::Builder;
use super::run::{PROXY_ARGS, Task};
use super::settings::{Setter, Settings};
use crate::bridge::blocking;

/// The stages to build, by their index in the file. Each needs only earlier ones, and the last is
/// the target.
pub(super) type Plan = BTreeMap<usize, Stage>;

pub(super) struct Stage {
    pub(super) from: String,
    pub(super) base: Files,
    pub(super) steps: Vec<Step>,
    /// As they are at its end.
    pub(super) settings: Settings,
}

/// What a `FROM` or a `--from` names.
#[derive(Clone)]
pub(super) enum Files {
    Image(Arc<Image>),
    Stage(usize),
}

pub(super) struct Step {
    pub(super) place: Place,
    pub(super) text: String,
    /// A step with none changes only the settings.
    pub(super) action: Option<Action>,
    /// What each `--from` in it names.
    pub(super) inputs: BTreeMap<String, Files>,
}

/// All that decides what a step does to its parent, apart from the content of its sources.
#[derive(Debug)]
pub(super) enum Action {
    /// Its destination is absolute. With no source, it makes that directory.
    Copy(Arc<Transfer>),
    Run(Task),
}

struct Planner<'a> {
    builder: &'a Builder,
    file: &'a Dockerfile,
    globals: Variables,
    declared: BTreeSet<String>,
    images: BTreeMap<String, Arc<Image>>,
    plan: Plan,
    budget: Budget,
}

impl Builder {
    pub(super) async fn plan(&self, file: &Dockerfile) -> Result<Plan> {
        let names = || file.stages.iter().filter_map(|stage| stage.name.as_deref());
        let target = match &self.build.target {
            Some(name) => file.stage(name).ok_or_else(|| text::unknown("stage", name, names()))?,
            None => file.stages.len() - 1,
        };
        let mut globals = predefined(file.stages[target].name.as_deref().unwrap_or("default"));
        for (name, value) in &mut globals {
            self.build.args.get(name).into_iter().for_each(|given| value.clone_from(given));
        }
        let (declared, images) = (globals.keys().cloned().collect(), BTreeMap::new());
        let (plan, budget) = Default::default();
        let mut planner = Planner { builder: self, file, globals, declared, images, plan, budget };
        for statement in &file.globals {
            let mut globals = planner.globals.clone();
            if let Instruction::Arg(declarations) = statement.evaluate(&globals)? {
                planner.declare(statement, declarations, &mut globals)?;
            }
            planner.globals = globals;
        }
        planner.stage(target).await?;
        for name in self.build.args.keys().filter(|name| !planner.declared.contains(*name)) {
            if !PROXY_ARGS.iter().any(|proxy| proxy.eq_ignore_ascii_case(name)) {
                self.tell(BuildEvent::UnusedArg(name));
            }
        }
        Ok(planner.plan)
    }
}

fn platform() -> String {
    format!("linux/{}", oci::architecture())
}

fn predefined(target: &str) -> Variables {
    let mut variables = Variables::from([("TARGETSTAGE".into(), target.into())]);
    let parts = [
        ("PLATFORM", &*platform()),
        ("OS", "linux"),
        ("ARCH", oci::architecture()),
        ("VARIANT", ""),
    ];
    for side in ["BUILD", "TARGET"] {
        variables.extend(parts.map(|(part, value)| (format!("{side}{part}"), value.into())));
    }
    variables
}

fn check_platform(wanted: &str) -> Result<()> {
    let wanted = wanted.to_ascii_lowercase();
    let architecture = wanted.strip_prefix("linux/").unwrap_or(&wanted);
    let architecture = architecture.trim_end_matches("/v1").trim_end_matches("/v8");
    match ["linux", oci::architecture(), std::env::consts::ARCH].contains(&architecture) {
        true => Ok(()),
        false => Err(Error::new(ErrorKind::Unsupported, format!("cannot build for `{wanted}`"))
            .with_cause(format!("this machine is {}, and pinfold emulates no other", platform()))),
    }
}

fn not_earlier(name: &str) -> Error {
    Error::invalid(format!("`{name}` is not an earlier stage"))
}

impl Planner<'_> {
    fn stage(&mut self, index: usize) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            if self.plan.contains_key(&index) {
                return Ok(());
            }
            let written = &self.file.stages[index];
            let (place, base) = (&written.from.place, written.base(&self.globals)?);
            base.platform
                .as_deref()
                .map(check_platform)
                .transpose()
                .map_err(|it| place.blame(it))?;
            // A stage may have the name of its own image, as in `FROM node AS node`.
            let earlier = self.file.stage(&base.name).filter(|found| *found != index);
            if earlier.is_some_and(|found| found > index) {
                let hint =
                    format!("move that stage up, or write `{}:latest` for the image", base.name);
                return Err(place.blame(not_earlier(&base.name).with_hint(hint)));
            }
            let base = self.files(earlier, &base.name, place).await?;
            let mut settings = match &base {
                Files::Image(image) => Settings::of(image),
                Files::Stage(earlier) => self.plan[earlier].settings.inherited(),
            };
            let mut steps = Vec::new();
            for trigger in settings.take_triggers() {
                let statement = Statement::trigger(place, &trigger)?;
                steps.push(self.step(index, &statement, &mut settings).await?);
            }
            for statement in &written.body {
                steps.push(self.step(index, statement, &mut settings).await?);
            }
            let counted = self.budget.count(&settings.config);
            counted
                .and_then(|()| self.budget.count_variables(&settings.variables))
                .map_err(|error| place.blame(error))?;
            self.plan
                .insert(index, Stage { from: written.from.to_string(), base, steps, settings });
            Ok(())
        })
    }

    /// Plans `stage`, or else gets the image `name`.
    async fn files(&mut self, stage: Option<usize>, name: &str, place: &Place) -> Result<Files> {
        if let Some(index) = stage {
            return self.stage(index).await.map(|()| Files::Stage(index));
        }
        if !self.images.contains_key(name) {
            let image = self.builder.base_image(name).await.map_err(|error| place.blame(error))?;
            self.images.insert(name.into(), image);
        }
        Ok(Files::Image(self.images[name].clone()))
    }

    async fn step(
        &mut self,
        stage: usize,
        statement: &Statement,
        settings: &mut Settings,
    ) -> Result<Step> {
        let blame = |error| statement.place.blame(error);
        let (instruction, text) = (statement.evaluate(&settings.variables)?, statement.to_string());
        self.budget.count(&(&text, &instruction)).map_err(blame)?;
        if let Instruction::Run(run) = &instruction {
            let place = &statement.place.to_string();
            for mount in &run.omitted {
                self.builder.tell(BuildEvent::OmittedMount { place, mount });
            }
        }
        let action = match instruction {
            Instruction::Arg(declarations) => {
                let variables = Arc::make_mut(&mut settings.variables);
                self.declare(statement, declarations, variables).map(|()| None)?
            }
            instruction => settings.apply(instruction).map_err(blame)?,
        };
        action.iter().try_for_each(|it| it.count(&mut self.budget)).map_err(blame)?;
        let mut inputs = BTreeMap::new();
        for transfer in action.iter().flat_map(Action::transfers) {
            let Some(name) = &transfer.from else {
                // A missing source is better known now than after an hour of other steps.
                let context = self.builder.context.clone();
                blocking(move || super::sources::check(&*context, &transfer))
                    .await
                    .map_err(blame)?;
                continue;
            };
            let source = self.file.stage(name).or(name.parse().ok());
            if source.is_some_and(|source| source >= stage) {
                return Err(blame(not_earlier(name)));
            }
            inputs.insert(name.clone(), self.files(source, name, &statement.place).await?);
        }
        if let Some(Action::Run(task)) = &action {
            self.builder.check(task).map_err(blame)?;
        }
        Ok(Step { place: statement.place.clone(), text, action, inputs })
    }

    fn declare(
        &mut self,
        statement: &Statement,
        declarations: Vec<(String, Option<String>)>,
        variables: &mut Variables,
    ) -> Result<()> {
        let (mut setter, blame) = (Setter::new(variables), |error| statement.place.blame(error));
        for (name, default) in declarations {
            let value = match (self.builder.build.args.get(&name), default) {
                (Some(given), _) => Some(given.clone()),
                (None, Some(default)) => Some(statement.expand(&default, setter.variables)?),
                (None, None) => self.globals.get(&name).cloned(),
            };
            self.budget.count(&(&name, &value)).map_err(blame)?;
            value.into_iter().try_for_each(|value| setter.set(&name, value)).map_err(blame)?;
            self.declared.insert(name);
        }
        Ok(())
    }
}

impl Action {
    fn count(&self, budget: &mut Budget) -> Result<()> {
        match self {
            Self::Copy(transfer) => budget.count(transfer),
            Self::Run(task) => task.count(budget),
        }
    }

    /// What it reads from the context, stages and images.
    pub(super) fn transfers(&self) -> Vec<Arc<Transfer>> {
        match self {
            Self::Copy(transfer) => vec![transfer.clone()],
            Self::Run(task) => {
                let binds = task.mounts.iter().filter_map(|mount| match &mount.kind {
                    MountKind::Bind { from, source } => Some(super::mounts::filling(from, source)),
                    _ => None,
                });
                binds.collect()
            }
        }
    }
}

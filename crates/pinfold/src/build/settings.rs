//! What a stage knows apart from its files, and how each instruction changes that.

use std::sync::Arc;

use pinfold_core::{Error, ErrorKind, Result};
use pinfold_dockerfile::{Instruction, MAX_VARIABLES, Transfer, Variables, clean};
use pinfold_image::Image;
use pinfold_image::oci::Config;
use serde_json::{Map, Value, json};

use super::plan::Action;
use super::run::Task;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Where pip and npm install programs on the `host` image, whose own `PATH` starts with it.
const HOST_PROGRAMS: &str = "/root/.local/bin:";
const MAX_VARIABLE_COUNT: usize = 8192;
/// As long as Linux takes.
const MAX_PATH: usize = 4096;

#[derive(Clone)]
pub(super) struct Settings {
    /// The configuration of the image to be. Its layers and history are those of the first base.
    pub(super) config: Config,
    /// Its `ENV`s and `ARG`s. As in BuildKit, the later of two with one name wins.
    pub(super) variables: Arc<Variables>,
    has_own_cmd: bool,
}

/// Sets variables one after another, within their limits.
pub(super) struct Setter<'a> {
    pub(super) variables: &'a mut Variables,
    size: usize,
}

impl<'a> Setter<'a> {
    pub(super) fn new(variables: &'a mut Variables) -> Self {
        let size = variables.iter().map(|(key, value)| key.len() + value.len()).sum();
        Self { variables, size }
    }

    pub(super) fn set(&mut self, key: &str, value: String) -> Result<()> {
        self.size += key.len() + value.len();
        self.size -= self.variables.insert(key.into(), value).map_or(0, |it| key.len() + it.len());
        let over = |message| Err(Error::new(ErrorKind::LimitReached, message));
        match (self.size, self.variables.len()) {
            (..=MAX_VARIABLES, ..=MAX_VARIABLE_COUNT) => Ok(()),
            (..=MAX_VARIABLES, _) => over("there are over 8,192 variables"),
            _ => over("the variables take over 256 KiB"),
        }
    }
}

pub(super) fn check_label(key: &str) -> Result<()> {
    match key.starts_with("pinfold.") {
        true => Err(Error::invalid(format!("a build cannot set the label `{key}`"))
            .with_cause("labels that start with `pinfold.` are pinfold's own")),
        false => Ok(()),
    }
}

fn strings(value: Option<&Value>) -> Vec<String> {
    let values = value.and_then(Value::as_array).into_iter().flatten();
    values.filter_map(Value::as_str).map(Into::into).collect()
}

impl Settings {
    pub(super) fn of(image: &Image) -> Self {
        let mut config = image.config.clone();
        if config.config.variables().all(|(key, _)| key != "PATH") {
            let first = if image.is_on_host() { HOST_PROGRAMS } else { "" };
            config.config.set_variable("PATH", &format!("{first}{PATH}"));
        }
        // Docker's notes on how the base was made.
        config.rest.retain(|key, _| !key.starts_with("container") && !key.starts_with("moby."));
        let variables = config.config.variables().map(|(k, v)| (k.into(), v.into())).collect();
        Self { config, variables: Arc::new(variables), has_own_cmd: false }
    }

    /// Those of a stage that starts from this one.
    pub(super) fn inherited(&self) -> Self {
        Self { has_own_cmd: false, ..self.clone() }
    }

    pub(super) fn take_triggers(&mut self) -> Vec<String> {
        strings(self.config.config.rest.remove("OnBuild").as_ref())
    }

    fn shell(&self) -> Vec<String> {
        Some(strings(self.config.config.rest.get("Shell")))
            .filter(|shell| !shell.is_empty())
            .unwrap_or_else(|| vec!["/bin/sh".into(), "-c".into()])
    }

    fn absolute(&self, path: &str) -> Result<String> {
        let start = if path.starts_with('/') { "" } else { &self.config.config.working_dir };
        Some(clean(&format!("/{start}/{path}")))
            .filter(|path| path.len() <= MAX_PATH)
            .ok_or_else(|| Error::new(ErrorKind::LimitReached, "a path takes over 4,096 bytes"))
    }

    fn set(&mut self, field: &str, value: impl Into<Value>) {
        self.config.config.rest.insert(field.into(), value.into());
    }

    /// Adds to a set, which Go writes as an object of empty objects.
    fn add(&mut self, field: &str, members: Vec<String>) {
        let old = self.config.config.rest.get(field).and_then(Value::as_object);
        let mut set = old.cloned().unwrap_or_default();
        set.extend(members.into_iter().map(|member| (member, json!({}))));
        self.set(field, set);
    }

    /// Takes in an instruction, and returns what it leaves to be done to the files.
    pub(super) fn apply(&mut self, instruction: Instruction) -> Result<Option<Action>> {
        let shell = self.shell();
        let settings = &mut self.config.config;
        let user = Some(settings.user.clone()).filter(|user| !user.is_empty());
        match instruction {
            Instruction::Copy(mut transfer) => {
                let written = &transfer.destination;
                let is_directory = matches!(written.rsplit('/').next(), Some("" | "." | ".."));
                transfer.destination =
                    self.absolute(written)? + if is_directory { "/" } else { "" };
                return Ok(Some(Action::Copy(Arc::new(transfer))));
            }
            Instruction::Run(mut run) => {
                for mount in &mut run.mounts {
                    mount.target = self.absolute(&mount.target)?;
                }
                let (variables, workdir) = (self.variables.clone(), self.absolute(".")?);
                return Ok(Some(Action::Run(Task::new(run, &shell, variables, user, workdir))));
            }
            Instruction::Workdir(path) => {
                let destination = self.absolute(&path)?;
                self.config.config.working_dir.clone_from(&destination);
                let is_needed = destination != "/";
                let make = Transfer { destination, chown: user, ..Transfer::default() };
                return Ok(is_needed.then(|| Action::Copy(Arc::new(make))));
            }
            // The planner has the values for these.
            Instruction::Arg(_) => {}
            Instruction::Cmd(command) => {
                (settings.cmd, self.has_own_cmd) = (command.argv(&shell), true)
            }
            Instruction::Entrypoint(command) => {
                settings.entrypoint = command.argv(&shell);
                settings.cmd.retain(|_| self.has_own_cmd);
            }
            Instruction::Env(pairs) => {
                let mut setter = Setter::new(Arc::make_mut(&mut self.variables));
                for (key, value) in pairs {
                    settings.set_variable(&key, &value);
                    setter.set(&key, value)?;
                }
            }
            Instruction::Expose(ports) => self.add("ExposedPorts", ports),
            Instruction::Healthcheck(check) => {
                let numbers = check.numbers.into_iter().map(|(key, it)| (key.into(), it.into()));
                let fields = numbers.chain([("Test".into(), check.test.into())]);
                self.set("Healthcheck", fields.collect::<Map<_, _>>());
            }
            Instruction::Label(pairs) => {
                pairs.iter().try_for_each(|(key, _)| check_label(key))?;
                settings.labels.extend(pairs);
            }
            Instruction::Maintainer(name) => {
                drop(self.config.rest.insert("author".into(), name.into()))
            }
            Instruction::Onbuild(trigger) => {
                let triggers = [self.take_triggers(), vec![trigger]].concat();
                self.set("OnBuild", triggers);
            }
            Instruction::Shell(shell) => self.set("Shell", shell),
            Instruction::StopSignal(signal) => self.set("StopSignal", signal),
            Instruction::User(user) => settings.user = user,
            Instruction::Volume(paths) => self.add("Volumes", paths),
        }
        Ok(None)
    }
}

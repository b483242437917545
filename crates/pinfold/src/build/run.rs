//! `RUN`.

use std::sync::Arc;

use pinfold_core::units::format_size;
use pinfold_core::{Command, Error, ErrorKind, Event, MountMode, Outcome, Result, Spec};
use pinfold_dockerfile::{Mount, MountKind, Run, Variables};
use pinfold_image::Image;

use super::BuildEvent;
use super::budget::Budget;
use super::builder::{Builder, Taken, Trees};
use super::mounts::Mounts;
use crate::Sandbox;

/// The build arguments that reach a `RUN` without an `ARG`, and stay out of the cache's keys.
pub(super) const PROXY_ARGS: [&str; 5] =
    ["http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"];

/// Where a here-document with a `#!` line is mounted. A directory for it would stay in the layer.
const SCRIPT: &str = "/.pinfold-script";

/// A `RUN` with all that it takes from its stage.
#[derive(Debug)]
pub(super) struct Task {
    argv: Vec<String>,
    script: Option<String>,
    variables: Arc<Variables>,
    user: Option<String>,
    workdir: String,
    is_offline: bool,
    /// Their targets are absolute.
    pub(super) mounts: Vec<Mount>,
}

impl Task {
    pub(super) fn new(
        run: Run,
        shell: &[String],
        variables: Arc<Variables>,
        user: Option<String>,
        workdir: String,
    ) -> Self {
        let mut argv = run.command.argv(shell);
        let script = argv
            .last_mut()
            .filter(|_| run.is_script)
            .map(|it| std::mem::replace(it, SCRIPT.into()));
        Self {
            argv,
            script,
            variables,
            user,
            workdir,
            is_offline: run.is_offline,
            mounts: run.mounts,
        }
    }

    pub(super) fn count(&self, budget: &mut Budget) -> Result<()> {
        let Self { argv, script, variables, user, workdir, mounts, is_offline: _ } = self;
        budget.count(&(argv, script, user, workdir, mounts))?;
        budget.count_variables(variables)
    }
}

impl Builder {
    /// Refuses now what would be refused when the task's turn came.
    pub(super) fn check(&self, task: &Task) -> Result<()> {
        let mut spec = self.task_spec("", task);
        for mount in &task.mounts {
            spec = spec.volume("any".parse()?, &mount.target);
            if mount.target == "/" {
                return Err(Error::invalid("a mount cannot replace `/`").with_hint(
                    "give another target, or a WORKDIR for a relative one to start from",
                ));
            }
            let is_cache = matches!(mount.kind, MountKind::Cache(_));
            if self.build.limits.disk.is_some() && !mount.read_only && !is_cache {
                let message = format!("`--disk` cannot limit the mount at `{}`", mount.target);
                return Err(Error::new(ErrorKind::Unsupported, message)
                    .with_cause("a tmpfs or `rw` bind mount is stored outside the step's disk")
                    .with_hint("write to a plain directory, or build without `--disk`"));
            }
        }
        let is_bind = |mount: &Mount| matches!(mount.kind, MountKind::Bind { .. });
        if task.script.is_some() || task.mounts.iter().any(is_bind) {
            spec = spec.mount("/", SCRIPT, MountMode::ReadOnly);
        }
        self.client.registry.admit(&self.backend, &spec)?;
        self.command(task).validate()
    }

    fn task_spec(&self, image: impl ToString, task: &Task) -> Spec {
        let mut spec = self.spec(image).workdir(&task.workdir);
        if !task.is_offline {
            spec = spec.with_egress(self.build.egress.clone());
            spec.secrets.clone_from(&self.build.secrets);
        }
        task.user.iter().filter(|_| !self.has_many_users()).fold(spec, Spec::user)
    }

    fn command(&self, task: &Task) -> Command {
        let mut variables = Variables::new();
        for (name, value) in &self.build.args {
            if let Some(proxy) = PROXY_ARGS.iter().find(|proxy| proxy.eq_ignore_ascii_case(name)) {
                variables.extend(
                    [proxy.to_string(), proxy.to_uppercase()].map(|it| (it, value.clone())),
                );
            }
        }
        variables.extend(Variables::clone(&task.variables));
        let mut command = Command::from(task.argv.clone());
        command.env.extend(variables.into_iter().map(|(key, value)| (key.into(), value.into())));
        command.user = task.user.clone().filter(|_| self.has_many_users());
        command
    }

    pub(super) async fn run(
        &self,
        parent: &Arc<Image>,
        text: &str,
        task: &Task,
        trees: Trees,
    ) -> Result<Taken> {
        let mut mounts = Mounts::new(self, self.task_spec(parent.id(), task));
        let taken = async {
            if let Some(script) = &task.script {
                mounts.add_script(SCRIPT, script)?;
            }
            let digests = mounts.add(&task.mounts, trees).await?;
            let sandbox = mounts.create().await?;
            let executed = self.execute(sandbox, task).await;
            self.report_network(sandbox, executed.is_err() && !task.is_offline).await;
            executed?;
            Ok((self.commit(sandbox, parent, text).await?, digests))
        }
        .await;
        let ended = mounts.end().await;
        taken.and_then(|taken| ended.map(|()| taken))
    }

    async fn report_network(&self, sandbox: &Sandbox, has_failed: bool) {
        match sandbox.audit(0).await.unwrap_or_default().as_slice() {
            [] if has_failed && sandbox.missed_a_network().await == Ok(true) => {
                self.tell(BuildEvent::NoNetwork)
            }
            [] => {}
            decisions => self.tell(BuildEvent::Audit(decisions)),
        }
    }

    async fn execute(&self, sandbox: &Sandbox, task: &Task) -> Result<()> {
        let mut process = sandbox.spawn(self.command(task)).await?;
        loop {
            match process.next().await? {
                Event::Output(channel, bytes) => self.tell(BuildEvent::Output(channel, &bytes)),
                Event::Gap(_) => {}
                // What it left running must not write while the layer is read.
                Event::Ended(exit) if exit.outcome.success() => {
                    return process.handle().kill().await;
                }
                Event::Ended(exit) => {
                    let failure = failure(exit.outcome);
                    let Some(why) = process.diagnosis() else { return Err(failure) };
                    let failure = failure.with_kind(why.kind()).with_cause(format!("{why:#}"));
                    return Err(why.hint().into_iter().fold(failure, Error::with_hint));
                }
            }
        }
    }
}

fn failure(outcome: Outcome) -> Error {
    let failed = |kind, what: &str| Error::new(kind, format!("the command {what}"));
    let invalid = ErrorKind::InvalidInput;
    match outcome {
        Outcome::Exited(code) => failed(invalid, &format!("exited with code {code}")),
        Outcome::Signaled(signal) => failed(invalid, &format!("died of signal {signal}")),
        Outcome::TimedOut => failed(ErrorKind::LimitReached, "timed out"),
        Outcome::OutOfMemory { limit } => {
            failed(ErrorKind::LimitReached, &format!("ran out of memory at {}", format_size(limit)))
                .with_hint("raise `--memory`")
        }
        Outcome::Killed(Some(error)) | Outcome::FailedToStart(error) => error,
        Outcome::Killed(None) => failed(ErrorKind::Lost, "was killed"),
        Outcome::Lost => failed(ErrorKind::Lost, "was lost with its sandbox"),
    }
}

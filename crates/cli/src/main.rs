//! The `pinfold` command.

mod args;
mod build;
mod changes;
mod copy;
mod foreground;
mod image;
mod lifetime;
mod manage;
mod network;
mod port;
mod print;
mod progress;
#[cfg(test)]
mod reference;
mod run;
mod settings;
mod setup;
mod state;
mod stdio;
mod terminal;

use clap::{CommandFactory, Parser};
use futures_util::future::LocalBoxFuture;
use pinfold::{Client, Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::args::{Action, Cli};

/// The exit status for pinfold's own failures, which no common program uses.
const FAILURE: u8 = 125;

fn main() -> ! {
    let action = std::env::args_os().nth(1).unwrap_or_default();
    let client = settings::client_for(&action);
    // The provider's start overlaps with our own.
    if action == "run" {
        client.iter().for_each(Client::prepare);
    }
    // These hold descriptors for each layer or sandbox that they handle.
    if ["build", "fork", "image"].iter().any(|name| action == *name) {
        let maximum = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    }
    let cli = Cli::try_parse().unwrap_or_else(|error| {
        let _ = error.print();
        std::process::exit(if error.use_stderr() { FAILURE.into() } else { 0 });
    });
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start");
    let status = runtime
        .as_ref()
        .map_err(Clone::clone)
        .and_then(|runtime| runtime.block_on(begin(&client?, cli.action)));
    // Without dropping the runtime, which would wait for any thread that is blocked on input.
    std::process::exit(status.unwrap_or_else(|error| print::error(&error)).into())
}

/// A future is as large as the largest that it awaits, and each page of it is a fault. So the two
/// commands whose start matters most have their own.
fn begin(client: &Client, action: Action) -> LocalBoxFuture<'_, Result<u8>> {
    match action {
        Action::Run(args) => boxed(move || run::run(client, args)),
        Action::Exec(args) => boxed(move || run::exec(client, args)),
        action => boxed(move || perform(client.clone(), action)),
    }
}

#[inline(never)]
fn boxed<'a, F: Future + 'a>(make: impl FnOnce() -> F) -> LocalBoxFuture<'a, F::Output> {
    Box::pin(make())
}

/// Returns the exit status.
async fn perform(client: Client, action: Action) -> Result<u8> {
    // The others find or create a sandbox, which does this.
    if let Action::Image { .. }
    | Action::Volume { .. }
    | Action::Build(_)
    | Action::Prune(_)
    | Action::Doctor { .. } = action
    {
        client.revive_keeper().await;
    }
    match action {
        Action::Run(_) | Action::Exec(_) => return begin(&client, action).await,
        Action::Shell(args) => return run::shell(&client, args).await,
        Action::Attach(args) => return run::attach(&client, args).await,
        Action::Build(args) => return build::build(&client, args).await,
        Action::Rm { sandboxes } => return manage::remove(&client, &sandboxes).await,
        Action::Doctor { provider, format } => {
            return manage::doctor(&client, provider, format).await;
        }
        Action::Image { action } => return image::perform(action).await,
        Action::Volume { action } => return state::volume(&client, action).await,
        Action::Snapshot(args) => state::snapshot(&client, args).await?,
        Action::Fork(args) => state::fork(&client, args).await?,
        Action::Prune(args) => state::prune(&client, args).await?,
        Action::Create(args) => manage::create(&client, args).await?,
        Action::Kill { target, command, signal } => {
            let process = client.get(&target.sandbox).await?.process(command);
            match signal {
                Some(signal) => process.signal(signal).await?,
                None => process.kill().await?,
            }
        }
        Action::Ls(args) => manage::list(&client, args).await?,
        Action::Port(args) => port::port(&client, args).await?,
        Action::Net(args) => network::net(&client, args).await?,
        Action::Audit(args) => network::audit(&client, args).await?,
        Action::Secret(args) => network::secret(&client, args).await?,
        Action::Extend(args) => lifetime::extend(&client, args).await?,
        Action::Ps { target, format } => {
            manage::commands(&client.get(&target.sandbox).await?, format).await?
        }
        Action::Inspect { target, format } => {
            manage::inspect(&client.get(&target.sandbox).await?, format).await?
        }
        Action::Stats { target, format } => {
            manage::stats(&client.get(&target.sandbox).await?, format).await?
        }
        Action::Cp { source, destination } => copy::copy(&client, &source, &destination).await?,
        Action::Diff(args) => changes::diff(&client, args).await?,
        Action::Apply(args) => changes::apply(&client, args).await?,
        Action::Setup { action } => setup::perform(&client, action).await?,
        Action::Pause { target, to_disk: false } => {
            client.get(&target.sandbox).await?.pause().await?
        }
        Action::Pause { target, .. } => client.get(&target.sandbox).await?.pause_to_disk().await?,
        Action::Resume(target) => client.get(&target.sandbox).await?.resume().await?,
        Action::Stop(target) => client.get(&target.sandbox).await?.stop().await?,
        Action::Start(target) => client.get(&target.sandbox).await?.start().await?,
        Action::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "pinfold", &mut script);
            print::data(&String::from_utf8_lossy(&script))?;
        }
    }
    Ok(0)
}

//! `run`, `exec`, `shell` and `attach`.

use pinfold::units::now_ms;
use pinfold::{Client, Command, CommandId, Notice, Remains, Result, Sandbox};
use serde_json::json;

use crate::args::{AttachArgs, CommandArgs, Environment, ExecArgs, Format, RunArgs, ShellArgs};
use crate::foreground::{Foreground, Signals, give_up};
use crate::network::{AuditFile, Remedy};
use crate::{print, settings, terminal};

fn command(args: &CommandArgs) -> Command {
    let mut command = Command::from(args.argv.clone());
    command.timeout = args.timeout;
    command.stdin = args.interactive;
    command.terminal = args.tty.then(terminal::size);
    command
}

fn with_environment(
    mut command: Command,
    Environment { env, workdir, user }: Environment,
) -> Command {
    command.env.extend(env.into_iter().map(|(key, value)| (key.into(), value.into())));
    command.workdir = workdir.map(Into::into);
    command.user = user;
    command
}

fn foreground(command: &Command, format: Format) -> Foreground {
    Foreground {
        interactive: command.stdin,
        terminal: command.terminal.is_some(),
        onlooker: false,
        format,
    }
}

async fn run_in(
    sandbox: &Sandbox,
    command: Command,
    format: Format,
    remedy: Remedy<'_>,
) -> Result<u8> {
    let began_ms = now_ms();
    let status = follow(sandbox, command, format).await?;
    // Not after a signal: the user wants to leave, and the sandbox may not be answering.
    if (1..=128).contains(&status) {
        remedy.explain(sandbox, began_ms).await;
    }
    Ok(status)
}

async fn follow(sandbox: &Sandbox, mut command: Command, format: Format) -> Result<u8> {
    let foreground = foreground(&command, format);
    let mut signals = Signals::catch(foreground.terminal)?;
    let handle = sandbox.process(command.id.get_or_insert_with(CommandId::random).clone());
    // The workload can keep a command from starting, by stopping its process.
    tokio::select! {
        biased;
        process = sandbox.spawn(command) => foreground.follow(process?, signals).await,
        status = signals.ending() => {
            give_up(&handle).await;
            Ok(status)
        }
    }
}

pub(crate) async fn run(client: &Client, args: RunArgs) -> Result<u8> {
    let mut command = command(&args.command);
    if !command.argv.is_empty() {
        command.validate()?;
    }
    let audit = args.audit.as_deref().map(AuditFile::open).transpose()?;
    let sandbox =
        client.create(settings::spec(args.spec, args.environment)?.keep_changes(!args.rm)).await?;
    if command.argv.is_empty() {
        command.argv = sandbox.default_command().await?.argv;
    }
    let mut status = run_in(&sandbox, command, args.command.format, Remedy::Flags).await;
    if let Some(file) = audit {
        status = sandbox.audit(0).await.and_then(|decisions| file.append(&decisions)).and(status);
    }
    let id = sandbox.id().clone();
    if sandbox.release().await? == Remains::Kept {
        print::note(&format!(
            "the command changed a `cow` mount, so its sandbox is kept, stopped, as {id}\n\
             `pinfold diff {id}` lists the changes, and `pinfold apply {id}` brings them back\n\
             `pinfold rm {id}` discards it, and `--rm` keeps none"
        ));
    }
    status
}

pub(crate) async fn exec(client: &Client, args: ExecArgs) -> Result<u8> {
    let sandbox = client.get(&args.target.sandbox).await?;
    let mut command = with_environment(command(&args.command), args.environment);
    command.id = args.id;
    let format = args.command.format;
    if !args.detach {
        let status = run_in(&sandbox, command, format, Remedy::Net(&args.target.sandbox)).await?;
        // To its command, a sandbox that the keeper has stopped is merely lost.
        if status == crate::FAILURE
            && let Some(reason) = sandbox.care().await.ok().and_then(|care| care.timed_out)
        {
            print::note(&Notice::TimedOut(sandbox.id().clone(), reason).to_string());
        }
        return Ok(status);
    }
    let foreground = foreground(&command, format);
    let process = sandbox.spawn(command).await?;
    match (process.started(), format.json) {
        (false, _) => return foreground.follow(process, Signals::catch(false)?).await,
        (true, false) => print::data(&format!("{}\n", process.id()))?,
        (true, true) => print::json(&json!({ "id": process.id() }))?,
    }
    Ok(0)
}

pub(crate) async fn shell(client: &Client, args: ShellArgs) -> Result<u8> {
    let best = Command::shell("if command -v bash >/dev/null; then exec bash; else exec sh; fi");
    let mut command = with_environment(best.stdin(), args.environment);
    command.terminal = terminal::is_present().then(terminal::size);
    follow(&client.get(&args.target.sandbox).await?, command, Format::default()).await
}

pub(crate) async fn attach(client: &Client, args: AttachArgs) -> Result<u8> {
    let sandbox = client.get(&args.target.sandbox).await?;
    let process = sandbox.attach(&args.command, args.offset).await?;
    let mut terminal = false;
    if args.interactive {
        let info = sandbox
            .commands()
            .await?
            .into_iter()
            .find(|info| info.id == args.command && info.exit.is_none());
        if info.as_ref().is_some_and(|info| !info.stdin) {
            return Err(pinfold::Error::invalid(format!(
                "the command `{}` takes no input",
                args.command
            ))
            .with_hint("start it with `-i`, or attach without"));
        }
        terminal = info.is_some_and(|info| info.terminal) && terminal::is_present();
    }
    let signals = Signals::catch(terminal)?;
    if terminal {
        process.handle().resize(terminal::size()).await?;
    }
    Foreground { interactive: args.interactive, terminal, onlooker: true, format: args.format }
        .follow(process, signals)
        .await
}

//! The command line. Its doc comments are the help, and `docs/cli.md` is generated from them.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueHint};
use pinfold::units::{parse_duration, parse_size};
use pinfold::{CommandId, Error, Mount, Need, Result, SandboxId, VolumeMount, text};

/// Run untrusted code in a sandbox
#[derive(Parser)]
#[command(
    name = "pinfold",
    version,
    after_help = "\
Examples:
  pinfold run -- python3 -c 'print(6 * 7)'
  pinfold run --mount .:/work:cow -w /work -- make test
  pinfold create --name dev && pinfold shell dev"
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) action: Action,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub(crate) enum Action {
    /// Run one command in a fresh sandbox, which is gone afterwards
    #[command(after_help = "\
Examples:
  pinfold run -- uname -a
  pinfold run --memory 512m --timeout 30s -i -- python3 - < script.py
  pinfold run --mount .:/work:cow -w /work --rm -- make test

The exit status is the command's own, or 128+N for signal N, 124 on timeout, 125 for pinfold's own
failure, and 126 or 127 when the command cannot start.")]
    Run(RunArgs),

    /// Create a sandbox that outlives this call, and print its id
    #[command(after_help = "\
Examples:
  pinfold create --name dev --mount .:/work:rw -w /work
  box=$(pinfold create --cpus 2 --memory 2G --allow pypi.org --ttl 2h)

It is stopped after 15 idle minutes, and its files stay until it is removed.")]
    Create(CreateArgs),

    /// Run a command in a sandbox
    #[command(after_help = "\
Examples:
  pinfold exec dev -- ls -l
  pinfold exec dev --detach -- python3 -m http.server

The exit status is as for `pinfold run`.")]
    Exec(ExecArgs),

    /// Open a shell in a sandbox
    #[command(after_help = "Example:\n  pinfold shell dev -u nobody")]
    Shell(ShellArgs),

    /// Follow a command's output until it ends, and exit as it did
    #[command(after_help = "\
Examples:
  pinfold attach dev 5f0c2a9e41d7b368
  pinfold attach dev server --offset 4096

Ctrl-C leaves the command running. With -i on a terminal, Ctrl-] does.")]
    Attach(AttachArgs),

    /// End a command and all that it started, or send it a signal
    #[command(after_help = "Example:\n  pinfold kill dev server --signal TERM")]
    Kill {
        #[command(flatten)]
        target: Target,
        /// The command's id
        #[arg(value_name = "CMD_ID")]
        command: CommandId,
        /// Send this signal to its process group instead, by name or number
        #[arg(short, long, value_parser = explained(parse_signal))]
        signal: Option<u8>,
    },

    /// List sandboxes
    #[command(
        after_help = "Example:\n  pinfold rm $(pinfold ls -q --label job=42 --state stopped)"
    )]
    Ls(crate::manage::ListArgs),

    /// List a sandbox's commands
    Ps {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        format: Format,
    },

    /// Show a sandbox's state, limits and mounts
    Inspect {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        format: Format,
    },

    /// Show what a sandbox is using
    Stats {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        format: Format,
    },

    /// Copy a file or tree into or out of a sandbox
    #[command(after_help = "\
Examples:
  pinfold cp src dev:/work          into /work if that is a directory, otherwise as /work
  pinfold cp dev:/work/out/. out    only what is inside the directory
  pinfold cp - dev:/tmp/input       standard input, as one file
  pinfold cp dev:/work -            a file as it is, or a directory as a tar archive")]
    Cp {
        /// A host path, BOX:PATH, or - for standard input
        #[arg(value_name = "SRC", value_hint = ValueHint::AnyPath)]
        source: OsString,
        /// A host path, BOX:PATH, or - for standard output
        #[arg(value_name = "DST", value_hint = ValueHint::AnyPath)]
        destination: OsString,
    },

    /// List what a sandbox has changed, or print it as a patch
    Diff(crate::changes::DiffArgs),

    /// Bring the changes to a sandbox's `cow` mounts back to the host
    Apply(crate::changes::ApplyArgs),

    /// Print a URL for a server inside a sandbox
    Port(crate::port::PortArgs),

    /// Show or change what a sandbox can reach
    Net(crate::network::NetArgs),

    /// Show what a sandbox has tried to reach, and what was decided
    Audit(crate::network::AuditArgs),

    /// Give a sandbox's secrets their values again, or new ones
    Secret(crate::network::SecretArgs),

    /// Give a sandbox more time
    Extend(crate::lifetime::ExtendArgs),

    /// Freeze a sandbox's processes
    Pause {
        #[command(flatten)]
        target: Target,
        /// Write its memory to disk and free it; it then outlasts a restart of the host
        #[arg(long)]
        to_disk: bool,
    },

    /// Let a paused sandbox run again
    Resume(Target),

    /// Kill a sandbox's processes and keep its files
    Stop(Target),

    /// Start a stopped or lost sandbox on the files that it had
    Start(Target),

    /// Save a sandbox's files as an image, and print its id
    #[command(after_help = "\
Example:
  pinfold snapshot dev --name ready && pinfold create --from ready

On gvisor and vm its processes are saved too. Mounts and volumes are not. `pinfold image` lists,
removes, saves and pushes snapshots.")]
    Snapshot(crate::state::SnapshotArgs),

    /// Make copies of a sandbox as it is now, and print their ids
    #[command(
        after_help = "Example:\n  for box in $(pinfold fork dev --count 4); do pinfold exec $box -- make test; done\n\nOn gvisor and vm its processes go on in each copy."
    )]
    Fork(crate::state::ForkArgs),

    /// Pull, push, load, save, name and remove images and snapshots
    #[command(after_help = "\
Examples:
  pinfold image pull python:3.13-slim
  docker save app:dev | pinfold image load -
  pinfold image push ready registry.example.com/team/ready:1")]
    Image {
        #[command(subcommand)]
        action: crate::image::ImageAction,
    },

    /// Build an image from a Dockerfile, and print its id
    Build(crate::build::BuildArgs),

    /// Manage named volumes, which outlive sandboxes
    #[command(after_help = "Example:\n  pinfold run --volume data:/data -- touch /data/kept")]
    Volume {
        #[command(subcommand)]
        action: crate::state::VolumeAction,
    },

    /// Free the space that caches and leftovers take, and report it
    #[command(after_help = "Sandboxes, volumes and the images that they use are never removed.")]
    Prune(crate::state::PruneArgs),

    /// Remove sandboxes, in any state, with their files
    Rm {
        /// Ids or names; one that does not exist is no error
        #[arg(value_name = "BOX", required = true)]
        sandboxes: Vec<String>,
    },

    /// Try what works on this machine, and print how to fix the rest
    Doctor {
        /// Try only this provider
        #[arg(long, value_name = "NAME")]
        provider: Option<String>,
        #[command(flatten)]
        format: Format,
    },

    /// Prepare what a provider needs
    Setup {
        #[command(subcommand)]
        action: crate::setup::SetupAction,
    },

    /// Print a completion script for a shell
    #[command(
        after_help = "Example:\n  pinfold completions bash > ~/.local/share/bash-completion/completions/pinfold"
    )]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub(crate) struct Target {
    /// The sandbox's id or name
    #[arg(value_name = "BOX")]
    pub(crate) sandbox: String,
}

#[derive(Args, Clone, Copy, Default)]
pub(crate) struct Format {
    /// Print the result as JSON
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
#[command(mut_arg("argv", |argv| argv.required_unless_present_any(["image", "from"])))]
pub(crate) struct RunArgs {
    #[command(flatten)]
    pub(crate) command: CommandArgs,
    #[command(flatten)]
    pub(crate) environment: Environment,
    /// Remove the sandbox even if it changed a `cow` mount
    #[arg(long)]
    pub(crate) rm: bool,
    /// Add the network's audit log to this file, as lines of JSON
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub(crate) audit: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) spec: SpecArgs,
}

#[derive(Args)]
pub(crate) struct CreateArgs {
    /// Choose its id, which makes it safe to repeat this call
    #[arg(long)]
    pub(crate) id: Option<SandboxId>,
    #[command(flatten)]
    pub(crate) environment: Environment,
    #[command(flatten)]
    pub(crate) format: Format,
    #[command(flatten)]
    pub(crate) spec: SpecArgs,
}

#[derive(Args)]
#[command(mut_arg("argv", |argv| argv.required(true).help("The program and its arguments")))]
pub(crate) struct ExecArgs {
    #[command(flatten)]
    pub(crate) target: Target,
    #[command(flatten)]
    pub(crate) command: CommandArgs,
    #[command(flatten)]
    pub(crate) environment: Environment,
    /// Print the command's id, and leave it running
    #[arg(short, long)]
    pub(crate) detach: bool,
    /// Choose the command's id; it then runs at most once, however often this is repeated
    #[arg(long, value_name = "CMD_ID")]
    pub(crate) id: Option<CommandId>,
}

#[derive(Args)]
pub(crate) struct ShellArgs {
    #[command(flatten)]
    pub(crate) target: Target,
    #[command(flatten)]
    pub(crate) environment: Environment,
}

#[derive(Args)]
pub(crate) struct AttachArgs {
    #[command(flatten)]
    pub(crate) target: Target,
    /// The command's id
    #[arg(value_name = "CMD_ID")]
    pub(crate) command: CommandId,
    /// Skip this many bytes of its output
    #[arg(long, value_name = "BYTES", default_value_t = 0)]
    pub(crate) offset: u64,
    /// Pass standard input to it
    #[arg(short, long)]
    pub(crate) interactive: bool,
    #[command(flatten)]
    pub(crate) format: Format,
}

#[derive(Args)]
pub(crate) struct CommandArgs {
    /// Kill the command and all that it started after this long
    #[arg(long, value_name = "DURATION", value_parser = explained(parse_timeout))]
    pub(crate) timeout: Option<Duration>,
    /// Pass standard input to the command, which otherwise reads /dev/null
    #[arg(short, long)]
    pub(crate) interactive: bool,
    /// Run the command on a terminal
    #[arg(short, long)]
    pub(crate) tty: bool,
    #[command(flatten)]
    pub(crate) format: Format,
    /// The program and its arguments; `run` defaults to the image's
    #[arg(value_name = "CMD", trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub(crate) argv: Vec<OsString>,
}

#[derive(Args)]
pub(crate) struct Environment {
    /// Set a variable; a name alone passes on the host's value
    #[arg(short, long, value_name = "K=V", value_parser = explained(parse_variable))]
    pub(crate) env: Vec<(String, String)>,
    /// Start in this directory
    #[arg(short, long, value_name = "DIR")]
    pub(crate) workdir: Option<PathBuf>,
    /// Run as this user, by name or number
    #[arg(short, long, value_name = "USER[:GROUP]")]
    pub(crate) user: Option<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Sandbox")]
pub(crate) struct SpecArgs {
    /// Give it a name, to use in place of its id
    #[arg(long)]
    pub(crate) name: Option<String>,
    /// What runs it [default: native]
    #[arg(long, value_name = "NAME")]
    pub(crate) provider: Option<String>,
    /// Emulate a virtual machine's CPUs, where there is no KVM: slow, and no stronger than a container
    #[arg(long)]
    pub(crate) emulate: bool,
    /// Refuse to start without a capability, or without `isolation=CLASS` or stronger
    #[arg(long, value_name = "WHAT", value_parser = explained(str::parse::<Need>))]
    pub(crate) need: Vec<Need>,
    /// What its files start from [default: host]
    #[arg(long, value_name = "REF")]
    pub(crate) image: Option<String>,
    /// Start from a directory, which is never changed
    #[arg(long, value_name = "DIR", conflicts_with = "image", value_hint = ValueHint::DirPath)]
    pub(crate) rootfs: Option<PathBuf>,
    /// Start from a snapshot
    #[arg(long, value_name = "SNAPSHOT", conflicts_with_all = ["image", "rootfs"])]
    pub(crate) from: Option<String>,
    /// Show a named volume, which is made if it is missing
    #[arg(long, value_name = "NAME:GUEST[:ro]", value_parser = explained(str::parse::<VolumeMount>))]
    pub(crate) volume: Vec<VolumeMount>,
    /// Show a host path: read-only (the default), writable, or as a private writable copy
    #[arg(long, value_name = "HOST:GUEST[:ro|rw|cow]", value_parser = explained(str::parse::<Mount>))]
    pub(crate) mount: Vec<Mount>,
    /// Limit CPU time, in cores
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub(crate) cpus: Option<f64>,
    /// Limit memory [default: half of the host's, 8 GiB at most]
    #[arg(long, value_name = "SIZE", value_parser = explained(parse_size))]
    pub(crate) memory: Option<u64>,
    /// Limit processes and threads [default: 4096]
    #[arg(long, value_name = "N")]
    pub(crate) pids: Option<u32>,
    /// Limit what it stores
    #[arg(long, value_name = "SIZE", value_parser = explained(parse_size))]
    pub(crate) disk: Option<u64>,
    /// Give it a GPU of this class
    #[arg(long, value_name = "CLASS")]
    pub(crate) gpu: Option<String>,
    /// Run it in this region of a hosted provider
    #[arg(long, value_name = "NAME")]
    pub(crate) region: Option<String>,
    /// Attach a note of your own
    #[arg(long, value_name = "K=V", value_parser = explained(parse_pair))]
    pub(crate) label: Vec<(String, String)>,
    /// Set one of the provider's own settings
    #[arg(long, value_name = "K=V", value_parser = explained(parse_pair))]
    pub(crate) option: Vec<(String, String)>,
    #[command(flatten)]
    pub(crate) network: crate::network::NetworkArgs,
    #[command(flatten)]
    pub(crate) lifetime: crate::lifetime::LifetimeArgs,
}

/// Puts the hint into the message, which is all that clap shows.
pub(crate) fn explained<T>(
    parse: fn(&str) -> Result<T>,
) -> impl Fn(&str) -> Result<T, String> + Clone {
    move |text| {
        parse(text).map_err(|error| error.hint().map_or_else(|| format!("{error:#}"), String::from))
    }
}

pub(crate) fn parse_pair(text: &str) -> Result<(String, String)> {
    let pair = text.split_once('=').filter(|(key, _)| !key.is_empty());
    pair.map(|(key, value)| (key.into(), value.into()))
        .ok_or_else(|| Error::invalid("write KEY=VALUE"))
}

fn parse_variable(text: &str) -> Result<(String, String)> {
    if text.is_empty() || text.contains('=') {
        return parse_pair(text);
    }
    let value = std::env::var(text)
        .map_err(|error| Error::invalid("cannot pass on the host's value").with_cause(error))?;
    Ok((text.into(), value))
}

fn parse_timeout(text: &str) -> Result<Duration> {
    // Other tools take 0 for "no timeout", and here it would kill the command at once.
    let timeout = Some(parse_duration(text)?).filter(|timeout| !timeout.is_zero());
    timeout.ok_or_else(|| Error::invalid("a timeout must be longer than 0; leave it out for none"))
}

fn parse_signal(text: &str) -> Result<u8> {
    // The numbers are the sandbox's, which is Linux whatever the host is.
    const SIGNALS: [(&str, u8); 13] = [
        ("HUP", 1),
        ("INT", 2),
        ("QUIT", 3),
        ("ABRT", 6),
        ("KILL", 9),
        ("USR1", 10),
        ("USR2", 12),
        ("PIPE", 13),
        ("ALRM", 14),
        ("TERM", 15),
        ("CONT", 18),
        ("STOP", 19),
        ("WINCH", 28),
    ];
    let upper = text.to_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let named = SIGNALS.iter().find(|(known, _)| *known == name).map(|(_, number)| *number);
    let numbered = || text.parse().ok().filter(|number| (1..=64).contains(number));
    named
        .or_else(numbered)
        .ok_or_else(|| text::unknown("signal", name, SIGNALS.map(|(known, _)| known)))
}

//! `build`.

use std::io::Read;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use clap::{Args, ValueHint};
use pinfold::text::Printable;
use pinfold::units::{MIB, parse_size};
use pinfold::{Build, BuildEvent, Client, Context, Decision, Limits, Result};

use crate::args::{Format, explained, parse_pair};
use crate::foreground::Signals;
use crate::network::{AuditFile, NetworkArgs, Remedy};
use crate::{print, settings, stdio};

/// How much of a step's output a quiet build keeps, to show if the step fails.
const KEPT_OUTPUT: usize = 64 << 10;

#[derive(Args)]
#[command(after_help = "\
Examples:
  pinfold build -t app .
  pinfold build -f ci/Dockerfile --target test --build-arg VERSION=2 -t app:test .")]
pub(crate) struct BuildArgs {
    /// The context: the directory that COPY reads
    #[arg(value_name = "DIR", value_hint = ValueHint::DirPath)]
    context: PathBuf,
    /// The Dockerfile, or - for standard input [default: DIR/Dockerfile]
    #[arg(short, long, value_hint = ValueHint::FilePath)]
    file: Option<PathBuf>,
    /// Name the image; may be repeated
    #[arg(short, long, value_name = "REF")]
    tag: Vec<String>,
    /// Build this stage, in place of the last
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Give an ARG its value; a name alone passes on the host's, if it has one
    #[arg(long, value_name = "K=V")]
    build_arg: Vec<String>,
    /// Add a label to the image
    #[arg(long, value_name = "K=V", value_parser = explained(parse_pair))]
    label: Vec<(String, String)>,
    /// Take every step anew
    #[arg(long)]
    no_cache: bool,
    /// Pull each base image, even one that is here
    #[arg(long)]
    pull: bool,
    /// Show no progress, and a step's output only if it fails
    #[arg(short, long)]
    quiet: bool,
    /// Add the network's audit log to this file, as lines of JSON
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    audit: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    steps: StepArgs,
    #[command(flatten)]
    network: NetworkArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Each step's sandbox")]
struct StepArgs {
    /// What runs it [default: native]
    #[arg(long, value_name = "NAME")]
    provider: Option<String>,
    /// Emulate a virtual machine's CPUs, where there is no KVM
    #[arg(long)]
    emulate: bool,
    /// Limit CPU time, in cores
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    cpus: Option<f64>,
    /// Limit memory [default: half of the host's, 8 GiB at most]
    #[arg(long, value_name = "SIZE", value_parser = explained(parse_size))]
    memory: Option<u64>,
    /// Limit processes and threads [default: 4096]
    #[arg(long, value_name = "N")]
    pids: Option<u32>,
    /// Limit what it stores
    #[arg(long, value_name = "SIZE", value_parser = explained(parse_size))]
    disk: Option<u64>,
}

/// What is shown on standard error.
#[derive(Default)]
struct Progress {
    quiet: bool,
    /// When quiet: the end of the latest step's output.
    kept: Vec<u8>,
    is_mid_line: bool,
    audit: Option<AuditFile>,
    /// What the latest step's network had to do with it.
    decisions: Vec<Decision>,
    missed_a_network: bool,
}

impl Progress {
    fn take(&mut self, event: BuildEvent<'_>) {
        if matches!(event, BuildEvent::Step { .. }) {
            self.decisions.clear();
        }
        match event {
            BuildEvent::Audit(decisions) => {
                let written = self.audit.iter().try_for_each(|file| file.append(decisions));
                let _ = written.map_err(|error| print::error(&error));
                self.decisions = decisions.into();
            }
            BuildEvent::NoNetwork => self.missed_a_network = true,
            BuildEvent::Step { .. } if self.quiet => self.kept.clear(),
            BuildEvent::Step { number, total, text, cached } => {
                let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
                let mark = if cached { " (cached)" } else { "" };
                self.end_line();
                self.show(format!("[{number}/{total}]{mark} {}\n", Printable(&text)).as_bytes());
            }
            BuildEvent::Output(_, bytes) if self.quiet => {
                self.kept.extend(bytes);
                self.kept.drain(..self.kept.len().saturating_sub(KEPT_OUTPUT));
            }
            BuildEvent::Output(_, bytes) => self.show(bytes),
            BuildEvent::UnusedArg(name) if !self.quiet => {
                print::note(&format!("no ARG in this build takes `--build-arg {name}`"));
            }
            BuildEvent::OmittedMount { place, mount } => print::note(&format!(
                "{place}: going on without the optional `--mount={mount}`, as no secret is ever put in a sandbox"
            )),
            _ => {}
        }
    }

    fn show(&mut self, bytes: &[u8]) {
        self.is_mid_line = bytes.last().map_or(self.is_mid_line, |last| *last != b'\n');
        let _ = stdio::write_all(rustix::stdio::stderr(), bytes);
    }

    fn end_line(&mut self) {
        if self.is_mid_line {
            self.show(b"\n");
        }
    }

    fn finish(&mut self, has_failed: bool) {
        let kept = std::mem::take(&mut self.kept);
        self.show(if has_failed { &kept } else { &[] });
        self.end_line();
    }

    fn explain_failure(&self) {
        match self.missed_a_network {
            true => Remedy::Flags.note_no_network(),
            false => Remedy::Flags.note_denials(&self.decisions),
        }
    }
}

fn describe(args: BuildArgs) -> Result<Build> {
    let StepArgs { provider, emulate, cpus, memory, pids, disk } = args.steps;
    let (provider, limits) = settings::runner(provider, Limits { cpus, memory, pids, disk })?;
    let mut build = Build::new(args.context)
        .no_cache(args.no_cache)
        .pull(args.pull)
        .limits(limits)
        .emulate(emulate);
    let (egress, secrets) = args.network.read()?;
    build = secrets.into_iter().fold(build.egress(egress), Build::secret);
    build = provider.into_iter().fold(build, Build::provider);
    build = args.target.into_iter().fold(build, Build::target);
    build = args.tag.into_iter().fold(build, Build::tag);
    build = args.label.into_iter().fold(build, |build, (key, value)| build.label(key, value));
    for arg in args.build_arg {
        build = match (arg.split_once('='), std::env::var(&arg)) {
            (Some((name, value)), _) => build.arg(name, value),
            (None, Ok(value)) => build.arg(arg, value),
            (None, Err(_)) => build,
        };
    }
    Ok(match args.file {
        Some(file) if file.as_os_str() == "-" => {
            // More than a Dockerfile may have, which the build then says.
            let (mut input, mut content) = (std::io::stdin().take(2 * MIB), Vec::new());
            input.read_to_end(&mut content).context("cannot read standard input")?;
            build.dockerfile(content)
        }
        Some(file) => build.file(file),
        None => build,
    })
}

pub(crate) async fn build(client: &Client, args: BuildArgs) -> Result<u8> {
    let audit = args.audit.as_deref().map(AuditFile::open).transpose()?;
    let progress = Progress { quiet: args.quiet, audit, ..Progress::default() };
    let progress = Arc::new(Mutex::new(progress));
    let (format, shared) = (args.format, progress.clone());
    let build = describe(args)?
        .observe(move |event| shared.lock().unwrap_or_else(PoisonError::into_inner).take(event));
    let mut signals = Signals::catch(false)?;
    // Dropping the build removes its temporary files, which dying of the signal would not.
    let built = tokio::select! {
        built = client.build(build) => built,
        status = signals.ending() => return Ok(status),
    };
    let mut progress = progress.lock().unwrap_or_else(PoisonError::into_inner);
    progress.finish(built.is_err());
    match (built, format.json) {
        (Ok(image), true) => print::json(&image)?,
        (Ok(image), false) => print::data(&format!("{}\n", image.id))?,
        (Err(error), _) => {
            let status = print::error(&error);
            progress.explain_failure();
            return Ok(status);
        }
    }
    Ok(0)
}

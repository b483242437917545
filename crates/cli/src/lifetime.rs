//! The flags for timeouts, and `extend`.

use std::time::Duration;

use clap::Args;
use pinfold::units::{format_duration, now_ms, parse_duration};
use pinfold::{Client, OnTimeout, Result, Spec};
use serde_json::json;

use crate::args::{Format, Target, explained};
use crate::print;

#[derive(Args)]
#[command(next_help_heading = "Lifetime")]
pub(crate) struct LifetimeArgs {
    /// Time out this long after it starts, busy or not
    #[arg(long, value_name = "DURATION", value_parser = explained(parse_duration))]
    ttl: Option<Duration>,
    /// Time out after this long with no command, connection or CPU use; or `never`
    /// [default for `create`: 15m]
    #[arg(long, value_name = "DURATION", value_parser = explained(parse_idle))]
    pub(crate) idle: Option<Duration>,
    /// What a timeout does; only `destroy` loses files [default: stop]
    #[arg(long, value_name = "stop|pause|destroy", value_parser = explained(str::parse::<OnTimeout>))]
    on_timeout: Option<OnTimeout>,
}

pub(crate) fn parse_idle(text: &str) -> Result<Duration> {
    match ["never", "off", "none"].iter().any(|word| word.eq_ignore_ascii_case(text.trim())) {
        true => Ok(Duration::ZERO),
        false => parse_duration(text),
    }
}

impl LifetimeArgs {
    pub(crate) fn apply(&self, spec: Spec) -> Spec {
        let spec = self.ttl.into_iter().fold(spec, Spec::ttl);
        self.idle.into_iter().fold(spec, Spec::idle).on_timeout(self.on_timeout.unwrap_or_default())
    }
}

#[derive(Args)]
#[command(after_help = "Example:\n  pinfold extend dev 2h")]
pub(crate) struct ExtendArgs {
    #[command(flatten)]
    target: Target,
    /// What to add to its time to live; it does not count as idle for this long either
    #[arg(value_parser = explained(parse_duration))]
    duration: Duration,
    #[command(flatten)]
    format: Format,
}

/// The time until a deadline, to the nearest second.
pub(crate) fn left(deadline_ms: u64) -> String {
    format_duration(Duration::from_secs(
        deadline_ms.saturating_sub(now_ms()).saturating_add(500) / 1000,
    ))
}

pub(crate) async fn extend(client: &Client, args: ExtendArgs) -> Result<()> {
    let sandbox = client.get(&args.target.sandbox).await?;
    let care = sandbox.extend(args.duration).await?;
    if let Some(reason) = &care.timed_out {
        print::note(&format!("it has already timed out, as {reason}; start or resume it"));
    }
    match args.format.json {
        true => print::json(&json!({ "deadline_ms": care.deadline_ms })),
        false => Ok(()),
    }
}

//! The network flags, and `net`, `secret` and `audit`.

use std::path::Path;
use std::time::Duration;

use clap::Args;
use pinfold::units::format_duration;
use pinfold::{
    Amendment, Client, Context, Decision, Egress, Error, Network, Result, Rule, Sandbox, Secret,
};

use crate::args::{Format, Target, explained};
use crate::print;

/// How many different denials are shown after a failure.
const SHOWN: usize = 5;

#[derive(Args)]
pub(crate) struct RuleArgs {
    /// Let it reach a name, `*.NAME`, an address or a CIDR range; may be repeated
    #[arg(long, value_name = "HOST[:PORT]", value_delimiter = ',', value_parser = explained(str::parse::<Rule>))]
    allow: Vec<Rule>,
    /// Keep it from these, whatever allowed them
    #[arg(long, value_name = "HOST[:PORT]", value_delimiter = ',', value_parser = explained(str::parse::<Rule>))]
    deny: Vec<Rule>,
}

#[derive(Args)]
#[command(next_help_heading = "Network")]
pub(crate) struct NetworkArgs {
    /// What it can reach, before any rule [default: none]
    #[arg(long, value_name = "none|public", value_parser = explained(str::parse::<Network>))]
    net: Option<Network>,
    #[command(flatten)]
    rules: RuleArgs,
    /// Let it use your variable ENV in requests to HOST, which is allowed; it sees only a placeholder
    // Read later, since clap's errors would quote a value that was typed here by mistake.
    #[arg(long, value_name = "ENV@HOST")]
    secret: Vec<String>,
}

impl NetworkArgs {
    pub(crate) fn read(self) -> Result<(Egress, Vec<Secret>)> {
        let secret = |text: &String| {
            let (variable, host) = text.rsplit_once('@').ok_or_else(|| {
                Error::invalid("a secret needs its host")
                    .with_hint("write `--secret ENV@HOST`, as in `GITHUB_TOKEN@api.github.com`")
            })?;
            Secret::new(variable, host, value_of(variable)?)
        };
        let secrets = self.secret.iter().map(secret).collect::<Result<_>>()?;
        let RuleArgs { allow, deny } = self.rules;
        Ok((Egress { network: self.net.unwrap_or_default(), allow, deny }, secrets))
    }
}

fn value_of(variable: &str) -> Result<String> {
    let by_name =
        "name the variable that holds it, without a `$`; other users can read a command line";
    let is_name = |text: &str| text.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
    match std::env::var(variable) {
        Ok(value) => Ok(value),
        Err(_)
            if is_name(variable) && variable == variable.to_uppercase() && variable.len() < 32 =>
        {
            Err(Error::invalid(format!("the secret `{variable}` is not set, or is not text"))
                .with_hint(format!("`export {variable}=...` first")))
        }
        // This may well be the value itself.
        Err(_) => Err(Error::invalid("a secret's variable is not set").with_hint(by_name)),
    }
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  pinfold net dev                                  show its policy
  pinfold net dev --allow pypi.org --allow files.pythonhosted.org
  pinfold net dev --net none                       cut it off

A change lasts, and ends the connections that it no longer allows.")]
pub(crate) struct NetArgs {
    #[command(flatten)]
    target: Target,
    /// Set the mode; `none` also drops every allow rule
    #[arg(long, value_name = "none|public", value_parser = explained(str::parse::<Network>))]
    net: Option<Network>,
    #[command(flatten)]
    rules: RuleArgs,
    /// Drop an allow or deny rule
    #[arg(long, value_name = "HOST[:PORT]", value_delimiter = ',', value_parser = explained(str::parse::<Rule>))]
    remove: Vec<Rule>,
    #[command(flatten)]
    format: Format,
}

pub(crate) fn policy_rows(egress: &Egress) -> impl Iterator<Item = (&'static str, String)> {
    let allow = egress.allow.iter().map(|rule| ("allow", rule.to_string()));
    let deny = egress.deny.iter().map(|rule| ("deny", rule.to_string()));
    [("network", egress.network.to_string())].into_iter().chain(allow).chain(deny)
}

pub(crate) async fn net(client: &Client, args: NetArgs) -> Result<()> {
    let (sandbox, RuleArgs { allow, deny }) = (client.get(&args.target.sandbox).await?, args.rules);
    let amendment = Amendment { network: args.net, remove: args.remove, allow, deny };
    if amendment != Amendment::default() {
        sandbox.amend_network(amendment).await?;
    }
    let egress = sandbox.inspect().await?.spec.egress();
    match args.format.json {
        true => print::json(&egress),
        false => print::table(policy_rows(&egress).map(|(key, value)| [key.into(), value])),
    }
}

#[derive(Args)]
#[command(after_help = "Example:\n  GITHUB_TOKEN=$(gh auth token) pinfold secret dev GITHUB_TOKEN")]
pub(crate) struct SecretArgs {
    #[command(flatten)]
    target: Target,
    /// Your variables, named as they were in `--secret`
    #[arg(value_name = "ENV", required = true)]
    variables: Vec<String>,
}

pub(crate) async fn secret(client: &Client, args: SecretArgs) -> Result<()> {
    let values = args.variables.into_iter().map(|name| value_of(&name).map(|value| (name, value)));
    let values: Vec<_> = values.collect::<Result<_>>()?;
    client.get(&args.target.sandbox).await?.give_secrets(values).await
}

#[derive(Args)]
pub(crate) struct AuditArgs {
    #[command(flatten)]
    target: Target,
    /// Show only what was denied
    #[arg(long)]
    denied: bool,
    /// Show only this much of the past
    #[arg(long, value_name = "DURATION", value_parser = explained(pinfold::units::parse_duration))]
    since: Option<Duration>,
    #[command(flatten)]
    format: Format,
}

pub(crate) async fn audit(client: &Client, args: AuditArgs) -> Result<()> {
    let now_ms = pinfold::units::now_ms();
    let since_ms = args.since.map_or(0, |it| u128::from(now_ms).saturating_sub(it.as_millis()));
    let mut decisions = client.get(&args.target.sandbox).await?.audit(since_ms as u64).await?;
    let dropped =
        decisions.last().map_or(0, |last| last.number.saturating_sub(decisions.len() as u64));
    if dropped > 0 && args.since.is_none() {
        print::note(&format!("{dropped} decisions are no longer in the log"));
    }
    decisions.retain(|decision| !(args.denied && decision.allowed));
    if args.format.json {
        return print::json(&decisions);
    }
    let rows = decisions.into_iter().map(|it| {
        let age = format_duration(Duration::from_millis(now_ms.saturating_sub(it.time_ms)));
        let (result, destination) =
            (if it.allowed { "allowed" } else { "denied" }, it.destination());
        let reason =
            it.failure.iter().fold(it.reason, |reason, why| format!("{reason}, but {why}"));
        [age, result.into(), it.action.name().into(), destination, reason]
    });
    let head = ["AGE", "RESULT", "ACTION", "DESTINATION", "REASON"].map(String::from);
    print::table([head].into_iter().chain(rows))
}

/// A file for the decisions of sandboxes that will be gone, as lines of JSON.
pub(crate) struct AuditFile(std::fs::File);

impl AuditFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let file = std::fs::File::options().create(true).append(true).open(path);
        file.map(Self).with_context(|| format!("cannot write `{}`", path.display()))
    }

    pub(crate) fn append(&self, decisions: &[Decision]) -> Result<()> {
        let lines = decisions.iter().map(|it| serde_json::to_string(it).map(|line| line + "\n"));
        let lines = lines.collect::<Result<String, _>>().context("cannot write JSON")?;
        std::io::Write::write_all(&mut &self.0, lines.as_bytes())
            .context("cannot write the audit log")
    }
}

/// How the user would give a sandbox more network.
#[derive(Clone, Copy)]
pub(crate) enum Remedy<'a> {
    /// By repeating the command with more flags.
    Flags,
    /// With `pinfold net`, for the sandbox that goes by this name.
    Net(&'a str),
}

impl Remedy<'_> {
    fn with(self, flags: &str) -> String {
        match self {
            Self::Flags => format!("add `{flags}`"),
            Self::Net(sandbox) => format!("run `pinfold net {sandbox} {flags}`"),
        }
    }

    pub(crate) fn note_no_network(self) {
        let remedy = self.with("--allow HOST");
        print::note(&format!(
            "the command tried to reach a network, and its sandbox has none\n\
             {remedy}, or use `--net public` for the whole internet"
        ));
    }

    /// Tells what the gateway stopped or could not reach, since the command saw only a reset.
    pub(crate) fn note_denials(self, decisions: &[Decision]) {
        let (mut lines, mut flags) = (Vec::new(), Vec::new());
        for decision in decisions {
            let line = match &decision.failure {
                Some(failure) => format!("cannot reach {}: {failure}", decision.destination()),
                None if decision.allowed => continue,
                None => format!("denied {}: {}", decision.destination(), decision.reason),
            };
            if lines.len() < SHOWN && !lines.contains(&line) {
                lines.push(line);
                flags.extend(decision.flag.clone().filter(|flag| !flags.contains(flag)));
            }
        }
        if !flags.is_empty() {
            lines.push(format!("if you trust that, {}", self.with(&flags.join(" "))));
        }
        if !lines.is_empty() {
            print::note(&lines.join("\n"));
        }
    }

    /// Says what the network had to do with the failure of a command that began at `since_ms`.
    pub(crate) async fn explain(self, sandbox: &Sandbox, since_ms: u64) {
        match sandbox.audit(since_ms).await.unwrap_or_default().as_slice() {
            [] if sandbox.missed_a_network().await == Ok(true) => self.note_no_network(),
            decisions => self.note_denials(decisions),
        }
    }
}

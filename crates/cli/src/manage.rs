//! The commands that create, describe and remove sandboxes.

use clap::Args;
use pinfold::units::{format_duration, format_size, now_ms};
use pinfold::{
    Care, Check, Client, Context, Digest, Filter, Limit, Opening, Outcome, Result, Root, Sandbox,
    SandboxInfo, Spec, State, Verdict,
};
use serde_json::{Value, json};

use crate::args::{CreateArgs, Format, explained};
use crate::{lifetime, network, print, settings};

pub(crate) async fn create(client: &Client, args: CreateArgs) -> Result<()> {
    let idle = settings::idle(args.spec.lifetime.idle)?;
    let spec = settings::spec(args.spec, args.environment)?.detached();
    let mut spec = idle.into_iter().fold(spec, Spec::idle);
    spec.id = args.id;
    let sandbox = client.create(spec).await?;
    match args.format.json {
        true => inspect(&sandbox, args.format).await,
        false => print::data(&format!("{}\n", sandbox.id())),
    }
}

/// One failure does not spare the rest.
pub(crate) async fn remove(client: &Client, references: &[String]) -> Result<u8> {
    let mut status = 0;
    for reference in references {
        let removed = match client.find(reference).await {
            Ok(Some(sandbox)) => sandbox.destroy().await,
            found => found.map(|_| print::note(&format!("there is no sandbox `{reference}`"))),
        };
        status = removed.map_or_else(|error| print::error(&error), |()| status);
    }
    Ok(status)
}

pub(crate) fn age(created_ms: u64) -> String {
    match (now_ms() / 1000).saturating_sub(created_ms / 1000) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

fn root_name(root: &Root) -> String {
    match root {
        Root::Directory(path) => path.display().to_string(),
        Root::Image(name) | Root::Snapshot(name) => {
            name.parse().map_or_else(|_| name.clone(), |id: Digest| id.short().into())
        }
        _ => "host".into(),
    }
}

#[derive(Args)]
pub(crate) struct ListArgs {
    /// Print only ids
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    /// Show only those with this label, of any value if none is given; all must match
    #[arg(long, value_name = "K[=V]")]
    label: Vec<String>,
    /// Show only those in one of these states
    #[arg(long, value_delimiter = ',', value_parser = explained(str::parse::<State>))]
    state: Vec<State>,
    /// Show only this provider's
    #[arg(long, value_name = "NAME")]
    provider: Option<String>,
    #[command(flatten)]
    format: Format,
}

pub(crate) async fn list(client: &Client, args: ListArgs) -> Result<()> {
    let ListArgs { quiet, label, state, provider, format } = args;
    let mut filter = Filter::default();
    for label in label {
        let (key, value) =
            label.split_once('=').map_or((&*label, None), |(key, it)| (key, Some(it)));
        filter.labels.push((key.into(), value.map(Into::into)));
    }
    (filter.states, filter.provider) = (state, provider);
    let sandboxes = client.list_where(&filter).await?;
    if format.json {
        return print::json(&sandboxes);
    }
    if quiet {
        return print::table(sandboxes.iter().map(|info| [info.id.to_string()]));
    }
    let rows = sandboxes.into_iter().map(|info| {
        let (name, root) = (info.name.unwrap_or_else(|| "-".into()), root_name(&info.spec.root));
        [
            info.id.to_string(),
            name,
            info.provider,
            info.state.to_string(),
            age(info.created_ms),
            root,
            Vec::from_iter(info.spec.labels.iter().map(|(key, it)| format!("{key}={it}")))
                .join(","),
        ]
    });
    print::table(
        [["ID", "NAME", "PROVIDER", "STATE", "AGE", "IMAGE", "LABELS"].map(String::from)]
            .into_iter()
            .chain(rows),
    )
}

pub(crate) async fn commands(sandbox: &Sandbox, format: Format) -> Result<()> {
    let commands = sandbox.commands().await?;
    let rows = commands.iter().map(|info| {
        let outcome = info.exit.as_ref().map(|exit| &exit.outcome);
        (info, outcome.map_or("running", Outcome::name), outcome.map(Outcome::exit_status))
    });
    if format.json {
        let object = |(info, state, status): (&pinfold::CommandInfo, _, _)| json!({ "id": info.id, "state": state, "exit_status": status, "output_bytes": info.written, "command": info.summary });
        return print::json(&rows.map(object).collect::<Vec<_>>());
    }
    let rows = rows.map(|(info, state, status)| {
        let state = status.map_or(state.into(), |status| format!("{state} ({status})"));
        [info.id.to_string(), state, format_size(info.written), info.summary.clone()]
    });
    print::table([["ID", "STATE", "OUTPUT", "COMMAND"].map(String::from)].into_iter().chain(rows))
}

pub(crate) async fn inspect(sandbox: &Sandbox, format: Format) -> Result<()> {
    fn limit<T>(limit: Option<Limit<T>>, show: impl Fn(T) -> String) -> Option<String> {
        limit.map(|limit| format!("{} ({})", show(limit.value), limit.enforcement))
    }
    let (info, care) = (sandbox.inspect().await?, sandbox.care().await?);
    if format.json {
        return print::json(&to_json(&info, &care)?);
    }
    let (egress, idle) = (info.spec.egress(), info.spec.idle_limit());
    let (spec, limits) = (info.spec, info.limits);
    let has_limit = idle.is_some() || care.deadline_ms.is_some();
    let mut rows = vec![
        ("id", Some(info.id.to_string())),
        ("name", info.name),
        ("state", Some(info.state.to_string())),
        ("provider", Some(info.provider)),
        (
            "isolation",
            Some(format!(
                "{}{}",
                info.isolation,
                if spec.emulate { " (an emulated machine)" } else { "" }
            )),
        ),
        ("lifetime", Some(spec.lifetime.to_string())),
        ("age", Some(age(info.created_ms))),
        ("time left", care.deadline_ms.map(lifetime::left)),
        ("idle limit", idle.map(format_duration)),
        ("on timeout", has_limit.then(|| spec.on_timeout.to_string())),
        ("timed out", care.timed_out),
        ("image", Some(root_name(&spec.root))),
        ("image id", spec.origin.image.map(|id| id.to_string())),
        ("user", spec.user),
        ("workdir", spec.workdir.map(|dir| dir.display().to_string())),
        ("cpus", limit(limits.cpus, |cpus| cpus.to_string())),
        ("memory", limit(limits.memory, format_size)),
        ("pids", limit(limits.pids, |pids| pids.to_string())),
        ("disk", limit(limits.disk, format_size)),
        ("disk reserve", limit(limits.disk_reserve, format_size)),
    ];
    rows.extend(spec.mounts.iter().map(|it| {
        ("mount", Some(format!("{}:{}:{}", it.host.display(), it.guest.display(), it.mode)))
    }));
    rows.extend(spec.volumes.iter().map(|it| {
        let mode = if it.read_only { ":ro" } else { "" };
        ("volume", Some(format!("{}:{}{mode}", it.name, it.guest.display())))
    }));
    rows.extend(network::policy_rows(&egress).map(|(key, value)| (key, Some(value))));
    rows.extend(spec.secrets.iter().map(|it| {
        let is_missing = care.missing_secrets.contains(&it.variable);
        ("secret", Some(format!("{it}{}", if is_missing { " (must be given again)" } else { "" })))
    }));
    rows.extend(
        care.ports.iter().map(|it| ("port", Some(format!("{} at {}", it.port, it.address)))),
    );
    rows.push(("fault", care.fault.map(|fault| format!("{fault:#}"))));
    rows.extend(spec.env.keys().map(|key| ("env", Some(key.clone()))));
    rows.extend(spec.labels.iter().map(|(key, value)| ("label", Some(format!("{key}={value}")))));
    print::table(rows.into_iter().filter_map(|(key, value)| Some([key.into(), value?])))
}

/// Without the ports' tokens, since this is what people paste into a report.
fn to_json(info: &SandboxInfo, care: &Care) -> Result<Value> {
    let Care { deadline_ms, timed_out, missing_secrets, ports, fault, .. } = care;
    let port =
        |it: &Opening| json!({ "port": it.port, "access": it.access, "address": it.address });
    let mut object = serde_json::to_value(info).context("cannot write JSON")?;
    object["idle_ms"] = json!(info.spec.idle_limit().map(|limit| limit.as_millis() as u64));
    object["deadline_ms"] = json!(deadline_ms);
    object["timed_out"] = json!(timed_out);
    object["missing_secrets"] = json!(missing_secrets);
    object["ports"] = ports.iter().map(port).collect();
    object["fault"] = json!(fault);
    Ok(object)
}

pub(crate) async fn stats(sandbox: &Sandbox, format: Format) -> Result<()> {
    let stats = sandbox.stats().await?;
    if format.json {
        return print::json(&stats);
    }
    print::table([
        ["cpu".into(), format!("{:.2} s", stats.cpu_ms as f64 / 1000.0)],
        ["memory".into(), format_size(stats.memory_bytes)],
        ["pids".into(), stats.pids.to_string()],
    ])
}

/// Returns 1 if the provider that is named, or else the default one, cannot run sandboxes at all.
pub(crate) async fn doctor(
    client: &Client,
    provider: Option<String>,
    format: Format,
) -> Result<u8> {
    let mut reports = Vec::new();
    for name in provider.as_deref().map_or_else(|| client.providers().collect(), |name| vec![name])
    {
        reports.push((name, client.check(name).await?));
    }
    if format.json {
        print::json(
            &reports
                .iter()
                .map(|(name, checks)| json!({ "provider": name, "checks": checks }))
                .collect::<Vec<_>>(),
        )?;
    }
    for (provider, checks) in reports.iter().filter(|_| !format.json) {
        print::data(&format!("{provider}\n"))?;
        for Check { name, verdict, detail, fix } in checks {
            let fix = fix.as_ref().map_or(String::new(), |fix| {
                format!("{:26}fix: {}\n", "", print::indented(fix, 31))
            });
            print::data(&format!(
                "  {verdict:9} {name:13} {}\n{fix}",
                print::indented(detail, 26)
            ))?;
        }
    }
    Ok(reports
        .iter()
        .take(1)
        .flat_map(|(_, checks)| checks)
        .any(|check| check.verdict == Verdict::Failed)
        .into())
}

//! The commands that create, describe and remove sandboxes.

use std::time::UNIX_EPOCH;

use pinfold::units::format_size;
use pinfold::{Check, Client, Digest, Limit, Outcome, Result, Root, Sandbox, Verdict};
use serde_json::json;

use crate::args::{CreateArgs, Format};
use crate::{print, settings};

pub(crate) async fn create(client: &Client, args: CreateArgs) -> Result<()> {
    let mut spec = settings::spec(args.spec, args.environment)?.detached();
    spec.id = args.id;
    let sandbox = client.create(spec).await?;
    match args.format.json {
        true => print::json(&sandbox.inspect().await?),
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
    match UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().saturating_sub(created_ms / 1000) {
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

pub(crate) async fn list(client: &Client, quiet: bool, format: Format) -> Result<()> {
    let sandboxes = client.list().await?;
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
        ]
    });
    print::table(
        [["ID", "NAME", "PROVIDER", "STATE", "AGE", "IMAGE"].map(String::from)]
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
    let info = sandbox.inspect().await?;
    if format.json {
        return print::json(&info);
    }
    let (spec, limits) = (info.spec, info.limits);
    let mut rows = vec![
        ("id", Some(info.id.to_string())),
        ("name", info.name),
        ("state", Some(info.state.to_string())),
        ("provider", Some(info.provider)),
        ("isolation", Some(info.isolation.to_string())),
        ("lifetime", Some(spec.lifetime.to_string())),
        ("age", Some(age(info.created_ms))),
        ("image", Some(root_name(&spec.root))),
        ("image id", spec.origin.image.map(|id| id.to_string())),
        ("user", spec.user),
        ("workdir", spec.workdir.map(|dir| dir.display().to_string())),
        ("network", Some(spec.network.to_string())),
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
    rows.extend(spec.env.keys().map(|key| ("env", Some(key.clone()))));
    rows.extend(spec.labels.iter().map(|(key, value)| ("label", Some(format!("{key}={value}")))));
    print::table(rows.into_iter().filter_map(|(key, value)| Some([key.into(), value?])))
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

/// Returns 1 if a provider cannot run sandboxes at all.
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
        .flat_map(|(_, checks)| checks)
        .any(|check| check.verdict == Verdict::Failed)
        .into())
}

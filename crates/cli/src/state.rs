//! `snapshot`, `fork`, `volume` and `prune`.

use clap::{Args, Subcommand};
use pinfold::units::format_size;
use pinfold::{Client, Prune, Result, VolumeName};

use crate::args::{Format, Target};
use crate::manage::age;
use crate::print;

#[derive(Args)]
pub(crate) struct SnapshotArgs {
    #[command(flatten)]
    target: Target,
    /// The snapshot's name, written like an image's
    #[arg(long)]
    name: String,
    /// Leave its processes out
    #[arg(long)]
    files_only: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Args)]
pub(crate) struct ForkArgs {
    #[command(flatten)]
    target: Target,
    /// How many to make
    #[arg(long, value_name = "N", default_value_t = 1)]
    count: usize,
    /// Start them with no processes
    #[arg(long)]
    files_only: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Subcommand)]
pub(crate) enum VolumeAction {
    /// Make an empty volume, and print its name; one that exists is no error
    Create {
        /// Its name
        name: VolumeName,
        /// What keeps it [default: native]
        #[arg(long, value_name = "NAME")]
        provider: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// List volumes
    Ls {
        /// Print only names
        #[arg(short, long, conflicts_with = "json")]
        quiet: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Remove volumes that no sandbox has, with their files
    Rm {
        /// Their names; one that does not exist is no error
        #[arg(value_name = "NAME", required = true)]
        names: Vec<VolumeName>,
    },
}

#[derive(Args)]
pub(crate) struct PruneArgs {
    /// Also remove the pulled images that no sandbox uses
    #[arg(long)]
    pulled: bool,
    /// Also remove every image and snapshot that no sandbox uses, even those with no other copy
    #[arg(long)]
    all: bool,
    /// Only report what would go
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    format: Format,
}

pub(crate) async fn snapshot(client: &Client, args: SnapshotArgs) -> Result<()> {
    let sandbox = client.get(&args.target.sandbox).await?;
    let old = client.images().inspect(&args.name).await.ok();
    let info = match args.files_only {
        true => sandbox.snapshot_files(&args.name).await?,
        false => sandbox.snapshot(&args.name).await?,
    };
    if info.tied_to_host {
        print::note(
            "this snapshot holds only changes to the `host` image, so it is tied to this machine",
        );
    }
    if let Some(old) = old.filter(|old| old.source == info.source && old.id != info.id) {
        print::note(&format!("the snapshot that had this name stays, as {}", old.id.short()));
    }
    match args.format.json {
        true => print::json(&info),
        false => print::data(&format!("{}\n", info.id)),
    }
}

pub(crate) async fn fork(client: &Client, args: ForkArgs) -> Result<()> {
    let parent = client.get(&args.target.sandbox).await?;
    let children = match args.files_only {
        true => parent.fork_files(args.count).await?,
        false => parent.fork(args.count).await?,
    };
    if !args.format.json {
        return print::table(children.iter().map(|child| [child.id().to_string()]));
    }
    let mut infos = Vec::new();
    for child in children {
        infos.push(child.inspect().await?);
    }
    print::json(&infos)
}

/// Returns the exit status.
pub(crate) async fn volume(client: &Client, action: VolumeAction) -> Result<u8> {
    let mut status = 0;
    match action {
        VolumeAction::Create { name, provider, format } => {
            client.create_volume(&name, provider.as_deref()).await?;
            match format.json {
                true => print::json(&serde_json::json!({ "name": name }))?,
                false => print::data(&format!("{name}\n"))?,
            }
        }
        VolumeAction::Ls { quiet, format } => list_volumes(client, quiet, format).await?,
        VolumeAction::Rm { names } => {
            for name in names {
                match client.remove_volume(&name).await {
                    Ok(true) => {}
                    Ok(false) => print::note(&format!("there is no volume `{name}`")),
                    Err(error) => status = print::error(&error),
                }
            }
        }
    }
    Ok(status)
}

async fn list_volumes(client: &Client, quiet: bool, format: Format) -> Result<()> {
    let volumes = client.volumes().await?;
    if format.json {
        return print::json(&volumes);
    }
    if quiet {
        return print::table(volumes.iter().map(|volume| [volume.name.to_string()]));
    }
    let rows = volumes.into_iter().map(|volume| {
        let (size, users) = (format_size(volume.size), volume.used_by.len().to_string());
        [volume.name.to_string(), volume.provider, size, age(volume.created_ms), users]
    });
    print::table(
        [["NAME", "PROVIDER", "SIZE", "AGE", "SANDBOXES"].map(String::from)]
            .into_iter()
            .chain(rows),
    )
}

pub(crate) async fn prune(client: &Client, args: PruneArgs) -> Result<()> {
    let PruneArgs { pulled, all, dry_run, format } = args;
    let pruned = client.prune(Prune { pulled, all, dry_run }).await?;
    if format.json {
        let mut report = serde_json::json!(pruned);
        report["freed"] = pruned.freed().into();
        return print::json(&report);
    }
    let images = pruned.images.iter().map(|name| ["image".into(), name.clone()]);
    let sizes = [
        ("stored layers", pruned.stored),
        ("unpacked layers", pruned.unpacked),
        ("cache mounts", pruned.cache_mounts),
        (if dry_run { "would free" } else { "freed" }, pruned.freed()),
        ("remaining", pruned.remaining),
    ];
    let steps = [["build steps".into(), pruned.build_steps.to_string()]];
    print::table(
        images.chain(steps).chain(sizes.map(|(what, size)| [what.into(), format_size(size)])),
    )
}

//! `image`: getting images in and out of the store, and naming them.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand, ValueHint};
use pinfold::units::format_size;
use pinfold::{Context, Error, ErrorKind, ImageInfo, Images, Mirror, Result};

use crate::args::Format;
use crate::manage::age;
use crate::{print, settings};

#[derive(Subcommand)]
pub(crate) enum ImageAction {
    /// Fetch an image from its registry, and print its id
    Pull {
        /// Its name: [REGISTRY/]NAME[:TAG][@DIGEST]
        #[arg(value_name = "REF")]
        name: String,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        registries: RegistryArgs,
        /// Try this mirror first; it is of Docker Hub unless a registry is named
        #[arg(long, value_name = "[REGISTRY=]URL")]
        mirror: Vec<String>,
    },
    /// Send an image or snapshot to a registry, and print its digest there
    Push {
        /// Its name or id
        #[arg(value_name = "REF")]
        name: String,
        /// Its name in the registry [default: REF]
        #[arg(value_name = "DEST")]
        destination: Option<String>,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        registries: RegistryArgs,
    },
    /// Take in the images of a Docker or OCI archive, and print their names
    Load {
        /// An archive, which may be compressed; an OCI layout's directory; or - for standard input
        #[arg(value_name = "FILE", value_hint = ValueHint::AnyPath)]
        path: PathBuf,
        /// Give its one image this name, in place of those in the archive
        #[arg(short, long, value_name = "REF")]
        tag: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Write an image or snapshot as an OCI archive that Docker loads too
    Save {
        /// Its name or id
        #[arg(value_name = "REF")]
        name: String,
        /// The archive, or - for standard output
        #[arg(value_name = "FILE", value_hint = ValueHint::FilePath)]
        path: PathBuf,
    },
    /// Give an image or snapshot another name as well
    Tag {
        /// Its name or id
        #[arg(value_name = "REF")]
        name: String,
        /// The other name
        new: String,
    },
    /// List images and snapshots
    Ls {
        /// Print only names, or the id of one that has none
        #[arg(short, long, conflicts_with = "json")]
        quiet: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Remove images and snapshots; sandboxes that were made from them keep working
    Rm {
        /// Names, or ids to remove all of their names; one that does not exist is no error
        #[arg(value_name = "REF", required = true)]
        names: Vec<String>,
    },
}

#[derive(Args, Default)]
pub(crate) struct RegistryArgs {
    /// Let this registry use plain HTTP, or any certificate
    #[arg(long, value_name = "HOST[:PORT]")]
    pub(crate) insecure_registry: Vec<String>,
    /// Trust the authorities in this PEM file, besides the system's
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub(crate) ca_file: Option<PathBuf>,
}

/// Returns the exit status.
pub(crate) async fn perform(action: ImageAction) -> Result<u8> {
    let client = match &action {
        ImageAction::Pull { registries, mirror, .. } => settings::client(registries, mirror),
        ImageAction::Push { registries, .. } => settings::client(registries, &[]),
        _ => settings::client(&RegistryArgs::default(), &[]),
    };
    let images = client?.images();
    match action {
        ImageAction::Pull { name, format, mirror, .. } => {
            mirror.iter().try_for_each(|text| text.parse::<Mirror>()?.check_serves(&name))?;
            let info = images.pull(&name).await?;
            warn_if_tied(&info);
            show(format, &info, [info.id.to_string()])?;
        }
        ImageAction::Push { name, destination, format, .. } => {
            let pushed = images.push(&name, destination.as_deref()).await?;
            images.inspect(&name).await.iter().for_each(warn_if_tied);
            show(format, &pushed, [pushed.digest.to_string()])?;
        }
        ImageAction::Load { path, tag, format } => {
            let infos = match path == Path::new("-") {
                true => images.load_from(piped(io::stdin(), "read from")?, tag.as_deref()).await?,
                false => images.load(path, tag.as_deref()).await?,
            };
            infos.iter().for_each(warn_if_tied);
            show(format, &infos, infos.iter().map(label))?;
        }
        ImageAction::Save { name, path } => {
            match path == Path::new("-") {
                true => images.save_to(&name, piped(io::stdout(), "written to")?).await?,
                false => images.save(&name, path).await?,
            }
            images.inspect(&name).await.iter().for_each(warn_if_tied);
        }
        ImageAction::Tag { name, new } => drop(images.tag(&name, &new).await?),
        ImageAction::Ls { quiet, format } => list(&images, quiet, format).await?,
        ImageAction::Rm { names } => return Ok(remove(&images, &names).await),
    }
    Ok(0)
}

fn show(
    format: Format,
    value: &impl serde::Serialize,
    lines: impl IntoIterator<Item = String>,
) -> Result<()> {
    match format.json {
        true => print::json(value),
        false => print::table(lines.into_iter().map(|line| [line])),
    }
}

fn label(info: &ImageInfo) -> String {
    info.name.clone().unwrap_or_else(|| info.id.to_string())
}

fn warn_if_tied(info: &ImageInfo) {
    if info.tied_to_host {
        print::note(&format!(
            "`{}` holds only changes to the `host` image of the machine that made it",
            label(info)
        ));
    }
}

/// A standard stream without its buffer, which would look for lines.
fn piped(stream: impl AsFd + IsTerminal, verb: &str) -> Result<File> {
    if stream.is_terminal() {
        return Err(Error::invalid(format!("an archive cannot be {verb} a terminal"))
            .with_hint("name a file, or use a pipe"));
    }
    stream.as_fd().try_clone_to_owned().map(File::from).context("cannot use a standard stream")
}

async fn list(images: &Images, quiet: bool, format: Format) -> Result<()> {
    let infos = images.list().await?;
    if format.json || quiet {
        return show(format, &infos, infos.iter().map(label));
    }
    let rows = infos.into_iter().map(|info| {
        let tie = if info.tied_to_host { " (tied to host)" } else { "" };
        [
            info.name.unwrap_or_else(|| "-".into()),
            info.id.short().into(),
            format_size(info.size),
            age(info.created_ms),
            format!("{}{tie}", info.source.name()),
        ]
    });
    print::table(
        [["NAME", "ID", "SIZE", "AGE", "SOURCE"].map(String::from)].into_iter().chain(rows),
    )
}

/// One failure does not spare the rest.
async fn remove(images: &Images, names: &[String]) -> u8 {
    let mut status = 0;
    for name in names {
        match images.remove(name).await {
            Err(error) if error.kind() == ErrorKind::NotFound => print::note(&error.to_string()),
            Err(error) => status = print::error(&error),
            Ok(()) => {}
        }
    }
    status
}

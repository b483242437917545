//! Getting images in and out of the store. Dropping one of these futures stops its work.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pinfold_core::{Context, Digest, Error, ErrorKind, Result};
use pinfold_image::archive::{self, Loaded};
use pinfold_image::{Image, Progress, Reference, Source, Store, Transfer};
use pinfold_tree::{Room, Staged};
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use serde::Serialize;

use crate::bridge::blocking;
use crate::images::wants_host;
use crate::names::{new_name, remote_name};
use crate::{Client, ImageInfo, Images};

pub(crate) type Observer = Arc<dyn Fn(&TransferInfo, Progress<'_>) + Send + Sync>;

/// Which way an image is moving.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From a registry.
    Pull,
    /// To a registry.
    Push,
    /// From an archive.
    Load,
    /// To an archive.
    Save,
}

/// What some [`Progress`] is about.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TransferInfo {
    /// Which way it goes.
    pub direction: Direction,
    /// The image's name or, for a load, the archive's.
    pub subject: String,
}

/// An image that a registry now has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Pushed {
    /// Its name there.
    pub name: String,
    /// Its digest there. That is its id, unless layers had to be gzipped on the way.
    pub digest: Digest,
}

/// A transfer that ends when this is dropped.
struct Watch {
    store: Store,
    transfer: Arc<Transfer>,
}

impl Watch {
    fn new(client: &Client, direction: Direction, subject: impl ToString) -> Self {
        let info = TransferInfo { direction, subject: subject.to_string() };
        let observer = client.observer.clone();
        let transfer = Transfer::new(move |it| observer.iter().for_each(|tell| tell(&info, it)));
        Self { store: client.store.clone(), transfer: Arc::new(transfer) }
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store, &Transfer) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (store, transfer) = (self.store.clone(), self.transfer.clone());
        blocking(move || work(&store, &transfer)).await
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.transfer.end();
    }
}

impl Images {
    /// Fetches what `name` now means in its registry, and gets it ready to start from.
    pub async fn pull(&self, name: &str) -> Result<ImageInfo> {
        Ok(self.download(name).await?.0)
    }

    /// Pulls an image to start from.
    pub(crate) async fn fetch(&self, name: &str) -> Result<Arc<Image>> {
        match self.download(name).await? {
            (info, _) if info.tied_to_host && !info.source.is_made_here() => Err(wants_host(name)),
            (_, image) => Ok(image),
        }
    }

    /// Pulls, and holds on to the image, which a full store could otherwise evict at once.
    async fn download(&self, text: &str) -> Result<(ImageInfo, Arc<Image>)> {
        let (store, registries) = (&self.client.store, self.client.registries.clone());
        let name = remote_name(store, text)?;
        let (watch, wanted) = (Watch::new(&self.client, Direction::Pull, &name), name.clone());
        // After a failure the layers that did arrive stay, for the next attempt.
        let pulled = watch.run(move |store, transfer| registries.pull(store, &wanted, transfer));
        let image = Arc::new(pulled.await?);
        watch.transfer.report(Progress::Unpacking);
        self.prove(image.clone()).await?;
        let old = store.entries_for(text)?.pop();
        let info = self.adopt(image.clone(), Some(name), Source::Pulled).await?;
        if let Some(old) = old.filter(|old| old.image != info.id && old.source != Source::Pulled) {
            watch.transfer.report(Progress::Replaced { id: &old.image, source: old.source });
        }
        Ok((info, image))
    }

    /// Sends an image to the registry in `destination`, or else to the one in its own name.
    pub async fn push(&self, name: &str, destination: Option<&str>) -> Result<Pushed> {
        let image = self.open(name)?;
        let destination = match (destination, self.own_name(name)?) {
            (Some(text), _) => new_name(text)?,
            (None, Some(own)) if own.digest().is_none() => own,
            _ => {
                return Err(Error::invalid(format!("`{name}` does not say where to push it"))
                    .with_hint(format!("`pinfold image push {name} REGISTRY/NAME:TAG`")));
            }
        };
        let (name, registries) = (destination.to_string(), self.client.registries.clone());
        let watch = Watch::new(&self.client, Direction::Push, &name);
        let pushed = watch.run(move |store, transfer| {
            image.verify()?;
            registries.push(store, &image, &destination, transfer)
        });
        Ok(Pushed { digest: pushed.await?, name })
    }

    /// Takes in every image of a Docker or OCI archive, or of an OCI layout's directory. With a
    /// `tag` there must be only one, which gets that name in place of those that it came with.
    pub async fn load(&self, path: impl AsRef<Path>, tag: Option<&str>) -> Result<Vec<ImageInfo>> {
        let path = path.as_ref().to_owned();
        let watch = Watch::new(&self.client, Direction::Load, path.display());
        self.take_in(watch, tag, move |store, it| archive::load_path(store, &path, it)).await
    }

    /// Like [`Images::load`], from a reader that may block.
    pub async fn load_from(
        &self,
        input: impl Read + Send + 'static,
        tag: Option<&str>,
    ) -> Result<Vec<ImageInfo>> {
        let watch = Watch::new(&self.client, Direction::Load, "an archive");
        self.take_in(watch, tag, |store, transfer| archive::load(store, input, transfer)).await
    }

    async fn take_in(
        &self,
        watch: Watch,
        tag: Option<&str>,
        read: impl FnOnce(&Store, &Transfer) -> Result<Vec<Loaded>> + Send + 'static,
    ) -> Result<Vec<ImageInfo>> {
        let tag = tag.map(new_name).transpose()?;
        let admitted = async {
            let found = watch.run(read).await?;
            if tag.is_some() && found.len() > 1 {
                let message = format!("the archive holds {} images", found.len());
                return Err(Error::invalid(message)
                    .with_hint("load it without `--tag`, and then use `pinfold image tag`"));
            }
            for name in found.iter().flat_map(|it| &it.names).filter(|_| tag.is_none()) {
                let hint = "`--tag` gives an archive's one image another name";
                new_name(&name.to_string()).map_err(|error| error.with_hint(hint))?;
            }
            watch.transfer.report(Progress::Unpacking);
            // Nothing is named until all are sound.
            let mut sound = Vec::new();
            for Loaded { names, manifest } in found {
                let image = Arc::new(Image::read(&watch.store, manifest)?);
                self.prove(image.clone()).await?;
                match tag.is_some() || names.is_empty() {
                    true => sound.push((image, tag.clone())),
                    false => sound.extend(names.into_iter().map(|it| (image.clone(), Some(it)))),
                }
            }
            let mut infos = Vec::new();
            for (image, name) in sound {
                infos.push(self.adopt(image, name, Source::Loaded).await?);
            }
            Ok(infos)
        };
        let admitted = admitted.await;
        if admitted.is_err() {
            let _ = self.client.sweep().await;
        }
        admitted.map_err(explain_open_files)
    }

    /// Writes an image as an OCI archive that Docker loads too. What was at `path` stays until
    /// the new file is whole.
    pub async fn save(&self, name: &str, path: impl Into<PathBuf>) -> Result<()> {
        let (image, own, path) = (self.open(name)?, self.own_name(name)?, path.into());
        let watch = Watch::new(&self.client, Direction::Save, name);
        let save = move |store: &Store, transfer: &Transfer| {
            let write =
                |file: &mut File| archive::save(store, &image, own.as_ref(), file, transfer);
            replace(&path, image.size(), write)
                .with_context(|| format!("cannot write `{}`", path.display()))
        };
        watch.run(save).await
    }

    /// Like [`Images::save`], to a writer that may block.
    pub async fn save_to(&self, name: &str, output: impl Write + Send + 'static) -> Result<()> {
        let (image, own) = (self.open(name)?, self.own_name(name)?);
        let watch = Watch::new(&self.client, Direction::Save, name);
        watch.run(move |store, it| archive::save(store, &image, own.as_ref(), output, it)).await
    }

    /// `text` as a name, unless the image was found by its id.
    fn own_name(&self, text: &str) -> Result<Option<Reference>> {
        let (name, entries) = (text.parse().ok(), self.client.store.entries_for(text)?);
        Ok(name.filter(|name| entries.iter().any(|entry| entry.name().as_ref() == Some(name))))
    }
}

/// Names the limit, if a load failed for want of descriptors.
fn explain_open_files(error: Error) -> Error {
    // An error keeps only the text of its cause.
    let is_short = format!("{error:#}").contains(&io::Error::from(Errno::MFILE).to_string());
    let Some(limit) = getrlimit(Resource::Nofile).current.filter(|_| is_short) else {
        return error;
    };
    Error::new(ErrorKind::LimitReached, format!("the load needs more than {limit} open files"))
        .with_cause("it holds one for each image and each large file of the archive")
        .with_hint("raise the limit with `ulimit -n`, or save fewer images to an archive")
}

/// Has `write` make a file of about `size` bytes, which then takes the place of `path`.
fn replace(path: &Path, size: u64, write: impl FnOnce(&mut File) -> Result<()>) -> io::Result<()> {
    let old = path.metadata().ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        // A pipe or a device can only be written to.
        return Ok(write(&mut File::options().write(true).open(path)?)?);
    }
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let (dir, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::IsADirectory)?;
    let dir = File::open(dir)?;
    Room::default().take(&dir, size)?;
    let mut staged = Staged::new(dir.as_fd(), Mode::from_raw_mode(0o666))?;
    old.map(|old| staged.file().set_permissions(old.permissions())).transpose()?;
    write(staged.file())?;
    staged.file().sync_all()?;
    staged.commit(name)
}

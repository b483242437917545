//! Images and snapshots in the local store.

use std::sync::Arc;

use pinfold_core::{Digest, Error, ErrorKind, Result};
use pinfold_image::{Entry, Image, Reference, Source, id_digits};
use serde::Serialize;

use crate::Client;
use crate::bridge::blocking;
use crate::names::{check_not_path, new_name};

/// A client's images and snapshots. Wherever one is named, its id or the first 12 digits do too.
#[derive(Clone)]
pub struct Images {
    pub(crate) client: Client,
}

/// An image or snapshot in the store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ImageInfo {
    /// Its name. A snapshot whose name went to a newer one has none.
    pub name: Option<String>,
    /// The digest of its manifest.
    pub id: Digest,
    /// How it came into the store.
    pub source: Source,
    /// When it did, in milliseconds since the Unix epoch.
    pub created_ms: u64,
    /// The size of its layers as stored, in bytes.
    pub size: u64,
    /// How many layers it has.
    pub layers: usize,
    /// Whether it holds only changes to this machine's `host` image.
    pub tied_to_host: bool,
    /// Its `ENTRYPOINT` followed by its `CMD`.
    pub command: Vec<String>,
}

impl ImageInfo {
    fn new(entry: &Entry, image: &Image) -> Self {
        Self {
            name: entry.name().map(|name| name.to_string()),
            id: image.id().clone(),
            source: entry.source,
            created_ms: entry.created_ms,
            size: image.size(),
            layers: image.manifest.layers.len(),
            tied_to_host: image.is_on_host(),
            command: image.config.config.command(),
        }
    }
}

impl Client {
    /// Its images and snapshots.
    pub fn images(&self) -> Images {
        Images { client: self.clone() }
    }
}

fn missing(name: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no image or snapshot `{name}`"))
        .with_hint("`pinfold image ls` lists them")
}

/// The refusal of an image from elsewhere that would lie over the host's files.
pub(crate) fn wants_host(name: &str) -> Error {
    Error::new(ErrorKind::PermissionDenied, format!("`{name}` asks to see this machine's `/usr`"))
        .with_cause("it lies over the `host` image, and was not made here")
        .with_hint(format!(
            "`--from {name}` on `run` or `create` allows that; a build can start from a snapshot of such a sandbox"
        ))
}

async fn verify(image: Arc<Image>) -> Result<()> {
    blocking(move || image.verify()).await
}

impl Images {
    /// Describes them all, by name.
    pub async fn list(&self) -> Result<Vec<ImageInfo>> {
        let store = self.client.store.clone();
        blocking(move || {
            let mut images = Vec::new();
            for entry in store.entries()?.iter().filter(|it| it.source != Source::BuildCache) {
                match store.image(&entry.image) {
                    // It was removed meanwhile.
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    image => images.push(ImageInfo::new(entry, &image?)),
                }
            }
            images.sort_by(|a, b| (&a.name, a.created_ms).cmp(&(&b.name, b.created_ms)));
            Ok(images)
        })
        .await
    }

    /// Describes one.
    pub async fn inspect(&self, name: &str) -> Result<ImageInfo> {
        let entry = self.client.store.entries_for(name)?.pop().ok_or_else(|| missing(name))?;
        Ok(ImageInfo::new(&entry, &self.client.store.image(&entry.image)?))
    }

    /// Gives an image another name as well.
    pub async fn tag(&self, existing: &str, name: &str) -> Result<ImageInfo> {
        let (name, image) = (new_name(name)?, self.open(existing)?);
        let entries = self.client.store.entries_for(existing)?;
        let has = |source: &Source| {
            entries.iter().any(|it| it.source == *source && it.image == *image.id())
        };
        let source = [Source::Snapshot, Source::Built].into_iter().find(has);
        // An id can lead to an image that was fetched and never admitted.
        verify(image.clone()).await?;
        self.keep(image, Some(name), source.unwrap_or(Source::Tagged)).await
    }

    /// Removes a name, or all those of an id, and frees the layers that nothing else needs.
    /// Sandboxes that were made from the image keep working.
    pub async fn remove(&self, name: &str) -> Result<()> {
        let (store, name) = (self.client.store.clone(), name.to_owned());
        blocking(move || match &store.entries_for(&name)?[..] {
            [] => Err(missing(&name)),
            entries => entries.iter().try_for_each(|entry| store.forget(entry)),
        })
        .await?;
        self.client.sweep().await
    }

    /// Opens an image that is in the store.
    pub(crate) fn open(&self, name: &str) -> Result<Arc<Image>> {
        self.find(name)?.ok_or_else(|| missing(name))
    }

    fn find(&self, name: &str) -> Result<Option<Arc<Image>>> {
        // Only its id can lead to an image whose pull was cut short.
        let is_whole = |image: &Image| {
            !name.starts_with("sha256:") || image.layers().iter().all(|layer| layer.path.exists())
        };
        Ok(self.client.store.find(name)?.filter(is_whole).map(Arc::new))
    }

    /// Opens an image, pulling it if it is not in the store. Only one that was made here may lie
    /// over the `host` image.
    pub(crate) async fn obtain(&self, name: &str) -> Result<Arc<Image>> {
        match self.find(name).or_else(|error| check_not_path(name).and(Err(error)))? {
            Some(image) if image.is_on_host() && !self.is_made_here(name, &image)? => {
                Err(wants_host(name))
            }
            Some(image) => Ok(image),
            None if id_digits(name).is_some() => Err(missing(name)),
            None => self.fetch(name).await,
        }
    }

    fn is_made_here(&self, name: &str, image: &Image) -> Result<bool> {
        let entries = self.client.store.entries_for(name)?;
        Ok(entries.iter().any(|entry| entry.image == *image.id() && entry.source.is_made_here()))
    }

    /// Takes in a new image: proves it sound, and only then names it.
    pub(crate) async fn admit(
        &self,
        image: Arc<Image>,
        name: Option<Reference>,
        source: Source,
    ) -> Result<ImageInfo> {
        self.prove(image.clone()).await?;
        self.adopt(image, name, source).await
    }

    /// Unpacks a new image, and verifies the layers that this did not have to read.
    pub(crate) async fn prove(&self, image: Arc<Image>) -> Result<()> {
        let backend = self.client.backend(None)?;
        if let Some(cache) = backend.provider.layer_cache() {
            cache.unpack(image.id()).await?;
        }
        verify(image).await
    }

    /// Names a new image that is known to be sound.
    pub(crate) async fn adopt(
        &self,
        image: Arc<Image>,
        name: Option<Reference>,
        source: Source,
    ) -> Result<ImageInfo> {
        let info = self.keep(image.clone(), name, source).await?;
        // The image is safe, so a failure here is not the caller's; `prune` would show it.
        let _ = self.client.evict().await;
        Ok(info)
    }

    async fn keep(
        &self,
        image: Arc<Image>,
        name: Option<Reference>,
        source: Source,
    ) -> Result<ImageInfo> {
        let store = self.client.store.clone();
        blocking(move || Ok(ImageInfo::new(&store.keep(name.as_ref(), &image, source)?, &image)))
            .await
    }
}

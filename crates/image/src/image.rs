use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use pinfold_core::{Context, Digest, Error, Result};

use crate::index::check_depth;
use crate::oci::{self, Config, Descriptor, Manifest};
use crate::{Blob, Store, Verified, decompress, digest_of};

/// The most layers that an image may have. Docker stops at 125.
pub const MAX_LAYERS: usize = 128;

/// An image in the store. While this exists, nothing of it is pruned.
#[derive(Debug)]
pub struct Image {
    store: Store,
    blob: Blob,
    /// Its manifest.
    pub manifest: Manifest,
    /// Its configuration.
    pub config: Config,
}

/// One layer of an [`Image`].
#[derive(Clone, Debug)]
pub struct Layer {
    /// Its blob.
    pub blob: Descriptor,
    /// The digest of its tar archive, uncompressed.
    pub diff_id: Digest,
    /// What identifies it together with all the layers below it.
    pub chain_id: Digest,
    /// Its blob's file.
    pub path: PathBuf,
}

/// The chain id of each layer, from the bottom.
pub(crate) fn chain_ids(diff_ids: &[Digest]) -> impl Iterator<Item = Digest> {
    diff_ids.iter().scan(None, |below: &mut Option<Digest>, diff_id| {
        let chained = below.as_ref().map(|below| digest_of(format!("{below} {diff_id}")));
        Some(below.insert(chained.unwrap_or_else(|| diff_id.clone())).clone())
    })
}

impl Image {
    /// The label of an image that holds only changes to the `host` image.
    pub const ON_HOST: &str = "pinfold.on-host";

    /// Reads and checks the image whose manifest is `blob`. Its layers need not be there yet.
    pub fn read(store: &Store, blob: Blob) -> Result<Self> {
        let manifest: Manifest = oci::parse("manifest", &store.document(blob.digest())?)?;
        let config: Config =
            oci::parse("configuration", &store.document(&manifest.config.digest)?)?;
        let (layers, listed) = (manifest.layers.len(), config.rootfs.diff_ids.len());
        check_depth(layers)?;
        if layers != listed {
            return Err(Error::invalid("this is not a usable image").with_cause(format!(
                "it has {layers} layers, and its configuration lists {listed}"
            )));
        }
        Ok(Self { store: store.clone(), blob, manifest, config })
    }

    /// The digest of its manifest.
    pub fn id(&self) -> &Digest {
        self.blob.digest()
    }

    /// Its manifest's blob.
    pub fn blob(&self) -> &Blob {
        &self.blob
    }

    pub(crate) fn into_blob(self) -> Blob {
        self.blob
    }

    /// The size of its layers as stored, in bytes.
    pub fn size(&self) -> u64 {
        self.manifest.layers.iter().fold(0, |sum, layer| layer.size.saturating_add(sum))
    }

    /// Whether it holds only changes to the `host` image, and so is tied to the machine that made it.
    pub fn is_on_host(&self) -> bool {
        self.config.config.labels.contains_key(Self::ON_HOST)
    }

    /// Its layers, from the bottom.
    pub fn layers(&self) -> Vec<Layer> {
        let diff_ids = &self.config.rootfs.diff_ids;
        let layers = self.manifest.layers.iter().zip(diff_ids).zip(chain_ids(diff_ids));
        let layer = |((blob, diff_id), chain_id): ((&Descriptor, &Digest), Digest)| Layer {
            path: self.store.blob_path(&blob.digest),
            blob: blob.clone(),
            diff_id: diff_id.clone(),
            chain_id,
        };
        layers.map(layer).collect()
    }
}

impl Layer {
    /// Whether its file is the tar archive itself, which the store checked as it came in.
    pub fn is_plain(&self) -> bool {
        self.blob.digest == self.diff_id
    }

    /// Its tar archive, which is checked against [`Layer::diff_id`] as it ends.
    pub fn open(&self) -> Result<impl Read + Send + use<>> {
        let archive = File::open(&self.path).and_then(decompress);
        let archive =
            archive.with_context(|| format!("cannot read the layer `{}`", self.blob.digest))?;
        Ok(Verified::new(archive, self.diff_id.clone()))
    }
}

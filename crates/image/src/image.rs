use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

use pinfold_core::{Context, Digest, Error, ErrorKind, Result};

use crate::index::check_depth;
use crate::oci::{self, Config, Descriptor, Manifest};
use crate::store::Fact;
use crate::{Blob, Store, Verified, decompress, digest_of};

/// The most layers that an image may have. Docker stops at 125.
pub const MAX_LAYERS: usize = 128;

/// More than the archive of any layer that can be unpacked.
const MAX_ARCHIVE: u64 = 128 << 30;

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
    store: Store,
}

/// The chain id of each layer, from the bottom.
pub(crate) fn chain_ids(diff_ids: &[Digest]) -> impl Iterator<Item = Digest> {
    diff_ids.iter().scan(None, |below: &mut Option<Digest>, diff_id| {
        let chained = below.as_ref().map(|below| digest_of(format!("{below} {diff_id}")));
        Some(below.insert(chained.unwrap_or_else(|| diff_id.clone())).clone())
    })
}

impl Image {
    /// The label that is `true` on an image that holds only changes to the `host` image.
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
        self.config.config.labels.get(Self::ON_HOST).is_some_and(|value| value == "true")
    }

    /// Fails unless each blob holds what its diff id promises. Unpacked copies go by diff id, so
    /// without this an image could run one content and ship another. A pair is read only once.
    pub fn verify(&self) -> Result<()> {
        self.layers().iter().try_for_each(Layer::verify)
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
            store: self.store.clone(),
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
        Ok(Archive { input: Verified::new(archive, self.diff_id.clone()), layer: self.clone() })
    }

    fn verify(&self) -> Result<()> {
        if self.is_plain() || self.store.knows(&self.blob.digest, Fact::UnpacksTo(&self.diff_id)) {
            return Ok(());
        }
        let failure = || format!("cannot read the layer `{}`", self.blob.digest);
        let mut archive = self.open()?.take(MAX_ARCHIVE);
        match io::copy(&mut archive, &mut io::sink()).with_context(failure)? {
            MAX_ARCHIVE => Err(Error::new(ErrorKind::LimitReached, failure())
                .with_cause("it is too large to unpack")),
            _ => Ok(()),
        }
    }
}

/// A layer's archive. Whoever reads it to its end has verified the layer for everyone.
struct Archive<R> {
    input: Verified<R>,
    layer: Layer,
}

impl<R: Read> Read for Archive<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (len, layer) = (self.input.read(buffer)?, &self.layer);
        if len == 0 && !buffer.is_empty() {
            layer.store.learn(&layer.blob.digest, Fact::UnpacksTo(&layer.diff_id));
        }
        Ok(len)
    }
}

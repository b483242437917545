//! An image in the forms that other tools take.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use pinfold_core::{Context, Result};
use pinfold_tree::{BUFFER, Room};

use crate::content::Packing;
use crate::index::DOCKER_MANIFEST;
use crate::oci::{self, Descriptor, Manifest};
use crate::{Hasher, Image, Layer, Store, Transfer};

/// Level 6 takes twice as long, for a few percent.
const LEVEL: Compression = Compression::new(3);

/// A layer as it leaves the store.
pub(crate) struct Outgoing {
    /// With the OCI media type that its content has.
    pub(crate) descriptor: Descriptor,
    pub(crate) file: File,
}

impl Outgoing {
    /// The stored blob if its packing is one of `accepted`, and otherwise a gzipped copy.
    pub(crate) fn new(
        store: &Store,
        layer: &Layer,
        accepted: &[Packing],
        transfer: &Transfer,
    ) -> Result<Self> {
        let failure = || format!("cannot read the layer `{}`", layer.blob.digest);
        let file = File::open(&layer.path).with_context(failure)?;
        let packing = Packing::of_file(&file).with_context(failure)?;
        if accepted.contains(&packing) {
            let media_type = packing.media_type().into();
            return Ok(Self { descriptor: Descriptor { media_type, ..layer.blob.clone() }, file });
        }
        let copy = gzip(store, layer.open()?, transfer).context("cannot compress a layer")?;
        transfer.revise(layer.blob.size, copy.descriptor.size);
        Ok(copy)
    }
}

/// The result depends on the content alone, so a registry that has it is not sent it again.
fn gzip(store: &Store, mut archive: impl Read, transfer: &Transfer) -> io::Result<Outgoing> {
    let file = tempfile::tempfile_in(store.path())?;
    let spool = Spool { file, hasher: Hasher::default(), room: Room::default() };
    let mut encoder = GzEncoder::new(BufWriter::with_capacity(BUFFER, spool), LEVEL);
    let mut piece = Vec::with_capacity(BUFFER);
    while archive.by_ref().take(BUFFER as u64).read_to_end(&mut piece)? > 0 {
        transfer.check()?;
        encoder.write_all(&piece)?;
        piece.clear();
    }
    let Spool { mut file, hasher, .. } =
        encoder.finish()?.into_inner().map_err(io::IntoInnerError::into_error)?;
    let (media_type, size) = (oci::LAYER_GZIP.into(), file.stream_position()?);
    file.rewind()?;
    Ok(Outgoing { descriptor: Descriptor { media_type, digest: hasher.digest(), size }, file })
}

struct Spool {
    file: File,
    hasher: Hasher,
    room: Room,
}

impl Write for Spool {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.room.take(&self.file, bytes.len() as u64)?;
        self.file.write(bytes).inspect(|len| self.hasher.update(&bytes[..*len]))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The media type and bytes of a manifest for `image` with these layers. It is the image's own,
/// which keeps its id, wherever that says the same in a format that will do.
pub(crate) fn manifest(
    store: &Store,
    image: &Image,
    layers: Vec<Descriptor>,
    may_be_dockers: bool,
) -> Result<(&'static str, Vec<u8>)> {
    let own = &image.manifest;
    let is_same = |(old, new): (&Descriptor, &Descriptor)| {
        old.digest == new.digest && old.media_type.ends_with("gzip")
    };
    if own.media_type == DOCKER_MANIFEST {
        if may_be_dockers && own.layers.iter().zip(&layers).all(is_same) {
            return Ok((DOCKER_MANIFEST, store.document(image.id())?));
        }
    } else if own.layers == layers && own.config.media_type == oci::CONFIG {
        return Ok((oci::MANIFEST, store.document(image.id())?));
    }
    let config = Descriptor { media_type: oci::CONFIG.into(), ..own.config.clone() };
    let manifest = Manifest { schema_version: 2, media_type: oci::MANIFEST.into(), config, layers };
    Ok((oci::MANIFEST, oci::encode(&manifest)))
}

use std::fs::File;
use std::io::Read;
use std::path::Path;

use pinfold_core::{Context, Error, ErrorKind, Result};

use super::files::Files;
use super::{BLOBS, DOCKER_LIST, DockerImage, NAME, OCI_LIST, REF_NAME};
use crate::content::{Packing, mismatch};
use crate::index::{self, Index, Listed, check_size};
use crate::oci::{self, Descriptor, Manifest};
use crate::transfer::during;
use crate::{Blob, Image, Reference, Store, Transfer};

const MAX_NAMES: usize = 512;

/// An image whose blobs are in the store. It has no name there yet, and its compressed layers are
/// not yet checked against their diff ids.
#[derive(Debug)]
pub struct Loaded {
    /// What the archive calls it.
    pub names: Vec<Reference>,
    /// Its manifest, which keeps the rest from being pruned.
    pub manifest: Blob,
}

/// Takes in the images of an archive, which may be compressed.
pub fn load(store: &Store, input: impl Read + Send, transfer: &Transfer) -> Result<Vec<Loaded>> {
    let mut files = Files::new(store, None, transfer);
    files.read(input)?;
    images(files)
}

/// Takes in the images of an archive, or of a directory that holds what one would.
pub fn load_path(store: &Store, path: &Path, transfer: &Transfer) -> Result<Vec<Loaded>> {
    let failure = || format!("cannot load `{}`", path.display());
    let file = File::open(path).with_context(failure)?;
    let metadata = file.metadata().with_context(failure)?;
    let loaded = if metadata.is_dir() {
        images(Files::new(store, Some(path.canonicalize().with_context(failure)?), transfer))
    } else {
        metadata.is_file().then(|| transfer.expect(metadata.len()));
        load(store, file, transfer)
    };
    loaded.map_err(|error| during(failure(), error))
}

fn images(mut files: Files) -> Result<Vec<Loaded>> {
    let mut found = Found::default();
    let index =
        files.has(OCI_LIST)?.then(|| oci::parse::<Index>("index", &files.document(OCI_LIST)?));
    // Where there are both, this one has the manifests, and so the ids.
    if let Some(index) = index.transpose()?.filter(|index| !index.is_empty()) {
        for listed in index.ours()? {
            found.add(from_oci(&mut files, &listed.descriptor)?, name_of(&listed).as_slice())?;
        }
    } else if files.has(DOCKER_LIST)? {
        for listed in oci::parse::<Vec<DockerImage>>("list", &files.document(DOCKER_LIST)?)? {
            found.add(from_docker(&mut files, &listed)?, &listed.repo_tags)?;
        }
    }
    match found.images.is_empty() {
        true => Err(Error::invalid("the archive holds no image")
            .with_cause(format!("none is listed in an `{OCI_LIST}` or a `{DOCKER_LIST}`"))
            .with_hint(
                "make it with `docker save`; for a plain tree, unpack it and use `--rootfs`",
            )),
        false => Ok(found.images),
    }
}

#[derive(Default)]
struct Found {
    images: Vec<Loaded>,
    listed: usize,
}

impl Found {
    fn add(&mut self, image: Image, texts: &[String]) -> Result<()> {
        self.listed += texts.len().max(1);
        if self.listed > MAX_NAMES {
            let message = format!("the archive lists more than {MAX_NAMES} images");
            return Err(Error::new(ErrorKind::LimitReached, message));
        }
        let mut names =
            texts.iter().map(|text| text.parse()).collect::<Result<Vec<Reference>>>()?;
        // Only a registry can show that a digest in a name is this image's.
        names.retain(|name| name.digest().is_none());
        let was_named = !names.is_empty();
        // The first to claim a name is the best variant.
        names.retain(|name| !self.images.iter().any(|known| known.names.contains(name)));
        match self.images.iter_mut().find(|known| known.manifest.digest() == image.id()) {
            Some(known) => known.names.extend(names),
            None if was_named && names.is_empty() => {}
            None => self.images.push(Loaded { names, manifest: image.into_blob() }),
        }
        Ok(())
    }
}

fn name_of(listed: &Listed) -> Option<String> {
    let is_whole = |text: &&String| text.contains([':', '/']) && text.parse::<Reference>().is_ok();
    listed.annotations.get(NAME).or(listed.annotations.get(REF_NAME).filter(is_whole)).cloned()
}

fn from_oci(files: &mut Files, top: &Descriptor) -> Result<Image> {
    let path = |blob: &Descriptor| format!("{BLOBS}/{}", blob.digest.hex());
    let bytes = files.document(&path(top))?;
    check_size(top, bytes.len() as u64)?;
    // It may have been reached through a link, whose name vouches for nothing.
    if crate::digest_of(&bytes) != top.digest {
        return Err(mismatch(&top.digest, &crate::digest_of(&bytes)));
    }
    let (manifest, bytes) = index::resolve(bytes, |next| files.document(&path(next)))?;
    let held = files.store.put(&bytes)?;
    for part in manifest.layers.iter().chain([&manifest.config]) {
        let blob = files.blob(&path(part))?;
        if *blob.digest() != part.digest {
            return Err(mismatch(&part.digest, blob.digest()));
        }
        check_size(part, blob.size())?;
    }
    checked(Image::read(files.store, held)?)
}

fn from_docker(files: &mut Files, listed: &DockerImage) -> Result<Image> {
    index::check_depth(listed.layers.len())?;
    let store = files.store;
    let config = files.blob(&listed.config)?;
    let blobs = listed.layers.iter().map(|path| files.blob(path)).collect::<Result<Vec<_>>>()?;
    let describe =
        |blob: &Blob| Ok(blob.descriptor(packing(&store.blob_path(blob.digest()))?.media_type()));
    let manifest = Manifest {
        schema_version: 2,
        media_type: oci::MANIFEST.into(),
        config: config.descriptor(oci::CONFIG),
        layers: blobs.iter().map(describe).collect::<Result<_>>()?,
    };
    checked(Image::read(store, store.put(&oci::encode(&manifest))?)?)
}

fn packing(path: &Path) -> Result<Packing> {
    File::open(path).and_then(|file| Packing::of_file(&file)).context("cannot read a layer")
}

fn checked(image: Image) -> Result<Image> {
    index::check_platform(&image)?;
    for layer in image.layers().iter().filter(|layer| !layer.is_plain()) {
        if packing(&layer.path)? == Packing::Plain {
            return Err(mismatch(&layer.diff_id, &layer.blob.digest));
        }
    }
    Ok(image)
}

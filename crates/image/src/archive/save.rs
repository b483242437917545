use std::collections::BTreeSet;
use std::io::{self, BufReader, BufWriter, Read, Write};

use pinfold_core::{Context, Digest, Result};
use pinfold_tree::BUFFER;
use pinfold_tree::tar::{self, Kind, Member};
use serde_json::json;

use super::{BLOBS, DOCKER_LIST, DockerImage, NAME, OCI_LIST, REF_NAME};
use crate::content::Packing;
use crate::export::{self, Outgoing};
use crate::index::INDEX;
use crate::{Image, Reference, Store, Transfer, digest_of, oci};

const FAILURE: &str = "cannot write the archive";

fn path(digest: &Digest) -> String {
    format!("{BLOBS}/{}", digest.hex())
}

fn add(output: &mut impl Write, path: &str, size: u64, content: impl Read) -> io::Result<()> {
    tar::write_header(output, &Member::new(path, Kind::File(size), 0o644))?;
    pinfold_tree::transfer(&mut BufReader::with_capacity(BUFFER, content), output, size)?;
    tar::write_padding(output, size)
}

/// Writes one archive that has both an OCI layout and Docker's list, over the same blobs.
pub fn save(
    store: &Store,
    image: &Image,
    name: Option<&Reference>,
    output: impl Write,
    transfer: &Transfer,
) -> Result<()> {
    image.verify()?;
    let output = &mut BufWriter::new(output);
    transfer.expect(image.size());
    for dir in ["blobs", BLOBS] {
        let member = Member::new(format!("{dir}/"), Kind::Directory, 0o755);
        tar::write_header(output, &member).context(FAILURE)?;
    }
    let (mut layers, mut written) = (Vec::new(), BTreeSet::new());
    for layer in image.layers() {
        // Docker learned zstd only in version 23.
        let Outgoing { descriptor, file } =
            Outgoing::new(store, &layer, &[Packing::Plain, Packing::Gzip], transfer)?;
        match written.insert(descriptor.digest.clone()) {
            true => add(output, &path(&descriptor.digest), descriptor.size, transfer.meter(file))
                .context(FAILURE)?,
            false => transfer.advance(descriptor.size),
        }
        layers.push(descriptor);
    }

    let (config, name) = (&image.manifest.config.digest, name.filter(|it| it.digest().is_none()));
    let dockers = DockerImage {
        config: path(config),
        repo_tags: name.iter().map(ToString::to_string).collect(),
        layers: layers.iter().map(|layer| path(&layer.digest)).collect(),
    };
    let (media_type, manifest) = export::manifest(store, image, layers, false)?;
    let id = digest_of(&manifest);
    let mut listed = json!({ "mediaType": media_type, "digest": id, "size": manifest.len() });
    if let Some(name) = name {
        listed["annotations"] = json!({ NAME: format!("{name:#}"), REF_NAME: name.version() });
    }
    let index = json!({ "schemaVersion": 2, "mediaType": INDEX, "manifests": [listed] });
    for (path, bytes) in [
        (&*path(config), store.document(config)?),
        (&*path(&id), manifest),
        ("oci-layout", oci::encode(&json!({ "imageLayoutVersion": "1.0.0" }))),
        (OCI_LIST, oci::encode(&index)),
        (DOCKER_LIST, oci::encode(&[dockers])),
    ] {
        add(output, path, bytes.len() as u64, &bytes[..]).context(FAILURE)?;
    }
    tar::write_end(output).context(FAILURE)
}

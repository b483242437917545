//! What has been found out about a blob, so that it need not be found out again.
//!
//! A fact is an empty file. It follows from content alone and so never becomes false, and losing
//! one costs only time. It goes when its blob does.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use pinfold_core::Digest;

use super::{BLOBS, Store, optional};

const FACTS: &str = "facts";

#[derive(Clone, Copy)]
pub(crate) enum Fact<'a> {
    /// The blob decompresses to the archive with this diff id.
    UnpacksTo(&'a Digest),
    /// The blob is the manifest that the index with this digest gives this machine.
    ChosenFrom(&'a Digest),
}

impl Store {
    fn fact_path(&self, blob: &Digest, fact: Fact) -> PathBuf {
        let (relation, other) = match fact {
            Fact::UnpacksTo(diff_id) => ("unpacks-to", diff_id),
            Fact::ChosenFrom(index) => ("chosen-from", index),
        };
        self.0.join(FACTS).join(format!("{}.{relation}-{}", blob.hex(), other.hex()))
    }

    pub(crate) fn knows(&self, blob: &Digest, fact: Fact) -> bool {
        self.fact_path(blob, fact).exists()
    }

    pub(crate) fn learn(&self, blob: &Digest, fact: Fact) {
        let _ = DirBuilder::new().mode(0o700).create(self.0.join(FACTS));
        let _ = File::create(self.fact_path(blob, fact));
    }

    /// Removes the facts whose blobs have gone.
    pub(super) fn sweep_facts(&self) -> io::Result<()> {
        for file in optional(fs::read_dir(self.0.join(FACTS)))?.into_iter().flatten() {
            let path = file?.path();
            if !path.file_stem().is_some_and(|blob| self.0.join(BLOBS).join(blob).exists()) {
                optional(fs::remove_file(path))?;
            }
        }
        Ok(())
    }
}

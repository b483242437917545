use pinfold_core::{Digest, Result};
use ureq::http::Method;

use super::http::{Body, Http, Request};
use super::repository::{Repository, Role};
use super::{Place, Registries};
use crate::content::Packing;
use crate::export::{self, Outgoing};
use crate::oci::Descriptor;
use crate::transfer::during;
use crate::{Image, Reference, Store, Transfer, digest_of};

const BYTES: &str = "application/octet-stream";

impl Registries {
    /// Sends an image to the registry in `name`, and returns the digest that it has there. That is
    /// its id unless layers had to be gzipped, which is the one form that every tool takes.
    pub fn push(
        &self,
        store: &Store,
        image: &Image,
        name: &Reference,
        transfer: &Transfer,
    ) -> Result<Digest> {
        let http = Http::new(self, transfer);
        let target = Repository::new(&http, Place::of(name), name.repository(), Role::Destination);
        let push = || {
            let config = &image.manifest.config;
            transfer.expect(image.size());
            // First, so that a refusal comes before the work of compressing.
            upload(&target, config, Body::Bytes(&store.document(&config.digest)?))?;
            let layers = transfer.each(&image.layers(), |layer| {
                let Outgoing { descriptor, file } =
                    Outgoing::new(store, layer, &[Packing::Gzip], transfer)?;
                if !upload(&target, &descriptor, Body::File(&file, descriptor.size))? {
                    transfer.advance(descriptor.size);
                }
                Ok(descriptor)
            })?;
            let (media_type, manifest) = export::manifest(store, image, layers, true)?;
            let request = target.request(Method::PUT, &format!("manifests/{}", name.version()))?;
            let request = request.body(media_type, Body::Bytes(&manifest));
            target.persist(|_| target.send(&request)?.success())?;
            Ok(digest_of(&manifest))
        };
        push().map_err(|error| during(format!("cannot push `{name}`"), error))
    }
}

/// Says whether the registry lacked the blob.
fn upload(target: &Repository, blob: &Descriptor, content: Body) -> Result<bool> {
    let digest = blob.digest.to_string();
    target.persist(|_| {
        let known = target.send(&target.request(Method::HEAD, &format!("blobs/{digest}"))?)?;
        // Some registries forbid looking into a repository that does not exist yet.
        if !matches!(known.status(), 403 | 404) {
            return known.success().map(|_| false);
        }
        let start = target.request(Method::POST, "blobs/uploads/")?.body(BYTES, Body::Bytes(&[]));
        let place = target.send(&start)?.success()?.location()?;
        let finish = Request::new(Method::PUT, place.with_query(&[("digest", &digest)])?);
        target.send(&finish.body(BYTES, content))?.success().map(|_| true)
    })
}

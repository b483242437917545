use std::io::{self, BufRead, Read, Write};
use std::time::{Duration, Instant};

use pinfold_core::{Context, Digest, Error, ErrorKind, Result};
use ureq::http::Method;

use super::failure::{Attempt, Failure, Nature};
use super::http::{Http, Request};
use super::repository::{Repository, Role};
use super::{Place, Registries};
use crate::content::mismatch;
use crate::index::{self, DOCKER_INDEX, DOCKER_MANIFEST, INDEX, check_size};
use crate::oci::{self, Descriptor, Manifest};
use crate::store::Fact;
use crate::transfer::during;
use crate::{Draft, Fetch, Image, Reference, Store, Transfer, digest_of};

/// How often we look whether another process has finished a blob.
const POLL: Duration = Duration::from_millis(25);
/// A process that adds less than [`HEADWAY`] bytes to a blob in this time is not waited for.
const PATIENCE: Duration = Duration::from_secs(5);
const HEADWAY: u64 = 128 << 10;

struct Pull<'a> {
    store: &'a Store,
    transfer: &'a Transfer,
    /// The mirrors, and last the registry itself.
    sources: &'a [Repository<'a>],
}

impl Registries {
    /// Brings an image's blobs into the store. It has no name there yet, and is not unpacked.
    pub fn pull(&self, store: &Store, name: &Reference, transfer: &Transfer) -> Result<Image> {
        let http = Http::new(self, transfer);
        let mirrors = self.mirrors.iter().filter(|mirror| mirror.serves(name));
        let places = mirrors.map(|mirror| (mirror.place.clone(), Role::Mirror));
        let sources: Vec<_> = places
            .chain([(Place::of(name), Role::Source)])
            .map(|(place, role)| Repository::new(&http, place, name.repository(), role))
            .collect();
        let pulled = Pull { store, transfer, sources: &sources }.image(name);
        pulled.map_err(|error| during(format!("cannot pull `{name}`"), error))
    }
}

impl Pull<'_> {
    fn image(mut self, name: &Reference) -> Result<Image> {
        // A pull is also how a damaged image is replaced.
        let stored = self.store.find(&format!("{name:#}")).ok().flatten();
        let (passed, (manifest, bytes)) = self.first(|source| match &stored {
            Some(image) if self.is_current(source, name, image.id())? => {
                Ok((image.manifest.clone(), self.store.document(image.id())?))
            }
            _ => self.resolve(source, name),
        })?;
        self.sources = &self.sources[passed..];
        // From here on a prune spares all that it names.
        let held = self.store.put(&bytes)?;
        let mut layers: Vec<_> = manifest.layers.iter().collect();
        // The largest first, so that none is left to run alone at the end.
        layers.sort_by_key(|layer| (std::cmp::Reverse(layer.size), &layer.digest));
        layers.dedup_by_key(|layer| (layer.size, &layer.digest));
        let sum = |sum: u64, blob: &&Descriptor| sum.saturating_add(blob.size);
        self.transfer.expect(layers.iter().fold(manifest.config.size, sum));

        self.await_blob(&manifest.config)?;
        let image = Image::read(self.store, held)?;
        index::check_platform(&image)?;
        let missing = layers.iter().filter(|it| !self.store.blob_path(&it.digest).exists());
        self.store.draft()?.check_room(missing.fold(0, sum))?;

        // What others are fetching comes last, so that several pulls share the work.
        let busy = self.transfer.each(&layers, |it| Ok((!self.try_blob(it, 0)?).then_some(*it)))?;
        let busy: Vec<_> = busy.into_iter().flatten().collect();
        self.transfer.each(&busy, |layer| self.await_blob(layer))?;
        Ok(image)
    }

    /// Whether `name` still means the image `id`, by a request that Docker Hub does not count.
    fn is_current(&self, source: &Repository, name: &Reference, id: &Digest) -> Result<bool> {
        let answer = match source.send(&manifest_request(source, Method::HEAD, name.version())?) {
            Ok(answer) if answer.status() == 200 => answer,
            Err(Failure { error, nature: Nature::Unreachable }) => return Err(error),
            // The full request has the retries, and gets the server's reasons.
            _ => return Ok(false),
        };
        let stated = answer.header("docker-content-digest").and_then(|it| it.parse().ok());
        Ok(stated.is_some_and(|top| top == *id || self.store.knows(id, Fact::ChosenFrom(&top))))
    }

    /// The manifest that `name` means for this machine, and its bytes.
    fn resolve(&self, source: &Repository, name: &Reference) -> Result<(Manifest, Vec<u8>)> {
        let top = read_manifest(source, name.version(), name.digest())?;
        let top_digest = digest_of(&top);
        let read = |it: &Descriptor| read_manifest(source, &it.digest.to_string(), None);
        let (manifest, bytes) = index::resolve(top, read)?;
        let id = digest_of(&bytes);
        if id != top_digest {
            self.store.learn(&id, Fact::ChosenFrom(&top_digest));
        }
        Ok((manifest, bytes))
    }

    /// What the first source that can gives, and how many before it could not.
    fn first<T>(&self, mut get: impl FnMut(&Repository) -> Result<T>) -> Result<(usize, T)> {
        let mut index = 0;
        loop {
            match (get(&self.sources[index]), self.sources.get(index + 1)) {
                (Err(error), Some(next)) => {
                    self.transfer.setback(&error, &format!("trying `{}`", next.host()))?;
                }
                (got, _) => return got.map(|got| (index, got)),
            }
            index += 1;
        }
    }

    fn await_blob(&self, wanted: &Descriptor) -> Result<()> {
        let mark = |lane| (Instant::now(), self.store.fetched(&wanted.digest, lane));
        let (mut lane, (mut since, mut had)) = (0, mark(0));
        while !self.try_blob(wanted, lane)? {
            self.transfer.sleep(POLL)?;
            if self.store.fetched(&wanted.digest, lane).abs_diff(had) >= HEADWAY {
                (since, had) = mark(lane);
            } else if since.elapsed() >= PATIENCE {
                let message = format!("another pull is slow to fetch {}", wanted.digest.short());
                let slow = Error::new(ErrorKind::Unavailable, message);
                self.transfer.setback(&slow, "not waiting for it")?;
                lane += 1;
                (since, had) = mark(lane);
            }
        }
        Ok(())
    }

    /// Says whether the blob is now in the store. If not, someone else is fetching it.
    fn try_blob(&self, wanted: &Descriptor, lane: u32) -> Result<bool> {
        let from = |source: &Repository| match self.store.fetch(&wanted.digest, lane)? {
            Fetch::Busy => Ok(false),
            Fetch::Present(blob) => {
                check_size(wanted, blob.size())?;
                self.transfer.advance(wanted.size);
                Ok(true)
            }
            Fetch::Missing(mut draft) => {
                let downloaded = source.persist(|got_further| {
                    let before = draft.written();
                    let outcome = self.download(source, wanted, &mut draft);
                    *got_further = draft.written() > before;
                    outcome
                });
                let written = draft.written();
                let committed = downloaded.and_then(|()| draft.commit());
                committed.map(|_| true).inspect_err(|_| self.transfer.retreat(written))
            }
        };
        self.first(from).map(|(_, is_there)| is_there)
    }

    /// Adds to `draft` what it lacks.
    fn download(&self, source: &Repository, wanted: &Descriptor, draft: &mut Draft) -> Attempt<()> {
        let offset = draft.written();
        let mut request = source.request(Method::GET, &format!("blobs/{}", wanted.digest))?;
        if offset > 0 {
            request = request.header("range", format!("bytes={offset}-"));
        }
        let mut answer = source.send(&request)?.success()?;
        let host = answer.url.authority().to_owned();
        let cut = |error| Failure::cut(&host, error);
        // A server may ignore the range. One that sends another part is caught by the digest.
        let start = if answer.status() == 206 { offset } else { 0 };
        if let Some(len) = answer.response.body().content_length().filter(|_| start == 0) {
            check_size(wanted, len)?;
        }
        let mut body = answer.body();
        io::copy(&mut body.by_ref().take(offset - start), &mut io::sink()).map_err(cut)?;
        while draft.written() < wanted.size {
            let bytes = body.fill_buf().map_err(cut)?;
            let len = bytes.len();
            if len == 0 {
                return Err(cut(io::ErrorKind::UnexpectedEof.into()));
            }
            check_size(wanted, wanted.size.max(draft.written() + len as u64))?;
            draft.write_all(bytes).context("cannot store a layer")?;
            body.consume(len);
            self.transfer.advance(len as u64);
        }
        // Seeing the end frees the connection for the next blob.
        let extra = body.fill_buf().map_or(0, <[u8]>::len);
        Ok(check_size(wanted, wanted.size + extra as u64)?)
    }
}

fn manifest_request<'a>(source: &Repository, method: Method, version: &str) -> Result<Request<'a>> {
    let accepted = [INDEX, oci::MANIFEST, DOCKER_INDEX, DOCKER_MANIFEST].join(", ");
    Ok(source.request(method, &format!("manifests/{version}"))?.header("accept", accepted))
}

/// A manifest or an index, checked against `pinned` or else against what the server says it is.
fn read_manifest(source: &Repository, version: &str, pinned: Option<Digest>) -> Result<Vec<u8>> {
    let request = manifest_request(source, Method::GET, version)?;
    let read = source.persist(|_| {
        let mut answer = source.send(&request)?.success()?;
        let bytes = answer.document()?;
        // That of a signed manifest, of schema 1, covers only a part.
        let is_signed = answer.header("content-type").is_some_and(|it| it.contains("prettyjws"));
        let stated = answer.header("docker-content-digest").filter(|_| !is_signed);
        match pinned.clone().or_else(|| stated?.parse().ok()) {
            Some(digest) if digest != digest_of(&bytes) => {
                Err(mismatch(&digest, &digest_of(&bytes)).into())
            }
            _ => Ok(bytes),
        }
    });
    read.map_err(|error: Error| match error.kind() {
        ErrorKind::NotFound if error.hint().is_none() => {
            error.with_hint("check the name and the tag")
        }
        _ => error,
    })
}

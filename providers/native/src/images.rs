//! Getting an image from the store ready to start from.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use pinfold_core::{Account, Context, Digest, Error, LayerCache, Result, Root, Spec, async_trait};
use pinfold_image::Image;
use pinfold_layer::Stack;
use pinfold_native_plan::layout::FILES;
use pinfold_native_plan::{Ids, Pair, host_account_file};

use crate::Native;
use crate::clerk::blocking;
use crate::launcher::Launch;
use crate::layers::{Layers, Unpacked, settling};

/// An image whose layers are unpacked, and stay so while this exists.
pub(crate) struct Ready {
    pub(crate) image: Image,
    /// From the bottom.
    pub(crate) layers: Vec<Unpacked>,
    /// The sandbox's user.
    pub(crate) user: Option<String>,
    pub(crate) ids: Pair,
}

impl Native {
    /// The image that a sandbox starts from, if it has one.
    pub(crate) async fn ready(&self, spec: &Spec) -> Result<Option<Ready>> {
        let id = match (&spec.root, &spec.origin.image) {
            (Root::Host | Root::Directory(_), _) => return Ok(None),
            (_, Some(id)) => id,
            (_, None) => return Err(Error::invalid("the spec names no image in the store")),
        };
        let image = self.store.image(id)?;
        let own = Some(image.config.config.user.clone()).filter(|user| !user.is_empty());
        let (user, mut layers) = (spec.user.clone().or(own), self.copies(&image, (0, 0)).await?);
        let ids = user.as_deref().map_or(Ok((0, 0)), |user| resolve(user, &image, &layers))?;
        let has_mounts = !(spec.mounts.is_empty() && spec.volumes.is_empty());
        if let all @ Ids::Subordinate(_) = self.host.ids()
            && all.callers_place(ids, has_mounts) != (0, 0)
        {
            layers = self.copies(&image, ids).await?;
        }
        Ok(Some(Ready { image, layers, user, ids }))
    }

    async fn copies(&self, image: &Image, place: Pair) -> Result<Vec<Unpacked>> {
        let (cache, layers) = (Layers { office: self.office(), place }, image.layers());
        let Some(unpacked) = cache.find_all(&layers) else {
            self.host.check_caller()?;
            return blocking(move || cache.obtain_all(&layers)).await;
        };
        if let Some(order) = settling(&unpacked).map(|task| cache.office.order(task))
            && let Ok(mut launch) = Launch::begin(&self.home.launcher(), None, None, &order).await
        {
            launch.warden.disown();
        }
        Ok(unpacked)
    }
}

fn resolve(user: &str, image: &Image, layers: &[Unpacked]) -> Result<Pair> {
    let dirs = layers.iter().rev().map(|layer| File::open(layer.path.join(FILES)).map(Into::into));
    let stack =
        Stack::new(dirs.collect::<io::Result<Vec<_>>>().context("cannot open an unpacked layer")?);
    let open = |path: &str| -> io::Result<Box<dyn Read>> {
        match stack.open(Path::new(path)) {
            Err(_) if image.is_on_host() => Ok(Box::new(host_account_file(path).as_bytes())),
            opened => Ok(Box::new(opened?)),
        }
    };
    pinfold_native_plan::mappable(&Account::resolve(Some(user), open)?)
}

/// Providers with an engine use the same copies, which only this one counts and removes.
#[async_trait]
impl LayerCache for Native {
    async fn unpack(&self, image: &Digest) -> Result<()> {
        self.copies(&self.store.image(image)?, (0, 0)).await.map(drop)
    }

    fn images_in_use(&self) -> Result<Vec<Digest>> {
        let specs = if self.engine.is_some() { Vec::new() } else { self.home.specs()? };
        Ok(specs.into_iter().filter_map(|(_, spec)| spec.origin.image).collect())
    }

    fn unpacked(&self) -> Result<Vec<(Digest, u64)>> {
        if self.engine.is_some() { Ok(Vec::new()) } else { self.office().sizes_of_copies() }
    }

    async fn discard(&self, layers: &[Digest]) -> Result<()> {
        let (office, layers) = (self.office(), layers.to_vec());
        if self.engine.is_some() {
            Ok(())
        } else {
            blocking(move || office.discard_copies(layers)).await
        }
    }
}

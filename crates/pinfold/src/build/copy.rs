//! `COPY`, `ADD` and `WORKDIR`.

use std::sync::Arc;

use pinfold_core::{Digest, Error, ErrorKind, Import, Result};
use pinfold_dockerfile::Transfer;
use pinfold_image::Image;
use tokio::sync::oneshot;

use super::builder::{Builder, Taken};
use super::inside::Inside;
use super::place::Placer;
use super::sources;
use super::tree::Tree;
use crate::bridge::produce;

impl Builder {
    pub(super) async fn copy(
        &self,
        parent: &Arc<Image>,
        text: &str,
        transfer: &Arc<Transfer>,
        source: &Arc<dyn Tree>,
    ) -> Result<Taken> {
        let target = Arc::new(Inside::new(self.client.create(self.spec(parent.id())).await?));
        let digest = send(source.clone(), transfer.clone(), &target).await?;
        Ok((self.commit(&target.sandbox, parent, text).await?, vec![digest]))
    }
}

/// Carries out a transfer, and returns the digest of its sources as they were read.
pub(super) async fn send(
    source: Arc<dyn Tree>,
    transfer: Arc<Transfer>,
    target: &Arc<Inside>,
) -> Result<Digest> {
    let (inside, (sender, digest)) = (target.clone(), oneshot::channel());
    let archive = produce(move |output| {
        let mut placer = Placer::new(&*inside, &transfer, output)?;
        let digest = sources::read(&*source, &transfer, &mut |role, member, content| {
            placer.take(role, member, content)
        })?;
        let _ = sender.send(digest);
        placer.finish()
    });
    let connection = target.sandbox.shared.connection().await?;
    connection.import("/".as_ref(), archive.await?, Import::Copy).await?;
    digest.await.map_err(|_| Error::new(ErrorKind::Io, "the copy was cut short"))
}

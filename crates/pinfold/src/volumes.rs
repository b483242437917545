//! Named volumes, which outlive sandboxes.

use pinfold_core::{Error, ErrorKind, Feature, Result, VolumeInfo, VolumeName};

use crate::Client;

/// What the names of the volumes behind a build's cache mounts start with. They count as caches.
pub(crate) const CACHE_PREFIX: &str = "pinfold-cache-";

/// Refuses a name under which `prune` would take the user's files for a cache.
pub(crate) fn check_name(name: &VolumeName) -> Result<()> {
    match name.as_str().starts_with(CACHE_PREFIX) {
        true => Err(Error::invalid(format!(
            "names that start with `{CACHE_PREFIX}` are for the caches of builds"
        ))),
        false => Ok(()),
    }
}

impl Client {
    /// Makes an empty volume with a provider, or the default one. One that exists is no error.
    pub async fn create_volume(&self, name: &VolumeName, provider: Option<&str>) -> Result<()> {
        check_name(name)?;
        let backend = self.backend(provider)?;
        self.registry.require(&backend, [Feature::Volume])?;
        let none = || Error::new(ErrorKind::Unsupported, "this provider keeps no volumes");
        backend.provider.volumes().ok_or_else(none)?.create(name).await
    }

    /// Describes every volume, by name.
    pub async fn volumes(&self) -> Result<Vec<VolumeInfo>> {
        let mut volumes = self.all_volumes().await?;
        volumes.retain(|volume| !volume.name.as_str().starts_with(CACHE_PREFIX));
        Ok(volumes)
    }

    pub(crate) async fn all_volumes(&self) -> Result<Vec<VolumeInfo>> {
        let mut all = Vec::new();
        for backend in self.backends() {
            if let Some(volumes) = backend?.provider.volumes() {
                all.extend(volumes.list().await?);
            }
        }
        all.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(all)
    }

    /// Removes a volume with its files, unless a sandbox has it. Says whether there was one.
    pub async fn remove_volume(&self, name: &VolumeName) -> Result<bool> {
        for backend in self.backends() {
            if let Some(volumes) = backend?.provider.volumes()
                && volumes.remove(name).await?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

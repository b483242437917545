//! The mounts of a `RUN`.
//!
//! Every directory is a volume: a cache stays, and the others go with the step. A volume cannot be
//! one file, so a file is copied to a [`Staging`] directory on the host and mounted from there.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use futures_util::stream;
use pinfold_core::{
    Context, Digest, Error, Import, MountMode, Result, SandboxId, Spec, VolumeMount, VolumeName,
};
use pinfold_dockerfile::{Cache, Mount, MountKind, Sharing, Source, Transfer, clean};
use pinfold_image::digest_of;
use pinfold_tree::Room;
use pinfold_tree::tar::{self, Kind, Member};

use super::builder::{Builder, Trees};
use super::inside::Inside;
use super::staging::Staging;
use super::tree::{Tree, resolve};
use super::{copy, sources};
use crate::Sandbox;
use crate::bridge::blocking;
use crate::volumes::CACHE_PREFIX;

/// Where a volume is while it is filled.
const FILLING: &str = "/volume/";
/// The name of a staged file.
const FILE: &str = "file";
const LOCK_POLL: Duration = Duration::from_millis(25);

/// The sandbox of a `RUN`, and all that must last as long as it does.
pub(super) struct Mounts<'a> {
    builder: &'a Builder,
    spec: Spec,
    sandbox: Option<Sandbox>,
    /// The sandboxes that filled volumes. While they live, `prune` leaves those alone.
    fillers: BTreeMap<VolumeName, Arc<Inside>>,
    temporary: Vec<VolumeName>,
    files: Vec<Staging>,
    locks: Vec<File>,
}

/// What fills a bind mount.
pub(super) fn filling(from: &Option<String>, source: &str) -> Arc<Transfer> {
    let (sources, destination) = (vec![Source::Path(source.into())], FILLING.into());
    Arc::new(Transfer {
        sources,
        destination,
        from: from.clone(),
        with_root: true,
        ..Transfer::default()
    })
}

fn cache_name(Cache { id, uid, gid, mode, .. }: &Cache, copy: usize) -> Result<VolumeName> {
    format!("{CACHE_PREFIX}{:.32}", digest_of(format!("{copy} {uid} {gid} {mode} {id}")).hex())
        .parse()
}

fn write_file(path: &Path, mode: u32, size: u64, content: &mut dyn Read) -> Result<()> {
    let mut write = || {
        let mut file = File::create_new(path)?;
        Room::default().take(&file, size)?;
        io::copy(content, &mut file)?;
        file.set_permissions(Permissions::from_mode(mode & 0o777))
    };
    write().with_context(|| format!("cannot write `{}`", path.display()))
}

impl<'a> Mounts<'a> {
    pub(super) fn new(builder: &'a Builder, spec: Spec) -> Self {
        let (fillers, temporary, files, locks) = Default::default();
        Self { builder, spec, sandbox: None, fillers, temporary, files, locks }
    }

    pub(super) fn add_script(&mut self, target: &str, script: &str) -> Result<()> {
        write_file(
            &self.add_file(target, true)?.join(FILE),
            0o755,
            script.len() as u64,
            &mut script.as_bytes(),
        )
    }

    /// Gets `mounts` ready, and returns the digest of each bind, which reads its one of `trees`.
    pub(super) async fn add(&mut self, mounts: &[Mount], trees: Trees) -> Result<Vec<Digest>> {
        let mut locked = BTreeSet::new();
        for mount in mounts {
            if let MountKind::Cache(cache @ Cache { sharing: Sharing::Locked, .. }) = &mount.kind {
                locked.insert(cache_name(cache, 0)?);
            }
        }
        // In the order of their names, so that two builds cannot wait for each other.
        for name in &locked {
            while !self.try_lock(name)? {
                tokio::time::sleep(LOCK_POLL).await;
            }
        }
        let (mut trees, mut digests) = (trees.into_iter(), Vec::new());
        for mount in mounts {
            match &mount.kind {
                MountKind::Bind { from, source } => {
                    let tree = trees.next().expect("each bind has a tree");
                    digests.push(self.add_bind(mount, tree, filling(from, source), source).await?);
                }
                MountKind::Cache(cache) => self.add_cache(mount, cache).await?,
                MountKind::Tmpfs => {
                    let name = self.temporary_name()?;
                    self.add_owned(mount, name, (0, 0, 0o1777)).await?;
                }
            }
        }
        Ok(digests)
    }

    pub(super) async fn create(&mut self) -> Result<&Sandbox> {
        self.make_mount_points().await?;
        Ok(self.sandbox.insert(self.builder.client.create_internal(self.spec.clone()).await?))
    }

    /// Ends the sandbox, and then lets go of the rest.
    pub(super) async fn end(self) -> Result<()> {
        if self.temporary.is_empty() {
            if let Some(sandbox) = self.sandbox {
                sandbox.release().await?;
            }
            return Ok(());
        }
        for sandbox in self.sandbox.iter().chain(self.fillers.values().map(|it| &it.sandbox)) {
            sandbox.destroy().await?;
        }
        for name in &self.temporary {
            self.builder.client.remove_volume(name).await?;
        }
        Ok(())
    }

    fn try_lock(&mut self, name: &VolumeName) -> Result<bool> {
        let dir = self.builder.client.store.path().join("locks");
        let file = fs::create_dir_all(&dir).and_then(|()| File::create(dir.join(name.as_str())));
        let locked = file.and_then(|file| match file.try_lock() {
            Err(TryLockError::WouldBlock) => Ok(None),
            locked => locked.map(|()| Some(file)).map_err(Into::into),
        });
        Ok(locked.context("cannot lock a cache mount")?.map(|file| self.locks.push(file)).is_some())
    }

    /// It counts as a cache, so that `prune` removes it if this process is killed.
    fn temporary_name(&mut self) -> Result<VolumeName> {
        let name: VolumeName = format!("{CACHE_PREFIX}step-{}", SandboxId::random()).parse()?;
        self.temporary.push(name.clone());
        Ok(name)
    }

    /// Mounts a file, and returns the directory in which to write it as [`FILE`].
    fn add_file(&mut self, target: &str, read_only: bool) -> Result<PathBuf> {
        let staging = Staging::new(self.builder.client.home())?;
        let mode = if read_only { MountMode::ReadOnly } else { MountMode::ReadWrite };
        let dir = staging.path();
        self.spec.mounts.push(pinfold_core::Mount {
            host: dir.join(FILE),
            guest: target.into(),
            mode,
        });
        self.files.push(staging);
        Ok(dir)
    }

    fn add_volume(&mut self, mount: &Mount, name: VolumeName) {
        let (guest, read_only) = (mount.target.clone().into(), mount.read_only);
        self.spec.volumes.push(VolumeMount { name, guest, read_only });
    }

    /// An empty sandbox that has a volume at [`FILLING`], writable.
    async fn filler(&mut self, name: &VolumeName) -> Result<Arc<Inside>> {
        if !self.fillers.contains_key(name) {
            let empty = self.builder.base_image("scratch").await?;
            let spec = self.builder.spec(empty.id()).volume(name.clone(), clean(FILLING));
            let sandbox = self.builder.client.create_internal(spec).await?;
            self.fillers.insert(name.clone(), Arc::new(Inside::new(sandbox)));
        }
        Ok(self.fillers[name].clone())
    }

    /// Gives each mount that lies inside a volume its place there, which a provider will not do.
    async fn make_mount_points(&mut self) -> Result<()> {
        let Spec { volumes, mounts, .. } = self.spec.clone();
        let files = mounts.iter().map(|it| (&it.guest, false));
        for (guest, is_directory) in
            volumes.iter().map(|it| (&it.guest, true)).chain(files).collect::<Vec<_>>()
        {
            let holders =
                volumes.iter().filter(|it| it.guest != *guest && guest.starts_with(&it.guest));
            let Some(holder) = holders.max_by_key(|it| &it.guest) else { continue };
            let place = Path::new(FILLING).join(guest.strip_prefix(&holder.guest).unwrap_or(guest));
            let filler = &self.filler(&holder.name).await?.sandbox;
            match filler.stat(&place).await {
                Ok(_) => {}
                Err(_) if is_directory => filler.make_dir(&place).await?,
                Err(_) => filler.write(&place, "").await?,
            }
        }
        Ok(())
    }

    async fn add_owned(
        &mut self,
        mount: &Mount,
        name: VolumeName,
        (uid, gid, mode): (u32, u32, u32),
    ) -> Result<()> {
        let modified = UNIX_EPOCH.elapsed().unwrap_or_default();
        let root = Member {
            uid,
            gid,
            modified,
            ..Member::new(FILLING.trim_matches('/'), Kind::Directory, mode)
        };
        let mut archive = Vec::new();
        let written =
            tar::write_header(&mut archive, &root).and_then(|()| tar::write_end(&mut archive));
        let archive =
            stream::iter([written.map(|()| archive.into()).context("cannot set up a mount")]);
        let filler = self.filler(&name).await?;
        self.add_volume(mount, name);
        filler
            .sandbox
            .shared
            .connection()
            .await?
            .import("/".as_ref(), Box::pin(archive), Import::Copy)
            .await
    }

    async fn add_cache(&mut self, mount: &Mount, cache: &Cache) -> Result<()> {
        let mut copy = 0;
        while cache.sharing == Sharing::Private && !self.try_lock(&cache_name(cache, copy)?)? {
            copy += 1;
        }
        match (cache.uid, cache.gid, cache.mode) {
            (0, 0, 0o755) => self.add_volume(mount, cache_name(cache, copy)?),
            owner => self.add_owned(mount, cache_name(cache, copy)?, owner).await?,
        }
        Ok(())
    }

    /// Only a sandbox can give a file to another of its users.
    async fn stage_owned(
        &self,
        dir: PathBuf,
        tree: Arc<dyn Tree>,
        transfer: &Transfer,
    ) -> Result<Digest> {
        let empty = self.builder.base_image("scratch").await?;
        let spec = self.builder.spec(empty.id()).mount(dir, clean(FILLING), MountMode::ReadWrite);
        let filler = Arc::new(Inside::new(self.builder.client.create(spec).await?));
        // No sandbox may make a set-id file on the host.
        let (destination, chmod) = (format!("{FILLING}{FILE}"), Some("ug-s".parse()?));
        let transfer = Transfer { destination, chmod, ..transfer.clone() };
        let digest = copy::send(tree, Arc::new(transfer), &filler).await?;
        filler.sandbox.destroy().await.map(|_| digest)
    }

    async fn add_bind(
        &mut self,
        mount: &Mount,
        tree: Arc<dyn Tree>,
        transfer: Arc<Transfer>,
        source: &str,
    ) -> Result<Digest> {
        let (inner, path) = (tree.clone(), clean(&format!("/{source}")));
        let found = blocking(move || match resolve(&*inner, path.as_ref())? {
            found if found.missing == 0 => inner.stat(&found.path),
            _ => Ok(None),
        });
        let found = found
            .await?
            .ok_or_else(|| Error::invalid(format!("there is no `{source}` to mount")))?;
        if found.kind == Kind::Directory {
            let name = self.temporary_name()?;
            self.add_volume(mount, name.clone());
            return copy::send(tree, transfer, &self.filler(&name).await?).await;
        }
        let dir = self.add_file(&mount.target, mount.read_only)?;
        let is_file = matches!(found.kind, Kind::File(_));
        if is_file && (found.uid, found.gid) != (0, 0) && self.builder.has_many_users() {
            return self.stage_owned(dir, tree, &transfer).await;
        }
        blocking(move || {
            sources::read(&*tree, &transfer, &mut |_, member, content| match member.kind {
                Kind::File(size) => write_file(&dir.join(FILE), member.mode, size, content),
                _ => Err(Error::invalid("only a file or a directory can be mounted")),
            })
        })
        .await
    }
}

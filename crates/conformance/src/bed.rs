use std::cell::RefCell;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use pinfold::units::MIB;
use pinfold::{Capabilities, Client, ErrorKind, Feature, MountMode, Sandbox, SandboxId, Spec};
use tempfile::TempDir;

use crate::{Checked, Target, ensure, eventually, refused};

/// The label by which a case finds all of its sandboxes again.
const LABEL: &str = "pinfold.conformance";

/// What the ids from [`new_id`] start with in this process, so that their traces can be found.
pub fn id_prefix() -> &'static str {
    static PREFIX: LazyLock<String> = LazyLock::new(|| format!("case{:08x}", fastrand::u32(..)));
    &PREFIX
}

/// An id for a case's sandbox.
pub fn new_id() -> SandboxId {
    format!("{}-{}", id_prefix(), SandboxId::random()).parse().expect("it is short and plain")
}

/// One case's sandboxes and host files, all removed when it ends.
pub struct Bed {
    target: Target,
    capabilities: Capabilities,
    dir: TempDir,
    mark: String,
    ids: RefCell<Vec<SandboxId>>,
}

impl Bed {
    pub(crate) fn new(target: Target) -> Checked<Self> {
        Ok(Self {
            capabilities: target.client.capabilities(&target.provider)?,
            dir: tempfile::Builder::new().prefix("case-").tempdir_in(&target.scratch)?,
            mark: format!("mark-{}", SandboxId::random()),
            ids: RefCell::default(),
            target,
        })
    }

    /// The client under test.
    pub fn client(&self) -> &Client {
        &self.target.client
    }

    /// Whether the provider has `feature`.
    pub fn offers(&self, feature: Feature) -> bool {
        self.capabilities.meets(feature)
    }

    /// A word that nothing else on the host contains. It is a valid name for a sandbox.
    pub fn mark(&self) -> &str {
        &self.mark
    }

    /// A name for an image, snapshot or volume that goes when the case ends.
    pub fn name(&self, word: &str) -> String {
        format!("{}-{word}", self.mark)
    }

    /// `bytes`, or a tenth of that on a slow machine.
    pub fn scaled(&self, bytes: u64) -> u64 {
        if self.target.slow { bytes / 10 } else { bytes }
    }

    /// `duration`, or ten times that on a slow machine.
    pub fn stretched(&self, duration: Duration) -> Duration {
        if self.target.slow { duration * 10 } else { duration }
    }

    /// The spec that all of a case's sandboxes must start from.
    pub fn spec(&self) -> Spec {
        let spec = Spec::new().provider(&self.target.provider).label(LABEL, &self.mark);
        if self.target.emulate { spec.emulate() } else { spec }
    }

    /// Creates a sandbox.
    pub async fn create(&self, mut spec: Spec) -> pinfold::Result<Sandbox> {
        self.ids.borrow_mut().push(spec.id.get_or_insert_with(new_id).clone());
        self.client().create(spec).await
    }

    /// Creates a sandbox on default settings.
    pub async fn sandbox(&self) -> pinfold::Result<Sandbox> {
        self.create(self.spec()).await
    }

    /// A path on the host, in the case's own directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Makes a directory on the host.
    pub fn dir(&self, name: &str) -> Checked<PathBuf> {
        fs::create_dir_all(self.path(name))?;
        Ok(self.path(name))
    }

    /// Makes a file on the host, and its parents.
    pub fn file(&self, name: &str, content: impl AsRef<[u8]>, mode: u32) -> Checked<PathBuf> {
        let path = self.path(name);
        path.parent().map(fs::create_dir_all).transpose()?;
        fs::write(&path, content)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(mode))?;
        Ok(path)
    }

    /// The names in a directory on the host, in order, with spaces between them.
    pub fn names(&self, dir: &str) -> Checked<String> {
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        let mut names: Vec<_> = fs::read_dir(self.path(dir))?.flatten().map(name).collect();
        names.sort();
        Ok(names.join(" "))
    }

    /// The ids of the case's sandboxes that exist now.
    pub async fn living(&self) -> Checked<Vec<SandboxId>> {
        let all = self.client().list().await?.into_iter();
        let own = all.filter(|info| info.spec.labels.get(LABEL) == Some(&self.mark));
        Ok(own.map(|info| info.id).collect())
    }

    /// Waits until the provider no longer knows `id`.
    pub async fn gone(&self, id: &SandboxId) -> Checked {
        let is_gone = async || Ok(self.client().find(id.as_str()).await?.is_none());
        eventually("the sandbox to be gone", is_gone).await
    }

    /// Asks for a feature that the provider lacks, and returns the refusal.
    pub(crate) async fn refusal_of(&self, feature: Feature) -> Checked<String> {
        let id = new_id();
        let spec = self.spec().id(id.clone());
        let mount = |mode| spec.clone().mount(self.dir.path(), "/mnt", mode);
        let spec = match feature {
            Feature::CpuLimit => spec.cpus(1.0),
            Feature::MemoryLimit => spec.memory(64 * MIB),
            Feature::PidsLimit => spec.pids(64),
            Feature::DiskLimit => spec.disk(64 * MIB),
            Feature::MountRo => mount(MountMode::ReadOnly),
            Feature::MountRw => mount(MountMode::ReadWrite),
            Feature::MountCow => mount(MountMode::CopyOnWrite),
            Feature::Rootfs => spec.rootfs(self.dir.path()),
            Feature::Volume => spec.volume(self.name("refused").parse()?, "/mnt"),
            Feature::Emulation => spec.emulate(),
            Feature::Detach => spec.detached(),
            Feature::Timeout => spec.ttl(Duration::from_secs(60)),
            _ => spec.need(feature),
        };
        let error = refused(self.create(spec).await, ErrorKind::Unsupported)?;
        ensure!(error.hint().is_some(), "the refusal has no hint: {error:#}");
        ensure!(self.client().find(id.as_str()).await?.is_none(), "a refused sandbox exists");
        Ok(format!("{error:#}"))
    }

    pub(crate) async fn clear(self) -> Checked {
        for id in self.ids.take().into_iter().chain(self.living().await?) {
            if let Some(sandbox) = self.client().find(id.as_str()).await? {
                sandbox.destroy().await?;
            }
        }
        let images = self.client().images();
        for name in images.list().await?.into_iter().filter_map(|image| image.name) {
            if name.starts_with(&self.mark) {
                images.remove(&name).await?;
            }
        }
        for volume in self.client().volumes().await? {
            if volume.name.as_str().starts_with(&self.mark) {
                self.client().remove_volume(&volume.name).await?;
            }
        }
        Ok(self.dir.close()?)
    }
}

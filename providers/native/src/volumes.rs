//! Named volumes: directories in the provider's home, mounted like any other.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use pinfold_core::units::now_ms;
use pinfold_core::{
    Context, Error, ErrorKind, Result, SandboxId, Spec, VolumeInfo, VolumeName, Volumes,
    async_trait,
};
use pinfold_native_plan::Task;
use pinfold_native_plan::layout::FILES;
use serde::{Deserialize, Serialize};

use crate::clerk::{Office, blocking};
use crate::scratch::{Lock, Locked, make_private};
use crate::{NAME, Native};

const VOLUMES: &str = "volumes";
const RECORD: &str = "volume.json";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    created_ms: u64,
}

fn cannot_open(name: &VolumeName) -> impl Fn() -> String {
    move || format!("cannot open the volume `{name}`")
}

fn users(name: &VolumeName, specs: &[(SandboxId, Spec)]) -> Vec<SandboxId> {
    let has_it = |spec: &Spec| spec.volumes.iter().any(|volume| volume.name == *name);
    specs.iter().filter(|(_, spec)| has_it(spec)).map(|(id, _)| id.clone()).collect()
}

impl Office {
    fn volume(&self, name: &VolumeName) -> PathBuf {
        self.home.path().join(VOLUMES).join(name.as_str())
    }

    /// What sandboxes see of a volume.
    pub(crate) fn volume_files(&self, name: &VolumeName) -> PathBuf {
        self.volume(name).join(FILES)
    }

    /// Makes a volume if it is missing, and keeps it from being removed.
    fn hold_volume(&self, name: &VolumeName) -> Result<Lock> {
        let hold = || loop {
            match Lock::shared(&self.volume(name))? {
                Locked::Yes(lock) => return self.volume_record(name).map(|_| lock),
                Locked::Busy => std::thread::sleep(Duration::from_millis(1)),
                Locked::Missing => self.make_volume(name)?,
            }
        };
        hold().with_context(cannot_open(name))
    }

    fn make_volume(&self, name: &VolumeName) -> io::Result<()> {
        let Some((draft, _lock)) = self.draft(SandboxId::random().as_str())? else { return Ok(()) };
        let files = draft.join(FILES);
        fs::create_dir(&files)?;
        fs::set_permissions(&files, fs::Permissions::from_mode(0o755))?;
        self.hand_over(&files)?;
        let created_ms = now_ms();
        let mut record = File::create(draft.join(RECORD))?;
        record.write_all(&serde_json::to_vec(&Record { format: FORMAT, created_ms })?)?;
        record.sync_all()?;
        File::open(&draft)?.sync_all()?;
        let all = self.home.path().join(VOLUMES);
        make_private(&all)?;
        match fs::rename(&draft, self.volume(name)) {
            // Another process made it first.
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {
                fs::remove_dir_all(draft)
            }
            named => named.and_then(|()| File::open(all)?.sync_all()),
        }
    }

    fn volume_record(&self, name: &VolumeName) -> io::Result<Record> {
        match serde_json::from_slice(&fs::read(self.volume(name).join(RECORD))?)? {
            record @ Record { format: FORMAT, .. } => Ok(record),
            Record { format, .. } => Err(Error::new(
                ErrorKind::Unsupported,
                format!("the volume `{name}` is stored in format {format}"),
            )
            .with_hint("use the newer pinfold that made it")
            .into()),
        }
    }

    fn describe_volume(
        &self,
        name: &VolumeName,
        specs: &[(SandboxId, Spec)],
    ) -> Result<VolumeInfo> {
        Ok(VolumeInfo {
            name: name.clone(),
            provider: NAME.into(),
            created_ms: self.volume_record(name).with_context(cannot_open(name))?.created_ms,
            size: pinfold_wire::decode(&self.run(Task::Measure(self.volume_files(name)))?)?,
            used_by: users(name, specs),
        })
    }

    fn list_volumes(&self) -> Result<Vec<VolumeInfo>> {
        let (specs, mut volumes) = (self.home.specs()?, Vec::new());
        let entries = fs::read_dir(self.home.path().join(VOLUMES)).into_iter().flatten().flatten();
        for name in entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
            match self.describe_volume(&name, &specs) {
                // It was removed meanwhile.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                described => volumes.push(described?),
            }
        }
        Ok(volumes)
    }

    fn remove_volume(&self, name: &VolumeName) -> Result<bool> {
        let path = self.volume(name);
        let in_use = || Error::new(ErrorKind::Conflict, format!("the volume `{name}` is in use"));
        // A create has it locked until its sandbox has a record.
        let lock = match Lock::exclusive(&path).with_context(cannot_open(name))? {
            Locked::Yes(lock) => lock,
            Locked::Busy => return Err(in_use().with_cause("another process is opening it")),
            Locked::Missing => return Ok(false),
        };
        let users: Vec<_> =
            users(name, &self.home.specs()?).iter().map(ToString::to_string).collect();
        match users.is_empty() {
            true => self.discard(&path, lock).map(|()| true),
            false => Err(in_use()
                .with_hint(format!("first remove what has it: `pinfold rm {}`", users.join(" ")))),
        }
    }
}

impl Native {
    /// Makes the volumes of a sandbox that are missing, and keeps them all from being removed.
    pub(crate) async fn hold_volumes(&self, spec: &Spec) -> Result<Vec<Lock>> {
        if spec.volumes.is_empty() {
            return Ok(Vec::new());
        }
        let (office, volumes) = (self.office(), spec.volumes.clone());
        blocking(move || volumes.iter().map(|volume| office.hold_volume(&volume.name)).collect())
            .await
    }
}

#[async_trait]
impl Volumes for Native {
    async fn create(&self, name: &VolumeName) -> Result<()> {
        let (office, name) = (self.office(), name.clone());
        blocking(move || office.hold_volume(&name).map(drop)).await
    }

    async fn list(&self) -> Result<Vec<VolumeInfo>> {
        let office = self.office();
        // Providers with an engine have the same ones.
        if self.engine.is_some() {
            Ok(Vec::new())
        } else {
            blocking(move || office.list_volumes()).await
        }
    }

    async fn remove(&self, name: &VolumeName) -> Result<bool> {
        // A tied sandbox that has just ended may still be taking its record away.
        for id in users(name, &self.home.specs()?) {
            self.settled_entry(&id).await?;
        }
        let (office, name) = (self.office(), name.clone());
        blocking(move || office.remove_volume(&name)).await
    }
}

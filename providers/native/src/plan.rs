//! From what the user asked for to what the launcher does.

use std::path::{Path, PathBuf};

use pinfold_core::units::GIB;
use pinfold_core::{
    Context, Enforcement, Error, Feature, Lifetime, Limit, LimitsInForce, Mount, MountMode, Result,
    Root, SandboxId, Spec,
};
use pinfold_native_plan::{Base, Disk, HOSTNAME, Plan, Site};
use pinfold_tree::default_reserve;

use crate::Native;
use crate::images::Ready;
use crate::record::Record;

pub(crate) const MAX_DEFAULT_MEMORY: u64 = 8 * GIB;
pub(crate) const DEFAULT_PIDS: u32 = 4096;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

impl Native {
    /// Checks the host paths in `spec`, and makes them independent of the caller's directory.
    pub(crate) fn settle(&self, spec: &Spec) -> Result<Spec> {
        let mut spec = spec.clone();
        let settle = |path: &Path, verb: &str, must_be_dir: bool| -> Result<PathBuf> {
            let failure = || format!("cannot {verb} `{}`", path.display());
            let canonical = path.canonicalize().with_context(failure)?;
            if [self.home.path(), self.home.store()].iter().any(|dir| canonical.starts_with(dir)) {
                return Err(
                    Error::invalid(failure()).with_cause("it is part of pinfold's own state")
                );
            }
            if must_be_dir && !canonical.is_dir() {
                return Err(Error::invalid(failure()).with_cause("it is not a directory"));
            }
            Ok(canonical)
        };
        if let Root::Directory(rootfs) = &mut spec.root {
            *rootfs = settle(rootfs, "use the root filesystem", true)?;
        }
        for mount in &mut spec.mounts {
            mount.host = settle(&mount.host, "mount", mount.mode == MountMode::CopyOnWrite)?;
        }
        spec.mounts.sort_by(|a, b| a.guest.cmp(&b.guest));
        Ok(spec)
    }

    /// The record of a sandbox that is about to start, with the defaults filled in.
    pub(crate) fn record(&self, id: &SandboxId, spec: Spec) -> Result<Record> {
        let hard = |value| Limit { value, enforcement: Enforcement::Hard };
        let held = |feature| {
            if self.capabilities.meets(feature) { Enforcement::Hard } else { Enforcement::Soft }
        };
        let most = self.engine.as_ref().map_or(u64::MAX, |engine| engine.max_default_memory());
        let system = rustix::system::sysinfo();
        let half_of_memory = system.totalram * u64::from(system.mem_unit) / 2;
        let (reserve, _) = self.disk_reserve_and_free(&spec)?;
        let limits = LimitsInForce {
            cpus: spec
                .limits
                .cpus
                .map(|value| Limit { value, enforcement: held(Feature::CpuLimit) }),
            memory: Some(Limit {
                value: spec
                    .limits
                    .memory
                    .unwrap_or(half_of_memory.min(MAX_DEFAULT_MEMORY).min(most)),
                enforcement: held(Feature::MemoryLimit),
            }),
            pids: Some(Limit {
                value: spec.limits.pids.unwrap_or(DEFAULT_PIDS),
                enforcement: held(Feature::PidsLimit),
            }),
            disk: spec.limits.disk.map(hard),
            disk_reserve: Some(Limit { value: reserve, enforcement: Enforcement::Soft }),
        };
        let cgroups = self.host.cgroups.as_ref().ok().map(|hierarchy| hierarchy.place(id));
        Ok(Record::new(spec, limits, cgroups))
    }

    pub(crate) fn site(&self, id: &SandboxId, record: Option<&Record>, encoded: Vec<u8>) -> Site {
        Site {
            home: self.home.path().into(),
            store: self.home.store().into(),
            id: id.clone(),
            name: record.and_then(|record| record.spec.name.clone()),
            record: encoded,
            mount_points: record
                .iter()
                .flat_map(|it| self.mounts(&it.spec))
                .map(|it| it.guest)
                .collect(),
            cgroups: record.and_then(|record| record.cgroups.clone()),
            ids: self.host.ids(),
        }
    }

    /// A sandbox's mounts and volumes, in the order that names their layers on disk.
    fn mounts(&self, spec: &Spec) -> Vec<Mount> {
        let volumes = spec.volumes.iter().map(|volume| Mount {
            host: self.office().volume_files(&volume.name),
            guest: volume.guest.clone(),
            mode: if volume.read_only { MountMode::ReadOnly } else { MountMode::ReadWrite },
        });
        let mut mounts: Vec<Mount> = spec.mounts.iter().cloned().chain(volumes).collect();
        mounts.sort_by(|a, b| a.guest.cmp(&b.guest));
        mounts
    }

    pub(crate) fn plan(
        &self,
        id: &SandboxId,
        record: &Record,
        image: Option<&Ready>,
        restart: bool,
    ) -> Result<Plan> {
        let Record { spec, limits, .. } = record;
        let (memory, pids) = record.memory_and_pids();
        let base = match (&spec.root, image) {
            (_, Some(Ready { image, layers, ids, .. })) => Base::Image {
                layers: layers.iter().rev().map(|layer| layer.path.clone()).collect(),
                on_host: image.is_on_host(),
                user: *ids,
            },
            (Root::Directory(rootfs), _) => Base::Directory(rootfs.clone()),
            _ => Base::Host,
        };
        let (env, workdir) = match base {
            Base::Host | Base::Image { on_host: true, .. } => (
                vec![("PATH", format!("/root/.local/bin:{PATH}")), ("LANG", "C.UTF-8".into())],
                None,
            ),
            _ => (vec![("PATH", PATH.into())], Some("/".into())),
        };
        let settings = image.map(|ready| &ready.image.config.config);
        let image_env = settings
            .into_iter()
            .flat_map(|it| it.variables())
            .map(|(key, value)| (key, value.into()));
        let env = env.into_iter().chain([("HOSTNAME", HOSTNAME.into())]).chain(image_env);
        let image_dir = settings.map(|it| &it.working_dir).filter(|dir| !dir.is_empty());
        Ok(Plan {
            site: self.site(id, Some(record), record.encode()?),
            launcher: self.home.launcher(),
            restart,
            owner: (spec.lifetime == Lifetime::Tied).then(|| std::process::id() as i32),
            keep: record.keep(),
            mounts: self.mounts(spec),
            env: env.map(|(key, value)| (key.into(), value)).chain(spec.variables()).collect(),
            user: image.map_or(&spec.user, |ready| &ready.user).clone(),
            workdir: spec
                .workdir
                .clone()
                .or_else(|| Some(Path::new("/").join(image_dir?)))
                .or(workdir),
            base,
            cpus: spec.limits.cpus,
            memory,
            pids,
            disk: spec
                .limits
                .disk
                .map(|size| Disk { size, mkfs: self.host.mkfs.clone().unwrap_or_default() }),
            disk_reserve: limits
                .disk_reserve
                .map_or(default_reserve(u64::MAX), |limit| limit.value),
            enclosure: None,
        })
    }
}

//! What is stored about a sandbox.

use pinfold_core::units::now_ms;
use pinfold_core::{Error, ErrorKind, Lifetime, LimitsInForce, MountMode, Result, Spec};
use pinfold_native_plan::{Cgroups, Keep};
use serde::{Deserialize, Serialize};

use crate::plan::{DEFAULT_PIDS, MAX_DEFAULT_MEMORY};

/// Raise this, and add a migration, for any change that older records would not survive.
/// Format 2 added images and volumes, and format 3 network rules, secrets and timeouts. An older
/// reader would take those for absent.
const FORMAT: u32 = 3;
/// The format of one that has an engine, which an older reader would start without it.
const ENGINE_FORMAT: u32 = 4;

/// The engine that runs a sandbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Engaged {
    pub(crate) name: String,
    pub(crate) facts: crate::Facts,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    format: u32,
    pub(crate) created_ms: u64,
    /// With its host paths made canonical.
    pub(crate) spec: Spec,
    pub(crate) limits: LimitsInForce,
    pub(crate) cgroups: Option<Cgroups>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) engine: Option<Engaged>,
}

impl Record {
    pub(crate) fn new(spec: Spec, limits: LimitsInForce, cgroups: Option<Cgroups>) -> Self {
        Self { format: FORMAT, created_ms: now_ms(), spec, limits, cgroups, engine: None }
    }

    pub(crate) fn engage(&mut self, engine: Engaged) {
        (self.format, self.engine) = (ENGINE_FORMAT, Some(engine));
    }

    /// The name of the provider that an encoded record belongs to. One that cannot be read is ours.
    pub(crate) fn provider(bytes: &[u8]) -> String {
        #[derive(Deserialize)]
        struct Part {
            engine: Engaged,
        }
        // Looked for first, since every command that names a sandbox comes through here.
        let is_plain = bytes.starts_with(br#"{"format":3,"#);
        let part = (!is_plain).then(|| serde_json::from_slice::<Part>(bytes).ok()).flatten();
        part.map_or_else(|| crate::NAME.into(), |part| part.engine.name)
    }

    pub(crate) fn memory_and_pids(&self) -> (u64, u32) {
        let LimitsInForce { memory, pids, .. } = self.limits;
        (memory.map_or(MAX_DEFAULT_MEMORY, |it| it.value), pids.map_or(DEFAULT_PIDS, |it| it.value))
    }

    pub(crate) fn encode(&self) -> Result<Vec<u8>> {
        serde_json::to_vec(self)
            .map_err(|error| Error::invalid("a sandbox's paths must be UTF-8").with_cause(error))
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let damaged =
            |error| Error::new(ErrorKind::Io, "the sandbox's record is damaged").with_cause(error);
        match serde_json::from_slice::<Versioned>(bytes).map_err(damaged)?.format {
            1..=ENGINE_FORMAT => serde_json::from_slice(bytes).map_err(damaged),
            other => Err(Error::new(
                ErrorKind::Unsupported,
                format!("the sandbox is stored in format {other}"),
            )
            .with_hint("use the newer pinfold that made it")),
        }
    }

    pub(crate) fn has_cow(&self) -> bool {
        self.spec.mounts.iter().any(|mount| mount.mode == MountMode::CopyOnWrite)
    }

    /// Whether it can change files that others see.
    pub(crate) fn shares_writes(&self) -> bool {
        self.spec.mounts.iter().any(|mount| mount.mode == MountMode::ReadWrite)
            || self.spec.volumes.iter().any(|volume| !volume.read_only)
    }

    /// What outlives its processes.
    pub(crate) fn keep(&self) -> Keep {
        match self.spec.lifetime {
            Lifetime::Detached => Keep::Everything,
            Lifetime::Tied if self.spec.keep_changes && self.has_cow() => Keep::IfChanged,
            Lifetime::Tied => Keep::Nothing,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use pinfold_core::{Feature, Isolation, Network, OnTimeout, Secret};

    use super::*;

    #[test]
    fn a_record_of_format_1_opens_whole() {
        let record = Record::decode(include_bytes!("../tests/record-1.json")).unwrap();
        let spec = Spec::new()
            .name("web")
            .need(Isolation::Container)
            .need(Feature::Pause)
            .rootfs("/srv/root");
        let spec =
            spec.cpus(1.5).mount("/src", "/work", MountMode::CopyOnWrite).env("A", "b").user("app");
        assert_eq!(record.spec, spec.workdir("/work").label("k", "v").detached());
        assert_eq!(record.limits.memory.unwrap().value, 1 << 30);
        assert_eq!(
            record.cgroups,
            Some(Cgroups::V2 { dir: "/sys/fs/cgroup/pinfold/x".into(), cpu: true })
        );
        assert_eq!(Record::decode(&record.encode().unwrap()), Ok(record));
    }

    #[test]
    fn a_record_of_format_2_opens_whole() {
        let record = Record::decode(include_bytes!("../tests/record-2.json")).unwrap();
        let mut spec = Spec::new().from_snapshot("ready");
        spec.volumes.push("data:/data:ro".parse().unwrap());
        spec.origin.image = Some(pinfold_core::Digest::from_bytes([1; 32]));
        spec.origin.forked_from_ms = Some(1_798_800_000_000);
        assert_eq!(record.spec, spec);
    }

    #[test]
    fn a_record_of_format_3_opens_whole() {
        let record = Record::decode(include_bytes!("../tests/record-3.json")).unwrap();
        let mut spec = Spec::new()
            .allow("api.example.com:443".parse().unwrap())
            .deny("*.example.org".parse().unwrap())
            .secret(Secret::new("TOKEN", "api.example.com", "a value that is not stored").unwrap())
            .detached()
            .ttl(Duration::from_secs(3600))
            .idle(Duration::ZERO)
            .on_timeout(OnTimeout::Pause);
        (spec.network, spec.origin.adds_trust) = (Network::Public, true);
        assert_eq!(record.spec, spec);
        assert_eq!(Record::decode(&record.encode().unwrap()), Ok(record));
    }

    #[test]
    fn a_record_of_format_4_opens_whole() {
        let stored = include_bytes!("../tests/record-4.json");
        let record = Record::decode(stored).unwrap();
        let mut spec = Spec::new().from_snapshot("ready").need(Feature::Docker).emulate();
        spec.origin.resumes = true;
        assert_eq!((&record.spec, Record::provider(stored)), (&spec, "vm".into()));
        assert_eq!(record.engine.as_ref().unwrap().facts["kernel"], "caca351aca47");
        assert_eq!(Record::decode(&record.encode().unwrap()), Ok(record));
        assert_eq!(Record::provider(include_bytes!("../tests/record-1.json")), "native");
    }

    #[test]
    fn a_newer_format_is_refused_by_name() {
        assert!(Record::decode(br#"{"format": 5}"#).unwrap_err().to_string().contains("format 5"));
    }
}

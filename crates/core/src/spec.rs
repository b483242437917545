use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::command::check_variable;
use crate::id::check_name;
use crate::units::{MIB, format_size};
use crate::{
    Digest, Egress, Error, ErrorKind, Feature, Isolation, Lifetime, Mount, MountMode, Need,
    Network, OnTimeout, Result, Rule, SandboxId, Secret, VolumeMount, VolumeName, inside,
};

const MIN_MEMORY: u64 = 4 * MIB;
const MIN_DISK: u64 = 8 * MIB;
const MIN_CPUS: f64 = 0.01;
const MAX_PIDS: u32 = 1 << 22;
const MAX_MOUNTS: usize = 200;
const MAX_SECRETS: usize = 100;

/// Between them, these reach OpenSSL, Go, curl, git, pip, uv, Requests, Node, npm, Deno, cargo and AWS.
const TRUST_VARIABLES: [&str; 11] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "NPM_CONFIG_CAFILE",
    "DENO_CERT",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];

/// What a sandbox's files start from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Root {
    /// The host's `/usr`, read-only, under a made-up `/etc`.
    #[default]
    Host,
    /// A directory on the host. The sandbox's changes never reach it.
    Directory(PathBuf),
    /// An OCI image, by reference.
    Image(String),
    /// A snapshot, by name or id. Unlike an image, it is never pulled.
    Snapshot(String),
}

/// Where a sandbox's files really came from. The client fills this in.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Origin {
    /// The image in the local store that its root named when it was created.
    pub image: Option<Digest>,
    /// For a fork: when the first of its line was created, in milliseconds since the Unix epoch.
    pub forked_from_ms: Option<u64>,
    /// Whether it is given authorities to trust besides its image's: for secrets, or a company's.
    pub adds_trust: bool,
    /// Whether it began with the processes that are saved with its image.
    pub resumes: bool,
}

/// The limits that the user named. Each is hard or refused; one left out gets a safe default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    /// CPU time, in cores.
    pub cpus: Option<f64>,
    /// Memory, in bytes.
    pub memory: Option<u64>,
    /// Processes and threads at once.
    pub pids: Option<u32>,
    /// What the sandbox may store, in bytes.
    pub disk: Option<u64>,
}

/// The description of a sandbox. The default is the `host` image with no network and no mounts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Spec {
    /// Creating twice with one id and the same spec gives the same sandbox. Random if left out.
    pub id: Option<SandboxId>,
    /// A name to use in place of the id.
    pub name: Option<String>,
    /// The provider, by name or alias. Left out, it is the client's default.
    pub provider: Option<String>,
    /// Demands beyond those that the other fields imply.
    pub needs: Vec<Need>,
    /// What its files start from.
    pub root: Root,
    /// Its limits.
    pub limits: Limits,
    /// Host paths that it sees.
    pub mounts: Vec<Mount>,
    /// Named volumes that it sees.
    pub volumes: Vec<VolumeMount>,
    /// What it can reach, before any rule.
    pub network: Network,
    /// What it can reach besides.
    pub allow: Vec<Rule>,
    /// What it cannot reach, whatever allowed it.
    pub deny: Vec<Rule>,
    /// The credentials that it can use, and not see.
    pub secrets: Vec<Secret>,
    /// Variables for every command, over the image's.
    pub env: BTreeMap<String, String>,
    /// Where commands start. It is made if it is missing.
    pub workdir: Option<PathBuf>,
    /// The sandbox's user, as `USER[:GROUP]` by name or number.
    pub user: Option<String>,
    /// Notes of the caller's own.
    pub labels: BTreeMap<String, String>,
    /// Settings of the provider's own.
    pub options: BTreeMap<String, String>,
    /// Whether its CPUs are emulated. Nobody promises that an emulator holds hostile code, so its
    /// isolation is then only that of the container around the emulator.
    pub emulate: bool,
    /// A class of GPU.
    pub gpu: Option<String>,
    /// Where a hosted provider runs it.
    pub region: Option<String>,
    /// How long it lives.
    pub lifetime: Lifetime,
    /// How long after its creation it times out, in milliseconds.
    pub ttl_ms: Option<u64>,
    /// How long it may be idle, in milliseconds; 0 is for ever. See [`Spec::idle_limit`].
    pub idle_ms: Option<u64>,
    /// What happens when it times out.
    pub on_timeout: OnTimeout,
    /// Whether a tied sandbox that changed a `cow` mount is kept, stopped, when its owner ends.
    pub keep_changes: bool,
    /// Where its files came from, once it exists.
    pub origin: Origin,
}

impl Spec {
    /// The default spec.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the id.
    pub fn id(self, id: SandboxId) -> Self {
        Self { id: Some(id), ..self }
    }

    /// Sets the name.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Chooses the provider.
    pub fn provider(self, provider: impl Into<String>) -> Self {
        Self { provider: Some(provider.into()), ..self }
    }

    /// Demands a feature or a class of isolation.
    pub fn need(mut self, need: impl Into<Need>) -> Self {
        self.needs.push(need.into());
        self
    }

    /// Starts from an image: `host`, or an OCI reference.
    pub fn image(self, reference: impl Into<String>) -> Self {
        let reference = reference.into();
        Self { root: if reference == "host" { Root::Host } else { Root::Image(reference) }, ..self }
    }

    /// Starts from a snapshot.
    pub fn from_snapshot(self, name: impl Into<String>) -> Self {
        Self { root: Root::Snapshot(name.into()), ..self }
    }

    /// Starts from a directory on the host.
    pub fn rootfs(self, directory: impl Into<PathBuf>) -> Self {
        Self { root: Root::Directory(directory.into()), ..self }
    }

    /// Limits CPU time, in cores.
    pub fn cpus(mut self, cpus: f64) -> Self {
        self.limits.cpus = Some(cpus);
        self
    }

    /// Limits memory, in bytes.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.limits.memory = Some(bytes);
        self
    }

    /// Limits processes and threads.
    pub fn pids(mut self, count: u32) -> Self {
        self.limits.pids = Some(count);
        self
    }

    /// Limits what the sandbox stores, in bytes.
    pub fn disk(mut self, bytes: u64) -> Self {
        self.limits.disk = Some(bytes);
        self
    }

    /// Shows a host path inside.
    pub fn mount(
        mut self,
        host: impl Into<PathBuf>,
        guest: impl Into<PathBuf>,
        mode: MountMode,
    ) -> Self {
        self.mounts.push(Mount { host: host.into(), guest: guest.into(), mode });
        self
    }

    /// Shows a named volume inside, writable. It is made if it is missing.
    pub fn volume(mut self, name: VolumeName, guest: impl Into<PathBuf>) -> Self {
        self.volumes.push(VolumeMount { name, guest: guest.into(), read_only: false });
        self
    }

    /// Sets what the sandbox can reach.
    pub fn network(self, network: Network) -> Self {
        Self { network, ..self }
    }

    /// Lets it reach some hosts.
    pub fn allow(mut self, rule: Rule) -> Self {
        self.allow.push(rule);
        self
    }

    /// Keeps it from some hosts.
    pub fn deny(mut self, rule: Rule) -> Self {
        self.deny.push(rule);
        self
    }

    /// Lets it use a secret, and reach the secret's host: on port 443, unless another is named.
    pub fn secret(mut self, secret: Secret) -> Self {
        self.secrets.push(secret);
        self
    }

    /// Replaces its whole network policy.
    pub fn with_egress(self, Egress { network, allow, deny }: Egress) -> Self {
        Self { network, allow, deny, ..self }
    }

    /// Its network policy.
    pub fn egress(&self) -> Egress {
        Egress { network: self.network, allow: self.allow.clone(), deny: self.deny.clone() }
    }

    /// The variables that a provider gives every command, each over those before it.
    pub fn variables(&self) -> impl Iterator<Item = (String, String)> {
        let trust = TRUST_VARIABLES.iter().filter(|_| self.origin.adds_trust);
        let trust = trust.map(|name| (name.to_string(), inside::TRUST_FILE.into()));
        let placeholders = self.secrets.iter().map(|it| (it.variable.clone(), it.placeholder()));
        trust.chain(placeholders).chain(self.env.clone())
    }

    /// Sets a variable for every command.
    pub fn env(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(key.into(), value.into());
        self
    }

    /// Sets where commands start.
    pub fn workdir(self, directory: impl Into<PathBuf>) -> Self {
        Self { workdir: Some(directory.into()), ..self }
    }

    /// Sets the sandbox's user.
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()), ..self }
    }

    /// Adds a label.
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert(key.into(), value.into());
        self
    }

    /// Sets one of the provider's own settings.
    pub fn option(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.options.insert(key.into(), value.into());
        self
    }

    /// Has its CPUs emulated, for a host without KVM.
    pub fn emulate(self) -> Self {
        Self { emulate: true, ..self }
    }

    /// Its boundary on a provider whose own is `class`.
    pub fn isolation(&self, class: Isolation) -> Isolation {
        if self.emulate { class.min(Isolation::Container) } else { class }
    }

    /// Keeps a tied sandbox, stopped, if it has changed a `cow` mount when its owner ends.
    pub fn keep_changes(self, keep_changes: bool) -> Self {
        Self { keep_changes, ..self }
    }

    /// Everything that a provider must meet to honour this spec.
    pub fn demands(&self) -> impl Iterator<Item = Need> {
        // Listed without `..`, so that a new field cannot be ignored by mistake.
        let Self {
            needs,
            root,
            limits: Limits { cpus, memory, pids, disk },
            mounts,
            volumes,
            secrets,
            emulate,
            gpu,
            region,
            lifetime,
            keep_changes,
            // These have lists of their own, which are added below.
            network: _,
            allow: _,
            deny: _,
            ttl_ms: _,
            idle_ms: _,
            on_timeout: _,
            id: _,
            name: _,
            provider: _,
            env: _,
            workdir: _,
            user: _,
            labels: _,
            options: _,
            origin: _,
        } = self;
        let root = match root {
            Root::Host => Feature::HostImage,
            Root::Directory(_) => Feature::Rootfs,
            Root::Image(_) => Feature::OciImage,
            Root::Snapshot(_) => Feature::Snapshot,
        };
        let mounted = |mode| mounts.iter().any(|mount| mount.mode == mode);
        let implied = [
            (true, root),
            (cpus.is_some(), Feature::CpuLimit),
            (memory.is_some(), Feature::MemoryLimit),
            (pids.is_some(), Feature::PidsLimit),
            (disk.is_some(), Feature::DiskLimit),
            (mounted(MountMode::ReadOnly), Feature::MountRo),
            (mounted(MountMode::ReadWrite), Feature::MountRw),
            (mounted(MountMode::CopyOnWrite), Feature::MountCow),
            (mounted(MountMode::CopyOnWrite) && *keep_changes, Feature::Stop),
            (!volumes.is_empty(), Feature::Volume),
            (!secrets.is_empty(), Feature::Secret),
            (*emulate, Feature::Emulation),
            (gpu.is_some(), Feature::Gpu),
            (region.is_some(), Feature::Region),
            (*lifetime == Lifetime::Detached, Feature::Detach),
        ];
        let implied = implied.into_iter().filter_map(|(asked, need)| asked.then_some(need));
        let implied = implied.chain(self.egress().demands()).chain(self.timeout_demands());
        needs.iter().copied().chain(implied.map(Into::into))
    }

    /// Rejects what no provider could honour.
    pub fn validate(&self) -> Result<()> {
        self.name.iter().try_for_each(|name| check_name("sandbox name", name))?;
        self.env
            .iter()
            .try_for_each(|(key, value)| check_variable(key.as_ref(), value.as_ref()))?;
        self.workdir.iter().try_for_each(|dir| check_guest_path("working directory", dir))?;
        self.limits.validate()?;
        self.egress().validate()?;
        if self.secrets.len() > MAX_SECRETS {
            let message = format!("a sandbox can have at most {MAX_SECRETS} secrets");
            return Err(Error::invalid(message));
        }
        if let Some(secret) = self.secrets.iter().find(|it| self.env.contains_key(&it.variable)) {
            let message = format!("`{}` is both a secret and a plain variable", secret.variable);
            return Err(Error::invalid(message).with_hint("leave it out of `--env`"));
        }
        let is_beyond =
            |need: &&Need| matches!(need, Need::Isolation(it) if self.isolation(*it) < *it);
        if let Some(need) = self.needs.iter().find(is_beyond) {
            return Err(Error::new(
                ErrorKind::Unsupported,
                format!("an emulated machine cannot give `{need}`"),
            )
            .with_cause("QEMU makes no security promise for emulation")
            .with_hint("leave out `--emulate`; `pinfold doctor` says whether KVM works here"));
        }
        if self.ttl_ms == Some(0) {
            return Err(Error::invalid("a time to live must be longer than 0")
                .with_hint("leave it out for none"));
        }
        let mounts = self.mounts.iter().map(|mount| &mount.guest);
        let places: Vec<_> = mounts.chain(self.volumes.iter().map(|it| &it.guest)).collect();
        if places.len() > MAX_MOUNTS {
            return Err(Error::invalid(format!("a sandbox can have at most {MAX_MOUNTS} mounts")));
        }
        for (index, guest) in places.iter().enumerate() {
            check_guest_path("mount point", guest)?;
            if guest.parent().is_none() {
                return Err(Error::invalid("a mount cannot replace `/`")
                    .with_hint("use `--rootfs DIR` to choose the root filesystem"));
            }
            if places[..index].contains(guest) {
                return Err(Error::invalid(format!("`{}` is mounted twice", guest.display())));
            }
        }
        Ok(())
    }
}

impl Limits {
    fn validate(&self) -> Result<()> {
        for (what, bytes, least) in
            [("memory", self.memory, MIN_MEMORY), ("disk", self.disk, MIN_DISK)]
        {
            if let Some(bytes) = bytes.filter(|bytes| *bytes < least) {
                let (bytes, least) = (format_size(bytes), format_size(least));
                return Err(Error::invalid(format!("a {what} limit of {bytes} is too small"))
                    .with_hint(format!("give at least {least}, with a unit, such as `512m`")));
            }
        }
        if let Some(cpus) = self.cpus.filter(|cpus| !(cpus.is_finite() && *cpus >= MIN_CPUS)) {
            return Err(Error::invalid(format!("{cpus} is not a usable number of CPUs"))
                .with_hint(format!("give at least {MIN_CPUS}")));
        }
        if let Some(pids) = self.pids.filter(|pids| !(1..=MAX_PIDS).contains(pids)) {
            return Err(Error::invalid(format!("{pids} is not a usable process limit"))
                .with_hint(format!("give a number from 1 to {MAX_PIDS}")));
        }
        Ok(())
    }
}

fn check_guest_path(what: &str, path: &Path) -> Result<()> {
    match path.has_root() && path.components().all(|part| part != Component::ParentDir) {
        true => Ok(()),
        false => Err(Error::invalid(format!(
            "the {what} `{}` must be an absolute path without `..`",
            path.display()
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nonsense_is_rejected_before_any_provider_sees_it() {
        let mount = |guest| Spec::new().mount("/a", guest, MountMode::ReadOnly);
        let bad = [
            Spec::new().name("a/b"),
            Spec::new().memory(512),
            Spec::new().disk(0),
            Spec::new().cpus(f64::NAN),
            Spec::new().pids(0),
            Spec::new().env("A=B", ""),
            Spec::new().workdir("here"),
            mount("/"),
            mount("/w/../x"),
            mount("/w").mount("/b", "/w/", MountMode::ReadWrite),
        ];
        for spec in bad {
            assert!(spec.validate().is_err(), "{spec:?}");
        }
        assert_eq!(mount("/w").memory(64 * MIB).validate(), Ok(()));
    }
}

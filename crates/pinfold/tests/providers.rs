//! Choosing a provider, and refusing what it cannot do, with providers that only record their calls.

use std::path::Path;
use std::sync::{Arc, Mutex};

use pinfold::provider::{Connection, Created, Provider, async_trait};
use pinfold::units::MIB;
use pinfold::{
    Capabilities, Check, Client, Command, CommandId, Error, ErrorKind, Feature, Isolation,
    MountMode, Network, Registration, Result, SandboxId, SandboxInfo, Shortfall, Spec,
    TerminalSize,
};
use tempfile::TempDir;

type Calls = Arc<Mutex<Vec<String>>>;

struct Fake {
    name: &'static str,
    capabilities: Capabilities,
    calls: Calls,
}

impl Fake {
    fn note<T>(&self, call: &str) -> Result<T> {
        self.calls.lock().expect("no test panics here").push(format!("{} {call}", self.name));
        Err(Error::new(ErrorKind::Unavailable, "this provider is a fake"))
    }
}

#[async_trait]
impl Provider for Fake {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    async fn check(&self) -> Vec<Check> {
        Vec::new()
    }

    async fn create(&self, _: &SandboxId, _: &Spec) -> Result<Created> {
        self.note("create")
    }

    async fn resolve(&self, reference: &SandboxId) -> Result<Option<SandboxId>> {
        Ok((reference.as_str() == self.name).then(|| reference.clone()))
    }

    async fn connect(&self, _: &SandboxId) -> Result<Arc<dyn Connection>> {
        self.note("connect")
    }

    async fn inspect(&self, _: &SandboxId) -> Result<SandboxInfo> {
        self.note("inspect")
    }

    async fn list(&self) -> Result<Vec<SandboxInfo>> {
        Ok(Vec::new())
    }

    async fn destroy(&self, _: &SandboxId) -> Result<()> {
        self.note("destroy")
    }

    async fn pause(&self, _: &SandboxId) -> Result<()> {
        self.note("pause")
    }
}

/// A client with `bare`, which can do nothing, and `mighty`, which can do everything.
struct World {
    client: Client,
    calls: Calls,
    _home: TempDir,
}

impl World {
    fn new() -> Self {
        let (home, calls) = (TempDir::new().expect("a home"), Calls::default());
        let fake = |name, aliases, capabilities: Capabilities| {
            let calls = calls.clone();
            Registration::new(name, aliases, move |_: &Path| {
                Ok(Fake { name, capabilities: capabilities.clone(), calls: calls.clone() })
            })
        };
        let mut bare = Capabilities::new(Isolation::Process, [Feature::HostImage]);
        let shortfall = Shortfall { reason: "no quota".into(), fix: "ask for quota".into() };
        bare.offer(Feature::Gpu, Some(shortfall));
        let mut mighty = Capabilities::new(Isolation::Vm, Feature::ALL.iter().copied());
        mighty.options = &["machine-class"];
        let client = Client::builder()
            .home(home.path())
            .register(fake("bare", &[], bare))
            .register(fake("mighty", &["strong"], mighty))
            .build();
        Self { client: client.expect("a client"), calls, _home: home }
    }

    /// The error for `spec`, and the calls that reached a provider.
    async fn create(&self, spec: Spec) -> (Error, Vec<String>) {
        let error = self.client.create(spec).await.expect_err("a fake creates nothing");
        (error, std::mem::take(&mut *self.calls.lock().expect("no test panics here")))
    }
}

fn bare() -> Spec {
    Spec::new().provider("bare")
}

#[tokio::test]
async fn every_option_is_refused_before_the_provider_is_called() {
    let world = World::new();
    let placed = |gpu: Option<&str>, region: Option<&str>| {
        let mut spec = bare();
        (spec.gpu, spec.region) = (gpu.map(Into::into), region.map(Into::into));
        spec
    };
    for (spec, need) in [
        (bare().cpus(1.0), "cpu-limit"),
        (bare().memory(64 * MIB), "memory-limit"),
        (bare().pids(9), "pids-limit"),
        (bare().disk(64 * MIB), "disk-limit"),
        (bare().image("alpine"), "oci-image"),
        (bare().rootfs("/r"), "rootfs"),
        (bare().mount("/a", "/a", MountMode::ReadOnly), "mount-ro"),
        (bare().mount("/a", "/a", MountMode::ReadWrite), "mount-rw"),
        (bare().mount("/a", "/a", MountMode::CopyOnWrite), "mount-cow"),
        (bare().network(Network::Public), "public-network"),
        (bare().detached(), "detach"),
        (bare().need(Feature::Pause), "pause"),
        (bare().need(Isolation::Container), "isolation=container"),
        (placed(Some("any"), None), "gpu"),
        (placed(None, Some("north")), "region"),
    ] {
        let (error, calls) = world.create(spec.clone()).await;
        assert_eq!((error.kind(), calls), (ErrorKind::Unsupported, vec![]), "{need}");
        assert_eq!(error.to_string(), format!("the bare provider cannot give `{need}`"));
        assert!(error.hint().unwrap().contains("mighty"), "{error:?}");
        assert_eq!(world.create(spec.provider("mighty")).await.1, ["mighty create"]);
    }
}

#[tokio::test]
async fn a_refusal_gives_the_fix_and_only_providers_that_meet_every_need() {
    let (error, _) = World::new().create(bare().need(Feature::Gpu).detached()).await;
    assert_eq!(format!("{error:#}"), "the bare provider cannot give `gpu`: no quota");
    let hint = "ask for quota\nthese providers offer it: mighty; choose one with `--provider`";
    assert_eq!(error.hint(), Some(hint));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_default_provider_is_never_swapped_for_an_abler_one() {
    let (error, calls) = World::new().create(Spec::new().need(Isolation::Vm)).await;
    assert_eq!((error.kind(), calls), (ErrorKind::Unsupported, vec![]));
}

#[tokio::test]
async fn operations_are_refused_before_the_provider_is_called() {
    let world = World::new();
    let (sandbox, id) = (world.client.get("bare").await.unwrap(), CommandId::random());
    let size = TerminalSize::default();
    for result in [
        sandbox.pause().await,
        sandbox.resume().await,
        sandbox.stop().await,
        sandbox.start().await,
        sandbox.exec_with_input(["cat"], "").await.map(drop),
        sandbox.spawn(Command::new("sh").terminal(size)).await.map(drop),
        sandbox.attach(&id, 0).await.map(drop),
        sandbox.watch("/", true).await.map(drop),
        sandbox.process(id.clone()).signal(15).await,
        sandbox.process(id.clone()).resize(size).await,
    ] {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Unsupported);
    }
    world.client.get("mighty").await.unwrap().pause().await.unwrap_err();
    assert_eq!(*world.calls.lock().unwrap(), ["mighty pause"]);
}

#[tokio::test]
async fn aliases_and_any_case_name_a_provider() {
    let world = World::new();
    for name in ["mighty", "strong", "Mighty", "STRONG"] {
        assert_eq!(world.create(Spec::new().provider(name)).await.1, ["mighty create"]);
    }
}

#[tokio::test]
async fn unknown_providers_and_options_get_the_nearest_name() {
    let (world, mighty) = (World::new(), || Spec::new().provider("mighty"));
    for (spec, hint) in [
        (Spec::new().provider("mihgty"), Some("did you mean `mighty`?")),
        (Spec::new().provider("stronk"), Some("did you mean `strong`?")),
        (mighty().option("machine_class", "a"), Some("did you mean `machine-class`?")),
        (mighty().option("zone", "a"), Some("choose one of: machine-class")),
        (bare().option("machine-class", "a"), None),
    ] {
        let (error, calls) = world.create(spec).await;
        assert_eq!((error.kind(), error.hint(), calls), (ErrorKind::InvalidInput, hint, vec![]));
    }
    assert_eq!(world.create(mighty().option("machine-class", "a")).await.1, ["mighty create"]);
}

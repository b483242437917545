//! Bringing a sandbox to life: its turn in the queue, its provider's start, and its ward.

use pinfold_core::{Context, Feature, Lifetime, Result, SandboxId, Spec, State};
use pinfold_net::{Authorities, Proxies, Upstream};

use crate::keeper::Promise;
use crate::registry::Backend;
use crate::ward::desk;
use crate::ward::request::{Request, Setup, network_namespace};
use crate::{Care, Client, Sandbox, ward};

impl Client {
    /// How a gateway that we ask for is to get out.
    pub(crate) fn setup(&self) -> Result<Setup> {
        let authorities = Authorities::new(self.registries.ca_file.as_deref())?;
        let upstream = Upstream { proxies: Proxies::from_env(), authorities };
        Ok(Setup { upstream, namespace: network_namespace(), ..Setup::default() })
    }

    /// Completes `spec` for a provider, and returns what its ward must be told, if it needs one.
    pub(crate) fn prepare_care(&self, spec: &mut Spec) -> Result<Option<Setup>> {
        for secret in &spec.secrets {
            let mut rule = secret.host.clone();
            rule.ports.get_or_insert(443..=443);
            if !spec.allow.contains(&rule) && !spec.allow.contains(&secret.host) {
                spec.allow.push(rule);
            }
        }
        // A detached one is often given its network later, when its variables are long fixed.
        let may_go_out = !spec.egress().is_closed() || spec.lifetime == Lifetime::Detached;
        let has_company = self.registries.ca_file.is_some() && may_go_out;
        spec.origin.adds_trust = has_company || !spec.secrets.is_empty();
        if !ward::is_needed(spec) {
            return Ok(None);
        }
        let mut setup = self.setup_for(spec)?;
        setup.take_secrets(&mut spec.secrets)?;
        Ok(Some(setup))
    }

    pub(crate) fn setup_for(&self, spec: &Spec) -> Result<Setup> {
        let setup = self.setup()?;
        match spec.egress().is_closed() {
            true => Ok(setup),
            false => setup.upstream.proxies.check().map(|()| setup),
        }
    }

    /// Creates a sandbox when its turn has come, and returns once its ward, if `setup` is for one,
    /// is in place. After an error, a new one is gone again.
    pub(crate) async fn launch(
        &self,
        backend: &Backend,
        id: &SandboxId,
        spec: &Spec,
        setup: Option<Setup>,
    ) -> Result<Sandbox> {
        let turn = self.wait_turn(backend, id, spec, true).await?;
        let setup = setup.filter(|_| backend.provider.outpost().is_some());
        let was_there = setup.is_some() && backend.provider.resolve(id).await?.as_ref() == Some(id);
        let (mut promise, setup) = match (setup, spec.lifetime) {
            (Some(setup), Lifetime::Detached) => {
                (Some(self.promise(backend.name, id, Request::SetUp(setup)).await?), None)
            }
            (setup, _) => (None, setup),
        };
        let created = unless_failed(backend.provider.create(id, spec).await, &mut promise).await?;
        let sandbox = Sandbox::new(self.clone(), backend.clone(), id.clone(), Some(created));
        let care = match (promise, setup) {
            (Some(promise), _) => promise.keep().await,
            (_, Some(setup)) => sandbox.tend_here(setup).await,
            _ => Ok(Care::default()),
        };
        let care = turn.check().and(care);
        if care.is_err() && !was_there {
            let _ = sandbox.destroy().await;
        }
        care?.notices(id).for_each(|notice| self.tell(&notice));
        Ok(sandbox)
    }
}

async fn unless_failed<T>(result: Result<T>, promise: &mut Option<Promise<'_>>) -> Result<T> {
    if let Some(promise) = promise.take_if(|_| result.is_err()) {
        promise.withdraw().await;
    }
    result
}

impl Sandbox {
    /// Starts the ward of a tied sandbox, in this process.
    async fn tend_here(&self, setup: Setup) -> Result<Care> {
        let tending = ward::tend(self.unowned(), Request::SetUp(setup), ());
        ward::runtime::handle()?.spawn(tending).await.context("cannot start the gateway")?
    }

    /// Whether it has, or would have if it ran, anything that a ward looks after.
    pub(crate) fn is_cared_for(&self, spec: &Spec) -> bool {
        let outpost = self.shared.outpost();
        outpost.is_ok_and(|it| ward::is_needed(spec) || desk::State::exists(&it.desk(self.id())))
    }

    /// Starts it again on its files, detached, after it was stopped or lost. If its time to live
    /// is over, it gets a new one. If there is no room, it waits in the queue.
    pub async fn start(&self) -> Result<()> {
        self.shared.require([Feature::Stop])?;
        self.revive(false).await
    }

    /// Gives it processes on the host again: new ones, or those that were paused to disk.
    async fn revive(&self, from_disk: bool) -> Result<()> {
        let (client, backend, id) = (&self.shared.client, &self.shared.backend, self.id());
        let info = backend.provider.inspect(id).await.map_err(|it| self.shared.explain(it))?;
        let info = backend.up_to_date(info)?;
        // The machine may offer less than it did when the sandbox was made.
        client.registry.admit(backend, &info.spec)?;
        if !(from_disk || matches!(info.state, State::Stopped | State::Lost)) {
            return Ok(());
        }
        let spec = info.spec.detached();
        let turn = client.wait_turn(backend, id, &spec, false).await?;
        let mut promise = None;
        if self.is_cared_for(&spec) {
            let request = Request::SetUp(client.setup_for(&spec)?);
            promise = Some(client.promise(backend.name, id, request).await?);
            self.ask(Request::Renew).await?;
        }
        let revival =
            if from_disk { backend.provider.resume(id) } else { backend.provider.start(id) };
        unless_failed(revival.await, &mut promise).await?;
        let care = match promise {
            Some(promise) => promise.keep().await,
            None => Ok(Care::default()),
        };
        let care = turn.check().and(care);
        // Without its ward it would have no deadline.
        if care.is_err() {
            let _ = if from_disk {
                self.pause_to_disk().await
            } else {
                backend.provider.stop(id).await
            };
        }
        care?.notices(id).for_each(|notice| client.tell(&notice));
        Ok(())
    }

    /// Lets it run again after a pause. If its time to live is over, it gets a new one.
    pub async fn resume(&self) -> Result<()> {
        self.shared.require([Feature::Pause])?;
        if self.is_on_disk() {
            return self.revive(true).await;
        }
        if self.shared.outpost().is_ok() {
            let info = self.inspect().await?;
            if info.state == State::Paused && self.is_cared_for(&info.spec) {
                self.ask(Request::Renew).await?;
            }
        }
        self.shared.backend.provider.resume(self.id()).await
    }
}

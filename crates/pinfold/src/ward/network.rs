//! A ward's gateway, secrets and ports.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use futures_util::{TryStreamExt, stream};
use pinfold_core::units::MIB;
use pinfold_core::{
    Bytes, Connection, Egress, Error, ErrorKind, Lifetime, Result, Secret, Spec, inside,
};
use pinfold_net::{
    Access, Authorities, Authority, Dial, Gateway, Opening, Preview, Proxies, Settings, Upstream,
    Vault,
};
use tokio::time::timeout;

use super::desk::State;
use super::request::{Amendment, Setup, network_namespace};
use super::{PATIENCE, Ward, unanswered};

const MAX_PORTS: usize = 64;
/// Where distributions keep the authorities that they trust.
const BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/cert.pem", "/etc/ssl/cert.pem"];
const MAX_BUNDLE: usize = 8 * MIB as usize;

/// The vaults in this process, by desk, for forks to draw on. No request reads a secret back.
static VAULTS: Mutex<BTreeMap<PathBuf, Weak<Vault>>> = Mutex::new(BTreeMap::new());

pub(super) fn new_vault(desk: &Path, spec: &Spec) -> Arc<Vault> {
    let vault = Arc::new(Vault::new(spec.secrets.clone()));
    if !spec.secrets.is_empty() {
        let mut vaults = VAULTS.lock().unwrap_or_else(PoisonError::into_inner);
        vaults.retain(|_, vault| vault.strong_count() > 0);
        vaults.insert(desk.into(), Arc::downgrade(&vault));
    }
    vault
}

impl Ward {
    pub(super) fn egress(&self) -> Egress {
        self.state.egress.clone().unwrap_or_else(|| self.info.spec.egress())
    }

    pub(super) fn set_up(&mut self, setup: Setup) -> Result<()> {
        self.give(&setup.secrets)?;
        let mut upstream = self.renewed(setup.upstream);
        if let Some(parent) = &setup.parent {
            let desk = self.outpost()?.desk(parent);
            upstream = State::read(&desk)?.upstream.iter().fold(upstream, Upstream::or);
            let vaults = VAULTS.lock().unwrap_or_else(PoisonError::into_inner);
            vaults.get(&desk).and_then(Weak::upgrade).inspect(|parent| self.vault.inherit(parent));
        }
        if !self.egress().is_closed() {
            check_namespace(setup.namespace)?;
        } else if !self.info.spec.origin.adds_trust && upstream.proxies == Proxies::default() {
            // There is nothing to remember, which spares most creates a synced write.
            return Ok(());
        }
        let adopt = |state: &mut State| {
            (state.upstream, state.namespace) = (Some(upstream), setup.namespace);
        };
        match self.info.spec.lifetime {
            // It cannot outlive this ward.
            Lifetime::Tied => adopt(&mut self.state),
            Lifetime::Detached => self.change(adopt)?,
        }
        self.update_gateway();
        Ok(())
    }

    fn renewed(&self, upstream: Upstream) -> Upstream {
        self.state.upstream.iter().fold(upstream, Upstream::or)
    }

    pub(super) fn restore(&mut self, proxies: &Proxies) {
        self.state.upstream.iter_mut().for_each(|it| it.proxies.borrow_logins(proxies));
        self.update_gateway();
    }

    /// All of them, or none.
    pub(super) fn give(&self, values: &BTreeMap<String, String>) -> Result<()> {
        let trial = Vault::new(self.info.spec.secrets.clone());
        let give =
            |vault: &Vault| values.iter().try_for_each(|(key, value)| vault.give(key, value));
        give(&trial).and_then(|()| give(&self.vault))
    }

    pub(super) async fn amend(&mut self, amendment: Amendment, setup: Setup) -> Result<()> {
        let (egress, upstream) = (amendment.apply(self.egress())?, self.renewed(setup.upstream));
        if !egress.is_closed() {
            upstream.proxies.check()?;
            check_namespace(setup.namespace)?;
        }
        let lacks_gateway = self.run.as_ref().is_some_and(|run| run.gateway.is_none());
        let gateway = match lacks_gateway && !egress.is_closed() {
            true => Some(self.start_gateway(egress.clone(), upstream.clone()).await?),
            false => None,
        };
        let stored = self.change_anyway(|state| {
            (state.egress, state.upstream) = (Some(egress), Some(upstream));
            state.namespace = setup.namespace;
        });
        if let (Some(run), Some(gateway)) = (&mut self.run, gateway) {
            (run.gateway, run.fault) = (Some(gateway), None);
        }
        self.update_gateway();
        stored
    }

    fn update_gateway(&self) {
        let gateway = self.run.as_ref().and_then(|run| run.gateway.as_ref());
        if let (Some(gateway), Some(upstream)) = (gateway, &self.state.upstream) {
            gateway.update(self.egress(), upstream.clone());
        }
    }

    /// Starts whichever of the gateway and the previews should be running and is not.
    pub(super) async fn serve(&mut self) {
        let Some(mut run) = self.run.take() else { return };
        run.fault = (self.state.upstream.is_none() && !self.egress().is_closed()).then(|| {
            Error::new(ErrorKind::WrongState, "it has no network, as its create was cut short")
                .with_hint("repeat the create with the same `--id`, or stop and start it")
        });
        // Even with no network, since its variables name the file. Only once, since the workload
        // can make it fail, and that harms none but itself.
        if let Some(upstream) =
            self.state.upstream.as_ref().filter(|_| self.info.spec.origin.adds_trust)
            && run.trust.is_none()
        {
            run.trust = Some(self.give_trust(&upstream.authorities).await);
        }
        run.fault = run.fault.or(run.trust.clone().and_then(Result::err));
        if let Some(upstream) = self.state.upstream.clone().filter(|_| run.gateway.is_none()) {
            let start = async {
                let egress = self.egress();
                if egress.is_closed() {
                    return Ok(None);
                }
                upstream.proxies.check()?;
                check_namespace(self.state.namespace)?;
                self.start_gateway(egress, upstream).await.map(Some)
            };
            match start.await {
                Ok(gateway) => run.gateway = gateway,
                Err(fault) => run.fault = Some(fault),
            }
        }
        for opening in &self.state.ports {
            if !run.previews.iter().any(|preview| preview.opening() == opening) {
                match self.start_preview(opening.clone()).await {
                    Ok(preview) => run.previews.push(preview),
                    Err(fault) => _ = run.fault.get_or_insert(fault),
                }
            }
        }
        self.run = Some(run);
    }

    fn authority(&self) -> Result<Option<Authority>> {
        (!self.info.spec.secrets.is_empty()).then(|| self.desk.authority()).transpose()
    }

    async fn give_trust(&self, host: &Authorities) -> Result<()> {
        let authority = self.authority()?;
        let install = async {
            let inside = self.sandbox.shared.backend.provider.connect(self.sandbox.id()).await?;
            let own = authority.as_ref().map_or("", Authority::as_pem);
            install_trust(&*inside, own, host, self.info.spec.origin.resumes).await
        };
        let failure = |cause| {
            Error::new(ErrorKind::Io, format!("cannot write `{}`", inside::TRUST_FILE))
                .with_cause(cause)
        };
        let installed =
            timeout(PATIENCE, install).await.map_err(|_| failure("it took too long".into()))?;
        installed.map_err(|error| failure(format!("{error:#}")))
    }

    async fn start_gateway(&self, egress: Egress, upstream: Upstream) -> Result<Gateway> {
        let authority = self.authority()?;
        let capture = timeout(PATIENCE, self.outpost()?.capture(self.sandbox.id()));
        let capture = capture.await.map_err(|_| unanswered())??;
        let (vault, traffic) = (self.vault.clone(), self.traffic.clone());
        let settings =
            Settings { egress, upstream, vault, authority: authority.map(Arc::new), traffic };
        Gateway::start(capture, &self.desk.path, settings)
    }

    async fn start_preview(&self, opening: Opening) -> Result<Preview> {
        let shared = self.sandbox.shared.clone();
        let dial: Dial = Arc::new(move |port| {
            let shared = shared.clone();
            Box::pin(async move { shared.outpost()?.dial(&shared.id, port).await })
        });
        Preview::start(opening, dial, self.traffic.clone()).await
    }

    /// A port has at most one opening for HTTP, and one for TCP.
    pub(super) async fn open(
        &mut self,
        port: u16,
        access: Access,
        address: Option<SocketAddr>,
    ) -> Result<()> {
        let Some(run) = &self.run else {
            return Err(Error::new(ErrorKind::WrongState, "the sandbox is not running")
                .with_hint(format!("`pinfold start {}` starts it", self.sandbox.id())));
        };
        let is_rival =
            |it: &Opening| it.port == port && (it.access == Access::Tcp) == (access == Access::Tcp);
        let old = self.state.ports.iter().find(|it| is_rival(it)).cloned();
        let is_there = |it: &Opening| match address {
            None => it.address.ip().is_loopback(),
            Some(wanted) => {
                wanted.ip() == it.address.ip() && [0, it.address.port()].contains(&wanted.port())
            }
        };
        let mut served = run.previews.iter().map(Preview::opening);
        if served.any(|it| is_rival(it) && it.access == access && is_there(it)) {
            return Ok(());
        }
        if old.is_none() && self.state.ports.len() >= MAX_PORTS {
            let message = format!("a sandbox can have at most {MAX_PORTS} open ports");
            return Err(Error::new(ErrorKind::LimitReached, message));
        }
        // It may hold the address. If what follows fails, `serve` brings it back.
        self.stop_previews(is_rival).await;
        let preview = self.start_preview(Opening::new(port, access, address)?).await?;
        self.change(|state| {
            state.ports.retain(|it| !is_rival(it));
            state.ports.push(preview.opening().clone());
        })?;
        self.run.iter_mut().zip([preview]).for_each(|(run, preview)| run.previews.push(preview));
        Ok(())
    }

    pub(super) async fn close(&mut self, port: u16) -> Result<()> {
        let stored = self.change_anyway(|state| state.ports.retain(|it| it.port != port));
        self.stop_previews(|it| it.port == port).await;
        stored
    }

    async fn stop_previews(&mut self, is_doomed: impl Fn(&Opening) -> bool) {
        let Some(run) = &mut self.run else { return };
        for preview in Vec::from_iter(run.previews.extract_if(.., |it| is_doomed(it.opening()))) {
            preview.close().await;
        }
    }
}

/// Traffic that was meant for a VPN's namespace, say, must not leave from another.
fn check_namespace(expected: Option<u64>) -> Result<()> {
    match expected.zip(network_namespace()).is_none_or(|(expected, own)| expected == own) {
        true => Ok(()),
        false => {
            Err(Error::new(ErrorKind::Conflict, "cannot give the sandbox its caller's network")
                .with_cause("the process that looks after it is in another network namespace")
                .with_hint("use a PINFOLD_HOME for each network namespace"))
        }
    }
}

/// Gives the sandbox a bundle of its image's authorities, the gateway's and the company's, unless it
/// has one of its own. An image with none gets the host's.
async fn install_trust(
    inside: &dyn Connection,
    own: &str,
    host: &Authorities,
    is_heir: bool,
) -> Result<()> {
    let path = Path::new(inside::TRUST_FILE);
    match inside.stat(path).await {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Ok(_) if is_heir => {}
        // Or it is paused, and so got one when it started.
        _ => return Ok(()),
    }
    let mut bundle = None;
    for path in BUNDLES {
        if bundle.is_none() {
            bundle =
                timeout(PATIENCE / 4, read_bundle(inside, path)).await.ok().and_then(Result::ok);
        }
    }
    let bundle = bundle.unwrap_or_else(|| host.bundle().into());
    let content =
        Bytes::from([&bundle[..], b"\n", own.as_bytes(), host.added().as_bytes()].concat());
    inside.write(path, Box::pin(stream::iter([Ok(content)]))).await
}

async fn read_bundle(inside: &dyn Connection, path: &str) -> Result<Vec<u8>> {
    let (mut chunks, mut bundle) = (inside.read(path.as_ref()).await?, Vec::new());
    while let Some(chunk) = chunks.try_next().await? {
        bundle.extend(&chunk[..]);
        if bundle.len() > MAX_BUNDLE {
            return Err(Error::new(ErrorKind::LimitReached, "the bundle is too large"));
        }
    }
    Ok(bundle)
}

impl Setup {
    /// Moves the values of the secrets out of `secrets`, which can then be stored.
    pub(crate) fn take_secrets(&mut self, secrets: &mut [Secret]) -> Result<()> {
        for secret in secrets {
            let Some(value) = secret.take_value() else { continue };
            if *self.secrets.entry(secret.variable.clone()).or_insert(value.clone()) != value {
                return Err(Error::invalid(format!(
                    "the secret `{}` has two values",
                    secret.variable
                )));
            }
        }
        Ok(())
    }
}

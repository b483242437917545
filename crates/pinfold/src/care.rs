//! A sandbox's network, secrets, ports and deadlines, as its users see them.

use std::net::SocketAddr;
use std::time::Duration;

use pinfold_core::{
    Context, Error, ErrorKind, Feature, Lifetime, Network, Outpost, Result, SandboxId, State,
};
use pinfold_net::{Access, Audit, Decision, Opening};

use crate::bridge::blocking;
use crate::sandbox::Shared;
use crate::ward::desk;
use crate::ward::request::Request;
use crate::{Amendment, Care, Notice, Sandbox, ward};

impl Care {
    pub(crate) fn notices(self, id: &SandboxId) -> impl Iterator<Item = Notice> {
        let missing = Some(self.missing_secrets).filter(|missing| !missing.is_empty());
        let missing = missing.map(|missing| Notice::SecretsMissing(id.clone(), missing));
        missing.into_iter().chain(self.fault.map(|fault| Notice::NotRestored(id.clone(), fault)))
    }
}

impl Shared {
    pub(crate) fn outpost(&self) -> Result<&dyn Outpost> {
        self.backend.provider.outpost().ok_or_else(|| {
            let message = format!("the {} provider has no gateway", self.backend.name);
            Error::new(ErrorKind::Unsupported, message)
        })
    }
}

impl Sandbox {
    /// Puts `request` to its ward, which the keeper starts if there is none.
    pub(crate) async fn ask(&self, request: Request) -> Result<Care> {
        match ward::ask(&self.shared.outpost()?.desk(self.id()), &request).await {
            Some(answer) => answer,
            None => {
                let promise = self.shared.client.promise(self.provider(), self.id(), request);
                let explain = |error: Error| match error.kind() {
                    ErrorKind::NotFound => self.shared.explain(error),
                    _ => error,
                };
                promise.await?.keep().await.map_err(explain)
            }
        }
    }

    /// Its deadline, its open ports, and the secrets that it lacks.
    pub async fn care(&self) -> Result<Care> {
        let Ok(outpost) = self.shared.outpost() else { return Ok(Care::default()) };
        self.shared.client.revive_keeper().await;
        let desk = outpost.desk(self.id());
        if let Some(answer) = ward::ask(&desk, &Request::Status).await {
            return answer;
        }
        let info = self.inspect().await?;
        match info.state {
            // It has not been created, so nothing has begun to count.
            State::Queued if !desk.exists() => Ok(Care::default()),
            // Its ward went missing, as when it was made by a pinfold that had none.
            State::Running | State::Paused
                if info.spec.lifetime == Lifetime::Detached && self.is_cared_for(&info.spec) =>
            {
                self.ask(Request::Status).await
            }
            _ => Ok(desk::State::read(&desk)?.care(&info)),
        }
    }

    /// Moves the end of its time to live back by `duration`, and keeps it from counting as idle for
    /// that long.
    pub async fn extend(&self, duration: Duration) -> Result<Care> {
        self.shared.require([Feature::Timeout])?;
        self.ask(Request::Extend(duration.as_millis().try_into().unwrap_or(u64::MAX))).await
    }

    /// Changes its network policy, for good, and ends the connections that are no longer allowed.
    /// Its gateway takes on this process's proxy settings, if it has any.
    pub async fn amend_network(&self, amendment: Amendment) -> Result<()> {
        let public = amendment.network.filter(|it| *it == Network::Public);
        self.shared.require(
            [Feature::NetworkRules].into_iter().chain(public.map(|_| Feature::PublicNetwork)),
        )?;
        self.ask(Request::Amend(amendment, self.shared.client.setup()?)).await.map(drop)
    }

    /// Gives values, by variable, to secrets that it was created with: lost ones, or new ones.
    pub async fn give_secrets(
        &self,
        values: impl IntoIterator<Item = (String, String)>,
    ) -> Result<()> {
        self.shared.require([Feature::Secret])?;
        self.ask(Request::Give(values.into_iter().collect())).await.map(drop)
    }

    /// What its gateway has decided from `since_ms`, in milliseconds since the Unix epoch, on.
    pub async fn audit(&self, since_ms: u64) -> Result<Vec<Decision>> {
        self.shared.require([Feature::NetworkRules])?;
        if let Some(last) = self.shared.timed_out.get() {
            return Ok(last.iter().filter(|it| it.time_ms >= since_ms).cloned().collect());
        }
        let desk = self.shared.outpost()?.desk(self.id());
        if !desk.exists() {
            return Ok(Vec::new());
        }
        blocking(move || Audit::read(&desk, since_ms)).await
    }

    /// Whether it has no network, and has tried to reach one since this was last asked.
    pub async fn missed_a_network(&self) -> Result<bool> {
        let has_tried = self.shared.outpost()?.missed_a_network(self.id()).await?;
        Ok(has_tried && self.inspect().await?.spec.egress().is_closed())
    }

    /// Lets the host reach a server on its `port`, whatever its network policy. With no `address`
    /// that is on loopback. Asking again gives the same opening, and asking otherwise replaces it,
    /// except that one for TCP stands beside one for HTTP.
    pub async fn open_port(
        &self,
        port: u16,
        access: Access,
        address: Option<SocketAddr>,
    ) -> Result<Opening> {
        self.shared.require([Feature::Port])?;
        if port == 0 {
            return Err(Error::invalid("a port is a number from 1 to 65535"));
        }
        let ports = self.ask(Request::Open(port, access, address)).await?.ports;
        let opening = ports.into_iter().find(|it| (it.port, it.access) == (port, access));
        opening.ok_or_else(|| Error::new(ErrorKind::Lost, "the port was closed at once"))
    }

    /// Closes every opening of its `port`, and ends their connections. Their tokens are void.
    pub async fn close_port(&self, port: u16) -> Result<()> {
        self.shared.require([Feature::Port])?;
        self.ask(Request::Close(port)).await.map(drop)
    }

    /// Connects to a server on its `port`, even one that listens on its loopback alone.
    ///
    /// Nothing stands between the two ends, so the connection does not keep the sandbox from
    /// counting as idle. One through [`Sandbox::open_port`] does.
    pub async fn dial(&self, port: u16) -> Result<tokio::net::TcpStream> {
        self.shared.require([Feature::Port])?;
        let stream = self.shared.outpost()?.dial(self.id(), port).await?;
        tokio::net::TcpStream::from_std(stream).context("cannot connect to the sandbox")
    }
}

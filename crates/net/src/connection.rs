//! One outgoing connection, from the decision on it to its end.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use pinfold_core::HostName;
use tokio::net::TcpStream;

use crate::audit::{Action, Decision};
use crate::dial::{self, Forwarding};
use crate::gateway::Shared;
use crate::policy::{Denial, Grant, Policy, Verdict};
use crate::relay::{self, Fault};
use crate::resolve::own_addresses;
use crate::screen::{Judge, Screen};
use crate::{dns, lock, secrets};

pub(crate) struct Connection {
    pub(crate) gateway: Arc<Shared>,
    meant: SocketAddr,
    /// The name that its address stands in for.
    name: Option<HostName>,
    /// Otherwise, the name that its address was last given for.
    likely: Option<HostName>,
    /// The name that the client last asked the server for.
    claimed: Mutex<Option<String>>,
}

/// A connection that was let through.
struct Passage {
    outside: TcpStream,
    grant: Grant,
    /// Those that it may have been made to. Behind a proxy there may be none.
    addresses: Vec<IpAddr>,
    forwarding: Option<Forwarding>,
}

enum Stop {
    Denied(Denial),
    Failed(Grant, String),
}

impl From<Denial> for Stop {
    fn from(denial: Denial) -> Self {
        Self::Denied(denial)
    }
}

impl Connection {
    pub(crate) fn new(gateway: Arc<Shared>, meant: SocketAddr) -> Self {
        let book = lock(&gateway.book);
        let (name, likely) = (book.name(meant.ip()), book.told(meant.ip()));
        drop(book);
        Self { gateway, meant, name, likely, claimed: Mutex::default() }
    }

    pub(crate) fn port(&self) -> u16 {
        self.meant.port()
    }

    fn host(&self) -> String {
        self.name.as_ref().map_or_else(|| self.meant.ip().to_string(), HostName::to_string)
    }

    pub(crate) fn decision(&self, action: Action, verdict: Verdict) -> Decision {
        let host = self.likely.as_ref().map_or_else(|| self.host(), HostName::to_string);
        let address = self.name.is_none().then(|| self.meant.ip());
        Decision { address, ..Decision::new(action, host, Some(self.port()), verdict) }
    }

    /// Unless it ends in good order, `inside` is reset.
    pub(crate) async fn serve(self, mut inside: TcpStream) {
        relay::tune(&inside);
        if self.port() == dns::PORT {
            while self.gateway.serve_query(&mut inside).await.is_ok() {}
            return relay::reset_on_close(&inside, false);
        }
        let (audit, mut changes) = (&self.gateway.audit, self.gateway.policy.subscribe());
        let Passage { outside, grant, addresses, forwarding } = match self.open().await {
            Ok(passage) => passage,
            Err(Stop::Denied(why)) => {
                return audit.record(self.decision(Action::Connect, Err(why)));
            }
            Err(Stop::Failed(grant, failure)) => {
                let decision = self.decision(Action::Connect, Ok(grant));
                return audit.record(Decision { failure: Some(failure), ..decision });
            }
        };
        let address = addresses.first().copied().filter(|_| addresses.len() == 1);
        audit.record(Decision { address, ..self.decision(Action::Connect, Ok(grant.clone())) });

        let _busy = self.gateway.traffic.begin();
        let is_screened = |grant: &Grant, policy: &Policy| grant.by_name || policy.denies_names();
        let was_screened = is_screened(&grant, &self.gateway.policy());
        let revoked = async {
            loop {
                // The sender lives in `self.gateway`.
                let _ = changes.changed().await;
                let policy = changes.borrow_and_update().clone();
                let now = self.judge(&policy, &addresses)?.0;
                lock(&self.claimed).iter().try_for_each(|it| self.admit(&policy, &now, it))?;
                if now.by_name && !grant.by_name {
                    return Err::<(), _>(Denial::new("it was opened under a wider policy"));
                }
            }
        };
        // The policy comes first, in case it changed while we were connecting.
        tokio::select! {
            biased;
            Err(why) = revoked => audit.record(self.decision(Action::Connect, Err(why))),
            () = self.carry(inside, outside, &grant, was_screened, forwarding) => {}
        }
    }

    fn judge(&self, policy: &Policy, addresses: &[IpAddr]) -> Result<(Grant, Vec<IpAddr>), Denial> {
        let (port, own) = (Some(self.port()), own_addresses());
        match &self.name {
            Some(name) => policy.usable(name, addresses, port, &own),
            None => {
                self.likely.iter().try_for_each(|name| policy.not_denied(name, port))?;
                Ok((policy.address(self.meant.ip(), port, &own, None)?, vec![self.meant.ip()]))
            }
        }
    }

    async fn open(&self) -> Result<Passage, Stop> {
        let (policy, dialer) = (self.gateway.policy(), self.gateway.dialer());
        let (host, port) = (self.host(), self.port());
        // Before any lookup, which would tell the name to the world.
        let (grant, mut addresses) = self.judge(&policy, &[])?;
        let failed = |error: io::Error| Stop::Failed(grant.clone(), error.to_string());
        let proxy = dialer.proxy(&host, port).map_err(failed)?;
        if let Some(name) = &self.name {
            let resolved = self.gateway.addresses(name, proxy.is_some()).await;
            let resolved = resolved.map_err(|why| Stop::Failed(grant.clone(), why.describe()))?;
            addresses = self.judge(&policy, &resolved)?.1;
            if proxy.is_some() {
                policy.for_proxy(&grant, &resolved, port, &own_addresses())?;
            }
        }
        if let Some(proxy) = proxy.filter(|_| !addresses.iter().any(IpAddr::is_loopback)) {
            let (outside, forwarding) = dialer.through(proxy, &host, port).await.map_err(failed)?;
            return Ok(Passage { outside, grant, addresses, forwarding });
        }
        let outside = dial::direct(&addresses, port).await.map_err(failed)?;
        let ends = outside.local_addr().and_then(|near| Ok((near.ip(), outside.peer_addr()?.ip())));
        // A server that has already reset it still has its last words read.
        if let Ok((near, far)) = ends {
            // A route can make an address ours although no interface has it.
            if near == far && host != HostName::HOST {
                policy.address(far, Some(port), &[far], Some(&grant))?;
            }
            addresses = vec![far];
        }
        Ok(Passage { outside, grant, addresses, forwarding: None })
    }

    /// Whether the client may ask this connection's server for `claim`, a name or an address.
    fn admit(&self, policy: &Policy, grant: &Grant, claim: &str) -> Result<(), Denial> {
        let port = Some(self.port());
        match (HostName::new(claim), grant.by_name) {
            (Some(name), true) => policy.name(&name, port).map(drop),
            (Some(name), false) => policy.not_denied(&name, port),
            (None, true) => Err(Denial::new("it is not an allowed name")),
            (None, false) => Ok(()),
        }
    }

    async fn carry(
        &self,
        inside: TcpStream,
        outside: TcpStream,
        grant: &Grant,
        is_screened: bool,
        forwarding: Option<Forwarding>,
    ) {
        let claim = |claim: &str| {
            *lock(&self.claimed) = Some(claim.into());
            self.admit(&self.gateway.policy(), grant, claim)
        };
        let judge = Judge { port: self.port(), is_strict: grant.by_name, claim: &claim };
        let mut screen = Screen::new(&inside, &outside, judge, forwarding.as_ref());
        let vault = &self.gateway.vault;
        if let Some(name) = self.name.as_ref().filter(|name| vault.is_for_port(name, self.port()))
            && forwarding.is_none()
            && let Some(hello) = screen.take_hello_for(name).await
        {
            return secrets::intercept(self, name, hello, inside, outside).await;
        }
        let carried = screen.run(is_screened || forwarding.is_some()).await;
        if let Err(Fault::Denied(claim, denial)) = carried {
            self.deny_request(&claim, denial);
        }
    }

    pub(crate) fn deny_request(&self, claim: &str, denial: Denial) {
        let mut decision = self.decision(Action::Request, Err(denial));
        if !claim.is_empty() && claim != decision.host {
            decision.reason += &format!(" (it was asked of {})", decision.host);
            decision.host = claim.chars().take(255).collect();
        }
        self.gateway.audit.record(decision);
    }
}

//! One sandbox's gateway: what its parts share, and the loops that take in its traffic.

use std::net::IpAddr;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pinfold_core::{Capture, Egress, HostName, Result};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::audit::{Action, Audit, Decision};
use crate::book::Book;
use crate::budget::{MAX_OPEN, PER_SECOND, Pace, REST, Refusals, Share};
use crate::connection::Connection;
use crate::dial::Dialer;
use crate::policy::{Denial, Policy};
use crate::resolve::{Resolver, Unresolved};
use crate::{Authority, Traffic, Upstream, Vault, dns, lock, relay};

/// How many of a sandbox's queries may await an answer.
const MAX_QUERIES: usize = 256;

/// What a gateway starts with.
pub struct Settings {
    /// The policy.
    pub egress: Egress,
    /// How the host gets out.
    pub upstream: Upstream,
    /// The secrets.
    pub vault: Arc<Vault>,
    /// What vouches for the gateway to the sandbox, if that has secrets.
    pub authority: Option<Arc<Authority>>,
    /// Is told of the connections that are let through.
    pub traffic: Traffic,
}

/// A running gateway. Dropping it closes the sandbox's network, open connections included.
pub struct Gateway {
    shared: Arc<Shared>,
    _loops: JoinSet<()>,
}

pub(crate) struct Shared {
    pub(crate) policy: watch::Sender<Arc<Policy>>,
    dialer: Mutex<Arc<Dialer>>,
    resolver: Resolver,
    pub(crate) lookups: Mutex<Pace>,
    pub(crate) book: Mutex<Book>,
    pub(crate) audit: Audit,
    pub(crate) vault: Arc<Vault>,
    pub(crate) authority: Option<Arc<Authority>>,
    pub(crate) traffic: Traffic,
}

impl Gateway {
    /// Serves `capture` on the current runtime. It keeps its audit log and its names in `desk`.
    pub fn start(capture: Box<dyn Capture>, desk: &Path, settings: Settings) -> Result<Self> {
        let Settings { egress, upstream, vault, authority, traffic } = settings;
        let shared = Arc::new(Shared {
            policy: watch::Sender::new(Arc::new(Policy(egress))),
            dialer: Mutex::new(Arc::new(Dialer::new(upstream))),
            resolver: Resolver::new(),
            lookups: Mutex::new(Pace::new()),
            book: Mutex::new(Book::open(desk)?),
            audit: Audit::open(desk)?,
            vault,
            authority,
            traffic,
        });
        let (capture, mut loops) = (Arc::<dyn Capture>::from(capture), JoinSet::new());
        loops.spawn(take_connections(shared.clone(), capture.clone()));
        loops.spawn(take_queries(shared.clone(), capture));
        Ok(Self { shared, _loops: loops })
    }

    /// Changes the policy, which ends the connections that it no longer allows, and the way out.
    pub fn update(&self, egress: Egress, upstream: Upstream) {
        *lock(&self.shared.dialer) = Arc::new(Dialer::new(upstream));
        self.shared.policy.send_replace(Arc::new(Policy(egress)));
    }
}

impl Shared {
    pub(crate) fn policy(&self) -> Arc<Policy> {
        self.policy.borrow().clone()
    }

    pub(crate) fn dialer(&self) -> Arc<Dialer> {
        lock(&self.dialer).clone()
    }

    /// A host behind a proxy often cannot resolve outside names, and then it is left to the proxy.
    pub(crate) async fn addresses(
        &self,
        name: &HostName,
        is_proxied: bool,
    ) -> Result<Vec<IpAddr>, Unresolved> {
        let patience = Duration::from_secs(if is_proxied { 1 } else { 15 });
        let resolved = self.resolver.resolve(name, patience).await;
        if is_proxied { Ok(resolved.unwrap_or_default()) } else { resolved }
    }
}

async fn take_connections(shared: Arc<Shared>, capture: Arc<dyn Capture>) {
    let (share, mut pace, mut tasks) = (Share::default(), Pace::new(), JoinSet::new());
    let mut refusals = Refusals::default();
    loop {
        let accepted = tokio::select! {
            accepted = capture.accept() => accepted.ok(),
            Some(_) = tasks.join_next() => continue,
        };
        let adopt = |(stream, meant)| Some((TcpStream::from_std(stream).ok()?, meant));
        let Some((inside, meant)) = accepted.and_then(adopt) else {
            sleep(REST).await;
            continue;
        };
        relay::reset_on_close(&inside, true);
        let connection = Connection::new(shared.clone(), meant);
        let refusal = match share.take() {
            Some(ticket) if pace.admit() => {
                tasks.spawn(async move { (connection.serve(inside).await, ticket).0 });
                continue;
            }
            Some(_) => format!("the sandbox opens over {PER_SECOND} connections a second"),
            None => format!("the sandbox has its share of open connections, at most {MAX_OPEN}"),
        };
        if let Some(reason) = refusals.count(refusal) {
            shared.audit.record(connection.decision(Action::Connect, Err(Denial::new(reason))));
        }
        drop(inside);
        sleep(REST).await;
    }
}

async fn take_queries(shared: Arc<Shared>, capture: Arc<dyn Capture>) {
    let (mut buffer, mut tasks, mut refusals) =
        (vec![0; 1500], JoinSet::new(), Refusals::default());
    loop {
        let received = tokio::select! {
            received = capture.query(&mut buffer) => received,
            Some(_) = tasks.join_next() => continue,
        };
        let Ok((len, sender)) = received else {
            sleep(REST).await;
            continue;
        };
        if tasks.len() < MAX_QUERIES && lock(&shared.lookups).admit() {
            let (shared, capture, query) =
                (shared.clone(), capture.clone(), buffer[..len].to_vec());
            tasks.spawn(async move {
                let reply = shared.reply(&query, dns::MAX_DATAGRAM).await;
                reply.inspect(|reply| capture.answer(reply, sender));
            });
            continue;
        }
        if let Some(reason) = refusals.count("the sandbox looks up too many names".into()) {
            shared.audit.record(Decision::new(Action::Lookup, "*", None, Err(Denial::new(reason))));
        }
        dns::refusal(&buffer[..len]).inspect(|reply| capture.answer(reply, sender));
        sleep(REST).await;
    }
}

//! What the host knows of names and of its own addresses.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use dns_lookup::{AddrInfoHints, LookupErrorKind, SockType, getaddrinfo};
use pinfold_core::HostName;
use tokio::sync::{OnceCell, Semaphore};
use tokio::task::spawn_blocking;

use crate::{lock, prepare_lookups};

/// The C library tells no lifetime. This one spans a lookup and the connections that follow it.
pub(crate) const FRESH: Duration = Duration::from_secs(10);
const MAX_REMEMBERED: usize = 1024;
/// Each takes a thread, and a name server of the sandbox's choosing can make it slow.
const AT_ONCE: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unresolved {
    NoSuchName,
    NoAnswer,
}

impl Unresolved {
    pub(crate) fn describe(self) -> String {
        match self {
            Self::NoSuchName => "the host finds no such name".into(),
            Self::NoAnswer => "the host's name server did not answer".into(),
        }
    }
}

type Answer = Result<Vec<IpAddr>, Unresolved>;
type Entry = (Instant, Arc<OnceCell<Answer>>);

/// One sandbox's lookups.
pub(crate) struct Resolver {
    known: Mutex<HashMap<HostName, Entry>>,
    threads: Arc<Semaphore>,
}

impl Resolver {
    pub(crate) fn new() -> Self {
        Self { known: Mutex::default(), threads: Arc::new(Semaphore::new(AT_ONCE)) }
    }

    /// The addresses of `name`, the best first.
    pub(crate) async fn resolve(&self, name: &HostName, patience: Duration) -> Answer {
        if name.as_str() == HostName::HOST {
            return Ok(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]);
        }
        let ask = async || {
            let permit = self.threads.clone().acquire_owned().await;
            let name = name.clone();
            let asked = spawn_blocking(move || (ask_the_host(&name), permit));
            asked.await.map_or(Err(Unresolved::NoAnswer), |(answer, _)| answer)
        };
        let in_time = async || {
            tokio::time::timeout(patience, ask()).await.unwrap_or(Err(Unresolved::NoAnswer))
        };
        self.entry(name).get_or_init(in_time).await.clone()
    }

    fn entry(&self, name: &HostName) -> Arc<OnceCell<Answer>> {
        let mut known = lock(&self.known);
        if let Some((_, answer)) = known.get(name).filter(|(asked, _)| asked.elapsed() < FRESH) {
            return answer.clone();
        }
        if known.len() >= MAX_REMEMBERED {
            known.clear();
        }
        let answer = Arc::<OnceCell<Answer>>::default();
        known.insert(name.clone(), (Instant::now(), answer.clone()));
        answer
    }
}

fn ask_the_host(name: &HostName) -> Answer {
    prepare_lookups();
    let hints = AddrInfoHints { socktype: SockType::Stream.into(), ..AddrInfoHints::default() };
    match getaddrinfo(Some(name.as_str()), None, Some(hints)) {
        Ok(found) => Some(Vec::from_iter(found.flatten().map(|it| it.sockaddr.ip())))
            .filter(|addresses| !addresses.is_empty())
            .ok_or(Unresolved::NoSuchName),
        Err(error) if matches!(error.kind(), LookupErrorKind::NoName | LookupErrorKind::NoData) => {
            Err(Unresolved::NoSuchName)
        }
        Err(_) => Err(Unresolved::NoAnswer),
    }
}

/// The addresses of this machine, at most a second old.
pub(crate) fn own_addresses() -> Arc<[IpAddr]> {
    static LAST: Mutex<Option<(Instant, Arc<[IpAddr]>)>> = Mutex::new(None);
    let mut last = lock(&LAST);
    if last.as_ref().is_none_or(|(read, _)| read.elapsed() > Duration::from_secs(1))
        && let Ok(interfaces) = if_addrs::get_if_addrs()
    {
        *last = Some((Instant::now(), interfaces.iter().map(|it| it.ip()).collect()));
    }
    last.as_ref().map(|(_, addresses)| addresses.clone()).unwrap_or_default()
}

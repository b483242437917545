//! What can be asked of a ward, and its one answer.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;

use pinfold_core::{Egress, Error, Network, Rule, SandboxId};
use pinfold_net::{Access, Opening, Proxies, Upstream};
use serde::{Deserialize, Serialize};

/// The keeper outlives an upgrade, so any change but a new variant needs new names for its sockets.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Request {
    Status,
    /// The sandbox has just been created or started.
    SetUp(Setup),
    /// Its last ward died. These proxies have the logins that were never stored.
    Restore(Proxies),
    /// It is about to be started or resumed.
    Renew,
    /// By this many milliseconds.
    Extend(u64),
    Amend(Amendment, Setup),
    Give(BTreeMap<String, String>),
    Open(u16, Access, Option<SocketAddr>),
    Close(u16),
}

/// What only the caller's process knows.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Setup {
    pub(crate) upstream: Upstream,
    /// The network namespace that the caller expects traffic to leave from.
    pub(crate) namespace: Option<u64>,
    pub(crate) secrets: BTreeMap<String, String>,
    /// For a fork: the sandbox whose secrets it shares.
    pub(crate) parent: Option<SandboxId>,
}

pub(crate) fn network_namespace() -> Option<u64> {
    std::fs::metadata("/proc/thread-self/ns/net").ok().map(|namespace| namespace.ino())
}

/// A change to a network policy, which applies in the order of these fields.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Amendment {
    /// The new mode. [`Network::None`] also drops every allow rule.
    pub network: Option<Network>,
    /// Rules to drop, whether they allow or deny. One that is not there is an error.
    pub remove: Vec<Rule>,
    /// Rules to allow. Each takes the place of the same rule among those that deny.
    pub allow: Vec<Rule>,
    /// Rules to deny.
    pub deny: Vec<Rule>,
}

impl Amendment {
    pub(crate) fn apply(self, mut egress: Egress) -> Result<Egress, Error> {
        let has = |rule: &&Rule| egress.allow.contains(rule) || egress.deny.contains(rule);
        if let Some(rule) = self.remove.iter().find(|rule| !has(rule)) {
            return Err(Error::invalid(format!("the sandbox has no rule `{rule}`"))
                .with_hint("`pinfold net BOX` lists its rules"));
        }
        egress.network = self.network.unwrap_or(egress.network);
        egress.allow.retain(|it| self.network != Some(Network::None) && !self.remove.contains(it));
        egress.deny.retain(|it| !self.remove.contains(it) && !self.allow.contains(it));
        for (rules, added) in [(&mut egress.allow, self.allow), (&mut egress.deny, self.deny)] {
            rules.retain(|rule| !added.contains(rule));
            rules.extend(added);
        }
        egress.validate().map(|()| egress)
    }
}

/// How a sandbox is being looked after.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Care {
    /// When its time to live ends, in milliseconds since the Unix epoch.
    pub deadline_ms: Option<u64>,
    /// Why it timed out, if it has since it was last started or resumed.
    pub timed_out: Option<String>,
    /// The variables of the secrets that must be given again.
    pub missing_secrets: Vec<String>,
    /// Its ports that can be reached from the host while it runs.
    pub ports: Vec<Opening>,
    /// Why its network or one of its ports could not be restored.
    pub fault: Option<Error>,
}

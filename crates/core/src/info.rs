use serde::{Deserialize, Serialize};

use crate::text::keywords;
use crate::{Isolation, Result, SandboxId, Spec};

keywords! {
    /// Where a sandbox is in its life.
    State, "state" {
        /// Waiting for the provider to have room.
        Queued = "queued",
        /// Being set up.
        Starting = "starting",
        /// Ready for commands.
        Running = "running",
        /// Frozen, with its memory kept.
        Paused = "paused",
        /// Without processes, with its files kept.
        Stopped = "stopped",
        /// It died without being asked to.
        Lost = "lost",
    }
}

keywords! {
    /// What holds a limit.
    Enforcement, "enforcement" {
        /// The kernel or hypervisor: it cannot be passed.
        Hard = "hard",
        /// A watchdog: it can be passed for a moment.
        Soft = "soft",
    }
}

/// A limit, and how firmly it holds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limit<T> {
    /// The limit itself.
    pub value: T,
    /// What holds it.
    pub enforcement: Enforcement,
}

/// The limits on a sandbox, with the defaults filled in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LimitsInForce {
    /// CPU time, in cores.
    pub cpus: Option<Limit<f64>>,
    /// Memory, in bytes.
    pub memory: Option<Limit<u64>>,
    /// Processes and threads.
    pub pids: Option<Limit<u32>>,
    /// What it may store, in bytes.
    pub disk: Option<Limit<u64>>,
    /// The free space that it must leave on the host's disk, in bytes.
    pub disk_reserve: Option<Limit<u64>>,
}

/// What a provider knows about one of its sandboxes.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SandboxInfo {
    /// Its id.
    pub id: SandboxId,
    /// Its name.
    pub name: Option<String>,
    /// The provider that runs it.
    pub provider: String,
    /// Where it is in its life.
    pub state: State,
    /// The boundary around it.
    pub isolation: Isolation,
    /// When it was created, in milliseconds since the Unix epoch.
    pub created_ms: u64,
    /// The limits on it.
    pub limits: LimitsInForce,
    /// What was asked for.
    pub spec: Spec,
}

/// What a sandbox's workload is using.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stats {
    /// CPU time so far, in milliseconds.
    pub cpu_ms: u64,
    /// Memory that cannot be dropped and read again, in bytes.
    pub memory_bytes: u64,
    /// Processes and threads.
    pub pids: u32,
}

keywords! {
    /// The result of a [`Check`].
    Verdict, "verdict" {
        /// It works.
        Ok = "ok",
        /// Sandboxes run, but with less.
        Degraded = "degraded",
        /// Sandboxes cannot run.
        Failed = "failed",
    }
}

/// One thing that a provider tried on this machine or account.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Check {
    /// What was tried.
    pub name: String,
    /// How it went.
    pub verdict: Verdict,
    /// What was seen.
    pub detail: String,
    /// How to make it better.
    pub fix: Option<String>,
}

impl Check {
    /// What came of a try: what was seen, or else the error, with this verdict.
    pub fn of(name: &str, tried: Result<String>, on_failure: Verdict) -> Self {
        let (verdict, detail, fix) = match tried {
            Ok(detail) => (Verdict::Ok, detail, None),
            Err(error) => (on_failure, format!("{error:#}"), error.hint().map(String::from)),
        };
        Self { name: name.into(), verdict, detail, fix }
    }
}

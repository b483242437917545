//! Looking after a sandbox whose guest is behind a second boundary.
//!
//! The workload there may have taken the guest's place. So its state is what the host says, no wait
//! for the guest is endless, and a stop needs no help from it.

use std::fs::File;
use std::io;
use std::time::Duration;

use pinfold_core::{Context, Error, ErrorKind, Result, SandboxId, State};
use pinfold_link::Link;
use pinfold_native_plan::{Call, Keep};
use tokio::time::timeout;

use crate::Native;
use crate::lifecycle::PATIENCE;
use crate::process::Process;

/// In a sandbox's directory. It is not empty while the sandbox is paused, is locked while that is
/// held still, and has the time when either last ended.
const STANDSTILL: &str = "standstill";

/// How long a guest may take to do as it is told. A machine may have gigabytes to write out.
const OBEDIENCE: Duration = Duration::from_secs(60);

pub(crate) async fn in_time<T>(order: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(OBEDIENCE, order).await.unwrap_or_else(|_| {
        Err(Error::new(ErrorKind::Disconnected, "the sandbox's guest does not answer")
            .with_hint("`pinfold stop` ends it, and keeps its files"))
    })
}

/// Lets a kernel of the sandbox's own write out what it holds, and says whether `warden` then ended.
pub(crate) async fn flush(link: impl Future<Output = Result<Link>>, warden: &Process) -> bool {
    let shut_down = async { link.await?.shut_down().await };
    matches!(timeout(PATIENCE, shut_down).await, Ok(Ok(()))) && warden.ends_within(OBEDIENCE).await
}

/// The host's hold on a sandbox that keeps still.
pub(crate) struct Standstill(File);

impl Drop for Standstill {
    fn drop(&mut self) {
        let _ = self.0.set_modified(std::time::SystemTime::now());
        let _ = self.0.unlock();
    }
}

impl Native {
    fn standstill(&self, id: &SandboxId) -> io::Result<File> {
        File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(self.home.dir(id).join(STANDSTILL))
    }

    pub(crate) fn is_marked_paused(&self, id: &SandboxId) -> bool {
        self.home.dir(id).join(STANDSTILL).metadata().is_ok_and(|file| file.len() > 0)
    }

    pub(crate) fn mark_paused(&self, id: &SandboxId, is_paused: bool) -> Result<()> {
        match self.is_marked_paused(id) == is_paused {
            true => Ok(()),
            false => self
                .standstill(id)
                .and_then(|file| file.set_len(is_paused.into()))
                .context("cannot record the pause"),
        }
    }

    pub(crate) fn mark_held(&self, id: &SandboxId) -> Option<Standstill> {
        let file = self.engine.as_ref().and_then(|_| self.standstill(id).ok())?;
        file.lock_shared().ok().map(|()| Standstill(file))
    }

    /// How long it has run since the host last paused it or held it still.
    pub(crate) fn since_standstill(&self, id: &SandboxId) -> Duration {
        let Ok(file) = File::open(self.home.dir(id).join(STANDSTILL)) else { return Duration::MAX };
        let is_still =
            self.is_marked_paused(id) || file.try_lock().map(|()| file.unlock()).is_err();
        let ended = file.metadata().and_then(|file| file.modified()).ok().filter(|_| !is_still);
        ended.and_then(|time| time.elapsed().ok()).unwrap_or_default()
    }

    /// The state of one whose sockets are there. `None` means that it has just ended.
    pub(crate) async fn enclosed_state(&self, id: &SandboxId) -> Option<State> {
        // A porter answers no call before its guest is ready, nor during a save.
        let answer = timeout(PATIENCE / 5, self.call(id, &Call::Sockets(Vec::new()))).await;
        match answer {
            Ok(Err(_)) => None,
            _ if self.is_marked_paused(id) => Some(State::Paused),
            Err(_) if self.since_standstill(id) == Duration::MAX => Some(State::Starting),
            _ => Some(State::Running),
        }
    }

    pub(crate) async fn pause_enclosed(&self, id: &SandboxId) -> Result<Link> {
        let (link, was_paused) = (in_time(self.link(id)).await?, self.is_marked_paused(id));
        // First, so that a kill leaves a state in which `resume` is the natural thing to try.
        self.mark_paused(id, true)?;
        let paused = in_time(link.pause()).await;
        paused.inspect_err(|_| _ = self.mark_paused(id, was_paused)).map(|()| link)
    }

    pub(crate) async fn stop_enclosed(&self, id: &SandboxId) -> Result<()> {
        let _turn = match timeout(PATIENCE, self.turn(id)).await {
            Ok(turn) => turn?,
            // Whoever has it is waiting for the sandbox, and gives up once that has ended.
            Err(_) => {
                self.end(id, Keep::Everything).await?;
                self.turn(id).await?
            }
        };
        self.drop_own_memory(id).await?;
        if let Some(warden) = self.home.entry(id)?.and_then(|entry| entry.holder) {
            flush(self.link(id), &warden).await;
        }
        self.end(id, Keep::Everything).await
    }
}

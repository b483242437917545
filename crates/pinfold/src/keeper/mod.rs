//! The process that holds the wards of sandboxes that outlive their clients, and the way to it.
//!
//! It is started on demand, and exits when it has no ward. It removes its socket only then, so a
//! socket with no keeper behind it tells the next caller that there are wards to restore.

mod process;
mod serve;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pinfold_core::{Context, Error, ErrorKind, Result, SandboxId};
use pinfold_net::Proxies;
use rustix::process::{Flock, FlockType, fcntl_getlk};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::post::Line;
use crate::ward::request::{Care, Request};
use crate::{Client, Notice};

const SOCKET: &str = "keeper-1.sock";
/// The keeper has this locked from when it has restored its wards.
const PULSE: &str = "keeper-1.lock";
const PATIENCE: Duration = Duration::from_secs(60);
/// A keeper may be on its way out just as it is called.
const ATTEMPTS: usize = 5;

/// What a new keeper is told. It answers with the notices from restoring the wards.
#[derive(Serialize, Deserialize)]
struct Boot {
    home: PathBuf,
    proxies: Proxies,
}

/// A request for a sandbox's ward. The keeper answers `()` at once, and acts on hearing whether the
/// call that the client then made has succeeded. If the client dies first, it finds out for itself.
#[derive(Serialize, Deserialize)]
struct Errand {
    provider: String,
    id: SandboxId,
    request: Request,
}

/// An errand that the keeper has heard of.
pub(crate) struct Promise<'a> {
    client: &'a Client,
    errand: Errand,
    line: Line,
}

/// Not by connecting, which would wake the keeper for every command. The keeper itself must not
/// ask, since closing the file would end its lock.
fn is_alive(dir: &Path) -> bool {
    let holder = |file| fcntl_getlk(file, &Flock::from(FlockType::WriteLock)).ok().flatten();
    File::open(dir.join(PULSE)).ok().and_then(holder).is_some()
}

fn unreachable(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, "cannot reach pinfold's keeper").with_cause(cause)
}

impl Client {
    /// In the store, which no sandbox can see.
    fn keeper_dir(&self) -> PathBuf {
        self.store.path().join("keeper")
    }

    /// If the keeper has died, starts another, and returns once that has restored networks,
    /// previews and deadlines. Creating, finding and listing sandboxes do this by themselves.
    pub async fn revive_keeper(&self) {
        let dir = self.keeper_dir();
        if dir.join(SOCKET).exists() && !is_alive(&dir) {
            // This is beside the call that was made, which may well work without it.
            let _ = self.start_keeper().await.map_err(|it| self.tell(&Notice::NoKeeper(it)));
        }
    }

    async fn start_keeper(&self) -> Result<()> {
        let boot = Boot { home: self.home().into(), proxies: Proxies::from_env() };
        let (mut child, mut line) = process::spawn().context("cannot start pinfold's keeper")?;
        let answer = timeout(PATIENCE, line.call::<Result<Vec<Notice>>>(&boot)).await;
        // It has only forked the keeper, and exited.
        let _ = child.kill().and_then(|()| child.wait());
        let notices = answer.map_err(unreachable)?.map_err(unreachable)??;
        notices.iter().for_each(|notice| self.tell(notice));
        Ok(())
    }

    /// Tells the keeper of a request that is to follow a call to the provider.
    pub(crate) async fn promise(
        &self,
        provider: &str,
        id: &SandboxId,
        request: Request,
    ) -> Result<Promise<'_>> {
        let errand = Errand { provider: provider.into(), id: id.clone(), request };
        Ok(Promise { client: self, line: self.announce(&errand).await?, errand })
    }

    async fn announce(&self, errand: &Errand) -> Result<Line> {
        let announce = async || {
            let mut line = Line::connect(&self.keeper_dir(), SOCKET).await?;
            timeout(PATIENCE, line.call::<()>(errand)).await?.map(|()| line)
        };
        for _ in 0..ATTEMPTS {
            match announce().await {
                Ok(line) => return Ok(line),
                Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                    return Err(unreachable(error));
                }
                Err(_) => self.start_keeper().await?,
            }
        }
        announce().await.map_err(unreachable)
    }
}

impl Promise<'_> {
    /// Has the request carried out, by another keeper if this one has died meanwhile.
    pub(crate) async fn keep(mut self) -> Result<Care> {
        if let Ok(answer) = self.line.call::<Result<Care>>(&true).await {
            return answer.map_err(|error| match error.to_string().contains("provider") {
                true if error.kind() == ErrorKind::InvalidInput => error
                    .with_cause("the keeper that is running is from an older pinfold")
                    .with_hint("end it with `pkill -x pinfold-keeper`; the next call restores all but secrets"),
                _ => error,
            });
        }
        self.client.announce(&self.errand).await?.call(&true).await.map_err(unreachable)?
    }

    pub(crate) async fn withdraw(mut self) {
        let _ = self.line.send(&false).await;
    }
}

//! The keeper's life.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use pinfold_core::{Context, ErrorKind, Lifetime, Result, SandboxId, SandboxInfo};
use rustix::fs::{FlockOperation, fcntl_lock};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{Instant, sleep, timeout};

use super::{Boot, Errand, PULSE, SOCKET, is_alive};
use crate::post::{self, Line, short_path};
use crate::ward::desk::State;
use crate::ward::request::{Care, Request};
use crate::{Client, Notice, ward};

/// How long it stays with nothing to do, in case another sandbox follows.
const LINGER: Duration = Duration::from_secs(1);
/// How long a sandbox may take to appear after the client that was starting it has died.
const ORPHAN_WAIT: Duration = Duration::from_secs(5);
const RESTORED_AT_ONCE: usize = 16;

/// Each ward and each errand holds a clone, so the count says whether anything is going on.
type Keeper = Arc<Client>;

pub(super) fn run(caller: std::os::unix::net::UnixStream) -> io::Result<()> {
    pinfold_net::raise_descriptor_limit();
    ward::runtime::handle()?.block_on(async {
        caller.set_nonblocking(true)?;
        let mut caller = Line::new(UnixStream::from_std(caller)?)?;
        let (post, answer) = match take_post(caller.receive().await?).await {
            Ok(Some((post, notices))) => (Some(post), Ok(notices)),
            other => (None, other.map(|_| Vec::new())),
        };
        let _ = caller.send(&answer).await;
        drop(caller);
        match post {
            Some(post) => post.serve().await,
            None => Ok(()),
        }
    })
}

struct Post {
    keeper: Keeper,
    /// Whoever starts or ends being the keeper holds a lock on this.
    dir: File,
    listener: UnixListener,
    pulse: File,
}

/// Nothing, if there is a keeper already.
async fn take_post(Boot { home, proxies }: Boot) -> Result<Option<(Post, Vec<Notice>)>> {
    let keeper = Arc::new(Client::builder().home(home).build()?);
    let path = keeper.keeper_dir();
    let failure = || format!("cannot use `{}`", path.display());
    DirBuilder::new().recursive(true).mode(0o700).create(&path).with_context(failure)?;
    let dir = File::open(&path).and_then(|dir| dir.lock().map(|()| dir)).with_context(failure)?;
    if is_alive(&path) {
        return Ok(None);
    }
    let mut notices = Vec::new();
    if path.join(SOCKET).exists() {
        notices = restore(&keeper, Request::Restore(proxies)).await?;
        // A start whose client died with the last keeper may not have shown itself yet.
        let keeper = keeper.clone();
        tokio::spawn(async move {
            sleep(LINGER).await;
            restore(&keeper, Request::Status).await
        });
    }
    let listener = post::listen(&dir, SOCKET).with_context(failure)?;
    // Last, so that no call goes ahead before all is restored.
    let pulse = File::create(path.join(PULSE)).with_context(failure)?;
    fcntl_lock(&pulse, FlockOperation::LockExclusive).with_context(failure)?;
    dir.unlock().with_context(failure)?;
    Ok(Some((Post { keeper, dir, listener, pulse }, notices)))
}

/// Puts `request` to every sandbox that should have a ward, which gives one to those that lack it.
async fn restore(keeper: &Keeper, request: Request) -> Result<Vec<Notice>> {
    let mut sandboxes = Vec::new();
    for backend in keeper.backends() {
        let provider = backend?.provider;
        let Some(outpost) = provider.outpost() else { continue };
        let had_ward = |info: &SandboxInfo| {
            let desk = outpost.desk(&info.id);
            State::exists(&desk)
                || info.spec.lifetime == Lifetime::Detached && ward::is_needed(&info.spec)
        };
        sandboxes.extend(provider.list().await?.into_iter().filter(had_ward));
    }
    let restore = |info: SandboxInfo| {
        let (keeper, request) = (keeper.clone(), request.clone());
        async move {
            let SandboxInfo { id, provider, state, .. } = info;
            // One that is stopped is told of its secrets when it starts.
            let is_live = state != pinfold_core::State::Stopped;
            match tend(&keeper, &provider, &id, request).await {
                Ok(care) => care.notices(&id).filter(|_| is_live).collect(),
                Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
                Err(error) => vec![Notice::NotRestored(id, error)],
            }
        }
    };
    Ok(stream::iter(sandboxes).map(restore).buffer_unordered(RESTORED_AT_ONCE).concat().await)
}

async fn tend(keeper: &Keeper, provider: &str, id: &SandboxId, request: Request) -> Result<Care> {
    let sandbox = keeper.handle(keeper.backend(Some(provider))?, id.clone());
    ward::tend(sandbox, request, keeper.clone()).await
}

impl Post {
    async fn serve(self) -> io::Result<()> {
        let Self { mut keeper, dir, listener, pulse } = self;
        let mut last_busy = Instant::now();
        loop {
            match timeout(LINGER, listener.accept()).await {
                Ok(Ok((client, _))) => drop(tokio::spawn(attend(Arc::downgrade(&keeper), client))),
                Ok(Err(_)) => sleep(Duration::from_millis(10)).await,
                Err(_) => {}
            }
            if Arc::strong_count(&keeper) > 1 {
                last_busy = Instant::now();
            } else if last_busy.elapsed() >= LINGER {
                // Once this succeeds, no errand can begin.
                let Err(wanted) = Arc::try_unwrap(keeper) else {
                    dir.lock()?;
                    return fs::remove_file(short_path(&dir, SOCKET)).map(|()| drop(pulse));
                };
                keeper = wanted;
            }
        }
    }
}

/// A caller that says nothing must not keep the keeper from exiting.
async fn attend(keeper: Weak<Client>, client: UnixStream) -> io::Result<()> {
    let mut line = Line::new(client)?;
    let Errand { provider, id, request } = line.receive().await?;
    let Some(keeper) = keeper.upgrade() else { return Ok(()) };
    match line.call(&()).await {
        Ok(true) => line.send(&tend(&keeper, &provider, &id, request).await).await,
        Ok(false) => Ok(()),
        // Its launcher goes on without it. What comes of that gets its deadlines, but not the
        // client's secrets and proxies: it may be another sandbox with the same id.
        Err(_) => {
            for wait in [Duration::ZERO, ORPHAN_WAIT / 10, ORPHAN_WAIT] {
                sleep(wait).await;
                let _ = tend(&keeper, &provider, &id, Request::Status).await;
            }
            Ok(())
        }
    }
}

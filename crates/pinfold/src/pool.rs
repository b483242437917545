use std::sync::Arc;
use std::time::{Duration, Instant};

use pinfold_core::{Error, Lifetime, Result, Spec};
use tokio::sync::{Mutex, Notify, mpsc};
use tokio::task::JoinHandle;

use crate::{Client, Sandbox};

/// Longer than most starts take, so that few are given up halfway.
const LOOK_AGAIN: Duration = Duration::from_millis(100);

/// Sandboxes of one spec, started ahead of time. Each is handed out once and never reused.
///
/// Dropping the pool ends those that are still waiting.
pub struct Pool {
    client: Client,
    spec: Spec,
    ready: Mutex<mpsc::Receiver<Sandbox>>,
    refill: JoinHandle<()>,
    /// Wakes the refill after it has failed.
    retry: Arc<Notify>,
}

impl Pool {
    /// Starts `size` sandboxes, and returns once all are ready.
    pub async fn new(client: &Client, spec: Spec, size: usize) -> Result<Self> {
        if size == 0 || spec.id.is_some() || spec.name.is_some() || spec.lifetime != Lifetime::Tied
        {
            return Err(Error::invalid(
                "a pool needs a size of 1 or more, and a tied spec with no id or name",
            ));
        }
        client.check_ceiling("the pool", size)?;
        if spec.ttl_ms.is_some() || spec.idle_limit().is_some() {
            return Err(Error::invalid("a pool's sandboxes would time out while they wait")
                .with_hint("leave `ttl` and `idle` out, and give each command a timeout"));
        }
        let (sender, ready) = mpsc::channel(size);
        let mut quickest = Duration::MAX;
        while let Ok(slot) = sender.try_reserve() {
            let began = Instant::now();
            slot.send(client.create(spec.clone()).await?);
            quickest = quickest.min(began.elapsed());
        }
        let retry = Arc::new(Notify::new());
        let refill = tokio::spawn({
            let (client, spec, retry) = (client.clone(), spec.clone(), retry.clone());
            async move {
                while let Ok(slot) = sender.reserve().await {
                    // The taker's first command is on its way, and a start would compete with it.
                    // Where starts are slow, so are first commands.
                    if sender.capacity() < size / 2 {
                        tokio::time::sleep(quickest).await;
                    }
                    match client.create(spec.clone()).await {
                        Ok(sandbox) => slot.send(sandbox),
                        // A taker that finds the pool empty meets the same error, and reports it.
                        Err(_) => retry.notified().await,
                    }
                }
            }
        });
        Ok(Self { client: client.clone(), spec, ready: Mutex::new(ready), refill, retry })
    }

    /// A sandbox that nothing has run in. If none is waiting, this starts one.
    pub async fn take(&self) -> Result<Sandbox> {
        self.retry.notify_waiters();
        // Where room is short, the refill may be given the place that our own start waits for.
        let refilled = async {
            loop {
                tokio::time::sleep(LOOK_AGAIN).await;
                if let Ok(sandbox) = self.ready.lock().await.try_recv() {
                    return sandbox;
                }
            }
        };
        if let Ok(sandbox) = self.ready.lock().await.try_recv() {
            return Ok(sandbox);
        }
        tokio::select! {
            biased;
            created = self.client.create(self.spec.clone()) => created,
            sandbox = refilled => Ok(sandbox),
        }
    }

    /// How many sandboxes are waiting.
    pub async fn ready(&self) -> usize {
        self.ready.lock().await.len()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.refill.abort();
    }
}

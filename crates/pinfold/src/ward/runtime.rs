//! The threads that wards run on. They are not the caller's, which may block or go away.

use std::sync::{Mutex, PoisonError};

use pinfold_core::{Context, Result};
use tokio::runtime::{Builder, Handle};

const MAX_THREADS: usize = 4;

pub(crate) fn handle() -> Result<Handle> {
    // With its process, since a fork has none of the threads.
    static RUNNING: Mutex<Option<(u32, Handle)>> = Mutex::new(None);
    let mut running = RUNNING.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, handle)) = running.as_ref().filter(|(pid, _)| *pid == std::process::id()) {
        return Ok(handle.clone());
    }
    let cpus = rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count() as usize);
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(cpus.min(MAX_THREADS)).thread_name("pinfold-gateway").enable_all();
    let runtime = Box::leak(Box::new(builder.build().context("cannot start the gateway")?));
    let stale = running.replace((std::process::id(), runtime.handle().clone()));
    std::mem::forget(stale);
    Ok(runtime.handle().clone())
}

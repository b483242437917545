//! Watching and stopping a pull, push, load or save.

use std::io::{self, Read};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::Duration;

use pinfold_core::{Digest, Error, ErrorKind, Result};

use crate::Source;

/// How many blobs move at once.
const AT_ONCE: usize = 4;

/// What is happening to an image on its way in or out.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Progress<'a> {
    /// It has begun, or more of it has moved.
    Moving {
        /// The bytes that have moved, or needed not. A fresh attempt can lower it.
        done: u64,
        /// All its bytes, once that is known.
        total: Option<u64>,
    },
    /// Something failed, and the transfer goes on.
    Setback {
        /// What failed.
        error: &'a Error,
        /// What is done about it, such as "trying again in 2 s".
        remedy: &'a str,
    },
    /// It has all arrived, and is being unpacked.
    Unpacking,
    /// A pull has taken its name from another image, which no registry gave.
    Replaced {
        /// That image. A snapshot stays under this id.
        id: &'a Digest,
        /// How it came into the store.
        source: Source,
    },
    /// It has succeeded, failed or been dropped. Nothing follows.
    Ended,
}

/// One pull, push, load or save, as the threads that do it and their caller share it.
pub struct Transfer {
    observer: Box<dyn Fn(Progress<'_>) + Send + Sync>,
    state: Mutex<State>,
    stopping: Condvar,
}

#[derive(Default)]
struct State {
    done: u64,
    total: Option<u64>,
    is_stopped: bool,
    has_ended: bool,
    interrupts: Vec<Box<dyn FnOnce() + Send>>,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Says what `error` kept from happening.
pub(crate) fn during(message: String, error: Error) -> Error {
    let outer = Error::new(error.kind(), message).with_cause(format_args!("{error:#}"));
    error.hint().into_iter().fold(outer, Error::with_hint)
}

impl Transfer {
    /// Begins one. `observer` is called from any thread, one call at a time.
    pub fn new(observer: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        observer(Progress::Moving { done: 0, total: None });
        Self { observer: Box::new(observer), state: Mutex::default(), stopping: Condvar::new() }
    }

    /// Tells the observer.
    pub fn report(&self, progress: Progress<'_>) {
        let state = lock(&self.state);
        if !state.has_ended {
            (self.observer)(progress);
        }
    }

    /// Makes whatever still works on it fail soon, and tells the observer that it is over.
    pub fn end(&self) {
        if !std::mem::replace(&mut lock(&self.state).has_ended, true) {
            self.stop();
            (self.observer)(Progress::Ended);
        }
    }

    fn stop(&self) {
        let mut state = lock(&self.state);
        state.is_stopped = true;
        state.interrupts.drain(..).for_each(|interrupt| interrupt());
        self.stopping.notify_all();
    }

    /// Has `interrupt` called when it is stopped.
    pub(crate) fn on_stop(&self, interrupt: impl FnOnce() + Send + 'static) {
        let mut state = lock(&self.state);
        match state.is_stopped {
            true => interrupt(),
            false => state.interrupts.push(Box::new(interrupt)),
        }
    }

    /// Fails if it is stopped.
    pub fn check(&self) -> Result<()> {
        match lock(&self.state).is_stopped {
            true => Err(Error::new(ErrorKind::Io, "the transfer was cancelled")),
            false => Ok(()),
        }
    }

    pub(crate) fn sleep(&self, time: Duration) -> Result<()> {
        drop(self.stopping.wait_timeout_while(lock(&self.state), time, |it| !it.is_stopped));
        self.check()
    }

    /// Reports a failure that is not the last word, unless stopping is what caused it.
    pub(crate) fn setback(&self, error: &Error, remedy: &str) -> Result<()> {
        self.check().map(|()| self.report(Progress::Setback { error, remedy }))
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        change(&mut state);
        if !state.is_stopped {
            (self.observer)(Progress::Moving { done: state.done, total: state.total });
        }
    }

    pub(crate) fn expect(&self, total: u64) {
        self.update(|state| state.total = Some(total));
    }

    /// Changes the total, for a part whose size has turned out otherwise.
    pub(crate) fn revise(&self, old: u64, new: u64) {
        self.update(|state| state.total = state.total.map(|it| (it + new).saturating_sub(old)));
    }

    pub(crate) fn advance(&self, bytes: u64) {
        self.update(|state| state.done = state.done.saturating_add(bytes));
    }

    pub(crate) fn retreat(&self, bytes: u64) {
        self.update(|state| state.done = state.done.saturating_sub(bytes));
    }

    /// Counts what is read from `input`, which fails once the transfer is stopped.
    pub(crate) fn meter<R: Read>(&self, input: R) -> Meter<'_, R> {
        Meter { transfer: self, input, count: 0 }
    }

    /// Works on several items at once. The first failure stops the transfer.
    pub(crate) fn each<T: Sync, R: Send + Sync>(
        &self,
        items: &[T],
        work: impl Fn(&T) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        let results: Vec<_> = items.iter().map(|_| OnceLock::new()).collect();
        let (next, failure) = (AtomicUsize::new(0), OnceLock::new());
        let worker = || {
            while let index = next.fetch_add(1, Ordering::Relaxed)
                && let Some(item) = items.get(index)
            {
                match self.check().and_then(|()| work(item)) {
                    Ok(result) => _ = results[index].set(result),
                    Err(error) => {
                        let _ = failure.set(error);
                        return self.stop();
                    }
                }
            }
        };
        thread::scope(|scope| {
            for _ in 1..items.len().min(AT_ONCE) {
                // With fewer threads it is only slower.
                let _ = thread::Builder::new().spawn_scoped(scope, worker);
            }
            worker();
        });
        let results = results.into_iter().filter_map(OnceLock::into_inner);
        failure.into_inner().map_or_else(|| Ok(results.collect()), Err)
    }
}

pub(crate) struct Meter<'a, R> {
    transfer: &'a Transfer,
    input: R,
    pub(crate) count: u64,
}

impl<R: Read> Read for Meter<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.transfer.check()?;
        let len = self.input.read(buffer)?;
        self.count += len as u64;
        self.transfer.advance(len as u64);
        Ok(len)
    }
}

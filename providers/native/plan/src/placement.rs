use rustix::process::Pid;
use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};

/// Moves a new child off the caller's CPU, and leaves it free to go anywhere afterwards.
///
/// A scheduler that saves power or packs virtual CPUs queues it behind its parent, although the
/// two have work to do at the same time.
pub fn nudge(child: Pid) {
    let Ok(allowed) = sched_getaffinity(None) else { return };
    let mut others = allowed;
    others.unset(sched_getcpu());
    if sched_setaffinity(Some(child), &others).is_ok() {
        let _ = sched_setaffinity(Some(child), &allowed);
    }
}

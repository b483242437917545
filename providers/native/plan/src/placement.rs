use std::fs::File;
use std::io::Read;

use rustix::process::Pid;
use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};

/// Moves a new child off the caller's CPU, and leaves it free to go anywhere afterwards.
///
/// A scheduler that saves power or packs virtual CPUs queues it behind its parent, although the
/// two have work to do at the same time. With no CPU to spare, a move would only cost.
pub fn nudge(child: Pid) {
    let Ok(allowed) = sched_getaffinity(None) else { return };
    if runnable_tasks().is_some_and(|tasks| tasks > allowed.count()) {
        return;
    }
    let mut others = allowed;
    others.unset(sched_getcpu());
    if sched_setaffinity(Some(child), &others).is_ok() {
        let _ = sched_setaffinity(Some(child), &allowed);
    }
}

/// On the whole machine, the caller and its child included.
fn runnable_tasks() -> Option<u32> {
    let mut text = [0; 128];
    let len = File::open("/proc/loadavg").and_then(|mut file| file.read(&mut text)).ok()?;
    str::from_utf8(&text[..len]).ok()?.split([' ', '/']).nth(3)?.parse().ok()
}

//! How fast the host's time stamp counter runs, which an emulated CPU passes on as its own.
//!
//! A kernel that measures it from inside can be far off on a busy host, and a template would hand
//! the wrong clock to every machine.

use std::time::{Duration, Instant};

use crate::sys::time_stamp;

pub(super) fn khz() -> Option<u128> {
    let (began, first) = reading()?;
    std::thread::sleep(Duration::from_millis(20));
    let (ended, last) = reading()?;
    (u128::from(last.checked_sub(first)?) * 1_000_000).checked_div((ended - began).as_nanos())
}

/// The time and the counter, from the try that was disturbed least.
fn reading() -> Option<(Instant, u64)> {
    let tries = (0..8).map(|_| (Instant::now(), time_stamp(), Instant::now()));
    let (time, count, _) = tries.min_by_key(|(before, _, after)| *after - *before)?;
    Some((time, count?))
}

//! Interleaved timing, and the way that results are printed.

use std::time::{Duration, Instant};

use crate::Result;

const WARM_UP: usize = 3;

type Attempt<'a> = Box<dyn FnMut() -> Result<Duration> + 'a>;

/// Contenders that take turns in a new order each round.
pub(crate) struct Race<'a> {
    title: &'a str,
    contenders: Vec<(&'a str, Attempt<'a>)>,
}

pub(crate) fn timed(work: impl FnOnce() -> Result) -> Result<Duration> {
    let began = Instant::now();
    work().map(|()| began.elapsed())
}

pub(crate) fn percentile(samples: &mut [f64], percent: usize) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[(samples.len() - 1) * percent / 100]
}

pub(crate) fn heading(title: &str) {
    println!("\n{title}");
}

/// Prints a ratio in which more is better for pinfold.
pub(crate) fn target(what: &str, ratio: f64, wanted: f64) {
    let verdict = if ratio >= wanted { "met" } else { "MISSED" };
    println!("  => {what}: {ratio:.2}x (target {wanted:.2}x, {verdict})");
}

impl<'a> Race<'a> {
    pub(crate) fn new(title: &'a str) -> Self {
        Self { title, contenders: Vec::new() }
    }

    pub(crate) fn with(self, name: &'a str, mut work: impl FnMut() -> Result + 'a) -> Self {
        self.with_own_clock(name, move || timed(&mut work))
    }

    /// For a contender with set-up or clean-up that its result does not wait for.
    pub(crate) fn with_own_clock(
        mut self,
        name: &'a str,
        attempt: impl FnMut() -> Result<Duration> + 'a,
    ) -> Self {
        self.contenders.push((name, Box::new(attempt)));
        self
    }

    /// Returns each contender's median in milliseconds. `rest` follows every attempt, so that what
    /// one leaves to the kernel or a helper does not slow the next.
    pub(crate) fn run<const N: usize>(mut self, rounds: usize, rest: Duration) -> Result<[f64; N]> {
        heading(self.title);
        let mut samples: [Vec<f64>; N] = std::array::from_fn(|_| Vec::new());
        let (mut order, mut random): ([usize; N], _) =
            (std::array::from_fn(|index| index), fastrand::Rng::with_seed(1));
        let warm_up = WARM_UP.min(rounds / 4);
        for round in 0..warm_up + rounds {
            random.shuffle(&mut order);
            for index in order {
                let took = (self.contenders[index].1)()?;
                samples[index].extend((round >= warm_up).then_some(took.as_secs_f64() * 1e3));
                std::thread::sleep(rest);
            }
        }
        Ok(std::array::from_fn(|index| {
            let [median, p95] = [50, 95].map(|percent| percentile(&mut samples[index], percent));
            println!("  {:34} median {median:9.3} ms   p95 {p95:9.3} ms", self.contenders[index].0);
            median
        }))
    }
}

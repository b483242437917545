//! Many sandboxes at once.

use std::process::Command;
use std::time::{Duration, Instant};

use crate::Result;
use crate::bed::{Bed, finish, launch, unique_name};
use crate::race::{heading, percentile, target};
use crate::start::run_true;

/// The sum of these lines of `/proc/meminfo`, in KiB.
fn meminfo(labels: &[&str]) -> Result<f64> {
    let text = std::fs::read_to_string("/proc/meminfo")?;
    let lines = text
        .lines()
        .filter_map(|line| line.split_once(':'))
        .filter(|(label, _)| labels.contains(label));
    lines.map(|(_, size)| Ok(size.trim_end_matches("kB").trim().parse::<f64>()?)).sum()
}

/// Once the kernel has freed what it frees late.
pub(crate) fn settled_use() -> Result<f64> {
    std::thread::sleep(Duration::from_secs(3));
    meminfo(&["AnonPages", "Slab", "KernelStack", "PageTables", "Percpu", "Shmem"])
}

pub(crate) fn idle(bed: &Bed) -> Result {
    const COUNT: usize = 200;
    let sleep = ["--", "/bin/sleep", "600"];
    let pinfold = |name: &str| {
        finish(&mut bed.in_rootfs("pinfold", &["create", "--name", name], &[]))?;
        finish(bed.tool("pinfold", &["exec", name, "--detach"]).args(sleep))
    };
    let kern = |name: &str| launch(&mut bed.in_rootfs("kern", &["box", name, "--detach"], &sleep));
    let each = |start: &dyn Fn(&str) -> Result, tool: &str, end: &str| -> Result<f64> {
        let names: Vec<String> = (0..COUNT).map(|_| unique_name()).collect();
        // Or what an earlier round left in the kernel's caches would be used again, uncounted.
        finish(&mut Command::new("sync"))?;
        std::fs::write("/proc/sys/vm/drop_caches", "2")?;
        let before = settled_use()?;
        names.iter().try_for_each(|name| start(name))?;
        let growth = settled_use()? - before;
        finish(bed.tool(tool, &[end]).args(&names))?;
        Ok(growth / COUNT as f64)
    };
    heading(&format!("Memory for each of {COUNT} sandboxes that run `sleep`"));
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..3 {
        ours.push(each(&pinfold, "pinfold", "rm")?);
        theirs.push(each(&kern, "kern", "stop")?);
    }
    let [pinfold, kern] = [("pinfold", ours), ("kern", theirs)].map(|(name, mut sizes)| {
        let median = percentile(&mut sizes, 50);
        println!("  {name:34} median {median:9.0} KiB  most {:8.0} KiB", sizes[sizes.len() - 1]);
        median
    });
    target("against kern", kern / pinfold, 1.0);
    Ok(())
}

pub(crate) fn many(bed: &Bed) -> Result {
    const COUNT: usize = 2000;
    const SAMPLE: usize = 100;
    heading(&format!("{COUNT} sandboxes at once: create and first command"));
    let mut times = bed.runtime.block_on(async {
        let (mut sandboxes, mut times) = (Vec::new(), Vec::new());
        for _ in 0..COUNT {
            let began = Instant::now();
            let sandbox = bed.client.create(bed.spec()).await?;
            run_true(&sandbox).await?;
            times.push(began.elapsed().as_secs_f64() * 1e3);
            sandboxes.push(sandbox);
        }
        for sandbox in &sandboxes {
            run_true(sandbox).await?;
        }
        for sandbox in &sandboxes {
            sandbox.destroy().await?;
        }
        Result::Ok(times)
    })?;
    let [first, last] = [("first", 0), ("last", COUNT - SAMPLE)].map(|(name, from)| {
        let [median, p95] =
            [50, 95].map(|percent| percentile(&mut times[from..from + SAMPLE], percent));
        println!(
            "  {:34} median {median:9.3} ms   p95 {p95:9.3} ms",
            format!("the {name} {SAMPLE}")
        );
        median
    });
    target("the last against the first", first / last, 0.5);
    Ok(())
}

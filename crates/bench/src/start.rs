//! One command in a fresh sandbox.

use std::process::Command;
use std::time::{Duration, Instant};

use pinfold::{Pool, Sandbox, Spec};

use crate::Result;
use crate::bed::{Bed, finish, unique_name};
use crate::race::{Race, heading, percentile, target, timed};

const ROUNDS: usize = 200;
const POOL_SIZE: usize = 4;
const REST: Duration = Duration::from_millis(20);

pub(crate) fn cold(bed: &Bed) -> Result {
    let bundle = bed.bundle(&["/bin/true"])?;
    let oci =
        |runtime| finish(&mut bed.tool(runtime, &["run", "--bundle", &bundle, &unique_name()]));
    let [_, pinfold, _, bwrap, kern, crun, _] =
        Race::new("One command in a fresh sandbox, cold, as root")
            .with("no sandbox", || finish(&mut Command::new("/bin/true")))
            .with("pinfold run", || finish(&mut bed.pinfold_run()))
            .with("pinfold run, host image", || {
                finish(&mut bed.tool("pinfold", &["run", "--", "/bin/true"]))
            })
            .with("bubblewrap", || finish(&mut bed.bwrap_run()))
            .with("kern", || finish(&mut bed.kern_run()))
            .with("crun", || oci("crun"))
            .with("runc", || oci("runc"))
            .run(ROUNDS, REST)?;
    target("against kern", kern / pinfold, 2.0);
    target("against crun", crun / pinfold, 3.0);
    target("against bubblewrap", bwrap / pinfold, 1.0);
    Ok(())
}

pub(crate) fn cold_as_user(bed: &Bed) -> Result {
    // With its lodger dismissed each time, as after half a minute without a run.
    let alone = bed.scratch.join("alone");
    let without_lodger = || {
        let took = timed(|| finish(bed.pinfold_run().env("PINFOLD_HOME", &alone)))?;
        std::thread::sleep(REST);
        let posts = std::fs::read_dir(alone.join("native/cache"))?.flatten();
        let mut posts =
            posts.filter(|entry| entry.file_name().to_string_lossy().starts_with("ids-"));
        posts.try_for_each(|post| std::fs::remove_file(post.path()))?;
        Ok(took)
    };
    let [pinfold, first, kern, _] =
        Race::new("One command in a fresh sandbox, cold, as an ordinary user")
            .with("pinfold run", || finish(&mut bed.pinfold_run()))
            .with_own_clock("pinfold run, ids not cached", without_lodger)
            .with("kern", || finish(&mut bed.kern_run()))
            .with("bubblewrap", || finish(&mut bed.bwrap_run()))
            .run(ROUNDS, REST)?;
    target("against kern", kern / pinfold, 1.5);
    target("ids not cached, against kern", kern / first, 1.5);
    Ok(())
}

pub(crate) async fn run_true(sandbox: &Sandbox) -> Result {
    let output = sandbox.exec(["/bin/true"]).await?;
    if output.success() { Ok(()) } else { Err(format!("{output:?}").into()) }
}

pub(crate) fn full_pool(bed: &Bed, spec: &Spec) -> Result<Pool> {
    Ok(bed.runtime.block_on(Pool::new(&bed.client, spec.clone(), POOL_SIZE))?)
}

/// From asking for a sandbox until its first command's result. The pool is full again on return.
pub(crate) fn first_command(bed: &Bed, spec: &Spec, pool: Option<&Pool>) -> Result<Duration> {
    bed.runtime.block_on(async {
        let began = Instant::now();
        let sandbox = match pool {
            Some(pool) => pool.take().await?,
            None => bed.client.create(spec.clone()).await?,
        };
        run_true(&sandbox).await?;
        let took = began.elapsed();
        sandbox.destroy().await?;
        while let Some(pool) = pool
            && pool.ready().await < POOL_SIZE
        {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        Ok(took)
    })
}

pub(crate) fn warm(bed: &Bed) -> Result {
    let (spec, pool) = (bed.spec(), full_pool(bed, &bed.spec())?);
    let [warm, _, bwrap] = Race::new("Library: create and first command")
        .with_own_clock("pinfold, warm pool", || first_command(bed, &spec, Some(&pool)))
        .with_own_clock("pinfold, cold", || first_command(bed, &spec, None))
        .with("bubblewrap", || finish(&mut bed.bwrap_run()))
        .run(ROUNDS, REST)?;
    target("warm, against bubblewrap", bwrap / warm, 3.0);
    Ok(())
}

/// One core's share of the sustained rate.
type Worker = fn(&Bed, usize) -> Result;

const WORKERS: [(&str, Worker); 3] = [
    ("pinfold run", |bed, runs| (0..runs).try_for_each(|_| finish(&mut bed.pinfold_run()))),
    ("pinfold, library", in_library),
    ("kern", |bed, runs| (0..runs).try_for_each(|_| finish(&mut bed.kern_run()))),
];

fn in_library(bed: &Bed, runs: usize) -> Result {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        for _ in 0..runs {
            let sandbox = bed.client.create(bed.spec()).await?;
            run_true(&sandbox).await?;
            sandbox.release().await?;
        }
        Ok(())
    })
}

pub(crate) fn sustained(bed: &Bed) -> Result {
    const RUNS: usize = 300;
    let cores = std::thread::available_parallelism()?.get();
    let rate = |work: Worker| -> Result<f64> {
        let took = timed(|| {
            std::thread::scope(|scope| {
                let workers: Vec<_> = (0..cores).map(|_| scope.spawn(|| work(bed, RUNS))).collect();
                workers
                    .into_iter()
                    .try_for_each(|worker| worker.join().map_err(|_| "a worker panicked")?)
            })?;
            bed.await_clean_up()
        })?;
        std::thread::sleep(Duration::from_secs(1));
        Ok((cores * RUNS) as f64 / took.as_secs_f64())
    };
    heading(&format!("Sustained create, run and destroy on {cores} cores, clean-up included"));
    let mut rates = WORKERS.map(|(name, _)| (name, Vec::new()));
    for _ in 0..5 {
        for ((_, work), (_, rates)) in WORKERS.iter().zip(&mut rates) {
            rates.push(rate(*work)?);
        }
    }
    let [command_line, library, kern] = rates.map(|(name, mut rates)| {
        let median = percentile(&mut rates, 50);
        println!("  {name:34} median {median:9.0} /s   worst {:7.0} /s", rates[0]);
        median
    });
    target("pinfold run against kern", command_line / kern, 2.0);
    target("the library against kern", library / kern, 2.0);
    Ok(())
}

//! Runs every case against the native provider, as whoever runs this, in a home of its own.
//!
//! `PINFOLD_TEST_SLOW=1` shrinks the largest transfers, and `CI=true` makes a skipped case fail.

#[path = "native/disk.rs"]
mod disk;
#[path = "native/kernel.rs"]
mod kernel;
#[path = "native/recovery.rs"]
mod recovery;
#[path = "native/traces.rs"]
mod traces;

use std::env;
use std::error::Error;
use std::process::ExitCode;
use std::sync::{Arc, RwLock};

use libtest_mimic::{Arguments, Completion, Trial};
use pinfold::{Client, Prune};
use pinfold_conformance::{Finding, Target};
use tokio::runtime::Runtime;

/// Held for writing by a case that measures the disk's free space.
static DISK: RwLock<()> = RwLock::new(());

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let runtime = Arc::new(Runtime::new()?);
    if let Some(order) = env::var_os(recovery::OWNER) {
        runtime.block_on(recovery::own_a_sandbox(order.as_ref()))?;
    }
    let mut arguments = Arguments::from_args();
    // `/tmp` is often in memory, where there is no disk to guard.
    let parent = env::var_os("TMPDIR").unwrap_or("/var/tmp".into());
    let dir = tempfile::Builder::new().prefix("pinfold-test-").tempdir_in(parent)?;
    let target = Target {
        client: Client::builder().home(dir.path().join("home")).build()?,
        provider: "native".into(),
        scratch: dir.path().into(),
        slow: env::var_os("PINFOLD_TEST_SLOW").is_some_and(|value| value == "1"),
    };
    if target.slow && !arguments.list {
        println!("PINFOLD_TEST_SLOW: the 1 GB and 70 MB transfers are a tenth of that size");
    } else {
        // Cases mostly wait, so they overlap well even on few cores.
        arguments.test_threads.get_or_insert(4);
    }

    let own = [kernel::CASES, recovery::CASES, disk::CASES].concat();
    let trials = pinfold_conformance::all().chain(own).map(|case| {
        let (runtime, target) = (runtime.clone(), target.clone());
        Trial::ignorable_test(case.name(), move || {
            let alone = case.name().starts_with("disk::");
            let _turn = (alone.then(|| DISK.write()), (!alone).then(|| DISK.read()));
            match runtime.block_on(case.run(&target)) {
                Finding::Passed => Ok(Completion::Completed),
                skipped @ Finding::Skipped(_) if env::var("CI").is_ok_and(|ci| ci == "true") => {
                    Err(skipped.into())
                }
                Finding::Failed(why) => Err(why.into()),
                other => Ok(Completion::ignored_with(other)),
            }
        })
    });
    let conclusion = libtest_mimic::run(&arguments, trials.collect());

    // An ordinary user needs pinfold to remove what belongs to the sandboxes' other users.
    let pruned = runtime.block_on(target.client.prune(Prune { all: true, ..Prune::default() }))?;
    assert_eq!(pruned.remaining, 0, "something still holds an image");
    let left = runtime.block_on(traces::of_home(&target.client));
    if !left.is_empty() {
        println!("left behind in {}: {left:#?}", dir.keep().display());
        return Ok(ExitCode::FAILURE);
    }
    dir.close()?;
    Ok(conclusion.exit_code())
}

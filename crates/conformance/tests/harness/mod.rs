//! Runs every case against one provider, as whoever runs this, in a home of its own.
//!
//! `PINFOLD_TEST_SLOW=1` shrinks the largest transfers, and `CI=true` makes a skipped case fail.

mod disk;
pub(crate) mod traces;

use std::env;
use std::error::Error;
use std::process::ExitCode;
use std::sync::{Arc, RwLock};

use libtest_mimic::{Arguments, Completion, Trial};
use pinfold::{Client, Prune};
use pinfold_conformance::{Case, Finding, Target};
use tokio::runtime::Runtime;

pub(crate) type Outcome<T = ExitCode> = Result<T, Box<dyn Error>>;

/// Held for writing by a case that measures the disk's free space.
static DISK: RwLock<()> = RwLock::new(());

/// A provider that needs other programs runs only with `--ignored`. `prepare` gets it ready.
pub(crate) fn run(
    runtime: Runtime,
    provider: &str,
    own: &[Case],
    prepare: impl AsyncFnOnce(&mut Target) -> Outcome<()>,
) -> Outcome {
    let (runtime, mut arguments) = (Arc::new(runtime), Arguments::from_args());
    let is_optional = provider != "native";
    // `/tmp` is often in memory, where there is no disk to guard.
    let parent = env::var_os("TMPDIR").unwrap_or("/var/tmp".into());
    let dir = tempfile::Builder::new().prefix("pinfold-test-").tempdir_in(parent)?;
    let mut target = Target {
        client: Client::builder().home(dir.path().join("home")).build()?,
        provider: provider.into(),
        scratch: dir.path().into(),
        emulate: false,
        slow: env::var_os("PINFOLD_TEST_SLOW").is_some_and(|value| value == "1"),
    };
    if !arguments.list && (!is_optional || arguments.ignored || arguments.include_ignored) {
        runtime.block_on(prepare(&mut target))?;
    }
    if target.slow && !arguments.list {
        println!("this machine is slow: the 1 GB and 70 MB transfers are a tenth of that size");
    } else {
        // Cases mostly wait, so they overlap well even on few cores.
        arguments.test_threads.get_or_insert(4);
    }

    let trials = pinfold_conformance::all().chain([disk::CASES, own].concat()).map(|case| {
        let (runtime, target) = (runtime.clone(), target.clone());
        let trial = Trial::ignorable_test(case.name(), move || {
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
        });
        trial.with_ignored_flag(is_optional)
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

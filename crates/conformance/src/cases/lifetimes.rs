//! Creating, pausing, stopping and removing sandboxes.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::{join, join_all, try_join_all};
use pinfold::ErrorKind::{Conflict, NotFound, WrongState};
use pinfold::{Command, Feature, Outcome, Pool, Remains, State};
use tokio::time::sleep;

use crate::{Bed, Case, Checked, Probe, Stop, cases, ensure, eventually, new_id, refused, same};

pub(super) const CASES: &[Case] = cases![
    repeated_create_gives_one_sandbox[Detach],
    abandoned_create_can_be_repeated[Detach],
    names_are_unique_until_removed,
    tied_sandbox_ends_with_its_handle,
    tied_sandbox_outlives_the_thread_that_made_it,
    detached_sandbox_outlives_its_handle[Detach],
    removal_works_from_every_state_and_twice[Detach, Pause, Stop],
    removal_during_a_create_frees_the_name[Detach],
    removal_under_a_command_loses_it,
    restart_under_a_command_loses_it[Detach, Stop],
    pause_freezes_processes_and_keeps_them[Pause],
    pause_catches_processes_as_they_start[Pause],
    paused_time_does_not_count_toward_a_timeout[Pause],
    files_survive_rounds_of_pause[Pause],
    files_and_settings_survive_rounds_of_stop[Detach, Stop],
    pool_hands_out_fresh_sandboxes_and_refills,
    stats_follow_the_workload,
    removal_under_a_command_that_is_being_fed_loses_it[Stdin],
    stats_count_a_process_whose_main_thread_exited,
];

async fn repeated_create_gives_one_sandbox(bed: &Bed) -> Checked {
    let id = new_id();
    let spec = bed.spec().id(id.clone()).name(bed.mark()).detached();
    let handles = try_join_all((0..4).map(|_| bed.create(spec.clone()))).await?;
    try_join_all(handles.iter().map(|sandbox| sandbox.sh("echo >>/tmp/visits"))).await?;
    same(bed.create(spec.clone()).await?.sh("wc -l </tmp/visits").await?, "4")?;
    refused(bed.create(spec.env("OTHER", "spec")).await, Conflict)?;
    same(bed.living().await?, [id])
}

async fn abandoned_create_can_be_repeated(bed: &Bed) -> Checked {
    for millis in [0, 1, 2, 4, 8, 16] {
        let spec = bed.spec().id(new_id()).name(bed.mark()).detached();
        drop(tokio::time::timeout(Duration::from_millis(millis), bed.create(spec.clone())).await);
        let sandbox = bed.create(spec).await?;
        sandbox.sh("true").await?;
        same(bed.living().await?, [sandbox.id().clone()])?;
        sandbox.destroy().await?;
    }
    Ok(())
}

async fn names_are_unique_until_removed(bed: &Bed) -> Checked {
    let spec = bed.spec().name(bed.mark());
    let results = join_all((0..4).map(|_| bed.create(spec.clone()))).await;
    let (mut won, lost): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
    same(won.len(), 1)?;
    lost.into_iter().try_for_each(|result| refused(result, Conflict).map(drop))?;
    let (first, found) = (won.remove(0)?, bed.client().get(bed.mark()).await?);
    same(found.id(), first.id())?;
    found.destroy().await?;
    refused(bed.client().get(bed.mark()).await, NotFound)?;
    bed.create(spec).await?.sh("true").await.map(drop)
}

async fn tied_sandbox_ends_with_its_handle(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let (id, mut process) = (sandbox.id().clone(), sandbox.spawn(["sleep", "999"]).await?);
    same(bed.client().get(id.as_str()).await?.release().await?, Remains::Kept)?;
    sandbox.sh("true").await?;
    drop(sandbox);
    same(process.wait().await?.outcome, Outcome::Lost)?;
    bed.gone(&id).await
}

async fn tied_sandbox_outlives_the_thread_that_made_it(bed: &Bed) -> Checked {
    let (client, spec, runtime) =
        (bed.client().clone(), bed.spec(), tokio::runtime::Handle::current());
    let thread = std::thread::spawn(move || runtime.block_on(client.create(spec)));
    eventually("the thread to end", async || Ok(thread.is_finished())).await?;
    let sandbox = thread.join().map_err(|_| Stop::failed("the thread panicked"))??;
    same(sandbox.sh("sleep 0.3; echo alive").await?, "alive")
}

async fn detached_sandbox_outlives_its_handle(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().name(bed.mark()).detached()).await?;
    let daemon = sandbox.sh("sleep 999 & echo $!").await?;
    same(sandbox.release().await?, Remains::Kept)?;
    let sandbox = bed.client().get(bed.mark()).await?;
    sandbox.sh(&format!("sleep 0.2; kill -0 {daemon}")).await?;
    let info = sandbox.inspect().await?;
    same((info.state, info.name.as_deref()), (State::Running, Some(bed.mark())))
}

async fn removal_works_from_every_state_and_twice(bed: &Bed) -> Checked {
    for state in [State::Running, State::Paused, State::Stopped] {
        let sandbox = bed.create(bed.spec().name(bed.mark()).detached()).await?;
        sandbox.sh("mkdir -p /a/b; touch /a/b/c; chmod 0 /a/b /a; sleep 999 &").await?;
        match state {
            State::Paused => sandbox.pause().await?,
            State::Stopped => sandbox.stop().await?,
            _ => {}
        }
        same(sandbox.inspect().await?.state, state)?;
        try_join_all([sandbox.destroy(), sandbox.destroy()]).await?;
        sandbox.destroy().await?;
        refused(sandbox.inspect().await, NotFound)?;
        refused(sandbox.exec(["true"]).await, NotFound)?;
    }
    Ok(())
}

async fn removal_during_a_create_frees_the_name(bed: &Bed) -> Checked {
    let spec = bed.spec().id(new_id()).name(bed.mark()).detached();
    let handle = bed.create(spec.clone()).await?;
    for millis in [0, 1, 2, 3, 5, 8, 13] {
        handle.destroy().await?;
        let removing = async {
            sleep(Duration::from_millis(millis)).await;
            handle.destroy().await
        };
        // The create may win or lose.
        join(bed.create(spec.clone()), removing).await.1?;
    }
    handle.destroy().await?;
    same(bed.living().await?, [])?;
    bed.create(bed.spec().name(bed.mark())).await?.sh("true").await.map(drop)
}

async fn removal_under_a_command_loses_it(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let mut process = sandbox.spawn(["sleep", "999"]).await?;
    sandbox.destroy().await?;
    same(process.wait().await?.outcome, Outcome::Lost)
}

async fn restart_under_a_command_loses_it(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().detached()).await?;
    let command = Command::shell("echo ran >>/runs; echo ready; sleep 999");
    let mut process = sandbox.launch(command).await?;
    sandbox.stop().await?;
    sandbox.start().await?;
    same(process.wait().await?.outcome, Outcome::Lost)?;
    same(sandbox.sh("cat /runs").await?, "ran")
}

async fn pause_catches_processes_as_they_start(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let _storm = sandbox.launch(Command::shell("echo ready; while /bin/true; do :; done")).await?;
    // Without a freezer, each pause may wait out a `vfork`.
    let rounds = if bed.offers(Feature::PidsLimit) { bed.scaled(200) } else { 5 };
    for _ in 0..rounds {
        sandbox.pause().await?;
        sandbox.resume().await?;
    }
    same(sandbox.sh("echo alive").await?, "alive")
}

async fn pause_freezes_processes_and_keeps_them(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    // Reports the longest time for which it did not run.
    let script = "
longest, last = 0, time.time()
print('ready')
while True:
    done, now = os.path.exists('/tmp/go'), time.time()
    longest, last = max(longest, now - last), now
    if done: break
    time.sleep(0.01)
print(longest > 0.9)";
    let process = sandbox.launch(sandbox.python_command(script).await?).await?;
    sandbox.pause().await?;
    sandbox.pause().await?;
    same(sandbox.inspect().await?.state, State::Paused)?;
    refused(sandbox.exec(["true"]).await, WrongState)?;
    sleep(Duration::from_secs(1)).await;
    sandbox.resume().await?;
    sandbox.resume().await?;
    sandbox.write("/tmp/go", "").await?;
    same(process.output().await?.stdout_text().trim(), "True")
}

async fn paused_time_does_not_count_toward_a_timeout(bed: &Bed) -> Checked {
    let (sandbox, timeout) = (bed.sandbox().await?, Duration::from_secs(1));
    let began = std::time::Instant::now();
    let mut process = sandbox.spawn(Command::from(["sleep", "999"]).timeout(timeout)).await?;
    sandbox.pause().await?;
    let used = began.elapsed();
    sleep(timeout).await;
    let resumed = std::time::Instant::now();
    sandbox.resume().await?;
    same(process.wait().await?.outcome, Outcome::TimedOut)?;
    let ran = used + resumed.elapsed();
    ensure!(ran >= timeout, "it timed out after running for at most {ran:?}");
    Ok(())
}

async fn files_survive_rounds_of_pause(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    for round in 1..=5 {
        sandbox.sh(&format!("echo {round} >>/rounds")).await?;
        sandbox.pause().await?;
        sandbox.resume().await?;
    }
    same(sandbox.read("/rounds").await?, b"1\n2\n3\n4\n5\n")
}

async fn files_and_settings_survive_rounds_of_stop(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().detached().env("A", "a").workdir("/project")).await?;
    sandbox.remove("/etc/hosts").await?;
    for round in 1..=5 {
        sandbox.sh(&format!("echo {round}$A >>rounds")).await?;
        sandbox.stop().await?;
        sandbox.stop().await?;
        refused(sandbox.exec(["true"]).await, WrongState)?;
        sandbox.start().await?;
        sandbox.start().await?;
    }
    refused(sandbox.stat("/etc/hosts").await, NotFound)?;
    same(sandbox.read("/project/rounds").await?, b"1a\n2a\n3a\n4a\n5a\n")
}

async fn pool_hands_out_fresh_sandboxes_and_refills(bed: &Bed) -> Checked {
    let pool = Pool::new(bed.client(), bed.spec(), 2).await?;
    let waiting = bed.living().await?;
    same((pool.ready().await, waiting.len()), (2, 2))?;
    let taken = try_join_all((0..5).map(|_| pool.take())).await?;
    let ids: BTreeSet<_> = taken.iter().map(|sandbox| sandbox.id().clone()).collect();
    ensure!(ids.len() == 5 && waiting.iter().all(|id| ids.contains(id)), "it gave {ids:?}");
    for sandbox in &taken {
        sandbox.sh("mkdir /tmp/used").await?;
    }
    eventually("the pool to refill", async || Ok(pool.ready().await == 2)).await?;
    drop(pool);
    let only_taken = async || Ok(BTreeSet::from_iter(bed.living().await?) == ids);
    eventually("the waiting sandboxes to end", only_taken).await
}

async fn stats_follow_the_workload(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let script = "
held = b'x' * (64 << 20)
while time.process_time() < 0.3: pass
print('ready')
time.sleep(999)";
    let process = sandbox.launch(sandbox.python_command(script).await?).await?;
    let busy = sandbox.stats().await?;
    let plausible = (64 << 20..256 << 20).contains(&busy.memory_bytes) && busy.cpu_ms >= 250;
    ensure!(plausible && busy.pids == 1, "{busy:?}");
    process.handle().kill().await?;
    let idle = sandbox.stats().await?;
    ensure!(idle.pids == 0 && idle.memory_bytes < 32 << 20 && idle.cpu_ms >= 250, "{idle:?}");
    Ok(())
}

async fn removal_under_a_command_that_is_being_fed_loses_it(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let fed = sandbox.exec_with_input(Command::shell("touch /began; sleep 999"), vec![0; 8 << 20]);
    let removing = async {
        sandbox.until("[ -e /began ]").await?;
        Checked::Ok(sandbox.destroy().await?)
    };
    let (output, removed) = join(fed, removing).await;
    removed?;
    same(output?.outcome, Outcome::Lost)
}

async fn stats_count_a_process_whose_main_thread_exited(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let script = "
import threading
def outlive():
    while ') Z ' not in open(f'/proc/{os.getpid()}/stat').read(): time.sleep(0.01)
    held = b'x' * (64 << 20)
    print('ready')
    time.sleep(999)
threading.Thread(target=outlive).start()
call('pthread_exit', None)";
    let _process = sandbox.launch(sandbox.python_command(script).await?).await?;
    let stats = sandbox.stats().await?;
    ensure!((64 << 20..256 << 20).contains(&stats.memory_bytes), "{stats:?}");
    Ok(())
}

//! Times to live, and limits on idleness.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use pinfold::ErrorKind::WrongState;
use pinfold::units::now_ms;
use pinfold::{Access, MountMode, OnTimeout, Outcome, Remains, Sandbox, Spec, State};
use tokio::time::sleep;

use crate::{Bed, Case, Checked, Probe, Stop, cases, ensure, eventually, new_id, refused, same};

pub(super) const CASES: &[Case] = cases![
    ttl_stops_a_busy_sandbox_and_start_gives_a_new_one[Timeout, Detach, Stop],
    ttl_pauses_a_sandbox_and_resume_gives_a_new_one[Timeout, Detach, Stop, Pause],
    ttl_destroys_a_sandbox_in_any_state[Timeout, Detach, Stop, Pause],
    idleness_stops_a_sandbox_that_is_only_looked_at[Timeout, Detach, Stop],
    idleness_destroys_a_sandbox_if_told_to[Timeout, Detach],
    quiet_command_is_activity_and_connecting_shortens_no_deadline[Timeout, Detach, Stop],
    background_cpu_use_is_activity[Timeout, Detach, Stop],
    open_connection_to_a_port_is_activity[Timeout, Detach, Stop, Port],
    open_connection_to_the_outside_is_activity[Timeout, Detach, Stop, NetworkRules],
    files_survive_rounds_of_automatic_pause[Timeout, Detach, Stop, Pause],
    extension_adds_to_the_deadline_and_outlasts_a_stop[Timeout, Detach, Stop],
    extension_holds_off_both_timeouts[Timeout, Detach, Stop],
    ttl_of_a_tied_sandbox_times_its_command_out[Timeout],
    ttl_of_a_tied_sandbox_keeps_a_changed_cow_mount[Timeout, MountCow, Detach, Stop],
];

const HOUR: Duration = Duration::from_secs(3600);

/// The shortest limit that usually leaves time for a command.
fn brief(bed: &Bed) -> Duration {
    bed.stretched(Duration::from_secs(1))
}

fn idling(bed: &Bed) -> Spec {
    bed.spec().detached().idle(brief(bed))
}

/// Waits until it is in `state` by a timeout, whose reason has `word`.
async fn times_out(sandbox: &Sandbox, state: State, word: &str) -> Checked {
    eventually("the timeout", async || Ok(sandbox.inspect().await?.state == state)).await?;
    let reason = sandbox.care().await?.timed_out;
    ensure!(reason.as_ref().is_some_and(|it| it.contains(word)), "the reason is {reason:?}");
    Ok(())
}

/// Wakes the sandbox and takes a step, again if a busy machine let a timeout get there first.
async fn in_time<T>(
    bed: &Bed,
    sandbox: &Sandbox,
    step: impl AsyncFn(&Sandbox) -> Checked<T>,
) -> Checked<T> {
    loop {
        let sandbox = bed.client().get(sandbox.id().as_str()).await?;
        let attempt = async {
            sandbox.start().await?;
            if sandbox.inspect().await?.state == State::Paused {
                sandbox.resume().await?;
            }
            step(&sandbox).await
        };
        let result = attempt.await;
        if sandbox.care().await?.timed_out.is_none() {
            return result;
        }
    }
}

/// Fails unless it runs on for well over `limit`.
async fn outlasts(sandbox: &Sandbox, limit: Duration) -> Checked {
    sleep(limit * 5 / 2).await;
    same((sandbox.inspect().await?.state, sandbox.care().await?.timed_out), (State::Running, None))
}

async fn deadline(sandbox: &Sandbox) -> Checked<u64> {
    sandbox.care().await?.deadline_ms.ok_or_else(|| Stop::failed("it has no deadline"))
}

async fn ttl_is_applied_and_renewed(bed: &Bed, action: OnTimeout, state: State) -> Checked {
    let ttl = brief(bed);
    let sandbox = bed.create(bed.spec().detached().ttl(ttl).on_timeout(action)).await?;
    in_time(bed, &sandbox, async |it| {
        it.sh("echo work >/kept").await?;
        Ok(it.spawn(["sleep", "999"]).await?)
    })
    .await?;
    times_out(&sandbox, state, "time to live").await?;
    let (first, woken) = (deadline(&sandbox).await?, now_ms());
    ensure!(first <= woken, "it timed out {} ms early", first - woken);
    refused(bed.client().get(sandbox.id().as_str()).await?.exec(["true"]).await, WrongState)?;
    same(in_time(bed, &sandbox, async |it| it.sh("cat /kept").await).await?, "work")?;
    let second = deadline(&sandbox).await?;
    ensure!(second >= woken + ttl.as_millis() as u64, "woken at {woken}, it has until {second}");
    times_out(&sandbox, state, "time to live").await
}

async fn ttl_stops_a_busy_sandbox_and_start_gives_a_new_one(bed: &Bed) -> Checked {
    ttl_is_applied_and_renewed(bed, OnTimeout::Stop, State::Stopped).await
}

async fn ttl_pauses_a_sandbox_and_resume_gives_a_new_one(bed: &Bed) -> Checked {
    ttl_is_applied_and_renewed(bed, OnTimeout::Pause, State::Paused).await
}

async fn ttl_destroys_a_sandbox_in_any_state(bed: &Bed) -> Checked {
    let spec = bed.spec().detached().ttl(3 * brief(bed)).on_timeout(OnTimeout::Destroy);
    for state in [State::Running, State::Paused, State::Stopped] {
        let sandbox = bed.create(spec.clone()).await?;
        let due = sandbox.inspect().await.map(|it| it.created_ms + spec.ttl_ms.unwrap_or(0));
        let changed = match state {
            State::Paused => sandbox.pause().await,
            State::Stopped => sandbox.stop().await,
            _ => Ok(()),
        };
        ensure!(changed.is_ok() || now_ms() >= due.unwrap_or(0), "{changed:?}");
    }
    eventually("all to be gone", async || Ok(bed.living().await?.is_empty())).await
}

async fn idleness_stops_a_sandbox_that_is_only_looked_at(bed: &Bed) -> Checked {
    let sandbox = bed.create(idling(bed)).await?;
    let began = in_time(bed, &sandbox, async |it| {
        let began = std::time::Instant::now();
        it.sh("echo work >/kept; sleep 999 &").await.map(|_| began)
    });
    let began = began.await?;
    eventually("the timeout", async || {
        let _ = (sandbox.stats().await, sandbox.commands().await, sandbox.care().await);
        Ok(sandbox.inspect().await?.state == State::Stopped)
    })
    .await?;
    ensure!(began.elapsed() >= brief(bed), "it was stopped after {:?}", began.elapsed());
    times_out(&sandbox, State::Stopped, "idle").await?;
    same(in_time(bed, &sandbox, async |it| it.sh("cat /kept").await).await?, "work")?;
    times_out(&sandbox, State::Stopped, "idle").await
}

async fn idleness_destroys_a_sandbox_if_told_to(bed: &Bed) -> Checked {
    bed.gone(bed.create(idling(bed).on_timeout(OnTimeout::Destroy)).await?.id()).await
}

async fn quiet_command_is_activity_and_connecting_shortens_no_deadline(bed: &Bed) -> Checked {
    let spec = idling(bed).ttl(HOUR).id(new_id());
    let sandbox = bed.create(spec.clone()).await?;
    let script = format!("sleep {}; echo done", (4 * brief(bed)).as_secs());
    let command = pinfold::Command::shell(script);
    let process = in_time(bed, &sandbox, async |it| Ok(it.spawn(command.clone()).await?)).await?;
    let (id, before) = (process.id().clone(), deadline(&sandbox).await?);
    // Nobody is attached meanwhile.
    drop(process);
    sleep(2 * brief(bed)).await;
    let again = bed.create(spec).await?;
    let output = again.attach(&id, 0).await?.output().await?;
    same((output.stdout_text().trim(), &output.outcome), ("done", &Outcome::Exited(0)))?;
    same(deadline(&again).await?, before)?;
    times_out(&sandbox, State::Stopped, "idle").await
}

async fn background_cpu_use_is_activity(bed: &Bed) -> Checked {
    let (limit, script) = (2 * brief(bed), "while [ ! -e /enough ]; do :; done &");
    let sandbox = bed.create(idling(bed).idle(limit)).await?;
    in_time(bed, &sandbox, async |it| it.sh(script).await).await?;
    outlasts(&sandbox, limit).await?;
    sandbox.write("/enough", "").await?;
    times_out(&sandbox, State::Stopped, "idle").await
}

/// Runs Python, and leaves what follows its `detach()` in the background.
async fn in_background(sandbox: &Sandbox, script: &str) -> Checked {
    let detach = "def detach():\n    if os.fork(): os._exit(0)\n    os.closerange(0, 3)\n";
    sandbox.python(&format!("{detach}{script}")).await.map(drop)
}

async fn open_connection_to_a_port_is_activity(bed: &Bed) -> Checked {
    let sandbox = bed.create(idling(bed)).await?;
    let server = "
server = socket.create_server(('127.0.0.1', 8000))
detach()
client, _ = server.accept()
client.send(b'!')
client.recv(1)";
    let connection = in_time(bed, &sandbox, async |it| {
        let opening = it.open_port(8000, Access::Tcp, None).await?;
        in_background(it, server).await?;
        let mut connection = TcpStream::connect(opening.address)?;
        connection.set_read_timeout(Some(60 * brief(bed)))?;
        connection.read_exact(&mut [0])?;
        Ok(connection)
    });
    let connection = connection.await?;
    outlasts(&sandbox, brief(bed)).await?;
    // The port stays open, and that alone is no activity.
    drop(connection);
    times_out(&sandbox, State::Stopped, "idle").await
}

async fn open_connection_to_the_outside_is_activity(bed: &Bed) -> Checked {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let port = listener.local_addr()?.port();
    let rule = format!("host.pinfold.internal:{port}").parse()?;
    let sandbox = bed.create(idling(bed).allow(rule)).await?;
    let client = format!(
        "
server = socket.create_connection(('host.pinfold.internal', {port}))
assert server.recv(1) == b'!'
detach()
server.recv(1)"
    );
    listener.set_nonblocking(true)?;
    let connection = in_time(bed, &sandbox, async |it| {
        let mut accepted = None;
        let greeting = eventually("the connection", async || {
            accepted = listener.accept().ok().map(|(connection, _)| connection);
            Ok(accepted.as_ref().is_some_and(|mut it| it.write_all(b"!").is_ok()))
        });
        futures_util::future::try_join(in_background(it, &client), greeting).await?;
        Ok(accepted)
    });
    let connection = connection.await?;
    outlasts(&sandbox, brief(bed)).await?;
    drop(connection);
    times_out(&sandbox, State::Stopped, "idle").await
}

async fn files_survive_rounds_of_automatic_pause(bed: &Bed) -> Checked {
    let spec = idling(bed).idle(brief(bed) / 2).on_timeout(OnTimeout::Pause);
    let sandbox = bed.create(spec).await?;
    let daemon = in_time(bed, &sandbox, async |it| it.sh("sleep 999 & echo $!").await).await?;
    for round in 1..=5 {
        let append = format!("grep -qs {round} /rounds || echo {round} >>/rounds");
        in_time(bed, &sandbox, async |it| it.sh(&append).await).await?;
        times_out(&sandbox, State::Paused, "idle").await?;
    }
    let check = format!("kill -0 {daemon}; cat /rounds");
    same(in_time(bed, &sandbox, async |it| it.sh(&check).await).await?, "1\n2\n3\n4\n5")
}

async fn extension_adds_to_the_deadline_and_outlasts_a_stop(bed: &Bed) -> Checked {
    let (spec, hour) = (bed.spec().id(new_id()).detached().ttl(HOUR), HOUR.as_millis() as u64);
    let sandbox = bed.create(spec.clone()).await?;
    let created = sandbox.inspect().await?.created_ms;
    same(deadline(&sandbox).await?, created + hour)?;
    futures_util::future::try_join_all((0..4).map(|_| sandbox.extend(HOUR))).await?;
    same(deadline(&bed.create(spec).await?).await?, created + 5 * hour)?;
    sandbox.stop().await?;
    same(sandbox.extend(HOUR).await?.deadline_ms, Some(created + 6 * hour))?;
    sandbox.start().await?;
    same(deadline(&sandbox).await?, created + 6 * hour)?;
    same(sandbox.extend(Duration::MAX).await?.deadline_ms, Some(u64::MAX))?;
    same(sandbox.sh("echo alive").await?, "alive")
}

async fn extension_holds_off_both_timeouts(bed: &Bed) -> Checked {
    let sandbox = bed.create(idling(bed).ttl(brief(bed))).await?;
    in_time(bed, &sandbox, async |it| Ok(it.extend(HOUR).await?)).await?;
    outlasts(&sandbox, brief(bed)).await
}

/// Runs `script` in a tied sandbox until its time is up, with more time if it was too slow to begin.
async fn run_out(bed: &Bed, spec: Spec, script: &str) -> Checked<Sandbox> {
    for ttl in [1, 4, 16].map(|times| times * brief(bed)) {
        let Ok(sandbox) = bed.create(spec.clone().ttl(ttl)).await else { continue };
        let command = pinfold::Command::shell(format!("{script}; echo ready; sleep 999"));
        if let Ok(mut process) = sandbox.launch(command).await {
            same(process.wait().await?.outcome, Outcome::TimedOut)?;
            return Ok(sandbox);
        }
    }
    Err(Stop::failed("the command never began"))
}

async fn ttl_of_a_tied_sandbox_times_its_command_out(bed: &Bed) -> Checked {
    for action in [OnTimeout::Stop, OnTimeout::Destroy] {
        let sandbox = run_out(bed, bed.spec().on_timeout(action), "true").await?;
        bed.gone(sandbox.id()).await?;
        same(sandbox.release().await?, Remains::Gone)?;
    }
    Ok(())
}

async fn ttl_of_a_tied_sandbox_keeps_a_changed_cow_mount(bed: &Bed) -> Checked {
    let spec = bed.spec().mount(bed.dir("project")?, "/m", MountMode::CopyOnWrite);
    let owned = run_out(bed, spec.keep_changes(true), "echo work >/m/file").await?;
    let sandbox = bed.client().get(owned.id().as_str()).await?;
    same(owned.release().await?, Remains::Kept)?;
    times_out(&sandbox, State::Stopped, "time to live").await?;
    same(in_time(bed, &sandbox, async |it| it.sh("cat /m/file").await).await?, "work")
}

//! Starting, signalling and ending commands.

use std::time::Duration;

use futures_util::future::{select, try_join_all};
use pinfold::{Command, CommandId, ErrorKind, Outcome, Output, Sandbox, TerminalSize};

use crate::{Bed, Case, Checked, Probe, cases, ensure, read_until, refused, same};

pub(super) const CASES: &[Case] = cases![
    background_children_live_on_and_block_nothing,
    timeout_ends_the_whole_tree_and_nothing_else,
    kill_ends_detached_descendants_and_nothing_else,
    kill_catches_a_process_that_hops_by_forking,
    kill_reaches_the_tree_after_its_leader_exited,
    dropping_an_exec_kills_its_command,
    outcomes_are_not_guessed_from_codes,
    missing_and_unrunnable_programs_fail_to_start,
    orphans_leave_no_zombie,
    broken_script_does_not_affect_the_next,
    input_is_dev_null_unless_asked_for,
    arguments_arrive_exactly,
    signals_start_at_their_defaults,
    an_id_runs_at_most_once[Attach],
    many_run_at_once,
    signals_reach_the_process_group[Signal],
    input_stays_open_for_the_next_attachment[Stdin, Attach],
    unread_input_does_not_block_the_result[Stdin],
    terminal_opens_as_dev_tty[Terminal, DevTty],
    terminal_has_a_size_that_can_change[Terminal, Stdin],
    terminal_turns_ctrl_c_into_a_signal[Terminal, Stdin],
    terminal_output_is_complete[Terminal],
    command_settings_win_over_the_sandboxes,
    settings_hold_on_a_terminal_and_after_resume[ManyUsers, Terminal, Pause],
    asking_to_be_traced_does_not_lose_a_command,
    kill_returns_although_a_debugger_holds_a_process,
    closing_the_terminal_is_no_hang_up[Terminal],
    any_command_starts_after_an_idle_moment[Terminal],
    any_command_starts_with_room_for_one_process[Terminal, PidsLimit],
];

/// Takes a lock that every descendant inherits, so that it is free only when all are dead.
const HOLD: &str = "exec 9>/tmp/tree; flock 9";
const TREE_IS_DEAD: &str = "flock -n /tmp/tree true";

async fn background_children_live_on_and_block_nothing(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    // It writes more than any buffer holds before its first beat.
    let script = "(until [ -e /tmp/go ]; do sleep 0.05; done; head -c 9000000 /dev/zero
        while echo x; do echo >>/tmp/beat; sleep 0.05; done) & echo started";
    same(sandbox.sh(script).await?, "started")?;
    sandbox.write("/tmp/go", "").await?;
    sandbox.until("[ $(wc -l </tmp/beat) -ge 3 ]").await
}

async fn timeout_ends_the_whole_tree_and_nothing_else(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    sandbox.needs("flock").await?;
    let bystander =
        sandbox.spawn(Command::shell("until [ -e /tmp/go ]; do sleep 0.1; done")).await?;
    let script =
        format!("trap '' TERM; {HOLD}; setsid sh -c 'echo partial; sleep 999' & sleep 999");
    // On a slow machine the timeout may come before the tree has grown.
    let mut timeout = Duration::from_millis(500);
    loop {
        let output = sandbox.exec(Command::shell(&script).timeout(timeout)).await?;
        same(&output.outcome, &Outcome::TimedOut)?;
        ensure!(output.duration >= timeout, "it timed out after {:?}", output.duration);
        sandbox.sh(TREE_IS_DEAD).await?;
        if output.stdout == b"partial\n" {
            break;
        }
        timeout *= 4;
    }
    sandbox.write("/tmp/go", "").await?;
    same(bystander.output().await?.outcome, Outcome::Exited(0))
}

async fn kill_ends_detached_descendants_and_nothing_else(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    sandbox.needs("flock").await?;
    let daemon = sandbox.sh("setsid sleep 999 >/dev/null & echo $!").await?;
    let script = format!(
        "{HOLD}; (env -i setsid sh -c '(sleep 999 &); touch /tmp/forked' <&- >&- 2>&- &)
        until [ -e /tmp/forked ]; do sleep 0.05; done; echo ready; sleep 999"
    );
    let mut victim = sandbox.launch(Command::shell(script)).await?;
    sandbox.denies(&[TREE_IS_DEAD]).await?;
    victim.handle().kill().await?;
    sandbox.sh(&format!("{TREE_IS_DEAD}; kill -0 {daemon}")).await?;
    same(victim.wait().await?.outcome, Outcome::Killed(None))
}

async fn kill_catches_a_process_that_hops_by_forking(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    sandbox.needs("flock").await?;
    let script = "
import fcntl
lock = open('/tmp/tree', 'w')
fcntl.flock(lock, fcntl.LOCK_EX)
if os.fork(): time.sleep(999)
for limit in range(16):
    try: resource.setrlimit(limit, (resource.getrlimit(limit)[0],) * 2 if limit != 10 else (7, 7))
    except (OSError, ValueError): pass
for hop in range(1000000):
    if os.fork(): os._exit(0)
    os.setsid()
    if hop == 20: print('ready')";
    let hopper = sandbox.launch(sandbox.python_command(script).await?).await?;
    hopper.handle().kill().await?;
    sandbox.sh(TREE_IS_DEAD).await.map(drop)
}

async fn kill_reaches_the_tree_after_its_leader_exited(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    sandbox.needs("flock").await?;
    let mut process = sandbox.spawn(Command::shell(format!("{HOLD}; setsid sleep 999 &"))).await?;
    same(process.wait().await?.outcome, Outcome::Exited(0))?;
    sandbox.denies(&[TREE_IS_DEAD]).await?;
    process.handle().kill().await?;
    sandbox.sh(TREE_IS_DEAD).await.map(drop)
}

async fn dropping_an_exec_kills_its_command(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    sandbox.needs("flock").await?;
    let script = format!("{HOLD}; touch /tmp/began; sleep 999");
    let began = Box::pin(sandbox.until("[ -e /tmp/began ]"));
    drop(select(Box::pin(sandbox.attempt(&script)), began).await);
    sandbox.until(TREE_IS_DEAD).await
}

async fn outcomes_are_not_guessed_from_codes(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    same(sandbox.attempt("kill -TERM $$").await?.outcome, Outcome::Signaled(15))?;
    same(sandbox.attempt("kill -KILL $$").await?.outcome, Outcome::Signaled(9))?;
    for code in [0, 1, 124, 125, 126, 127, 137, 143, 255] {
        same(sandbox.attempt(&format!("exit {code}")).await?.outcome, Outcome::Exited(code))?;
    }
    Ok(())
}

async fn missing_and_unrunnable_programs_fail_to_start(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    sandbox.sh("cd /tmp; echo true >plain; echo '#!/missing' >orphan; chmod +x orphan").await?;
    for (program, status) in [
        ("no-such-program", 127),
        ("/no/such/program", 127),
        ("/tmp/orphan", 127),
        ("/tmp/plain", 126),
        ("/tmp", 126),
    ] {
        let process = sandbox.spawn([program]).await?;
        ensure!(!process.started(), "`{program}` counts as started");
        let outcome = process.output().await?.outcome;
        let named = matches!(&outcome, Outcome::FailedToStart(error) if error.to_string().contains(program));
        ensure!(named && outcome.exit_status() == status, "`{program}` gave {outcome:?}");
    }
    for command in [Command::new("true").workdir("/missing"), Command::new("true").user("missing")]
    {
        same(sandbox.exec(command).await?.outcome.name(), "failed_to_start")?;
    }
    Ok(())
}

async fn orphans_leave_no_zombie(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    sandbox.sh("for i in $(seq 500); do (: &); done").await?;
    sandbox.until("! grep -s '^State:.*Z' /proc/[0-9]*/status | grep -q .").await
}

async fn broken_script_does_not_affect_the_next(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    sandbox.denies(&["export LEFT=over; cd /usr; set -eu; false", "echo 'unclosed"]).await?;
    same(sandbox.sh("[ $PWD != /usr ]; echo ok$LEFT").await?, "ok")
}

async fn input_is_dev_null_unless_asked_for(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    same(sandbox.sh("cat; [ /dev/stdin -ef /dev/null ]; [ ! -t 1 ]").await?, "")
}

async fn arguments_arrive_exactly(bed: &Bed) -> Checked {
    use std::os::unix::ffi::OsStringExt;
    let sandbox = bed.sandbox().await?;
    let long = vec![b'x'; 100_000];
    let words: [&[u8]; 6] = [b"", b"a b", b"'\"$HOME`*`", b"\n", b"\xff\xfe", &long];
    let arguments = words.map(|word| std::ffi::OsString::from_vec(word.into()));
    let output = sandbox.exec(Command::from(["printf", "%s|"]).args(arguments)).await?;
    same(output.stdout, [words.join(&b'|'), b"|".into()].concat())
}

async fn signals_start_at_their_defaults(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    // Not every kernel shows the masks, so the signals that programs count on are tried too.
    let masks = Command::from(["sed", "-nE", "/^Sig(Blk|Ign):.*[1-9a-f]/p", "/proc/self/status"]);
    same(sandbox.text(masks).await?, "")?;
    for signal in [1, 2, 10, 12, 13, 14, 15] {
        let Output { outcome, .. } = sandbox.attempt(&format!("kill -{signal} $$")).await?;
        same(outcome, Outcome::Signaled(signal))?;
    }
    same(sandbox.sh("umask").await?, "0022")
}

async fn an_id_runs_at_most_once(bed: &Bed) -> Checked {
    let (sandbox, id) = (bed.sandbox().await?, CommandId::random());
    let command = Command::shell("echo ran >>/tmp/runs; echo out; exit 3").id(id.clone());
    let mut outputs = try_join_all((0..4).map(|_| sandbox.exec(command.clone()))).await?;
    let other = bed.client().get(sandbox.id().as_str()).await?;
    outputs.push(other.exec(command).await?);
    for output in outputs {
        same((&*output.stdout_text(), &output.outcome), ("out\n", &Outcome::Exited(3)))?;
    }
    refused(sandbox.exec(Command::new("true").id(id)).await, ErrorKind::Conflict)?;
    refused(sandbox.attach(&CommandId::random(), 0).await, ErrorKind::NotFound)?;
    same(sandbox.sh("cat /tmp/runs").await?, "ran")
}

async fn many_run_at_once(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    // Each waits for its partner, so one at a time they would never end.
    sandbox.sh("cd /tmp; mkfifo $(seq 0 31)").await?;
    let pair = |n| [format!("echo {n} >/tmp/{n}; echo {n}"), format!("cat /tmp/{n}")];
    let scripts: Vec<String> = (0..32).flat_map(pair).collect();
    let printed = try_join_all(scripts.iter().map(|script| sandbox.sh(script))).await?;
    same(printed, (0..64).map(|n| (n / 2).to_string()).collect::<Vec<_>>())
}

async fn signals_reach_the_process_group(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let script = "trap 'exit 7' HUP
        sh -c 'trap \"echo child; exit\" HUP; echo ready; while :; do sleep 0.1; done'";
    let process = sandbox.launch(Command::shell(script)).await?;
    process.handle().signal(1).await?;
    let output = process.output().await?;
    same((output.stdout_text().trim(), &output.outcome), ("child", &Outcome::Exited(7)))?;

    let mut sleeper = sandbox.spawn(["sleep", "999"]).await?;
    sleeper.handle().signal(15).await?;
    same(sleeper.wait().await?.outcome, Outcome::Signaled(15))
}

async fn input_stays_open_for_the_next_attachment(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let mut first = sandbox.spawn(Command::new("cat").stdin()).await?;
    type_in(&mut first.take_input(), "one ").await?;
    read_until(&mut first, "one ").await?;
    let id = first.id().clone();
    drop(first);
    let mut second = sandbox.attach(&id, 0).await?;
    let mut input = second.take_input();
    type_in(&mut input, "two").await?;
    if let Some(input) = &mut input {
        input.close().await?;
    }
    same(second.output().await?.stdout_text(), "one two")
}

async fn unread_input_does_not_block_the_result(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    for script in ["exit 4", "head -c 1 >/dev/null; exec <&-; sleep 0.2; exit 4"] {
        let output = sandbox.exec_with_input(Command::shell(script), vec![0; 8 << 20]).await?;
        same(output.outcome, Outcome::Exited(4))?;
    }
    Ok(())
}

async fn type_in(input: &mut Option<Box<dyn pinfold::Input>>, text: &'static str) -> Checked {
    let input = input.as_mut().ok_or_else(|| crate::Stop::failed("the command takes no input"))?;
    Ok(input.write(text.into()).await?)
}

async fn terminal_opens_as_dev_tty(bed: &Bed) -> Checked {
    let size = TerminalSize { rows: 31, columns: 97 };
    let command = Command::shell("stty size </dev/tty >/dev/tty").terminal(size);
    same(bed.sandbox().await?.text(command).await?, "31 97")
}

async fn terminal_has_a_size_that_can_change(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let script = "trap 'stty size; exit' WINCH; [ -t 0 -a -t 1 -a -t 2 -a -n \"$TERM\" ] || exit
        stty size; while :; do sleep 0.1; done";
    let command = Command::shell(script).stdin().terminal(TerminalSize { rows: 31, columns: 97 });
    let mut process = sandbox.spawn(command).await?;
    read_until(&mut process, "31 97\r\n").await?;
    process.handle().resize(TerminalSize { rows: 50, columns: 132 }).await?;
    read_until(&mut process, "50 132\r\n").await.map(drop)
}

async fn terminal_turns_ctrl_c_into_a_signal(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let command = Command::from(["tr", "a-z", "A-Z"]).stdin().terminal(TerminalSize::default());
    let mut process = sandbox.spawn(command).await?;
    let mut input = process.take_input();
    type_in(&mut input, "typed\r").await?;
    same(read_until(&mut process, "TYPED\r\n").await?, "typed\r\nTYPED\r\n")?;
    type_in(&mut input, "\x03").await?;
    same(process.wait().await?.outcome, Outcome::Signaled(2))
}

async fn terminal_output_is_complete(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    for last in [1, 1, 1, 1, 1_000, 50_000] {
        let command = Command::shell(format!("seq {last} >&2")).terminal(TerminalSize::default());
        let expected: String = (1..=last).map(|n| format!("{n}\r\n")).collect();
        let output = sandbox.exec(command).await?;
        same((output.stdout.len(), output.stderr.len()), (expected.len(), 0))?;
        same(output.stdout_text(), expected)?;
    }
    Ok(())
}

async fn command_settings_win_over_the_sandboxes(bed: &Bed) -> Checked {
    let spec = bed.spec().env("A", "sandbox").env("B", "sandbox").workdir("/made/here");
    let sandbox = bed.create(spec.env("PATH", "/made/here/bin:/usr/bin:/bin")).await?;
    sandbox
        .sh("mkdir bin; printf '#!/bin/sh\\necho $A $B $(pwd)' >bin/show; chmod +x bin/*")
        .await?;
    let show = || Command::new("show");
    same(sandbox.text(show().env("B", "own").workdir("bin")).await?, "sandbox own /made/here/bin")?;
    same(sandbox.text(show().env("A", "").workdir("/tmp")).await?, "sandbox /tmp")?;
    same(sandbox.text(show()).await?, "sandbox sandbox /made/here")?;
    same(sandbox.exec(show().env("PATH", "/bin")).await?.outcome.exit_status(), 127)
}

async fn settings_hold_on_a_terminal_and_after_resume(bed: &Bed) -> Checked {
    let spec = bed.spec().env("A", "sandbox").workdir("/project").user("1234:99");
    let sandbox = bed.create(spec).await?;
    let show = || Command::shell("touch . && echo $(id -u):$(id -G) $A $(pwd) >/dev/stdout");
    for _ in 0..2 {
        for command in [show(), show().terminal(TerminalSize::default())] {
            same(sandbox.text(command.clone()).await?, "1234:99 sandbox /project")?;
            let own = command.user("0:0").env("A", "own").workdir("/tmp");
            same(sandbox.text(own).await?, "0:0 own /tmp")?;
        }
        sandbox.pause().await?;
        sandbox.resume().await?;
    }
    Ok(())
}

async fn asking_to_be_traced_does_not_lose_a_command(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    for (signal, outcome) in [("SIGUSR1", Outcome::Exited(7)), ("SIGTERM", Outcome::Signaled(15))] {
        let script = format!(
            "
PTRACE_TRACEME = 0
signal.signal(signal.SIGUSR1, lambda *_: os._exit(7))
call('ptrace', PTRACE_TRACEME, 0, None, None)
os.kill(os.getpid(), signal.{signal})
time.sleep(999)"
        );
        same(sandbox.exec(sandbox.python_command(&script).await?).await?.outcome, outcome)?;
    }
    Ok(())
}

async fn kill_returns_although_a_debugger_holds_a_process(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let script = "
PR_SET_PTRACER, ANYONE = 0x59616d61, ctypes.c_long(-1)
if os.fork() == 0:
    ctypes.CDLL(None).prctl(PR_SET_PTRACER, ANYONE, None, None, None)
    with open('/tmp/pid', 'w') as file: file.write(str(os.getpid()))
    print('ready')
time.sleep(999)";
    let mut victim = sandbox.launch(sandbox.python_command(script).await?).await?;
    // It never waits, so nobody can reap what it traces.
    let script = "
PTRACE_SEIZE = 0x4206
call('ptrace', PTRACE_SEIZE, int(open('/tmp/pid').read()), None, None)
open('/tmp/debugger', 'w').write(str(os.getpid()))
print('ready')
time.sleep(999)";
    let _debugger = sandbox.launch(sandbox.python_command(script).await?).await?;
    victim.handle().kill().await?;
    same(victim.wait().await?.outcome, Outcome::Killed(None))?;
    sandbox.sh("kill -0 $(cat /tmp/debugger)").await.map(drop)
}

async fn closing_the_terminal_is_no_hang_up(bed: &Bed) -> Checked {
    let command = Command::shell("exec <&- >&- 2>&-; sleep 1; exit 7");
    let output = bed.sandbox().await?.exec(command.terminal(TerminalSize::default())).await?;
    same(output.outcome, Outcome::Exited(7))
}

/// An idle guest holds a child that it forked ahead of time, which can take neither of these.
async fn start_unusual_commands(sandbox: &Sandbox) -> Checked {
    let (mut long, word) =
        (Command::from(["sh", "-c", "echo $# ${#9}", "sh"]), "x".repeat(100_000));
    long.argv.extend([word.as_str(); 10].map(Into::into));
    let on_terminal = Command::shell("[ -t 1 ] && echo yes").terminal(TerminalSize::default());
    let plain = Command::shell("echo plain");
    for (command, expected) in [(long, "10 100000"), (on_terminal, "yes"), (plain, "plain")] {
        tokio::time::sleep(Duration::from_millis(300)).await;
        same(sandbox.text(command).await?, expected)?;
    }
    Ok(())
}

async fn any_command_starts_after_an_idle_moment(bed: &Bed) -> Checked {
    start_unusual_commands(&bed.sandbox().await?).await
}

async fn any_command_starts_with_room_for_one_process(bed: &Bed) -> Checked {
    start_unusual_commands(&bed.create(bed.spec().pids(1)).await?).await
}

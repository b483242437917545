//! Output: exact bytes, bounded logs and readers that come and go.

use std::time::Duration;

use pinfold::{Channel, Command, CommandId, Event, Outcome, Process, Sandbox};

use super::noise;
use crate::{Bed, Case, Checked, Probe, cases, ensure, eventually, read_until, same};

pub(super) const CASES: &[Case] = cases![
    bytes_are_exact_on_each_channel,
    character_split_across_writes_is_whole,
    input_passes_through_unchanged[Stdin],
    flood_keeps_head_tail_and_count,
    slow_reader_loses_no_byte,
    log_outlives_its_readers[Attach],
    gap_is_counted_exactly[Attach],
    stalled_reader_does_not_stall_another[Attach],
    stalled_reader_does_not_stall_other_commands,
];

/// Far more than a log and the buffers on the way to its reader hold.
const FLOOD: u64 = 24_000_000;

async fn bytes_are_exact_on_each_channel(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let script =
        r"printf 'a\0\377\r\n'; printf '\376 e' >&2; printf b >/dev/stdout; printf '\n\n' >&2";
    let output = sandbox.attempt(script).await?;
    same((&*output.stdout, &*output.stderr), (&b"a\0\xff\r\nb"[..], &b"\xfe e\n\n"[..]))?;

    let output = sandbox.attempt("for i in $(seq 5000); do echo $i; echo $i >&2; done").await?;
    let expected: String = (1..=5000).map(|n| format!("{n}\n")).collect();
    same(output.stdout_text(), &*expected)?;
    same(output.stderr_text(), &*expected)
}

async fn character_split_across_writes_is_whole(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    same(sandbox.sh(r"printf '\342\202'; sleep 0.3; printf '\254'").await?, "€")
}

async fn input_passes_through_unchanged(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let bytes = noise(6_000_000);
    let output = sandbox.exec_with_input(["cat"], bytes.clone()).await?;
    ensure!(output.stdout == bytes, "{} other bytes came back", output.stdout.len());
    for len in [0, 131_073, bed.scaled(70_000_000)] {
        let bytes = noise(len);
        let output = sandbox.exec_with_input(Command::shell("cat >/tmp/in"), bytes.clone()).await?;
        same(output.outcome, Outcome::Exited(0))?;
        ensure!(sandbox.read("/tmp/in").await? == bytes, "an input of {len} bytes changed");
    }
    Ok(())
}

async fn flood_keeps_head_tail_and_count(bed: &Bed) -> Checked {
    let (sandbox, len) = (bed.sandbox().await?, bed.scaled(1_000_000_000));
    let script = format!("printf head; head -c {len} /dev/zero; printf tail; exit 5");
    let output = sandbox.attempt(&script).await?;
    same(output.outcome, Outcome::Exited(5))?;
    ensure!(
        output.stdout.starts_with(b"head") && output.stdout.ends_with(b"tail"),
        "an end is lost"
    );
    same(output.stdout.len(), 16 << 20)?;
    same(output.stdout.len() as u64 + output.dropped_bytes, len + 8)
}

/// Starts a command that writes the returned bytes, then makes `/tmp/done`.
async fn flood(sandbox: &Sandbox) -> Checked<(Process, Vec<u8>)> {
    let bytes = noise(FLOOD);
    sandbox.write("/tmp/flood", bytes.clone()).await?;
    Ok((sandbox.spawn(Command::shell("cat /tmp/flood; touch /tmp/done")).await?, bytes))
}

/// Checks each byte against its offset in `expected`, and returns how many were in gaps.
async fn follow(process: &mut Process, expected: &[u8]) -> Checked<u64> {
    let (mut offset, mut missed) = (process.offset() as usize, 0);
    loop {
        match process.next().await? {
            Event::Output(channel, bytes) => {
                let right = expected.get(offset..offset + bytes.len()) == Some(&bytes[..]);
                ensure!(right && channel == Channel::Stdout, "wrong bytes at offset {offset}");
                offset += bytes.len();
            }
            Event::Gap(len) => (offset, missed) = (offset + len as usize, missed + len),
            Event::Ended(exit) => {
                same((exit.outcome, offset), (Outcome::Exited(0), expected.len()))?;
                return Ok(missed);
            }
        }
    }
}

async fn slow_reader_loses_no_byte(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let (mut process, bytes) = flood(&sandbox).await?;
    tokio::time::sleep(Duration::from_millis(1500)).await;
    sandbox.denies(&["[ -e /tmp/done ]"]).await?;
    same(follow(&mut process, &bytes).await?, 0)
}

async fn ended(sandbox: &Sandbox, id: &CommandId) -> Checked {
    eventually("the command to end", async || {
        Ok(sandbox.commands().await?.iter().any(|info| info.id == *id && info.exit.is_some()))
    })
    .await
}

async fn log_outlives_its_readers(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let script = "echo ran >>/tmp/runs; printf one; until [ -e /tmp/go ]; do sleep 0.05; done
        printf two >&2; printf three; exit 9";
    let id = sandbox.spawn(Command::shell(script)).await?.id().clone();
    let mut first = sandbox.attach(&id, 0).await?;
    read_until(&mut first, "one").await?;
    let offset = first.offset();
    drop(first);
    sandbox.write("/tmp/go", "").await?;
    ended(&sandbox, &id).await?;

    let other = bed.client().get(sandbox.id().as_str()).await?;
    for (offset, stdout, stderr) in [(0, "onethree", "two"), (offset, "three", "two"), (11, "", "")]
    {
        let output = other.attach(&id, offset).await?.output().await?;
        same((&*output.stdout_text(), &*output.stderr_text()), (stdout, stderr))?;
        same((output.outcome, output.dropped_bytes), (Outcome::Exited(9), 0))?;
    }
    same(sandbox.sh("cat /tmp/runs").await?, "ran")
}

async fn gap_is_counted_exactly(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let (process, bytes) = flood(&sandbox).await?;
    let id = process.id().clone();
    drop(process);
    ended(&sandbox, &id).await?;
    let missed = follow(&mut sandbox.attach(&id, 0).await?, &bytes).await?;
    ensure!((1..FLOOD).contains(&missed), "the log lacks {missed} of {FLOOD} bytes");
    same(follow(&mut sandbox.attach(&id, 1000).await?, &bytes).await?, missed - 1000)
}

async fn stalled_reader_does_not_stall_another(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let (mut stalled, bytes) = flood(&sandbox).await?;
    same(follow(&mut sandbox.attach(stalled.id(), 0).await?, &bytes).await?, 0)?;
    follow(&mut stalled, &bytes).await.map(drop)
}

async fn stalled_reader_does_not_stall_other_commands(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let mut stalled = sandbox.spawn(Command::new("yes").timeout(Duration::from_secs(1))).await?;
    same(sandbox.attempt("head -c 9000000 /dev/zero").await?.stdout.len(), 9_000_000)?;
    sandbox.until("! grep -qsx yes /proc/[0-9]*/comm").await?;
    same(stalled.wait().await?.outcome, Outcome::TimedOut)
}

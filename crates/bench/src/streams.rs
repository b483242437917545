//! A gibibyte of output, of input and of file.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::TryStreamExt;
use pinfold::Event;

use crate::Result;
use crate::bed::{Bed, finish, unique_name};
use crate::race::{Race, target, timed};

const SIZE: usize = 1 << 30;
const BLOCK: usize = 1 << 20;
const ROUNDS: usize = 7;
const REST: Duration = Duration::from_millis(200);

const PRODUCER: [&str; 5] = ["dd", "if=/dev/zero", "bs=1M", "count=1024", "status=none"];
const CONSUMER: [&str; 4] = ["dd", "of=/dev/null", "bs=1M", "status=none"];

fn check(total: usize, succeeded: bool) -> Result {
    if total == SIZE && succeeded {
        Ok(())
    } else {
        Err(format!("a stream failed after {total} bytes").into())
    }
}

fn drain(command: &mut Command) -> Result {
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    let (mut output, mut block, mut total) =
        (child.stdout.take().ok_or("no pipe")?, vec![0; BLOCK], 0);
    while let len @ 1.. = output.read(&mut block)? {
        total += len;
    }
    check(total, child.wait()?.success())
}

fn fill(mut sink: impl Write) -> Result {
    let block: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(BLOCK).collect();
    Ok((0..SIZE / BLOCK).try_for_each(|_| sink.write_all(&block))?)
}

fn feed(command: &mut Command) -> Result {
    let mut child = command.stdin(Stdio::piped()).spawn()?;
    fill(child.stdin.take().ok_or("no pipe")?)?;
    check(SIZE, child.wait()?.success())
}

/// The anonymous memory of all processes whose names start with ours, in KiB.
fn our_memory() -> Result<u64> {
    let share = |process: fs::DirEntry| {
        let read = |file| fs::read_to_string(process.path().join(file)).ok();
        read("comm").filter(|name| name.starts_with("pinfold"))?;
        read("smaps_rollup")?
            .split_once("Pss_Anon:")?
            .1
            .split_whitespace()
            .next()?
            .parse::<u64>()
            .ok()
    };
    Ok(fs::read_dir("/proc")?.flatten().filter_map(share).sum())
}

pub(crate) fn gibibyte(bed: &Bed) -> Result {
    let done = AtomicBool::new(false);
    let peak = std::thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let sample = || {
                std::thread::sleep(Duration::from_millis(100));
                our_memory().ok().filter(|_| !done.load(Relaxed))
            };
            std::iter::from_fn(sample).fold(0, u64::max)
        });
        let raced = races(bed);
        done.store(true, Relaxed);
        raced.and_then(|()| Ok(watcher.join().map_err(|_| "the watcher panicked")?))
    })?;
    println!(
        "  pinfold's processes, the logs that they keep included, held {} MiB at most",
        peak >> 10
    );
    Ok(())
}

fn races(bed: &Bed) -> Result {
    let name = unique_name();
    let sandbox = bed.runtime.block_on(bed.client.create(bed.spec().name(&name)))?;
    let read_in_library = async || {
        let (mut process, mut total) = (sandbox.spawn(PRODUCER).await?, 0);
        loop {
            match process.next().await? {
                Event::Output(_, bytes) => total += bytes.len(),
                Event::Gap(_) => {}
                Event::Ended(exit) => return check(total, exit.outcome.success()),
            }
        }
    };
    let [pipe, command_line, library] = Race::new("1 GiB of output")
        .with("a local pipe", || drain(Command::new(PRODUCER[0]).args(&PRODUCER[1..])))
        .with("pinfold exec", || drain(bed.tool("pinfold", &["exec", &name, "--"]).args(PRODUCER)))
        .with("library", || bed.runtime.block_on(read_in_library()))
        .run(ROUNDS, REST)?;
    target("pinfold exec against a pipe", pipe / command_line, 0.5);
    target("the library against a pipe", pipe / library, 0.5);

    let [pipe, command_line] = Race::new("1 GiB of input")
        .with("a local pipe", || feed(Command::new(CONSUMER[0]).args(&CONSUMER[1..])))
        .with("pinfold exec", || {
            feed(bed.tool("pinfold", &["exec", &name, "-i", "--"]).args(CONSUMER))
        })
        .run(ROUNDS, REST)?;
    target("against a pipe", pipe / command_line, 0.5);

    let [original, copy] =
        ["original", "copy"].map(|file| bed.scratch.join(file).display().to_string());
    fill(File::create(&original)?)?;
    bed.runtime.block_on(sandbox.upload(&original, "/tmp/original"))?;
    finish(&mut Command::new("sync"))?;
    let on_host = |command: &mut Command| {
        let took = timed(|| finish(command))?;
        check(fs::metadata(&copy)?.len() as usize, fs::remove_file(&copy).is_ok()).map(|()| took)
    };
    let read_file = async || {
        let count = async |total, chunk: pinfold::Bytes| Ok(total + chunk.len());
        check(sandbox.read_stream("/tmp/original").await?.try_fold(0, count).await?, true)
    };
    let [cp, inward, outward, _] = Race::new("A file of 1 GiB")
        .with_own_clock("cp", || {
            on_host(Command::new("cp").args(["--reflink=never", &original, &copy]))
        })
        .with_own_clock("pinfold cp, in", || {
            let took = timed(|| {
                finish(&mut bed.tool("pinfold", &["cp", &original, &format!("{name}:/tmp/copy")]))
            })?;
            let size = bed.runtime.block_on(sandbox.stat("/tmp/copy"))?.size;
            check(size as usize, bed.runtime.block_on(sandbox.remove("/tmp/copy")).is_ok())
                .map(|()| took)
        })
        .with_own_clock("pinfold cp, out", || {
            on_host(&mut bed.tool("pinfold", &["cp", &format!("{name}:/tmp/original"), &copy]))
        })
        .with("library, read as a stream", || bed.runtime.block_on(read_file()))
        .run(ROUNDS, REST)?;
    target("in, against cp", cp / inward, 0.5);
    target("out, against cp", cp / outward, 0.5);
    fs::remove_file(original)?;
    Ok(bed.runtime.block_on(sandbox.destroy())?)
}

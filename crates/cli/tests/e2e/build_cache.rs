//! The layer cache, and cache mounts.

use crate::bed::{Bed, Ended};

/// The steps after the base that were taken anew, by their keywords.
fn taken(built: &Ended) -> String {
    let steps = built.stderr.lines().filter_map(|line| line.strip_prefix('[')?.split(' ').nth(1));
    steps.skip(4).filter(|word| matches!(*word, "RUN" | "COPY")).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_step_is_repeated_only_when_what_it_depends_on_changes() {
    let Some(bed) = Bed::for_builds() else { return };
    bed.write("src/a", "1");
    bed.write(".dockerignore", "src/*.log");
    let steps = "COPY src /src\nARG A\nRUN cat /proc/sys/kernel/random/uuid >/id\nCMD a";
    let first = bed.build(steps, "").exits(0);
    assert_eq!(taken(&first), "COPY RUN");

    bed.script("touch -t 200101010000 src/a; touch src/new.log").ok();
    // No sandbox could start with one process.
    let limit = if bed.has_cgroups() { "--pids 1" } else { "" };
    let again = bed.build(steps, &format!("{limit} --build-arg HTTP_PROXY=a")).exits(0);
    assert_eq!((taken(&again), &again.stdout), (String::new(), &first.stdout));
    let relabelled = bed.build(&format!("LABEL a=b\n{steps}"), "").exits(0);
    assert!(taken(&relabelled).is_empty() && relabelled.stdout != first.stdout);

    assert_eq!(taken(&bed.build(steps, "--build-arg A=1").exits(0)), "RUN");
    for change in ["printf 2 >src/a", "chmod +x src/a", "mv src/a src/b", "ln -s b src/c"] {
        bed.script(change).ok();
        assert_eq!(taken(&bed.build(steps, "").exits(0)), "COPY RUN", "{change}");
    }
    assert_eq!(taken(&bed.build(steps, "--no-cache").exits(0)), "COPY RUN");
    bed.ok("prune");
    assert_eq!(bed.in_app("cat /src/c"), "2");
}

#[test]
fn a_stage_that_is_built_anew_to_the_same_effect_repeats_nothing_after_it() {
    let Some(bed) = Bed::for_builds() else { return };
    let steps = "FROM base AS maker
        ARG NOISE WORD
        RUN echo $NOISE >/noise; echo $WORD >/word
        FROM base
        COPY --from=maker /word /
        RUN --mount=from=maker,source=/word,target=/in cp /in /again";
    let first = bed.build(steps, "").exits(0);
    let noisy = bed.build(steps, "--build-arg NOISE=1").exits(0);
    assert_eq!((taken(&noisy), noisy.stdout), ("RUN".into(), first.stdout));
    assert_eq!(taken(&bed.build(steps, "--build-arg WORD=1").exits(0)), "RUN COPY RUN");
}

#[test]
fn a_locked_cache_mount_is_waited_for_and_a_change_meanwhile_poisons_nothing() {
    let Some(bed) = Bed::for_builds() else { return };
    let cache = "--mount=type=cache,target=/c,sharing=locked";
    bed.recipe(&format!("RUN {cache} echo holding; sleep 1000"));
    let holder = bed.start("build . 2>&1").until("\nholding");

    // The step hashes its file, says that it begins, and waits before it reads the file again.
    let steps = format!("RUN {cache} --mount=source=file,target=/in cp /in /out");
    bed.write("file", "old");
    bed.recipe(&steps);
    let waiter = bed.start("build -t app . 2>&1").until("cp /in /out");
    bed.write("file", "new");
    holder.signal(rustix::process::Signal::KILL);
    holder.wait();
    waiter.wait().ok();
    assert_eq!(bed.in_app("cat /out"), "new");

    assert_eq!(taken(&bed.build(&steps, "").exits(0)), "");
    bed.write("file", "old");
    bed.build(&steps, "").ok();
    assert_eq!(bed.in_app("cat /out"), "old");
}

#[test]
fn a_cache_mount_outlives_builds_until_a_prune() {
    let Some(bed) = Bed::for_builds() else { return };
    let steps = "USER app
        RUN --mount=type=cache,target=/c,uid=70,sharing=private echo -n x >>/c/n; cp /c/n /tmp/n";
    for expected in ["x", "xx"] {
        bed.build(steps, "--no-cache").ok();
        assert_eq!(bed.in_app("cat /tmp/n; [ ! -e /c ]"), expected);
    }
    bed.ok("prune");
    bed.build(steps, "--no-cache").ok();
    assert_eq!(bed.in_app("cat /tmp/n"), "x");
}

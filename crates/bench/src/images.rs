//! Copying trees, loading images and taking snapshots, against Docker; and starting from them.

use std::fs;
use std::process::Command;
use std::time::Duration;

use crate::Result;
use crate::bed::{Bed, finish};
use crate::race::{Race, target, timed};

const ROUNDS: usize = 9;
const REST: Duration = Duration::from_millis(300);

/// Runs a script in the scratch directory, with Debian's `docker` and our `pinfold` at hand.
fn sh(bed: &Bed, script: &str) -> Result {
    let tools = bed.tool("pinfold", &[]);
    let bin = std::path::Path::new(tools.get_program()).parent().ok_or("no directory")?;
    let mut shell = Command::new("sh");
    shell.args(["-ec", script]).current_dir(&bed.scratch).env("ROOTFS", bed.rootfs());
    shell.env("PATH", format!("{}:/usr/bin:/bin", bin.display()));
    finish(shell.env("PINFOLD_HOME", bed.client.home()))
}

/// Times `work` alone. What came before it is on disk by then, and `after` checks and undoes it.
fn step(bed: &Bed, work: &str, after: &str) -> Result<Duration> {
    sh(bed, "sync")?;
    let took = timed(|| sh(bed, &format!("exec {work}")))?;
    sh(bed, after).map(|()| took)
}

/// Fills `dir` with random files, a hundred to a directory.
fn make_tree(bed: &Bed, dir: &str, count: usize, size: impl Fn() -> usize) -> Result {
    for index in 0..count {
        let parent = bed.scratch.join(dir).join((index / 100).to_string());
        let mut content = vec![0; size()];
        fastrand::fill(&mut content);
        fs::create_dir_all(&parent)?;
        fs::write(parent.join(format!("file-{index}")), content)?;
    }
    Ok(())
}

/// Gives both a running sandbox named `box`, from the same Debian image.
fn start_both(bed: &Bed) -> Result {
    let script =
        "tar -C $ROOTFS -c . | docker import - debian:bench; docker save -o debian.tar debian:bench
        docker run -d --name box --network none debian:bench sleep 100000
        pinfold image load debian.tar; pinfold create --name box --image debian:bench";
    sh(bed, script)
}

pub(crate) fn small_files(bed: &Bed) -> Result {
    make_tree(bed, "tree", 20_000, || fastrand::usize(100..4000))?;
    start_both(bed)?;
    let inward = |tool: &str| {
        let after = format!(
            "[ $({tool} exec box find /copy -type f | wc -l) = 20000 ]; {tool} exec box rm -r /copy"
        );
        step(bed, &format!("{tool} cp tree box:/copy"), &after)
    };
    let [docker, pinfold, _] = Race::new("20,000 small files, in")
        .with_own_clock("docker cp", || inward("docker"))
        .with_own_clock("pinfold cp", || inward("pinfold"))
        .with_own_clock("cp -a on the host", || step(bed, "cp -a tree copy", "rm -r copy"))
        .run(ROUNDS, REST)?;
    target("against docker cp", docker / pinfold, 2.0);

    sh(bed, "docker cp tree box:/tree; pinfold cp tree box:/tree")?;
    let outward = |tool: &str| {
        step(bed, &format!("{tool} cp box:/tree copy"), "diff -r tree copy; rm -r copy")
    };
    let [docker, pinfold] = Race::new("20,000 small files, out")
        .with_own_clock("docker cp", || outward("docker"))
        .with_own_clock("pinfold cp", || outward("pinfold"))
        .run(ROUNDS, REST)?;
    target("against docker cp", docker / pinfold, 2.0);
    Ok(())
}

pub(crate) fn load(bed: &Bed) -> Result {
    make_tree(bed, "context/small", 20_000, || fastrand::usize(100..20_000))?;
    make_tree(bed, "context/large", 8, || 64 << 20)?;
    let script = "tar -C $ROOTFS -c . | docker import - debian:bench
        printf 'FROM debian:bench\\nCOPY small /small\\nCOPY large /large' | docker build -q -t large:bench -f - context
        for image in busybox:local debian:bench large:bench; do docker save -o ${image%:*}.tar $image; done
        gzip -1k debian.tar; docker rmi large:bench debian:bench busybox:local; rm -r context";
    sh(bed, script)?;
    for (title, file, image) in [
        ("Loading busybox", "busybox.tar", "busybox:local"),
        ("Loading Debian", "debian.tar", "debian:bench"),
        ("Loading Debian, gzipped", "debian.tar.gz", "debian:bench"),
        ("Loading Debian with 700 MiB more, in three layers", "large.tar", "large:bench"),
    ] {
        // A run afterwards proves that it was unpacked; `restore` shows that such a run is no slower.
        let ours = format!("pinfold run --image {image} -- true; pinfold image rm {image}");
        let [docker, pinfold] = Race::new(title)
            .with_own_clock("docker load", || {
                step(bed, &format!("docker load -i {file}"), &format!("docker rmi {image}"))
            })
            .with_own_clock("pinfold image load", || {
                step(bed, &format!("pinfold image load {file}"), &ours)
            })
            .run(ROUNDS, REST)?;
        target("against docker load", docker / pinfold, 2.0);
    }
    Ok(())
}

pub(crate) fn snapshot(bed: &Bed) -> Result {
    start_both(bed)?;
    for (title, count) in [
        ("A snapshot of 100 MiB in one file", 1),
        ("A snapshot of 100 MiB in 100 files", 100),
        ("A snapshot of 100 MiB in 5,000 files", 5000),
    ] {
        make_tree(bed, "tree", count, || (100 << 20) / count)?;
        sh(
            bed,
            "for tool in docker pinfold; do $tool exec box rm -rf /tree; $tool cp tree box:/tree; done; rm -r tree",
        )?;
        let ours = "pinfold run --from saved -- test -d /tree/0; pinfold image rm saved";
        let and_start =
            "sh -ec 'pinfold snapshot box --name saved; pinfold run --from saved -- true'";
        let [docker, pinfold, _] = Race::new(title)
            .with_own_clock("docker commit", || {
                step(bed, "docker commit box saved", "docker rmi saved")
            })
            .with_own_clock("pinfold snapshot", || {
                step(bed, "pinfold snapshot box --name saved", ours)
            })
            .with_own_clock("that, and the first start from it", || step(bed, and_start, ours))
            .run(ROUNDS, REST)?;
        target("against docker commit", docker / pinfold, 5.0);
    }
    Ok(())
}

pub(crate) fn restore(bed: &Bed) -> Result {
    make_tree(bed, "context/small", 50_000, || fastrand::usize(100..20_000))?;
    make_tree(bed, "context/large", 25, || 64 << 20)?;
    let script = "docker save busybox:local | pinfold image load -
        printf 'FROM busybox:local\\nCOPY small /small\\nCOPY large /large' | pinfold build -t large -f - context
        rm -r context; from='--image large'
        for depth in $(seq 15); do
            pinfold create --name box $from; from=\"--from saved:$depth\"
            pinfold exec box -- dd if=/dev/urandom of=/$depth bs=1M count=$((depth == 1 ? 100 : 1))
            pinfold snapshot box --name saved:$depth; pinfold rm box
        done; sync";
    sh(bed, script)?;
    let run =
        |flag, name| finish(&mut bed.tool("pinfold", &["run", flag, name, "--", "/bin/true"]));
    let [tiny, large, saved, deep] = Race::new("One command in a fresh sandbox, from")
        .with("busybox", || run("--image", "busybox:local"))
        .with("an image of 2 GiB", || run("--image", "large"))
        .with("a snapshot of that", || run("--from", "saved:1"))
        .with("the 15th snapshot in a chain", || run("--from", "saved:15"))
        .run(200, Duration::from_millis(30))?;
    for (what, took) in [("2 GiB", large), ("a snapshot", saved), ("a chain", deep)] {
        target(&format!("{what} against busybox"), tiny / took, 1.0 / 1.5);
    }
    Ok(())
}

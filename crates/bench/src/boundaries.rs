//! gVisor against `runsc` itself, and a virtual machine against its own cold boot.

use std::process::Command;
use std::time::{Duration, Instant};

use pinfold::{KernelSource, Sandbox, Spec};

use crate::Result;
use crate::bed::{Bed, finish, launch, unique_name};
use crate::memory::settled_use;
use crate::race::{Race, heading, target};
use crate::start::{first_command, full_pool, run_true};

const CLONES: usize = 8;
/// No two of its pages are alike.
const STATE: &str = r#"$| = 1; $state = "x"; $state x= 200 << 20;
substr($state, $_ << 12, 4) = pack("N", $_) for 0 .. (200 << 8) - 1; print "ready"; sleep"#;

fn runsc(bed: &Bed, args: &[&str]) -> Command {
    let mut command = bed.tool("runsc", &["--network=none", "--ignore-cgroups", "--root"]);
    command.arg(bed.scratch.join("runsc")).args(args);
    command
}

/// The same files as an image. A fork of a sandbox on a directory would first copy all of that.
fn on_image(bed: &Bed, spec: &Spec) -> Result<Spec> {
    bed.runtime.block_on(async {
        let name = unique_name();
        bed.client.create(bed.spec()).await?.snapshot(&name).await?;
        Ok(spec.clone().from_snapshot(name))
    })
}

/// From the fork until the first command's result in each child.
fn fork(bed: &Bed, parent: &Sandbox, count: usize) -> Result<Duration> {
    bed.runtime.block_on(async {
        let began = Instant::now();
        let children = parent.fork(count).await?;
        futures_util::future::try_join_all(children.iter().map(run_true)).await?;
        let took = began.elapsed();
        for child in children {
            child.destroy().await?;
        }
        Ok(took)
    })
}

pub(crate) fn gvisor(bed: &Bed) -> Result {
    const REST: Duration = Duration::from_millis(100);
    let (spec, bundle) = (bed.spec().provider("gvisor"), bed.bundle(&["/bin/true"])?);
    let pool = full_pool(bed, &spec)?;
    let run = ["run", "--provider", "gvisor"];
    let [theirs, command_line, cold, warm] = Race::new("gVisor: create and first command")
        .with("runsc run", || {
            finish(&mut runsc(bed, &["run", "--bundle", &bundle, &unique_name()]))
        })
        .with("pinfold run", || finish(&mut bed.in_rootfs("pinfold", &run, &["--", "/bin/true"])))
        .with_own_clock("library, cold", || first_command(bed, &spec, None))
        .with_own_clock("library, warm pool", || first_command(bed, &spec, Some(&pool)))
        .run(40, REST)?;
    target("pinfold run against runsc run", theirs / command_line, 1.0 / 1.2);
    target("the library, cold", theirs / cold, 1.0 / 1.2);
    target("the library, warm", theirs / warm, 5.0);
    drop(pool);

    let (name, bundle) = (unique_name(), bed.bundle(&["/bin/sleep", "600"])?);
    let sandbox = bed.runtime.block_on(bed.client.create(spec.clone().name(&name)))?;
    launch(&mut runsc(bed, &["run", "--detach", "--bundle", &bundle, &name]))?;
    let medians = Race::new("gVisor: a command in a running sandbox")
        .with("runsc exec", || finish(&mut runsc(bed, &["exec", &name, "/bin/true"])))
        .with("pinfold exec", || {
            finish(&mut bed.tool("pinfold", &["exec", &name, "--", "/bin/true"]))
        })
        .with("library", || bed.runtime.block_on(run_true(&sandbox)))
        .run(100, REST / 4);
    finish(&mut runsc(bed, &["delete", "--force", &name]))?;
    let [theirs, command_line, library] = medians?;
    target("pinfold exec against runsc exec", theirs / command_line, 3.0);
    target("the library", theirs / library, 3.0);

    let spec = on_image(bed, &spec)?;
    let sandbox = bed.runtime.block_on(bed.client.create(spec.clone()))?;
    let [_] = Race::new("gVisor: fork and first command")
        .with_own_clock("one child", || fork(bed, &sandbox, 1))
        .run(12, REST)?;
    clones(bed, "gVisor", &spec)
}

/// Emulated, unless `PINFOLD_BENCH_KVM` is set.
pub(crate) fn vm(bed: &Bed) -> Result {
    bed.runtime.block_on(bed.client.set_up_vm(KernelSource::Distribution, |_| {}))?;
    let mut spec = bed.spec().provider("vm");
    spec.emulate = std::env::var_os("PINFOLD_BENCH_KVM").is_none();
    let (booting, pool) = (spec.clone().option("boot", "cold"), full_pool(bed, &spec)?);
    let forkable = on_image(bed, &spec)?;
    let parent = bed.runtime.block_on(bed.client.create(forkable.clone()))?;
    bed.runtime.block_on(run_true(&parent))?;
    let run = Vec::from_iter(
        ["run", "--provider", "vm"].into_iter().chain(spec.emulate.then_some("--emulate")),
    );
    let title = if spec.emulate { "An emulated machine" } else { "A KVM machine" };
    let [cold, restored, _, _, one, many, _] =
        Race::new(&format!("{title}: create and first command"))
            .with_own_clock("library, cold boot", || first_command(bed, &booting, None))
            .with_own_clock("library, from the template", || first_command(bed, &spec, None))
            .with("pinfold run, from the template", || {
                finish(&mut bed.in_rootfs("pinfold", &run, &["--", "/bin/true"]))
            })
            .with_own_clock("library, warm pool", || first_command(bed, &spec, Some(&pool)))
            .with_own_clock("fork, one child", || fork(bed, &parent, 1))
            .with_own_clock("fork of 8, for each child", || {
                Ok(fork(bed, &parent, CLONES)? / CLONES as u32)
            })
            .with("only a command", || bed.runtime.block_on(run_true(&parent)))
            .run(9, Duration::from_millis(200))?;
    target("from the template, against a cold boot", cold / restored, 15.0);
    target("a fork", cold / one, 15.0);
    target("each child of a fork of 8", cold / many, 15.0);
    drop((pool, parent));
    clones(bed, title, &forkable)
}

/// What each copy takes of the host's memory, besides the files that all of them share.
fn clones(bed: &Bed, title: &str, spec: &Spec) -> Result {
    heading(&format!("{title}: each of {CLONES} clones, after its first command"));
    for (name, script) in
        [("of an idle sandbox", "$| = 1; print 1; sleep"), ("of one that holds 200 MiB", STATE)]
    {
        let parent = bed.runtime.block_on(async {
            let parent = bed.client.create(spec.clone()).await?;
            parent.spawn(["perl", "-e", script]).await?.next().await?;
            Result::Ok(parent)
        })?;
        let (before, began) = (settled_use()?, Instant::now());
        let children = bed.runtime.block_on(parent.fork(CLONES))?;
        bed.runtime.block_on(futures_util::future::try_join_all(children.iter().map(run_true)))?;
        let took = began.elapsed().as_millis();
        let each = (settled_use()? - before) / CLONES as f64 / 1024.0;
        println!("  {name:34} {each:6.1} MiB, and {took} ms for all");
        children.iter().chain([&parent]).try_for_each(|it| bed.runtime.block_on(it.destroy()))?;
    }
    Ok(())
}

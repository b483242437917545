//! A command in a running sandbox.

use std::process::Command;
use std::time::Duration;

use crate::Result;
use crate::bed::{Bed, finish, launch, unique_name};
use crate::race::{Race, target};
use crate::start::run_true;

pub(crate) fn library(bed: &Bed) -> Result {
    let sandbox = bed.runtime.block_on(bed.client.create(bed.spec()))?;
    let race = |title, rounds, in_a_row| -> Result {
        let [bare, pinfold] = Race::new(title)
            .with("no sandbox", || {
                (0..in_a_row).try_for_each(|_| finish(&mut Command::new("/bin/true")))
            })
            .with("pinfold", || {
                (0..in_a_row).try_for_each(|_| bed.runtime.block_on(run_true(&sandbox)))
            })
            .run(rounds, Duration::from_millis(5))?;
        target("against a bare spawn", bare / pinfold, 1.0 / 1.25);
        Ok(())
    };
    race("Library exec", 500, 1)?;
    race("Library exec, 20 in a row", 100, 20)?;
    bed.runtime.block_on(sandbox.spawn(["/bin/sleep", "600"]))?;
    race("Library exec, beside a background process", 500, 1)?;
    Ok(bed.runtime.block_on(sandbox.destroy())?)
}

pub(crate) fn command_line(bed: &Bed) -> Result {
    let (name, bundle) = (unique_name(), bed.bundle(&["/bin/sleep", "600"])?);
    finish(&mut bed.in_rootfs("pinfold", &["create", "--name", &name], &[]))?;
    launch(&mut bed.in_rootfs("kern", &["box", &name, "--detach"], &["--", "/bin/sleep", "600"]))?;
    let runtimes = [("crun", unique_name()), ("runc", unique_name())];
    for (runtime, name) in &runtimes {
        launch(&mut bed.tool(runtime, &["run", "--detach", "--bundle", &bundle, name]))?;
    }
    let oci = |(runtime, name): &(&str, String)| {
        finish(&mut bed.tool(runtime, &["exec", name, "/bin/true"]))
    };
    let medians = Race::new("A command in a running sandbox, from the command line")
        .with("no sandbox", || finish(&mut Command::new("/bin/true")))
        .with("pinfold exec", || {
            finish(&mut bed.tool("pinfold", &["exec", &name, "--", "/bin/true"]))
        })
        .with("kern exec", || finish(&mut bed.tool("kern", &["exec", &name, "--", "/bin/true"])))
        .with("crun exec", || oci(&runtimes[0]))
        .with("runc exec", || oci(&runtimes[1]))
        .run(200, Duration::from_millis(20));
    for (runtime, name) in &runtimes {
        finish(&mut bed.tool(runtime, &["delete", "--force", name]))?;
    }
    finish(&mut bed.tool("kern", &["stop", &name]))?;
    finish(&mut bed.tool("pinfold", &["rm", &name]))?;
    let [_, pinfold, kern, crun, _] = medians?;
    target("against kern", kern / pinfold, 1.0);
    target("against crun", crun / pinfold, 5.0);
    Ok(())
}

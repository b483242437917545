//! An apply never undoes what the user did meanwhile.

use pinfold::Feature::Pause;
use pinfold::{ErrorKind, Omission};

use super::{FORCE, Project, SURVEY, changed, left_out, on_host};
use crate::{Bed, Case, Checked, Probe, cases, ensure, refused, same};

pub(in crate::cases) const CASES: &[Case] = cases![
    a_conflict_refuses_the_whole_apply[Diff, MountCow],
    separate_work_is_no_conflict[Diff, MountCow],
    a_rename_is_no_conflict[Diff, MountCow],
    work_in_the_same_directories_is_no_conflict[Diff, MountCow, Detach, Stop],
    a_fork_has_its_parents_conflicts[Diff, MountCow, Snapshot],
    later_edits_outlast_another_apply[Diff, MountCow],
];

async fn a_conflict_refuses_the_whole_apply(bed: &Bed) -> Checked {
    let files = "rm -rf * ../spare; mkdir d ../spare; echo 0 | tee f d/f; echo 2 >../spare/f";
    for (inside, outside, named) in [
        ("echo 1 >f", "echo 2 >f", "f"),
        ("echo 1 >f", "echo 2 >f; touch -d 2001-01-01 f", "f"),
        ("echo 1 >f", "mv ../spare/f f", "f"),
        ("echo 1 >>f", "rm f", "f"),
        ("rm f", "echo 2 >f", "f"),
        ("echo 1 >new", "echo 2 >new", "new"),
        ("mkdir new", "echo 2 >new", "new"),
        ("rm -r d", "touch d/mine", "d/mine"),
        ("rm -r d", "mkdir d/mine", "d/mine"),
        ("rm -r d; touch d", "echo 2 >d/f", "d/f"),
        ("echo 1 >d/f", "rm -r d; mv ../spare d", "d/f"),
        ("echo 1 >d/f", "rm -r d; mv ../spare d; touch d/x; rm d/x", "d/f"),
        ("rm -r d", "mv ../spare d/; touch d/spare/x; rm d/spare/x", "d/spare/f"),
        ("echo 1 >>d/f", "rm -r d", "d/f"),
    ] {
        let project = Project::new(bed, files).await?;
        project.sandbox.sh(&format!("{inside}; touch a z")).await?;
        let wanted = project.sandbox.sh(SURVEY).await?;
        project.host(outside)?;
        let before = project.host(SURVEY)?;
        let result = project.apply().await;
        ensure!(result.is_err(), "`{inside}` was applied over `{outside}`");
        let error = refused(result, ErrorKind::Conflict)?;
        let hint = error.hint().unwrap_or_default();
        let is_clear = hint.contains(&format!("project/{named} (")) && hint.contains("--force");
        ensure!(is_clear, "`{inside}` and `{outside}` gave: {hint}");
        same(project.host(SURVEY)?, before)?;
        project.sandbox.apply("/", FORCE).await?;
        same((inside, project.host(SURVEY)?), (inside, wanted))?;
        project.sandbox.destroy().await?;
    }
    Ok(())
}

async fn separate_work_is_no_conflict(bed: &Bed) -> Checked {
    let files =
        "mkdir d e; echo 0 | tee d/mine d/its e/linked equal gone mode twin; ln twin twin-2";
    let project = Project::new(bed, files).await?;
    let script = "echo 1 | tee d/its d/new e/linked equal both; rm gone twin; chmod +x mode";
    project.sandbox.sh(script).await?;
    if bed.offers(Pause) {
        project.sandbox.pause().await?;
    }
    project.host(
        "echo 2 | tee d/mine d/added; echo 1 | tee equal both; rm gone; touch mode; ln e/linked ..",
    )?;
    same(changed(&project.apply().await?), "M d/its, A d/new, M e/linked, M mode, D twin")?;
    if bed.offers(Pause) {
        project.sandbox.resume().await?;
    }
    same(changed(&project.work("echo 1 >twin-2").await?), "M twin-2")?;
    same(on_host(bed, "echo $(cat d/mine d/added ../linked)")?, "2 2 0")
}

async fn a_rename_is_no_conflict(bed: &Bed) -> Checked {
    let project = Project::new(bed, "for f in a b c d; do echo $f >$f; done").await?;
    same(changed(&project.work("mv a e; echo x >>e").await?), "D a, A e")?;
    same(changed(&project.work("mv b f; echo x >>f").await?), "D b, A f")?;
    project.host("touch mine")?;
    let applied = project.work("mv c g; mkdir new; mv d new; echo x >>new/d").await?;
    same(changed(&applied), "D c, D d, A g, A new, A new/d")
}

async fn later_edits_outlast_another_apply(bed: &Bed) -> Checked {
    let project = Project::new(bed, "mkdir gone; touch gone/f edited").await?;
    project.work("rm -r gone; mkdir new old; echo 1 | tee edited added new/f old/f").await?;
    project.host("rm -r added old; mkdir gone; echo mine | tee edited gone/f gone/g new/mine")?;
    let before = project.host(SURVEY)?;
    let applied = project.sandbox.apply("/", FORCE).await?;
    same(project.host(SURVEY)?, before)?;
    same(left_out(&applied, Omission::HostIsNewer), "added edited gone old")?;
    same(changed(&project.work("echo 2 >new/f").await?), "M new/f")?;

    for (script, undo) in [
        ("echo 2 >edited", "echo 1 >edited"),
        ("echo 2 >added", "echo 1 >added"),
        ("touch old/g", "rm old/g"),
        ("rm -r new", "true"),
    ] {
        project.sandbox.sh(script).await?;
        refused(project.apply().await, ErrorKind::Conflict)?;
        project.sandbox.sh(undo).await?;
    }
    Ok(())
}

async fn work_in_the_same_directories_is_no_conflict(bed: &Bed) -> Checked {
    for spec in [bed.spec().detached(), bed.spec().keep_changes(true)] {
        let project = Project::with(bed, "rm -rf *; mkdir -p a/b; echo 0 >a/b/its", spec).await?;
        project.sandbox.sh("echo 1 >a/b/its").await?;
        project.host("touch mine a/mine a/b/mine; chmod 750 a")?;
        // As a later process finds it.
        let found = bed.client().get(project.sandbox.id().as_str()).await?;
        project.sandbox.release().await?;
        same(changed(&found.apply("/w/a/b", Default::default()).await?), "M a/b/its")?;
    }
    Ok(())
}

async fn a_fork_has_its_parents_conflicts(bed: &Bed) -> Checked {
    let project = Project::new(bed, "echo 0 >f").await?;
    project.sandbox.sh("echo 1 >>f").await?;
    let fork = project.sandbox.fork(1).await?.remove(0);
    project.host("rm f")?;
    refused(fork.apply("/", Default::default()).await, ErrorKind::Conflict).map(drop)
}

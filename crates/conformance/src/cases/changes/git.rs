//! An apply brings commits back, and nothing that git would run.

use pinfold::Omission::{GitObjects, GitRepository, GitSetting};
use pinfold::{ErrorKind, Omission};

use super::{FORCE, Project, SURVEY, changed, left_out, on_host};
use crate::{Bed, Case, Checked, Probe, Stop, cases, ensure, refused, same};

pub(in crate::cases) const CASES: &[Case] = cases![
    commits_arrive[Diff, MountCow],
    hooks_and_settings_are_left_out[Diff, MountCow],
    hooks_kept_in_the_worktree_are_left_out[Diff, MountCow],
    a_repository_cannot_be_built_around_settings[Diff, MountCow],
    the_users_repository_is_never_replaced[Diff, MountCow],
];

const REPOSITORY: &str =
    "git init -qb main; git config user.name a; git config user.email a@example.com
    echo 0 >file; git add .; git commit -qm first";

pub(super) fn needs_git(bed: &Bed) -> Checked {
    on_host(bed, "git --version").map(drop).map_err(|_| Stop::Skipped("the host has no git".into()))
}

async fn repository<'a>(bed: &'a Bed, script: &str) -> Checked<Project<'a>> {
    needs_git(bed)?;
    let project = Project::new(bed, &format!("{REPOSITORY}; {script}")).await?;
    project.sandbox.needs("git").await?;
    Ok(project)
}

async fn commits_arrive(bed: &Bed) -> Checked {
    let project = repository(bed, "").await?;
    let look = "git fsck --no-dangling; echo $(git status --porcelain) $(git log --format=%s)";
    // As an editor does, this rewrites the host's index.
    let refresh = "touch -d 2001-01-01 other; git update-index --really-refresh --force-write-index; rm other";
    project.sandbox.sh("echo 1 >file; git commit -qam second").await?;
    project.host(refresh)?;
    project.apply().await?;
    same(project.host(look)?, "second first")?;

    let script = "git checkout -qb a/config; mkdir -p src/a; touch src/a/b src/a/c; git add .
        git update-index --index-version 4; git commit -qm third; git gc -q";
    same(left_out(&project.work(script).await?, GitObjects), ".git/objects")?;
    same(project.host(look)?, "third second first")?;
    project.work("git checkout -q main; git merge -q a/config; git branch -qd a/config").await?;
    same(project.host("git branch")?, "* main")?;

    project.sandbox.sh("echo 2 >file; git commit -qam fourth").await?;
    project.host("touch mine; git add mine")?;
    refused(project.apply().await, ErrorKind::Conflict).map(drop)
}

async fn hooks_and_settings_are_left_out(bed: &Bed) -> Checked {
    let project = repository(bed, "").await?;
    let files = [
        ".git/commondir",
        ".git/config",
        ".git/config.worktree",
        ".git/hooks/pre-commit",
        ".git/index",
        ".git/info/attributes",
        ".git/modules/a/b/config",
        ".git/objects/info/alternates",
        ".git/rebase-merge/git-rebase-todo",
        ".git/remotes/origin",
        ".git/sequencer/todo",
        ".git/worktrees/w/gitdir",
        "bare/config",
        "bare/hooks/update",
        "deep/er/.GIT/Config",
        "deep/er/.GIT/HOOKS/pre-commit",
        "file-in-place/.git",
    ];
    let script = format!(
        "for f in {} bare/HEAD bare/objects/o bare/refs/r src/config src/hooks/h; do
            mkdir -p $(dirname $f); echo inside >$f
        done
        mkdir link; ln -s ../src link/.git; ln -s ../../src .git/modules/link
        ln -sf ../../outside .git/COMMIT_EDITMSG; rm .git/hooks/pre-push.sample || true",
        files.join(" ")
    );
    let kept = "cksum .git/config .git/hooks/*";
    let before = project.host(kept)?;
    project.sandbox.sh(&script).await?;
    project.sandbox.apply("/", FORCE).await?;
    let arrived = project.host("echo $(grep -rl inside . | LC_ALL=C sort) $(find . -type l)")?;
    same(arrived, "./bare/HEAD ./bare/objects/o ./bare/refs/r ./src/config ./src/hooks/h")?;
    same(project.host(kept)?, before)?;

    let applied = project.work("rm -r .git/info; ln -s ../src .git/info").await?;
    same((&*changed(&applied), left_out(&applied, GitSetting).contains(".git/info ")), ("", true))
}

async fn hooks_kept_in_the_worktree_are_left_out(bed: &Bed) -> Checked {
    let script = "git config core.hooksPath tools/hooks; git config include.path ../common
        mkdir -p .git/hooks; touch check; ln -s ../../check .git/hooks/pre-push";
    let project = repository(bed, script).await?;
    let applied = project
        .work("mkdir -p tools/hooks; echo x | tee tools/hooks/h tools/t common check")
        .await?;
    same(changed(&applied), "A tools, A tools/t")?;
    same(left_out(&applied, GitSetting), "check common tools/hooks")?;
    same(changed(&project.work("rm -r tools; ln -s . tools").await?), "")
}

async fn a_repository_cannot_be_built_around_settings(bed: &Bed) -> Checked {
    let project = Project::new(bed, "").await?;
    project.work("mkdir -p d/objects d/refs; touch d/config").await?;
    same(
        left_out(&project.work("echo 'ref: refs/heads/main' >d/HEAD").await?, GitSetting),
        "d/HEAD",
    )
}

async fn the_users_repository_is_never_replaced(bed: &Bed) -> Checked {
    let project = repository(bed, "git init -q inner; touch inner/f").await?;
    let survey = format!("cd .git; {SURVEY}");
    let before = project.host(&survey)?;
    let applied = project.work("rm -rf inner").await?;
    same(left_out(&applied, GitRepository), "inner/.git")?;
    same((&*changed(&applied), &*left_out(&applied, Omission::NotEmpty)), ("D inner/f", "inner"))?;
    for script in
        ["rm -rf .git", "echo 'gitdir: a' >.git", "rm .git; ln -s a .git", "rm .git; git init -q"]
    {
        project.sandbox.sh(script).await?;
        let applied = project.sandbox.apply("/", FORCE).await?;
        same((script, project.host(&survey)?), (script, before.clone()))?;
        let is_told = applied.left_out.first().is_some_and(|it| it.path.starts_with("/w/.git"));
        ensure!(is_told, "`{script}` gave {applied:?}");
    }
    Ok(())
}

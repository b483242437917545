//! Listing a sandbox's changes, and bringing them back to the host.

pub(super) mod conflicts;
pub(super) mod git;
pub(super) mod patches;

use std::fs;
use std::os::unix::fs::{MetadataExt, chown, lchown, symlink};
use std::path::Path;
use std::process::{Command, Stdio};

use pinfold::MountMode::{CopyOnWrite, ReadOnly};
use pinfold::{Applied, Apply, DifferenceKind, ErrorKind, Omission, Sandbox, Spec};

use crate::{Bed, Case, Checked, Probe, Stop, cases, ensure, refused, same};

pub(super) const CASES: &[Case] = cases![
    diff_lists_changes_in_every_state[Diff, MountCow, Detach, Pause, Stop],
    apply_brings_back_every_kind_of_change[Diff, MountCow],
    apply_keeps_to_its_path_and_its_mounts[Diff, MountCow, MountRo],
    apply_follows_no_link[Diff, MountCow],
    apply_makes_no_set_id_or_special_file[Diff, MountCow],
    apply_names_the_special_files_that_it_leaves_out[Diff, MountCow, StoredPipes],
    apply_works_in_read_only_directories[Diff, MountCow],
    apply_as_root_keeps_owners[Diff, MountCow],
    apply_can_follow_more_work[Diff, MountCow],
    a_fork_knows_what_was_applied[Diff, MountCow, Snapshot],
];

const FORCE: Apply = Apply { dry_run: false, force: true };
/// Prints all that an apply carries of the tree in the working directory.
const SURVEY: &str =
    "find . -mindepth 1 -printf '%p %y %m %l\\n' -type f -exec cksum {} + | LC_ALL=C sort";

/// A directory on the host, and a sandbox that has it as a `cow` mount at `/w`.
struct Project<'a> {
    bed: &'a Bed,
    sandbox: Sandbox,
}

/// Runs a shell script in the project on the host, with none of the caller's settings for git.
fn on_host(bed: &Bed, script: &str) -> Checked<String> {
    let mut shell = Command::new("sh");
    shell.args(["-ec", &format!("umask 022; {script}")]).current_dir(bed.dir("project")?);
    shell.env_clear().env("PATH", "/usr/local/bin:/usr/bin:/bin").env("GIT_CONFIG_NOSYSTEM", "1");
    let output =
        shell.env("GIT_CEILING_DIRECTORIES", bed.path("")).stdin(Stdio::null()).output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{errors} on the host, from: {script}");
    Ok(String::from_utf8_lossy(&output.stdout).trim_end().into())
}

fn listed<'a>(changes: impl Iterator<Item = (DifferenceKind, &'a Path)>) -> String {
    let line = |(kind, path): (DifferenceKind, &Path)| {
        let name = path.strip_prefix("/w").unwrap_or(path);
        format!("{} {}", kind.name()[..1].to_uppercase(), name.display())
    };
    changes.map(line).collect::<Vec<_>>().join(", ")
}

fn changed(applied: &Applied) -> String {
    listed(applied.changes.iter().map(|it| (it.kind, &*it.path)))
}

fn left_out(applied: &Applied, reason: Omission) -> String {
    let paths = applied.left_out.iter().filter(|it| it.reason == reason).map(|it| &it.path);
    let names = paths.map(|path| path.strip_prefix("/w").unwrap_or(path).display().to_string());
    names.collect::<Vec<_>>().join(" ")
}

impl<'a> Project<'a> {
    /// Starts from what `script` makes on the host.
    async fn new(bed: &'a Bed, script: &str) -> Checked<Self> {
        Self::with(bed, script, bed.spec()).await
    }

    async fn with(bed: &'a Bed, script: &str, spec: Spec) -> Checked<Self> {
        on_host(bed, script)?;
        let spec = spec.mount(bed.path("project"), "/w", CopyOnWrite).workdir("/w");
        Ok(Self { bed, sandbox: bed.create(spec).await? })
    }

    fn host(&self, script: &str) -> Checked<String> {
        on_host(self.bed, script)
    }

    async fn diff(&self, path: &str) -> Checked<String> {
        Ok(listed(self.sandbox.diff(path).await?.iter().map(|it| (it.kind(), &*it.path))))
    }

    async fn apply(&self) -> pinfold::Result<Applied> {
        self.sandbox.apply("/", Apply::default()).await
    }

    /// Runs a script inside, and applies.
    async fn work(&self, script: &str) -> Checked<Applied> {
        self.sandbox.sh(script).await?;
        Ok(self.apply().await?)
    }

    /// Fails unless both sides have the same tree.
    async fn agrees(&self) -> Checked {
        same(self.host(SURVEY)?, self.sandbox.sh(SURVEY).await?)
    }
}

async fn diff_lists_changes_in_every_state(bed: &Bed) -> Checked {
    let files = "mkdir d; touch d/f edited same mode";
    let project = Project::with(bed, files, bed.spec().detached()).await?;
    let sandbox = &project.sandbox;
    sandbox.sh("rm -r d; echo x >edited; touch same new /tmp/new; chmod +x mode").await?;
    let expected = "D d, D d/f, M edited, M mode, A new";
    ensure!(project.diff("/").await?.contains("A /tmp/new"), "the root's changes are missing");
    same((&*project.diff("/w").await?, &*project.diff("/w/d/").await?), (expected, "D d, D d/f"))?;
    refused(sandbox.diff("w").await, ErrorKind::InvalidInput)?;
    sandbox.pause().await?;
    same(project.diff("/w").await?, expected)?;
    sandbox.stop().await?;
    same(project.diff("/w").await?, expected)?;
    same(changed(&project.apply().await?), expected)?;
    same(project.diff("/w").await?, "")
}

async fn apply_brings_back_every_kind_of_change(bed: &Bed) -> Checked {
    let files = "mkdir -p gone/deep to-file to-link moved private; ln -s a link; ln -s a to-dir-2
        for f in gone/deep/f to-file/f to-link/f moved/f edited mode to-dir emptied; do echo $f >$f; done";
    let project = Project::new(bed, files).await?;
    let script = r#"rm -r gone to-*; echo x >to-file; ln -s /etc to-link; mkdir -p to-dir/a to-dir-2 empty
        touch to-dir/a/f to-dir-2/f; mv moved elsewhere; echo x >>edited; chmod 750 mode; : >emptied
        chmod 700 private; ln -sf b link; head -c 3000000 /dev/urandom >"$(printf 'odd\n\377')""#;
    project.sandbox.sh(script).await?;
    let before = project.host(SURVEY)?;
    let planned = project.sandbox.apply("/", Apply { dry_run: true, force: false }).await?;
    same(project.host(SURVEY)?, before)?;
    same(changed(&planned), project.diff("/w").await?)?;
    same(project.apply().await?, planned)?;
    project.agrees().await?;
    same(project.apply().await?, Applied::default())
}

async fn apply_keeps_to_its_path_and_its_mounts(bed: &Bed) -> Checked {
    let spec = bed.spec().mount(bed.dir("inner")?, "/w/inner", CopyOnWrite);
    let spec = spec.mount(bed.dir("data")?, "/w/way/to/data", ReadOnly);
    let project = Project::with(bed, "mkdir inner", spec).await?;
    project.sandbox.sh("mkdir -p new/a; touch new/a/f new/b top inner/f /tmp/f").await?;
    refused(project.sandbox.apply("/tmp", Apply::default()).await, ErrorKind::InvalidInput)?;
    let narrow = project.sandbox.apply("/w/new/a/f", Apply::default()).await?;
    same(changed(&narrow), "A new, A new/a, A new/a/f")?;
    same(changed(&project.apply().await?), "A inner/f, A new/b, A top")?;
    same(
        [bed.names("inner")?, bed.names("project/inner")?, bed.names("project")?],
        ["f", "", "inner new top"],
    )
}

async fn apply_follows_no_link(bed: &Bed) -> Checked {
    let outside = bed.file("outside/file", "outside", 0o644)?;
    let files = "ln -s ../outside dir; ln -s ../outside/file link; ln ../outside/file hard
        ln ../outside/file mode; mkdir swapped; touch swapped/file";
    let project = Project::new(bed, files).await?;
    let script =
        "rm dir link; mkdir dir; for f in dir/file link hard; do echo x >$f; done; chmod 600 mode";
    project.work(script).await?;
    project.agrees().await?;

    project.sandbox.sh("echo x >swapped/file; touch swapped/new").await?;
    project.host("rm -r swapped; ln -s ../outside swapped")?;
    refused(project.apply().await, ErrorKind::Conflict)?;
    project.sandbox.apply("/", FORCE).await?;
    same(bed.names("project/swapped")?, "file new")?;

    project.sandbox.sh("echo x >file").await?;
    fs::rename(bed.path("project"), bed.path("aside"))?;
    symlink(bed.path("outside"), bed.path("project"))?;
    ensure!(project.sandbox.apply("/", FORCE).await.is_err(), "the mount's own link was followed");
    same((&*bed.names("outside")?, &*fs::read_to_string(&outside)?), ("file", "outside"))?;
    same(fs::metadata(outside)?.mode() & 0o777, 0o644)
}

async fn apply_makes_no_set_id_or_special_file(bed: &Bed) -> Checked {
    let project = Project::new(bed, "touch old; chmod 4755 old").await?;
    project.sandbox.attempt("mkdir dir; touch new; chmod 6755 new dir; echo x >old").await?;
    project.work("mkfifo pipe").await?;
    same((&*bed.names("project")?, &*project.host("find . -perm /6000")?), ("dir new old", ""))
}

async fn apply_names_the_special_files_that_it_leaves_out(bed: &Bed) -> Checked {
    let applied = Project::new(bed, "touch old").await?.work("mkfifo pipe").await?;
    same(left_out(&applied, Omission::Special), "pipe")
}

async fn apply_works_in_read_only_directories(bed: &Bed) -> Checked {
    let files = "mkdir kept gone; touch kept/old gone/f; chmod -R a-w kept gone";
    let project = Project::new(bed, files).await?;
    let script =
        "chmod -R u+w .; rm -r gone kept/old; mkdir -p new/a; touch kept/f new/a/f; chmod -R a-w *";
    project.work(script).await?;
    project.agrees().await?;
    project.work("chmod -R u+w .; echo x | tee kept/f new/a/f new/g; chmod -R a-w *").await?;
    project.agrees().await?;
    project.host("chmod -R u+w .").map(drop)
}

async fn apply_as_root_keeps_owners(bed: &Bed) -> Checked {
    let (dir, file) = (bed.dir("project")?, bed.file("project/old", "", 0o666)?);
    if fs::metadata(&dir)?.uid() != 0 {
        return Ok(());
    }
    bed.dir("project/theirs")?;
    chown(bed.path("project/theirs"), Some(1234), Some(1235))?;
    lchown(file, Some(2345), Some(2346))?;
    let project = Project::new(bed, "chmod 777 theirs").await?;
    project.work("rm old; echo x >old; cd theirs; mkdir dir; touch dir/f; ln -s a link").await?;
    let owners = project.host("echo $(stat -c %u:%g old theirs/dir theirs/dir/f theirs/link)")?;
    same(owners, "2345:2346 1234:1235 1234:1235 1234:1235")
}

async fn apply_can_follow_more_work(bed: &Bed) -> Checked {
    let project = Project::new(bed, "mkdir old; echo 0 | tee old/f a b c").await?;
    for script in [
        "mkdir -p new/deep; echo 1 | tee a top old/g new/f new/g new/deep/f; rm b",
        "echo 2 | tee a b new/f; chmod 700 old new",
        "echo 0 >a; rm top old/g",
        "mv new/g new/h; rm -r new/deep",
        "mkdir new/deep; touch new/deep/g new/g; rm new/f; mkdir new/f",
        "mv new newer; rm -r old; mkdir old",
        "rm -r newer; touch old/f",
    ] {
        project.sandbox.sh(script).await?;
        let listed = project.diff("/w").await?;
        same((script, changed(&project.apply().await?)), (script, listed))?;
        project.agrees().await?;
    }
    Ok(())
}

async fn a_fork_knows_what_was_applied(bed: &Bed) -> Checked {
    let project = Project::new(bed, "touch a b").await?;
    project.work("mkdir new; echo 1 | tee a new/f new/g").await?;
    project.host("echo mine >b")?;
    let fork = project.sandbox.fork(1).await?.pop().ok_or_else(|| Stop::failed("no fork"))?;
    let fork = Project { bed, sandbox: fork };
    same(changed(&fork.work("echo 2 | tee a new/f").await?), "M a, M new/f")?;
    same(changed(&project.apply().await?), "")?;
    for (branch, script) in [(&project, "echo 3 >a"), (&fork, "echo 3 >b")] {
        branch.sandbox.sh(script).await?;
        refused(branch.apply().await, ErrorKind::Conflict)?;
    }
    Ok(())
}

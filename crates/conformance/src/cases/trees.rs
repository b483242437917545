//! Whole trees, to and from the host.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use pinfold::{ErrorKind, Feature};

use super::noise;
use crate::{Bed, Case, Checked, Probe, cases, ensure, refused, same};

pub(super) const CASES: &[Case] = cases![
    files_of_any_size_upload_and_download,
    git_checkout_stays_clean_both_ways,
    upload_merges_directories,
    missing_source_makes_nothing,
    download_writes_only_plain_files_under_its_target,
];

async fn files_of_any_size_upload_and_download(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    for len in [0, 131_073, bed.scaled(70_000_000)] {
        let bytes = noise(len);
        sandbox.upload(bed.file("up", &bytes, 0o644)?, "/tmp/file").await?;
        sandbox.download("/tmp/file", bed.path("down")).await?;
        ensure!(fs::read(bed.path("down"))? == bytes, "a file of {len} bytes changed");
    }
    Ok(())
}

async fn git_checkout_stays_clean_both_ways(bed: &Bed) -> Checked {
    let maker = bed.sandbox().await?;
    maker.needs("git").await?;
    let script = "git init -q /tmp/repo; cd /tmp/repo; mkdir empty; echo key >private
        chmod 600 private; echo true >run; chmod 755 run; ln -s run link; ln -s /nowhere dangling
        git add .; git -c user.name=a -c user.email=a@example.com commit -qm first";
    maker.sh(script).await?;
    maker.download("/tmp/repo", bed.path("repo")).await?;
    same(bed.names("repo")?, ".git dangling empty link private run")?;
    let (caller, private) = (fs::metadata(bed.path(""))?, fs::metadata(bed.path("repo/private"))?);
    same((private.mode() & 0o7777, private.uid()), (0o600, caller.uid()))?;

    let user = if bed.offers(Feature::ManyUsers) { "1234" } else { "0" };
    let sandbox = bed.create(bed.spec().user(user)).await?;
    sandbox.upload(bed.path("repo"), "/tmp/repo").await?;
    let script = format!("cd /tmp/repo; git status --porcelain; git fsck; find . ! -user {user}");
    same(sandbox.sh(&script).await?, "")?;
    let describe = "cd /tmp/repo; stat -c '%N %A' *; stat -c %Y private";
    same(sandbox.sh(describe).await?, maker.sh(describe).await?)
}

async fn upload_merges_directories(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().workdir("/project")).await?;
    sandbox.sh("mkdir dir; echo old >dir/both; echo kept >dir/inside").await?;
    bed.file("tree/dir/both", "new\n", 0o644)?;
    bed.file(&format!("tree/dir/{}/deep", "long".repeat(50)), "deep\n", 0o644)?;
    sandbox.upload(bed.path("tree"), ".").await?;
    same(sandbox.sh("cat dir/both dir/inside dir/long*/deep").await?, "new\nkept\ndeep")
}

async fn missing_source_makes_nothing(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    refused(sandbox.upload(bed.path("missing"), "/tmp/new/file").await, ErrorKind::NotFound)?;
    refused(sandbox.download("/missing", bed.path("new")).await, ErrorKind::NotFound)?;
    same((&*sandbox.sh("ls -A /tmp").await?, &*bed.names("")?), ("", ""))
}

async fn download_writes_only_plain_files_under_its_target(bed: &Bed) -> Checked {
    let (sandbox, outside) = (bed.create(bed.spec().workdir("/out")).await?, bed.dir("outside")?);
    sandbox.sh("touch program; chmod 6755 program").await?;
    sandbox.download("/out", bed.path("target")).await?;
    same(fs::metadata(bed.path("target/program"))?.mode() & 0o7000, 0)?;

    // An earlier download could have left these links for a later one to write through.
    symlink(&outside, bed.path("target/dir"))?;
    symlink(outside.join("file"), bed.path("target/file"))?;
    for script in ["touch file", "mkdir dir; touch dir/file"] {
        sandbox.sh(script).await?;
        let _ = sandbox.download("/out", bed.path("target")).await;
        same(bed.names("outside")?, "")?;
    }
    Ok(())
}

//! Host paths inside a sandbox.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use pinfold::MountMode::{CopyOnWrite, ReadOnly, ReadWrite};
use pinfold::{ErrorKind, Feature, Remains, State};

use crate::{Bed, Case, Checked, Probe, cases, ensure, refused, same};

pub(super) const CASES: &[Case] = cases![
    ro_cannot_be_changed[MountRo],
    rw_changes_reach_the_host_as_the_caller[MountRw],
    rw_acts_as_the_caller_for_another_user[MountRw, ManyUsers],
    rw_takes_no_set_id_file_or_device[MountRw],
    cow_changes_stay_private[MountCow],
    cow_is_writable_for_another_user[MountCow, ManyUsers],
    cow_changes_are_kept_on_request[MountCow, Stop],
    single_files_can_be_mounted[MountRo, MountRw],
    nested_mounts_keep_their_own_modes[MountRo, MountRw, MountCow],
    links_do_not_lead_out[MountRw],
    missing_source_is_named_and_not_made[MountRw],
    mount_points_leave_no_stray_file[MountRo, MountRw],
    start_refuses_a_source_that_became_a_link[MountRw, Detach, Stop],
];

async fn ro_cannot_be_changed(bed: &Bed) -> Checked {
    let file = bed.file("ro/file", "host", 0o600)?;
    let spec = bed.spec().mount(bed.path("ro"), "/ro", ReadOnly).workdir("/ro");
    let sandbox = bed.create(spec).await?;
    same(sandbox.sh("cat file").await?, "host")?;
    sandbox.attempt("mount -o remount,rw,bind /ro").await?;
    sandbox
        .denies(&["echo >file", "touch new", "rm -f file", "chmod 777 file", "mv file b"])
        .await?;
    refused(sandbox.write("file", "x").await, ErrorKind::PermissionDenied)?;
    refused(sandbox.rename("file", "/tmp/file").await, ErrorKind::PermissionDenied)?;
    same((&*bed.names("ro")?, &*fs::read_to_string(file)?), ("file", "host"))
}

async fn rw_changes_reach_the_host_as_the_caller(bed: &Bed) -> Checked {
    write_as(bed, "0").await
}

async fn rw_acts_as_the_caller_for_another_user(bed: &Bed) -> Checked {
    write_as(bed, "1234").await
}

async fn write_as(bed: &Bed, user: &str) -> Checked {
    let before = fs::metadata(bed.file("rw/private", "host", 0o600)?)?;
    let spec = bed.spec().mount(bed.path("rw"), "/rw", ReadWrite).workdir("/rw").user(user);
    let sandbox = bed.create(spec).await?;
    same(sandbox.sh("stat -c %u private; mkdir dir; cp private dir/copy").await?, user)?;
    sandbox.write("written", "x").await?;
    sandbox.attempt("chmod u+s dir/copy; chmod g+s written").await?;
    for name in ["rw", "rw/dir", "rw/dir/copy", "rw/written"] {
        let made = fs::metadata(bed.path(name))?;
        same(
            (name, made.uid(), made.gid(), made.mode() & 0o6000),
            (name, before.uid(), before.gid(), 0),
        )?;
    }
    let after = fs::metadata(bed.path("rw/private"))?;
    same((after.ctime(), after.ctime_nsec()), (before.ctime(), before.ctime_nsec()))?;
    bed.file("rw/later", "seen", 0o600)?;
    same(sandbox.read("later").await?, b"seen")
}

async fn rw_takes_no_set_id_file_or_device(bed: &Bed) -> Checked {
    let spec = bed.spec().mount(bed.dir("rw")?, "/rw", ReadWrite).workdir("/rw");
    let sandbox = bed.create(spec).await?;
    let script = r#"
open('file', 'w').close()
for statement in [
    "os.chmod('file', 0o4755)",
    "os.fchmod(os.open('file', os.O_RDONLY), 0o2755)",
    "os.open('opened', os.O_CREAT | os.O_WRONLY, 0o6755)",
    "os.mknod('node', stat.S_IFREG | 0o4755)",
    "os.mknod('null', stat.S_IFCHR | 0o666, os.makedev(1, 3))",
    "os.mknod('whiteout', stat.S_IFCHR | 0o666, 0)",
    "os.mknod('block', stat.S_IFBLK | 0o666, os.makedev(240, 0))",
]:
    try: exec(statement)
    except OSError: pass
refused("os.setxattr('file', 'security.capability', bytes([1, 0, 0, 2, 128]) + bytes(15))")"#;
    sandbox.python(script).await?;
    for entry in fs::read_dir(bed.path("rw"))? {
        let (name, made) = entry.and_then(|entry| Ok((entry.file_name(), entry.metadata()?)))?;
        ensure!(made.is_file() && made.mode() & 0o6000 == 0, "{name:?} has mode {:o}", made.mode());
    }
    Ok(())
}

async fn cow_changes_stay_private(bed: &Bed) -> Checked {
    change_privately_as(bed, "0").await
}

async fn cow_is_writable_for_another_user(bed: &Bed) -> Checked {
    change_privately_as(bed, "1234").await
}

async fn change_privately_as(bed: &Bed, user: &str) -> Checked {
    for name in ["cow/changed", "cow/removed/file", "cow/dir/file"] {
        bed.file(name, "host", 0o600)?;
    }
    let spec = bed.spec().mount(bed.path("cow"), "/cow", CopyOnWrite).workdir("/cow").user(user);
    let (sandbox, other) = (bed.create(spec.clone()).await?, bed.create(spec).await?);
    sandbox.sh("echo ' and more' >>changed; rm -r removed; mkdir removed; touch new").await?;
    sandbox.rename("dir", "moved").await?;
    let look = "echo $(cat changed) $(ls -d * */*)";
    same(sandbox.sh(look).await?, "host and more changed moved moved/file new removed")?;
    same(other.sh(look).await?, "host changed dir dir/file removed removed/file")?;
    same(bed.names("cow")?, "changed dir removed")?;
    same(fs::read(bed.path("cow/changed"))?, b"host")
}

async fn cow_changes_are_kept_on_request(bed: &Bed) -> Checked {
    bed.file("cow/file", "host", 0o644)?;
    let spec = bed.spec().mount(bed.path("cow"), "/cow", CopyOnWrite);
    for (keep, script, remains) in [
        (false, "echo work >/cow/file", Remains::Gone),
        (true, "cat /cow/file >/tmp/elsewhere", Remains::Gone),
        (true, "echo work >/cow/file", Remains::Kept),
    ] {
        let sandbox = bed.create(spec.clone().keep_changes(keep)).await?;
        let id = sandbox.id().clone();
        sandbox.sh(script).await?;
        same(sandbox.release().await?, remains)?;
        if remains == Remains::Gone {
            bed.gone(&id).await?;
            continue;
        }
        let kept = bed.client().get(id.as_str()).await?;
        same(kept.inspect().await?.state, State::Stopped)?;
        kept.start().await?;
        same(kept.sh("cat /cow/file").await?, "work")?;
    }
    Ok(())
}

async fn single_files_can_be_mounted(bed: &Bed) -> Checked {
    let (ro, rw) = (bed.file("ro", "ro", 0o644)?, bed.file("rw", "rw", 0o644)?);
    let spec = bed.spec().mount(&ro, "/etc/new/ro", ReadOnly).mount(&rw, "/tmp/rw", ReadWrite);
    let sandbox = bed.create(spec).await?;
    sandbox.denies(&["echo >/etc/new/ro"]).await?;
    refused(sandbox.write("/etc/new/ro", "x").await, ErrorKind::PermissionDenied)?;
    sandbox.sh("cat /etc/new/ro >>/tmp/rw").await?;
    same(fs::read(&rw)?, b"rwro")?;
    sandbox.write("/tmp/rw", "new").await?;
    same(fs::read(&rw)?, b"new")?;
    same(sandbox.sh("ls -A /tmp").await?, "rw")
}

async fn nested_mounts_keep_their_own_modes(bed: &Bed) -> Checked {
    bed.dir("project/.git")?;
    bed.dir("project/scratch")?;
    // The inner ones come first, so that their order cannot be what decides.
    let spec = bed
        .spec()
        .mount(bed.path("project/.git"), "/w/.git", ReadOnly)
        .mount(bed.dir("scratch")?, "/w/scratch", CopyOnWrite)
        .mount(bed.path("project"), "/w", ReadWrite);
    let sandbox = bed.create(spec).await?;
    sandbox.sh("touch /w/file /w/scratch/file").await?;
    // Root of a kernel of its own can take a mount off, and must gain nothing by that.
    let unmounted = sandbox.attempt("umount /w/.git").await?.success();
    ensure!(!unmounted || bed.offers(Feature::RealRoot), "it took a mount off");
    sandbox.denies(&["touch /w/.git/hook", "mv /w/.git /w/aside", "rmdir /w/.git"]).await?;
    same(bed.names("project")?, ".git file scratch")?;
    same(bed.names("project/.git")? + &bed.names("project/scratch")? + &bed.names("scratch")?, "")
}

async fn links_do_not_lead_out(bed: &Bed) -> Checked {
    let (secret, dir) = (bed.file("secret", "host", 0o666)?, bed.dir("rw")?);
    symlink(secret, dir.join("absolute"))?;
    symlink("../secret", dir.join("relative"))?;
    let sandbox = bed.create(bed.spec().mount(dir, "/rw", ReadWrite)).await?;
    for path in ["/rw/absolute", "/rw/relative", "/rw/../secret"] {
        sandbox.denies(&[&format!("cat {path}")]).await?;
        refused(sandbox.read(path).await, ErrorKind::NotFound)?;
    }
    Ok(())
}

async fn missing_source_is_named_and_not_made(bed: &Bed) -> Checked {
    let spec = bed.spec().mount(bed.path("absent"), "/rw", ReadWrite);
    let error = refused(bed.create(spec).await, ErrorKind::NotFound)?;
    ensure!(error.to_string().contains("absent"), "the path is not named: {error}");
    same((bed.names("")?, bed.living().await?), (String::new(), Vec::new()))
}

async fn mount_points_leave_no_stray_file(bed: &Bed) -> Checked {
    let spec = bed.spec().mount(bed.dir("project")?, "/w", ReadWrite);
    // A provider that would have to make the mount point on the host may refuse.
    if let Ok(sandbox) =
        bed.create(spec.mount(bed.file("key", "", 0o600)?, "/w/new/key", ReadOnly)).await
    {
        sandbox.destroy().await?;
    }
    same(bed.names("project")?, "")
}

async fn start_refuses_a_source_that_became_a_link(bed: &Bed) -> Checked {
    bed.file("project/data/file", "shared", 0o644)?;
    bed.file("private/data/file", "private", 0o644)?;
    let spec = bed.spec().detached().mount(bed.path("project/data"), "/m", ReadWrite);
    let sandbox = bed.create(spec).await?;
    for (replaced, target) in [("project/data", "private/data"), ("project", "private")] {
        sandbox.stop().await?;
        fs::rename(bed.path(replaced), bed.path("aside"))?;
        symlink(bed.path(target), bed.path(replaced))?;
        refused(sandbox.start().await, ErrorKind::PermissionDenied)?;
        same(sandbox.inspect().await?.state, State::Stopped)?;

        fs::remove_file(bed.path(replaced))?;
        fs::rename(bed.path("aside"), bed.path(replaced))?;
        sandbox.start().await?;
        same(sandbox.read("/m/file").await?, b"shared")?;
    }
    Ok(())
}

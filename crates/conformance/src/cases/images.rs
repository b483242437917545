//! What a sandbox's files start from.

use std::fs;

use pinfold::{Command, Outcome};

use crate::{Bed, Case, Checked, Probe, Stop, cases, ensure, same};

pub(super) const CASES: &[Case] = cases![
    one_static_binary_is_enough[Rootfs],
    empty_root_still_moves_files[Rootfs],
    host_image_is_private_and_writable_outside_usr[HostImage],
    host_image_runs_python[HostImage],
    host_image_compiles_c[HostImage],
    host_image_commits_with_git[HostImage],
    root_can_own_files_as_other_users[ManyUsers],
    links_in_a_root_do_not_lead_to_the_host[Rootfs, MountRo],
];

/// The host's static shell and tools, for roots that have nothing else.
pub(super) fn busybox() -> Checked<Vec<u8>> {
    let is_static = |program: &Vec<u8>| {
        let head = &program[..program.len().min(4096)];
        !head.windows(4).any(|bytes| bytes == b"/ld-")
    };
    let busybox = fs::read("/bin/busybox").ok().filter(is_static);
    let missing = || Stop::Skipped("the host has no static /bin/busybox".into());
    busybox.ok_or_else(missing)
}

async fn one_static_binary_is_enough(bed: &Bed) -> Checked {
    bed.file("root/busybox", busybox()?, 0o755)?;
    let sandbox = bed.create(bed.spec().rootfs(bed.path("root"))).await?;
    sandbox.write("/data/file", "content").await?;
    same(sandbox.text(["/busybox", "cat", "/data/file"].into()).await?, "content")?;
    let outcome = sandbox.exec(["bash"]).await?.outcome;
    let named = matches!(&outcome, Outcome::FailedToStart(e) if e.to_string().contains("bash"));
    ensure!(named, "a missing program gave {outcome:?}");
    sandbox.remove("/busybox").await?;
    same(bed.names("root")?, "busybox")
}

async fn empty_root_still_moves_files(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().rootfs(bed.dir("root")?)).await?;
    bed.file("up/dir/file", "content", 0o644)?;
    sandbox.upload(bed.path("up"), "/tree").await?;
    sandbox.copy("/tree", "/copy").await?;
    sandbox.download("/copy", bed.path("down")).await?;
    same(fs::read(bed.path("down/dir/file"))?, b"content")?;
    same(bed.names("root")?, "")
}

async fn host_image_is_private_and_writable_outside_usr(bed: &Bed) -> Checked {
    let (sandbox, mark) = (bed.sandbox().await?, bed.mark());
    let places =
        format!("/{mark} /etc/{mark} /tmp/{mark} /var/tmp/{mark} /dev/shm/{mark} ~/{mark}");
    sandbox.sh(&format!("touch {places}")).await?;
    sandbox.denies(&["[ -w /usr/bin ]", "[ -w /usr/bin/env ]"]).await?;
    let other = bed.sandbox().await?;
    same(other.sh(&format!("ls {places} 2>/dev/null || :")).await?, "")?;
    ensure!(
        !places.split(' ').any(|path| fs::exists(path).unwrap_or(false)),
        "it reached the host"
    );
    Ok(())
}

async fn host_image_runs_python(bed: &Bed) -> Checked {
    let script = "
import multiprocessing, pty, subprocess, threading
with multiprocessing.get_context('fork').Pool(2) as pool:
    print(sum(pool.map(abs, [-1, -2])), end=' ')
os.openpty()
socket.gethostbyname(socket.gethostname())
print(subprocess.check_output(['echo', 'child'], text=True))";
    same(bed.sandbox().await?.python(script).await?, "3 child")
}

async fn host_image_compiles_c(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    sandbox.needs("cc").await?;
    sandbox.write("a.c", "#include <stdio.h>\nint main(void) { puts(\"built\"); }\n").await?;
    same(sandbox.sh("cc a.c; ./a.out").await?, "built")
}

async fn host_image_commits_with_git(bed: &Bed) -> Checked {
    let sandbox = bed.create(bed.spec().workdir("/project")).await?;
    sandbox.needs("git").await?;
    let script = "git init -q; touch file; git add .; git commit -qm first; git log --format=%s";
    same(sandbox.sh(script).await?, "first")
}

async fn root_can_own_files_as_other_users(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    sandbox.sh("mkdir -m 700 /theirs; chown 1234:99 /theirs").await?;
    sandbox.text(Command::shell("mkdir -m 500 /theirs/dir").user("1234:99")).await?;
    same(sandbox.sh("stat -c %u:%g /theirs/dir").await?, "1234:99")
}

async fn links_in_a_root_do_not_lead_to_the_host(bed: &Bed) -> Checked {
    let (root, outside, source) = (bed.dir("root")?, bed.dir("outside")?, bed.dir("source")?);
    for name in ["dev", "etc", "proc", "sys", "tmp", "mnt", "work"] {
        std::os::unix::fs::symlink(&outside, root.join(name))?;
    }
    let spec = bed.spec().rootfs(root);
    let mounting = spec.clone().mount(source, "/mnt/point", pinfold::MountMode::ReadOnly);
    for spec in [spec.clone(), spec.workdir("/work/dir"), mounting] {
        // Refusing such a root is as safe as confining it.
        if let Ok(sandbox) = bed.create(spec).await {
            let _ = sandbox.write("/work/file", "x").await;
        }
        same(bed.names("outside")?, "")?;
    }
    Ok(())
}

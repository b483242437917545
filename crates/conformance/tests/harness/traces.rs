//! What sandboxes leave on the host.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use pinfold::Client;
use pinfold_conformance::eventually;
use rustix::process::{Flock, FlockType, fcntl_getlk};

pub(crate) fn entries(dir: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The cgroups whose names start with `pinfold-` and then `prefix`.
pub(crate) fn cgroups(prefix: &str) -> Vec<PathBuf> {
    let (mut pending, mut found) = (vec![PathBuf::from("/sys/fs/cgroup")], Vec::new());
    let name = format!("pinfold-{prefix}");
    while let Some(dir) = pending.pop() {
        for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(&name) {
                found.push(entry.path());
            } else if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                pending.push(entry.path());
            }
        }
    }
    found
}

/// The processes that run this home's launcher, as far as we may look into them.
fn launchers(client: &Client) -> Vec<PathBuf> {
    let identity = |path: PathBuf| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let cached: Vec<_> = entries(client.home().join("native/cache")).filter_map(identity).collect();
    let is_ours = |dir: &PathBuf| identity(dir.join("exe")).is_some_and(|it| cached.contains(&it));
    entries("/proc").filter(is_ours).collect()
}

/// The process that keeps this home's subordinate ids. It is a cache, and exits when idle.
fn lodger(client: &Client) -> Option<PathBuf> {
    entries(client.home().join("native/cache")).find_map(|post| {
        post.file_name()?.to_str()?.starts_with("ids-").then_some(())?;
        let lock =
            fcntl_getlk(File::open(post).ok()?, &Flock::from(FlockType::WriteLock)).ok()??;
        let dir = PathBuf::from(format!("/proc/{}", lock.pid?.as_raw_pid()));
        (fs::read_to_string(dir.join("comm")).ok()? == "pinfold-ids\n").then_some(dir)
    })
}

/// All that is left of a home's sandboxes, once those that are on their way out have gone.
pub(crate) async fn of_home(client: &Client) -> Vec<PathBuf> {
    let look = || -> Vec<PathBuf> {
        let home = client.home().join("native");
        let files = entries(home.join("sandboxes")).chain(entries(home.join("names")));
        let backs_onto_home = |device: &PathBuf| {
            let file = fs::read_to_string(device.join("loop/backing_file"));
            file.is_ok_and(|file| Path::new(&file).starts_with(&home))
        };
        let loops = entries("/sys/block").filter(backs_onto_home);
        let cgroups = cgroups(pinfold_conformance::id_prefix());
        let lodger = lodger(client);
        let processes = launchers(client).into_iter().filter(|dir| Some(dir) != lodger.as_ref());
        files.chain(loops).chain(cgroups).chain(processes).collect()
    };
    let _ = eventually("the clean-up", async || Ok(look().is_empty())).await;
    look()
}

//! What sandboxes leave on the host.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use pinfold::{Client, SandboxId};
use pinfold_conformance::eventually;

pub(crate) fn entries(dir: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub(crate) fn directory(client: &Client, id: &SandboxId) -> PathBuf {
    client.home().join("native/sandboxes").join(id.as_str())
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
        files.chain(loops).chain(cgroups).chain(launchers(client)).collect()
    };
    let _ = eventually("the clean-up", async || Ok(look().is_empty())).await;
    look()
}

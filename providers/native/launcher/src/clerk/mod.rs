//! The launcher as a clerk: it works on stored files as the root of a sandbox would.
//!
//! Only there do their owners have the right numbers, and a fault in handling a hostile archive or
//! tree has no more rights than a workload.

mod changes;
mod output;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use pinfold_core::{Context, Result};
use pinfold_layer::{Stack, remove};
use pinfold_native_plan::layout::{FILES, SETTLED};
use pinfold_native_plan::{Errand, Ids, Pair, Tag, Task};
use pinfold_tree::BUFFER;
use pinfold_wire::{decode, encode};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{self, Resource, Rlimit};

use self::output::Output;
use crate::init::lockdown::become_root;
use crate::warden::ids::{Layout, Namespace};
use crate::warden::lodger;

pub(crate) fn run(errand: Errand, host: &UnixStream) -> i32 {
    let _ = rustix::thread::set_name(c"pinfold-clerk");
    // A walk holds a descriptor for each layer at each depth.
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    let _ = process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let mut output = Output::new(host);
    let result = perform(errand, host, &mut output);
    output.finish(&result).map_or(1, |()| 0)
}

fn perform(
    Errand { home, ids, task }: Errand,
    host: &UnixStream,
    output: &mut Output<'_>,
) -> Result<()> {
    std::env::set_current_dir(&home)
        .with_context(|| format!("cannot enter `{}`", home.display()))?;
    let ids = lodger::borrow(&ids).unwrap_or(ids);
    let cannot = |verb: &str, path: &Path| format!("cannot {verb} `{}`", home.join(path).display());
    let answer = match task {
        Task::Unpack { layer, place, archive } => {
            let mut archive: Box<dyn BufRead> = match archive {
                Some(path) => {
                    let file = File::open(&path).with_context(|| cannot("read", &path))?;
                    Box::new(BufReader::with_capacity(BUFFER, file))
                }
                None => Box::new(BufReader::with_capacity(BUFFER, host)),
            };
            let root = open_layer(&layer)?;
            enter(&ids, place)?;
            confine(&ids, host)?;
            encode(&pinfold_layer::unpack(&mut archive, root)?)
        }
        Task::Mend { layer, place, base } => {
            let mut loose = Vec::new();
            { host }.read_to_end(&mut loose).context("cannot read the order")?;
            let (root, base) = (open_layer(&layer)?, Stack::new(open_layers(&base)?));
            enter(&ids, place)?;
            confine(&ids, host)?;
            return pinfold_layer::mend(root, &base, decode(&loose)?);
        }
        Task::Settle(layers, marker) => return settle(&layers, &marker).context("cannot sync"),
        Task::Remove(path) => {
            own_all(&ids)?;
            let removed =
                File::open(".").and_then(|home| remove::entry(home.as_fd(), path.as_ref()));
            return removed.with_context(|| cannot("remove", &path));
        }
        Task::Measure(path) => {
            own_all(&ids)?;
            let size = File::open(&path).and_then(|dir| Stack::new([dir.into()]).disk_usage());
            encode(&size.with_context(|| cannot("measure", &path))?)
        }
        Task::Pack(mut subject, part) => {
            subject.plan.site.ids = ids;
            return changes::pack(&subject, &part, host, output);
        }
        Task::Diff(mut subject, under, contents) => {
            subject.plan.site.ids = ids;
            return changes::diff(&subject, &under, contents, host, output);
        }
    };
    output.send(Tag::Data, &answer).context("cannot answer")
}

fn open_layer(layer: &Path) -> Result<OwnedFd> {
    File::open(layer.join(FILES)).map(Into::into).context("cannot open an unpacked layer")
}

fn open_layers(layers: &[PathBuf]) -> Result<Vec<OwnedFd>> {
    layers.iter().map(|layer| open_layer(layer)).collect()
}

fn enter(ids: &Ids, place: Pair) -> Result<()> {
    Namespace::scratch(ids, Layout::CallerAt(place))?.enter()
}

/// Gains the right to read and remove the files of all the sandboxes' users.
fn own_all(ids: &Ids) -> Result<()> {
    if matches!(ids, Ids::Root) { Ok(()) } else { enter(ids, (0, 0)) }
}

/// Stops being the host's root, and ends with the client from now on.
fn confine(ids: &Ids, host: &UnixStream) -> Result<()> {
    let confine = || -> io::Result<()> {
        become_root(ids)?;
        let host = host.try_clone()?;
        std::thread::Builder::new().spawn(move || {
            let _ = rustix::io::retry_on_intr(|| {
                poll(&mut [PollFd::new(&host, PollFlags::empty())], None)
            });
            pinfold_guest::sys::exit(1)
        })?;
        Ok(())
    };
    confine().context("cannot take the sandbox's user id")
}

fn settle(layers: &[PathBuf], marker: &str) -> io::Result<()> {
    // Opened first, or one that was unpacked again meanwhile would be marked too.
    let layers: Vec<File> = layers.iter().flat_map(File::open).collect();
    layers.iter().take(1).try_for_each(rustix::fs::syncfs)?;
    for layer in &layers {
        let _ = rustix::fs::renameat(layer, marker, layer, SETTLED);
    }
    Ok(())
}

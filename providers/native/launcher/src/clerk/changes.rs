//! Reading a sandbox's changes straight from its writable layers.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use pinfold_core::{Contents, Context, Error, MountMode, Part, Result};
use pinfold_layer::{RUNTIME_PATHS, Stack, View};
use pinfold_native_plan::{Base, Ids, Plan, Subject};
use rustix::fs::{Mode, OFlags};

use super::output::Output;
use super::{confine, open_layers};
use crate::init::mounts::open_source;
use crate::warden::ids::{self, Layout, Namespace};
use crate::warden::sources::Lender;
use crate::warden::{disk, scaffold, site};

const FAILURE: &str = "cannot open the sandbox's layers";

pub(super) fn pack(
    subject: &Subject,
    part: &Part,
    host: &UnixStream,
    output: &mut Output<'_>,
) -> Result<()> {
    let plan = &subject.plan;
    let (overlay, absorb) = match part {
        Part::Root { absorb } => (None, Some(*absorb)),
        Part::Mount(guest) => {
            let missing = || Error::invalid(format!("`{}` is not a `cow` mount", guest.display()));
            (
                Some(
                    cows(plan)
                        .find(|index| plan.mounts[*index].guest == *guest)
                        .ok_or_else(missing)?,
                ),
                None,
            )
        }
    };
    let (views, _locks) = open(subject, &[overlay], absorb, host)?;
    let mut output = output.archive();
    views.iter().try_for_each(|view| pinfold_layer::pack(view, &mut output))
}

pub(super) fn diff(
    subject: &Subject,
    under: &Path,
    contents: Contents,
    host: &UnixStream,
    output: &mut Output<'_>,
) -> Result<()> {
    let plan = &subject.plan;
    let mut overlays: Vec<_> = [None].into_iter().chain(cows(plan).map(Some)).collect();
    // Mounts are in order, so the last that holds the path is the one that shows there.
    let holder = plan.mounts.iter().rposition(|mount| under.starts_with(&mount.guest));
    overlays.retain(|overlay| *overlay == holder || top(plan, *overlay).starts_with(under));
    let (views, _locks) = open(subject, &overlays, None, host)?;
    overlays.into_iter().zip(views).try_for_each(|(overlay, mut view)| {
        let top = top(plan, overlay);
        view.skip
            .extend(plan.mounts.iter().flat_map(|it| it.guest.strip_prefix(top)).map(Into::into));
        pinfold_layer::diff(&view, top, under, contents, output)
    })
}

fn cows(plan: &Plan) -> impl Iterator<Item = usize> {
    (0..plan.mounts.len()).filter(|index| plan.mounts[*index].mode == MountMode::CopyOnWrite)
}

/// Where an overlay shows: the root's, or that of the mount with this index.
fn top(plan: &Plan, overlay: Option<usize>) -> &Path {
    overlay.map_or(Path::new("/"), |index| &plan.mounts[index].guest)
}

/// The host directory under an overlay.
fn source(plan: &Plan, overlay: Option<usize>) -> Option<&Path> {
    overlay.map_or(plan.rootfs(), |index| Some(&plan.mounts[index].host))
}

/// Opens overlays, and then gives up the host. Returns them, and the locks to keep meanwhile.
///
/// With `absorb`, that many of the image's layers count as changes, and so does a root directory.
fn open(
    Subject { plan, warden }: &Subject,
    overlays: &[Option<usize>],
    absorb: Option<usize>,
    host: &UnixStream,
) -> Result<(Vec<View>, scaffold::Scaffold)> {
    let user = ids::sandbox_user(plan)?;
    let namespace = Namespace::scratch(&plan.site.ids, Layout::CallerAt(plan.callers_place(user)))?;
    let scaffold = scaffold::obtain(plan)?;
    let store = open_store(plan, *warden)?;
    let mut lender = Lender::new(plan, &namespace, user);
    let mut sources = Vec::new();
    for overlay in overlays {
        sources.push(match (source(plan, *overlay), &plan.site.ids, overlay) {
            (None, ..) => None,
            (_, Ids::Root, Some(index)) => Some(lender.mount(&plan.mounts[*index])?),
            (Some(rootfs), Ids::Root, None) => Some(lender.rootfs(rootfs)?),
            (Some(path), ..) => Some(
                open_source(path).with_context(|| format!("cannot read `{}`", path.display()))?,
            ),
        });
    }
    namespace.enter()?;

    let open = |dir: &dyn AsFd, path: &Path| {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        rustix::fs::openat(dir.as_fd(), path, flags, Mode::empty()).context(FAILURE)
    };
    let mut views = Vec::new();
    for (overlay, source) in overlays.iter().zip(sources) {
        let [upper, _] = site::layer_names(*overlay);
        let (mut changes, mut base) = (vec![open(&store, upper.as_ref())?], Vec::new());
        match (overlay, absorb, &plan.base) {
            (Some(_), ..) => base.extend(source),
            (None, Some(_), Base::Directory(_)) => changes.extend(source),
            (None, ..) => {
                let mut layers = open_layers(plan.layers())?;
                changes.extend(layers.drain(..absorb.unwrap_or(0).min(layers.len())));
                base.push(open(&rustix::fs::CWD, &scaffold.top)?);
                base.extend(layers.into_iter().chain(source));
                base.extend(
                    scaffold.bottom.as_ref().map(|it| open(&rustix::fs::CWD, it)).transpose()?,
                );
            }
        }
        views.push(View {
            changes: Stack::new(changes),
            base: Stack::new(base),
            skip: covered(plan, *overlay),
        });
    }
    confine(&plan.site.ids, host)?;
    Ok((views, scaffold))
}

/// The paths in an overlay that are pinfold's own.
fn covered(plan: &Plan, overlay: Option<usize>) -> Vec<PathBuf> {
    let state = plan.site.state().filter_map(|dir| dir.strip_prefix(source(plan, overlay)?).ok());
    let runtime = RUNTIME_PATHS.into_iter().filter(|_| overlay.is_none()).map(Path::new);
    state.chain(runtime).map(Into::into).collect()
}

/// The directory that holds the writable layers.
fn open_store(plan: &Plan, warden: Option<i32>) -> Result<OwnedFd> {
    let dir = File::open(site::path(&plan.site)).context(FAILURE)?;
    match (&plan.disk, warden) {
        (None, _) => Ok(dir.into()),
        (Some(_), None) => disk::mount(dir.as_fd(), None),
        // The disk is mounted nowhere, so the only way in is the warden's descriptor.
        (Some(_), Some(warden)) => {
            let find = || -> io::Result<File> {
                let [upper, _] = site::layer_names(None);
                let mut fds =
                    fs::read_dir(format!("/proc/{warden}/fd"))?.flatten().map(|fd| fd.path());
                File::open(fds.find(|fd| fd.join(&upper).is_dir()).ok_or(io::ErrorKind::NotFound)?)
            };
            find().map(Into::into).context(FAILURE)
        }
    }
}

//! Who the sandbox's users are on the host.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use pinfold_core::{Account, Context, Error, ErrorKind, Result};
use pinfold_guest::sys as guest_sys;
use pinfold_native_plan::{
    Base, ID_COUNT, IdRange, Ids, Pair, Plan, ROOT_BASE, host_account_file, mappable,
};
use rustix::fs::{Mode, OFlags};
use rustix::process::{self, Pid, Uid, WaitOptions};
use rustix::thread::{self, CapabilitiesSecureBits, LinkNameSpaceType};

use crate::init::mounts::resolve;
use crate::sys;

/// One line of an id map: the first id inside, the first id outside, and how many.
type Extent = [u32; 3];

/// The ids of the sandbox's user, inside.
pub(crate) fn sandbox_user(plan: &Plan) -> Result<Pair> {
    let account = match (&plan.base, plan.user.as_deref()) {
        (Base::Image { user, .. }, _) => return Ok(*user),
        (_, None) => return Ok((0, 0)),
        (Base::Host, user) => Account::resolve(user, |path| Ok(host_account_file(path).as_bytes())),
        (Base::Directory(rootfs), user) => Account::resolve(user, |path| {
            let root = rustix::fs::open(rootfs, OFlags::PATH, Mode::empty())?;
            let found = File::from(resolve(root, path.as_ref())?);
            // Merely opening a device can do harm.
            match found.metadata()?.is_file() {
                true => File::open(format!("/proc/self/fd/{}", found.as_raw_fd())),
                false => Err(io::ErrorKind::InvalidInput.into()),
            }
        }),
    };
    mappable(&account?)
}

/// Forks into a new user namespace, and any others in `namespaces`.
pub(super) fn fork(
    ids: &Ids,
    namespaces: i32,
    cgroup: Option<BorrowedFd<'_>>,
) -> Result<Option<Pid>> {
    let fork = || -> io::Result<Option<Pid>> {
        if !matches!(ids, Ids::Root) {
            return guest_sys::fork(namespaces, cgroup, 0);
        }
        // The kernel charges a namespace's inotify instances, queued signals and the like to the
        // user who made it. An id of its own keeps a sandbox from using up root's.
        let maker = ROOT_BASE + ID_COUNT + std::process::id();
        thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
        thread::set_thread_res_uid(None, Uid::from_raw(maker), None)?;
        sys::set_filesystem_uid(0);
        let forked = guest_sys::fork(namespaces, cgroup, 0);
        if !matches!(forked, Ok(None)) {
            thread::set_thread_res_uid(None, Uid::ROOT, None)?;
        }
        forked
    };
    fork()
        .context("cannot create a user namespace")
        .map_err(|error| error.with_kind(ErrorKind::Unavailable))
}

/// A map that is being written.
pub(super) struct Mapping {
    pid: Pid,
    helpers: Vec<Child>,
}

/// Where ids go inside a namespace.
#[derive(Clone, Copy)]
pub(crate) enum Layout {
    /// The caller gets these ids, with the others around it. For root, which is never mapped, this
    /// is where the first id of its range goes.
    CallerAt(Pair),
    /// An ordinary user's ids keep their numbers.
    Unchanged,
    /// Root's range keeps its numbers, but its first ids and these change places.
    Swapped(Pair),
}

/// Starts to map the ids of `pid`'s namespace.
pub(super) fn map(pid: Pid, ids: &Ids, layout: Layout) -> Result<Mapping> {
    let place =
        if let Layout::CallerAt(place) | Layout::Swapped(place) = layout { place } else { (0, 0) };
    let maps = [
        ("uid_map", place.0, process::geteuid().as_raw()),
        ("gid_map", place.1, process::getegid().as_raw()),
    ];
    let write = |file: &str, text: &str| {
        let written = fs::write(format!("/proc/{}/{file}", pid.as_raw_pid()), text);
        written
            .context("cannot map the sandbox's user ids")
            .map_err(|error| error.with_kind(ErrorKind::Unavailable))
    };
    let mut helpers = Vec::new();
    if matches!(ids, Ids::Single) {
        write("setgroups", "deny")?;
    }
    for (index, (file, place, own)) in maps.into_iter().enumerate() {
        let mut extents = match ids {
            Ids::Root => swapped(place),
            Ids::Single => vec![[place, own, 1]],
            Ids::Subordinate(ranges) => around(&ranges[index], place, own),
        };
        for [inside, outside, _] in &mut extents {
            match layout {
                Layout::CallerAt(_) => {}
                Layout::Unchanged => *inside = *outside,
                Layout::Swapped(_) => *inside += ROOT_BASE,
            }
        }
        if let Ids::Subordinate(ranges) = ids
            && let Some(helper) = &ranges[index].helper
        {
            helpers.push(start_helper(helper, pid, extents)?);
            continue;
        }
        write(
            file,
            &extents
                .iter()
                .map(|[inside, outside, count]| format!("{inside} {outside} {count}\n"))
                .collect::<String>(),
        )?;
    }
    Ok(Mapping { pid, helpers })
}

/// Root's range, with the ids 0 and `other` changing places.
fn swapped(other: u32) -> Vec<Extent> {
    let rest = [other + 1, ROOT_BASE + other + 1, ID_COUNT - other - 1];
    let extents = match other {
        0 => vec![[0, ROOT_BASE, ID_COUNT]],
        _ => vec![
            [0, ROOT_BASE + other, 1],
            [1, ROOT_BASE + 1, other - 1],
            [other, ROOT_BASE, 1],
            rest,
        ],
    };
    extents.into_iter().filter(|[.., count]| *count > 0).collect()
}

/// The caller's own id at `place`, and its subordinate ids in order around it.
fn around(range: &IdRange, place: u32, own: u32) -> Vec<Extent> {
    let count = range.count.min(ID_COUNT - 1);
    let below = count.min(place);
    let extents =
        [[0, range.start, below], [place, own, 1], [place + 1, range.start + below, count - below]];
    extents.into_iter().filter(|[.., count]| *count > 0).collect()
}

fn start_helper(program: &Path, pid: Pid, extents: Vec<Extent>) -> Result<Child> {
    let mut helper = Command::new(program);
    helper.arg(pid.as_raw_pid().to_string()).stderr(Stdio::piped());
    helper.args(extents.into_iter().flatten().map(|number| number.to_string()));
    helper.spawn().with_context(|| format!("cannot run `{}`", program.display()))
}

impl Mapping {
    pub(super) fn finish(self) -> Result<Namespace> {
        for helper in self.helpers {
            let output = helper.wait_with_output().context("cannot wait for newuidmap")?;
            if !output.status.success() {
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    "cannot map the sandbox's user ids",
                )
                .with_cause(String::from_utf8_lossy(&output.stderr).trim())
                .with_hint("check this user's lines in /etc/subuid and /etc/subgid"));
            }
        }
        Namespace::of(self.pid).context("the sandbox died as it started")
    }
}

/// A user namespace whose ids are mapped.
pub(crate) struct Namespace(OwnedFd);

impl Namespace {
    pub(super) fn of(pid: Pid) -> io::Result<Self> {
        File::open(format!("/proc/{}/ns/user", pid.as_raw_pid())).map(|file| Self(file.into()))
    }

    /// One that no process lives in, mapped as by [`map`].
    pub(crate) fn scratch(ids: &Ids, layout: Layout) -> Result<Self> {
        let (ours, mut theirs) = UnixStream::pair().context("cannot make a socket")?;
        let Some(pid) = fork(ids, libc::CLONE_NEWUSER, None)? else {
            let _ = guest_sys::close_all_but(&mut [theirs.as_raw_fd()])
                .and_then(|()| theirs.read(&mut [0]));
            guest_sys::exit(0);
        };
        let namespace = map(pid, ids, layout).and_then(Mapping::finish);
        drop(ours);
        let _ = process::waitpid(Some(pid), WaitOptions::empty());
        namespace
    }

    /// Gains every capability over the sandbox's files.
    pub(crate) fn enter(&self) -> Result<()> {
        let entered =
            thread::move_into_link_name_space(self.as_fd(), Some(LinkNameSpaceType::User));
        entered.context("cannot enter the sandbox's user namespace")
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outside(extents: &[Extent]) -> Vec<u32> {
        let mut pairs: Vec<_> = extents
            .iter()
            .flat_map(|[i, o, count]| (0..*count).map(move |n| (i + n, o + n)))
            .collect();
        pairs.sort_unstable();
        assert!(pairs.iter().map(|(inside, _)| *inside).eq(0..ID_COUNT), "every id is mapped once");
        pairs.into_iter().map(|(_, outside)| outside).collect()
    }

    #[test]
    fn wherever_the_caller_goes_the_same_host_ids_are_used() {
        let range = IdRange { start: 100_000, count: 65_536, helper: None };
        for place in [0, 1, 1234, 65_535] {
            let mut ids = outside(&around(&range, place, 1000));
            assert_eq!(ids.remove(place as usize), 1000);
            assert!(ids.into_iter().eq(100_000..165_535));

            let mut ids = outside(&swapped(place));
            ids.swap(0, place as usize);
            assert!(ids.into_iter().eq(ROOT_BASE..ROOT_BASE + ID_COUNT));
        }
    }
}

//! What one test's sandboxes occupy on the host, told apart from every other test's.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::inotify;
use rustix::process::{
    Flock, FlockType, Pid, Resource, Rlimit, Signal, fcntl_getlk, kill_process, setrlimit,
};

use crate::bed::{Bed, eventually};

pub(crate) const WARDEN: &str = "pinfold-warden";
pub(crate) const GUEST: &str = "pinfold-guest";
pub(crate) const KEEPER: &str = "pinfold-keeper";
pub(crate) const LODGER: &str = "pinfold-ids";

pub(crate) struct Traces {
    /// The native provider's directory.
    pub(crate) home: PathBuf,
    /// A value for a limit that nothing uses. Unlike a variable or a descriptor, every descendant
    /// keeps it, and anyone can read it.
    mark: u64,
    /// Tells us each sandbox's id, however short its life. Cgroups are named after those.
    creations: OwnedFd,
    ids: RefCell<BTreeSet<String>>,
}

fn entries(dir: impl AsRef<Path>) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(dir).into_iter().flatten().flatten()
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

impl Traces {
    pub(crate) fn new(home: PathBuf) -> Self {
        let flags = inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK;
        let (mark, creations) = (fastrand::u64(1 << 50..1 << 60), inotify::init(flags).unwrap());
        Self { home, mark, creations, ids: RefCell::default() }
    }

    pub(crate) fn watch(&self) {
        let sandboxes = self.home.join("sandboxes");
        inotify::add_watch(&self.creations, sandboxes, inotify::WatchFlags::CREATE).unwrap();
    }

    #[allow(unsafe_code)]
    pub(crate) fn mark(&self, command: &mut Command) {
        let limit = Rlimit { current: Some(self.mark), maximum: Some(self.mark) };
        // SAFETY: the closure makes one system call, and allocates nothing.
        unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Rttime, limit)?)) };
    }

    /// The live processes that descend from this test, with their names.
    fn processes(&self) -> Vec<(Pid, String)> {
        let mark = self.mark.to_string();
        let ours = |entry: fs::DirEntry| {
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
            read(entry.path().join("limits")).contains(&mark).then_some(())?;
            let stat = read(entry.path().join("stat"));
            let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
            (!rest.starts_with(['Z', 'X'])).then(|| (pid, name.into()))
        };
        entries("/proc").filter_map(ours).collect()
    }

    pub(crate) fn pids(&self, name: &str) -> Vec<Pid> {
        let named = self.processes().into_iter().filter(|(_, found)| found == name);
        named.map(|(pid, _)| pid).collect()
    }

    /// Signals our processes of this name, and says whether there were any.
    pub(crate) fn signal(&self, name: &str, signal: Signal) -> bool {
        self.pids(name).into_iter().filter(|pid| kill_process(*pid, signal).is_ok()).count() > 0
    }

    pub(crate) fn has_process(&self, name: &str) -> bool {
        !self.pids(name).is_empty()
    }

    /// The lodger of subordinate ids, and the file that it has locked.
    pub(crate) fn lodger(&self) -> Option<(Pid, File)> {
        entries(self.home.join("cache")).find_map(|entry| {
            entry.file_name().to_str()?.starts_with("ids-").then_some(())?;
            let post = File::open(entry.path()).ok()?;
            let pid = fcntl_getlk(&post, &Flock::from(FlockType::WriteLock)).ok()??.pid?;
            self.processes().contains(&(pid, LODGER.into())).then_some((pid, post))
        })
    }

    /// Says whether there were any.
    pub(crate) fn kill_all(&self) -> bool {
        let pids = self.processes().into_iter().map(|(pid, _)| pid);
        pids.filter(|pid| kill_process(*pid, Signal::KILL).is_ok()).count() > 0
    }

    fn cgroups(&self) -> Vec<PathBuf> {
        let (mut ids, mut buffer) = (self.ids.borrow_mut(), [MaybeUninit::uninit(); 4096]);
        let mut events = inotify::Reader::new(&self.creations, &mut buffer);
        while let Ok(event) = events.next() {
            ids.extend(event.file_name().map(|id| format!("pinfold-{}-", id.to_string_lossy())));
        }
        let (mut pending, mut found) = (vec![PathBuf::from("/sys/fs/cgroup")], Vec::new());
        while let Some(dir) = pending.pop() {
            for entry in entries(dir).filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir())) {
                let name = entry.file_name().to_string_lossy().into_owned();
                let ours = ids.iter().any(|prefix| name.starts_with(prefix));
                if ours { &mut found } else { &mut pending }.push(entry.path());
            }
        }
        found
    }

    /// Every process, cgroup, mount, loop device, directory and name. The one lodger is a cache.
    fn list(&self) -> Vec<String> {
        let lodger = self.lodger().map(|(pid, _)| pid);
        let processes = self.processes().into_iter().filter(|(pid, _)| Some(*pid) != lodger);
        let processes = processes.map(|(pid, name)| format!("{name} {pid:?}"));
        let files = ["sandboxes", "names"].into_iter().flat_map(|dir| entries(self.home.join(dir)));
        let paths = files.map(|entry| entry.path()).chain(self.cgroups());
        let loops = entries("/sys/block").map(|it| read(it.path().join("loop/backing_file")));
        let mounts = loops.fold(read("/proc/self/mountinfo"), |all, line| all + &line);
        let home = self.home.to_str().unwrap();
        let mounts = mounts.lines().filter(|line| line.contains(home)).map(String::from);
        processes.chain(paths.map(|path| path.display().to_string())).chain(mounts).collect()
    }

    /// Waits, because a warden cleans up after its caller has returned.
    #[track_caller]
    pub(crate) fn assert_none(&self) {
        assert!(eventually(|| self.list().is_empty()), "left behind: {:#?}", self.list());
    }
}

#[test]
fn the_traces_of_a_live_sandbox_are_seen() {
    let bed = Bed::with_box();
    bed.ok("exec box --detach -- sleep 1000");
    let traces = bed.traces.list().join("\n");
    for trace in [WARDEN, GUEST, "sleep", "/sandboxes/", "/names/box"] {
        assert!(traces.contains(trace), "no {trace} in {traces}");
    }
    assert_eq!(traces.contains("/sys/fs/cgroup/"), bed.has_cgroups(), "{traces}");
}

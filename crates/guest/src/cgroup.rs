//! The workload's cgroup, through descriptors that the launcher opened.
//!
//! The guest stays outside it, so the workload cannot take the guest's memory, processes or CPU.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use crate::procs::field;
use crate::sys;

/// The workload's cgroup.
pub struct Cgroup {
    /// How a new process gets in.
    pub entry: CgroupEntry,
    /// Whether each command gets a cgroup namespace that is rooted there.
    pub is_root: bool,
    /// The file that counts `oom_kill`s. Without it, the watchdog holds the limit on memory.
    pub oom_events: Option<File>,
    /// How it is frozen. Without a freezer, its processes are stopped with a signal.
    pub freezer: Option<Freezer>,
}

/// The two ways into a cgroup that take no system-wide lock, which would cost milliseconds.
pub enum CgroupEntry {
    /// v1: the `tasks` file of each controller, to which a thread writes itself.
    Tasks(Vec<OwnedFd>),
    /// v2: the directory, into which a process is born.
    Directory(OwnedFd),
}

/// The files that freeze a cgroup.
pub enum Freezer {
    /// `freezer.state`.
    V1(File),
    /// Its two files under v2.
    V2 {
        /// `cgroup.freeze`.
        control: File,
        /// `cgroup.events`.
        events: File,
    },
}

fn inspect<T>(file: &File, parse: impl FnOnce(&str) -> T) -> io::Result<T> {
    let mut buffer = [0; 256];
    let len = file.read_at(&mut buffer, 0)?;
    Ok(parse(&String::from_utf8_lossy(&buffer[..len])))
}

impl Cgroup {
    pub(crate) fn birthplace(&self) -> Option<BorrowedFd<'_>> {
        match &self.entry {
            CgroupEntry::Directory(dir) => Some(dir.as_fd()),
            CgroupEntry::Tasks(_) => None,
        }
    }

    /// Completes the move of a newly forked child.
    pub(crate) fn enter(&self, key: u64) -> io::Result<()> {
        if let CgroupEntry::Tasks(files) = &self.entry {
            files.iter().try_for_each(|tasks| rustix::io::write(tasks, b"0").map(drop))?;
        }
        if self.is_root { sys::enter_cgroup_namespace(key) } else { Ok(()) }
    }

    pub(crate) fn oom_kills(&self) -> Option<u64> {
        Some(inspect(self.oom_events.as_ref()?, |text| field(text, "oom_kill ")).unwrap_or(0))
    }
}

impl Freezer {
    pub(crate) fn set(&self, frozen: bool) -> io::Result<()> {
        let (file, word) = match self {
            Self::V1(state) => (state, if frozen { "FROZEN" } else { "THAWED" }),
            Self::V2 { control, .. } => (control, if frozen { "1" } else { "0" }),
        };
        file.write_all_at(word.as_bytes(), 0)
    }

    pub(crate) fn is_frozen(&self) -> io::Result<bool> {
        match self {
            Self::V1(state) => inspect(state, |text| text.starts_with("FROZEN")),
            Self::V2 { events, .. } => inspect(events, |text| field(text, "frozen ") == 1),
        }
    }
}

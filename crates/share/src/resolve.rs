//! From a node to the host's file, and back.
//!
//! Every path is resolved anew from the root and never through a symbolic link, so nothing that
//! the machine or the host does to the tree leads out of it.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{self, AtFlags, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::abi::ROOT;
use crate::host::{self, Stat};
use crate::nodes::{Link, Node};
use crate::{Result, Share};

const MAX_DEPTH: usize = 4096;
/// How long a path may be before another name would take it past `PATH_MAX`.
const STRIDE: usize = 3800;

/// A node's file, which need not be open for reading.
pub(crate) struct Found {
    pub(crate) file: Arc<OwnedFd>,
    pub(crate) stat: Stat,
}

pub(crate) fn beneath(dir: impl AsFd, path: &[u8]) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let rules = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_MAGICLINKS;
    fs::openat2(dir, path, flags, Mode::empty(), rules)
}

impl Share {
    /// Gives `ESTALE` for a file that is gone, upon which the kernel looks its path up again.
    pub(crate) fn find(&mut self, id: u64) -> Result<Found> {
        let node = self.nodes.get(id)?;
        let found = match node.file.as_ref().or((id == ROOT).then_some(&self.root)) {
            Some(file) => Found { stat: Stat::of(file)?, file: file.clone() },
            None => self.find_by_name(node)?,
        };
        self.observe(id, &found.stat);
        Ok(found)
    }

    pub(crate) fn find_directory(&mut self, id: u64) -> Result<Found> {
        if self.nodes.get(id)?.kind().is_dir() { self.find(id) } else { Err(Errno::NOTDIR) }
    }

    pub(crate) fn find_by_name(&self, node: &Node) -> Result<Found> {
        for link in &node.links {
            let file = match self.follow(link) {
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::STALE) => continue,
                file => file?,
            };
            let stat = Stat::of(&file)?;
            if self.is_same(node, &stat) {
                return Ok(Found { file: Arc::new(file), stat });
            }
        }
        Err(Errno::STALE)
    }

    fn follow<'a>(&'a self, mut link: &'a Link) -> Result<OwnedFd> {
        let mut names = vec![&link.name];
        while link.parent != ROOT {
            if names.len() == MAX_DEPTH {
                return Err(Errno::NAMETOOLONG);
            }
            link = self.nodes.get(link.parent)?.links.first().ok_or(Errno::STALE)?;
            names.push(&link.name);
        }
        let (mut reached, mut path) = (None, Vec::new());
        while let Some(name) = names.pop() {
            path.extend_from_slice(name);
            if names.is_empty() || path.len() > STRIDE {
                reached = Some(beneath(reached.as_ref().unwrap_or(&*self.root), &path)?);
                path.clear();
            } else {
                path.push(b'/');
            }
        }
        reached.ok_or(Errno::STALE)
    }

    /// Whether what has one of a node's names is still that node.
    fn is_same(&self, node: &Node, stat: &Stat) -> bool {
        // An overlay changes inode numbers as it pleases, so they count only where they must.
        let is_replaced = match node.key {
            Some(key) => self.policy.shared && !stat.kind().is_dir() && key != stat.key(),
            // The kernel caches a link's target for as long as the node lasts.
            None => stat.kind().is_symlink() && !node.seen.matches(stat),
        };
        node.kind() == stat.kind() && !is_replaced
    }

    /// The node for a directory entry, with one more lookup to its account.
    pub(crate) fn meet(&mut self, link: Link, stat: &Stat) -> Result<u64> {
        let fits = |id: &u64| self.nodes.get(*id).is_ok_and(|node| self.is_same(node, stat));
        let id = match self.nodes.at(&link).filter(fits) {
            Some(id) => id,
            None => {
                self.nodes.check_room()?;
                let id = self.namesake(stat).unwrap_or_else(|| self.nodes.add(stat));
                self.give_name(id, link);
                id
            }
        };
        self.observe(id, stat);
        self.nodes.get_mut(id)?.lookups += 1;
        Ok(id)
    }

    pub(crate) fn give_name(&mut self, id: u64, link: Link) {
        let former = self.nodes.detach(&link);
        self.nodes.attach(id, link);
        if let Some(former) = former {
            self.nodes.tidy(former);
        }
    }

    /// The node that this file has under another name.
    fn namesake(&mut self, stat: &Stat) -> Option<u64> {
        if stat.is_hard_linked() {
            self.settle_hard_links();
        }
        let id = self.nodes.with_key(stat.key())?;
        let node = self.nodes.get(id).ok()?;
        // Unless the node holds on to its file, the host may have used the number again.
        let is_same = node.kind() == stat.kind()
            && (node.file.is_some() || stat.is_hard_linked() && self.find_by_name(node).is_ok());
        is_same.then_some(id)
    }

    /// Catches up with a file that was just changed, and so perhaps copied up by an overlay.
    pub(crate) fn changed(&mut self, id: u64, file: impl AsFd) -> Result<Stat> {
        let node = self.nodes.get(id)?;
        let mut stat = Stat::of(&file)?;
        if node.links.len() > 1 && !self.policy.shared && host::is_on_overlay(&file) {
            // A copy-up takes only one name along, and the kernel does not say which it meant.
            if node.key != Some(stat.key()) || (stat.0.stx_nlink as usize) < node.links.len() {
                for link in node.links.clone() {
                    self.rejoin(&link, &file, &stat)?;
                }
                stat = Stat::of(&file)?;
            }
        }
        self.observe(id, &stat);
        Ok(stat)
    }

    fn rejoin(&mut self, link: &Link, file: impl AsFd, stat: &Stat) -> Result<()> {
        const STAGED: &str = ".pinfold-link";
        let dir = self.find_directory(link.parent)?.file;
        if Stat::at(&dir, &link.name).is_ok_and(|other| other.key() != stat.key()) {
            fs::linkat(fs::CWD, host::path_of(&file), &dir, STAGED, AtFlags::SYMLINK_FOLLOW)?;
            let outcome = fs::renameat(&dir, STAGED, &dir, &*link.name);
            // It stays if the rename failed, or if both names were one file after all.
            let _ = fs::unlinkat(&dir, STAGED, AtFlags::empty());
            outcome?;
        }
        Ok(())
    }
}

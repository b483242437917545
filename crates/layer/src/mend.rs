//! The part of unpacking that needs the layers below. It comes last, so that all the layers of an
//! image can be unpacked at once.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use pinfold_core::{Context, Result};
use pinfold_tree::read_buffered;
use pinfold_tree::tar::{Kind, Member};
use serde::{Deserialize, Serialize};

use crate::extent::too_much;
use crate::pack::describe;
use crate::stack::Found;
use crate::unpack::attributes::set_attributes;
use crate::unpack::{Unpacker, hide};
use crate::{Stack, cannot};

/// How many bytes of paths may wait in memory.
const MAX_LOOSE: usize = 64 << 20;

/// What a layer leaves to those below it.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct LooseEnds {
    /// Directories that it writes into but does not describe. They keep the attributes that they had.
    pub(crate) implied: BTreeSet<OsString>,
    /// Hard links to files that it does not hold, and those files.
    links: Vec<(OsString, OsString)>,
    /// Whether it hides all of them.
    pub(crate) hides_all: bool,
    bytes: usize,
}

impl LooseEnds {
    /// Whether there is nothing to mend.
    pub fn is_empty(&self) -> bool {
        self.implied.is_empty() && self.links.is_empty() && !self.hides_all
    }

    fn note(&mut self, path: &Path) -> io::Result<OsString> {
        self.bytes += path.as_os_str().len();
        match self.bytes <= MAX_LOOSE {
            true => Ok(path.into()),
            false => Err(too_much("64 MiB of paths that lean on lower layers").into()),
        }
    }

    pub(crate) fn imply(&mut self, dir: &Path) -> io::Result<()> {
        self.note(dir).map(|dir| _ = self.implied.insert(dir))
    }

    pub(crate) fn link_later(&mut self, link: &Path, target: &Path) -> io::Result<()> {
        let pair = (self.note(link)?, self.note(target)?);
        self.links.push(pair);
        Ok(())
    }
}

/// Finishes the layer in `root`, which lies on `base`.
pub fn mend(root: OwnedFd, base: &Stack, mut loose: LooseEnds) -> Result<()> {
    let mut mender = Mender { unpacker: Unpacker::new(root, None), base, ours: BTreeSet::new() };
    for (link, target) in &loose.links {
        let (link, target) = (Path::new(link), Path::new(target));
        mender.link(link, target).with_context(|| {
            format!("cannot unpack `/{}`, a hard link to `/{}`", link.display(), target.display())
        })?;
    }
    loose.implied.append(&mut mender.unpacker.loose.implied);
    for dir in loose.implied.iter().map(Path::new) {
        mender.inherit(dir).with_context(cannot("unpack", dir))?;
    }
    let hide_all = || -> io::Result<()> {
        let root = mender.unpacker.open_dir(Path::new(""))?;
        base.names()?.iter().try_for_each(|name| hide(root.as_fd(), name))
    };
    loose.hides_all.then(hide_all).transpose().map(drop).context("cannot hide the lower layers")
}

struct Mender<'a> {
    unpacker: Unpacker,
    base: &'a Stack,
    /// The files that we have brought up from below.
    ours: BTreeSet<OsString>,
}

impl Mender<'_> {
    fn holds(&self, path: &Path) -> io::Result<bool> {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Ok(true) };
        let Ok(dir) = self.unpacker.open_dir(parent) else { return Ok(false) };
        Ok(Found::at(dir.as_fd(), name)?.is_some())
    }

    fn below(&self, path: &Path) -> io::Result<Option<(Member, Option<std::fs::File>)>> {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Ok(None) };
        let dir = self.base.descend(parent)?;
        Ok(dir.get(name)?.map(|found| describe(path, &found)).transpose()?.flatten())
    }

    /// A link cannot cross layers, so its target is copied up first, as overlayfs would.
    fn link(&mut self, link: &Path, target: &Path) -> io::Result<()> {
        // A later member took its name.
        if self.holds(link)? {
            return Ok(());
        }
        if !self.ours.contains(target.as_os_str()) {
            let below = self.below(target)?.filter(|(member, _)| member.kind != Kind::Directory);
            let (mut member, file) = below.ok_or(io::ErrorKind::NotFound)?;
            if self.holds(target)? {
                // A later member replaced the target, so only the link has the old file.
                member.path = link.into();
            }
            match (file, &member.kind) {
                (Some(file), Kind::File(size)) => {
                    self.unpacker.add(&member, &mut read_buffered(file, *size))?
                }
                _ => self.unpacker.add(&member, &mut io::empty())?,
            }
            self.ours.insert(member.path.into());
        }
        if self.ours.insert(link.into()) {
            self.unpacker
                .add(&Member::new(link, Kind::HardLink(target.into()), 0), &mut io::empty())?;
        }
        Ok(())
    }

    fn inherit(&self, dir: &Path) -> io::Result<()> {
        match (self.below(dir)?, self.unpacker.open_dir(dir)) {
            (Some((member, _)), Ok(dir)) if member.kind == Kind::Directory => {
                set_attributes(dir.as_fd(), &member)
            }
            _ => Ok(()),
        }
    }
}

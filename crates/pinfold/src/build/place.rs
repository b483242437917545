//! Turning the sources of a transfer into an archive that lands at its destination.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use pinfold_core::{Context, Error, Result};
use pinfold_dockerfile::{Chmod, Transfer};
use pinfold_tree::tar::{self, Kind, Member};

use super::inside::VIRTUAL;
use super::packed::decompress;
use super::sources::Role;
use super::tree::{Content, Resolved, Tree, joined, resolve};

/// More than any real account file.
const MAX_ACCOUNTS: u64 = 16 << 20;

pub(super) struct Placer<'a, W> {
    output: W,
    transfer: &'a Transfer,
    /// As it will be once what is written so far has landed.
    destination: Resolved,
    owner: Option<(u32, u32)>,
    /// Whether a source has become the destination.
    is_taken: bool,
}

impl<'a, W: Write> Placer<'a, W> {
    pub(super) fn new(target: &dyn Tree, transfer: &'a Transfer, output: W) -> Result<Self> {
        let destination = resolve(target, transfer.destination.as_ref())?;
        let owner = transfer.chown.as_ref().map(|chown| owner(target, chown)).transpose()?;
        let mut placer = Self { output, transfer, destination, owner, is_taken: false };
        if transfer.sources.is_empty() {
            placer.make_directory()?;
        }
        Ok(placer)
    }

    pub(super) fn take(
        &mut self,
        role: Role,
        mut member: Member,
        content: Content<'_>,
    ) -> Result<()> {
        if let Some(chmod) =
            self.transfer.chmod.as_ref().filter(|_| !matches!(member.kind, Kind::Symlink(_)))
        {
            member.mode = chmod.apply(member.mode, member.kind == Kind::Directory);
        }
        let written = &self.transfer.destination;
        if self.is_taken {
            return Err(Error::invalid(format!("several sources would all become `{written}`"))
                .with_hint("end the destination with `/`"));
        }
        if role == Role::Lone && !self.destination.is_directory && !written.ends_with('/') {
            self.make_missing(1)?;
            self.is_taken = true;
            return self.write(Member { path: self.destination.path.clone(), ..member }, content);
        }
        self.make_directory()?;
        match role {
            Role::Archive => self.unpack(&member.path, content),
            _ => self.write_under(member, content),
        }
    }

    pub(super) fn finish(mut self) -> Result<()> {
        tar::write_end(&mut self.output).context("cannot finish the copy")
    }

    fn make_directory(&mut self) -> Result<()> {
        if !self.destination.is_directory && self.destination.missing == 0 {
            let path = self.destination.path.display();
            return Err(Error::invalid(format!("`/{path}` is there, and is not a directory")));
        }
        self.destination.is_directory = true;
        self.make_missing(0)
    }

    /// Makes what is missing of the destination, apart from its last `spared` names.
    fn make_missing(&mut self, spared: usize) -> Result<()> {
        let missing =
            self.destination.path.ancestors().take(std::mem::take(&mut self.destination.missing));
        let missing: Vec<PathBuf> = missing.skip(spared).map(Into::into).collect();
        // Docker can make a directory 644 here, which nobody can enter.
        let mode = self.transfer.chmod.as_ref().and_then(Chmod::absolute);
        let mode = mode.filter(|mode| mode & 0o111 != 0).unwrap_or(0o755);
        missing.into_iter().rev().try_for_each(|path| {
            let modified = UNIX_EPOCH.elapsed().unwrap_or_default();
            self.write(
                Member { modified, ..Member::new(path, Kind::Directory, mode) },
                &mut io::empty(),
            )
        })
    }

    fn unpack(&mut self, name: &Path, content: Content<'_>) -> Result<()> {
        let failure = || format!("cannot unpack `{}`", name.display());
        let mut archive = tar::Reader::new(decompress(content).with_context(failure)?);
        while let Some(member) = archive.next_member()? {
            self.write_under(member, archive.content())?;
        }
        // A compressed stream is checked as it ends.
        io::copy(archive.content().get_mut(), &mut io::sink()).map(drop).with_context(failure)
    }

    fn write_under(&mut self, mut member: Member, content: Content<'_>) -> Result<()> {
        let under = |path: &Path| tar::confined(path).map(|it| joined(&self.destination.path, &it));
        member.path = under(&member.path)?;
        if let Kind::HardLink(first) = &mut member.kind {
            *first = under(first)?;
        }
        // The destination keeps its own mode and owner. An archive of a whole root has a `/proc`.
        let is_virtual = VIRTUAL.iter().any(|dir| member.path.starts_with(dir));
        let is_kept = member.path == self.destination.path && !self.transfer.with_root;
        match is_kept || is_virtual {
            true => Ok(()),
            false => self.write(member, content),
        }
    }

    fn write(&mut self, mut member: Member, content: Content<'_>) -> Result<()> {
        (member.uid, member.gid) = self.owner.unwrap_or((member.uid, member.gid));
        let size = if let Kind::File(size) = member.kind { size } else { 0 };
        let mut write = || {
            tar::write_header(&mut self.output, &member)?;
            match io::copy(content, &mut self.output)? == size {
                true => tar::write_padding(&mut self.output, size),
                false => Err(io::Error::other("its content ended early")),
            }
        };
        write().with_context(|| format!("cannot copy to `/{}`", member.path.display()))
    }
}

/// The ids for `USER[:GROUP]`. Unlike a `USER`, a number alone is the group's too.
fn owner(target: &dyn Tree, chown: &str) -> Result<(u32, u32)> {
    let ids = |name: &str, file: &str| -> Result<(u32, u32)> {
        if let Some(id) = name.parse().ok().or((name == "root").then_some(0)) {
            return Ok((id, id));
        }
        let (found, mut table) = (resolve(target, file.as_ref())?, Vec::new());
        if found.missing == 0 && !found.is_directory {
            target.read(&found.path, &|_| false, &mut |_, content| {
                let read = content.take(MAX_ACCOUNTS).read_to_end(&mut table);
                read.map(drop).with_context(|| format!("cannot read `{file}`"))
            })?;
        }
        let entry = String::from_utf8_lossy(&table).lines().find_map(|line| {
            let mut fields = line.strip_prefix(name)?.strip_prefix(':')?.split(':').skip(1);
            let id = fields.next()?.parse().ok()?;
            Some((id, fields.next().and_then(|gid| gid.parse().ok()).unwrap_or(id)))
        });
        entry.ok_or_else(|| {
            Error::invalid(format!("the image has no `{name}` in its {file}"))
                .with_hint("add it in an earlier step, or give a number")
        })
    };
    let (user, group) = chown.split_once(':').unwrap_or((chown, ""));
    let (uid, gid) = if user.is_empty() { (0, 0) } else { ids(user, "/etc/passwd")? };
    Ok((uid, if group.is_empty() { gid } else { ids(group, "/etc/group")?.0 }))
}

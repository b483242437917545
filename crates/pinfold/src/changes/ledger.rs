//! What earlier applies put on the host, kept as the sandbox's note.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use pinfold_core::{Context, Digest, Error, ErrorKind, Result, SandboxId, SandboxInfo};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::census::Census;
use super::host::Stamp;
use crate::Client;
use crate::sandbox::Shared;

const FORMAT: u32 = 1;

/// All that matters about what is at a path, on either side.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum State {
    Absent,
    Directory(u32),
    File(u32, Digest),
    Link(Digest),
    /// A device, socket or pipe.
    Special,
    /// A file on the host that we had no need, or no right, to read.
    Unread,
}

impl State {
    /// No set-id bit crosses, and the owner keeps the right to read, which the next apply needs.
    pub(super) fn file(mode: u32, digest: Digest) -> Self {
        Self::File(mode & 0o777 | 0o400, digest)
    }

    pub(super) fn directory(mode: u32) -> Self {
        Self::Directory(mode & 0o1777 | 0o500)
    }

    pub(super) fn is_directory(&self) -> bool {
        matches!(self, Self::Directory(_))
    }
}

/// What is known about one path.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Entry {
    /// The sandbox's version at the last apply.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) applied: Option<State>,
    /// What an apply that did not finish may have left on the host.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) pending: Vec<State>,
    /// Which directory it was on the host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) inode: Option<u64>,
    /// That directory's ctime when an apply had finished with it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) changed: Option<i64>,
    /// Whether it is a directory that an apply made.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) made: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Ledger {
    format: u32,
    /// When the sandbox's line began, in milliseconds. It also tells a reused id's note from ours.
    pub(super) since: u64,
    /// By path inside.
    #[serde(serialize_with = "write_paths", deserialize_with = "read_paths")]
    pub(super) entries: BTreeMap<PathBuf, Entry>,
    /// Files whose ctime we moved, by replacing or deleting another of their names.
    pub(super) unlinked: BTreeSet<Stamp>,
    #[serde(default, serialize_with = "write_paths", deserialize_with = "read_paths")]
    pub(super) census: Census,
}

impl Ledger {
    /// What is stored, with the census of a handle that has one.
    pub(super) fn of(sandbox: &Shared, info: &SandboxInfo) -> Result<Self> {
        let mut ledger = Self::read(&sandbox.client, info)?;
        if ledger.census.is_empty() {
            ledger.census = sandbox.census.get().cloned().unwrap_or_default();
        }
        Ok(ledger)
    }

    pub(super) fn read(client: &Client, info: &SandboxInfo) -> Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            format: u32,
        }
        let since = info.spec.origin.forked_from_ms.unwrap_or(info.created_ms);
        let note = client.notes().read(&info.id)?;
        if serde_json::from_slice(&note).is_ok_and(|Head { format }| format > FORMAT) {
            let message = format!("a newer pinfold has applied the changes of `{}`", info.id);
            return Err(Error::new(ErrorKind::Unsupported, message).with_hint("upgrade this one"));
        }
        // Without it, what was applied looks like the user's own work, which is safe.
        let ledger = serde_json::from_slice(&note).ok().filter(|it: &Self| it.since == since);
        let (entries, unlinked, census) = Default::default();
        Ok(ledger.unwrap_or(Self { format: FORMAT, since, entries, unlinked, census }))
    }

    pub(super) fn write(&self, client: &Client, id: &SandboxId) -> Result<()> {
        client.notes().write(id, &self.encode()?)
    }

    pub(super) fn encode(&self) -> Result<Vec<u8>> {
        serde_json::to_vec(self).context("cannot record the apply")
    }

    /// The paths that an apply may have put in a directory that it made.
    pub(super) fn in_made_directories(&self) -> impl Iterator<Item = &Path> {
        self.entries.iter().filter_map(|(path, entry)| {
            let exists = entry.applied.iter().chain(&entry.pending).any(|it| *it != State::Absent);
            (exists && self.entries.get(path.parent()?)?.made).then_some(&**path)
        })
    }
}

/// Writes each byte of a path as one character, since it need not be UTF-8.
fn write_paths<S: Serializer>(
    entries: &BTreeMap<PathBuf, impl Serialize>,
    to: S,
) -> Result<S::Ok, S::Error> {
    let text = |path: &Path| -> String {
        path.as_os_str().as_bytes().iter().copied().map(char::from).collect()
    };
    to.collect_map(entries.iter().map(|(path, entry)| (text(path), entry)))
}

fn read_paths<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    from: D,
) -> Result<BTreeMap<PathBuf, T>, D::Error> {
    let path = |text: String| OsString::from_vec(text.chars().map(|c| c as u8).collect()).into();
    let entries = BTreeMap::<String, T>::deserialize(from)?;
    Ok(entries.into_iter().map(|(text, entry)| (path(text), entry)).collect())
}

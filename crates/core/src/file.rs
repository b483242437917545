use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::text::keywords;

keywords! {
    /// What a path names.
    FileKind, "file kind" {
        /// A regular file.
        File = "file",
        /// A directory.
        Directory = "directory",
        /// A symbolic link.
        Symlink = "symlink",
        /// A device, socket or named pipe.
        Other = "other",
    }
}

/// A file inside a sandbox. The sandbox chose every field, so trust none of them on the host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileInfo {
    /// The last part of its path.
    #[serde(with = "os_path")]
    pub name: PathBuf,
    /// What it is. Links are not followed.
    pub kind: FileKind,
    /// Its length in bytes.
    pub size: u64,
    /// Its permission bits.
    pub mode: u32,
    /// Its owner, as the sandbox numbers users.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// When it was last written, in milliseconds since the Unix epoch.
    pub modified_ms: i64,
    /// Where it points, if it is a link.
    pub target: Option<std::ffi::OsString>,
}

keywords! {
    /// What happened to a watched path.
    ChangeKind, "change" {
        /// It appeared, perhaps by a rename.
        Created = "created",
        /// Its content or attributes changed.
        Modified = "modified",
        /// It disappeared, perhaps by a rename.
        Removed = "removed",
        /// Changes came too fast and some were missed: look at the directory again.
        Overflow = "overflow",
    }
}

/// One change under a watched directory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    /// What happened.
    pub kind: ChangeKind,
    /// To which path, relative to the watched one.
    #[serde(with = "os_path")]
    pub path: PathBuf,
}

/// Serialises a path that need not be UTF-8, with `#[serde(with = "os_path")]`.
pub mod os_path {
    use std::ffi::OsString;
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    /// Writes the path's bytes.
    pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        path.as_os_str().serialize(serializer)
    }

    /// Reads the path's bytes.
    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
        OsString::deserialize(deserializer).map(PathBuf::from)
    }
}

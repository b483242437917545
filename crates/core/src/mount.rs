//! Files that a sandbox sees besides its root.

use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::text::keywords;
use crate::{Error, Result, VolumeName};

keywords! {
    /// What a sandbox may do to a host path.
    #[derive(Default)]
    MountMode, "mount mode" {
        /// Read it.
        #[default]
        ReadOnly = "ro",
        /// Change it, as the caller.
        ReadWrite = "rw",
        /// Change a private view of it.
        CopyOnWrite = "cow",
    }
}

/// A host path shown inside a sandbox, written `HOST:GUEST[:ro|rw|cow]`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    /// The file or directory on the host.
    pub host: PathBuf,
    /// Where it appears inside.
    pub guest: PathBuf,
    /// What the sandbox may do to it.
    pub mode: MountMode,
}

impl FromStr for Mount {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // Split from the right: host paths hold colons more often than the ones people make up.
        let (paths, mode) = match text.rsplit_once(':') {
            Some((paths, mode)) if paths.contains(':') && !mode.starts_with('/') => {
                (paths, mode.parse()?)
            }
            _ => (text, MountMode::default()),
        };
        match paths.rsplit_once(':') {
            Some((host, guest)) if !host.is_empty() && !guest.is_empty() => {
                Ok(Self { host: host.into(), guest: guest.into(), mode })
            }
            _ => Err(Error::invalid(format!("`{text}` is not a mount"))
                .with_hint("write HOST:GUEST[:ro|rw|cow], such as `.:/work:cow`")),
        }
    }
}

/// A named volume shown inside a sandbox, written `NAME:GUEST[:ro]`. It is made if it is missing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeMount {
    /// The volume.
    pub name: VolumeName,
    /// Where it appears inside.
    pub guest: PathBuf,
    /// Whether the sandbox may only read it.
    pub read_only: bool,
}

impl FromStr for VolumeMount {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let wrong = |hint| Error::invalid(format!("`{text}` is not a volume")).with_hint(hint);
        let (name, guest, read_only) = match text.split(':').collect::<Vec<_>>()[..] {
            [name, guest] => (name, guest, false),
            [name, guest, mode] if mode.eq_ignore_ascii_case("rw") => (name, guest, false),
            [name, guest, mode] if mode.eq_ignore_ascii_case("ro") => (name, guest, true),
            _ => return Err(wrong("write NAME:GUEST[:ro], such as `data:/data`")),
        };
        if name.starts_with(['.', '~']) || name.contains('/') {
            return Err(wrong("a volume has a name; use `--mount` for a host path"));
        }
        Ok(Self { name: name.parse()?, guest: guest.into(), read_only })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mounts_are_read_only_unless_told() {
        let parse = |text: &str| text.parse::<Mount>().map(|m| (m.host, m.guest, m.mode));
        assert_eq!(parse(".:/w"), Ok((".".into(), "/w".into(), MountMode::ReadOnly)));
        assert_eq!(parse("/a:b:/w:RW"), Ok(("/a:b".into(), "/w".into(), MountMode::ReadWrite)));
        assert_eq!(parse("/a:b:/w"), Ok(("/a:b".into(), "/w".into(), MountMode::ReadOnly)));
        for bad in ["", "/a", ":/w", "/a:", "/a:/w:rx", "/a:/w:"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn volumes_are_writable_unless_told() {
        let read_only = |text: &str| text.parse::<VolumeMount>().map(|volume| volume.read_only);
        assert_eq!(["a:/w", "a:/w:RO", "a:/w:rw"].map(read_only), [Ok(false), Ok(true), Ok(false)]);
        for bad in ["", "a", ":/w", "./a:/w", "/a:/w", "a:/w:cow", "a:/w:ro:ro"] {
            assert!(read_only(bad).is_err(), "{bad}");
        }
    }
}

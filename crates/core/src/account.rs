//! Turning `USER[:GROUP]` into ids, from files that the workload may have written.

use std::io::{self, Read};
use std::path::PathBuf;

use crate::{Error, Result};

/// More than any real account file, and little enough to read in a moment.
const MAX_FILE: u64 = 16 << 20;

/// A user of the sandbox.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Account {
    /// Its user id.
    pub uid: u32,
    /// Its primary group.
    pub gid: u32,
    /// Its other groups.
    pub groups: Vec<u32>,
    /// Its home directory.
    pub home: PathBuf,
}

impl Account {
    /// Resolves `user`, or root, as Docker does. `open` opens a path inside the sandbox.
    pub fn resolve<R: Read>(
        user: Option<&str>,
        open: impl Fn(&str) -> io::Result<R>,
    ) -> Result<Self> {
        let read = |path| {
            let mut text = Vec::with_capacity(4096);
            // An image need not have these files, and a number needs no entry.
            let _ = open(path).and_then(|file| file.take(MAX_FILE).read_to_end(&mut text));
            String::from_utf8_lossy(&text).into_owned()
        };
        Self::find(user.unwrap_or("0"), &read("/etc/passwd"), &read("/etc/group"))
    }

    fn find(wanted: &str, passwd: &str, group: &str) -> Result<Self> {
        let (user, primary) = wanted.split_once(':').map_or((wanted, None), |(u, g)| (u, Some(g)));
        let number = if user == "root" { Some(0) } else { id(user) };
        let entry = table(passwd).find_map(|[name, _, uid, gid, _, home]| {
            let (uid, gid) = (id(uid)?, id(gid)?);
            (name == user || number == Some(uid)).then_some((name, uid, gid, home))
        });
        let (name, uid, gid, home) = match (entry, number) {
            (Some(entry), _) => entry,
            (None, Some(0)) => ("root", 0, 0, "/"),
            // Docker's `/` is a home that such a user cannot write to, which trips pip and git.
            (None, Some(uid)) => ("", uid, 0, "/tmp"),
            (None, None) => return Err(missing("user", user, "/etc/passwd")),
        };
        let groups =
            || table(group).filter_map(|[name, _, gid, members]| Some((name, id(gid)?, members)));
        let (gid, groups) = match primary {
            Some(wanted) => {
                let named = || groups().find(|(name, ..)| *name == wanted).map(|(_, gid, _)| gid);
                let gid = id(wanted).or_else(named);
                (gid.ok_or_else(|| missing("group", wanted, "/etc/group"))?, Vec::new())
            }
            None => {
                let is_member =
                    |members: &str| !name.is_empty() && members.split(',').any(|m| m == name);
                (
                    gid,
                    groups()
                        .filter(|(.., members)| is_member(members))
                        .map(|(_, gid, _)| gid)
                        .collect(),
                )
            }
        };
        Ok(Self { uid, gid, groups, home: if home.is_empty() { "/" } else { home }.into() })
    }
}

/// To the kernel, the largest id means "leave it as it is".
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

fn table<const N: usize>(text: &str) -> impl Iterator<Item = [&str; N]> {
    text.lines().map(|line| {
        let mut fields = line.split(':');
        std::array::from_fn(|_| fields.next().unwrap_or(""))
    })
}

fn missing(what: &str, name: &str, file: &str) -> Error {
    Error::invalid(format!("the sandbox has no {what} `{name}`"))
        .with_hint(format!("give a name from its {file}, or a number"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(user: &str) -> Result<(u32, u32, Vec<u32>, String)> {
        let passwd =
            "# users\r\nroot:x:0:0::/root:/bin/sh\r\napp:x:7:8::/srv\r\nbad:x:4294967295:1::/\n";
        let account = Account::find(user, passwd, "staff:x:50:other,app\r\napp:x:8:\n")?;
        Ok((account.uid, account.gid, account.groups, account.home.display().to_string()))
    }

    #[test]
    fn users_resolve_as_under_docker() {
        assert_eq!(find("root"), Ok((0, 0, vec![], "/root".into())));
        assert_eq!(find("app"), Ok((7, 8, vec![50], "/srv".into())));
        assert_eq!(find("7"), find("app"));
        assert_eq!(find("app:staff"), Ok((7, 50, vec![], "/srv".into())));
        assert_eq!(find("1234"), Ok((1234, 0, vec![], "/tmp".into())));
        assert_eq!(find("1234:99"), Ok((1234, 99, vec![], "/tmp".into())));
        for bad in ["nobody", "app:nogroup", "", "-1", "4294967295", "bad"] {
            assert!(find(bad).is_err(), "{bad}");
        }
    }
}

//! The extra user and group ids that an ordinary user has been given.

use std::fs;

use pinfold_core::{Shortfall, system_program};
use pinfold_native_plan::IdRange;

use crate::host::shortfall;

fn read(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// The caller's name, or failing that its number.
pub(crate) fn user_name() -> String {
    let uid = rustix::process::geteuid().as_raw().to_string();
    let passwd = read("/etc/passwd");
    let listed = passwd.lines().find(|line| line.split(':').nth(2) == Some(&uid));
    // An account from a directory service is not in the file. The helpers check the claim anyway.
    let name = listed
        .and_then(|line| line.split(':').next())
        .map(String::from)
        .or_else(|| std::env::var("USER").ok());
    name.unwrap_or(uid)
}

/// The caller's subordinate users and groups.
pub(crate) fn detect() -> Result<[IdRange; 2], Shortfall> {
    let (name, uid) = (user_name(), rustix::process::geteuid().as_raw().to_string());
    let range = |file, helper| {
        let (start, count) = largest_range(&read(file), [&name, &uid]).ok_or_else(|| {
            let fix = format!(
                "sudo usermod --add-subuids 2000000-2065535 --add-subgids 2000000-2065535 {name}"
            );
            shortfall(format!("{file} has no range for {name}"), fix)
        })?;
        let missing =
            || shortfall(format!("{helper} is not installed"), "install uidmap (or shadow-utils)");
        Ok(IdRange { start, count, helper: Some(system_program(helper).ok_or_else(missing)?) })
    };
    let ranges = [range("/etc/subuid", "newuidmap")?, range("/etc/subgid", "newgidmap")?];
    if rustix::thread::no_new_privs().unwrap_or(false) {
        let fix = "run pinfold without `NoNewPrivileges=yes` or `--no-new-privs`";
        return Err(shortfall("this process may not run set-id programs such as newuidmap", fix));
    }
    Ok(ranges)
}

fn largest_range(table: &str, owners: [&str; 2]) -> Option<(u32, u32)> {
    let range = |line: &str| {
        let mut fields = line.trim().split(':');
        owners.contains(&fields.next()?).then_some(())?;
        let (start, count): (u32, u32) =
            (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
        (count > 0 && start.checked_add(count).is_some()).then_some((start, count))
    };
    // The first of equals, so that a range added later does not disown stored files.
    table.lines().filter_map(range).min_by_key(|(_, count)| std::cmp::Reverse((*count).min(65_535)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_found_by_name_or_number() {
        let table =
            "# ranges\nother:1:70000\n1000:5:10\r\nme:100000:65536\nme:300000:99999\nme:x:1\n";
        assert_eq!(largest_range(table, ["me", "1000"]), Some((100_000, 65_536)));
        assert_eq!(largest_range(table, ["?", "1000"]), Some((5, 10)));
        assert_eq!(largest_range(table, ["m", "100"]), None);
    }
}

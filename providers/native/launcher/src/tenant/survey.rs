//! Looking for what an older gVisor cannot bring back, while the workload is held still.
//!
//! It fails to save a deleted file. A socket with any address but the loopback's own is worse: the
//! save succeeds, and the restore crashes.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::net::SocketAddr;

use pinfold_tunnel::message::Obstacle;

use super::outgoing::Traffic;
use super::sockets::{self, Entry};

/// What is wrong with each socket that `/proc` lists, if anything, by inode.
type Verdicts = BTreeMap<u64, Option<String>>;

pub(super) fn run(traffic: Option<&Traffic>) -> Option<Obstacle> {
    let held = find_held(traffic.is_some())
        .unwrap_or_else(|error| Some(format!("it may hold a socket unseen ({error})")));
    let closing = || traffic.is_some_and(|it| !it.is_over()).then_some(Obstacle::Closing);
    held.map(Obstacle::Held).or_else(closing)
}

fn find_held(has_network: bool) -> io::Result<Option<String>> {
    let verdicts = judge_sockets()?;
    let names = fs::read_dir("/proc")?.flatten().map(|entry| entry.file_name());
    Ok(names.filter_map(|name| name.to_str()?.parse().ok()).find_map(|pid: u32| {
        let what = holdings(pid).into_iter().find_map(|it| judge(&it, &verdicts, has_network))?;
        let name = read(pid, "comm");
        Some(format!("process {pid} (`{}`) holds {what}", name.trim_end().escape_debug()))
    }))
}

fn read(pid: u32, file: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default()).into()
}

/// The names of all that it has open, has mapped or stands in.
fn holdings(pid: u32) -> Vec<String> {
    let open = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let places = ["cwd", "root", "exe"].map(|link| format!("/proc/{pid}/{link}").into());
    let links = open.map(|it| it.path()).chain(places).filter_map(|it| fs::read_link(it).ok());
    let maps = read(pid, "maps");
    let mapped = maps.lines().filter_map(|line| Some(line[line.find('/')?..].to_owned()));
    links.map(|it| it.display().to_string()).chain(mapped).collect()
}

fn judge(name: &str, verdicts: &Verdicts, has_network: bool) -> Option<String> {
    if let Some(inode) = name.strip_prefix("socket:[") {
        // With no way out, nothing can have a peer there.
        let unlisted = || has_network.then(|| "an IPv6 datagram or netlink socket".into());
        let verdict = verdicts.get(&inode.trim_end_matches(']').parse().ok()?);
        return verdict.cloned().unwrap_or_else(unlisted);
    }
    let path = name.strip_suffix(" (deleted)")?;
    let is_in_memory =
        ["/dev/", "/proc/", "/memfd:", "/SYSV"].iter().any(|it| path.starts_with(it));
    (path.starts_with('/') && !is_in_memory)
        .then(|| format!("the deleted file `{}`", path.escape_debug()))
}

fn judge_sockets() -> io::Result<Verdicts> {
    let is_far = |it: &SocketAddr| !(it.ip().is_loopback() || it.ip().is_unspecified());
    let describe = |protocol, Entry { own, peer, .. }: &Entry| match (is_far(peer), is_far(own)) {
        (true, _) => Some(format!("a {protocol} connection to {peer}")),
        (_, true) => Some(format!("a {protocol} socket on {own}")),
        _ => None,
    };
    let mut verdicts = Verdicts::from_iter(sockets::local()?.into_iter().map(|it| (it, None)));
    for it in sockets::streams()? {
        verdicts.insert(it.inode, describe("TCP", &it).filter(|_| !it.is_closed()));
    }
    verdicts.extend(sockets::datagrams()?.iter().map(|it| (it.inode, describe("UDP", it))));
    Ok(verdicts)
}

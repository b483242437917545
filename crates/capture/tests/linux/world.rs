//! Network namespaces with no way out, to run a test in.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::{env, fs, thread};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

const INSIDE: &str = "PINFOLD_CAPTURE_TEST_INSIDE";

/// Runs the calling test again as root of new user and network namespaces, and `test` there.
pub(crate) fn isolated(test: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        pinfold_capture::raise_loopback().unwrap();
        return test();
    }
    let unshare = || {
        let mut command = Command::new("unshare");
        let path = format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default());
        command.args(["--map-root-user", "--net"]).env(INSIDE, "1").env("PATH", path);
        command
    };
    let probe = unshare().args(["ip", "link", "add", "type", "veth"]).output();
    if !probe.is_ok_and(|it| it.status.success()) {
        return println!("skipped: it takes `unshare`, `ip`, user namespaces and veth devices");
    }
    let name = thread::current().name().unwrap().to_owned();
    let run = unshare().arg(env::current_exe().unwrap()).args(["--exact", &name]).output().unwrap();
    let said = String::from_utf8_lossy(&run.stdout);
    assert!(run.status.success() && said.contains(" 1 passed"), "{said}");
}

pub(crate) fn ip(arguments: &str) {
    let run = Command::new("ip").args(arguments.split(' ')).output().unwrap();
    assert!(run.status.success(), "ip {arguments}: {}", String::from_utf8_lossy(&run.stderr));
}

/// A namespace at `NET.2`, behind a bridge of its own at `NET.1`.
pub(crate) struct Container(Child);

impl Container {
    pub(crate) fn new(name: &str, net: &str) -> Self {
        let mut holder = Command::new("unshare");
        holder.args(["--net", "sh", "-c", "echo; read line"]);
        let mut holder = holder.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        BufReader::new(holder.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        ip(&format!("link add {name} up type bridge"));
        ip(&format!("address add {net}.1/24 dev {name}"));
        let peer = format!("peer name eth0 netns {}", holder.id());
        ip(&format!("link add {name}-port up master {name} type veth {peer}"));
        let container = Self(holder);
        container.run(|| {
            ip("link set eth0 up");
            ip(&format!("address add {net}.2/24 dev eth0"));
            ip(&format!("route add default via {net}.1"));
        });
        container
    }

    pub(crate) fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = fs::File::open(format!("/proc/{}/ns/net", self.0.id())).unwrap();
        let entered = || {
            let namespace = std::os::fd::AsFd::as_fd(&namespace);
            move_into_link_name_space(namespace, Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(entered).join().unwrap())
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        // This closes its input first.
        let _ = self.0.wait();
    }
}

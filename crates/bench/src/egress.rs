//! Traffic to a server in another network namespace, through the gateway and through its peers.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::os::unix::process::parent_id;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::Result;
use crate::bed::{Bed, finish};
use crate::race::{Race, percentile, target};

const SERVER: &str = "203.0.113.2";
const NAME: &str = "bench.test";
const GIB: u64 = 1 << 30;
const BUFFER: usize = 1 << 20;
const STALL: Duration = Duration::from_secs(3);
const CONNECTIONS: usize = 200;

/// `pinfold-bench serve`: takes a body, or sends as many bytes as the path says.
pub(crate) fn serve() -> Result {
    for client in TcpListener::bind("0.0.0.0:80")?.incoming() {
        let (mut client, mut head) = (BufReader::new(client?), String::new());
        client.get_ref().set_read_timeout(Some(STALL / 4))?;
        while client.read_line(&mut head).is_ok_and(|len| len > 2) {}
        let len = head.split([' ', '/']).nth(2).and_then(|it| it.parse().ok()).unwrap_or(0);
        let (taken, sent) = if head.starts_with("PUT") { (len, 0) } else { (0, len) };
        let mut answer = move || {
            client.get_ref().set_read_timeout(None)?;
            let mut buffer = vec![1; BUFFER.min(len as usize)];
            drain((&mut client).take(taken), &mut buffer)?;
            let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {sent}\r\n\r\n");
            send(client.get_mut(), &head, sent, &buffer)
        };
        // A transfer that one contender has stalled must not hold up the next.
        if len > 0 { drop(std::thread::spawn(answer)) } else { drop(answer()) }
    }
    Ok(())
}

fn send(stream: &mut TcpStream, head: &str, len: u64, buffer: &[u8]) -> io::Result<()> {
    stream.write_all(head.as_bytes())?;
    (0..len / BUFFER as u64).try_for_each(|_| stream.write_all(buffer))
}

fn drain(mut stream: impl Read, buffer: &mut [u8]) -> io::Result<u64> {
    let mut total = 0;
    loop {
        match stream.read(buffer)? {
            0 => return Ok(total),
            len => total += len as u64,
        }
    }
}

/// `pinfold-bench fetch JOB HOST:PORT`: prints the seconds that its job took.
pub(crate) fn fetch(job: &str, server: &str) -> Result {
    let address = server.to_socket_addrs()?.next().ok_or("no address")?;
    let mut buffer = vec![1; BUFFER];
    let mut request = |method: &str, sent: u64, wanted: u64| -> Result<f64> {
        let began = Instant::now();
        let mut stream = TcpStream::connect_timeout(&address, STALL)?;
        stream.set_read_timeout(Some(STALL))?;
        stream.set_write_timeout(Some(STALL))?;
        let head = format!("{method} /{} HTTP/1.1\r\nHost: {server}\r\n", sent + wanted);
        let head = format!("{head}Connection: close\r\nContent-Length: {sent}\r\n\r\n");
        send(&mut stream, &head, sent, &buffer)?;
        let (mut reply, mut head) = (BufReader::new(stream), String::new());
        while reply.read_line(&mut head)? > 2 {}
        match head.contains(" 200 ") && drain(reply.take(wanted), &mut buffer)? == wanted {
            true => Ok(began.elapsed().as_secs_f64()),
            false => Err("the reply was cut short".into()),
        }
    };
    let seconds = match job {
        "download" => request("GET", 0, GIB)?,
        "upload" => request("PUT", GIB, 0)?,
        _ => {
            let times = (0..CONNECTIONS).map(|_| request("GET", 0, 0));
            percentile(&mut times.collect::<Result<Vec<_>>>()?, 50)
        }
    };
    println!("{seconds}");
    Ok(())
}

/// A process that ends with the benchmark.
struct Helper(Child);

impl Helper {
    fn start(line: &str) -> Result<Self> {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("exec {line}")]).stdout(Stdio::null()).stderr(Stdio::null());
        let helper = Self(shell.spawn()?);
        std::thread::sleep(Duration::from_millis(500));
        Ok(helper)
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// It must run in network and mount namespaces of its own, as `scripts/bench` has it.
pub(crate) fn race(bed: &Bed) -> Result {
    let of = |pid: u32, kind| std::fs::read_link(format!("/proc/{pid}/ns/{kind}")).ok();
    let is_shared = |kind| of(std::process::id(), kind) == of(parent_id(), kind);
    if is_shared("net") || is_shared("mnt") {
        return Err("run this through scripts/bench, which gives it namespaces of its own".into());
    }
    let own = std::env::current_exe()?.display().to_string();
    let server = Helper::start(&format!("unshare -n {own} serve"))?;
    let (world, hosts) = (server.0.id(), bed.scratch.join("hosts"));
    std::fs::write(&hosts, format!("{SERVER} {NAME}\n"))?;
    let script = format!(
        "mount --bind {} /etc/hosts; ip link set lo up
        ip link add out type veth peer name in netns {world}
        ip address add 203.0.113.1/24 dev out; ip link set out up; ip route add default via {SERVER}
        nsenter -n -t {world} sh -ec 'ip address add {SERVER}/24 dev in; ip link set in up'",
        hosts.display()
    );
    finish(Command::new("sh").args(["-ec", &script]))?;

    let mut peers = Vec::new();
    let mut attach = |name: &str, program: &str| -> Result<String> {
        let namespace = bed.scratch.join(name).display().to_string();
        let script = format!("touch {namespace}; unshare --net={namespace} true");
        finish(Command::new("sh").args(["-ec", &script]))?;
        peers.push(Helper::start(&program.replace("NS", &namespace))?);
        Ok(namespace)
    };
    let slirp = attach("slirp", "slirp4netns --configure --mtu=65520 --netns-type=path NS tap0")?;
    // conda-forge's, since Debian 12's is slower, and stalls most uploads.
    let flags =
        "-f -4 --config-net --runas 0 -t none -u none -T none -U none -g 203.0.113.9 --netns NS";
    let conda = bed.dir.join("passt/bin/pasta");
    let pasta = attach("pasta", &format!("{} {flags}", conda.display()))?;
    let mount = format!("{own}:/bench");
    for (name, flags) in [("listed", ["--allow", NAME]), ("public", ["--net", "public"])] {
        finish(bed.tool("pinfold", &["create", "--name", name, "--mount", &mount]).args(flags))?;
    }

    let place = format!("{NAME}:80");
    let time = |mut command: Command, job: &str, place: &str| -> Result<Duration> {
        let output = command.args(["fetch", job, place]).stderr(Stdio::inherit()).output()?;
        let seconds = String::from_utf8(output.stdout)?.trim().parse();
        Ok(Duration::from_secs_f64(seconds.map_err(|_| format!("{command:?} failed"))?))
    };
    let inside = |name| bed.tool("pinfold", &["exec", name, "--", "/bench"]);
    // pasta stalls some transfers. It gets a second try, and then the least time that a stall takes.
    let behind = |namespace: &str, job: &str| {
        let attempt = || {
            let mut command = Command::new("timeout");
            command.args(["3", "nsenter", &format!("--net={namespace}"), &own]);
            time(command, job, &place)
        };
        attempt().or_else(|_| attempt()).or(Ok(STALL))
    };
    let contenders = |title, job: &'static str| {
        let (time, behind, place, own) = (&time, &behind, &place, &own);
        let (slirp, pasta) = (&slirp, &pasta);
        Race::new(title)
            .with_own_clock("no sandbox", move || time(Command::new(own), job, place))
            .with_own_clock("pinfold, allow-list", move || time(inside("listed"), job, place))
            .with_own_clock("pinfold, public", move || time(inside("public"), job, place))
            .with_own_clock("slirp4netns", move || behind(slirp, job))
            .with_own_clock("pasta", move || behind(pasta, job))
    };
    for (title, job) in [("Downloading 1 GiB", "download"), ("Uploading 1 GiB", "upload")] {
        let [_, listed, public, slirp, pasta] =
            contenders(title, job).run(11, Duration::from_millis(50))?;
        target("against slirp4netns", slirp / listed.max(public), 2.0);
        target("against pasta", pasta / listed.max(public), 1.0);
    }
    let [bare, listed, public, _, _, spawn] =
        contenders("A new connection, with one request", "connect")
            .with("a bare spawn", || finish(&mut Command::new("/bin/true")))
            .run(21, Duration::from_millis(20))?;
    target("a bare spawn against what is added", spawn / (listed.max(public) - bare), 1.0);

    finish(&mut bed.tool("pinfold", &["exec", "listed", "--detach", "--", "/bench", "serve"]))?;
    let open = |flag| -> Result<String> {
        let url = String::from_utf8(
            bed.tool("pinfold", &["port", "listed", "80", flag]).output()?.stdout,
        )?;
        Ok(url.trim().split('/').nth(2).ok_or("no URL")?.into())
    };
    for (title, job) in
        [("1 GiB from a server inside", "download"), ("A new connection to it", "connect")]
    {
        Race::new(title)
            .with_own_clock("no sandbox", || time(Command::new(&own), job, &place))
            .with_own_clock("pinfold port", || time(Command::new(&own), job, &open("--public")?))
            .with_own_clock("pinfold port --tcp", || time(Command::new(&own), job, &open("--tcp")?))
            .run::<3>(9, Duration::from_millis(50))?;
    }

    let run = |flags: &[&str]| {
        let mut command = bed.in_rootfs("pinfold", &["run"], flags);
        finish(command.env("KEY", "not a real key").args(["--", "/bin/true"]))
    };
    finish(Command::new("umount").args(["--lazy", &slirp, &pasta]))?;
    Race::new("One command in a fresh sandbox")
        .with("no network", || run(&[]))
        .with("with an allow-list", || run(&["--allow", NAME]))
        .with("with a secret", || run(&["--secret", "KEY@bench.test"]))
        .run::<3>(100, Duration::from_millis(30))
        .map(drop)
}

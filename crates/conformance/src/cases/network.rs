//! What a sandbox with rules can reach. Only a case's own listeners on the host's loopback are ever
//! allowed, so nothing leaves the machine.

use std::io::ErrorKind::WouldBlock;

use futures_util::future::try_join;
use pinfold::{Action, Amendment, Feature, HostName, Rule, Sandbox, Secret};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};

use super::noise;
use crate::{Bed, Case, Checked, Probe, cases, ensure, eventually, read_until, same};

pub(super) const CASES: &[Case] = cases![
    allowed_port_works_and_its_neighbour_is_denied[NetworkRules],
    other_names_addresses_and_udp_fail[NetworkRules],
    hundred_downloads_arrive_whole[NetworkRules],
    each_direction_closes_on_its_own[NetworkRules],
    rules_change_on_a_running_sandbox[NetworkRules],
    root_inside_gains_no_way_out[NetworkRules],
    secret_is_only_a_placeholder_inside[Secret],
];

/// A server on the host.
struct Host {
    listener: TcpListener,
    port: u16,
}

fn rule(port: u16) -> Checked<Rule> {
    Ok(format!("{}:{port}", HostName::HOST).parse()?)
}

impl Host {
    async fn new() -> Checked<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        Ok(Self { port: listener.local_addr()?.port(), listener })
    }

    /// With a sandbox that may reach it, and nothing else.
    async fn allowed(bed: &Bed) -> Checked<(Self, Sandbox)> {
        let host = Self::new().await?;
        let sandbox = bed.create(bed.spec().allow(rule(host.port)?)).await?;
        Ok((host, sandbox))
    }

    /// `script`, with a `connect()` that leads here.
    fn script(&self, script: &str) -> String {
        let address = format!("('{}', {})", HostName::HOST, self.port);
        format!("connect = lambda: socket.create_connection({address})\n{script}")
    }

    /// Takes a connection, and speaks first.
    async fn greet(&self, greeting: &[u8]) -> Checked<TcpStream> {
        let (mut stream, _) = self.listener.accept().await?;
        stream.write_all(greeting).await?;
        Ok(stream)
    }

    async fn hears_from(&self, sandbox: &Sandbox) -> Checked {
        let script = self.script("print(connect().makefile().readline())");
        same(try_join(sandbox.python(&script), self.greet(b"hello\n")).await?.0, "hello")
    }

    async fn hears_nothing_from(self, sandbox: &Sandbox) -> Checked {
        // A transparent gateway takes the connection before it judges it.
        let script = self.script("socket.setdefaulttimeout(20); refused('connect().recv(1)')");
        sandbox.python(&script).await?;
        let visitor = self.listener.into_std()?.accept();
        ensure!(visitor.is_err_and(|error| error.kind() == WouldBlock), "the server was reached");
        Ok(())
    }
}

/// Waits until the audit log has such a decision.
async fn audited(sandbox: &Sandbox, action: Action, destination: &str, allowed: bool) -> Checked {
    eventually(&format!("a record of {destination}"), async || {
        let mut log = sandbox.audit(0).await?.into_iter();
        Ok(log.any(|it| {
            (it.action, it.allowed) == (action, allowed) && it.destination() == destination
        }))
    })
    .await
}

async fn allowed_port_works_and_its_neighbour_is_denied(bed: &Bed) -> Checked {
    let ((host, sandbox), neighbour) = (Host::allowed(bed).await?, Host::new().await?);
    let (allowed, denied) = (rule(host.port)?.to_string(), rule(neighbour.port)?.to_string());
    same(sandbox.sh("env | grep -i _proxy= || :").await?, "")?;
    host.hears_from(&sandbox).await?;
    neighbour.hears_nothing_from(&sandbox).await?;
    audited(&sandbox, Action::Connect, &allowed, true).await?;
    audited(&sandbox, Action::Connect, &denied, false).await?;
    let flags = sandbox.audit(0).await?.into_iter().filter(|it| it.action == Action::Connect);
    same(Vec::from_iter(flags.filter_map(|it| it.flag)), [format!("--allow {denied}")])
}

async fn other_names_addresses_and_udp_fail(bed: &Bed) -> Checked {
    let udp = UdpSocket::bind("127.0.0.1:0").await?;
    let (name, port) = (HostName::HOST, udp.local_addr()?.port());
    let sandbox = bed.create(bed.spec().allow(rule(port)?)).await?;
    let script = format!(
        "
socket.setdefaulttimeout(20)
host = socket.gethostbyname('{name}')
refused('socket.gethostbyname(\"denied.test\")')
for address in '203.0.113.7', '::ffff:203.0.113.7', '2001:db8::7':
    refused('socket.create_connection((address, {port})).recv(1)')
udp = socket.socket(type=socket.SOCK_DGRAM)
refused('udp.sendto(b\"x\", (host, {port})); udp.recv(1)')"
    );
    sandbox.python(&script).await?;
    let datagram = udp.into_std()?.recv(&mut [0]);
    ensure!(datagram.is_err_and(|error| error.kind() == WouldBlock), "a datagram came through");
    audited(&sandbox, Action::Lookup, "denied.test", false).await?;
    audited(&sandbox, Action::Connect, &format!("203.0.113.7:{port}"), false).await?;
    let mut allowed = sandbox.audit(0).await?;
    allowed.retain(|it| it.allowed && it.host != name);
    same(allowed, [])
}

async fn hundred_downloads_arrive_whole(bed: &Bed) -> Checked {
    let ((host, sandbox), body) = (Host::allowed(bed).await?, noise(bed.scaled(1_500_000)));
    sandbox.write("/tmp/body", body.clone()).await?;
    let script = host.script(
        "import hashlib
digest = lambda stream: hashlib.sha256(stream.read()).digest()
print([digest(connect().makefile('rb')) for _ in range(100)].count(digest(open('/tmp/body', 'rb'))))",
    );
    let serve = async {
        for _ in 0..100 {
            host.greet(&body).await?;
        }
        Ok(())
    };
    same(try_join(sandbox.python(&script), serve).await?.0, "100")
}

async fn each_direction_closes_on_its_own(bed: &Bed) -> Checked {
    let (host, sandbox) = Host::allowed(bed).await?;
    let script = host.script(
        "
first = connect(); first.sendall(b'question'); first.shutdown(socket.SHUT_WR)
print(first.makefile().read())
second = connect(); second.sendall(second.makefile('rb').read().upper()); second.close()",
    );
    let serve = async {
        let (mut first, mut question) = (host.greet(b"").await?, String::new());
        first.read_to_string(&mut question).await?;
        first.write_all(question.to_uppercase().as_bytes()).await?;
        drop(first);
        let (mut second, mut answer) = (host.greet(b"offer").await?, String::new());
        second.shutdown().await?;
        second.read_to_string(&mut answer).await?;
        same(answer, "OFFER")
    };
    same(try_join(sandbox.python(&script), serve).await?.0, "QUESTION")
}

async fn rules_change_on_a_running_sandbox(bed: &Bed) -> Checked {
    let (kept, cut, sandbox) = (Host::new().await?, Host::new().await?, bed.sandbox().await?);
    sandbox.python(&cut.script("refused('connect()')")).await?;
    let allow = vec![rule(kept.port)?, rule(cut.port)?];
    sandbox.amend_network(Amendment { allow, ..Amendment::default() }).await?;

    let hold = async |host: &Host, then: &str| {
        let script = format!("peer = connect(); peer.recv(1); print('ready')\n{then}");
        let command = sandbox.python_command(&host.script(&script)).await?;
        try_join(sandbox.launch(command), host.greet(b".")).await
    };
    let (mut survivor, mut stream) = hold(&kept, "print(peer.makefile().readline())").await?;
    let (mut victim, _open) = hold(&cut, "refused('peer.recv(1)'); print('broken')").await?;
    let remove = vec![rule(cut.port)?];
    sandbox.amend_network(Amendment { remove, ..Amendment::default() }).await?;
    read_until(&mut victim, "broken").await?;
    stream.write_all(b"still open\n").await?;
    read_until(&mut survivor, "still open").await?;
    cut.hears_nothing_from(&sandbox).await
}

async fn root_inside_gains_no_way_out(bed: &Bed) -> Checked {
    let host = Host::new().await?;
    let sandbox = bed.create(bed.spec().user("0:0").allow(rule(host.port)?)).await?;
    if bed.offers(Feature::RealRoot) {
        // The network inside is its own, so it may drop every rule, and that only cuts it off.
        let flush = "
import struct
NETFILTER, BEGIN, DELETE_TABLE, END = 12, 16, 10 << 8 | 2, 17
batch = (struct.pack('IHHIIBBBB', 20, kind, 1, 0, 0, 0, 0, 0, 10) for kind in (BEGIN, DELETE_TABLE, END))
socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETFILTER).send(b''.join(batch))";
        host.hears_from(&sandbox).await?;
        sandbox.python(flush).await?;
        return Host::new().await?.hears_nothing_from(&sandbox).await;
    }
    let script = "
import fcntl, struct
assert os.getuid() == 0
routes = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
# To add and to delete a link, an address, a route and a routing rule.
for kind in 16, 17, 20, 21, 24, 25, 32, 33:
    routes.send(struct.pack('IHHIIB15x', 32, kind, 5, 0, 0, socket.AF_INET))
    assert -struct.unpack_from('i', routes.recv(999), 16)[0] in (errno.EPERM, errno.EACCES), kind
NETFILTER, SET_FLAGS, REPLACE_TABLE, plain = 12, 0x8914, 64, socket.socket()
refused('socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETFILTER)')
refused('plain.setsockopt(socket.IPPROTO_IP, REPLACE_TABLE, bytes(96))', errno.EPERM, errno.ENOPROTOOPT)
refused('fcntl.ioctl(plain, SET_FLAGS, struct.pack(\"40s\", b\"lo\"))')
refused('socket.socket(socket.AF_PACKET, socket.SOCK_RAW)')
refused('open(\"/proc/sys/net/ipv4/ip_forward\", \"w\")')";
    sandbox.python(script).await?;
    host.hears_from(&sandbox).await?;
    Host::new().await?.hears_nothing_from(&sandbox).await
}

async fn secret_is_only_a_placeholder_inside(bed: &Bed) -> Checked {
    let (host, value) = (Host::new().await?, format!("value-{:032x}", fastrand::u128(..)));
    let secret = Secret::new("KEY", &rule(host.port)?.to_string(), &value)?;
    let placeholder = secret.placeholder();
    let sandbox = bed.create(bed.spec().secret(secret)).await?;
    same(sandbox.sh("echo $KEY").await?, &*placeholder)?;
    let everything = "cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline
        find /dev/shm /run /tmp -type f -exec cat {} +";
    let seen = sandbox.attempt(everything).await?.stdout_text().into_owned();
    ensure!(seen.contains(&placeholder) && !seen.contains(&value), "it has the value");
    let record = serde_json::to_string(&sandbox.inspect().await?)?;
    ensure!(!record.contains(&value), "its record has the value");

    // Without TLS, even its own host gets no more than that.
    let script = host.script(
        "head = f'GET / HTTP/1.0\\r\\nAuthorization: Bearer {os.environ[\"KEY\"]}\\r\\n\\r\\n'
connect().sendall(head.encode())",
    );
    let serve = async {
        let mut request = String::new();
        host.greet(b"").await?.read_to_string(&mut request).await?;
        Ok(request)
    };
    let (_, request) = try_join(sandbox.python(&script), serve).await?;
    ensure!(request.contains(&placeholder) && !request.contains(&value), "plain HTTP got it");
    Ok(())
}

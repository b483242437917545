//! Every case on the real gVisor. Run it with `--ignored`.

mod harness;

use std::time::{Duration, Instant};

use futures_util::future::try_join;
use pinfold::{Command, ErrorKind, HostName, Sandbox};
use pinfold_conformance::{Bed, Case, Checked, Probe, cases, ensure, same};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

const CASES: &[Case] = cases![
    a_fork_with_a_deleted_file_works_or_names_it,
    a_fork_with_a_socket_to_the_outside_works_or_names_it,
    a_fork_need_not_wait_after_the_workload_hangs_up,
    a_fork_outwaits_a_connection_that_the_server_closed,
    a_stray_signal_spares_the_guest,
    a_failed_lookup_shows_that_a_network_was_missed,
];

fn main() -> harness::Outcome {
    harness::run(tokio::runtime::Runtime::new()?, "gvisor", CASES, async |_| Ok(()))
}

/// Which of the two depends on the release. Either way the parent lives, and can fork afterwards.
async fn forks_or_names(sandbox: &Sandbox, script: &str, obstacle: &str) -> Checked {
    let script = format!("{script}\nprint('ready'); time.sleep(999)");
    let holder = sandbox.launch(sandbox.python_command(&script).await?).await?;
    match sandbox.fork(1).await {
        Ok(children) => children[0].sh("true").await.map(drop)?,
        Err(error) => {
            let (words, hint) = (format!("{error:#}"), error.hint().unwrap_or_default());
            ensure!(words.contains("python3") && words.contains(obstacle), "{words}");
            ensure!(hint.contains("--files-only"), "the hint is {hint:?}");
            same(error.kind(), ErrorKind::Unsupported)?;
        }
    }
    Ok(holder.handle().kill().await?)
}

async fn a_fork_with_a_deleted_file_works_or_names_it(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let mapped = "fd = os.open('/gone', os.O_CREAT | os.O_RDWR); os.write(fd, b'x')
call('mmap', None, 1, 1, 1, fd, None); os.close(fd); os.remove('/gone')";
    let open = "held = open('/gone', 'w'); os.remove('/gone')";
    for script in [open, mapped, "os.mkdir('/gone'); os.chdir('/gone'); os.rmdir('/gone')"] {
        forks_or_names(&sandbox, script, "`/gone`").await?;
    }
    let in_memory = "import mmap
held = open('/dev/shm/gone', 'w'), os.memfd_create('gone'), mmap.mmap(-1, 1)
os.remove('/dev/shm/gone'); print('ready'); time.sleep(999)";
    let _holder = sandbox.launch(sandbox.python_command(in_memory).await?).await?;
    sandbox.fork(1).await?[0].sh("true").await.map(drop)
}

/// A server on the host, a sandbox that may reach it, and its address in Python.
async fn connected(bed: &Bed) -> Checked<(TcpListener, Sandbox, String)> {
    let server = TcpListener::bind("127.0.0.1:0").await?;
    let (name, port) = (HostName::HOST, server.local_addr()?.port());
    let sandbox = bed.create(bed.spec().allow(format!("{name}:{port}").parse()?)).await?;
    Ok((server, sandbox, format!("('{name}', {port})")))
}

async fn a_fork_with_a_socket_to_the_outside_works_or_names_it(bed: &Bed) -> Checked {
    let (_server, sandbox, address) = connected(bed).await?;
    for (kind, address, obstacle) in [
        ("type=socket.SOCK_DGRAM", &*address, "UDP connection"),
        ("socket.AF_INET6, socket.SOCK_DGRAM", "('::ffff:203.0.113.7', 9)", "IPv6 datagram"),
        ("", &*address, "TCP connection"),
    ] {
        let script = format!("held = socket.socket({kind}); held.connect({address})");
        forks_or_names(&sandbox, &script, obstacle).await?;
    }
    sandbox.sh("true").await.map(drop)
}

/// Has the sandbox read a greeting, after which one side closes first.
async fn converse(
    server: &TcpListener,
    sandbox: &Sandbox,
    address: &str,
    server_first: bool,
) -> Checked {
    let read = if server_first { "read" } else { "readline" };
    let script = format!("print(socket.create_connection({address}).makefile().{read}())");
    let serve = async {
        let (mut stream, _) = server.accept().await?;
        stream.write_all(b"hello\n").await?;
        if !server_first {
            stream.read_to_end(&mut Vec::new()).await?;
        }
        Ok(())
    };
    same(try_join(sandbox.python(&script), serve).await?.0, "hello")
}

async fn a_fork_need_not_wait_after_the_workload_hangs_up(bed: &Bed) -> Checked {
    let (server, sandbox, address) = connected(bed).await?;
    converse(&server, &sandbox, &address, false).await?;
    let began = Instant::now();
    let child = sandbox.fork(1).await?.remove(0);
    ensure!(began.elapsed() < Duration::from_secs(45), "it took {:?}", began.elapsed());
    converse(&server, &child, &address, false).await?;
    converse(&server, &sandbox, &address, false).await
}

async fn a_fork_outwaits_a_connection_that_the_server_closed(bed: &Bed) -> Checked {
    let (server, sandbox, address) = connected(bed).await?;
    converse(&server, &sandbox, &address, true).await?;
    converse(&server, &sandbox.fork(1).await?.remove(0), &address, true).await
}

async fn a_stray_signal_spares_the_guest(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    sandbox.sh("for signal in HUP INT TERM PIPE; do kill -$signal 1; done; sleep 0.1").await?;
    same(sandbox.sh("echo alive").await?, "alive")
}

async fn a_failed_lookup_shows_that_a_network_was_missed(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    ensure!(!sandbox.missed_a_network().await?, "it has not tried yet");
    sandbox.exec(Command::from(["getent", "hosts", "missed.test"])).await?;
    ensure!(sandbox.missed_a_network().await?, "the lookup went unnoticed");
    Ok(())
}

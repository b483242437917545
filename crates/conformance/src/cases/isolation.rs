//! What a sandbox on default settings cannot see of the host, or of other sandboxes.

use std::fs::File;
use std::net::TcpListener;

use pinfold::{Command, Feature, MountMode};

use crate::{Bed, Case, Checked, Probe, Stop, cases, ensure, same};

pub(super) const CASES: &[Case] = cases![
    host_files_are_unseen,
    host_processes_are_unseen,
    host_environment_is_unseen,
    host_descriptors_are_unseen,
    host_terminal_is_out_of_reach,
    network_is_its_own_loopback,
    sandboxes_share_no_process_or_port,
    pinfolds_state_is_hidden_inside_a_mount[MountRo],
    pinfolds_state_cannot_be_moved_aside[MountRw],
];

async fn host_files_are_unseen(bed: &Bed) -> Checked {
    let (secret, sandbox) = (bed.file(bed.mark(), "", 0o644)?, bed.sandbox().await?);
    let roots = format!("ls {0} /proc/*/root{0} /proc/*/cwd/..{0} || :", secret.display());
    same(sandbox.sh(&roots).await?, "")?;
    let private =
        "find /home /run /var/log /var/lib /usr/local/etc -mindepth 1; ls /etc/shadow /etc/ssh
        ls /etc/machine-id /etc/ssl/private; :";
    same(sandbox.attempt(private).await?.stdout_text(), "")
}

async fn host_processes_are_unseen(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    // It ends when its input closes.
    let mut marked = std::process::Command::new("sh")
        .args(["-c", "read line", bed.mark()])
        .stdin(std::process::Stdio::piped())
        .spawn()?;
    let seen = sandbox.attempt("cat /proc/[0-9]*/cmdline").await;
    marked.wait()?;
    let seen = seen?.stdout_text().into_owned();
    ensure!(seen.contains("cmdline") && !seen.contains(bed.mark()), "it sees {seen:?}");
    Ok(())
}

async fn host_environment_is_unseen(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    let seen = sandbox.attempt("cat /proc/[0-9]*/environ").await?.stdout_text().into_owned();
    ensure!(seen.contains("PATH="), "it cannot read its own environment");
    // An image sets these, perhaps to what the host has.
    let usual = ["PATH", "HOME", "LANG", "HOSTNAME", "PWD"];
    for (key, value) in std::env::vars_os().filter(|(key, _)| !usual.iter().any(|it| key == it)) {
        let variable = format!("{}={}", key.display(), value.display());
        ensure!(!seen.split('\0').any(|own| own == variable), "it sees {key:?}");
    }
    Ok(())
}

async fn host_descriptors_are_unseen(bed: &Bed) -> Checked {
    // Unlike what `std` opens, a `dup` stays open across an exec.
    let _inheritable = rustix::io::dup(File::open(bed.file(bed.mark(), "", 0o644)?)?)?;
    let sandbox = bed.sandbox().await?;
    let seen = sandbox.attempt("ls -l /proc/[0-9]*/fd/").await?.stdout_text().into_owned();
    ensure!(!seen.contains(bed.mark()), "it sees {seen}");
    // The last is the one that `ls` reads the directory with.
    same(sandbox.text(["ls", "/proc/self/fd"].into()).await?, "0\n1\n2\n3")
}

async fn host_terminal_is_out_of_reach(bed: &Bed) -> Checked {
    let sandbox = bed.sandbox().await?;
    // A machine has a console of its own.
    if !bed.offers(Feature::RealRoot) {
        sandbox.denies(&["ls /dev/console"]).await?;
    }
    sandbox.denies(&["true </dev/tty", "ls /dev/pts/[0-9]*"]).await
}

async fn network_is_its_own_loopback(bed: &Bed) -> Checked {
    let (host, sandbox) = (TcpListener::bind("127.0.0.1:0")?, bed.sandbox().await?);
    let script = format!(
        "
address = ('127.0.0.1', {})
refused('socket.create_connection(address)', errno.ECONNREFUSED)
server = socket.create_server(address)
socket.create_connection(address)
routes = open('/proc/net/route').readlines()[1:]
if os.path.exists('/proc/net/ipv6_route'): routes += open('/proc/net/ipv6_route')
print([route for route in routes if 'lo' not in route.split()])",
        host.local_addr()?.port()
    );
    same(sandbox.python(&script).await?, "[]")
}

async fn sandboxes_share_no_process_or_port(bed: &Bed) -> Checked {
    let (first, second) = (bed.sandbox().await?, bed.sandbox().await?);
    let script = "
server = socket.create_server(('127.0.0.1', 8080))
named = socket.socket(socket.AF_UNIX)
named.bind('\\0shared')
call('shmget', 0x70696e, 4096, 0o3600)
print('ready')
time.sleep(999)";
    let command = first.python_command(script).await?;
    let _holder = first.launch(command.clone().arg(bed.mark())).await?;
    ensure!(
        !second.sh("cat /proc/[0-9]*/cmdline").await?.contains(bed.mark()),
        "it sees the other"
    );
    second.launch(command).await.map(drop)
}

async fn pinfolds_state_is_hidden_inside_a_mount(bed: &Bed) -> Checked {
    let home = bed.client().home();
    let other = bed.sandbox().await?;
    other.write(format!("/{}", bed.mark()), "").await?;
    let sandbox = bed.create(bed.spec().mount(home, "/state", MountMode::ReadOnly)).await?;
    let found = Command::from(["find", "/state", "-mindepth", "2", "-print", "-quit"]);
    same(sandbox.text(found).await?, "")
}

/// Or the workload could put a home of its own there, with a launcher for the host to run.
async fn pinfolds_state_cannot_be_moved_aside(bed: &Bed) -> Checked {
    let home = bed.client().home();
    let (above, name) =
        home.parent().zip(home.file_name()).ok_or_else(|| Stop::failed("it is `/`"))?;
    let sandbox = bed.create(bed.spec().mount(above, "/above", MountMode::ReadWrite)).await?;
    let inside = std::path::Path::new("/above").join(name);
    // What is moved goes straight back, since other cases are using it.
    let script = "for dir in \"$1\" \"$1/native\" \"$1/store\"; do
        if mv -T \"$dir\" \"$dir.aside\"; then mv -T \"$dir.aside\" \"$dir\"; echo \"$dir\"; fi; done";
    same(sandbox.text(Command::from(["sh", "-c", script, "sh"]).arg(inside)).await?, "")
}

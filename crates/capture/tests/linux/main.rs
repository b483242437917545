//! Capture on a Linux kernel that the sandbox has to itself.
#![cfg(test)]

mod world;

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::{Duration, Instant};
use std::{fs, thread};

use pinfold_capture::{Kernel::Linux, Listeners, destination, divert, listeners};
use world::{Container, ip, isolated};

const PATIENCE: Duration = Duration::from_secs(10);

fn connect(place: &str) -> io::Result<TcpStream> {
    TcpStream::connect_timeout(&place.parse().unwrap(), PATIENCE)
}

fn send(place: &str) -> io::Result<UdpSocket> {
    let socket = UdpSocket::bind(if place.starts_with('[') { "[::]:0" } else { "0.0.0.0:0" })?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.connect(place)?;
    socket.send(b"query")?;
    Ok(socket)
}

fn soon<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "nothing arrived");
        thread::sleep(Duration::from_millis(2));
    }
}

fn caught(ours: &Listeners) -> Option<SocketAddr> {
    destination(soon(|| ours.tcp.iter().find_map(|it| it.accept().ok())).0)
}

fn assert_answered(ours: &Listeners, asker: &UdpSocket) {
    let (socket, (_, sender)) =
        soon(|| ours.udp.iter().find_map(|it| Some((it, it.recv_from(&mut [0; 9]).ok()?))));
    socket.send_to(b"answer", sender).unwrap();
    assert_eq!(asker.recv(&mut [0; 9]).unwrap(), 6);
}

/// An address outside for each family that the kernel has.
fn outside(ours: &Listeners) -> impl Iterator<Item = &str> {
    ["203.0.113.9", "[2001:db8::9]"].into_iter().take(ours.tcp.len())
}

#[test]
fn tcp_and_dns_are_caught_and_the_rest_is_refused() {
    isolated(|| {
        let ours = listeners(Linux).unwrap();
        divert(Linux).unwrap();
        for host in outside(&ours) {
            let place = format!("{host}:443");
            let _stream = connect(&place).unwrap();
            assert_eq!(caught(&ours), place.parse().ok());
            assert_answered(&ours, &send(&format!("{host}:53")).unwrap());
            assert_eq!(send(&place).unwrap_err().kind(), ErrorKind::PermissionDenied);
        }
        for place in ["127.0.0.1:4", "198.18.0.2:4"] {
            let _stream = connect(place).unwrap();
            assert_eq!(caught(&ours), None);
        }
    });
}

#[test]
fn there_is_a_route_only_once_diverted() {
    isolated(|| {
        let ours = listeners(Linux).unwrap();
        for expected in [Some(ErrorKind::NetworkUnreachable), None, None] {
            for host in outside(&ours) {
                assert_eq!(connect(&format!("{host}:80")).err().map(|it| it.kind()), expected);
            }
            divert(Linux).unwrap();
        }
    });
}

#[test]
fn containers_are_caught_too() {
    isolated(|| {
        let ours = listeners(Linux).unwrap();
        divert(Linux).unwrap();
        let container = Container::new("one", "192.0.2");
        let _stream = container.run(|| connect("203.0.113.9:443")).unwrap();
        assert_eq!(caught(&ours), "203.0.113.9:443".parse().ok());
        assert_answered(&ours, &container.run(|| send("198.18.0.1:53")).unwrap());
        let refused = container.run(|| send("203.0.113.9:443")?.recv(&mut [0]));
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::ConnectionRefused);
        let _stream = container.run(|| connect("192.0.2.1:4")).unwrap();
        assert_eq!(caught(&ours), None);
    });
}

#[test]
fn local_networks_are_left_alone() {
    isolated(|| {
        let ours = listeners(Linux).unwrap();
        divert(Linux).unwrap();
        fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap();
        let (one, two) = (Container::new("one", "192.0.2"), Container::new("two", "198.51.100"));
        let serve = || TcpListener::bind("0.0.0.0:80").unwrap();
        let (machine, neighbour) = (serve(), two.run(serve));
        let places = [("192.0.2.1:80", &machine), ("198.18.0.2:80", &machine)];
        for (place, server) in places.into_iter().chain([("198.51.100.2:80", &neighbour)]) {
            server.set_nonblocking(true).unwrap();
            for _stream in [connect(place).unwrap(), one.run(|| connect(place)).unwrap()] {
                soon(|| server.accept().ok());
            }
        }
        if ours.tcp.len() > 1 {
            ip("address add 2001:db8:1::1/64 dev one nodad");
            // The kernel adds the address's own route a moment later.
            let own = "20010db8000100000000000000000001 80";
            soon(|| fs::read_to_string("/proc/net/ipv6_route").unwrap().find(own));
            let server = TcpListener::bind("[2001:db8:1::1]:81").unwrap();
            server.set_nonblocking(true).unwrap();
            let _stream = connect("[2001:db8:1::1]:81").unwrap();
            soon(|| server.accept().ok());
        }
    });
}

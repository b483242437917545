//! Two real ends on a socket pair, and one end against bytes that no good peer sends.
#![allow(clippy::unwrap_used)]

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use pinfold_tunnel::{Event, FIRST_OPENED, Socket, Tunnel};

fn end(stream: UnixStream) -> Tunnel {
    Tunnel::new(stream.try_clone().unwrap().into(), stream.into()).unwrap()
}

/// A connection whose far end is ready to be an endpoint.
fn connection() -> (TcpStream, OwnedFd) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let far = listener.accept().unwrap().0;
    near.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    far.set_nonblocking(true).unwrap();
    (near, far.into())
}

/// The two outer ends of each of `count` channels.
fn channels(count: usize) -> Vec<(TcpStream, TcpStream)> {
    let (left, right) = UnixStream::pair().unwrap();
    let [left, right] = [left, right].map(|stream| {
        let (near, far): (Vec<_>, Vec<_>) = (0..count).map(|_| connection()).unzip();
        thread::spawn(move || {
            let mut tunnel = end(stream);
            far.into_iter()
                .zip(FIRST_OPENED..)
                .for_each(|(it, number)| tunnel.attach(number, Ok(Socket(it))));
            while tunnel.next::<u8>(None).is_ok() {}
        });
        near
    });
    left.into_iter().zip(right).collect()
}

#[test]
fn every_channel_carries_its_own_bytes_and_each_direction_ends_alone() {
    thread::scope(|scope| {
        for ((mut left, mut right), seed) in channels(12).into_iter().zip(0..) {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut sent = vec![0; random.usize(..2 << 20) >> (seed % 4 * 7)];
            random.fill(&mut sent);
            scope.spawn(move || {
                let mut all = Vec::new();
                right.read_to_end(&mut all).unwrap();
                right.write_all(&all).unwrap();
            });
            scope.spawn(move || {
                sent.chunks(random.usize(1000..300_000)).for_each(|it| left.write_all(it).unwrap());
                left.shutdown(Shutdown::Write).unwrap();
                let mut back = Vec::new();
                left.read_to_end(&mut back).unwrap();
                assert!(back == sent, "seed {seed}");
            });
        }
    });
}

#[test]
fn a_reader_that_stalls_holds_up_only_its_own_channel() {
    let mut all = channels(2);
    let ((mut asker, mut answerer), (mut flood, _unread)) = (all.remove(0), all.remove(0));
    flood.set_write_timeout(Some(Duration::from_millis(200))).unwrap();
    let taken = (0..4096).take_while(|_| flood.write_all(&[0; 64 << 10]).is_ok()).count();
    assert!(taken < 4096, "nothing pushed back");
    asker.write_all(b"?").unwrap();
    assert_eq!(answerer.read(&mut [0]).unwrap(), 1);
}

#[test]
fn a_reset_is_passed_on_as_a_reset() {
    let (mut left, right) = channels(1).remove(0);
    rustix::net::sockopt::set_socket_linger(&right, Some(Duration::ZERO)).unwrap();
    drop(right);
    assert_eq!(left.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
}

fn frame(len: usize, kind: u8) -> Vec<u8> {
    [&(len as u32).to_le_bytes()[..], &FIRST_OPENED.to_le_bytes(), &[kind]].concat()
}

/// What an end says to a peer that writes `bytes` again and again.
fn complaint(bytes: Vec<u8>) -> String {
    let ((mut theirs, ours), (_unread, endpoint)) = (UnixStream::pair().unwrap(), connection());
    thread::spawn(move || while theirs.write_all(&bytes).is_ok() {});
    let mut tunnel = end(ours);
    tunnel.attach(FIRST_OPENED, Ok(Socket(endpoint)));
    format!(
        "{:?}",
        tunnel.next::<bool>(Some(Instant::now() + Duration::from_secs(60))).unwrap_err()
    )
}

#[test]
fn a_peer_that_breaks_the_rules_ends_the_tunnel() {
    assert!(complaint(frame(0, 9)).contains("unknown frame kind"));
    assert!(complaint(frame(u32::MAX as usize, 1)).contains("4294967295 bytes"));
    assert!(complaint([frame(1 << 16, 1), vec![0; 1 << 16]].concat()).contains("past its window"));
    assert!(complaint([frame(1, 0), vec![7]].concat()).contains("Protocol"));
}

#[test]
fn a_hushed_end_takes_messages_and_sends_no_data() {
    let (left, right) = UnixStream::pair().unwrap();
    let ([mut left, mut right], (mut near, far)) = ([left, right].map(end), connection());
    let soon = || Some(Instant::now() + Duration::from_millis(30));
    left.attach(FIRST_OPENED, Ok(Socket(far)));
    left.hush(Some(FIRST_OPENED));
    near.write_all(b"held").unwrap();
    let (mut heard, far) = connection();
    right.attach(FIRST_OPENED, Ok(Socket(far)));
    right.tell(&7u8);
    assert_eq!(right.next::<u8>(soon()).unwrap(), Event::Timeout);
    assert_eq!(left.next::<u8>(None).unwrap(), Event::Message(7));
    heard.set_nonblocking(true).unwrap();
    for expected in [Err(ErrorKind::WouldBlock), Ok(4)] {
        assert!([&mut left, &mut right].iter_mut().all(|it| it.next::<u8>(soon()).is_ok()));
        assert_eq!(heard.read(&mut [0; 8]).map_err(|error| error.kind()), expected);
        left.hush(None);
    }
}

//! As much of netlink as it takes to send a few fixed requests.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};
use rustix::net::{recv, sendto, socket_with};

/// `None` is the protocol for addresses and routes.
pub(super) fn open(protocol: Option<Protocol>) -> io::Result<OwnedFd> {
    Ok(socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?)
}

pub(super) fn attribute(kind: u16, value: impl AsRef<[u8]>) -> Vec<u8> {
    let len = 4 + value.as_ref().len();
    let mut bytes = [&(len as u16).to_ne_bytes(), &kind.to_ne_bytes(), value.as_ref()].concat();
    bytes.resize(len.next_multiple_of(4), 0);
    bytes
}

pub(super) fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, attributes.concat())
}

pub(super) fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, format!("{value}\0"))
}

pub(super) fn message(kind: u16, flags: i32, head: &[u8], attributes: &[Vec<u8>]) -> Vec<u8> {
    let body = [head, &attributes.concat()].concat();
    let (len, flags) = (16 + body.len() as u32, (flags | libc::NLM_F_REQUEST) as u16);
    [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat()
}

/// Sends `messages`, and returns the first error. The kernel has answered when the send returns.
pub(super) fn send(socket: &OwnedFd, messages: &[Vec<u8>]) -> io::Result<()> {
    // With an address, the kernel asks only what the sender may do, and not also the socket's maker.
    sendto(socket, &messages.concat(), SendFlags::empty(), &SocketAddrNetlink::new(0, 0))?;
    let mut reply = [0; 20];
    match recv(socket, &mut reply, RecvFlags::DONTWAIT) {
        Err(Errno::AGAIN) => Ok(()),
        Err(error) => Err(error.into()),
        Ok(_) => {
            let [.., a, b, c, d] = reply;
            Err(io::Error::from_raw_os_error(i32::from_ne_bytes([a, b, c, d]).wrapping_neg()))
        }
    }
}

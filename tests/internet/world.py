"""Starts every server, on all of the world's addresses, and prints a line when they listen."""

import resource
import socket
from hashlib import sha256

import names
import packages
import proxy
import web
from common import log, over_tls, serve, serve_datagrams


def echo(client: socket.socket) -> None:
    while data := client.recv(65536):
        log("tcp", data[:200])
        client.sendall(data)


def speak_first(client: socket.socket) -> None:
    client.sendall(b"220 ready\n")
    echo(client)


def digest(client: socket.socket) -> str:
    whole = sha256()
    while data := client.recv(65536):
        whole.update(data)
    return whole.hexdigest()


def answer_after_the_end(client: socket.socket) -> None:
    client.sendall(digest(client).encode())


def end_then_listen(client: socket.socket) -> None:
    client.sendall(b"done")
    client.shutdown(socket.SHUT_WR)
    log("heard", digest(client))


def echo_datagram(data: bytes) -> bytes:
    log("udp", data)
    return data


most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
packages.make_repository()
serve(7, echo)
serve(25, speak_first)
serve(53, names.answer_stream)
serve(80, web.attend)
serve(443, over_tls(web.attend))
serve(3128, proxy.attend)
serve(3129, lambda client: proxy.attend(client, resigns=True))
serve(3130, over_tls(proxy.front))
serve(7001, answer_after_the_end)
serve(7002, end_then_listen)
serve(8000, web.attend)
serve(9443, over_tls(web.attend))
for address in "203.0.113.53", "198.51.100.53", "2001:db8:1::10":
    serve_datagrams(address, 53, names.answer)
for address in "203.0.113.10", "2001:db8:1::10":
    serve_datagrams(address, 443, echo_datagram)
print("ready", flush=True)

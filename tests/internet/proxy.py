"""A company's proxy. Its login is `ann` with any password that starts with `p@ss`.

It alone can resolve the names below hidden.test.
"""

import select
import socket
from base64 import b64decode
from urllib.parse import urlsplit

import web
from common import COMPANY, log, over_tls, spawn


def read_head(client: socket.socket) -> list[str]:
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        if not (byte := client.recv(1)):
            raise ConnectionAbortedError
        head += byte
    return head.decode().splitlines()[:-1]


def copy(source: socket.socket, sink: socket.socket) -> None:
    try:
        while data := source.recv(65536):
            sink.sendall(data)
    finally:
        sink.shutdown(socket.SHUT_WR)


def attend(client: socket.socket, resigns: bool = False) -> None:
    first, *lines = read_head(client)
    method, target, version = first.split()
    log("proxy", method, target)
    logins = [line for line in lines if line.lower().startswith("proxy-authorization:")]
    if not any(b64decode(line.split()[-1]).startswith(b"ann:p@ss") for line in logins):
        return client.sendall(b"HTTP/1.1 407 Who\r\nContent-Length: 0\r\n\r\n")
    is_tunnel = method == "CONNECT"
    url = urlsplit(f"//{target}" if is_tunnel else target)
    host, port = url.hostname or "", url.port or 80
    if is_tunnel and port == 80:
        return client.sendall(b"HTTP/1.1 403 No\r\nContent-Length: 0\r\n\r\n")
    place = ("198.51.100.20" if host.endswith(".hidden.test") else host, port)
    with socket.create_connection(place) as server:
        if is_tunnel:
            client.sendall(b"HTTP/1.1 200 Go on\r\n\r\n")
            if resigns and port == 443:
                # To a client, this is the same as a proxy that reads the request and passes it on.
                over_tls(web.attend, COMPANY)(client)
                return
        else:
            # One request for each connection, so that no later one goes by unread.
            kept = [line for line in lines if line not in logins]
            head = [f"{method} {url.path} {version}", "Connection: close", *kept, "", ""]
            server.sendall("\r\n".join(head).encode())
        upward = spawn(lambda: copy(client, server))
        copy(server, client)
        upward.join()


def front(client: socket.socket) -> None:
    """Leads to the proxy from behind TLS, whose streams two threads cannot share."""
    with socket.create_connection(("10.9.0.10", 3128)) as server:
        while True:
            # Not `select`, which takes no descriptor as high as those that a flood brings.
            ready = select.poll()
            ready.register(client, select.POLLIN)
            ready.register(server, select.POLLIN)
            source = client if ready.poll()[0][0] == client.fileno() else server
            if not (data := source.recv(65536)):
                return
            (server if source is client else client).sendall(data)

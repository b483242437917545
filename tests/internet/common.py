"""The log, TLS, and the loops that take connections and datagrams."""

import os
import socket
import ssl
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Thread

DIR = Path(sys.argv[1])
LOG = os.open(DIR / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)

Handler = Callable[[socket.socket], object]


def log(*words: object) -> None:
    """Call it before answering, so that a client that has its answer finds the line."""
    os.write(LOG, " ".join(map(str, words)).encode("unicode_escape") + b"\n")


def spawn(work: Callable[[], object]) -> Thread:
    def quietly() -> None:
        # Clients are cut off on purpose.
        with suppress(OSError):
            work()

    thread = Thread(target=quietly)
    thread.start()
    return thread


def serve(port: int, handler: Handler) -> None:
    listener = socket.create_server(
        ("::", port), family=socket.AF_INET6, backlog=4096, dualstack_ipv6=True
    )

    def attend(client: socket.socket) -> None:
        with client:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            log("accept", f"<{client.getsockname()[0].removeprefix('::ffff:')}>", port)
            handler(client)

    def accept() -> None:
        while True:
            spawn(partial(attend, listener.accept()[0]))

    spawn(accept)


def serve_datagrams(address: str, port: int, answer: Callable[[bytes], bytes]) -> None:
    server = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)
    server.bind((address, port))

    def receive() -> None:
        while True:
            data, sender = server.recvfrom(4096)
            server.sendto(answer(data), sender)

    spawn(receive)


def signed_by(authority: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(DIR / f"{authority}-server.pem")
    return context


PUBLIC, COMPANY = signed_by("public"), signed_by("company")


def choose_certificate(client: ssl.SSLSocket | ssl.SSLObject, name: str | None, _: object) -> None:
    log("sni", name)
    if name and name.endswith(".forged.test"):
        client.context = COMPANY


PUBLIC.sni_callback = choose_certificate


def over_tls(handler: Handler, context: ssl.SSLContext = PUBLIC) -> Handler:
    """Like many servers, it closes without TLS's own goodbye."""

    def secured(client: socket.socket) -> None:
        with context.wrap_socket(client, server_side=True) as secure:
            handler(secure)

    return secured

"""The clients that curl cannot play. The first argument names one."""

import os
import resource
import socket
import ssl
import struct
import sys
from hashlib import sha256
from urllib.request import Request, urlopen


def connect(host: str, port: str) -> socket.socket:
    return socket.create_connection((host, int(port)))


def talk(host: str, port: str, *messages: str) -> None:
    """Prints what comes back for each message. An empty one only listens."""
    server = connect(host, port)
    for message in messages:
        server.sendall(message.encode().decode("unicode_escape").encode())
        print(server.recv(65536).decode().strip(), flush=True)


def hosts(host: str, port: str, *claims: str) -> None:
    """Asks for each host in turn, on one connection."""
    stream = connect(host, port).makefile("rw")
    for claim in claims:
        stream.write(f"GET / HTTP/1.1\r\nHost: {claim}\r\n\r\n")
        stream.flush()
        print(next(line for line in stream if line.startswith("hello")), end="", flush=True)


def datagram(host: str, port: str, text: str) -> None:
    family, kind, _, _, place = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    server = socket.socket(family, kind)
    server.connect(place)
    server.send(text.encode())
    print(server.recv(4096).decode())


def dns(transport: str, server: str, name: str, kind: str) -> None:
    """Prints the reply's code, whether it was truncated, and its records as they are."""
    labels = b"".join(bytes([len(it)]) + it.encode() for it in name.split("."))
    query = struct.pack("!6H", 7, 0x100, 1, 0, 0, 0) + labels + struct.pack("!BHH", 0, int(kind), 1)
    if transport == "tcp":
        stream = connect(server, "53").makefile("rwb")
        stream.write(struct.pack("!H", len(query)) + query)
        stream.flush()
        reply = stream.read(int.from_bytes(stream.read(2), "big"))
    else:
        link = socket.socket(
            socket.AF_INET6 if ":" in server else socket.AF_INET, socket.SOCK_DGRAM
        )
        link.connect((server, 53))
        link.send(query)
        reply = link.recv(4096)
    print(f"code={reply[3] & 15} truncated={reply[2] >> 1 & 1}", reply[len(query) :])


def half_close(host: str) -> None:
    """Ends each direction first, and prints the hash that the second server should have."""
    data = b"\0" + os.urandom(3_000_000)
    server = connect(host, "7001")
    server.sendall(data)
    server.shutdown(socket.SHUT_WR)
    assert server.makefile().read() == sha256(data).hexdigest()
    server = connect(host, "7002")
    assert server.makefile().read() == "done"
    server.sendall(data)
    server.close()
    print(sha256(data).hexdigest())


def strict_context() -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    return context


def fetch(url: str) -> None:
    """Prints a body as it comes, like a client that takes any clean close for its end."""
    request = Request(url, headers={"Authorization": f"Bearer {os.environ.get('TOKEN')}"})
    with urlopen(request, context=strict_context()) as reply:
        while part := reply.read1():
            sys.stdout.buffer.write(part)
            sys.stdout.flush()


def websocket(host: str, port: str) -> None:
    """Prints the server's two greetings and its echo."""
    server = connect(host, port)
    if port == "443":
        server = strict_context().wrap_socket(server, server_hostname=host)
    server.sendall(
        f"GET /socket HTTP/1.1\r\nHost: {host}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        f"Sec-WebSocket-Key: a2V5\r\nAuthorization: Bearer {os.environ['TOKEN']}\r\n\r\n".encode()
    )
    stream = server.makefile("rb")
    assert b" 101 " in stream.readline()
    while stream.readline().strip():
        pass
    server.sendall(b"\x81\x84\0\0\0\0echo")
    message = b""
    while message != b"echo":
        kind, length = stream.read(2)
        data = stream.read(length)
        if not kind & 8:
            message = data if kind & 7 else message + data
            if kind & 0x80:
                print(message.decode())


def flood(host: str) -> None:
    """Holds all the connections that it gets out of 1,500, and tries for more until told to stop."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    address, held = socket.gethostbyname(host), []
    for attempt in range(20_000):
        try:
            server = connect(address, "25")
            if server.recv(99):
                held.append(server)
        except ConnectionError:
            pass
        if attempt == 1499:
            print("holding", len(held), flush=True)
        if os.path.exists("/tmp/stop"):
            break
    held[0].sendall(b"\0alive")
    assert held[0].recv(99) == b"\0alive"


globals()[sys.argv[1]](*sys.argv[2:])

"""The web server, which answers for any host.

Every path is also served below /private, to a request with a credential that starts with `real-`.
"""

import gzip
import json
import socket
import time
from base64 import b64decode, b64encode
from collections.abc import Iterator
from hashlib import sha1, sha256
from http.server import BaseHTTPRequestHandler
from socketserver import BaseServer
from urllib.parse import quote

import packages
from common import log


def pattern(size: int) -> Iterator[bytes]:
    """What `yes 0123456 | head -c SIZE` prints."""
    block = b"0123456\n" * 8192
    return (block[: size - start] for start in range(0, size, len(block)))


class Web(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, format: str, *args: object) -> None:
        pass

    def credential(self) -> str:
        scheme, _, value = self.headers.get("Authorization", "").partition(" ")
        return b64decode(value).decode().partition(":")[2] if scheme == "Basic" else value

    def body(self) -> Iterator[bytes]:
        if self.headers["Transfer-Encoding"] == "chunked":
            while size := int(self.rfile.readline().strip() or "0", 16):
                yield self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        left = int(self.headers.get("Content-Length", 0))
        while left and (part := self.rfile.read(min(left, 65536))):
            left -= len(part)
            yield part

    def begin(self, status: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def reply(self, body: bytes, status: int = 200, headers: dict[str, str] | None = None) -> None:
        self.begin(status, {"Content-Length": str(len(body)), **(headers or {})})
        if self.command != "HEAD":
            self.wfile.write(body)

    def answer(self) -> None:
        host, token = self.headers["Host"], self.credential()
        log("http", host, self.command, self.path, f"credential={token}", self.headers.items())
        whole, _, query = self.path.partition("?")
        path = whole.removeprefix("/private").replace("/./", "/")
        if path == "/sum" and (whole == path or token.startswith("real-")):
            digest = sha256()
            for part in self.body():
                digest.update(part)
            return self.reply(f"{digest.hexdigest()}  -\n".encode())
        body = b"".join(self.body())
        if body:
            log("body", host, body[:200])
        if whole.startswith("/private") and not token.startswith("real-"):
            return self.reply(b"who?\n", 401, {"WWW-Authenticate": 'Basic realm="private"'})
        match path.split("/")[1:]:
            case ["echo"]:
                forms = [token, quote(token, safe=""), b64encode(token.encode()).decode()]
                text = json.dumps([self.headers.items(), body.decode(), forms])
                self.reply(text.encode(), headers={"X-Seen": token})
            case ["gzip"]:
                self.reply(gzip.compress(token.encode()), headers={"Content-Encoding": "gzip"})
            case ["redirect"]:
                self.reply(b"", 302, {"Location": query})
            case ["bytes", size]:
                self.begin(200, {"Content-Length": size})
                self.wfile.writelines(pattern(int(size)))
            case ["closing" | "cut" | "endless" as ending, size]:
                self.until_close(int(size), ending)
            case ["events"]:
                self.events(token)
            case ["socket"]:
                self.websocket(token)
            case ["npm", "greet"]:
                self.reply(packages.npm_document(f"https://{host}{whole.removesuffix('/greet')}"))
            case ["git", *_]:
                self.git(path.removeprefix("/git"), query, body)
            case ["pypi" | "npm" | "apt" | "v2" as kind, *_]:
                media = {"pypi": "text/html", "v2": packages.MANIFEST}.get(kind, "text/plain")
                status = 200 if path in packages.FILES else 404
                self.reply(packages.FILES.get(path, b""), status, {"Content-Type": media})
            case _:
                self.reply(f"hello {host}\n".encode())

    do_GET = do_HEAD = do_POST = do_PUT = do_TRACE = answer

    def until_close(self, size: int, ending: str) -> None:
        """A body that only the end of the connection delimits, as HTTP/1.0 has it."""
        self.close_connection = True
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        self.wfile.writelines(pattern(size))
        if ending == "endless":
            self.rfile.read()
        elif ending == "cut":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, b"\1" + bytes(7))

    def events(self, token: str) -> None:
        """One event, a byte at a time, in a stream that never ends."""
        self.begin(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for byte in f"data: {token}\n\n".encode():
            self.wfile.write(b"1\r\n%c\r\n" % byte)
            time.sleep(0.001)
        self.rfile.read()

    def websocket(self, token: str) -> None:
        """Sends the credential whole and then in fragments, and echoes short messages."""
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = {"Sec-WebSocket-Accept": b64encode(sha1(key.encode()).digest()).decode()}
        self.begin(101, {"Connection": "Upgrade", "Upgrade": "websocket", **accept})
        self.close_connection = True

        def send(kind: int, data: bytes) -> None:
            self.wfile.write(bytes([kind, len(data)]) + data)

        text = token.encode()
        for kind, data in (0x81, text), (0x01, text[:9]), (0x89, b""), (0x80, text[9:]):
            send(kind, data)
        while len(head := self.rfile.read(6)) == 6:
            masked = self.rfile.read(head[1] & 0x7F)
            send(head[0], bytes(byte ^ head[2 + at % 4] for at, byte in enumerate(masked)))

    def git(self, path: str, query: str, body: bytes) -> None:
        request = {
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
        }
        headers, reply = packages.git(request, body)
        self.reply(reply, int(headers.pop("Status", "200")[:3]), headers)


def attend(client: socket.socket) -> None:
    Web(client, ("", 0), BaseServer(("", 0), Web))

"""The name server. Every name in a zone has the same records, so each test can make up its own."""

import socket
import struct
from ipaddress import ip_address

from common import log

ZONES = {
    "web.test": ["203.0.113.10", "2001:db8:1::10"],
    "other.test": ["203.0.113.10"],
    # Its certificate is from an authority that the system does not trust.
    "forged.test": ["203.0.113.10"],
    # No certificate names it.
    "misnamed.test": ["203.0.113.10"],
    "far.test": ["198.51.100.10"],
    "six.test": ["2001:db8:2::10"],
    "private.test": ["10.9.0.10"],
    "corp.test": ["10.9.0.10"],
    "mapped.test": ["::ffff:10.9.0.10"],
    "loopback.test": ["127.0.0.1", "::1"],
    # The machine that runs pinfold.
    "self.test": ["203.0.113.1", "2001:db8:1::1"],
}
A, MX, TXT, AAAA, SRV = 1, 15, 16, 28, 33
MAIL = b"\x04mail\x03web\x04test\0"
SERVICES = {
    MX: [struct.pack("!H", 10) + MAIL],
    SRV: [struct.pack("!3H", 1, 2, 25) + MAIL],
    TXT: [b"\x0bsome-policy"],
}


def answer(query: bytes, room: int = 512) -> bytes:
    labels, end = [], 12
    while length := query[end]:
        labels.append(query[end + 1 : end + 1 + length].decode("latin-1").lower())
        end += 1 + length
    (kind,) = struct.unpack_from("!H", query, end + 1)
    log("dns", ".".join(labels), kind)
    addresses = [ip_address(it) for it in ZONES.get(".".join(labels[-2:]), [])]
    records = [it.packed for it in addresses if kind == (A if it.version == 4 else AAAA)]
    records += SERVICES.get(kind, []) if addresses else []
    if kind == TXT and labels[0] == "long":
        records += [b"\xc8" + bytes([letter]) * 200 for letter in b"abcdef"]
    flags = 0x8180 if addresses else 0x8183
    body = b"".join(struct.pack("!3HIH", 0xC00C, kind, 1, 60, len(it)) + it for it in records)
    if end + 5 + len(body) > room:
        flags, records, body = flags | 0x200, [], b""
    return query[:2] + struct.pack("!5H", flags, 1, len(records), 0, 0) + query[12 : end + 5] + body


def answer_stream(client: socket.socket) -> None:
    with client.makefile("rb") as reader:
        while length := reader.read(2):
            reply = answer(reader.read(int.from_bytes(length, "big")), 65535)
            client.sendall(len(reply).to_bytes(2, "big") + reply)

"""Netlink, by which the kernel's routes and packet rules are set, and its sockets looked up."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator

ROUTE, SOCK_DIAG, NETFILTER = 0, 4, 12
CREATE, APPEND = 0x400, 0x800

_REQUEST = 0x1
_ERROR, _DONE = 2, 3
_NESTED = 0x8000
_HEADER = struct.Struct("=IHHII")


def attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("=HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def nested(kind: int, *attributes: bytes) -> bytes:
    return attribute(kind | _NESTED, b"".join(attributes))


def message(kind: int, flags: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return _HEADER.pack(_HEADER.size + len(body), kind, _REQUEST | flags, 0, 0) + body


def request(sock: socket.socket, messages: bytes) -> list[bytes]:
    """Send messages on a non-blocking socket, and return the replies' bodies. Raises the first error.

    The kernel does the work within these calls, so there is never anything to wait for.
    """
    sock.send(messages)
    replies: list[tuple[int, bytes]] = []
    with contextlib.suppress(BlockingIOError):
        while True:
            replies += _split(sock.recv(1 << 15))
    for kind, body in replies:
        if kind == _ERROR and (code := -struct.unpack_from("=i", body)[0]):
            raise OSError(code, os.strerror(code))
    return [body for kind, body in replies if kind not in (_ERROR, _DONE)]


def _split(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(data):
        size, kind, *_ = _HEADER.unpack_from(data, at)
        yield kind, data[at + _HEADER.size : at + size]
        at += size + -size % 4

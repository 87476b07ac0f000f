"""Messages between the host and the kernel. Each is a list of byte strings, and the first is its type.

The kernel's messages travel inside its stdout and stderr, behind a marker that is new for each kernel. So
they stay in order with the output, and what C code or a child process writes needs no thread to forward it.
"""

from __future__ import annotations

import _thread
import os
import select

MARKER_SIZE = 16
MAX_DISPLAYS = 200
MAX_DISPLAY_BYTES = 32 << 20
MAX_MIME_TYPES = 32
MAX_VARIABLE_BYTES = 1 << 30
"""For all of a cell's inputs, and for all of its outputs."""
VARIABLE_CHUNK = 1 << 20
"""A variable crosses in chunks of this size. Only its last one is shorter."""

_FIRST, _LAST = 1, 2
_HEADER_SIZE = MARKER_SIZE + 3
# Linux writes up to 4096 bytes to a pipe in one piece, whoever else is writing to it.
_MAX_BODY = 4096 - _HEADER_SIZE
_MAX_MESSAGE = MAX_DISPLAY_BYTES + (1 << 20)


class BadMessage(Exception):
    """A message is malformed or too large."""


def pack(*fields: bytes) -> bytes:
    return b"".join(len(field).to_bytes(4, "big") + field for field in fields)


def unpack(data: bytes, max_fields: int) -> list[bytes]:
    fields: list[bytes] = []
    at = 0
    while at < len(data):
        start, at = at + 4, at + 4 + int.from_bytes(data[at : at + 4], "big")
        if at > len(data) or len(fields) == max_fields:
            raise BadMessage
        fields.append(data[start:at])
    return fields


def encode(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")


def shorten(data: bytes, max_bytes: int) -> bytes:
    if len(data) <= max_bytes:
        return data
    half = (max_bytes - 50) // 2
    return data[:half] + f"\n[... {len(data) - 2 * half:,} bytes left out ...]\n".encode() + data[-half:]


def is_binary(mime: str) -> bool:
    return mime == "application/pdf" or (mime.startswith("image/") and not mime.endswith("+xml"))


class Sender:
    """Writes the kernel's messages, to a duplicate of `fd`, since a cell may redirect or close 1 and 2."""

    def __init__(self, fd: int, marker: bytes) -> None:
        self.fd = os.dup(fd)
        self._marker = marker
        self._lock = _thread.allocate_lock()

    def send(self, *fields: bytes) -> None:
        data = pack(*fields)
        with self._lock:
            for at in range(0, len(data), _MAX_BODY):
                body = data[at : at + _MAX_BODY]
                flags = _FIRST * (at == 0) | _LAST * (at + _MAX_BODY >= len(data))
                self._write(self._marker + bytes([flags]) + len(body).to_bytes(2, "big") + body)

    def _write(self, frame: bytes) -> None:
        while True:
            try:
                os.write(self.fd, frame)
                return
            except BlockingIOError:
                # A child, such as Node, has made the pipe non-blocking for all who share it.
                select.select([], [self.fd], [])


class Splitter:
    """Splits one of the kernel's streams, on the host, into output (bytes) and messages (lists)."""

    def __init__(self, marker: bytes) -> None:
        self.pending = b""
        """Bytes that may be the start of a frame."""
        self._marker = marker
        self._message = bytearray()

    def feed(self, data: bytes) -> list[bytes | list[bytes]]:
        found: list[bytes | list[bytes]] = []
        data, done = self.pending + data, 0
        while True:
            at = self._next_frame(data, done)
            if at > done:
                found.append(data[done:at])
            body = at + _HEADER_SIZE
            done = body + int.from_bytes(data[body - 2 : body], "big")
            if done > len(data):
                self.pending = data[at:]
                return found
            flags = data[at + MARKER_SIZE]
            if flags & _FIRST:
                # An interrupt may have cut the previous message short.
                self._message.clear()
            self._message += data[body:done]
            if len(self._message) > _MAX_MESSAGE:
                raise BadMessage
            if flags & _LAST:
                found.append(unpack(bytes(self._message), 1 + 2 * MAX_MIME_TYPES))
                self._message.clear()

    def _next_frame(self, data: bytes, start: int) -> int:
        at = data.find(self._marker, start)
        if at >= 0:
            return at
        # The marker's first byte is in it only once, and never in UTF-8. So text is never held back.
        at = data.rfind(self._marker[:1], max(start, len(data) - MARKER_SIZE))
        return at if at >= 0 and self._marker.startswith(data[at:]) else len(data)

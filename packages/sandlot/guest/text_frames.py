"""The link as lines of text, for streams that mangle bytes, repeat a write, or lose a part.

    D OFFSET LENGTH BASE64    the link's bytes from that offset
    NAME OFFSET NUMBER .      a note, sent when that many bytes had been

A line that is damaged or repeated is passed over. A loss shows as a gap in the offsets.
"""

from __future__ import annotations

import binascii

from .wire import BadFrame

_PER_LINE = 48 << 10
_MAX_LINE = 128 << 10


class TextFramer:
    """Encodes one end's bytes as lines, and decodes the other end's."""

    def __init__(self) -> None:
        self._sent = 0
        self._received = 0
        self._rest = b""

    def encode(self, data: bytes) -> bytes:
        # The first newline ends any line that a failed write left half done.
        lines = [b"\n"]
        for start in range(0, len(data), _PER_LINE):
            part = data[start : start + _PER_LINE]
            lines.append(b"D %d %d %s" % (self._sent, len(part), binascii.b2a_base64(part)))
            self._sent += len(part)
        return b"".join(lines)

    def encode_note(self, name: bytes, number: int = 0) -> bytes:
        return b"\n%s %d %d .\n" % (name, self._sent, number)

    def decode(self, text: bytes) -> list[tuple[bytes, int, bytes]]:
        """Return the name, number and data of each new, intact line."""
        *lines, rest = (self._rest + text).split(b"\n")
        self._rest = rest if len(rest) <= _MAX_LINE else b""
        found = []
        for line in lines:
            try:
                name, first, second, body = line.split()
                offset, number = int(first), int(second)
                data = binascii.a2b_base64(body) if name == b"D" else b""
            except ValueError:
                continue
            if name == b"D" and len(data) != number:
                continue
            if offset > self._received:
                raise BadFrame("a stream with a part missing")
            if offset == self._received:
                self._received += len(data)
                found.append((name, number, data))
        return found

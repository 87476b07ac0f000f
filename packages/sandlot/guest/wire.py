"""The frames that cross the link between a keeper and its guest, and the JSON in them.

A frame is a kind (1 byte), a channel (4 bytes), a length (4 bytes) and a body. Numbers are
big-endian. The host opens odd channels and the guest even ones; channel 0 carries the greeting.
"""

from __future__ import annotations

import _json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VERSION = 1
# In a box with one id, where a process asks the host for a user namespace. A request has the inode of the
# sender's own namespace, and the uid and gid that it wants.
NAMESPACE_SOCKET = "/opt/sandlot/shared/users.sock"
NAMESPACE_REQUEST = "=QII"
# In a box with many ids, where `sudo` asks the guest to run a program.
SUDO_SOCKET = "\0sandlot-sudo"
# In the `sudo` that a guest is given to write, this stands for the path of its Python.
OWN_PYTHON = "@PYTHON@"

HELLO = 1  # JSON: the version and, from the host, the guest's settings
OPEN = 2  # JSON: {"op": ..., arguments}
DATA = 3  # bytes: stdin, stdout or a file's content
STDERR = 4  # bytes
EOF = 5  # the sender has no more data for this channel
CREDIT = 6  # 4 bytes: the receiver has made room for that much more
CONTROL = 7  # JSON: a signal, a terminal size, or that a command has started
CLOSE = 8  # JSON: the outcome. From the side that opened the channel, a request to give up

CHUNK = 256 << 10
WINDOW = 1 << 20
# What a command left in its pipes is sent without waiting for credit, so that a stalled reader
# cannot delay its exit status. Linux lets a pipe grow to 1 MiB.
MAX_PIPE_SIZE = 1 << 20
MAX_OVERRUN = 2 * MAX_PIPE_SIZE + 4 * CHUNK
MAX_FROM_GUEST = CHUNK
MAX_FROM_HOST = 128 << 20

_HEADER = 9
# Charged for each data frame, so that a flood of tiny frames is bounded in memory too.
_FRAME_COST = 128


class BadFrame(Exception):
    """The other side broke the protocol."""


def frame(kind: int, channel: int, body: bytes = b"") -> bytes:
    return (kind << 64 | channel << 32 | len(body)).to_bytes(_HEADER, "big") + body


def credit_frame(channel: int, amount: int) -> bytes:
    return frame(CREDIT, channel, amount.to_bytes(4, "big"))


def cost(data: bytes) -> int:
    """How much of a channel's window a data frame takes."""
    return len(data) + _FRAME_COST


class Decoder:
    """Cuts a byte stream into frames. A length over `max_length` is refused before its body arrives."""

    def __init__(self, max_length: int) -> None:
        self._max_length = max_length
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[tuple[int, int, bytes]]:
        buffer = self._buffer
        buffer += data
        frames = []
        while len(buffer) >= _HEADER:
            header = int.from_bytes(buffer[:_HEADER], "big")
            kind, channel, length = header >> 64, header >> 32 & 0xFFFFFFFF, header & 0xFFFFFFFF
            if not HELLO <= kind <= CLOSE:
                raise BadFrame(f"a frame of unknown kind {kind}")
            if length > self._max_length:
                raise BadFrame(f"a frame of {length} bytes")
            end = _HEADER + length
            if len(buffer) < end:
                break
            frames.append((kind, channel, bytes(buffer[_HEADER:end])))
            del buffer[:end]
        return frames


class _ScannerOptions:
    """The settings that the C scanner reads."""

    strict = True
    object_hook = object_pairs_hook = array_hook = None
    parse_int = int
    parse_float = parse_constant = float


# JSON through the C accelerator alone: the `json` package imports `re`, which would slow every box's start.
_c: Any = _json
_scan = _c.make_scanner(_ScannerOptions)
_encode = _c.make_encoder(None, repr, _c.encode_basestring_ascii, None, ":", ",", False, False, False)


def dumps(value: object) -> bytes:
    return "".join(_encode(value, 0)).encode()


def loads(body: bytes) -> Any:
    return _scan(body.decode(), 0)[0]

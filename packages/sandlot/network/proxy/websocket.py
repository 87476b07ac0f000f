"""Masking what a WebSocket server sends, message by message."""

import asyncio
import struct

from ...boxes.interface import Connection
from .masking import Masker, Unmaskable

_FINAL, _RESERVED, _CONTROL, _MASKED = 0x80, 0x70, 0x08, 0x80
# A longer frame is passed on as several, which the protocol allows.
_MAX_FRAME = 1 << 20


class _Reader:
    """Reads exact counts of bytes from a connection."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._buffer = bytearray()

    async def read(self, count: int) -> bytes:
        while len(self._buffer) < count:
            if not (data := await self._connection.read()):
                raise EOFError
            self._buffer += data
        taken = bytes(self._buffer[:count])
        del self._buffer[:count]
        return taken


async def relay_frames(server: Connection, client: Connection, masker: Masker) -> None:
    """Pass the server's frames to the client until the server ends. Raises `Unmaskable`."""
    reader = _Reader(server)
    try:
        while True:
            await _relay_frame(reader, client, masker)
            # Nothing here waits while data keeps coming, and other boxes share this thread.
            await asyncio.sleep(0)
    except EOFError:
        await client.end()


async def _relay_frame(reader: _Reader, client: Connection, masker: Masker) -> None:
    flags, left = await reader.read(2)
    if flags & _RESERVED or left & _MASKED or (flags & _CONTROL and left > 125):
        raise Unmaskable("its WebSocket frames are compressed or malformed")
    if left > 125:
        left = int.from_bytes(await reader.read(2 if left == 126 else 8))
    if flags & _CONTROL:
        # It may come between the frames of a message, and is no part of that.
        await client.write(_frame(flags, masker.mask(await reader.read(left))))
        return
    while left > _MAX_FRAME:
        await client.write(_frame(flags & ~_FINAL, masker.feed(await reader.read(_MAX_FRAME))))
        flags, left = flags & _FINAL, left - _MAX_FRAME
        await asyncio.sleep(0)
    payload = masker.feed(await reader.read(left))
    await client.write(_frame(flags, payload + masker.finish() if flags & _FINAL else payload))


def _frame(flags: int, payload: bytes) -> bytes:
    if len(payload) < 126:
        return bytes([flags, len(payload)]) + payload
    if len(payload) < 1 << 16:
        return struct.pack("!BBH", flags, 126, len(payload)) + payload
    return struct.pack("!BBQ", flags, 127, len(payload)) + payload

"""Masking the body of an HTTP answer: plain, compressed, or a range of a larger one."""

import zlib
from collections import deque
from collections.abc import Iterator

from .masking import Masker, Unmaskable

_CHUNK_SIZE = 256 << 10
_MAX_BUFFERED = 16 << 20


class Body:
    """A body that is masked as it comes. Each method gives what may be sent to the client now."""

    def __init__(self, masker: Masker) -> None:
        self._masker = masker

    @property
    def is_holding(self) -> bool:
        return bool(self._masker.held)

    def feed(self, data: bytes) -> Iterator[bytes]:
        yield self._output(self._masker.feed(data))

    def pause(self) -> bytes:
        return self._output(self._masker.pause())

    def finish(self) -> bytes:
        return self._output(self._masker.finish())

    def _output(self, masked: bytes) -> bytes:
        return masked


class TrimmedBody(Body):
    """The `length` bytes after the first `skip`. The rest was fetched to find a value across the edges."""

    def __init__(self, masker: Masker, skip: int, length: int) -> None:
        super().__init__(masker)
        self._skip, self._left = skip, length

    def _output(self, masked: bytes) -> bytes:
        wanted = masked[self._skip : self._skip + self._left]
        self._skip, self._left = max(0, self._skip - len(masked)), self._left - len(wanted)
        return wanted


class DecodedBody(Body):
    """A compressed body, given out decompressed."""

    def __init__(self, masker: Masker) -> None:
        super().__init__(masker)
        self._inflater = _Inflater()

    def feed(self, data: bytes) -> Iterator[bytes]:
        return map(self._masker.feed, self._inflater.feed(data))

    def finish(self) -> bytes:
        if self._inflater.is_incomplete:
            raise Unmaskable("its compressed body is cut short")
        return super().finish()


class CheckedBody(Body):
    """A compressed body whose bytes must not change. Each part waits until its content is found clean."""

    def __init__(self, masker: Masker) -> None:
        super().__init__(masker.copy(_refuse))
        # gzip's header has room for a name and a comment.
        self._outer = masker.copy()
        self._inflater = _Inflater()
        self._parts: deque[tuple[int, bytes]] = deque()
        self._decoded = self._cleared = self._waiting = 0

    @property
    def is_holding(self) -> bool:
        return super().is_holding or bool(self._outer.held)

    def feed(self, data: bytes) -> Iterator[bytes]:
        for piece in self._inflater.feed(data):
            self._decoded += len(piece)
            yield self._output(self._masker.feed(piece))
        self._parts.append((self._decoded, data))
        self._waiting += len(data)
        if self._waiting > _MAX_BUFFERED:
            raise Unmaskable("its compressed body is malformed")
        yield self._output(b"")

    def pause(self) -> bytes:
        return super().pause() + self._outer.pause()

    def finish(self) -> bytes:
        return super().finish() + self._outer.finish()

    def _output(self, masked: bytes) -> bytes:
        self._cleared += len(masked)
        ready = bytearray()
        while self._parts and self._parts[0][0] <= self._cleared:
            ready += self._parts.popleft()[1]
        self._waiting -= len(ready)
        return self._outer.feed(bytes(ready))


class _Inflater:
    """Decompresses gzip or zlib streams, one after another, in pieces of a bounded size."""

    def __init__(self) -> None:
        self._stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
        self.is_incomplete = False

    def feed(self, data: bytes) -> Iterator[bytes]:
        piece = b""
        while data or (self.is_incomplete and len(piece) == _CHUNK_SIZE):
            try:
                piece = self._stream.decompress(data, _CHUNK_SIZE)
            except zlib.error:
                raise Unmaskable("its compressed body is malformed") from None
            data, self.is_incomplete = self._stream.unconsumed_tail, not self._stream.eof
            if self._stream.eof:
                data, self._stream = self._stream.unused_data, zlib.decompressobj(zlib.MAX_WBITS | 32)
            yield piece


def _refuse(_: bytes) -> None:
    raise Unmaskable("its compressed body holds a secret's value. A client that accepts gzip gets it masked")

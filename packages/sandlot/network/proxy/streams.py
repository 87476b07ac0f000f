"""Wrappers that add TLS, counting or masking to a connection, and copying between connections."""

import asyncio
import contextlib
import ssl
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from ...boxes.interface import Connection
from .masking import Masker

T = TypeVar("T")
# How long a stream is silent before what masking holds back is passed on.
QUIET_TIME = 0.25
_DRAIN_TIME = 2.0
_TLS_RECORD = 16 << 10


class Wrapper(Connection):
    """Delegates to `inner`. The first read returns `early`, which was read from it ahead of time."""

    def __init__(self, inner: Connection, early: bytes = b"") -> None:
        self._inner = inner
        self._early = early

    async def read(self) -> bytes:
        early, self._early = self._early, b""
        return early or await self._inner.read()

    async def write(self, data: bytes) -> None:
        await self._inner.write(data)

    async def end(self) -> None:
        await self._inner.end()

    def close(self) -> None:
        self._inner.close()


class ReadAhead(Wrapper):
    """Lets a caller wait for the first read to be ready, and give up waiting, without losing its data."""

    def __init__(self, inner: Connection) -> None:
        super().__init__(inner)
        self._first: asyncio.Task[bytes] | None = None

    def first_read(self) -> asyncio.Task[bytes]:
        """Start to read. The next `read` returns the result."""
        self._first = asyncio.create_task(self._inner.read())
        # Its error is raised by `read`, or else matters to nobody.
        self._first.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._first

    async def read(self) -> bytes:
        if self._first is None:
            return await self._inner.read()
        await asyncio.wait([self._first])
        first, self._first = self._first, None
        return first.result()

    def stop_reading(self) -> None:
        if self._first:
            self._first.cancel()
            self._first = None

    def close(self) -> None:
        self.stop_reading()
        super().close()


class EndWatcher(Wrapper):
    """Calls `on_end` when the peer has finished sending."""

    def __init__(self, inner: Connection, on_end: Callable[[], None]) -> None:
        super().__init__(inner)
        self._ended = False
        self._on_end = on_end

    async def end(self) -> None:
        self._ended = True
        await super().end()

    async def read(self) -> bytes:
        if not (data := await super().read()):
            self._on_end()
        return data

    async def drain(self) -> None:
        """Discard input. Closing with any unread resets the connection, and the client loses its response."""
        async with asyncio.timeout(_DRAIN_TIME):
            while self._ended and await self.read():  # noqa: ASYNC110
                await asyncio.sleep(0)


class ByteCounter(Wrapper):
    """Calls `count` with the numbers of bytes sent and received."""

    def __init__(self, inner: Connection, count: Callable[[int, int], None]) -> None:
        super().__init__(inner)
        self._count = count

    async def read(self) -> bytes:
        data = await self._inner.read()
        self._count(0, len(data))
        return data

    async def write(self, data: bytes) -> None:
        self._count(len(data), 0)
        await self._inner.write(data)


class TlsStream(Wrapper):
    """TLS over any connection, since asyncio's needs a socket. With a `name`, it is the client."""

    def __init__(self, inner: Connection, context: ssl.SSLContext, name: str | None = None) -> None:
        super().__init__(inner)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, name is None, name)
        self._sending = asyncio.Lock()

    async def handshake(self) -> None:
        await self._drive(self._tls.do_handshake)

    async def read(self) -> bytes:
        try:
            parts = [await self._drive(lambda: self._tls.read(_TLS_RECORD))]
        except (ssl.SSLZeroReturnError, ssl.SSLEOFError):
            # Few servers close TLS properly. HTTP's own framing catches what is cut short.
            return b""
        with contextlib.suppress(ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            while parts[-1] and self._incoming.pending:
                parts.append(self._tls.read(_TLS_RECORD))
        return b"".join(parts)

    async def write(self, data: bytes) -> None:
        await self._drive(lambda: self._tls.write(data))

    async def end(self) -> None:
        with contextlib.suppress(ssl.SSLError):
            self._tls.unwrap()
        await self._flush()
        await self._inner.end()

    async def _drive(self, step: Callable[[], T]) -> T:
        while True:
            try:
                result = step()
            except ssl.SSLWantReadError:
                await self._flush()
                if data := await self._inner.read():
                    self._incoming.write(data)
                else:
                    self._incoming.write_eof()
            else:
                await self._flush()
                return result

    async def _flush(self) -> None:
        if self._outgoing.pending:
            async with self._sending:
                await self._inner.write(self._outgoing.read())


class MaskedStream(Wrapper):
    """Masks what is read in an unknown protocol. Held bytes are released when the peer goes quiet."""

    def __init__(self, inner: Connection, masker: Masker) -> None:
        super().__init__(inner)
        self._masker = masker

    async def read(self) -> bytes:
        while True:
            try:
                async with asyncio.timeout(QUIET_TIME if self._masker.held else None):
                    data = await self._inner.read()
            except TimeoutError:
                if not self._masker.held:
                    raise
                data = b""
            if not data:
                return self._masker.finish()
            if masked := self._masker.feed(data) + self._masker.pause():
                return masked


async def copy_stream(source: Connection, sink: Connection) -> None:
    while data := await source.read():
        await sink.write(data)
        # Neither call waits while data keeps coming, and other boxes share this thread.
        await asyncio.sleep(0)
    await sink.end()


async def run_together(*jobs: Coroutine[Any, Any, None]) -> None:
    """Run these to their ends. The first error stops the others, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            for job in jobs:
                group.create_task(job)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def peek_tls_name(connection: Connection, first: bytes, max_bytes: int) -> tuple[str | None, bytes]:
    """The server name in the ClientHello that starts with `first`, and all that was read to find it."""
    names: list[str | None] = []

    def note(_: object, name: str | None, __: object) -> int:
        names.append(name)
        return ssl.ALERT_DESCRIPTION_INTERNAL_ERROR

    # OpenSSL does the parsing, so that a message cut into odd records is read as a server would read it.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = note
    incoming = ssl.MemoryBIO()
    tls = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    seen = data = first
    while data and len(seen) <= max_bytes + len(data):
        incoming.write(data)
        try:
            tls.do_handshake()
        except ssl.SSLWantReadError:
            data = await connection.read()
            seen += data
        except ssl.SSLError:
            break
    if not names:
        raise ssl.SSLError("not a TLS greeting")
    return names[0], seen

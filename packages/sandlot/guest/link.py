"""The guest's end of the link: its event loop, its channels, and their flow control."""

from __future__ import annotations

import errno
import os
import select
import time

from . import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

Message = dict[str, "Any"]
# EPOLLIN and EPOLLOUT. The host imports this too, on systems that have no epoll.
READ, WRITE = 1, 4
READ_SIZE = 64 << 10


class RequestRefused(Exception):
    """A request failed for a reason that has no errno. The host writes the message."""

    def __init__(self, why: str, **detail: object) -> None:
        super().__init__(why)
        self.outcome = {"refused": why, **detail}


def error_outcome(error: Exception) -> Message:
    if isinstance(error, RequestRefused):
        return error.outcome
    if isinstance(error, MemoryError):
        return {"errno": "ENOMEM"}
    if isinstance(error, OSError) and error.errno and error.errno in errno.errorcode:
        return {"errno": errno.errorcode[error.errno]}
    return {"refused": "failed", "detail": repr(error)[:500]}


def write_all(fd: int, data: bytes | bytearray) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]


def read_available(fd: int) -> bytes | None:
    """Read without blocking. Returns b"" at the end, and None if there is nothing yet."""
    try:
        return os.read(fd, READ_SIZE)
    except BlockingIOError:
        return None
    except OSError:
        # How a terminal says that its last user has gone.
        return b""


class Loop:
    """Calls back when a descriptor is ready or a timer is due. asyncio would quadruple the boot time."""

    def __init__(self) -> None:
        # epoll reports descriptors in the order they became ready, which keeps stdout and stderr
        # in the order they were written as far as two pipes allow.
        self._epoll = select.epoll()
        self._watched: dict[int, Callable[[], None]] = {}
        self._timers: list[tuple[float, Callable[[], None]]] = []

    def watch(self, fd: int, callback: Callable[[], None], events: int = READ) -> None:
        if fd not in self._watched:
            self._epoll.register(fd, events)
        self._watched[fd] = callback

    def unwatch(self, fd: int) -> None:
        if self._watched.pop(fd, None) is not None:
            self._epoll.unregister(fd)

    def close(self, fd: int) -> None:
        self.unwatch(fd)
        os.close(fd)

    def discard(self, fd: int) -> None:
        """Read and drop until the end, then close."""

        def drop() -> None:
            if read_available(fd) == b"":
                self.close(fd)

        self.watch(fd, drop)

    def later(self, delay: float, callback: Callable[[], None]) -> None:
        self._timers.append((time.monotonic() + delay, callback))

    def run_once(self) -> None:
        """Wait for events, and handle them. Callbacks must tolerate a spurious call."""
        wait = -1.0
        if self._timers:
            wait = max(0.0, min(when for when, _ in self._timers) - time.monotonic())
        for fd, _ in self._epoll.poll(wait, 64):
            callback = self._watched.get(fd)
            if callback is not None:
                callback()
        if self._timers:
            now = time.monotonic()
            due = [callback for when, callback in self._timers if when <= now]
            self._timers = [timer for timer in self._timers if timer[0] > now]
            for callback in due:
                callback()


class GuestChannel:
    """One operation on the link. Subclasses override the events that they handle."""

    def __init__(self, link: GuestLink, number: int) -> None:
        self.link = link
        self.loop = link.loop
        self.number = number
        self.credit = wire.WINDOW
        self.closed = False
        self._unacknowledged = 0
        link.channels[number] = self

    def on_data(self, data: bytes) -> None:
        self.consumed(wire.cost(data))

    def on_eof(self) -> None:
        pass

    def on_credit(self) -> None:
        pass

    def on_control(self, message: Message) -> None:
        pass

    def on_cancel(self) -> None:
        self.close({"refused": "cancelled"})

    def release(self) -> None:
        """Free descriptors and other resources. Called once, however the channel ends."""

    def send(self, data: bytes, kind: int = wire.DATA) -> None:
        self.credit -= wire.cost(data)
        self.link.send(wire.frame(kind, self.number, data))

    def consumed(self, cost: int) -> None:
        self._unacknowledged += cost
        if self._unacknowledged >= wire.WINDOW // 4:
            self.link.send(wire.credit_frame(self.number, self._unacknowledged))
            self._unacknowledged = 0

    def close(self, outcome: Message) -> None:
        if not self.closed:
            self.closed = True
            del self.link.channels[self.number]
            self.release()
            self.link.send(wire.frame(wire.CLOSE, self.number, wire.dumps(outcome)))


class GuestLink:
    """The connection to the host. It reads frames, and passes each to its channel."""

    def __init__(self, read_fd: int, write_fd: int) -> None:
        self.loop = Loop()
        self.channels: dict[int, GuestChannel] = {}
        self.operations: dict[str, Callable[[int, Message], object]] = {}
        self.greeting: Message = {"version": wire.VERSION}
        self._read_fd = read_fd
        self._write_fd = write_fd
        self._decoder = wire.Decoder(wire.MAX_FROM_HOST)
        self._outgoing: list[bytes] = []
        self._incoming: list[tuple[int, int, bytes]] = []
        self._last_number = 0

    def settings(self) -> Message:
        """Wait for the host's greeting."""
        while not self._incoming:
            self._incoming = self._read()
        settings: Message = wire.loads(self._incoming.pop(0)[2])
        return settings

    def serve(self) -> None:
        """Answer the host until it disconnects, which raises EOFError."""
        self.send(wire.frame(wire.HELLO, 0, wire.dumps(self.greeting)))
        # At once, since a request that has come already may need something of the host.
        self._flush()
        self.loop.watch(self._read_fd, lambda: self._incoming.extend(self._read()))
        while True:
            while self._incoming:
                frames, self._incoming = self._incoming, []
                self._dispatch(frames)
            self._flush()
            self.loop.run_once()

    def open(self, request: Message) -> int:
        """Ask something of the host, and return the new channel's number."""
        self._last_number += 2
        self.send(wire.frame(wire.OPEN, self._last_number, wire.dumps(request)))
        return self._last_number

    def send(self, frame: bytes) -> None:
        self._outgoing.append(frame)

    def drain(self) -> None:
        """Flush the output if it is large, so that many replies at once can't fill the memory."""
        if sum(map(len, self._outgoing)) > wire.WINDOW:
            self._flush()

    def wait_for(self, kind: int, number: int) -> None:
        """Stop everything until that frame comes. Others that come first are handled afterwards."""
        self._flush()
        deferred: list[tuple[int, int, bytes]] = []
        while (kind, number, b"") not in deferred:
            deferred += self._read()
        self._incoming += deferred

    def _flush(self) -> None:
        # Blocking is safe: the host never stops reading, and credit bounds what it must hold.
        if self._outgoing:
            data, self._outgoing = b"".join(self._outgoing), []
            try:
                write_all(self._write_fd, data)
            except ConnectionError:
                raise EOFError from None

    def _read(self) -> list[tuple[int, int, bytes]]:
        try:
            # Under malloc's mmap threshold, so that a small request costs no page faults.
            data = os.read(self._read_fd, 120 << 10)
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        return self._decoder.feed(data)

    def _dispatch(self, frames: list[tuple[int, int, bytes]]) -> None:
        for kind, number, body in frames:
            try:
                if kind == wire.OPEN:
                    request = wire.loads(body)
                    self.operations[request["op"]](number, request)
                elif number in self.channels:
                    self._deliver(self.channels[number], kind, body)
            except EOFError:
                raise
            except Exception as error:
                (self.channels.get(number) or GuestChannel(self, number)).close(error_outcome(error))

    @staticmethod
    def _deliver(channel: GuestChannel, kind: int, body: bytes) -> None:
        if kind == wire.DATA:
            channel.on_data(body)
        elif kind == wire.EOF:
            channel.on_eof()
        elif kind == wire.CREDIT:
            channel.credit += int.from_bytes(body, "big")
            channel.on_credit()
        elif kind == wire.CONTROL:
            channel.on_control(wire.loads(body))
        elif kind == wire.CLOSE:
            channel.on_cancel()

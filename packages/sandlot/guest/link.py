"""The guest's end of the link: channels, and their flow control."""

from __future__ import annotations

import errno
import os

from . import wire
from .loop import Loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Message = dict[str, Any]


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
        self.send(wire.frame(wire.HELLO, 0, wire.dumps({"version": wire.VERSION})))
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

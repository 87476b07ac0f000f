"""The host's end of the link to a guest. The guest lives in the box, so nothing it sends is trusted."""

import asyncio
import json
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, cast

from ...guest import wire
from ..end_state import EndState

# Data waits for the guest to read, but short frames don't, so a guest that stops reading is cut off.
_MAX_UNSENT = wire.MAX_FROM_HOST + (16 << 20)


def encode(message: Mapping[str, object]) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode()


def decode(body: bytes) -> dict[str, Any]:
    try:
        message = json.loads(body)
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict):
        raise wire.BadFrame("a message that is not a JSON object")
    return message


class Channel:
    """One operation: data in each direction, under flow control, and then an outcome."""

    def __init__(self, link: "Link", number: int) -> None:
        self.number = number
        self.outcome: dict[str, Any] | None = None
        self.on_close: Callable[[], None] = lambda: None
        self.request: dict[str, Any] = {}
        """What the guest asked for, if it opened the channel. It is unchecked."""
        self.permanent = False
        """It is open for as long as the guest runs, and so is no sign of work under way."""
        self._link = link
        self._frames: deque[tuple[int, bytes]] = deque()
        self._confirmed = False
        self._eof = False
        # Only a command's last output may exceed its credit, and the guest's own channels carry no commands.
        self._max_uncredited = wire.WINDOW + (wire.MAX_OVERRUN if number % 2 else wire.CHUNK)
        self._credit = wire.WINDOW
        self._uncredited = 0
        self._credit_due = 0
        self._changed = asyncio.Event()

    async def receive(self) -> tuple[int, bytes] | None:
        """The next data frame's kind and body, or None once there will be no more."""
        while not self._frames:
            if self.outcome is not None or self._eof:
                return None
            await self._wait()
        kind, body = self._frames.popleft()
        self._credit_due += wire.cost(body)
        if self._credit_due >= wire.WINDOW // 4 and self.outcome is None:
            self._link.write(wire.credit_frame(self.number, self._credit_due))
            self._uncredited -= self._credit_due
            self._credit_due = 0
        return kind, body

    async def send(self, data: bytes) -> None:
        """Send data as credit allows. What is left when the channel closes is dropped."""
        for start in range(0, len(data), wire.CHUNK):
            while (self._credit <= 0 or self._link.congested) and self.outcome is None:
                await self._wait()
            if self.outcome is not None:
                return
            body = data[start : start + wire.CHUNK]
            self._credit -= wire.cost(body)
            self.send_frame(wire.DATA, body)

    def send_frame(self, kind: int, body: bytes = b"") -> None:
        if self.outcome is None:
            self._link.write(wire.frame(kind, self.number, body))

    async def confirmed(self) -> bool:
        """Wait for the guest to accept the request. False if it closed the channel instead."""
        while not self._confirmed and self.outcome is None:
            await self._wait()
        return self._confirmed

    def close(self) -> None:
        """Close without waiting for the guest to agree."""
        self.send_frame(wire.CLOSE)
        self._frames.clear()
        self.outcome = self.outcome or {}
        self._link.forget(self)
        self.wake()

    def deliver(self, kind: int, body: bytes) -> None:
        if kind in (wire.DATA, wire.STDERR):
            self._uncredited += wire.cost(body)
            if self._uncredited > self._max_uncredited:
                raise wire.BadFrame("more data than it had credit for")
            self._frames.append((kind, body))
        elif kind == wire.CREDIT:
            self._credit = min(wire.WINDOW, self._credit + int.from_bytes(body[:4]))
        elif kind == wire.EOF:
            self._eof = True
        elif kind == wire.CONTROL:
            self._confirmed = True
        elif kind == wire.CLOSE:
            self.outcome = decode(body)
            self.on_close()
        self.wake()

    def wake(self) -> None:
        self._changed.set()

    async def _wait(self) -> None:
        self._link.end_state.check()
        self._changed.clear()
        await self._changed.wait()


class Link(asyncio.Protocol):
    """Multiplexes channels over any two-way byte stream."""

    def __init__(self, box_id: str, settings: Mapping[str, object], *, after: "Link | None" = None) -> None:
        self.greeted = asyncio.Event()
        """Set when the guest has answered, or the link is lost."""
        self.end_state = EndState()
        self.on_lost: Callable[[], object] = lambda: None
        self.why_closed: Callable[[], str | None] = lambda: None
        """Asked for a reason when the guest's end of the stream closes."""
        self.on_open: Callable[[Channel], None] = Channel.close
        """Given each channel that the guest opens. All that a guest may ask for is the proxy."""
        self.greeting: dict[str, Any] = {}
        """What the guest said of itself, unchecked."""
        self.congested = False
        self.may_be_silent = False
        """True while the box is paused, when a provider may freeze the guest too."""
        self._box_id = box_id
        self._transport: asyncio.WriteTransport | None = None
        self._decoder = wire.Decoder(wire.MAX_FROM_GUEST)
        self._channels: dict[int, Channel] = {}
        # Numbers go on after a restart, so that an old process's handle can't name a new process.
        self._next_number: int = after._next_number if after else 1
        self._outgoing = [wire.frame(wire.HELLO, 0, encode({**settings, "version": wire.VERSION}))]

    def open(self, request: Mapping[str, object]) -> Channel:
        self.end_state.check()
        channel = self._channels[self._next_number] = Channel(self, self._next_number)
        self._next_number += 2
        self.write(wire.frame(wire.OPEN, channel.number, encode(request)))
        return channel

    def write(self, frame: bytes) -> None:
        self._outgoing.append(frame)
        self._flush()

    @property
    def open_channels(self) -> int:
        return sum(not channel.permanent for channel in self._channels.values())

    def forget(self, channel: Channel) -> None:
        self._channels.pop(channel.number, None)

    def fail(self, why: str) -> None:
        """End the link. Every call that waits on it raises `SandboxGone`."""
        if self.end_state.ended:
            return
        self.end_state.end(self._box_id, why)
        self.on_lost()
        if self._transport:
            self._transport.abort()
        for channel in self._channels.values():
            channel.wake()
        self._channels.clear()
        self.greeted.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.WriteTransport, transport)
        self._transport.set_write_buffer_limits(2 * wire.WINDOW)
        self._flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self.fail(self.why_closed() or "its guest process ended, most likely because something killed it")

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        for channel in self._channels.values():
            channel.wake()

    def data_received(self, data: bytes) -> None:
        try:
            for kind, number, body in self._decoder.feed(data):
                self._dispatch(kind, number, body)
        except wire.BadFrame as error:
            self.fail(f"its guest sent {error}")

    def _flush(self) -> None:
        if self._transport:
            frames, self._outgoing = self._outgoing, []
            if not self._transport.is_closing():
                self._transport.write(b"".join(frames))
            if self.congested and self._transport.get_write_buffer_size() > _MAX_UNSENT:
                self.fail("its guest stopped reading")

    def _dispatch(self, kind: int, number: int, body: bytes) -> None:
        if not self.greeted.is_set():
            if kind != wire.HELLO or decode(body).get("version") != wire.VERSION:
                raise wire.BadFrame(f"something other than a greeting in version {wire.VERSION}")
            self.greeting = decode(body)
            self.greeted.set()
        elif kind == wire.OPEN:
            request = decode(body)
            if number % 2 or number in self._channels or request.get("op") != "proxy":
                raise wire.BadFrame("a request that it has no right to make")
            self._channels[number] = Channel(self, number)
            self._channels[number].request = request
            self.on_open(self._channels[number])
        elif channel := self._channels.get(number):
            channel.deliver(kind, body)
            if channel.outcome is not None:
                del self._channels[number]
        elif number % 2 and number >= self._next_number:
            raise wire.BadFrame("a frame for a channel that is not open")

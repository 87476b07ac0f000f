"""Limits how many connections of one box the proxy serves at once. Further ones wait for their turn."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

from ...base.loop import background
from ...base.retry import end_tasks
from ...boxes.direct import DirectConnection
from ...boxes.interface import Connection
from ..policy import Policy
from .context import ProxyContext, ProxyRequest, TrafficCounter

# An open connection takes two descriptors and a waiting one takes one. Many systems allow a process 1,024.
MAX_OPEN = 256
MAX_WAITING = 256
# While others wait, a connection is closed once it has been silent for one of these times.
IDLE_TIME = 1.0
"""For one that has no request under way, or whose client has ended its side."""
TUNNEL_IDLE_TIME = 15.0
"""For a tunnel in which the server spoke last. The proxy can't see whether more is to come."""
STALL_TIME = 120.0
"""If no place comes free for this long, those that wait are refused."""
_CHECK_INTERVAL = 0.25


class Handler(Protocol):
    """Serves one connection."""

    counter: TrafficCounter | None
    abandoned: bool

    @property
    def between_requests(self) -> bool: ...

    @property
    def is_tunnel(self) -> bool: ...

    async def run(self) -> None: ...

    def is_allowed_by(self, policy: Policy) -> bool: ...


class _Client(Connection):
    """A connection from the box, which notes when it was last used."""

    def __init__(self, inner: Connection) -> None:
        self._inner = inner
        self.last_used = time.monotonic()
        self.answered = False
        """The last data went to the client, which has taken all of it."""

    async def read(self) -> bytes:
        data = await self._inner.read()
        self.last_used, self.answered = time.monotonic(), False
        return data

    async def write(self, data: bytes) -> None:
        self.last_used, self.answered = time.monotonic(), False
        await self._inner.write(data)
        self.last_used, self.answered = time.monotonic(), True

    async def end(self) -> None:
        await self._inner.end()

    def close(self) -> None:
        self._inner.close()


class _Open(NamedTuple):
    client: _Client
    handler: Handler

    def is_idle(self, now: float) -> bool:
        silent = now - self.client.last_used
        if self.handler.abandoned or self.handler.between_requests:
            return silent >= IDLE_TIME
        return self.handler.is_tunnel and self.client.answered and silent >= TUNNEL_IDLE_TIME


class _Waiting(NamedTuple):
    connection: Connection
    make: Callable[[Connection], Handler]


class ConnectionPool:
    """The open and waiting connections of one box."""

    def __init__(self, context: ProxyContext) -> None:
        self._context = context
        self._open: dict[asyncio.Task[None], _Open] = {}
        self._waiting: deque[_Waiting] = deque()
        self._refusing = 0
        self._last_admission = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    def add(self, connection: Connection, make: Callable[[Connection], Handler]) -> None:
        """Serve `connection` with the handler that `make` returns, now or when there is room."""
        if self._closed:
            connection.close()
        elif self._is_full_for(connection):
            self._refuse(connection, f"a box may have {MAX_OPEN} open at once, and {MAX_WAITING} waiting")
        else:
            if not self._waiting:
                self._last_admission = time.monotonic()
            self._waiting.append(_Waiting(connection, make))
            self._admit()

    def close_disallowed(self, policy: Policy) -> None:
        for task, each in self._open.items():
            if not each.handler.is_allowed_by(policy):
                task.cancel()

    def report_traffic(self) -> None:
        for each in self._open.values():
            if each.handler.counter:
                each.handler.counter.report()

    async def close(self) -> None:
        self._closed = True
        if self._timer:
            self._timer.cancel()
        while self._waiting:
            self._waiting.popleft().connection.close()
        await end_tasks(self._open)

    def _is_full_for(self, connection: Connection) -> bool:
        if len(self._waiting) < MAX_WAITING or _waits_freely(connection):
            return False
        return sum(not _waits_freely(each.connection) for each in self._waiting) >= MAX_WAITING

    def _admit(self) -> None:
        while self._waiting and len(self._open) < MAX_OPEN:
            connection, make = self._waiting.popleft()
            client = _Client(connection)
            handler = make(client)
            task = background(handler.run())
            self._open[task] = _Open(client, handler)
            task.add_done_callback(self._on_end)
            self._last_admission = time.monotonic()
        if self._waiting and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_CHECK_INTERVAL, self._make_room)

    def _on_end(self, task: asyncio.Task[None]) -> None:
        # A task that is cancelled before its first step never reaches its own `finally`.
        self._open.pop(task).client.close()
        self._admit()

    def _make_room(self) -> None:
        self._timer, now = None, time.monotonic()
        idle = [task for task, each in self._open.items() if each.is_idle(now)]
        idle.sort(key=lambda task: (self._open[task].handler.is_tunnel, self._open[task].client.last_used))
        for task in idle[: len(self._waiting)]:
            task.cancel()
        while self._waiting and not idle and now - self._last_admission >= STALL_TIME:
            why = f"a box may have {MAX_OPEN} open at once, and none has ended in {STALL_TIME:g} s"
            self._refuse(self._waiting.popleft().connection, why)
        self._admit()

    def _refuse(self, connection: Connection, why: str) -> None:
        message = f"sandlot refused a connection: {why}. Close some."
        self._context.note_refusal(message)
        self._context.note_failure(message, ProxyRequest())
        if self._refusing >= MAX_WAITING:
            connection.close()
        else:
            self._refusing += 1
            background(self._send_refusal(connection, message))

    async def _send_refusal(self, connection: Connection, message: str) -> None:
        from .http import error_response

        try:
            # The client may have gone.
            with contextlib.closing(connection), contextlib.suppress(OSError):
                await connection.write(error_response(503, message))
                await connection.end()
        finally:
            self._refusing -= 1


def _waits_freely(connection: Connection) -> bool:
    return isinstance(connection, DirectConnection) and connection.waits_freely

"""`box.expose`: a port on the host's loopback that leads to an HTTP server in the box."""

import asyncio
import contextlib
import errno
import functools
import socket
import time
from collections.abc import Callable

import h11

from ...base.errors import SandboxGone, SandlotError
from ...base.loop import background
from ...boxes.interface import Box, Connection
from ...boxes.sockets import Listener
from ..proxy.filter import Filter
from ..proxy.http import Peer, exchange
from ..proxy.masking import Masker
from ..proxy.streams import Watched
from .access import Answer, Doors, Entry, Shut

MOST_CONNECTIONS = 256
_IDLE_TIME = 120.0
_DRAIN_TIME = 2.0


class PortForwarder:
    def __init__(self, box: Box, event: Callable[..., None]) -> None:
        self._box = box
        self._event = event
        self._last_used = 0.0
        self._urls: dict[int, str] = {}
        self._listeners: list[Listener] = []
        self._visits: dict[asyncio.Task[None], _Visit] = {}

    @property
    def last_used(self) -> float:
        """When a request last ended, or now if one is under way."""
        return time.time() if any(visit.busy for visit in self._visits.values()) else self._last_used

    async def expose(self, port: int) -> str:
        if port not in self._urls:
            try:
                sockets = _listen()
            except OSError as error:
                raise SandlotError(f"No port could be opened on the host: {error.strerror}.") from None
            doors = Doors(port, sockets[0].getsockname()[1])
            for listener in map(Listener, sockets):
                self._listeners.append(listener)
                listener.serve(functools.partial(self._accept, port, doors))
            self._urls[port] = doors.url
            self._event("expose", port=port)
        return self._urls[port]

    async def close(self) -> None:
        while self._listeners:
            self._listeners.pop().close()
        for task in (tasks := list(self._visits)):
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)

    def _note_use(self) -> None:
        self._last_used = time.time()

    def _accept(self, port: int, doors: Doors, connection: Connection) -> None:
        if len(self._visits) >= MOST_CONNECTIONS:
            # Connections that say nothing, or whose client has gone, must not keep others out.
            spare = next((task for task, visit in self._visits.items() if not visit.busy), None)
            if spare is None:
                connection.close()
                return
            del self._visits[spare]
            spare.cancel()
        visit = _Visit(self._box, port, doors, connection, self._note_use)
        self._visits[task := background(visit.run())] = visit
        task.add_done_callback(lambda _: self._visits.pop(task, None))
        task.add_done_callback(lambda _: connection.close())


class _Client(Peer):
    """Every answer passes the doors on its way out."""

    def __init__(self, connection: Connection, doors: Doors) -> None:
        super().__init__(connection, h11.SERVER)
        self.entry: Entry | None = None
        self._doors = doors

    async def send(self, event: h11.Event) -> None:
        if self.entry and isinstance(event, h11.Response | h11.InformationalResponse):
            headers = self._doors.answer_headers(self.entry, list(event.headers.raw_items()))
            event = type(event)(status_code=event.status_code, headers=headers, reason=event.reason)
        await super().send(event)


class _Visit:
    """One connection from the host. Each of its requests gets a connection of its own into the box."""

    def __init__(
        self, box: Box, port: int, doors: Doors, connection: Connection, on_use: Callable[[], None]
    ) -> None:
        self.busy = False
        self._on_use = on_use
        self._box = box
        self._port = port
        self._doors = doors
        self._connection = Watched(connection, lambda: setattr(self, "busy", False))
        self._client = _Client(self._connection, doors)

    async def run(self) -> None:
        with contextlib.suppress(OSError, h11.ProtocolError):
            try:
                while await self._serve_one():
                    self.busy = False
            except Shut as refusal:
                await self._client.complain(403, str(refusal))
            except h11.RemoteProtocolError as error:
                await self._client.complain(error.error_status_hint, "sandlot expected plain HTTP here.")
            # Closing with input unread resets the connection, and the client may never see its answer.
            async with asyncio.timeout(_DRAIN_TIME):
                while self._connection.ended and await self._connection.read():  # noqa: ASYNC110
                    await asyncio.sleep(0)

    async def _serve_one(self) -> bool:
        """Whether another request may follow."""
        client = self._client
        client.entry = request = None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_IDLE_TIME):
                request = await client.receive()
        if isinstance(request, h11.Request):
            verdict = self._doors.admit(request.target, list(request.headers.raw_items()))
            self.busy = True
            if isinstance(verdict, Answer):
                await self._answer(request, verdict)
            elif not await self._forward(request, verdict):
                return False
            elif client.reuse():
                return True
        await self._connection.end()
        return False

    async def _answer(self, request: h11.Request, answer: Answer) -> None:
        headers = [*answer.headers, (b"Content-Length", b"%d" % len(answer.body)), (b"Connection", b"close")]
        await self._client.send(h11.Response(status_code=answer.status, headers=headers))
        if request.method != b"HEAD":
            await self._client.send(h11.Data(answer.body))

    async def _forward(self, request: h11.Request, entry: Entry) -> bool:
        """False if it failed. An answer that has begun is then cut off, so that it isn't taken for whole."""
        client, connection = self._client, await self._dial()
        if connection is None:
            message = f"Nothing in the box listens on port {self._port}. Start its server, and try again."
            await client.complain(502, message)
            return False
        client.entry = entry
        # HTTP/1.0 needs no Host.
        headers = entry.headers if entry.host else [(b"Host", b"localhost"), *entry.headers]
        with contextlib.closing(connection), contextlib.ExitStack() as afterwards:
            afterwards.callback(self._on_use)
            try:
                outgoing = h11.Request(method=request.method, target=entry.path, headers=headers)
                server = Peer(connection, h11.CLIENT)
                await exchange(client, server, outgoing, Filter(Masker(())), lambda _: None)
            except (OSError, h11.ProtocolError):
                if client.http.their_state is h11.ERROR:
                    raise
                await client.complain(
                    502, f"The box's server on port {self._port} gave no proper HTTP answer."
                )
                return False
            await connection.end()
        return True

    async def _dial(self) -> Connection | None:
        for address in ("127.0.0.1", "::1"):
            # A rollback under way also raises SandboxGone.
            with contextlib.suppress(OSError, SandboxGone):
                return await self._box.dial(address, self._port)
        return None


def _listen() -> list[socket.socket]:
    """A browser tries ::1 first for a name under localhost, so nobody else may have that port there."""
    while True:
        first = socket.create_server(("127.0.0.1", 0), backlog=1024)
        try:
            second = socket.create_server(
                ("::1", first.getsockname()[1]), family=socket.AF_INET6, backlog=1024
            )
        except OSError as error:
            if error.errno in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                return [first]
            first.close()
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            return [first, second]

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
from ...base.retry import end_tasks
from ...boxes.interface import Box, Connection
from ...boxes.sockets import Listener
from ..proxy.filter import MaskingFilter
from ..proxy.http import HttpPeer, exchange
from ..proxy.masking import Masker
from ..proxy.streams import EndWatcher
from .access import AccessDenied, AdmittedRequest, LocalResponse, PortAccess

MAX_CONNECTIONS = 256
_IDLE_TIME = 120.0


class PortForwarder:
    """Listens on the host for each of a box's exposed ports."""

    def __init__(self, box: Box, event: Callable[..., None]) -> None:
        self._box = box
        self._event = event
        self._last_used = 0.0
        self._urls: dict[int, str] = {}
        self._listeners: list[Listener] = []
        self._connections: dict[asyncio.Task[None], _PortConnection] = {}

    @property
    def last_used(self) -> float:
        """When a request last ended, or now if one is under way."""
        return time.time() if any(served.busy for served in self._connections.values()) else self._last_used

    async def expose(self, port: int) -> str:
        if port not in self._urls:
            try:
                sockets = _listen()
            except OSError as error:
                raise SandlotError(f"No port could be opened on the host: {error.strerror}.") from None
            access = PortAccess(port, sockets[0].getsockname()[1])
            for listener in map(Listener, sockets):
                self._listeners.append(listener)
                listener.serve(functools.partial(self._accept, port, access))
            self._urls[port] = access.url
            self._event("expose", port=port)
        return self._urls[port]

    async def close(self) -> None:
        while self._listeners:
            self._listeners.pop().close()
        await end_tasks(self._connections)

    def _note_use(self) -> None:
        self._last_used = time.time()

    def _accept(self, port: int, access: PortAccess, connection: Connection) -> None:
        if len(self._connections) >= MAX_CONNECTIONS:
            # Idle connections, or whose client has gone, must not keep others out.
            idle = next((task for task, served in self._connections.items() if not served.busy), None)
            if idle is None:
                connection.close()
                return
            del self._connections[idle]
            idle.cancel()
        served = _PortConnection(self._box, port, access, connection, self._note_use)
        task = background(served.run())
        self._connections[task] = served
        task.add_done_callback(lambda _: self._connections.pop(task, None))
        task.add_done_callback(lambda _: connection.close())


class _Client(HttpPeer):
    """A client whose response headers are rewritten by `PortAccess`."""

    def __init__(self, connection: Connection, access: PortAccess) -> None:
        super().__init__(connection, h11.SERVER)
        self.admitted: AdmittedRequest | None = None
        self._access = access

    async def send(self, event: h11.Event) -> None:
        if self.admitted and isinstance(event, h11.Response | h11.InformationalResponse):
            headers = self._access.response_headers(self.admitted, list(event.headers.raw_items()))
            event = type(event)(status_code=event.status_code, headers=headers, reason=event.reason)
        await super().send(event)


class _PortConnection:
    """One connection from the host. Each of its requests gets a connection of its own into the box."""

    def __init__(
        self, box: Box, port: int, access: PortAccess, connection: Connection, on_use: Callable[[], None]
    ) -> None:
        self.busy = False
        self._on_use = on_use
        self._box = box
        self._port = port
        self._access = access
        self._connection = EndWatcher(connection, lambda: setattr(self, "busy", False))
        self._client = _Client(self._connection, access)

    async def run(self) -> None:
        with contextlib.suppress(OSError, h11.ProtocolError):
            try:
                while await self._serve_one():
                    self.busy = False
            except AccessDenied as refusal:
                await self._client.send_error(403, str(refusal))
            except h11.RemoteProtocolError as error:
                await self._client.send_error(error.error_status_hint, "sandlot expected plain HTTP here.")
            await self._connection.drain()

    async def _serve_one(self) -> bool:
        """Serve one request, and return whether another may follow."""
        client = self._client
        client.admitted = request = None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_IDLE_TIME):
                request = await client.receive()
        if isinstance(request, h11.Request):
            decision = self._access.admit(request.target, list(request.headers.raw_items()))
            self.busy = True
            if isinstance(decision, LocalResponse):
                await self._respond(request, decision)
            elif not await self._forward(request, decision):
                return False
            elif client.reuse():
                return True
        await self._connection.end()
        return False

    async def _respond(self, request: h11.Request, response: LocalResponse) -> None:
        headers = [
            *response.headers,
            (b"Content-Length", b"%d" % len(response.body)),
            (b"Connection", b"close"),
        ]
        await self._client.send(h11.Response(status_code=response.status, headers=headers))
        if request.method != b"HEAD":
            await self._client.send(h11.Data(response.body))

    async def _forward(self, request: h11.Request, admitted: AdmittedRequest) -> bool:
        """Send a request to the box. If that fails, return False, so that a partial response is cut off."""
        client, connection = self._client, await self._dial()
        if connection is None:
            message = f"Nothing in the box listens on port {self._port}. Start its server, and try again."
            await client.send_error(502, message)
            return False
        client.admitted = admitted
        # HTTP/1.0 needs no Host.
        headers = admitted.headers if admitted.host else [(b"Host", b"localhost"), *admitted.headers]
        try:
            outgoing = h11.Request(method=request.method, target=admitted.path, headers=headers)
            server = HttpPeer(connection, h11.CLIENT)
            await exchange(client, server, outgoing, MaskingFilter(Masker(())), lambda _: None)
        except (OSError, h11.ProtocolError):
            if client.http.their_state is h11.ERROR:
                raise
            await client.send_error(502, f"The box's server on port {self._port} gave no proper HTTP answer.")
            return False
        else:
            await connection.end()
            return True
        finally:
            self._on_use()
            connection.close()

    async def _dial(self) -> Connection | None:
        for address in ("127.0.0.1", "::1"):
            # A rollback under way also raises SandboxGone.
            with contextlib.suppress(OSError, SandboxGone):
                return await self._box.dial(address, self._port)
        return None


def _listen() -> list[socket.socket]:
    """Listen on one free port of both 127.0.0.1 and ::1."""
    # A browser tries ::1 first for *.localhost, so no other program may have the port there.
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

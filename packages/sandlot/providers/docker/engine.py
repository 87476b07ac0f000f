"""Requests to an engine, and its errors.

Docker's own Python client blocks, and would take a thread for each box.
"""

import asyncio
import contextlib
import functools
import json
from collections.abc import AsyncIterator, Mapping
from typing import IO, Any
from urllib.parse import quote, urlencode

import h11

from ...base.errors import ProviderError, Unavailable
from ...base.loop import in_thread
from ...base.printable import printable
from ..error_mapping import RequestRejected
from .address import EngineAddress
from .connection import EngineConnection

TIMEOUT = 120.0
_MAX_RESPONSE = 64 << 20
_PIECE = 1 << 20
# The requests are written for this version of the API, which is Docker Engine 20.10's.
_API = (1, 41)
_HOW_TO_START = {
    "docker": "Start Docker, or say where it is in DOCKER_HOST.",
    "podman": "Start its API with `systemctl --user start podman.socket` or `podman machine start`, or say "
    "where it is in CONTAINER_HOST.",
}
_versions: dict[EngineAddress, str] = {}


class EngineUnreachable(Unavailable, ProviderError):
    """The engine isn't there, or gives no proper answer. `auto` then tries the next provider."""


class Engine:
    """A client for Docker's HTTP API. Each request gets a connection of its own."""

    def __init__(self, address: EngineAddress) -> None:
        self.address = address

    def __str__(self) -> str:
        return f"{self.address.family.title()} at {self.address.url}"

    async def call(
        self, request: str, body: object = None, *, timeout: float = TIMEOUT, **query: object
    ) -> Any:
        """Make a request, given as a method and a path. Returns its JSON, or None if that is empty."""
        response = bytearray()
        async with self._exchange(request, body, query, {}, timeout) as exchange:
            while piece := await exchange.read():
                response += piece
                if len(response) > _MAX_RESPONSE:
                    raise ValueError("its answer has no end")
            return json.loads(response) if response.strip() else None

    async def find(self, request: str, **query: Any) -> Any:
        """As `call`, but returns None for a 404."""
        try:
            return await self.call(request, **query)
        except RequestRejected as error:
            if error.status != 404:
                raise
        return None

    async def follow(
        self, request: str, body: IO[bytes] | None = None, headers: Mapping[str, str] = {}, **query: object
    ) -> list[dict[str, Any]]:
        """Read a response that is a stream of JSON lines, and may end in an error. Returns the last few."""
        rest, last = b"", list[dict[str, Any]]()
        # Unpacking a large layer can be silent for long.
        async with self._exchange(request, body, query, headers, 5 * TIMEOUT) as exchange:
            while piece := await exchange.read():
                *lines, rest = (rest[-_MAX_RESPONSE:] + piece).split(b"\n")
                last = [*last, *(dict(json.loads(line)) for line in lines if line.strip())][-20:]
            last += [dict(json.loads(rest))] if rest.strip() else []
        for message in filter(None, (each.get("error") or each.get("errorDetail") for each in last)):
            raise self._refusal(500, message.get("message") if isinstance(message, dict) else message)
        return last

    async def download(self, request: str, file: IO[bytes], **query: object) -> None:
        """Write the response to a file."""
        async with self._exchange(request, None, query, {}, TIMEOUT) as exchange:
            while piece := await exchange.read():
                try:
                    await in_thread(functools.partial(file.write, piece))
                except OSError as error:
                    raise ProviderError(f"{file.name} can't be written: {error.strerror}.") from None

    async def hijack(self, request: str, **query: object) -> tuple[EngineConnection, bytes]:
        """Upgrade a connection to carry a process's streams. Returns it, and what has arrived so far."""
        headers = {"Connection": "Upgrade", "Upgrade": "tcp"}
        async with self._exchange(request, None, query, headers, TIMEOUT) as exchange:
            exchange.hijacked = True
            return exchange.connection, exchange.http.trailing_data[0]

    @contextlib.asynccontextmanager
    async def _exchange(
        self,
        request: str,
        body: object,
        query: Mapping[str, object],
        headers: Mapping[str, str],
        timeout: float,
    ) -> AsyncIterator["_HttpExchange"]:
        """Send a request, and map its errors. `timeout` is for each step, so a transfer may take long."""
        method, path = request.split(" ", 1)
        if path != "/version" and "/libpod/" not in path:
            path = f"/v{await self._version(timeout)}{path}"
        exchange = _HttpExchange(await self._connect(), timeout)
        values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in query.items()}
        try:
            status = await exchange.send_request(
                method, f"{quote(path, safe='/:@')}?{urlencode(values)}", headers, body
            )
            if status >= 300 and status != 304:
                message = (await exchange.read()).decode(errors="replace")
                with contextlib.suppress(ValueError, TypeError, KeyError):
                    message = json.loads(message)["message"]
                if status == 400:
                    # The engine may have been replaced by one that takes other versions.
                    _versions.pop(self.address, None)
                raise self._refusal(status, message)
            yield exchange
        except TimeoutError:
            raise EngineUnreachable(f"{self} did not answer for {timeout:g} s. Restart it.") from None
        except (OSError, h11.ProtocolError, ValueError, TypeError) as error:
            why = "it hung up" if isinstance(error, ConnectionError) else printable(str(error))[:200]
            hint = " See that `ssh` gets there with no prompt." if self.address.url.startswith("ssh:") else ""
            raise EngineUnreachable(f"{self} gave no proper answer: {why}. Has it stopped?{hint}") from None
        finally:
            if not exchange.hijacked:
                exchange.connection.close()

    async def _version(self, timeout: float) -> str:
        """The version of the API that is nearest to sandlot's, among those that the engine takes."""
        if self.address not in _versions:
            try:
                reply = await self.call("GET /version", timeout=timeout)
                newest = _parse_version(reply["ApiVersion"])
                oldest = _parse_version(reply.get("MinAPIVersion") or "1.0")
            except (RequestRejected, LookupError, TypeError, ValueError) as error:
                why = f" {error}" if isinstance(error, RequestRejected) else ""
                raise EngineUnreachable(
                    f"{self} gave no proper answer: it names no API version.{why}"
                ) from None
            _versions[self.address] = ".".join(map(str, max(oldest, min(newest, _API))))
        return _versions[self.address]

    async def _connect(self) -> EngineConnection:
        try:
            async with asyncio.timeout(20):
                return await EngineConnection.open(self.address)
        except PermissionError:
            why = "permission denied"
            remedy = "Join the group that owns its socket, or run a rootless engine."
        except (FileNotFoundError, ConnectionRefusedError):
            why, remedy = "it is not running", _HOW_TO_START[self.address.family]
        except OSError as error:
            why, remedy = printable(str(error).rstrip(".")) or "it did not answer", "Check its address."
        _versions.pop(self.address, None)
        raise EngineUnreachable(f"{self} can't be reached: {why}. {remedy}")

    def _refusal(self, status: int, message: object) -> RequestRejected:
        return RequestRejected(
            str(self), " ".join(printable(str(message)).split())[:1000].rstrip("."), status
        )


def _parse_version(version: object) -> tuple[int, ...]:
    return tuple(map(int, str(version).split(".")))


class _HttpExchange:
    """One HTTP request and its response."""

    def __init__(self, connection: EngineConnection, timeout: float) -> None:
        self.connection = connection
        self.http = h11.Connection(h11.CLIENT)
        self.hijacked = False
        self._timeout = timeout

    async def send_request(self, method: str, target: str, headers: Mapping[str, str], body: Any) -> int:
        """Send a request whose `body` is a tar file, or a value for JSON. Returns the response's status."""
        is_file = hasattr(body, "read")
        data = b"" if body is None or is_file else json.dumps(body).encode()
        fields = {"Host": "engine", "Content-Type": f"application/{'x-tar' if is_file else 'json'}"}
        fields |= headers
        fields |= {"Transfer-Encoding": "chunked"} if is_file else {"Content-Length": str(len(data))}
        # If the engine disconnects before it has had everything, its answer says why.
        with contextlib.suppress(ConnectionError):
            await self._send(h11.Request(method=method, target=target, headers=list(fields.items())), data)
            while is_file and (piece := await in_thread(lambda: body.read(_PIECE))):
                await self._send(h11.Data(data=piece))
            await self._send(h11.EndOfMessage())
        while True:
            event = await self._next()
            if isinstance(event, h11.Response | h11.InformationalResponse):
                return event.status_code
            if isinstance(event, h11.ConnectionClosed):
                raise ConnectionResetError

    async def read(self) -> bytes:
        event = await self._next()
        return bytes(event.data) if isinstance(event, h11.Data) else b""

    async def _send(self, event: h11.Event, data: bytes = b"") -> None:
        text = (self.http.send(event) or b"") + (self.http.send(h11.Data(data=data)) if data else b"")
        if text:
            async with asyncio.timeout(self._timeout):
                await self.connection.write(text)

    async def _next(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            async with asyncio.timeout(self._timeout):
                data = await self.connection.read()
            if not data and self.http.their_state is h11.SEND_RESPONSE:
                raise ConnectionResetError
            self.http.receive_data(data)
        return event

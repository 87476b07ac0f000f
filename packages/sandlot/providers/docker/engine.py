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
from .address import Address
from .connection import Line

PATIENCE = 120.0
_MOST_ANSWER = 64 << 20
_PIECE = 1 << 20
# The requests are written for this version of the API, which is Docker Engine 20.10's.
_API = (1, 41)
_START = {
    "docker": "Start Docker, or say where it is in DOCKER_HOST.",
    "podman": "Start its API with `systemctl --user start podman.socket` or `podman machine start`, or say "
    "where it is in CONTAINER_HOST.",
}
_versions: dict[Address, str] = {}


class Unreachable(Unavailable, ProviderError):
    """The engine isn't there, so `auto` tries the next."""


class Refused(ProviderError):
    """The engine answered with an error."""

    def __init__(self, message: str, status: int = 500, said: str = "") -> None:
        super().__init__(message)
        self.status, self.said = status, said


class Engine:
    def __init__(self, address: Address) -> None:
        self.address = address

    def __str__(self) -> str:
        return f"{self.address.family.title()} at {self.address.url}"

    async def call(
        self, request: str, body: object = None, *, patience: float = PATIENCE, **query: object
    ) -> Any:
        """`request` is a method and a path. Gives the answer's JSON, or None if it is empty."""
        answer = bytearray()
        async with self._exchange(request, body, query, {}, patience) as exchange:
            while piece := await exchange.read():
                answer += piece
                if len(answer) > _MOST_ANSWER:
                    raise ValueError("its answer has no end")
            return json.loads(answer) if answer.strip() else None

    async def find(self, request: str, **query: Any) -> Any:
        """As `call`, but None for what isn't there."""
        try:
            return await self.call(request, **query)
        except Refused as error:
            if error.status != 404:
                raise
        return None

    async def follow(
        self, request: str, body: IO[bytes] | None = None, headers: Mapping[str, str] = {}, **query: object
    ) -> list[dict[str, Any]]:
        """For an answer that is a line of JSON now and then, and may end in an error. Gives the last few."""
        rest, last = b"", list[dict[str, Any]]()
        # Unpacking a large layer can be silent for long.
        async with self._exchange(request, body, query, headers, 5 * PATIENCE) as exchange:
            while piece := await exchange.read():
                *lines, rest = (rest[-_MOST_ANSWER:] + piece).split(b"\n")
                last = [*last, *(dict(json.loads(line)) for line in lines if line.strip())][-20:]
            last += [dict(json.loads(rest))] if rest.strip() else []
        for said in filter(None, (each.get("error") or each.get("errorDetail") for each in last)):
            raise self._refusal(500, said.get("message") if isinstance(said, dict) else said)
        return last

    async def download(self, request: str, file: IO[bytes], **query: object) -> None:
        """Write the answer to a file."""
        async with self._exchange(request, None, query, {}, PATIENCE) as exchange:
            while piece := await exchange.read():
                try:
                    await in_thread(functools.partial(file.write, piece))
                except OSError as error:
                    raise ProviderError(f"{file.name} can't be written: {error.strerror}.") from None

    async def hijack(self, request: str, **query: object) -> tuple[Line, bytes]:
        """A connection that now carries a process's streams, and what has come on it so far."""
        headers = {"Connection": "Upgrade", "Upgrade": "tcp"}
        async with self._exchange(request, None, query, headers, PATIENCE) as exchange:
            exchange.handed_over = True
            return exchange.line, exchange.http.trailing_data[0]

    @contextlib.asynccontextmanager
    async def _exchange(
        self,
        request: str,
        body: object,
        query: Mapping[str, object],
        headers: Mapping[str, str],
        patience: float,
    ) -> AsyncIterator["_Exchange"]:
        """`patience` is for each step, so a long transfer may take as long as it keeps moving."""
        method, path = request.split(" ", 1)
        if path != "/version" and "/libpod/" not in path:
            path = f"/v{await self._version(patience)}{path}"
        exchange = _Exchange(await self._connect(), patience)
        values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in query.items()}
        try:
            status = await exchange.ask(
                method, f"{quote(path, safe='/:@')}?{urlencode(values)}", headers, body
            )
            if status >= 300 and status != 304:
                said = (await exchange.read()).decode(errors="replace")
                with contextlib.suppress(ValueError, TypeError, KeyError):
                    said = json.loads(said)["message"]
                if status == 400:
                    # The engine may have been replaced by one that takes other versions.
                    _versions.pop(self.address, None)
                raise self._refusal(status, said)
            yield exchange
        except TimeoutError:
            raise Unreachable(f"{self} did not answer for {patience:g} s. Restart it.") from None
        except (OSError, h11.ProtocolError, ValueError, TypeError) as error:
            why = "it hung up" if isinstance(error, ConnectionError) else printable(str(error))[:200]
            hint = " See that `ssh` gets there with no prompt." if self.address.url.startswith("ssh:") else ""
            raise Unreachable(f"{self} gave no proper answer: {why}. Has it stopped?{hint}") from None
        finally:
            if not exchange.handed_over:
                exchange.line.close()

    async def _version(self, patience: float) -> str:
        """The version of the API that is nearest to sandlot's, among those that the engine takes."""
        if self.address not in _versions:
            try:
                told = await self.call("GET /version", patience=patience)
                newest = _numbers(told["ApiVersion"])
                oldest = _numbers(told.get("MinAPIVersion") or "1.0")
            except (Refused, LookupError, TypeError, ValueError) as error:
                why = f" {error}" if isinstance(error, Refused) else ""
                raise Unreachable(f"{self} gave no proper answer: it names no API version.{why}") from None
            _versions[self.address] = ".".join(map(str, max(oldest, min(newest, _API))))
        return _versions[self.address]

    async def _connect(self) -> Line:
        try:
            async with asyncio.timeout(20):
                return await Line.open(self.address)
        except PermissionError:
            why, remedy = (
                "permission denied",
                "Join the group that owns its socket, or run a rootless engine.",
            )
        except (FileNotFoundError, ConnectionRefusedError):
            why, remedy = "it is not running", _START[self.address.family]
        except OSError as error:
            why, remedy = printable(str(error).rstrip(".")) or "it did not answer", "Check its address."
        _versions.pop(self.address, None)
        raise Unreachable(f"{self} can't be reached: {why}. {remedy}")

    def _refusal(self, status: int, said: object) -> Refused:
        said = " ".join(printable(str(said)).split())[:1000].rstrip(".")
        return Refused(f"{self} refused: {said}.", status, said)


def _numbers(version: object) -> tuple[int, ...]:
    return tuple(map(int, str(version).split(".")))


class _Exchange:
    def __init__(self, line: Line, patience: float) -> None:
        self.line = line
        self.http = h11.Connection(h11.CLIENT)
        self.handed_over = False
        self._patience = patience

    async def ask(self, method: str, target: str, headers: Mapping[str, str], body: Any) -> int:
        """`body` is a tar file, or what JSON can hold. Gives the answer's status."""
        is_file = hasattr(body, "read")
        data = b"" if body is None or is_file else json.dumps(body).encode()
        fields = {
            "Host": "engine",
            "Content-Type": f"application/{'x-tar' if is_file else 'json'}",
            **headers,
        }
        fields |= {"Transfer-Encoding": "chunked"} if is_file else {"Content-Length": str(len(data))}
        # If the engine hangs up before it has had everything, its answer says why.
        with contextlib.suppress(ConnectionError):
            await self._send(h11.Request(method=method, target=target, headers=list(fields.items())), data)
            while is_file and (piece := await in_thread(lambda: body.read(_PIECE))):
                await self._send(h11.Data(data=piece))
            await self._send(h11.EndOfMessage())
        while not isinstance(event := await self._next(), h11.Response | h11.InformationalResponse):
            if isinstance(event, h11.ConnectionClosed):
                raise ConnectionResetError
        return event.status_code

    async def read(self) -> bytes:
        return bytes(event.data) if isinstance(event := await self._next(), h11.Data) else b""

    async def _send(self, event: h11.Event, data: bytes = b"") -> None:
        text = (self.http.send(event) or b"") + (self.http.send(h11.Data(data=data)) if data else b"")
        if text:
            async with asyncio.timeout(self._patience):
                await self.line.write(text)

    async def _next(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            async with asyncio.timeout(self._patience):
                data = await self.line.read()
            if not data and self.http.their_state is h11.SEND_RESPONSE:
                raise ConnectionResetError
            self.http.receive_data(data)
        return event

"""HTTP/1.1 over a connection. h11 parses and rewrites each message, which prevents request smuggling."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import h11

from ...boxes.interface import Connection
from ..hosts import Target, split_authority
from ..policy import Headers, PolicyViolation
from .bodies import Body
from .filter import MaskingFilter
from .streams import QUIET_TIME, Wrapper, copy_stream, run_together
from .websocket import relay_frames

MAX_HEAD = 64 << 10
_LATE_BODY_TIME = 300.0
_ABSOLUTE = re.compile(rb"(?i)(https?)://([^/?#]*)([^#]*)")
_PROXY_HEADERS = (b"proxy-connection", b"proxy-authorization", b"keep-alive", b"host")


class BadRequest(Exception):
    """A request that the proxy can't parse or won't accept."""

    def __init__(self, reason: str, status: int = 400) -> None:
        super().__init__(f"sandlot's proxy can't take this request: {reason}.")
        self.status = status


class Origin(NamedTuple):
    """Where a request goes, and whether over TLS."""

    target: Target
    tls: bool


class HttpPeer:
    """The client or the server at one side of the proxy."""

    def __init__(self, connection: Connection, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.connection = connection
        self.on_send: Callable[[h11.Event], None] | None = None
        self.http = h11.Connection(role, max_incomplete_event_size=MAX_HEAD)
        self.hung_up = False
        self.unread: list[h11.Event] = []
        """Events that were received already, and that `receive` gives again."""

    async def receive(self) -> h11.Event | type[h11.NEED_DATA] | type[h11.PAUSED]:
        if self.unread:
            return self.unread.pop(0)
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.connection.read())
        return event

    async def send(self, event: h11.Event) -> None:
        if self.on_send:
            self.on_send(event)
        if data := b"".join(self.http.send_with_data_passthrough(event) or ()):
            with self.noting_hang_up():
                await self.connection.write(data)

    @contextlib.contextmanager
    def noting_hang_up(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            self.hung_up = True
            raise

    async def send_error(self, status: int, message: str, *, cut_short: bool = False) -> None:
        """Answer with an error, unless an answer has begun. Many clients show only the reason phrase.

        With `cut_short`, the body's last newline is left out, so that even a client that ignores the
        status fails.
        """
        if self.http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            response = error_response(status, message)
            await self.connection.write(response[:-1] if cut_short else response)
            await self.connection.end()

    def raw_stream(self) -> Connection:
        """The connection, once it no longer speaks HTTP."""
        return Wrapper(self.connection, self.http.trailing_data[0])

    def reuse(self) -> bool:
        if self.http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            return False
        self.http.start_next_cycle()
        return True


def error_response(status: int, message: str) -> bytes:
    line = re.sub(r"[^ -~]", "?", message)
    challenge = 'WWW-Authenticate: Basic realm="sandlot"\r\n' * (status == 401)
    headers = f"{challenge}Content-Type: text/plain\r\nContent-Length: {len(line) + 1}\r\nConnection: close"
    return (
        f"HTTP/1.1 {status} {line}\r\n{headers}\r\nX-Content-Type-Options: nosniff\r\n\r\n{line}\n".encode()
    )


def parse_target(authority: bytes, default_port: int | None) -> Target:
    try:
        host, port = split_authority(authority.decode("ascii"))
    except ValueError as error:
        raise BadRequest(f"{authority[:100].decode('latin-1')!r} is not a host: {error}") from None
    port = port or default_port
    if not port:
        raise BadRequest("CONNECT needs a port")
    return Target(host, port)


def parse_request(
    request: h11.Request, tunnel_to: Origin | None, is_same: Callable[[Target, Target], bool]
) -> tuple[Origin, bytes, Headers]:
    """A request's origin, path and headers. `tunnel_to` is the tunnel that it came through, if any."""
    headers = list(request.headers.raw_items())
    if len(request.target) + sum(len(name) + len(value) + 4 for name, value in headers) > MAX_HEAD:
        raise BadRequest("its headers are over 64 KiB", 431)
    named = dict(request.headers)
    if b"content-length" in named and b"transfer-encoding" in named:
        raise BadRequest("it has both Content-Length and Transfer-Encoding")
    if absolute := _ABSOLUTE.fullmatch(request.target):
        tls = absolute[1].lower() == b"https"
        origin = Origin(parse_target(absolute[2], 443 if tls else 80), tls)
        path = absolute[3] if absolute[3].startswith(b"/") else b"/" + absolute[3]
    elif tunnel_to and request.target.startswith(b"/"):
        origin, path = tunnel_to, request.target
    else:
        raise BadRequest("it must name a whole http URL, or be a CONNECT")
    host = named.get(b"host", str(origin.target).encode())
    claimed = parse_target(host, 443 if origin.tls else 80)
    connected = tunnel_to or origin
    agrees = is_same(claimed, origin.target)
    if not agrees or origin.tls != connected.tls or not is_same(origin.target, connected.target):
        raise PolicyViolation(
            f"sandlot refused a request to {connected.target.short}: its URL or its Host header "
            f"names another host, {(origin.target if agrees else claimed).short}."
        )
    return origin, path, [(b"Host", host), *(h for h in headers if h[0].lower() not in _PROXY_HEADERS)]


async def exchange(
    client: HttpPeer,
    server: HttpPeer,
    request: h11.Request,
    masking: MaskingFilter,
    on_status: Callable[[int], None],
) -> None:
    """Stream one request to the server, and its response to the client."""

    async def upload() -> None:
        while True:
            event = await client.receive()
            # Trailers are dropped: they would be headers that the policy never saw.
            last = not isinstance(event, h11.Data)
            try:
                await server.send(event if isinstance(event, h11.Data) else h11.EndOfMessage())
            except OSError:
                # It may have answered early, and that answer is worth more than this error.
                return
            if last:
                break
        answering = client.http.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY)
        if (
            answering
            and client.http.their_state in (h11.DONE, h11.MUST_CLOSE)
            and not client.http.trailing_data[0]
        ):
            with client.noting_hang_up():
                data = await client.connection.read()
            client.http.receive_data(data)
            if not data:
                # The client has gone, or half gone. A server that is told can stop its work.
                with contextlib.suppress(OSError):
                    await server.connection.end()

    async def download() -> None:
        try:
            await _relay_response(client, server, request, masking, on_status)
            if client.http.their_state is h11.SEND_BODY and b"expect" not in dict(request.headers):
                # The answer came early. The server may still want the rest of the request.
                await asyncio.wait([uploading], timeout=_LATE_BODY_TIME)
        finally:
            uploading.cancel()

    await server.send(request)
    try:
        async with asyncio.TaskGroup() as group:
            uploading = group.create_task(upload())
            group.create_task(download())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    if server.http.their_state is h11.SWITCHED_PROTOCOL:
        inside, outside = client.raw_stream(), server.raw_stream()
        masker = masking.masker
        responses = relay_frames(outside, inside, masker) if masker.reach else copy_stream(outside, inside)
        await run_together(copy_stream(inside, outside), responses)


async def _relay_response(
    client: HttpPeer,
    server: HttpPeer,
    request: h11.Request,
    masking: MaskingFilter,
    on_status: Callable[[int], None],
) -> None:
    while True:
        head = await server.receive()
        if not isinstance(head, h11.InformationalResponse | h11.Response):
            raise ConnectionResetError
        on_status(head.status_code)
        has_body = (
            head.status_code >= 200 and head.status_code not in (204, 304) and request.method != b"HEAD"
        )
        status, headers, body = masking.response(
            head.status_code, head.headers.raw_items(), has_body=has_body
        )
        reason = masking.masker.mask(head.reason) if status == head.status_code else b""
        await client.send(type(head)(status_code=status, headers=headers, reason=reason))
        if status >= 200:
            await _relay_body(client, server, body)
        if status >= 200 or status == 101:
            return


async def _relay_body(client: HttpPeer, server: HttpPeer, body: Body) -> None:
    async def send(data: bytes) -> None:
        if data:
            await client.send(h11.Data(data))
        # Nothing here waits while data keeps coming, and other boxes share this thread.
        await asyncio.sleep(0)

    while True:
        try:
            async with asyncio.timeout(QUIET_TIME if body.is_holding else None):
                event = await server.receive()
        except TimeoutError:
            await send(body.pause())
            event = await server.receive()
        if not isinstance(event, h11.Data):
            break
        for data in body.feed(bytes(event.data)):
            await send(data)
    if not isinstance(event, h11.EndOfMessage):
        raise ConnectionResetError
    if data := body.finish():
        await client.send(h11.Data(data))
    # Without the server's trailers.
    await client.send(h11.EndOfMessage())

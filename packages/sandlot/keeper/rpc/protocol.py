"""Remote calls over a keeper's socket. Both ends are this user's own processes.

A message is two lengths, followed by the two parts that `codec` makes. It decodes to a list:

    [number, NAME, arguments...]    a call, which gets no reply if its number is 0
    [number, "cancel"]              the caller has given up, and waits only for the clean-up
    [number, failed, value]         the reply
    [0, NAME, value]                a notification from the keeper
    [0, "log", level, text]         a line of a detached keeper's log

Every version must keep this framing, and the call `hello(version, box_id)`.
"""

import asyncio
import itertools
import logging
import socket
import struct
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from ...base.errors import SandboxGone, SandlotError
from ...base.loop import background, keep_private, log_error, release_private, shielded, soon
from . import codec

# Raise it when a client and a keeper, or its guest, could misunderstand each other. Kept boxes then restart.
VERSION = 3
# How often the keeper is pinged while a call waits, and how long it has to respond.
HEARTBEAT = 20.0
_LENGTHS = struct.Struct("!QQ")
_MAX_JOINED = 64 << 10  # Larger bodies are not worth copying into one write.
_log = logging.getLogger("sandlot")
_clients: set["RpcSocket"] = set()
OnNotification = Callable[[str, Any], object]


class RpcSocket:
    """Sends and receives whole messages."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, fd: int) -> None:
        self._reader = reader
        self._writer = writer
        self._fd = fd

    @classmethod
    async def open(cls, sock: socket.socket) -> "RpcSocket":
        fd = keep_private(sock.fileno())
        try:
            return cls(*await asyncio.open_unix_connection(sock=sock, limit=1 << 20), fd)
        except BaseException:
            release_private(fd)
            sock.close()
            raise

    @property
    def closed(self) -> bool:
        return self._writer.is_closing()

    def send(self, *message: object) -> None:
        head, blobs = codec.encode(list(message))
        size = sum(map(len, blobs))
        parts = [_LENGTHS.pack(len(head), size) + head, *blobs]
        for part in [b"".join(parts)] if size < _MAX_JOINED else parts:
            if not self.closed:
                self._writer.write(part)

    async def receive(self) -> list[Any] | None:
        """Return the next message, or None once the other side has gone."""
        try:
            read = self._reader.readexactly
            head_size, body_size = _LENGTHS.unpack(await read(_LENGTHS.size))
            return list(codec.decode(await read(head_size), await read(body_size)))
        except (EOFError, OSError):
            return None

    def close(self) -> None:
        if self._fd >= 0:
            release_private(self._fd)
            self._fd = -1
            self._writer.transport.abort()


class RpcClient:
    """The client's end of a connection. When that ends, `on_notification` gets "lost" and the reason."""

    def __init__(self, rpc_socket: RpcSocket, on_notification: OnNotification = lambda *_: None) -> None:
        self._lost_reason = ""
        self._socket = rpc_socket
        self._on_notification = on_notification
        self._numbers = itertools.count(1)
        self._pending: dict[int, asyncio.Future[list[Any]]] = {}
        self._received = True
        self._closing_reason = ""
        self._timer: asyncio.TimerHandle | None = None
        background(self._listen())

    async def call(self, name: str, *arguments: object) -> Any:
        """Make a call, and return its result. Raises `ConnectionLost` if the keeper can't reply."""
        if self._lost_reason:
            raise ConnectionLost(self._lost_reason)
        number = next(self._numbers)
        self._socket.send(number, name, *arguments)
        reply = self._pending[number] = asyncio.get_running_loop().create_future()
        self._timer = self._timer or reply.get_loop().call_later(HEARTBEAT, self._heartbeat, 0)
        try:
            failed, value = await shielded(reply)
        except asyncio.CancelledError:
            self._socket.send(number, "cancel")
            await asyncio.wait([reply])
            raise
        if failed:
            raise value
        return value

    def notify(self, name: str, *arguments: object) -> None:
        self._socket.send(0, name, *arguments)

    def disconnect_when_idle(self, reason: str) -> None:
        self._closing_reason = reason
        if not self._pending:
            self.disconnect(reason)

    def disconnect(self, reason: str) -> None:
        if self._lost_reason:
            return
        self._lost_reason = reason
        self._socket.close()
        if self._timer:
            self._timer.cancel()
        for reply in self._pending.values():
            reply.set_result([True, ConnectionLost(reason)])
        self._pending.clear()
        self._on_notification("lost", reason)

    async def _listen(self) -> None:
        try:
            while message := await self._socket.receive():
                self._received = True
                if message[:2] == [0, "log"]:
                    _log.log(message[2], "%s", message[3])
                elif not message[0]:
                    self._on_notification(message[1], message[2])
                elif reply := self._pending.pop(message[0], None):
                    reply.set_result(message[1:])
                    if self._closing_reason:
                        self.disconnect_when_idle(self._closing_reason)
        finally:
            self.disconnect("its keeper has ended")

    def _heartbeat(self, missed: int) -> None:
        """Ping the keeper while a call waits. Disconnect after two missed replies: it may be suspended."""
        missed = 0 if self._received else missed + 1
        self._received = False
        self._timer = None
        if missed >= 2:
            self.disconnect("its keeper does not answer, and may be suspended")
        elif self._pending:
            self.notify("ping")
            self._timer = asyncio.get_running_loop().call_later(HEARTBEAT, self._heartbeat, missed)


class ConnectionLost(SandboxGone):
    """The connection has ended. The message is a clause that says why."""


class LogToClients(logging.Handler):
    """Sends a detached keeper's log to the clients that are connected, which log it as their own."""

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)

        def send() -> None:
            for client in _clients:
                client.send(0, "log", record.levelno, text)

        # On the I/O thread at once, so that it arrives before the reply to the call that caused it.
        if asyncio._get_running_loop():
            send()
        else:
            soon(send)


class RpcServer:
    """The keeper's end of one connection. `handlers` maps each call's name to its coroutine."""

    handlers: dict[str, Callable[..., Awaitable[object]]]

    async def serve(self, sock: socket.socket) -> None:
        """Handle calls until the client has gone. Then cancel those that are left, and wait for them."""
        self._socket = await RpcSocket.open(sock)
        _clients.add(self._socket)
        calls: dict[object, asyncio.Task[None]] = {}
        try:
            while message := await self._socket.receive():
                number, name, *arguments = message
                if name == "cancel":
                    if number in calls:
                        # After its first step, or it would never reply.
                        asyncio.get_running_loop().call_soon(calls[number].cancel)
                elif name == "ping":
                    self.notify("pong", None)
                else:
                    key = number or object()
                    calls[key] = background(self._handle(number, name, arguments))
                    calls[key].add_done_callback(lambda _, key=key: calls.pop(key))  # type: ignore[misc]
        finally:
            _clients.discard(self._socket)
            self._socket.close()
            await asyncio.sleep(0)
            tasks = list(calls.values())
            for task in tasks:
                task.cancel()
            if tasks:
                await asyncio.wait(tasks)

    def notify(self, name: str, value: object) -> None:
        self._socket.send(0, name, value)

    async def dispatch(self, name: str, arguments: list[Any]) -> object:
        handler = self.handlers.get(name)
        if handler is None:
            raise SandlotError(
                f"The box's keeper is from an older sandlot, without {name}. Make a new box, or stop this "
                "one with `sandlot stop`: it keeps its files, and starts again with this version."
            )
        return await handler(*arguments)

    async def _handle(self, number: int, name: str, arguments: list[Any]) -> None:
        failure: BaseException
        try:
            value = await self.dispatch(name, arguments)
            if number:
                self._socket.send(number, False, value)
            return
        except asyncio.CancelledError:
            failure = SandlotError("The call was cancelled.")
        except Exception as error:
            failure = error
            if not number or self._socket.closed:
                log_error(error)
            elif not isinstance(error, SandlotError | OSError):
                error.add_note(f"In the box's keeper:\n{''.join(traceback.format_tb(error.__traceback__))}")
        if number:
            self._socket.send(number, True, failure)

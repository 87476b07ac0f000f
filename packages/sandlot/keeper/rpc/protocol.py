"""Calls over a keeper's socket. Both ends are this user's own processes.

A message is the two lengths of what `_codec` gives, and then that. It decodes to a list:

    [number, NAME, arguments...]    a call, which is not answered if its number is 0
    [number, "cancel"]              the caller has given up, and waits only for the clearing up
    [number, failed, value]         the answer
    [0, NAME, value]                news from the keeper
    [0, "log", level, text]         a line of a detached keeper's log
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
VERSION = 2
# How often a keeper that owes an answer is asked for a sign of life, and how long it has to give one.
PULSE = 20.0
_LENGTHS = struct.Struct("!QQ")
_SMALL = 64 << 10
_log = logging.getLogger("sandlot")
_clients: set["_Line"] = set()


class _Line:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, fd: int) -> None:
        self._reader = reader
        self._writer = writer
        self._fd = fd

    @classmethod
    async def over(cls, own: socket.socket) -> "_Line":
        fd = keep_private(own.fileno())
        try:
            return cls(*await asyncio.open_unix_connection(sock=own, limit=1 << 20), fd)
        except BaseException:
            release_private(fd)
            own.close()
            raise

    @property
    def closed(self) -> bool:
        return self._writer.is_closing()

    def send(self, *message: object) -> None:
        head, blobs = codec.encode(list(message))
        size = sum(map(len, blobs))
        parts = [_LENGTHS.pack(len(head), size) + head, *blobs]
        for part in [b"".join(parts)] if size < _SMALL else parts:
            if not self.closed:
                self._writer.write(part)

    async def receive(self) -> list[Any] | None:
        """None once the other side has gone."""
        try:
            head, size = _LENGTHS.unpack(await self._reader.readexactly(_LENGTHS.size))
            return list(
                codec.decode(await self._reader.readexactly(head), await self._reader.readexactly(size))
            )
        except (EOFError, OSError):
            return None

    def close(self) -> None:
        if self._fd >= 0:
            release_private(self._fd)
            self._fd = -1
            self._writer.transport.abort()


class Caller:
    """The client's end."""

    def __init__(self, line: _Line, on_news: Callable[[str, Any], None]) -> None:
        self.why_lost = ""
        self._line = line
        self._on_news = on_news
        self._numbers = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[list[Any]]] = {}
        self._heard = True
        self._parting = ""
        self._pulse: asyncio.TimerHandle | None = None
        background(self._listen())

    @classmethod
    async def over(
        cls, own: socket.socket, on_news: Callable[[str, Any], None] = lambda *_: None
    ) -> "Caller":
        return cls(await _Line.over(own), on_news)

    async def call(self, name: str, *arguments: object) -> Any:
        """Raises `Lost` if the keeper can't answer."""
        if self.why_lost:
            raise Lost(self.why_lost)
        self._line.send(number := next(self._numbers), name, *arguments)
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        self._pulse = self._pulse or answer.get_loop().call_later(PULSE, self._feel, 0)
        try:
            failed, value = await shielded(answer)
        except asyncio.CancelledError:
            self._line.send(number, "cancel")
            await asyncio.wait([answer])
            raise
        if failed:
            raise value
        return value

    def tell(self, name: str, *arguments: object) -> None:
        self._line.send(0, name, *arguments)

    def part(self, why: str) -> None:
        """Hang up once every call has its answer."""
        self._parting = why
        if not self._waiting:
            self.hang_up(why)

    def hang_up(self, why: str) -> None:
        if self.why_lost:
            return
        self.why_lost = why
        self._line.close()
        if self._pulse:
            self._pulse.cancel()
        for answer in self._waiting.values():
            answer.set_result([True, Lost(why)])
        self._waiting.clear()
        self._on_news("lost", why)

    async def _listen(self) -> None:
        try:
            while message := await self._line.receive():
                self._heard = True
                if message[:2] == [0, "log"]:
                    _log.log(message[2], "%s", message[3])
                elif not message[0]:
                    self._on_news(message[1], message[2])
                elif answer := self._waiting.pop(message[0], None):
                    answer.set_result(message[1:])
                    if self._parting:
                        self.part(self._parting)
        finally:
            self.hang_up("its keeper has ended")

    def _feel(self, silent: int) -> None:
        """A keeper that is suspended, as by Ctrl-Z or a debugger, must not hang its clients."""
        silent, self._heard, self._pulse = 0 if self._heard else silent + 1, False, None
        if silent >= 2:
            self.hang_up("its keeper does not answer, and may be suspended")
        elif self._waiting:
            self.tell("ping")
            self._pulse = asyncio.get_running_loop().call_later(PULSE, self._feel, silent)


class Lost(SandboxGone):
    """The connection has ended. The message is a clause that says why."""


class LogToClients(logging.Handler):
    """Sends a detached keeper's log to the clients that are connected, which log it as their own."""

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)

        def send() -> None:
            for line in _clients:
                line.send(0, "log", record.levelno, text)

        # On the I/O thread at once, so that it arrives before the answer to the call that caused it.
        if asyncio._get_running_loop():
            send()
        else:
            soon(send)


class Answerer:
    """The keeper's end. `handlers` has the coroutine for each call's name."""

    handlers: dict[str, Callable[..., Awaitable[object]]]

    async def serve(self, own: socket.socket) -> None:
        """Until the client has gone, and its calls, which that cancels, have cleared up."""
        self._line = line = await _Line.over(own)
        _clients.add(line)
        calls: dict[object, asyncio.Task[None]] = {}
        try:
            while message := await line.receive():
                number, name, *arguments = message
                if name == "cancel":
                    if number in calls:
                        # After its first step, or it would never answer.
                        asyncio.get_running_loop().call_soon(calls[number].cancel)
                elif name == "ping":
                    self.announce("pong", None)
                else:
                    key = number or object()
                    calls[key] = background(self._answer(number, name, arguments))
                    calls[key].add_done_callback(lambda _, key=key: calls.pop(key))  # type: ignore[misc]
        finally:
            _clients.discard(line)
            line.close()
            await asyncio.sleep(0)
            for task in (tasks := list(calls.values())):
                task.cancel()
            if tasks:
                await asyncio.wait(tasks)

    def announce(self, name: str, value: object) -> None:
        self._line.send(0, name, value)

    async def dispatch(self, name: str, arguments: list[Any]) -> object:
        handler = self.handlers.get(name)
        if handler is None:
            raise SandlotError(
                f"The box's keeper is from an older sandlot, and has no {name}. Make a new box."
            )
        return await handler(*arguments)

    async def _answer(self, number: int, name: str, arguments: list[Any]) -> None:
        failure: BaseException
        try:
            value = await self.dispatch(name, arguments)
            if number:
                self._line.send(number, False, value)
            return
        except asyncio.CancelledError:
            failure = SandlotError("The call was cancelled.")
        except Exception as error:
            failure = error
            if not number or self._line.closed:
                log_error(error)
            elif not isinstance(error, SandlotError | OSError):
                error.add_note(f"In the box's keeper:\n{''.join(traceback.format_tb(error.__traceback__))}")
        if number:
            self._line.send(number, True, failure)

"""A container's first process, on a connection of its own."""

import contextlib

from ...base.retry import finish
from ...boxes.interface import KILLED, Exit, Output, Running
from ..error_mapping import RequestRefused
from .connection import EngineConnection
from .engine import Engine

_HEADER = 8
_EXIT_TIMEOUT = 20.0


class AttachedProcess(Running):
    """The attached streams. Output comes in pieces, each after its stream's number and its length."""

    def __init__(self, engine: Engine, container: str, connection: EngineConnection, early: bytes) -> None:
        self._engine, self._container, self._connection = engine, container, connection
        self._received = early
        self._stream, self._remaining = 1, 0
        self._exit: Exit | None = None

    @classmethod
    async def attach(cls, engine: Engine, container: str) -> "AttachedProcess":
        """Attach to a container, and start it."""
        streams = dict.fromkeys(("stream", "stdin", "stdout", "stderr"), True)
        process = cls(
            engine, container, *await engine.hijack(f"POST /containers/{container}/attach", **streams)
        )
        try:
            await finish(engine.call(f"POST /containers/{container}/start"))
        except BaseException:
            await process.close()
            raise
        return process

    async def read(self) -> Output | Exit:
        while self._exit is None:
            if self._remaining and self._received:
                data, self._received = self._received[: self._remaining], self._received[self._remaining :]
                self._remaining -= len(data)
                return Output("stdout" if self._stream == 1 else "stderr", data)
            if not self._remaining and len(self._received) >= _HEADER:
                self._stream, self._remaining = self._received[0], int.from_bytes(self._received[4:_HEADER])
                self._received = self._received[_HEADER:]
            elif more := await self._receive():
                self._received += more
            else:
                self._connection.close()
                self._exit = await self._wait_for_exit()
        return self._exit

    async def write(self, data: bytes) -> None:
        # `read` says why nobody is listening.
        with contextlib.suppress(OSError):
            await self._connection.write(data)

    async def kill(self) -> None:
        """Close its input, at which it exits."""
        self._connection.close()

    async def close(self) -> None:
        self._connection.close()

    async def _receive(self) -> bytes:
        try:
            return await self._connection.read()
        except OSError:
            return b""

    async def _wait_for_exit(self) -> Exit:
        try:
            ended = await self._engine.call(f"POST /containers/{self._container}/wait", timeout=_EXIT_TIMEOUT)
        except RequestRefused:
            # Its container is being deleted.
            return Exit(status=KILLED)
        return Exit(status=int(ended["StatusCode"]))

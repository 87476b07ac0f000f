"""A container's first process, on a connection of its own."""

import contextlib

from ...base.retry import finish
from ...boxes.interface import Exit, Output, Running
from .connection import Line
from .engine import Engine, Refused

_HEADER = 8
_KILLED = -9
_TIME_TO_EXIT = 20.0


class Process(Running):
    """Each piece of output comes after a header: its stream's number, three zeros, and its length."""

    def __init__(self, engine: Engine, container: str, line: Line, early: bytes) -> None:
        self._engine, self._container, self._line = engine, container, line
        self._received = early
        self._stream, self._left = 1, 0
        self._exit: Exit | None = None

    @classmethod
    async def attach(cls, engine: Engine, container: str) -> "Process":
        """Start the container."""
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
            if self._left and self._received:
                data, self._received = self._received[: self._left], self._received[self._left :]
                self._left -= len(data)
                return Output("stdout" if self._stream == 1 else "stderr", data)
            if not self._left and len(self._received) >= _HEADER:
                self._stream, self._left = self._received[0], int.from_bytes(self._received[4:_HEADER])
                self._received = self._received[_HEADER:]
            elif more := await self._more():
                self._received += more
            else:
                self._line.close()
                self._exit = await self._ending()
        return self._exit

    async def write(self, data: bytes) -> None:
        # `read` says why nobody is listening.
        with contextlib.suppress(OSError):
            await self._line.write(data)

    async def kill(self) -> None:
        """It ends when its input does."""
        self._line.close()

    async def close(self) -> None:
        self._line.close()

    async def _more(self) -> bytes:
        try:
            return await self._line.read()
        except OSError:
            return b""

    async def _ending(self) -> Exit:
        try:
            ended = await self._engine.call(
                f"POST /containers/{self._container}/wait", patience=_TIME_TO_EXIT
            )
        except Refused:
            # Its container is being deleted.
            return Exit(status=_KILLED)
        return Exit(status=int(ended["StatusCode"]))

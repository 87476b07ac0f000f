"""Noticing that the process which should have become the guest has found no Python, and is a shell."""

import asyncio

from ...base.loop import background, shielded
from ..interface import Exit, Output, Running
from .loader import NO_PYTHON


class ShellDetector(Running):
    """Wraps a process, and reports its exit if it prints `NO_PYTHON`.

    The process really goes on, with no read or write cut short, and `take_process` returns it.
    """

    def __init__(self, process: Running) -> None:
        self.is_shell = False
        self.watching = True
        self._process = process
        self._recent_output = b""
        self._writing: asyncio.Task[None] | None = None

    async def take_process(self) -> Running:
        if self._writing:
            await asyncio.wait([self._writing])
        return self._process

    async def read(self) -> Output | Exit:
        event = await self._process.read()
        if self.watching and isinstance(event, Output):
            self._recent_output = self._recent_output[-100:] + event.data
            if NO_PYTHON.encode() in self._recent_output:
                self.is_shell = True
                return Exit(status=127)
        return event

    async def write(self, data: bytes) -> None:
        if not self.watching:
            return await self._process.write(data)
        self._writing = background(self._process.write(data))
        return await shielded(self._writing)

    async def kill(self) -> None:
        await self._process.kill()

    async def close(self) -> None:
        if self._writing:
            self._writing.cancel()
        await self._process.close()

"""The guest's process, through the daemon in a sandbox."""

import contextlib
from collections.abc import AsyncGenerator
from typing import cast

from daytona import v2

from sandlot import ProviderError
from sandlot.providers import ErrorMapper, Exit, Output, Running


class DaytonaProcess(Running):
    """A process whose input and output are text. The guest needs no more, and it saves a second encoding."""

    def __init__(self, handle: v2.AsyncProcessHandle, calls: ErrorMapper) -> None:
        self._handle = handle
        self._calls = calls
        self._events: AsyncGenerator[v2.StreamLogEvent, None] | None = None
        self._cursor: str | None = None

    async def read(self) -> Output | Exit:
        return await self._calls.call(self._next)

    async def write(self, data: bytes) -> None:
        # If it has ended, `read` says so.
        with contextlib.suppress(v2.ProcessTerminalError, v2.StdinClosedError):
            await self._handle.write_stdin(data.decode("ascii"))

    async def kill(self) -> None:
        with contextlib.suppress(v2.ProcessTerminalError):
            await self._handle.kill(signal="KILL")

    async def close(self) -> None:
        events, self._events = self._events, None
        if events:
            await events.aclose()

    async def _next(self) -> Output | Exit:
        """Read one event. After a failure, the next call resumes the stream where it was cut."""
        if self._events is None:
            events = self._handle.stream_logs(cursor=self._cursor)
            self._events = cast("AsyncGenerator[v2.StreamLogEvent, None]", events)
        try:
            async for event in self._events:
                self._cursor = event.cursor
                if event.type == "log":
                    stderr = event.frame.channel == "stderr"
                    return Output("stderr" if stderr else "stdout", event.frame.data.encode(errors="replace"))
                if event.type == "state":
                    code = event.result.exit_code
                    return Exit(status=-9 if code is None else code)
                if event.type == "warning":
                    raise ProviderError("Daytona dropped some output before it could be read.")
        except v2.DaytonaError:
            self._events = None
            raise
        return Exit(status=-9)

"""The guest's process, through the daemon in a sandbox."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Self, cast

from daytona import v2

from sandlot import ProviderError, RateLimited
from sandlot.providers import Exit, Output, Running, retry

from .client import ask, translated


class Process(Running):
    """Input and output are text, which is all that the guest's link uses, and saves a second encoding."""

    def __init__(self, handle: v2.AsyncProcessHandle) -> None:
        self.handle = handle
        self._events: AsyncGenerator[v2.StreamLogEvent, None] | None = None
        self._cursor: str | None = None

    @classmethod
    async def start(cls, native: v2.AsyncSandbox, argv: list[str], *, user: str | None) -> Self:
        async def once() -> Self:
            try:
                with translated():
                    return cls(await native.process.start(argv=argv, stdin="open", user=user))
            except ProviderError as error:
                # After any other failure, it may have started all the same.
                error.transient = isinstance(error, RateLimited)
                raise

        return await retry(once)

    async def read(self) -> Output | Exit:
        return await ask(self._next)

    async def write(self, data: bytes) -> None:
        # If it has ended, `read` says so.
        ended = v2.ProcessTerminalError, v2.StdinClosedError
        with contextlib.suppress(*ended), translated(*ended):
            await self.handle.write_stdin(data.decode("ascii"))

    async def kill(self) -> None:
        with contextlib.suppress(v2.ProcessTerminalError):
            await ask(lambda: self.handle.kill(signal="KILL"), v2.ProcessTerminalError)

    async def close(self) -> None:
        events, self._events = self._events, None
        if events:
            await events.aclose()

    async def _next(self) -> Output | Exit:
        """After a failure, the next call takes the stream up where it was cut."""
        if self._events is None:
            events = self.handle.stream_logs(cursor=self._cursor)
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

"""The one long-lived process that carries the link to a box's guest."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Awaitable, Callable

import e2b

from sandlot import ProviderError
from sandlot.providers import ErrorMapper, Exit, Output, ResourceMissing, Running, finish

from .errors import GONE

Handle = e2b.AsyncCommandHandle[None]

_KILLED = Exit(status=-9)
_MAX_DROPS_PER_MINUTE = 20


class E2BProcess(Running):
    """A process whose stream is reopened when it drops. Output that was written meanwhile is lost."""

    def __init__(self, sandbox: e2b.AsyncSandbox, calls: ErrorMapper) -> None:
        self._commands = sandbox.commands
        self._calls = calls
        # Short, so that a slow reader holds up the stream.
        self._events: asyncio.Queue[Output | Exit | ProviderError] = asyncio.Queue(16)
        self._listening = asyncio.Event()
        self._opening = asyncio.Lock()
        self._closed = False
        self._handle: Handle
        self._following: asyncio.Task[None]

    @property
    def pid(self) -> int:
        return int(self._handle.pid)

    async def start(self, argv: list[str], user: str | None, env: dict[str, str]) -> None:
        # It may be repeated, since a guest does nothing until it has been sent its code.
        await self._open(
            lambda: self._commands.run(
                argv[-1],
                # The SDK puts the command last, so this is an argument list that no login shell sees.
                shell=["/bin/sh" if argv[0] == "sh" else argv[0], *argv[1:-1]],
                background=True,
                stdin=True,
                user=user,
                envs=env,
                # By default the process would be killed after 60 s, and all of its output kept.
                timeout=0,
                retain_output=False,
                on_stdout=self._on_stdout,
                on_stderr=self._on_stderr,
            )
        )
        self._listening.set()
        self._following = asyncio.create_task(self._follow())

    async def read(self) -> Output | Exit:
        event = await self._events.get()
        if isinstance(event, ProviderError):
            raise event
        return event

    async def write(self, data: bytes) -> None:
        # An answer to it would be lost.
        await self._listening.wait()
        # If the process has ended, `read` says so.
        with contextlib.suppress(*GONE):
            await self._commands.send_stdin(self.pid, data)

    async def kill(self) -> None:
        await self._handle.kill()

    async def close(self) -> None:
        self._closed = True
        try:
            await self._stop_listening()
        finally:
            # A snapshot may be waiting for the stream, and everything else for that snapshot.
            self._listening.set()

    async def reopen_stream(self) -> None:
        """Connect again after a snapshot, which cuts the stream, even if that has not been noticed yet."""
        if self._following.done():
            return
        self._listening.clear()
        await self._stop_listening()
        if not self._closed:
            self._listening.clear()
            self._following = asyncio.create_task(self._follow())
            await self._listening.wait()

    async def _stop_listening(self) -> None:
        # The SDK may turn a cancellation into an error, which is then retried.
        while self._following.cancel():
            await asyncio.wait([self._following], timeout=0.1)
        # A second cancellation doesn't wait for a stream that is being opened.
        async with self._opening:
            await self._handle.disconnect()

    async def _open(self, request: Callable[[], Awaitable[Handle]]) -> None:
        async def take() -> None:
            async with self._opening:
                self._handle = await request()

        # If it is cancelled while a stream opens, the SDK leaves a task that fails, and is logged.
        await self._calls.call(lambda: finish(take()))

    async def _follow(self) -> None:
        drops: deque[float] = deque(maxlen=_MAX_DROPS_PER_MINUTE)
        end: Exit | ProviderError | None = None
        try:
            while end is None:
                if not self._listening.is_set():
                    await self._reconnect()
                end = await self._wait()
                self._listening.clear()
                drops.append(time.monotonic())
                if end is None and len(drops) == drops.maxlen and drops[-1] - drops[0] < 60:
                    end = ProviderError("E2B cut the stream again and again.")
        except ResourceMissing:
            # It ended while nobody listened. If its sandbox did too, the core finds that out next.
            end = _KILLED
        except ProviderError as error:
            end = error
        self._listening.set()
        await self._events.put(end)

    async def _wait(self) -> Exit | None:
        """Wait for the process to exit. None if the stream was cut first."""
        # A non-zero exit raises too, and a stream that just stops raises a bare Exception.
        await asyncio.gather(self._handle.wait(), return_exceptions=True)
        code = self._handle.exit_code
        if code is None:
            return None
        return _KILLED if code < 0 else Exit(status=code)

    async def _reconnect(self) -> None:
        # What was cut off in the middle of a line must not be joined to the middle of another.
        await self._events.put(Output("stdout", b"\n"))
        await self._open(
            lambda: self._commands.connect(
                self.pid, timeout=0, retain_output=False, on_stdout=self._on_stdout, on_stderr=self._on_stderr
            )
        )
        self._listening.set()
        await self._events.put(Output("stdout", b""))

    async def _on_stdout(self, text: str) -> None:
        await self._events.put(Output("stdout", text.encode()))

    async def _on_stderr(self, text: str) -> None:
        await self._events.put(Output("stderr", text.encode()))

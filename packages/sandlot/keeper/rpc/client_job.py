"""Commands and cells whose keeper is in another process."""

import asyncio
import contextlib
import os
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from ...base.errors import SandboxGone
from ...base.loop import background, shielded, soon, start_task
from ...boxes.interface import Command, Output, Running
from ...model.results import Result


class SupportsCalls(Protocol):
    """What these classes need from `RemoteKeeper`."""

    new_number: Callable[[], int]

    async def call(self, name: str, *arguments: object) -> Any: ...
    def notify(self, name: str, *arguments: object) -> None: ...


def forward(name: str) -> Callable[..., Coroutine[Any, Any, Any]]:
    """Make a method that only passes its arguments to the remote call `name`."""
    return lambda self, *arguments: self.call(name, *arguments)


class _RemoteObject:
    """Something in the keeper's process. Its number is the first argument of every call on it."""

    def __init__(self, keeper: SupportsCalls) -> None:
        self._keeper = keeper
        self._number = keeper.new_number()

    async def call(self, name: str, *arguments: object) -> Any:
        return await self._keeper.call(name, self._number, *arguments)


class RemoteJob(_RemoteObject):
    """Implements `JobHandle`. The keeper holds the `Job`, so its timeout outlasts this process."""

    kill = forward("job.kill")
    write = forward("job.write")
    signal = forward("job.signal")
    resize = forward("job.resize")

    def __init__(self, keeper: SupportsCalls, command: Command, max_output: int) -> None:
        super().__init__(keeper)
        self.unread: deque[Output] = deque()
        self.reader: object = None
        self.result: Result | None = None
        self._request = command, max_output
        self._refusals: tuple[str, ...] = ()
        self._fetching: asyncio.Task[None] | None = None
        self._result_task: asyncio.Task[Result]
        self._all_fetched = False

    @property
    def refusals(self) -> tuple[str, ...]:
        return self.result.refusals if self.result else self._refusals

    async def run(self, timeout: float | None, stdin: bytes | None) -> Result:
        result: Result = await self._keeper.call("run", *self._request, timeout, stdin)
        return result

    async def start(self, timeout: float | None, stdin: bytes | None) -> None:
        # The keeper must remember a command for as long as `kill` may be called for what it left behind.
        weakref.finalize(self, _forget, self._keeper, self._number, os.getpid()).atexit = False
        await self.call("job.start", *self._request, timeout, stdin)
        self._result_task = start_task(_await_result(self._keeper, self._number, weakref.ref(self)))

    async def wait_for_output(self) -> bool:
        while not self.unread:
            if self._all_fetched:
                await shielded(self._result_task)
                return False
            if self._fetching is None or self._fetching.done():
                self._fetching = background(self._fetch())
            # Shielded, so that a cancelled wait loses no output.
            await shielded(self._fetching)
        return True

    async def wait(self, timeout: float | None, waiter: object) -> Result:
        if self.result is not None:
            return self.result
        try:
            await self.call("job.wait", timeout, hash(waiter))
            return await shielded(self._result_task)
        except asyncio.CancelledError:
            await self.abandon()
            raise

    def stop_reading(self) -> None:
        self.reader = None
        if self.result is None:
            soon(lambda: self._keeper.notify("job.stop_reading", self._number))

    async def abandon(self) -> None:
        with contextlib.suppress(SandboxGone):
            await self.kill()

    async def close_stdin(self) -> None:
        with contextlib.suppress(SandboxGone):
            await self.call("job.close_stdin")

    async def _fetch(self) -> None:
        reader = None if self.reader is None else hash(self.reader)
        outputs, self._refusals = await self.call("job.read", reader)
        self.unread += outputs
        self._all_fetched = not outputs


async def _await_result(keeper: SupportsCalls, number: int, job_ref: weakref.ref[RemoteJob]) -> Result:
    result: Result = await keeper.call("job.result", number)
    if job := job_ref():
        job.result = result
    return result


def _forget(keeper: SupportsCalls, number: int, pid: int) -> None:
    if pid == os.getpid():
        soon(lambda: keeper.notify("job.forget", number))


class RemoteHelper(_RemoteObject, Running):
    """A transfer's process in the box."""

    read = forward("helper.read")
    kill = forward("helper.kill")
    write = forward("helper.write")
    close_stdin = forward("helper.close_stdin")


class RemoteInterpreter:
    """Implements `InterpreterHandle`."""

    next = forward("cell.next")

    def __init__(self, keeper: SupportsCalls) -> None:
        self.call = keeper.call
        self._new_number = keeper.new_number

    async def begin(self, code: str, timeout: float | None, max_output: int, live: bool) -> int:
        number = self._new_number()
        try:
            await self.call("cell.begin", number, code, timeout, max_output, live)
        except asyncio.CancelledError:
            await self.cancel(number)
            raise
        return number

    async def cancel(self, number: int) -> None:
        with contextlib.suppress(SandboxGone):
            await self.call("cell.cancel", number)

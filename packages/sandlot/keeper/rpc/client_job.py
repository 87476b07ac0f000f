"""Commands and cells whose keeper is in another process."""

import asyncio
import contextlib
import os
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Protocol

from ...base.errors import SandboxGone
from ...base.loop import background, shielded, soon, start_task
from ...boxes.interface import Command, Output, Running
from ...model.results import Result
from ..interface import new_key


class SupportsCalls(Protocol):
    """What these classes need from `RemoteKeeper`."""

    async def call(self, name: str, *arguments: object) -> Any: ...
    def notify(self, name: str, *arguments: object) -> None: ...


def forward(name: str, *, ignore_gone: bool = False) -> Callable[..., Coroutine[Any, Any, Any]]:
    """Make a method that only passes its arguments to the remote call `name`."""

    async def method(self: SupportsCalls, *arguments: object) -> Any:
        with contextlib.suppress(SandboxGone) if ignore_gone else contextlib.nullcontext():
            return await self.call(name, *arguments)

    return method


def when_dropped(owner: object, callback: Callable[[], None]) -> None:
    """Run `callback` on the I/O thread when `owner` is freed, but not in a forked child or at exit."""
    pid = os.getpid()
    weakref.finalize(owner, lambda: soon(callback) if pid == os.getpid() else None).atexit = False


class _RemoteObject:
    """Something in the keeper's process. Its key is the first argument of every call on it."""

    def __init__(self, keeper: SupportsCalls) -> None:
        self._keeper = keeper
        self._key = new_key()

    async def call(self, name: str, *arguments: object) -> Any:
        return await self._keeper.call(name, self._key, *arguments)


class RemoteJob(_RemoteObject):
    """Implements `JobHandle`. The keeper holds the `Job`, so its timeout outlasts this process."""

    kill = forward("job.kill")
    abandon = forward("job.kill", ignore_gone=True)
    write = forward("job.write")
    close_stdin = forward("job.close_stdin", ignore_gone=True)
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
        when_dropped(self, partial(self._keeper.notify, "job.forget", self._key))
        await self.call("job.start", *self._request, timeout, stdin)
        self._result_task = start_task(_await_result(self._keeper, self._key, weakref.ref(self)))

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
            soon(lambda: self._keeper.notify("job.stop_reading", self._key))

    async def _fetch(self) -> None:
        reader = None if self.reader is None else hash(self.reader)
        outputs, self._refusals = await self.call("job.read", reader)
        self.unread += outputs
        self._all_fetched = not outputs


async def _await_result(keeper: SupportsCalls, key: str, job_ref: weakref.ref[RemoteJob]) -> Result:
    result: Result = await keeper.call("job.result", key)
    if job := job_ref():
        job.result = result
    return result


class RemoteHelper(_RemoteObject, Running):
    """A transfer's process in the box."""

    read = forward("helper.read")
    kill = forward("helper.kill")
    write = forward("helper.write")
    close_stdin = forward("helper.close_stdin")


class RemoteInterpreter:
    """Implements `InterpreterHandle`."""

    begin = forward("cell.begin")
    next = forward("cell.next")
    cancel = forward("cell.cancel", ignore_gone=True)

    def __init__(self, keeper: SupportsCalls) -> None:
        self.call = keeper.call

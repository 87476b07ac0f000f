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
from ..interface import SpawnOptions, new_key, new_process_id


class SupportsCalls(Protocol):
    """What these classes need from `RemoteKeeper`."""

    unkept: set[str]
    """The keys of the processes that end with this handle."""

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


class _RemoteProcess(_RemoteObject):
    """What `RemoteJob` and `RemoteFollower` share."""

    write = forward("job.write")
    close_stdin = forward("job.close_stdin", ignore_gone=True)
    signal = forward("job.signal")
    resize = forward("job.resize")
    recent = forward("job.recent")

    def __init__(self, keeper: SupportsCalls) -> None:
        super().__init__(keeper)
        self.id = self._key = new_process_id()
        self.unread: deque[Output] = deque()
        self.reader: object = None
        self.result: Result | None = None
        self.skipped = 0
        self._refusals: tuple[str, ...] = ()
        self._fetching: asyncio.Task[None] | None = None
        self._result_task: asyncio.Task[Result] | None = None
        self._all_fetched = False

    @property
    def refusals(self) -> tuple[str, ...]:
        return self.result.refusals if self.result else self._refusals

    async def wait_for_output(self) -> bool:
        while not self.unread:
            if self._all_fetched:
                await self.observe()
                return False
            if self._fetching is None or self._fetching.done():
                self._fetching = background(self._fetch())
            # Shielded, so that a cancelled wait loses no output.
            await shielded(self._fetching)
        return True

    async def observe(self) -> Result:
        result: Result = await (shielded(self._result_task) if self._result_task else self.call("job.result"))
        return result

    async def wait(self, timeout: float | None, waiter: object) -> Result:
        if self.result is not None:
            return self.result
        try:
            await self.call("job.wait", timeout, hash(waiter))
            return await self.observe()
        except asyncio.CancelledError:
            await self.abandon()
            raise

    async def kill(self) -> None:
        await self.call("job.kill")
        self._keeper.unkept.discard(self._key)

    async def abandon(self) -> None:
        with contextlib.suppress(SandboxGone):
            await self.kill()

    def stop_reading(self) -> None:
        self.reader = None
        if self.result is None:
            soon(lambda: self._keeper.notify("job.stop_reading", self._key))

    def release(self) -> None:
        # Until now the keeper has remembered the command, since `kill` also ends what it left behind.
        self._keeper.notify("job.forget", self._key)
        # Or the keeper would hold these calls for as long as the command runs.
        for task in filter(None, (self._result_task, self._fetching)):
            task.cancel()

    def _expect_result(self) -> None:
        self._result_task = start_task(_await_result(self._keeper, self._key, weakref.ref(self)))

    async def _fetch(self) -> None:
        outputs = await self._read(None if self.reader is None else hash(self.reader))
        self.unread += outputs
        self._all_fetched = not outputs

    async def _read(self, reader: int | None) -> list[Output]:
        outputs, self._refusals = await self.call("job.read", reader)
        return list(outputs)


class RemoteJob(_RemoteProcess):
    """Implements `JobHandle`. The keeper holds the `Job`, so its timeout outlasts this process."""

    def __init__(self, keeper: SupportsCalls, command: Command, max_output: int | None) -> None:
        super().__init__(keeper)
        self._request = command, max_output

    async def run(self, timeout: float | None, stdin: bytes | None) -> Result:
        result: Result = await self._keeper.call("run", *self._request, timeout, stdin)
        return result

    async def start(self, timeout: float | None, stdin: bytes | None) -> None:
        await self.call("job.start", *self._request, timeout, stdin)
        self._expect_result()

    async def spawn(self, timeout: float | None, options: SpawnOptions) -> None:
        if not options.keep:
            self._keeper.unkept.add(self._key)
        await self.call("job.spawn", *self._request, timeout, vars(options))
        self._expect_result()


class RemoteFollower(_RemoteProcess):
    """Implements `ProcessHandle`, for a command that another handle may have started."""

    async def follow(self, process_id: str, tail: int | None) -> None:
        self.id, self.result, self.skipped = await self.call("job.follow", process_id, tail)
        # A process that is known only by its PID has no result.
        if not self.id.isdigit():
            self._expect_result()

    async def abandon(self) -> None:
        self.stop_reading()

    async def _read(self, reader: int | None) -> list[Output]:
        outputs, self._refusals, self.skipped = await self.call("job.read_on", reader)
        return list(outputs)


async def _await_result(keeper: SupportsCalls, key: str, job_ref: weakref.ref[_RemoteProcess]) -> Result:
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
    declare = forward("cell.variables")
    write = forward("cell.write")
    next = forward("cell.next")
    cancel = forward("cell.cancel", ignore_gone=True)

    def __init__(self, keeper: SupportsCalls) -> None:
        self.call = keeper.call

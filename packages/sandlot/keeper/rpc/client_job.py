"""Commands and cells whose keeper is in another process."""

from __future__ import annotations

import asyncio
import contextlib
import os
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any

from ...base.errors import SandboxGone
from ...base.loop import background, shielded, soon, start_task
from ...boxes.interface import Command, Exit, Output, Running
from ...model.results import Result

if TYPE_CHECKING:
    from .client import RemoteKeeper


class RemoteJob:
    """The keeper holds the `Job`, so a deadline is kept even if this process is not there to see it."""

    def __init__(self, keeper: RemoteKeeper, command: Command, max_output: int) -> None:
        self.unread: deque[Output] = deque()
        self.reader: object = None
        self.result: Result | None = None
        self._keeper = keeper
        self._request = command, max_output
        self._number = keeper.new_number()
        self._refusals: tuple[str, ...] = ()
        self._fetching: asyncio.Task[bool] | None = None
        self._ending: asyncio.Task[Result]
        self._finished = False

    @property
    def refusals(self) -> tuple[str, ...]:
        return self.result.refusals if self.result else self._refusals

    async def run(self, timeout: float | None, stdin: bytes | None) -> Result:
        result: Result = await self._keeper.call("run", *self._request, timeout, stdin)
        return result

    async def start(self, timeout: float | None, stdin: bytes | None) -> None:
        # The keeper must remember a command for as long as `kill` may be called for what it left behind.
        weakref.finalize(self, _forget, self._keeper, self._number, os.getpid()).atexit = False
        await self._keeper.call("spawn", self._number, *self._request, timeout, stdin)
        self._ending = start_task(_await_result(self._keeper, self._number, weakref.ref(self)))

    async def more(self) -> bool:
        while not self.unread:
            if self._finished:
                await shielded(self._ending)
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
            await self._keeper.call("wait", self._number, timeout, hash(waiter))
            return await shielded(self._ending)
        except asyncio.CancelledError:
            await self.abandon()
            raise

    def leave(self) -> None:
        self.reader = None
        if self.result is None:
            soon(lambda: self._keeper.tell("leave", self._number))

    async def kill(self) -> None:
        await self._keeper.call("job", self._number, "kill")

    async def abandon(self) -> None:
        with contextlib.suppress(SandboxGone):
            await self.kill()

    async def write(self, data: bytes) -> None:
        await self._keeper.call("job", self._number, "write", data)

    async def close_stdin(self) -> None:
        with contextlib.suppress(SandboxGone):
            await self._keeper.call("job", self._number, "close_stdin")

    async def signal(self, name: str) -> None:
        await self._keeper.call("job", self._number, "signal", name)

    async def resize(self, rows: int, columns: int) -> None:
        await self._keeper.call("job", self._number, "resize", rows, columns)

    async def _fetch(self) -> bool:
        reader = None if self.reader is None else hash(self.reader)
        outputs, self._refusals = await self._keeper.call("more", self._number, reader)
        self.unread += outputs
        self._finished = not outputs
        return self._finished


async def _await_result(keeper: RemoteKeeper, number: int, job: weakref.ref[RemoteJob]) -> Result:
    result: Result = await keeper.call("result", number)
    if held := job():
        held.result = result
    return result


def _forget(keeper: RemoteKeeper, number: int, pid: int) -> None:
    if pid == os.getpid():
        soon(lambda: keeper.tell("forget", number))


class RemoteHelper(Running):
    """A transfer's process in the box."""

    def __init__(self, keeper: RemoteKeeper, number: int) -> None:
        self._keeper = keeper
        self._number = number

    async def read(self) -> Output | Exit:
        event: Output | Exit = await self._keeper.call("helper", self._number, "read")
        return event

    async def kill(self) -> None:
        await self._keeper.call("end_helper", self._number)

    async def write(self, data: bytes) -> None:
        await self._keeper.call("helper", self._number, "write", data)

    async def close_stdin(self) -> None:
        await self._keeper.call("helper", self._number, "close_stdin")


class RemoteCells:
    def __init__(self, keeper: RemoteKeeper) -> None:
        self._keeper = keeper

    async def begin(self, code: str, timeout: float | None, max_output: int, live: bool) -> int:
        number = self._keeper.new_number()
        try:
            await self._keeper.call("begin_cell", number, code, timeout, max_output, live)
        except asyncio.CancelledError:
            await self.cancel(number)
            raise
        return number

    async def next(self, number: int) -> dict[str, Any]:
        step: dict[str, Any] = await self._keeper.call("next_of_cell", number)
        return step

    async def cancel(self, number: int) -> None:
        with contextlib.suppress(SandboxGone):
            await self._keeper.call("cancel_cell", number)

"""Boxes that are started before they are needed."""

import asyncio
import os
from collections import deque
from typing import Any, Self

from ..audit.activity import internal
from ..base.errors import Conflict, InvalidArgument, Unsupported
from ..base.loop import background, on_loop, run_all, run_sync, shielded, start_task
from ..keeper.interface import destroy_all
from ..model import arguments
from .async_sandbox import AsyncSandbox, check_create_arguments, rebuilding_once
from .sandbox import Sandbox

# A box's first command is what the pool is for, so its replacement doesn't compete with that.
_REFILL_DELAY = 0.02
_MAX_PARALLEL_STARTS = 4


class Pool:
    """Keeps `size` boxes started, so that `with pool.take() as box` does not wait.

    A box is given out only once. Entering the pool, with `with` or `async with`, waits until it is full, and
    leaving closes it. `create_args` are arguments for `Sandbox.create`.
    """

    def __init__(self, size: int, **create_args: Any) -> None:
        check_create_arguments(create_args)
        if create_args.get("keep"):
            raise InvalidArgument(
                "A pool's boxes can't be kept: those that were never taken would outlive it. "
                "Leave out keep=True, or use Sandbox.create."
            )
        self.size = arguments.count("size", size, 1)
        self._create = rebuilding_once(create_args)
        self._pid = os.getpid()
        self._ready: deque[AsyncSandbox] = deque()
        self._filling: asyncio.Task[None]
        self._loop: asyncio.AbstractEventLoop
        self._closed = False
        run_sync(on_loop(self._begin()))

    @property
    def ready(self) -> int:
        """How many boxes are waiting."""
        return len(self._ready)

    def take(self) -> Sandbox:
        """Take a box, which you must close. If none is ready, one is started now."""
        return Sandbox(run_sync(self.atake()))

    async def atake(self) -> AsyncSandbox:
        """Take an `AsyncSandbox`, which you must close. If none is ready, one is started now."""
        if self._pid != os.getpid():
            raise Unsupported("This pool belongs to the process that this one was forked from. Make another.")
        if self._closed:
            raise Conflict("This pool has been closed. Make another.")
        try:
            while self._ready:
                try:
                    box = self._ready.popleft()
                except IndexError:  # Another thread took the last one.
                    break
                if not box.closed:
                    return box
            return await AsyncSandbox.create(**self._create)
        finally:
            self._loop.call_soon_threadsafe(self._loop.call_later, _REFILL_DELAY, self._refill)

    def close(self) -> None:
        """Destroy the boxes that are waiting. Those that were taken are not affected."""
        run_sync(self.aclose())

    async def aclose(self) -> None:
        """Destroy the boxes that are waiting, from async code."""
        if self._pid == os.getpid():
            await on_loop(self._empty(), cancellable=False)

    async def __aenter__(self) -> Self:
        try:
            await on_loop(self._filled())
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __enter__(self) -> Self:
        return run_sync(self.__aenter__())

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _begin(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._filling = start_task(self._fill())

    def _refill(self) -> None:
        if not self._closed and self._filling.done():
            self._filling = background(self._fill())

    async def _fill(self) -> None:
        """Start boxes until the pool is full. After an error, the next `take` tries again."""

        async def add() -> None:
            box = await AsyncSandbox.create(**self._create)
            try:
                # A box's first command is its slowest, so it is got out of the way.
                with internal("warm the box up"):
                    await box.run("true")
            except BaseException:
                await box.destroy()
                raise
            self._ready.append(box)

        while (missing := self.size - len(self._ready)) > 0:
            await run_all(add() for _ in range(min(missing, _MAX_PARALLEL_STARTS)))

    async def _filled(self) -> None:
        await shielded(self._filling)

    async def _empty(self) -> None:
        self._closed = True
        self._filling.cancel()
        await asyncio.wait([self._filling])
        waiting, self._ready = self._ready, deque()
        await destroy_all([box._keeper for box in waiting.copy()])

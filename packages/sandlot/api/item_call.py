"""A call of the function that was given to `map`. The I/O thread starts it, and it runs somewhere else."""

import asyncio
import contextlib
import contextvars
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from ..base import caller_loop
from ..base.loop import run_in_own_thread, soon

T = TypeVar("T")

# Python can't stop a thread, and a task can ignore its cancellation. After this long, either is left behind.
_CLEAN_UP_TIME = 2.0


class ItemCall(Generic[T]):
    """Once it has ended, it has the function's `value` or `error`."""

    def __init__(self) -> None:
        self.value: T | None = None
        self.error: BaseException | None = None
        self._ended = asyncio.Event()

    async def wait(self, timeout: float | None) -> bool:
        """Return whether the call ended in time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._ended.wait()
        return self._ended.is_set()

    def cancel(self) -> None:
        """Ask the function to stop, if it can be asked."""

    async def wait_for_clean_up(self) -> None:
        await self.wait(_CLEAN_UP_TIME)


class ThreadCall(ItemCall[T]):
    """A plain function, in a thread of its own."""

    def __init__(self, work: Callable[[], T]) -> None:
        super().__init__()

        def run() -> None:
            try:
                self.value = work()
            except BaseException as error:
                self.error = error
            soon(self._ended.set)

        context = contextvars.copy_context()
        run_in_own_thread(lambda: context.run(run), "sandlot-map")


class TaskCall(ItemCall[T]):
    """An async function, in a task of the event loop that `schedule` sends its callbacks to."""

    def __init__(self, work: Callable[[], Awaitable[T]], schedule: caller_loop.Schedule) -> None:
        super().__init__()
        self._schedule = schedule
        self._cancelled = False
        self._cancel_task: Callable[[], None] = lambda: None

        async def run() -> None:
            try:
                self.value = await work()
            except BaseException as error:
                self.error = error
            soon(self._ended.set)

        def start() -> None:
            self._cancel_task = caller_loop.spawn(run)

        context = contextvars.copy_context()
        schedule(lambda: context.run(start))

    def cancel(self) -> None:
        # Only once, or the function's own clean-up would be cancelled too.
        if not (self._cancelled or self._ended.is_set()):
            self._cancelled = True
            self._schedule(lambda: self._cancel_task())  # noqa: PLW0108

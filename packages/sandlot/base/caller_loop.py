"""The event loop of whoever calls sandlot: asyncio's or trio's, either perhaps under anyio.

Neither trio nor anyio is imported here. A program that runs on one has imported it.
"""

import asyncio
import contextlib
import contextvars
import functools
import sys
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Protocol

Schedule = Callable[[Callable[[], object]], None]


class Event(Protocol):
    def set(self) -> object: ...
    async def wait(self) -> object: ...


def running() -> Any:
    """Return the asyncio loop or the trio token of this thread. None if neither is running."""
    if loop := asyncio._get_running_loop():
        return loop
    # Another thread may be half way through importing it.
    in_task = getattr(sys.modules.get("trio.lowlevel"), "in_trio_task", None)
    return sys.modules["trio.lowlevel"].current_trio_token() if in_task and in_task() else None


def _trio() -> Any:
    """Return the trio module if that is what runs the caller, or else None."""
    return None if asyncio._get_running_loop() else sys.modules.get("trio")


def current_task() -> object:
    trio = _trio()
    return trio.lowlevel.current_task() if trio else asyncio.current_task()


def is_cancellation(error: BaseException) -> bool:
    return isinstance(error, (asyncio.CancelledError, getattr(sys.modules.get("trio"), "Cancelled", ())))


def scheduler() -> Schedule:
    """Return a function with which any thread has this loop run a callback, unless the loop has ended."""
    loop = running()
    call_soon = loop.run_sync_soon if _trio() else loop.call_soon_threadsafe

    def schedule(callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):
            call_soon(callback)

    return schedule


def new_event() -> Event:
    event: Event = (_trio() or asyncio).Event()
    return event


def shield() -> contextlib.AbstractContextManager[object]:
    """Hold off a cancel scope of trio or anyio, which would cancel every wait, even one for a clean-up."""
    # anyio loads its back end when it is first used.
    library = _trio() or ("anyio._backends._asyncio" in sys.modules and sys.modules["anyio"])
    return library.CancelScope(shield=True) if library else contextlib.nullcontext()


async def within(seconds: float, work: Awaitable[object]) -> object:
    """Return the result of `work`, or cancel it after `seconds` and return None."""
    if trio := _trio():
        with trio.move_on_after(seconds):
            return await work
        return None
    limit = asyncio.timeout(seconds)
    try:
        async with limit:
            return await work
    except TimeoutError:
        if not limit.expired():
            raise
        return None


# An asyncio loop keeps only weak references to its tasks.
_tasks: set[asyncio.Task[None]] = set()


def spawn(work: Callable[[], Coroutine[Any, Any, None]]) -> Callable[[], None]:
    """Start a task that outlives this call, and must not raise. Returns what cancels it, from any thread."""
    if trio := _trio():
        scope = trio.CancelScope()

        async def run() -> None:
            with scope:
                await work()

        trio.lowlevel.spawn_system_task(run, context=contextvars.copy_context())
        return functools.partial(scheduler(), scope.cancel)
    task = asyncio.create_task(work())
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return functools.partial(scheduler(), task.cancel)

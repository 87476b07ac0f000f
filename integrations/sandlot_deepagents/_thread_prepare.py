"""Runs the application's `prepare` hook, sync or async, from the thread that is creating a box."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
import time
from collections.abc import Awaitable, Callable
from typing import IO, Any

from sandlot import Sandbox, SandlotError

from ._sync_methods import CALLERS_LOOP

Prepare = Callable[[Any, str], object]

_preparing: contextvars.ContextVar[frozenset[str]] = contextvars.ContextVar("preparing", default=frozenset())
# The boxes whose hooks are running in this process, each with the event loop that the hook needs, if any.
_unfinished: dict[str, asyncio.AbstractEventLoop | None] = {}


def run_prepare(prepare: Prepare, box: Sandbox, thread: str, name: str) -> None:
    """Call the hook with a handle of its own, and wait for it. `name` is the box's."""
    is_async = inspect.iscoroutinefunction(prepare) or inspect.iscoroutinefunction(type(prepare).__call__)
    token = _preparing.set(_preparing.get() | {name})
    _unfinished[name] = None
    try:
        with Sandbox.attach(box.id) as handle:
            result = prepare(handle.aio if is_async else handle, thread)
            if inspect.isawaitable(result):
                _unfinished[name] = CALLERS_LOOP.get()
                _wait_for(result)
    except Exception as error:
        # deepagents would take a ValueError for the model's mistake, and hide it from the application.
        raise SandlotError(f"prepare failed for the thread {thread!r:.80}: {error!r}") from error
    finally:
        del _unfinished[name]
        _preparing.reset(token)


def lock_thread(file: IO[str], name: str) -> None:
    """Lock the state file of the box `name`. Raise if that would wait for a hook that this call holds up."""
    import fcntl

    if name in _preparing.get() and name in _unfinished:
        raise SandlotError("prepare can't use the backend for its own thread. Use the box that it was given.")
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        loop = None
    while True:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(file, fcntl.LOCK_EX | (fcntl.LOCK_NB if loop else 0))
        if _unfinished.get(name) is loop:
            raise SandlotError(
                "This call would block the event loop that prepare runs on. Use its async form."
            )
        time.sleep(0.01)


def _wait_for(work: Awaitable[object]) -> None:
    async def run() -> None:
        CALLERS_LOOP.set(None)
        await work

    loop = CALLERS_LOOP.get()
    if loop is None:
        # This thread may have a running loop, as in a notebook.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(contextvars.copy_context().run, asyncio.run, run()).result()
        return
    # The application's clients and locks belong to its own loop.
    future = asyncio.run_coroutine_threadsafe(run(), loop)
    while concurrent.futures.wait([future], timeout=0.2).not_done:
        if future.cancelled() or loop.is_closed():
            raise SandlotError("It was cancelled, or its event loop was closed.")
    future.result()

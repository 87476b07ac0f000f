"""Blocking work in a thread of its own.

`loop.in_thread` uses a small pool that all boxes share, also for their clean-up. Work that may take
long, such as a transfer or a search, would fill that pool, so it runs here instead.
"""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeVar

from .errors import SandlotError
from .loop import shielded

T = TypeVar("T")


def run_in_own_thread(work: Callable[[], T], name: str) -> asyncio.Future[T]:
    """From an event loop: start `work` in a new thread. Cancelling the future does not stop it."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run, name=name, daemon=True).start()
    except RuntimeError as error:
        raise SandlotError(f"The call could not start: {error}.") from None
    return asyncio.wrap_future(outcome)


async def wait_or_stop(running: asyncio.Future[T], stop: Callable[[], None]) -> T:
    """Wait for a thread's result. If cancelled, call `stop`, and wait for the thread to clean up."""
    try:
        return await shielded(running)
    except asyncio.CancelledError:
        stop()
        await asyncio.wait([running])
        raise

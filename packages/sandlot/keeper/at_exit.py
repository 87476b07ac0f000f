"""What becomes of open boxes when the interpreter exits."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..base.loop import log_error, on_loop, run_all, run_sync
from .descriptors import make_room

if TYPE_CHECKING:
    from .local import LocalKeeper

alive: set[LocalKeeper] = set()
_starting: set[asyncio.Task[Any]] = set()
_TIME_TO_GIVE_UP = 5.0
_log = logging.getLogger("sandlot")


@contextlib.contextmanager
def starting() -> Iterator[None]:
    """The present task is making a box, as a pool's may be at any moment."""
    task = asyncio.current_task()
    assert task is not None
    _starting.add(task)
    make_room(len(alive) + len(_starting))
    try:
        yield
    finally:
        _starting.discard(task)


async def _close_all() -> bool:
    """Whether any box is left for `gc`."""
    for task in (unfinished := list(_starting)):
        task.cancel()
    if unfinished:
        await asyncio.wait(unfinished, timeout=_TIME_TO_GIVE_UP)
    abandoned = [keeper.box.abandon() for keeper in alive]
    for keeper in alive:
        # It would have to be asked, through an SDK that no longer works.
        if keeper.box.written() is None:
            keeper.trail.stop_scanning()
    try:
        await run_all(keeper.close() for keeper in list(alive))
    except Exception as error:
        log_error(error)
    return any(abandoned)


@atexit.register
def _at_exit() -> None:
    if (alive or _starting) and run_sync(on_loop(_close_all())):
        command = [sys.executable, "-P", "-c", "import sandlot; sandlot.gc()"]
        try:
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=60, check=True)
        except (OSError, subprocess.SubprocessError):
            _log.error("Open boxes could not be deleted at exit. Run `sandlot gc`, or their leases end them.")


def _after_fork() -> None:
    # The boxes stay the parent's.
    alive.clear()
    _starting.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

"""Tracks this process's live boxes, and closes them when the interpreter exits."""

import asyncio
import atexit
import contextlib
import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from ..base.loop import log_error, on_loop, run_sync
from .context import BoxContext
from .descriptors import raise_file_limit
from .interface import Keeper, close_all

live: dict[Keeper, BoxContext] = {}
_creating: set[asyncio.Task[Any]] = set()
_CANCEL_TIMEOUT = 5.0
_log = logging.getLogger("sandlot")


@contextlib.contextmanager
def creating() -> Iterator[None]:
    """Mark the current task as creating a box, so that it is cancelled if the interpreter exits."""
    task = asyncio.current_task()
    assert task is not None
    _creating.add(task)
    raise_file_limit(len(live) + len(_creating))
    try:
        yield
    finally:
        _creating.discard(task)


async def _close_boxes() -> bool:
    """Close every box, and return whether any is left for `gc` to delete."""
    unfinished = list(_creating)
    for task in unfinished:
        task.cancel()
    if unfinished:
        await asyncio.wait(unfinished, timeout=_CANCEL_TIMEOUT)
    abandoned = [context.box.abandon() for context in live.values()]
    for context in live.values():
        # A last scan would have to ask the box, through an SDK that no longer works.
        if context.box.written() is None:
            context.audit.stop_scanning()
    try:
        await close_all(list(live))
    except Exception as error:
        log_error(error)
    return any(abandoned)


@atexit.register
def _at_exit() -> None:
    if (live or _creating) and run_sync(on_loop(_close_boxes())):
        command = [sys.executable, "-P", "-c", "import sandlot; sandlot.gc()"]
        try:
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=60, check=True)
        except (OSError, subprocess.SubprocessError):
            _log.error("Open boxes could not be deleted at exit. Run `sandlot gc`, or their leases end them.")


def _after_fork() -> None:
    # The boxes stay the parent's.
    live.clear()
    _creating.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

"""This process's live boxes. It gets enough open files for them, and closes them when it exits."""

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
from .interface import Keeper, close_all

keepers: dict[Keeper, BoxContext] = {}
_creating: set[asyncio.Task[Any]] = set()
_CANCEL_TIMEOUT = 5.0
# About twice what an idle box takes. The usual limit of 1,024 would allow only about 65 boxes.
_FILES_PER_BOX = 32
_OTHER_FILES = 256
_log = logging.getLogger("sandlot")


@contextlib.contextmanager
def creating() -> Iterator[None]:
    """Mark the current task as creating a box, so that it is cancelled if the interpreter exits."""
    task = asyncio.current_task()
    assert task is not None
    _creating.add(task)
    _raise_file_limit(len(keepers) + len(_creating))
    try:
        yield
    finally:
        _creating.discard(task)


def _raise_file_limit(boxes: int) -> None:
    """Raise the soft limit as far as `boxes` boxes need, and no further, since child processes inherit it."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OTHER_FILES + _FILES_PER_BOX * boxes
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        # macOS has a lower ceiling than it reports.
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


async def _close_boxes() -> bool:
    """Close every box, and return whether any is left for `gc` to delete."""
    unfinished = list(_creating)
    for task in unfinished:
        task.cancel()
    if unfinished:
        await asyncio.wait(unfinished, timeout=_CANCEL_TIMEOUT)
    abandoned = [context.box.abandon() for context in keepers.values()]
    for context in keepers.values():
        # A last scan would have to ask the box, through an SDK that no longer works.
        if context.box.written() is None:
            context.audit.stop_scanning()
    try:
        await close_all(list(keepers))
    except Exception as error:
        log_error(error)
    return any(abandoned)


@atexit.register
def _at_exit() -> None:
    if (keepers or _creating) and run_sync(on_loop(_close_boxes())):
        command = [sys.executable, "-P", "-c", "import sandlot; sandlot.gc()"]
        try:
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=60, check=True)
        except (OSError, subprocess.SubprocessError):
            _log.error("Open boxes could not be deleted at exit. Run `sandlot gc`, or their leases end them.")


if hasattr(os, "register_at_fork"):
    # The boxes stay the parent's.
    os.register_at_fork(after_in_child=keepers.clear)
    os.register_at_fork(after_in_child=_creating.clear)

"""An approximate disk limit, for boxes that write to a folder on the host's own disk.

Walking a box's files is slow, and asking how much of the disk is free is not. So a box is only
measured once the disk has lost enough space that the box could be over its limit.
"""

import asyncio
import os
import sys
from collections.abc import Callable
from pathlib import Path

from ...base.loop import background, in_thread
from ...base.sizes import MIB
from ...state import subordinate_ids
from . import folder_size

_INTERVAL = 0.1
# A box that has been stopped may still write this much, so that it can clean up.
_GRACE = 4 * MIB
# Deleted files that are still open escape the walk. If the host's disk is this low, and loses this much
# between two polls, commands are stopped without it.
_LOW_SPACE = 512 * MIB
_FAST_LOSS = 16 * MIB


class DiskWatch:
    """Calls `on_excess` when a folder is over its limit: with True if every command should be killed."""

    def __init__(self, folder: Path, limit: float, on_excess: Callable[[bool], None]) -> None:
        self._folder = folder
        self._limit = self._allowed = limit
        self._on_excess = on_excess
        self._upper_bound = 0.0
        self._measuring = False
        # Boxes' folders are siblings, and their parent outlasts them.
        self._disk = folder.parent
        if self._disk not in _watches:
            _watches[self._disk] = set()
            background(_poll(self._disk, _free(self._disk)))
        _watches[self._disk].add(self)

    def stop(self) -> None:
        self._on_excess = lambda _: None
        _watches.get(self._disk, set()).discard(self)

    def on_space_lost(self, lost: int, free: int) -> None:
        self._upper_bound += lost
        if free < _LOW_SPACE and lost > _FAST_LOSS:
            self._on_excess(True)
        elif self._upper_bound > self._allowed and not self._measuring:
            self._measuring = True
            background(self._measure())

    async def _measure(self) -> None:
        self._upper_bound = 0
        try:
            used = await in_thread(lambda: _size(self._folder))
        finally:
            self._measuring = False
        self._upper_bound += used
        if used > self._allowed:
            self._on_excess(self._allowed > self._limit)
            self._allowed = used + _GRACE
        elif used <= self._limit:
            self._allowed = self._limit


_watches: dict[Path, set[DiskWatch]] = {}


async def _poll(disk: Path, before: tuple[int, int]) -> None:
    while _watches[disk]:
        await asyncio.sleep(_INTERVAL)
        space, files = _free(disk)
        lost = max(0, before[0] - space) + max(0, before[1] - files) * folder_size.MIN_FILE_SIZE
        before = space, files
        for watch in list(_watches[disk]) if lost else ():
            watch.on_space_lost(lost, space)
    del _watches[disk]


def _free(disk: Path) -> tuple[int, int]:
    try:
        status = os.statvfs(disk)
    except OSError:
        return 0, 0
    return status.f_bavail * status.f_frsize, status.f_favail


def _size(top: Path) -> int:
    size, denied = folder_size.measure(str(top))
    if denied and sys.platform == "linux":
        # The box may write to folders that are closed to this user.
        return int(subordinate_ids.run_script(folder_size.__file__, str(top)) or size)
    return size


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_watches.clear)

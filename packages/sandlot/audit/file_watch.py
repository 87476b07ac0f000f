"""Schedules scans of a box's files, on the host. No command waits for one."""

import asyncio
import json
import os
import sys
import time
from collections.abc import Callable, Collection, Sequence

from ..base.loop import background, in_thread
from ..boxes.interface import Box, Written
from . import file_scan
from .file_changes import Change, compare
from .file_scan import Entry, FileScan
from .pushes import COARSE_CLOCK, PushTracker

_MIN_DELAY = 0.25
_MAX_DELAY = 30.0
# A box with many files is scanned less often, so that scanning takes a twentieth of the time at most.
_REST_FACTOR = 20
# Scans share threads with the clean-up of boxes, so background ones take turns.
_MAX_BACKGROUND_SCANS = 2
_MAX_GAPS = 20
_background_scans: set[object] = set()


class FileWatch:
    """Reports file changes. It scans soon after activity, and less and less often while the box is idle."""

    def __init__(
        self, box: Box, ignored: Collection[str], pushes: PushTracker, report: Callable[..., object]
    ) -> None:
        self._pushes = pushes
        self._box = box
        self._ignored = ignored
        self._report = report
        self._known: dict[str, Entry] = {}
        self._generation: int | None = None
        self._reported_gaps: set[str] = set()
        self._scanning = asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None
        self._delay = _MIN_DELAY
        self._not_before = 0.0
        self._dirty = self._closed = False

    async def start(self, *, used: bool) -> None:
        """Record the starting state. In a box that was `used` before, existing files are not changes."""
        trees = self._box.written() or []
        if trees and (used or not trees[0].below):
            self._known = await in_thread(lambda: _scan(trees, self._box.workdir)[0].entries)
            self._generation = trees[0].generation

    def schedule_scan(self) -> None:
        if not self._dirty:
            self._dirty = True
            self._delay = _MIN_DELAY
            self._reset_timer()

    def scan_soon(self) -> None:
        self._dirty, self._delay = True, 0
        self._reset_timer()

    async def scan(self) -> None:
        async with self._scanning:
            self._dirty = False
            try:
                if not self._closed and (trees := self._box.written()):
                    await self._scan_trees(trees)
            finally:
                # Something may be writing in the background, so scans continue, ever further apart.
                self._delay = _MIN_DELAY if self._dirty else min(2 * self._delay or _MIN_DELAY, _MAX_DELAY)
                self._reset_timer()

    def close(self) -> None:
        self._closed = True
        self._known = {}
        self._reset_timer()

    def _reset_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if not self._closed:
            wait = max(self._delay, self._not_before - time.monotonic())
            self._timer = asyncio.get_running_loop().call_later(wait, self._on_time)

    def _on_time(self) -> None:
        if len(_background_scans) >= _MAX_BACKGROUND_SCANS:
            self._timer = asyncio.get_running_loop().call_later(_MIN_DELAY / 5, self._on_time)
        elif not self._scanning.locked():
            task = background(self.scan())
            _background_scans.add(task)
            task.add_done_callback(_background_scans.discard)

    async def _scan_trees(self, trees: Sequence[Written]) -> None:
        known = self._known if trees[0].generation == self._generation else {}

        def cause(change: Change) -> str | None:
            return self._pushes.cause(change.path, change.when / 1e9, is_folder=change.type == "folder")

        def work() -> tuple[FileScan, list[Change], float]:
            began = time.thread_time()
            scan, waited = _scan(trees, self._box.workdir)
            return scan, compare(known, scan, self._ignored, cause), time.thread_time() - began + waited

        began = time.time()
        scan, changes, cost = await in_thread(work)
        self._not_before = time.monotonic() + _REST_FACTOR * cost
        # A snapshot or a rollback may have taken the folders away from under the scan.
        if self._closed or self._box.written() != trees:
            return
        self._known, self._generation = scan.entries, trees[0].generation
        self._pushes.forget(began)
        # Files are stamped by a clock that is up to a tick behind, which would put them before their cause.
        now, tick = time.time(), time.clock_getres(COARSE_CLOCK)
        for path, op, kind, size, when, files, during in changes:
            many = {"count": files} if files else {}
            detail = {"op": op, "path": path, "type": kind, "size": size, **many}
            detail |= {"during": during} if during else {}
            at = min(when / 1e9 + tick, now) if when else now
            self._report("file", "host", {"at": at, **detail})
        if changes:
            self._delay = _MIN_DELAY / 2
        for gap in scan.gaps():
            if gap not in self._reported_gaps and len(self._reported_gaps) < _MAX_GAPS:
                self._reported_gaps.add(gap)
                self._report("gap", "host", {"at": now, "why": gap})


def _scan(trees: Sequence[Written], first: str) -> tuple[FileScan, float]:
    """Scan, with another process's help if need be. Also returns the seconds that the other took."""
    scan, began = FileScan(trees, first), time.monotonic()
    if scan.denied and sys.platform == "linux":
        from ..state import subordinate_ids

        described = json.dumps(trees, default=str)
        if dumped := subordinate_ids.run_script(file_scan.__file__, described, first):
            scan.load(dumped)
    return scan, time.monotonic() - began


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_background_scans.clear)

"""Deciding when to look at a box's files. No command waits for a look, or pays for one of its own."""

import asyncio
import os
import time
from collections.abc import Callable, Collection, Sequence

from ..base.loop import background, in_thread
from ..boxes.interface import Box, Written
from .file_changes import Change, compare
from .file_scan import Entry, Look

SOON = 0.25
_SELDOM = 30.0
# A box with many files is looked at less often, so that looking takes a twentieth of the time at most.
_REST = 20
# Looks share threads with the clearing up of boxes, so those that nobody waits for take turns.
_MOST_AT_ONCE = 2
_MOST_GAPS = 20
_COARSE_CLOCK = 5
_unasked: set[object] = set()


class FileWatch:
    def __init__(self, box: Box, ignored: Collection[str], report: Callable[..., None]) -> None:
        self._box = box
        self._ignored = ignored
        self._report = report
        self._known: dict[str, Entry] = {}
        self._era: int | None = None
        self._told: set[str] = set()
        self._looking = asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None
        self._wait = SOON
        self._rested = 0.0
        self._stirred = self._closed = False

    async def start(self, *, used: bool) -> None:
        """`used` says that the box has run before. What is there now is then not news."""
        trees = self._box.written() or []
        if trees and (used or not trees[0].below):
            self._known = await in_thread(lambda: Look(trees, self._box.workdir).entries)
            self._era = trees[0].generation

    def stir(self) -> None:
        """Something has happened that may write files."""
        if not self._stirred:
            self._stirred = True
            self._wait = SOON
            self._plan()

    async def look(self) -> None:
        async with self._looking:
            self._stirred = False
            try:
                if not self._closed and (trees := self._box.written()):
                    await self._look_at(trees)
            finally:
                # Something may be writing in the background, so looks go on, ever further apart.
                self._wait = SOON if self._stirred else min(2 * self._wait, _SELDOM)
                self._plan()

    def close(self) -> None:
        self._closed = True
        self._known = {}
        self._plan()

    def _plan(self) -> None:
        if self._timer:
            self._timer.cancel()
        if not self._closed:
            wait = max(self._wait, self._rested - time.monotonic())
            self._timer = asyncio.get_running_loop().call_later(wait, self._on_time)

    def _on_time(self) -> None:
        if len(_unasked) >= _MOST_AT_ONCE:
            self._timer = asyncio.get_running_loop().call_later(SOON / 5, self._on_time)
        elif not self._looking.locked():
            _unasked.add(task := background(self.look()))
            task.add_done_callback(_unasked.discard)

    async def _look_at(self, trees: Sequence[Written]) -> None:
        known = self._known if trees[0].generation == self._era else {}

        def work() -> tuple[Look, list[Change], float]:
            began = time.thread_time()
            look = Look(trees, self._box.workdir)
            return look, compare(known, look, self._ignored), time.thread_time() - began

        look, changes, cost = await in_thread(work)
        self._rested = time.monotonic() + _REST * cost
        # A snapshot or a rollback may have taken the folders away from under the look.
        if self._closed or self._box.written() != trees:
            return
        self._known, self._era = look.entries, trees[0].generation
        # Files are stamped by a clock that is up to a tick behind, which would put them before their cause.
        now, tick = time.time(), time.clock_getres(_COARSE_CLOCK)
        for path, op, kind, size, when, files in changes:
            many = {"count": files} if files else {}
            at = min(when / 1e9 + tick, now) if when else now
            self._report("file", at, op=op, path=path, type=kind, size=size, **many)
        if changes:
            self._wait = SOON / 2
        for gap in look.gaps():
            if gap not in self._told and len(self._told) < _MOST_GAPS:
                self._told.add(gap)
                self._report("gap", now, why=gap)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unasked.clear)

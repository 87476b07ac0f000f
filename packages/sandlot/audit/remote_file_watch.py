"""Finds file changes in a box whose disk the host can't see."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from ..base.loop import background
from ..boxes.interface import Box
from ..model import file_replies, globs
from ..model.results import FileInfo
from .pushes import PushTracker

_MAX_FILES = 20_000
# A scan costs a round trip, so it waits until the box has been left alone for this long.
_IDLE_DELAY = 10.0
_TIMEOUT = 5.0
_INCOMPLETE = "The working folder could not be listed in full, so some file changes are missing."


class RemoteFileWatch:
    """Asks the box to list its working folder, and reports the differences. A box can lie about them."""

    def __init__(self, box: Box, pushes: PushTracker, report: Callable[..., object]) -> None:
        self._pushes = pushes
        self._box = box
        self._report = report
        self._known: dict[str, FileInfo] | None = None
        self._scanning = asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None
        self._complete = True
        self._closed = False

    def schedule_scan(self) -> None:
        if self._timer:
            self._timer.cancel()
        if not self._closed:
            self._timer = asyncio.get_running_loop().call_later(
                _IDLE_DELAY, lambda: background(self._try_scan())
            )

    def scan_soon(self) -> None:
        background(self._try_scan())

    async def _try_scan(self) -> None:
        # A busy box may be slow. The next scan finds what this one would have.
        with contextlib.suppress(TimeoutError):
            await self.scan()

    async def scan(self) -> None:
        """Report the changes since the last scan. The first one only records what is there."""
        async with self._scanning, asyncio.timeout(_TIMEOUT):
            if self._closed:
                return
            began = time.time()
            request = {**globs.EVERYTHING, "path": ".", "apart": None}
            request |= {"limit": _MAX_FILES, "seconds": _TIMEOUT / 2, "most": 8 << 20}
            outcome, payload = await self._box.file_call("glob", request, None, 16 << 20)
        listed = map(file_replies.file_info, file_replies.items(payload)[:_MAX_FILES] if payload else ())
        files = {each.path: each for each in listed if each.is_symlink or not each.is_dir}
        complete = outcome.get("incomplete") not in ("limit", "time") and "refused" not in outcome
        if self._known is not None:
            self._compare(self._known, files, complete and self._complete)
        if self._complete and not complete:
            self._report("gap", "host", {"why": _INCOMPLETE})
        self._known, self._complete = files, complete
        self._pushes.forget(began)

    def close(self) -> None:
        self._closed = True
        self.schedule_scan()

    def _compare(self, before: dict[str, FileInfo], after: dict[str, FileInfo], complete: bool) -> None:
        now = time.time()
        for path, file in (before | after).items():
            # A file that is missing from a partial listing may still exist.
            if before.get(path) != after.get(path) and (complete or (path in before and path in after)):
                op = "created" if path not in before else "changed" if path in after else "deleted"
                kind, size = "link" if file.is_symlink else "file", file.size if path in after else None
                detail = {"at": now, "op": op, "path": path, "type": kind, "size": size}
                during = self._pushes.reported_cause(path, file.mtime if path in after else now)
                self._report("file", "box", detail | ({"during": during} if during else {}))

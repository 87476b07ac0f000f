"""File changes in a box whose disk the host can't see. The box is asked, so they are its own word."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from ..base.loop import background
from ..boxes.interface import Box
from ..model import file_replies as answers
from ..model import globs
from ..model.results import FileInfo

MOST_FILES = 20_000
# A look costs a round trip, so it waits until the box has been left alone for this long.
_QUIET = 10.0
_PATIENCE = 5.0


class FileAsking:
    def __init__(self, box: Box, report: Callable[..., object], gap: Callable[[str], None]) -> None:
        self._box = box
        self._report = report
        self._gap = gap
        self._known: dict[str, FileInfo] | None = None
        self._looking = asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None
        self._whole = True
        self._closed = False

    def stir(self) -> None:
        """Something has happened that may write files."""
        if self._timer:
            self._timer.cancel()
        if not self._closed:
            self._timer = asyncio.get_running_loop().call_later(_QUIET, lambda: background(self._try_look()))

    async def _try_look(self) -> None:
        # A busy box may be slow. The next look finds what this one would have.
        with contextlib.suppress(TimeoutError):
            await self.look()

    async def look(self) -> None:
        """The first look only learns what is there."""
        async with self._looking, asyncio.timeout(_PATIENCE):
            if self._closed:
                return
            request = {**globs.EVERYTHING, "path": ".", "apart": None}
            request |= {"limit": MOST_FILES, "seconds": _PATIENCE / 2, "most": 8 << 20}
            outcome, payload = await self._box.file_call("glob", request, None, 16 << 20)
        listed = map(answers.file_info, answers.items(payload)[:MOST_FILES] if payload else ())
        files = {each.path: each for each in listed if each.is_symlink or not each.is_dir}
        whole = outcome.get("incomplete") not in ("limit", "time") and "refused" not in outcome
        if self._known is not None:
            self._compare(self._known, files, whole and self._whole)
        if self._whole and not whole:
            self._gap("The working folder could not be listed whole, so some file changes are missing.")
        self._known, self._whole = files, whole

    def close(self) -> None:
        self._closed = True
        self.stir()

    def _compare(self, before: dict[str, FileInfo], after: dict[str, FileInfo], whole: bool) -> None:
        now = time.time()
        for path, file in (before | after).items():
            # What one part lacks may only have been left out of it.
            if before.get(path) != after.get(path) and (whole or (path in before and path in after)):
                op = "created" if path not in before else "changed" if path in after else "deleted"
                kind, size = "link" if file.is_symlink else "file", file.size if path in after else None
                self._report({"at": now, "op": op, "path": path, "type": kind, "size": size})

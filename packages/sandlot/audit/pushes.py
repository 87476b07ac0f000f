"""Tells which file changes were made by a push, or before the box was first used."""

import math
import posixpath
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass

from ..base.box_paths import is_within

COARSE_CLOCK = 5  # CLOCK_REALTIME_COARSE, which stamps files, and which `time` has no name for.


def file_time() -> float:
    """The earliest time that a file which is written now can get."""
    if sys.platform == "linux":
        return time.clock_gettime(COARSE_CLOCK)
    return time.time()


@dataclass
class _Push:
    root: str
    began: float
    ended: float = math.inf
    paths: frozenset[str] | None = None
    """What it copied or deleted, once that is known."""
    next_call: float = math.inf
    """When the box was next used. From then on, a change may be another's."""


class PushTracker:
    """Remembers each push until a scan has seen its files. In doubt, a change is not a push's."""

    def __init__(self, workdir: str) -> None:
        self._workdir = workdir
        self._pushes: dict[object, _Push] = {}
        self._opened = math.inf
        self._first_call = math.inf
        self._is_setup_scanned = False

    @property
    def is_open(self) -> bool:
        return self._opened < math.inf

    def begin(self, ref: object, remote: str) -> None:
        self._pushes[ref] = _Push(posixpath.normpath(posixpath.join(self._workdir, remote)), file_time())

    def end(self, ref: object, names: Iterable[str]) -> bool:
        """Note the paths that a push has written. Returns whether they are now ready to be scanned."""
        if push := self._pushes.get(ref):
            push.paths = frozenset(posixpath.join(push.root, name).rstrip("/") for name in names)
            # A new box's files get their owner after the push.
            push.ended = time.time() if self.is_open else math.inf
        return push is not None and self.is_open

    def open(self) -> bool:
        """Note that the box is ready for use. Returns whether it has pushed files."""
        self._opened = time.time()
        for push in self._pushes.values():
            push.ended = self._opened
        return bool(self._pushes)

    def note_call(self) -> None:
        """Note an operation that may write files."""
        if self.is_open:
            now = file_time()
            self._first_call = min(self._first_call, now)
            for push in self._pushes.values():
                if push.ended < math.inf:
                    push.next_call = min(push.next_call, now)

    def forget(self, scan_began: float) -> None:
        self._pushes = {ref: push for ref, push in self._pushes.items() if push.ended >= scan_began}
        self._is_setup_scanned = scan_began > self._opened

    def cause(self, path: str, when: float, *, is_folder: bool) -> str | None:
        """`"push"`, `"setup"` or None, for a change whose ctime is `when`. Any thread may call this."""
        pushes = list(self._pushes.values())
        for push in pushes:
            if push.began <= when <= push.ended and when < push.next_call and _wrote(push, path, is_folder):
                return "push"
        # A file keeps its ctime when its folder is renamed, so an early one does not prove an early change.
        if self._is_setup_scanned or any(is_within(path, push.root) for push in pushes):
            return None
        return "setup" if 0 < when <= self._opened and when < self._first_call else None

    def reported_cause(self, path: str, mtime: float) -> str | None:
        """The same for a change that the box reports, with an mtime by its own clock."""
        pushed = any(mtime < push.next_call and _wrote(push, path, False) for push in self._pushes.values())
        return "push" if pushed else None if self.is_open else "setup"


def _wrote(push: _Push, path: str, is_folder: bool) -> bool:
    if push.paths is None or (is_folder and push.paths):
        return is_within(path, push.root)
    # The root of a single file's push may be that file.
    return path in push.paths or (path == push.root and bool(push.paths))

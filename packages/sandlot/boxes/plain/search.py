"""The guest's glob and grep, run on the host.

`re` holds the interpreter's lock and can't be interrupted. So a pattern that might take long is matched in a
process of its own, which is killed when the search's time is up.
"""

import contextlib
import io
import marshal
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from ...guest.search import FileSearch, OutOfTime
from ...guest.search_ignore import FolderRules
from .os_adapter import PIECE, DiskOs

_MATCHER = """
import marshal, re, signal, sys
# In case its owner is killed while it is stuck.
getattr(signal, "alarm", int)(int(sys.argv[1]))
while True:
    pattern, how, subjects = marshal.load(sys.stdin.buffer)
    found = map(getattr(re.compile(pattern), how), subjects)
    marshal.dump([match.start() if match else -1 for match in found], sys.stdout.buffer)
    sys.stdout.buffer.flush()
"""
_QUICK_STEPS = 10**6


class HostSearch(FileSearch):
    """One search of a `Disk`. It must be closed."""

    def __init__(self, root: str, request: dict[str, Any], disk_os: DiskOs) -> None:
        super().__init__(root, request, disk_os)
        self._disk_os = disk_os
        self._deadline = time.monotonic() + request["seconds"]
        self._matcher: subprocess.Popen[bytes] | None = None
        self._closed = threading.Event()
        disk_os.check = self._check

    def close(self) -> None:
        self._closed.set()
        if self._matcher:
            with contextlib.suppress(OSError), self._matcher:
                self._matcher.kill()
            self._matcher.wait()
        self._disk_os.check = lambda: None

    def set_alarm(self, seconds: float) -> None:
        pass

    def open(self, path: str) -> io.BufferedReader:
        return self._disk_os.open(path)[0]

    def name_matches(self, pattern: re.Pattern[str], name: str) -> bool:
        self._disk_os.checkpoint()
        # A glob becomes a pattern in which each repeat may try every length.
        if (len(name) + 2) ** min(20, pattern.pattern.count("*") + pattern.pattern.count("+")) < _QUICK_STEPS:
            return super().name_matches(pattern, name)
        return self._match(pattern.pattern, "match", [name]) == [0]

    def skips(self, rules: FolderRules, name: str, *, is_dir: bool) -> bool:
        self._disk_os.checkpoint()
        return super().skips(rules, name, is_dir=is_dir)

    def matching_lines(
        self, pattern: str, lines: Iterator[tuple[int, str]]
    ) -> Iterator[tuple[int, str, int]]:
        if not self._request["regex"]:
            yield from super().matching_lines(pattern, lines)
            return
        while batch := _next_batch(lines):
            starts = self._match(pattern, "search", [line for _, line in batch])
            yield from ((*line, at) for line, at in zip(batch, starts, strict=True) if at >= 0)

    def _check(self) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfTime

    def _match(self, pattern: str, how: str, subjects: list[str]) -> list[int]:
        if self._matcher is None:
            argv = [sys.executable, "-I", "-S", "-c", _MATCHER, str(int(self._request["seconds"]) + 5)]
            pipe = subprocess.PIPE
            self._matcher = subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
            threading.Thread(target=self._kill_when_stopped, args=[self._matcher], daemon=True).start()
        assert self._matcher.stdin and self._matcher.stdout
        try:
            self._matcher.stdin.write(marshal.dumps((pattern, how, subjects)))
            self._matcher.stdin.flush()
            return list(marshal.load(self._matcher.stdout))
        except (OSError, EOFError):
            self._disk_os.checkpoint()
            raise MemoryError from None

    def _kill_when_stopped(self, matcher: "subprocess.Popen[bytes]") -> None:
        with contextlib.suppress(BaseException):
            while not self._closed.wait(0.05):
                self._disk_os.checkpoint()
        matcher.kill()


def _next_batch(lines: Iterator[tuple[int, str]]) -> list[tuple[int, str]]:
    batch, budget = [], PIECE
    for line in lines:
        batch.append(line)
        budget -= len(line[1]) + 64
        if budget < 0:
            break
    return batch

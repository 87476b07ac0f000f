"""Writes a box's audit log, in bounded space.

Events are sorted into lanes, each with its own quota, so a flood in one costs the others nothing. A lane
is a series of segment files, of which the first and the latest two are kept. Lines are numbered, so a
reader can tell how many are missing, whether they were dropped, damaged or never written.

Each line is one `write` call, so it reaches the kernel before anything can kill this process.
"""

import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..base.sizes import MIB
from ..state import locks
from . import store

FORMAT = 1
LANES = {
    "main": "commands and other operations",
    "tools": "tool calls",
    "calls": "file calls",
    "files": "file changes",
    "network": "network requests",
    "refused": "refused or failed requests",
    "box": "reports from the box",
}
SEGMENT = 2 * MIB
_NAME = re.compile(r"([a-z]+)-(\d+)\.jsonl")
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_log = logging.getLogger("sandlot")


def segments(folder: Path, lane: str) -> list[tuple[int, Path]]:
    matches = (_NAME.fullmatch(name) for name in os.listdir(folder))
    return sorted((int(match[2]), folder / match[0]) for match in matches if match and match[1] == lane)


def records(path: Path) -> Iterator[dict[str, Any] | None]:
    """Each line of a segment, or None for one that is damaged."""
    with path.open("rb") as file:
        # After a power cut, zeros may stand where lines should be.
        for line in filter(None, (line.rpartition(b"\0")[2].strip() for line in file)):
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            yield record if isinstance(record, dict) and type(record.get("n")) is int else None


class LogWriter:
    """Appends records to one box's log, which it holds locked until `close`."""

    def __init__(self, box_id: str) -> None:
        self._folder, self._lock = store.claim(box_id)
        self._lanes: dict[str, _Lane] = {}
        self._added = 0
        self._warned = False
        self.is_new = not os.listdir(self._folder)

    def write(self, lane: str, record: Mapping[str, object]) -> None:
        """Append a record. A full disk loses it, and does not fail the operation that it describes."""
        try:
            if lane not in self._lanes:
                self._lanes[lane] = _Lane(self._folder, lane, is_new=self.is_new)
            self._added += self._lanes[lane].write(record)
        except OSError as error:
            if not self._warned:
                self._warned = True
                _log.warning("Events are missing from the audit log in %s: %s.", self._folder, error.strerror)

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.close()
        locks.release(self._lock)
        store.sweep_if_due(self._folder.parent, self._added)


class _Lane:
    """The segment files of one lane."""

    def __init__(self, folder: Path, name: str, *, is_new: bool) -> None:
        self._prefix = f"{folder}/{name}-"
        self._max_size = SEGMENT * (2 if name in ("main", "tools") else 1)
        self._fd = -1
        self._segment = self._size = self._count = 0
        self._mid_line = False
        for number, path in [] if is_new else segments(folder, name)[-2:]:
            self._segment, self._size, self._mid_line = number, path.stat().st_size, True
            self._count = max((record["n"] for record in records(path) if record), default=self._count)

    def write(self, record: Mapping[str, object]) -> int:
        self._count += 1
        line = _encode({"format": FORMAT, "n": self._count, **record}).encode() + b"\n"
        if self._size + len(line) > self._max_size:
            self._rotate()
        if self._fd < 0:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            self._fd = os.open(f"{self._prefix}{self._segment}.jsonl", flags, 0o600)
        if self._mid_line:
            line = b"\n" + line
        written = os.write(self._fd, line)
        self._size += written
        self._mid_line = written < len(line)
        return written

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1

    def _rotate(self) -> None:
        self.close()
        self._segment += 1
        self._size = 0
        if self._segment > 2:
            Path(f"{self._prefix}{self._segment - 2}.jsonl").unlink(missing_ok=True)

"""An approximate memory limit, for boxes that have no cgroup."""

from __future__ import annotations

import os
import resource

from . import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from .loop import Loop

# About as fast as a program can touch fresh memory. It sets how soon the next look must be.
_BYTES_PER_SECOND = 4 << 30


class MemoryWatch:
    """While anything runs, adds up its memory, and ends the biggest command when over the limit."""

    def __init__(self, loop: Loop, marks: range, limit: int, end_tree: Callable[[int, str], None]) -> None:
        self._loop = loop
        self._marks = marks
        self._limit = limit
        self._end_tree = end_tree
        self._scheduled = False

    def schedule(self, used: int = 0) -> None:
        if not self._scheduled:
            self._scheduled = True
            self._loop.later(min(0.25, max(0.02, (self._limit - used) / _BYTES_PER_SECOND)), self._measure)

    def _measure(self) -> None:
        self._scheduled = False
        if not has_children():
            return
        marks = {pid: processes.mark_of(pid) for pid in processes.all_pids()}
        sizes = {pid: _resident(pid) for pid, mark in marks.items() if mark in self._marks}
        if sum(sizes.values()) > self._limit:
            # Resident sizes count shared pages many times over; the exact figure is slower to get.
            sizes = {pid: _proportional(pid, size) for pid, size in sizes.items()}
        used = sum(sizes.values())
        if used > self._limit:
            commands: dict[int, int] = {}
            for pid, size in sizes.items():
                commands[marks[pid]] = commands.get(marks[pid], 0) + size
            self._end_tree(max(commands, key=commands.__getitem__) - self._marks.start, "memory")
        self.schedule(used)


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _resident(pid: int) -> int:
    fields = processes.read_proc(pid, "statm").split()
    return int(fields[1]) * resource.getpagesize() if fields else 0


def _proportional(pid: int, resident: int) -> int:
    lines = processes.read_proc(pid, "smaps_rollup").splitlines()
    sizes = [int(line.split()[1]) << 10 for line in lines if line.startswith((b"Pss_Anon", b"Pss_Shmem"))]
    return sum(sizes) if sizes else min(resident, _resident(pid))

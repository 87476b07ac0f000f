"""A helper that lists the processes which the box's commands have started, or signals one of them."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import json
import os
import time

from . import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PARENT, _FLAGS, _START = 1, 6, 19
_FORKED_WITHOUT_EXEC = 0x40
_KILL_TIMEOUT = 5.0


def main() -> None:
    """Read a request on stdin. It is empty, or has a `pid`, its `ticks`, and a `signal` or none to kill."""
    with open(0, "rb", closefd=False) as source:
        request = json.load(source)
    if not request:
        with open(1, "w", closefd=False) as sink:
            json.dump(_describe_all(), sink)
    elif _ticks(request["pid"]) == request["ticks"]:
        if request["signal"]:
            processes.signal(request["pid"], getattr(_signal, request["signal"], 0))
        else:
            _kill(request["pid"])


def _ticks(pid: int) -> int | None:
    """When a process started, which tells it from a later one with its pid."""
    fields = processes.stat_fields(pid)
    return int(fields[_START]) if fields else None


def _describe_all() -> list[dict[str, Any]]:
    me, guest = os.getpid(), os.getppid()
    first = processes.mark_of(me) // processes.MARKS_PER_BOX * processes.MARKS_PER_BOX
    marks, own_arguments = range(first, first + processes.MARKS_PER_BOX), processes.read_proc(me, "cmdline")
    now, found = _ticks(me) or 0, []
    for pid in sorted(processes.find(marks, root=guest)):
        fields, arguments = processes.stat_fields(pid), processes.read_proc(pid, "cmdline")
        if not fields or pid == guest:
            continue
        # The guest's forks are sandlot's own. gVisor reports no flags.
        flags = int(fields[_FLAGS])
        if arguments == own_arguments and (flags & _FORKED_WITHOUT_EXEC or not flags):
            continue
        mark, words = processes.mark_of(pid), arguments.rstrip(b"\0") or processes.read_proc(pid, "comm")
        found.append(
            {
                "pid": pid,
                "parent": 0 if int(fields[_PARENT]) == guest else int(fields[_PARENT]),
                "channel": mark - first if mark in marks else 0,
                "ticks": int(fields[_START]),
                "age": (now - int(fields[_START])) / os.sysconf("SC_CLK_TCK"),
                "argv": words.decode(errors="replace").strip().split("\0"),
            }
        )
    return found


def _kill(pid: int) -> None:
    killed = {each: _ticks(each) for each in processes.kill(range(0), root=pid)}
    deadline = time.monotonic() + _KILL_TIMEOUT
    while any(_ticks(each) == ticks and _is_alive(each) for each, ticks in killed.items()):
        if time.monotonic() > deadline:
            raise TimeoutError("it is still running")
        time.sleep(0.005)


def _is_alive(pid: int) -> bool:
    return processes.stat_fields(pid)[:1] not in ([], [b"Z"], [b"X"])

"""Finding and ending everything that a command started.

A process group misses `setsid`, an environment variable misses `env -i`, and a subreaper for each
command costs a millisecond. So a command is marked with a number in its soft RLIMIT_LOCKS, which
Linux has ignored since 2.4 and every descendant inherits.
"""

from __future__ import annotations

import os
import resource

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    T = TypeVar("T")

_RLIMIT_LOCKS = 10
_SIGINT, SIGKILL, SIGSTOP = 2, 9, 19
# Marks are a box's base plus a channel number.
MARKS_PER_BOX = 1 << 32


def _unused_limit() -> int:
    try:
        resource.setrlimit(_RLIMIT_LOCKS, resource.getrlimit(_RLIMIT_LOCKS))
    except (OSError, ValueError):
        # gVisor won't have that one set. It ignores this one, as Linux does.
        return resource.RLIMIT_RSS
    return _RLIMIT_LOCKS


MARK = _unused_limit()
_MARK_NAME = b"Max file locks" if MARK == _RLIMIT_LOCKS else b"Max resident set"


def mark_of(pid: int) -> int:
    try:
        return resource.prlimit(pid, MARK)[0]
    except PermissionError:
        # It has become another user. Only PID 1 or root could have started such a process, and can end it.
        is_ours = os.getpid() == 1 or not os.geteuid()
        soft = read_proc(pid, "limits").partition(_MARK_NAME)[2].split() if is_ours else []
        return int(soft[0]) if soft and soft[0].isdigit() else -1
    except OSError:
        return -1


def read_proc(pid: int, name: str) -> bytes:
    """A small file about a process, or nothing if the process has gone."""

    def read() -> bytes:
        fd = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:
            return os.read(fd, 4096)
        finally:
            os.close(fd)

    return _look(pid, read, b"")


def _look(pid: int, look: Callable[[], T], default: T) -> T:
    """Look into a process, which may be another user's. Returns `default` if that fails."""
    try:
        try:
            return look()
        except PermissionError:
            from .peek import as_owner

            return as_owner(pid, look)
    except OSError:
        return default


def stat_fields(pid: int) -> list[bytes]:
    """The fields of `/proc/PID/stat` from the state on, or none if the process has gone."""
    return read_proc(pid, "stat").rpartition(b")")[2].split()


def signal(pid: int, number: int) -> None:
    try:
        os.kill(pid, number)
    except OSError:
        pass


def all_pids() -> list[int]:
    me = os.getpid()
    return [pid for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()) if pid != me]


def find(marks: range, *, session: int = 0, root: int = 0, stop: bool = False) -> set[int]:
    """The live processes that carry one of `marks`, are in `session` or are `root`, and their descendants."""
    found = set()
    children: dict[int, list[int]] = {}
    for pid in all_pids():
        marked = mark_of(pid) in marks
        if marked and stop:
            # At once, so that a fork bomb loses ground while the scan goes on.
            signal(pid, SIGSTOP)
        fields = stat_fields(pid)
        # A zombie whose other threads still run is alive.
        if not fields or (fields[0] in b"ZX" and fields[17] in b"01"):
            continue
        if marked or pid == root or (session and int(fields[3]) == session):
            found.add(pid)
        children.setdefault(int(fields[1]), []).append(pid)
    parents = list(found)
    while parents:
        descendants = children.pop(parents.pop(), [])
        found.update(descendants)
        parents += descendants
    return found


def has_filter(marks: range, own_input: str) -> bool:
    """Whether a process such as the `sort` of `exec > >(sort)` is left, which will end by itself.

    It reads a pipe that nothing writes to any more, and that is not `own_input`, the command's stdin.
    Or it has closed its stdin and still writes to a pipe, as `wc` and `tac` do last of all.
    What a shell started with `&` doesn't count. It can be told by the SIGINT that it ignores.
    """
    read, written = set(), {own_input}
    for pid in find(marks):
        ignored = read_proc(pid, "status").partition(b"SigIgn:")[2].split()
        in_background = bool(ignored) and int(ignored[0], 16) & 1 << (_SIGINT - 1)
        source, sinks = _streams(pid)
        if not in_background:
            if not source and any(sink.startswith("pipe:") for sink in sinks):
                return True
            read.add(source)
        written.update(sinks)
    return any(target.startswith("pipe:") for target in read - written)


def _streams(pid: int) -> tuple[str, list[str]]:
    """What a process has as its stdin, and what else it has open for writing."""

    def look() -> tuple[str, list[str]]:
        source, sinks = "", []
        for name in os.listdir(f"/proc/{pid}/fd"):
            path = f"/proc/{pid}/fd/{name}"
            try:
                if name == "0":
                    source = os.readlink(path)
                elif os.lstat(path).st_mode & 0o200:
                    sinks.append(os.readlink(path))
            except FileNotFoundError:
                continue
        return source, sinks

    nothing: tuple[str, list[str]] = ("", [])
    return _look(pid, look, nothing)


def kill(marks: range, *, session: int = 0, root: int = 0) -> set[int]:
    """Kill a tree, and return who was in it.

    It is stopped first: a dying parent would orphan a child that has dropped its mark.
    """
    if session:
        signal(-session, SIGSTOP)
    stopped: set[int] = set()
    for _ in range(20):
        fresh = find(marks, session=session, root=root, stop=True) - stopped
        if not fresh:
            break
        for pid in fresh:
            signal(pid, SIGSTOP)
        stopped |= fresh
    for pid in stopped:
        signal(pid, SIGKILL)
    return stopped

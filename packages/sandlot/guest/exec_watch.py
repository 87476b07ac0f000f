"""The `watch` operation: report every program that is started in the box, before it runs.

Each `execve` is held until the guest has noted it, so it does not matter what a program's environment is or
how soon it ends. While the host has no room for more reports, programs wait.
"""

from __future__ import annotations

import _struct
import os

from . import peek, processes, wire
from .children import Children
from .held_call import AT_FDCWD, PATH_MAX, Call
from .link import GuestChannel, Message, RequestRefused
from .spawning import Actions, exec_in_fork

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MAX_WORDS, _MAX_BYTES = 99, 4000


class ExecWatch(GuestChannel):
    """Has each `execve` held, and sends the host a report of it."""

    def __init__(self, children: Children, number: int) -> None:
        self._held = children.held
        why_not = self._held.hold_programs(self._on_call)
        if why_not:
            raise RequestRefused("unsupported", detail=why_not)
        super().__init__(children.link, number)
        self._expected: dict[int, Message] = {}
        children.spawn = self._spawn
        self.link.send(wire.frame(wire.CONTROL, number, b"{}"))

    def on_credit(self) -> None:
        self._held.resume()

    def on_cancel(self) -> None:
        """Do nothing: a filter can't be removed, and no program could start without its listener."""

    def _spawn(
        self, path: str, argv: list[Any], env: dict[str, str], actions: Actions, meant: list[Any]
    ) -> int:
        """Start a program, to be reported with the arguments `meant`.

        It forks, since `posix_spawn` would wait for `execve`, which waits for the guest.
        """
        os.stat(path)
        ready, write_end = os.pipe()
        try:
            try:
                pid = os.fork() or exec_in_fork(path, argv, env, actions)
            finally:
                os.close(write_end)
            # Until then it has no session, and a signal for it would be lost.
            os.read(ready, 1)
        finally:
            os.close(ready)
        # A fork of the guest is as unreadable as the guest.
        words = [os.fsencode(word[: _MAX_BYTES + 1]) for word in meant[: _MAX_WORDS + 1]]
        self._expected[pid] = {"program": path, "cwd": _proc_link("self", "cwd"), **_truncate(words)}
        return pid

    def _on_call(self, call: Call) -> None:
        pid = call.pid
        report = self._expected.get(pid) or _inspect(call)
        fields = processes.stat_fields(pid)
        if not call.answer():
            return
        self._expected.pop(pid, None)
        if report is not None:
            self.send(wire.dumps({**report, "pid": pid, "parent": int(fields[1]) if fields else None}))
        if self.credit <= 0:
            self._held.suspend()


def _inspect(call: Call) -> Message | None:
    """Read a call's program and arguments. None if there is no such file, as in a PATH search."""
    try:
        return peek.as_owner(call.pid, lambda: _read_call(call))
    except (OSError, OverflowError):
        # It has made itself unreadable, which is worth knowing too.
        return {}


def _read_call(call: Call) -> Message | None:
    pid = call.pid
    folder, name, argv = call.arguments[:3] if call.name == "execveat" else (AT_FDCWD, *call.arguments[:2])
    folder &= 0xFFFFFFFF
    memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        path = os.fsdecode(peek.string(memory, name, PATH_MAX))
        start = "cwd" if folder == AT_FDCWD else f"fd/{folder}"
        # These name other things for the guest than for the caller.
        per_process = not path or path.startswith(("/proc/", "/dev/"))
        if not per_process and _is_missing(f"/proc/{pid}/{'root' if path[0] == '/' else start}/{path}"):
            return None
        words = _words(memory, argv)
    finally:
        os.close(memory)
    if start != "cwd" and not path.startswith("/"):
        path = f"{_proc_link(pid, start)}/{path}".rstrip("/")
    return {"program": path, "cwd": _proc_link(pid, "cwd"), **_truncate(words)}


def _is_missing(path: str) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        # The caller may be let in by a group that the guest lacks.
        return not isinstance(error, PermissionError)
    return False


def _proc_link(pid: int | str, name: str) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/{name}")
    except OSError:
        return None


def _words(memory: int, address: int) -> list[bytes]:
    table = os.pread(memory, 8 * (_MAX_WORDS + 1), address) if address else b""
    words: list[bytes] = []
    size = 0
    for (pointer,) in _struct.iter_unpack("=Q", table[: len(table) // 8 * 8]):
        if not pointer or size > _MAX_BYTES:
            break
        words.append(peek.string(memory, pointer, _MAX_BYTES + 1))
        size += len(words[-1])
    return words


def _truncate(words: list[bytes]) -> Message:
    argv: list[str] = []
    room = _MAX_BYTES
    for word in words[:_MAX_WORDS]:
        argv.append(os.fsdecode(word[:room]))
        room -= len(word)
        if room < 0:
            break
    return {"argv": argv, "cut": room < 0 or len(argv) < len(words)}

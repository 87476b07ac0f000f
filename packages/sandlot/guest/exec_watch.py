"""The `watch` operation: report every program that is started in the box, before it runs.

A seccomp filter holds each `execve` until the guest has noted it. Every process inherits the filter and
none can shed it, so it does not matter how a program is linked, what its environment is or how soon it
ends. While the host has no room for more reports, programs wait.
"""

from __future__ import annotations

import _ctypes
import _struct
import fcntl
import os
import select
import sys

from . import processes, wire
from .children import Children
from .link import GuestChannel, Message, RequestRefused
from .spawning import Actions, exec_in_fork

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The audit architecture, and the numbers of seccomp, execve and execveat.
_MACHINES = {"x86_64": (0xC000003E, 317, 59, 322), "aarch64": (0xC00000B7, 277, 221, 281)}
_LOAD, _IF_EQUAL, _RETURN, _ALLOW, _NOTIFY = 0x20, 0x15, 0x06, 0x7FFF0000, 0x7FC00000
_PR_SET_NO_NEW_PRIVS, _SET_FILTER = 38, 1
# Without SPEC_ALLOW some kernels slow the whole process down. WAIT_KILLABLE_RECV is from Linux 5.19.
_SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE_RECV = 4, 8, 32
_RECEIVE, _ANSWER, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTICE = "=QI4xi12x6Q"
_AT_FDCWD = -100 & 0xFFFFFFFF
_PATH_MAX = 4096
_MAX_WORDS, _MAX_BYTES = 99, 4000


class ExecWatch(GuestChannel):
    """Installs the seccomp filter, and sends the host a report of each `execve`."""

    def __init__(self, children: Children, number: int) -> None:
        if os.uname().machine not in _MACHINES or sys.maxsize < 1 << 32:
            raise RequestRefused("unsupported", detail="it needs a 64-bit x86 or Arm system")
        self._architecture, self._seccomp, self._execve, self._execveat = _MACHINES[os.uname().machine]
        self._listener = self._install()
        super().__init__(children.link, number)
        self._ready = select.poll()
        self._ready.register(self._listener, select.POLLIN)
        self._expected: dict[int, Message] = {}
        children.spawn = self._spawn
        self.link.send(wire.frame(wire.CONTROL, number, b"{}"))
        self.on_credit()

    def on_credit(self) -> None:
        self.loop.watch(self._listener, self._on_notice)

    def on_cancel(self) -> None:
        """Do nothing: a filter can't be removed, and no program could start without its listener."""

    def _install(self) -> int:
        steps = [
            (_LOAD, 0, 0, 4),
            (_IF_EQUAL, 0, 3, self._architecture),
            (_LOAD, 0, 0, 0),
            (_IF_EQUAL, 2, 0, self._execve),
            (_IF_EQUAL, 1, 0, self._execveat),
            (_RETURN, 0, 0, _ALLOW),
            (_RETURN, 0, 0, _NOTIFY),
        ]
        c: Any = _ctypes
        libc = c.dlopen(None)
        code = b"".join(_struct.pack("=HBBI", *step) for step in steps)

        class Address(c._SimpleCData):  # type: ignore[misc]
            _type_ = "z"

        program = _struct.pack("=H6x", len(steps)) + bytes(Address(code))
        c.call_function(c.dlsym(libc, "prctl"), (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
        # Older kernels can hold a call, but not let it go on.
        if tuple(map(int, os.uname().release.replace("-", ".").split(".")[:2])) >= (5, 5):
            for more in (_WAIT_KILLABLE_RECV, 0):
                request = self._seccomp, _SET_FILTER, _SPEC_ALLOW | _NEW_LISTENER | more, program
                if (listener := c.call_function(c.dlsym(libc, "syscall"), request)) >= 0:
                    return int(listener)
        raise RequestRefused("unsupported", detail="the kernel gave it no seccomp listener")

    def _spawn(self, path: str, argv: list[Any], env: dict[str, str], actions: Actions) -> int:
        """Start a program by forking. `posix_spawn` would wait for `execve`, which waits for the guest."""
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
        words = [os.fsencode(word[: _MAX_BYTES + 1]) for word in argv[: _MAX_WORDS + 1]]
        self._expected[pid] = {"program": path, "cwd": _proc_link("self", "cwd"), **_truncate(words)}
        return pid

    def _on_notice(self) -> None:
        if self.credit <= 0:
            self.loop.unwatch(self._listener)
            return
        notice = bytearray(_struct.calcsize(_NOTICE))
        try:
            if not self._ready.poll(0):
                return
            fcntl.ioctl(self._listener, _RECEIVE, notice)
        except OSError:
            # The caller was killed or interrupted meanwhile.
            return
        token, pid, call, *arguments = _struct.unpack(_NOTICE, notice)
        report = self._expected.get(pid) or self._inspect(pid, call, arguments)
        fields = processes.stat_fields(pid)
        try:
            fcntl.ioctl(self._listener, _ANSWER, _struct.pack("=QqiI", token, 0, 0, _CONTINUE))
        except OSError:
            return
        self._expected.pop(pid, None)
        if report is not None:
            self.send(wire.dumps({**report, "pid": pid, "parent": int(fields[1]) if fields else None}))

    def _inspect(self, pid: int, call: int, arguments: list[int]) -> Message | None:
        """Read a call's program and arguments. None if there is no such file, as in a PATH search."""
        folder, name, argv = arguments[:3] if call == self._execveat else (_AT_FDCWD, *arguments[:2])
        folder &= 0xFFFFFFFF
        try:
            memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
            try:
                path = os.fsdecode(_string(memory, name, _PATH_MAX))
                start = "cwd" if folder == _AT_FDCWD else f"fd/{folder}"
                # These name other things for the guest than for the caller.
                per_process = not path or path.startswith(("/proc/", "/dev/"))
                if not per_process and not os.path.lexists(os.path.join(f"/proc/{pid}/{start}", path)):
                    return None
                words = _words(memory, argv)
            finally:
                os.close(memory)
        except (OSError, OverflowError):
            # It has made itself unreadable, which is worth knowing too.
            return {}
        if start != "cwd" and not path.startswith("/"):
            path = f"{_proc_link(pid, start)}/{path}".rstrip("/")
        return {"program": path, "cwd": _proc_link(pid, "cwd"), **_truncate(words)}


def _proc_link(pid: int | str, name: str) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/{name}")
    except OSError:
        return None


def _string(memory: int, address: int, limit: int) -> bytes:
    data = os.pread(memory, 256, address)
    if b"\0" not in data:
        data = os.pread(memory, limit, address)
    return data.partition(b"\0")[0]


def _words(memory: int, address: int) -> list[bytes]:
    table = os.pread(memory, 8 * (_MAX_WORDS + 1), address) if address else b""
    words: list[bytes] = []
    size = 0
    for (pointer,) in _struct.iter_unpack("=Q", table[: len(table) // 8 * 8]):
        if not pointer or size > _MAX_BYTES:
            break
        words.append(_string(memory, pointer, _MAX_BYTES + 1))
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

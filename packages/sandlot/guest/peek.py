"""Reaching another process's files in /proc, whichever of the box's users it belongs to.

The guest has no capability for that. It may look into a process only while it has that process's ids.
"""

from __future__ import annotations

import _ctypes
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    T = TypeVar("T")

_PR_SET_PDEATHSIG, _PR_GET_PDEATHSIG, _PR_SET_DUMPABLE = 1, 2, 4
_ARGUMENTS_END = 46
_c: Any = _ctypes
_libc = _c.dlopen(None)


def call(function: str, *arguments: int | bytes) -> int:
    """Call the C library without `ctypes`, which is slow to import. There is no errno, and no long result."""
    return int(_c.call_function(_c.dlsym(_libc, function), arguments))


def as_owner(pid: int, look: Callable[[], T]) -> T:
    """Call `look`. If it is denied, call it again with the file system ids of that process."""
    try:
        return look()
    except PermissionError:
        owner = os.stat(f"/proc/{pid}")
        if (owner.st_uid, owner.st_gid) == (os.geteuid(), os.getegid()):
            raise
    # A new object, which the kernel may write to.
    death_signal = bytes(bytearray(4))
    call("prctl", _PR_GET_PDEATHSIG, death_signal, 0, 0, 0)
    try:
        call("setfsgid", owner.st_gid)
        call("setfsuid", owner.st_uid)
        call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)
        return look()
    finally:
        call("setfsuid", os.geteuid())
        call("setfsgid", os.getegid())
        # The kernel resets both whenever an id changes.
        call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)
        call("prctl", _PR_SET_PDEATHSIG, int.from_bytes(death_signal, "little"), 0, 0, 0)


def open_in(pid: int, name: str, flags: int) -> int:
    """Open `/proc/PID/NAME`."""
    return as_owner(pid, lambda: os.open(f"/proc/{pid}/{name}", flags))


def overwrite_arguments_end(pid: int, data: bytes) -> None:
    """Change the last bytes of a process's arguments. Unless the last is NUL, only one word is listed."""
    status = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
    try:
        fields = os.read(status, 4096).rpartition(b")")[2].split()
    finally:
        os.close(status)
    memory = os.open(f"/proc/{pid}/mem", os.O_WRONLY)
    try:
        # gVisor gives 0.
        if len(fields) > _ARGUMENTS_END and int(fields[_ARGUMENTS_END]):
            os.pwrite(memory, data, int(fields[_ARGUMENTS_END]) - len(data))
    finally:
        os.close(memory)


def string(memory: int, address: int, limit: int) -> bytes:
    """Read a C string from an open `/proc/PID/mem`."""
    data = os.pread(memory, 256, address)
    if b"\0" not in data:
        data = os.pread(memory, limit, address)
    return data.partition(b"\0")[0]


def address_of(data: bytes) -> bytes:
    """A pointer to `data`, to put in a C structure."""

    class Address(_c._SimpleCData):  # type: ignore[misc]
        _type_ = "z"

    return bytes(Address(data))

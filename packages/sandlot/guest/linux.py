"""System calls that a Python lacks if it was built for old systems, as conda's is, and the guest's rename."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os

_MFD_CLOEXEC = 1
# The same on every architecture.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
NOT_HELD = 0x534E444C
"""As the folder of a `renameat`, which an absolute path ignores, this gets the call past `held_calls`."""


def rename(source: str | bytes, target: str | bytes) -> None:
    """Rename by absolute paths. The guest must use this, since with `os.rename` it would wait for itself."""
    os.rename(source, target, src_dir_fd=NOT_HELD, dst_dir_fd=NOT_HELD)


def memfd_create(name: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    return _call("memfd_create", name.encode(), _MFD_CLOEXEC)


def pidfd_open(pid: int) -> int:
    if hasattr(os, "pidfd_open"):
        return os.pidfd_open(pid)
    return _call("syscall", _PIDFD_OPEN, pid, 0)


def pidfd_send_signal(fd: int, number: int) -> None:
    if hasattr(_signal, "pidfd_send_signal"):
        _signal.pidfd_send_signal(fd, number)
    else:
        _call("syscall", _PIDFD_SEND_SIGNAL, fd, number, 0, 0)


def _call(function: str, *arguments: int | bytes) -> int:
    import ctypes

    # Variadic calls need whole words.
    words = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result = int(getattr(ctypes.CDLL(None, use_errno=True), function)(*words))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result

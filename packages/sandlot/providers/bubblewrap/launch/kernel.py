"""Calling the C library, for the system calls that Python lacks."""

from __future__ import annotations

import ctypes
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Plan = dict[str, Any]
    """A box, as `BubblewrapBox._plan` describes it."""

NEW_MOUNTS, NEW_USER, NEW_NETWORK = 0x20000, 0x10000000, 0x40000000

libc = ctypes.CDLL(None, use_errno=True)


def checked(what: str, function: Any, *arguments: object) -> int:
    """Call a function of `libc`. A failure raises OSError, with `what` as its file name."""
    # Variadic functions need their integers as longs.
    result = function(*(ctypes.c_long(value) if isinstance(value, int) else value for value in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), what)
    return int(result)


def write_setting(path: str, text: str) -> None:
    """Write to a file in /proc, in the single call that the kernel expects."""
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, text.encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(fd)


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return repr(error)

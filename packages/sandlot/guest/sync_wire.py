"""What both ends of a transfer share: its framing, and the stamps that identify a file's state.

A block is a length (4 bytes) and a body. A list is blocks of fields that each end in NUL, and then an
empty block. A stamp is a file's mode, size, mtime, ctime and inode. It is empty if there is no file,
and "!" and an errno's name if the file can't be reached.
"""

from __future__ import annotations

import errno
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from hashlib import _Hash

CHUNK = 1 << 20
MAX_BLOCK = 2 << 20
MAX_PATH = 4096
TEMP_PREFIX = b".sandlot-draft-"
FILE, FOLDER, LINK, KIND = 0o100000, 0o040000, 0o120000, 0o170000
# A file that turns out to be a FIFO must not hold up its reader.
READING = os.O_RDONLY | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
CREATING = os.O_WRONLY | os.O_CREAT | os.O_EXCL

_FIELDS_IN_A_BLOCK = 400
_SECOND = 10**9
# The clock that Linux stamps files with. It moves in ticks of up to 10 ms.
_COARSE_CLOCK = 5
# Linux's numbers. A process ignores SIGURG unless it asks for it.
_F_SETSIG, _F_SETLEASE, _F_RDLCK, _F_UNLCK, _SIGURG = 10, 1024, 0, 2, 23
# After this long, Linux has written a mapped page back, and the next write to it moves the ctime again.
_WRITEBACK = 120 * _SECOND


def stamp(status: os.stat_result) -> bytes:
    fields = status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
    return b"%d %d %d %d %d" % fields


def stamp_of_open(fd: int, status: os.stat_result) -> bytes:
    """A file's stamp, made unlike any later one if the content can change while the status does not.

    That is so while a program has it open for writing, since writes through a memory map move no time.
    """
    if time.time_ns() - status.st_ctime_ns > _WRITEBACK or not has_writer(fd):
        return stamp(status)
    mode, size, mtime, rest = stamp(status).split(b" ", 3)
    return b"%s %s %s -%s" % (mode, size, mtime, rest)


def same_status(one: bytes, other: bytes) -> bool:
    """Whether two stamps are of the same status, though one may be from `stamp_of_open`."""
    return one.replace(b" -", b" ") == other.replace(b" -", b" ")


def has_writer(fd: int) -> bool | None:
    """Whether any process has this file open for writing. None if the system won't say."""
    if sys.platform != "linux":
        return None
    import fcntl

    try:
        # A read lease is refused just then. While it is held, a new writer makes Linux send a signal.
        fcntl.fcntl(fd, _F_SETSIG, _SIGURG)
        fcntl.fcntl(fd, _F_SETLEASE, _F_RDLCK)
        fcntl.fcntl(fd, _F_SETLEASE, _F_UNLCK)
    except OSError as error:
        return True if error.errno == errno.EAGAIN else None
    return False


def wait_for_ctime(ctime: int) -> None:
    """Wait until a write would give a file a later ctime than this, so that its stamp can be trusted."""
    coarseness = 0 if ctime % _SECOND else 2 * _SECOND
    while 0 <= ctime + coarseness - _file_clock() <= coarseness + _SECOND // 20:
        time.sleep(0.001)


def _file_clock() -> int:
    return time.clock_gettime_ns(_COARSE_CLOCK) if sys.platform == "linux" else time.time_ns() - 20_000_000


def hasher(size: int) -> _Hash:
    """Start a digest. It is git's blob id, which a binary patch must give."""
    import hashlib

    return hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)


def digest(data: bytes) -> bytes:
    state = hasher(len(data))
    state.update(data)
    return state.hexdigest().encode()


def digest_file(fd: int, size: int, check: Callable[[], None] = lambda: None) -> bytes:
    state = hasher(size)
    # Small enough to stay in the processor's cache between the read and the hash.
    while size > 0 and (chunk := os.read(fd, min(size, CHUNK // 4))):
        state.update(chunk)
        size -= len(chunk)
        check()
    return state.hexdigest().encode()


def temp_name() -> bytes:
    return TEMP_PREFIX + os.urandom(8).hex().encode()


def block(body: bytes) -> bytes:
    return len(body).to_bytes(4, "big") + body


def blocks(fields: list[bytes]) -> Iterator[bytes]:
    for start in range(0, len(fields), _FIELDS_IN_A_BLOCK):
        yield block(b"\0".join(fields[start : start + _FIELDS_IN_A_BLOCK]) + b"\0")
    yield block(b"")


def parents(path: bytes) -> Iterator[bytes]:
    """The folders above a relative path, nearest first."""
    while path := path.rpartition(b"/")[0]:
        yield path

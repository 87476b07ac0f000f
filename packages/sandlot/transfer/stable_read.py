"""Reading a file on the host that another program may be writing, without getting half of each version."""

import os
import time

from ..base.errors import Conflict
from ..guest import sync_wire as wire
from .report import some

_SECOND = 10**9
# How long a file must have been left alone to count as whole: if it is open for writing, or perhaps is.
_QUIET = {True: _SECOND, None: _SECOND // 10, False: 0}
_PATIENCE = 1.0


def read_whole(path: bytes, fd: int, status: os.stat_result) -> tuple[os.stat_result, bytes]:
    """A file's status and content at one moment. Raises `Conflict` if it is rewritten all the time."""
    deadline = time.monotonic() + _PATIENCE
    last, only_grew = None, True
    while True:
        wait_for_writer(fd, status)
        data = os.pread(fd, status.st_size, 0)
        while len(data) < status.st_size and (more := os.pread(fd, status.st_size - len(data), len(data))):
            data += more
        if wire.stamp(os.fstat(fd)) == wire.stamp(status):
            return status, data
        only_grew = only_grew and (last is None or (len(data) > len(last) and data.startswith(last)))
        if last is not None and time.monotonic() > deadline:
            if only_grew:
                # A log, of which any start is a version.
                return status, data
            raise unsteady(path)
        time.sleep(0.02)
        last, status = data, os.fstat(fd)


def wait_for_writer(fd: int, status: os.stat_result) -> None:
    """Return once any later write will change the file's status, or one has.

    A write moves a file's times when it begins, so a file with a steady status may yet be half written.
    """
    wire.settle(status.st_ctime_ns)
    while 0 <= (age := time.time_ns() - status.st_ctime_ns) < _SECOND and age < _QUIET[wire.has_writer(fd)]:
        if wire.stamp(os.fstat(fd)) != wire.stamp(status):
            return
        time.sleep(0.005)


def unsteady(path: bytes) -> Conflict:
    return Conflict(
        f"{some([path])} changed while it was being pushed. Stop what writes to it, and push again."
    )

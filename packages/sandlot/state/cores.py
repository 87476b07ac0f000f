"""Sharing out cores among a user's boxes, so that those of different processes don't crowd onto the same."""

import math
import os
import random
import struct
import sys

from ..base.loop import keep_private, release_private
from .home import state_folder

# With more boxes than this on each core, chance spreads them well enough.
_MAX_ROUNDS = 8
_LOCK = "hhqqi4x"


class CoreLease:
    """The cores that one box runs on, until `release` or this process's end.

    A box holds a lock on the first free bytes of a file, and byte N stands for core N, round and round.

    Args:
        cpus: The box's limit, or None.
        total: How many cores there are.
    """

    def __init__(self, cpus: float | None, total: int) -> None:
        self.count = min(total, math.ceil(cpus or total))
        self.cores: list[int] = []
        """Places in the sorted list of cores. Empty if the box gets all."""
        self._fd = -1
        if self.count < total:
            first = self._lock(total)
            self.cores = [(first + step) % total for step in range(self.count)]

    def release(self) -> None:
        if self._fd >= 0:
            os.close(release_private(self._fd))
            self._fd = -1

    def _lock(self, total: int) -> int:
        if sys.platform == "linux":
            import fcntl

            try:
                self._fd = keep_private(
                    os.open(state_folder("locks") / "cores", os.O_RDWR | os.O_CREAT, 0o600)
                )
                start = 0
                while start < total * _MAX_ROUNDS:
                    wanted = struct.pack(_LOCK, fcntl.F_WRLCK, os.SEEK_SET, start, self.count, 0)
                    try:
                        fcntl.fcntl(self._fd, fcntl.F_OFD_SETLK, wanted)
                    except BlockingIOError:
                        other = struct.unpack(_LOCK, fcntl.fcntl(self._fd, fcntl.F_OFD_GETLK, wanted))
                        start = start if other[0] == fcntl.F_UNLCK else max(start + 1, other[2] + other[3])
                    else:
                        # Each user has a file, and they should not all begin at the first core.
                        return start + os.fstat(self._fd).st_ino
            except (OSError, AttributeError):
                # The file system or this build of Python has no such locks.
                pass
            self.release()
        return random.randrange(total)

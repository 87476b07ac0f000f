"""A temporary file for what a build moves between boxes, which can't fill the host's disk."""

import io
import os
import shutil
from pathlib import Path
from typing import Any

from ..base.errors import SandlotError, TooLarge
from ..base.sizes import GIB, MIB, format_size

DEFAULT_LIMIT = 10 * GIB
_SPARE_DISK = 256 * MIB
_CHECK_INTERVAL = 32 * MIB


class Spool(io.FileIO):
    """A new file in `folder` that takes at most `limit` bytes. Writing to it blocks."""

    def __init__(self, folder: Path, limit: float) -> None:
        self.path = folder / f"{os.urandom(6).hex()}.tar"
        super().__init__(self.path, "x")
        self._limit = limit
        self._size = 0
        self._next_check = 0

    def write(self, data: Any, /) -> int:
        self._size += len(data)
        if self._size > self._limit:
            raise TooLarge(
                f"The files are over the box's disk limit, {format_size(self._limit)}. Raise disk."
            )
        if self._size >= self._next_check:
            self._next_check = self._size + _CHECK_INTERVAL
            if shutil.disk_usage(self.path).free < _SPARE_DISK:
                raise SandlotError("There is no room for the build. Free some space, as with `sandlot gc`.")
        rest = memoryview(data)
        while rest:
            rest = rest[super().write(rest) :]
        return len(data)

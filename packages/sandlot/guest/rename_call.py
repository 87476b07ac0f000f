"""Reading a held rename, and what both steps of `renames` need to know about it."""

from __future__ import annotations

import errno
import os
import stat

from . import peek
from .held_call import AT_FDCWD, PATH_MAX, Call

EXCHANGE = 2


class Rename:
    """A held call's arguments: for its source and its target, a path and the folder that it starts from."""

    def __init__(self, call: Call, announced: tuple[str, str] | None) -> None:
        given = call.arguments
        if call.name == "rename":
            given = [AT_FDCWD, given[0], AT_FDCWD, given[1]]
        self.pid = call.pid
        self.flags = given[4] & 0xFFFFFFFF if call.name == "renameat2" else 0
        self._given = given
        self._announced = announced
        self._opened: list[int] = []

    def __enter__(self) -> Rename:
        return self

    def __exit__(self, *_: object) -> None:
        for fd in self._opened:
            os.close(fd)

    def side(self, index: int) -> tuple[int | None, bytes]:
        """The source (0) or the target (1), as a descriptor and a path from there."""
        if self._announced:
            return None, os.fsencode(self._announced[index])
        return peek.as_owner(self.pid, lambda: self._read(*self._given[2 * index : 2 * index + 2]))

    def _read(self, folder: int, address: int) -> tuple[int, bytes]:
        self._opened.append(os.open(f"/proc/{self.pid}/mem", os.O_RDONLY))
        path = peek.string(self._opened[-1], address, PATH_MAX)
        folder &= 0xFFFFFFFF
        start = "root" if path.startswith(b"/") else "cwd" if folder == AT_FDCWD else f"fd/{folder}"
        self._opened.append(os.open(f"/proc/{self.pid}/{start}", os.O_PATH))
        return self._opened[-1], path.strip(b"/")


def may_be_lower(status: os.stat_result, started: int) -> bool:
    """Whether it is a folder that the box may not have made since `started`.

    An overlay gives a folder that it merges one link, and a folder that is only below can't have changed.
    """
    return stat.S_ISDIR(status.st_mode) and (status.st_nlink == 1 or status.st_ctime_ns <= started)


def reported(error: OSError) -> int:
    """The errno to fail the call with. With 0 it gets the kernel's, at which `mv` tries to copy instead."""
    return error.errno if error.errno in (errno.ENOSPC, errno.EDQUOT) else 0

"""Holding on to a folder, so that a user who puts a symlink on its path can't send root's work elsewhere."""

from __future__ import annotations

import errno
import os


class Pinned:
    """A block that gets a path to a folder, which stays that folder whatever is renamed.

    Raises `NotADirectoryError` if there is a symlink on the way. With `inside`, which is such a path, `path`
    is a name in that folder.
    """

    def __init__(self, path: bytes, *, inside: bytes | None = None) -> None:
        self._path = path
        self._inside = inside

    def __enter__(self) -> bytes:
        path = os.path.join(self._inside or b"", self._path)
        self._fd = os.open(path, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
        link = b"/proc/self/fd/%d" % self._fd
        try:
            if self._inside is None and os.readlink(link) != path:
                raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        except OSError:
            os.close(self._fd)
            raise
        return link + b"/"

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)

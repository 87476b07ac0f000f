"""Reading stamps from a pushed folder and writing to it, without following its symlinks."""

from __future__ import annotations

import errno
import os

from . import sync_wire as wire
from .link import write_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def error_stamp(error: OSError) -> bytes:
    return b"!" + errno.errorcode.get(error.errno or 0, "EIO").encode()


def stamp_at(path: bytes, real: dict[bytes, bool], system: Any) -> bytes:
    """A path's stamp, which is empty behind a symlink. `real` caches which folders are not symlinks."""
    folder = path.rpartition(b"/")[0]
    try:
        if folder not in real:
            above = reversed(list(wire.parents(path)))
            real[folder] = all(system.lstat(parent).st_mode & wire.KIND == wire.FOLDER for parent in above)
        return wire.stamp(system.lstat(path)) if real[folder] else b""
    except (FileNotFoundError, NotADirectoryError):
        return b""
    except OSError as error:
        return error_stamp(error)


class SyncWriter:
    """Carries out a push's records. A mode of 0 means that the path is to be deleted."""

    def __init__(self, read: Callable[[int], bytes], system: Any = os) -> None:
        self._system = system
        self._read = read
        self._unread = 0
        self._latest = 1
        self._folders: list[tuple[bytes, int, int]] = []
        self._failed: set[bytes] = set()

    def write(self, path: bytes, mode: int, size: int, mtime: int, expected: bytes) -> bytes:
        """Carry out one record, if the path still has the `expected` stamp. Returns its new stamp."""
        self._unread = size
        try:
            if self._failed and not self._failed.isdisjoint(wire.parents(path)):
                raise OSError(errno.ENOTDIR, "")
            if not mode:
                _delete(path, expected, self._system)
                return b""
            if mode & wire.KIND == wire.FOLDER:
                if not expected:
                    self._system.mkdir(path, 0o700)
                self._folders.append((path, mode, mtime))
                return b"%d 0 0 0 0" % mode
            status = self._install(path, mode, mtime, expected)
        except OSError as error:
            self._failed.add(path)
            while self._unread:
                self._read_chunk()
            return error_stamp(error)
        self._latest = max(self._latest, status.st_ctime_ns)
        return wire.stamp(status)

    def finish(self) -> None:
        for path, mode, mtime in reversed(self._folders):
            try:
                # Its owner must be able to write to it, or the next push could not.
                self._system.chmod(path, mode & 0o777 | 0o700)
                self._system.utime(path, ns=(mtime, mtime))
            except OSError:
                # It is a mount, or another user's. What it holds has been reported on.
                pass
        self._wait_for_ctime(self._latest)

    def _wait_for_ctime(self, ctime: int) -> None:
        wire.wait_for_ctime(ctime)

    def _install(self, path: bytes, mode: int, mtime: int, expected: bytes) -> os.stat_result:
        if not expected and self._unread <= wire.CHUNK:
            # Nothing is at stake, and a rename would add half to the cost of a small file.
            return self._create(path, mode, mtime)
        temp = self._system.path.join(self._system.path.dirname(path), wire.temp_name())
        self._create(temp, mode, mtime)
        try:
            _expect(path, expected, self._system)
            self._system.rename(temp, path)
        except OSError:
            self._system.unlink(temp)
            raise
        status: os.stat_result = self._system.lstat(path)
        return status

    def _create(self, path: bytes, mode: int, mtime: int) -> os.stat_result:
        chunk = self._read_chunk()
        if mode & wire.KIND == wire.LINK:
            os.symlink(chunk, path)
            os.utime(path, ns=(mtime, mtime), follow_symlinks=False)
            return os.lstat(path)
        fd = os.open(path, wire.CREATING, mode & 0o777)
        try:
            write_all(fd, chunk)
            while self._unread:
                write_all(fd, self._read_chunk())
            os.utime(fd, ns=(mtime, mtime))
            return os.fstat(fd)
        except BaseException:
            os.unlink(path)
            raise
        finally:
            os.close(fd)

    def _read_chunk(self) -> bytes:
        size = min(self._unread, wire.CHUNK // 4)
        self._unread -= size
        return self._read(size)


def _expect(path: bytes, expected: bytes, system: Any) -> None:
    if not wire.same_status(stamp_at(path, {}, system), expected):
        raise OSError(errno.EEXIST, "")


def _delete(path: bytes, expected: bytes, system: Any) -> None:
    if int(expected.split()[0]) & wire.KIND != wire.FOLDER:
        _expect(path, expected, system)
        system.unlink(path)
        return
    try:
        system.rmdir(path)
    except OSError as error:
        # What is left in it is ignored, and so not the push's to delete.
        if error.errno != errno.ENOTEMPTY:
            raise

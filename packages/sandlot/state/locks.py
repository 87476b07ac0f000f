"""Locks on the folders in SANDLOT_HOME, which the system drops when their holder dies, however it dies."""

import contextlib
import errno
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ..base.loop import keep_private, release_private
from .home import state_folder

try:
    import fcntl
except ImportError:
    _HAS_FLOCK = False
else:
    _HAS_FLOCK = True
_sqlite_locks: dict[int, Callable[[], None]] = {}


def take(folder: Path | str, *, shared: bool = False, wait: bool = False) -> int | None:
    """Lock a folder, and return a handle for `release`. None if it is missing, or held and not `wait`."""
    if sys.platform == "win32" or not _HAS_FLOCK:
        return _take_with_sqlite(Path(folder), shared=shared, wait=wait)
    try:
        # A folder that is waited for is sandlot's own, which the user may have linked elsewhere.
        fd = keep_private(os.open(folder, os.O_RDONLY | os.O_DIRECTORY | (0 if wait else os.O_NOFOLLOW)))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        raise
    held = False
    try:
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
            # Its last holder may have deleted it.
            held = os.path.samestat(os.fstat(fd), os.stat(folder))
    finally:
        if not held:
            release(fd)
    return fd if held else None


def make_and_take(folder: Path, *, shared: bool = False, wait: bool = False) -> int | None:
    """Make the folder if it is missing, and `take` it. Also None if its last holder is deleting it."""
    try:
        folder.mkdir(0o700)
    except FileExistsError:
        # `exist_ok` would raise if the folder is deleted at this point.
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISDIR(folder.lstat().st_mode):
                raise
    return take(folder, shared=shared, wait=wait)


def release(lock: int) -> None:
    if close := _sqlite_locks.pop(lock, None):
        close()
    os.close(release_private(lock))


def _take_with_sqlite(folder: Path, *, shared: bool, wait: bool) -> int | None:
    """Lock an empty SQLite file in the folder's place, since Windows has no folder locks or shared locks."""
    import sqlite3

    file = state_folder("locks") / f"{folder.parent.name}-{folder.name}"

    def close() -> None:
        connection.close()
        if not folder.exists():
            with contextlib.suppress(OSError):
                file.unlink()

    while folder.is_dir():
        try:
            connection = sqlite3.connect(file, timeout=0, isolation_level=None, check_same_thread=False)
        except sqlite3.Error as error:
            raise OSError(errno.EIO, str(error), str(file)) from None
        try:
            connection.execute("PRAGMA journal_mode = OFF")
            connection.execute("BEGIN" if shared else "BEGIN EXCLUSIVE")
            connection.execute("SELECT * FROM sqlite_master").fetchall()
        except sqlite3.Error as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                close()
                raise OSError(errno.EIO, str(error), str(file)) from None
        else:
            if folder.is_dir():
                lock = os.open(os.devnull, os.O_RDONLY)
                _sqlite_locks[lock] = close
                return lock
        close()
        if not wait:
            break
        time.sleep(0.01)
    return None


def is_locked(path: Path) -> bool:
    """Whether a live process holds this folder."""
    if (fd := take(path, shared=True)) is None:
        return path.is_dir()
    release(fd)
    return False


@contextlib.contextmanager
def locked(name: str, *, shared: bool = False) -> Iterator[Path]:
    """Lock a state folder for a short block that other threads and processes must not see half done."""
    fd = None
    while fd is None:
        path = state_folder(name)
        fd = take(path, shared=shared, wait=True)
    try:
        yield path
    finally:
        release(fd)

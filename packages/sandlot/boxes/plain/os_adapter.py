"""The part of `os` that the guest's file code uses, on a `Disk`, for one operation in a thread of its own.

Symlinks and `..` are resolved here, so that errors are Linux's whatever the provider's are.
"""

import asyncio
import contextlib
import errno
import io
import posixpath
import stat
from collections.abc import Callable, Coroutine, Iterator
from types import SimpleNamespace
from typing import Any, AnyStr, Generic, NamedTuple, TypeVar

from ...base.loop import run_in_own_thread, wait_or_stop
from ...guest.files import require_regular
from .disk import Disk, Entry

T = TypeVar("T")

PIECE = 1 << 20
_MAX_SYMLINKS = 40
_MAX_NAME = 255


class Cancelled(BaseException):
    """Unwinds an operation's thread."""


class Status(NamedTuple):
    """The part of `os.stat_result` that the guest's code reads."""

    st_mode: int
    st_size: int
    st_mtime: float
    st_mtime_ns: int
    st_ctime_ns: int
    st_ino: int


def as_text(path: str | bytes) -> str:
    return path if isinstance(path, str) else path.decode(errors="surrogateescape")


def as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _same_type_as(model: AnyStr, text: str) -> AnyStr:
    return text if isinstance(model, str) else as_bytes(text)


class DiskOs:
    """Stands in for the `os` module. Make it on the I/O thread, and use it only inside `run`."""

    def __init__(self, disk: Disk, cwd: str) -> None:
        self.disk = disk
        self.check: Callable[[], None] = lambda: None
        """Called at each `checkpoint`. It may raise."""
        self.path = SimpleNamespace(
            **{name: getattr(posixpath, name) for name in ("join", "split", "dirname", "basename")},
            realpath=lambda path: _same_type_as(path, self.resolve(path)[0]),
            lexists=self._lexists,
        )
        self.cache_listings = False
        """Answer look-ups from the last listing. That is only right for an operation that writes nothing."""
        self._listed: dict[str, Entry] = {}
        self._cancelled = False
        self._cwd = cwd
        self._loop = asyncio.get_running_loop()
        self._folders: set[str] = set()

    async def run(self, work: Callable[[], T]) -> T:
        """Run `work` in a thread of its own. If cancelled, wait for it to clean up."""
        return await wait_or_stop(run_in_own_thread(work, "sandlot-files"), self.cancel)

    def cancel(self) -> None:
        self._cancelled = True

    def checkpoint(self) -> None:
        """Raise if the operation should stop. Steps that clean up don't call this."""
        if self._cancelled:
            raise Cancelled
        self.check()

    def wait(self, call: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(call, self._loop).result()

    def resolve(self, path: str | bytes, *, follow: bool = True) -> tuple[str, Entry | None]:
        """Return the real path, and what is there. Only its last name may be missing."""
        names = posixpath.join(self._cwd, as_text(path)).split("/")
        pending, here, links = [name for name in reversed(names) if name not in ("", ".")], "/", 0
        while pending:
            name = pending.pop()
            if name == "..":
                here = posixpath.dirname(here)
                continue
            if len(as_bytes(name)) > _MAX_NAME:
                raise OSError(errno.ENAMETOOLONG, "")
            there = posixpath.join(here, name)
            if pending and there in self._folders:
                here = there
                continue
            entry = self._listed.get(there) or self.wait(self.disk.look(there))
            if entry and stat.S_ISLNK(entry.mode) and (pending or follow):
                links += 1
                if links > _MAX_SYMLINKS:
                    raise OSError(errno.ELOOP, "")
                target = self.wait(self.disk.read_link(there))
                here = "/" if target.startswith("/") else here
                pending += [name for name in reversed(target.split("/")) if name not in ("", ".")]
            elif not pending:
                return there, entry
            elif entry and stat.S_ISDIR(entry.mode):
                here = there
                self._folders.add(here)
            else:
                raise OSError(errno.ENOTDIR if entry else errno.ENOENT, "")
        return here, self.wait(self.disk.look(here))

    def require_existing(self, path: str | bytes, *, follow: bool = True) -> tuple[str, Entry]:
        real, entry = self.resolve(path, follow=follow)
        if entry is None:
            raise OSError(errno.ENOENT, "")
        return real, entry

    def require_missing(self, path: str | bytes) -> str:
        real, entry = self.resolve(path, follow=False)
        if entry is not None:
            raise OSError(errno.EEXIST, "")
        return real

    def status(self, real: str, entry: Entry) -> Any:
        changed = entry.changed or 0
        return Status(entry.mode, entry.size, entry.modified / 1e9, entry.modified, changed, entry.inode)

    def open(self, path: str | bytes) -> tuple[io.BufferedReader, int]:
        """Open a regular file. Returns it and its size."""
        real, entry = self.require_existing(path)
        require_regular(DiskOs.status(self, real, entry))
        return self.reader(real), entry.size

    def reader(self, real: str) -> io.BufferedReader:
        return io.BufferedReader(_DiskReader(self, real), PIECE // 4)

    def stat(self, path: str | bytes) -> Any:
        return self.status(*self.require_existing(path))

    def lstat(self, path: str | bytes) -> Any:
        return self.status(*self.require_existing(path, follow=False))

    def readlink(self, path: AnyStr) -> AnyStr:
        real, entry = self.require_existing(path, follow=False)
        if not stat.S_ISLNK(entry.mode):
            raise OSError(errno.EINVAL, "")
        return _same_type_as(path, self.wait(self.disk.read_link(real)))

    def scandir(self, path: AnyStr) -> "_ScandirResult":
        self.checkpoint()
        real = self._folder(path)
        found = self.wait(self.disk.entries(real))
        if self.cache_listings:
            self._listed = {posixpath.join(real, name): entry for name, entry in found.items()}
        return _ScandirResult(_DirEntry(self, path, real, name, entry) for name, entry in found.items())

    def chdir(self, path: str | bytes) -> None:
        self._cwd = self._folder(path)

    def getcwdb(self) -> bytes:
        return as_bytes(self._cwd)

    def umask(self, mask: int) -> None:
        pass

    def mkdir(self, path: str | bytes, mode: int = 0) -> None:
        self.wait(self.disk.make_folder(self.require_missing(path)))

    def makedirs(self, path: str | bytes, exist_ok: bool = True) -> None:
        try:
            entry = self.resolve(path)[1]
        except OSError as error:
            if self._lexists(path):
                raise OSError(errno.EEXIST, "") from None
            if error.errno != errno.ENOENT:
                raise
            entry = None
            with contextlib.suppress(FileExistsError):
                self.makedirs(posixpath.dirname(as_text(path).rstrip("/")))
        if entry is None:
            try:
                return self.mkdir(path)
            except OSError:
                # Another call may have made it meanwhile.
                if (entry := self.resolve(path)[1]) is None:
                    raise
        if not stat.S_ISDIR(entry.mode):
            raise OSError(errno.EEXIST, "")
        return None

    def symlink(self, target: str | bytes, path: str | bytes) -> None:
        self.wait(self.disk.link(self.require_missing(path), as_text(target)))

    def chmod(self, path: str | bytes, mode: int) -> None:
        self.wait(self.disk.change(self.require_existing(path)[0], permissions=mode))

    def utime(self, path: str | bytes, *, ns: tuple[int, int]) -> None:
        self.wait(self.disk.change(self.require_existing(path)[0], modified=ns[1]))

    def unlink(self, path: str | bytes) -> None:
        real, entry = self.require_existing(path, follow=False)
        if stat.S_ISDIR(entry.mode):
            raise OSError(errno.EISDIR, "")
        self.wait(self.disk.delete(real))

    def rmdir(self, path: str | bytes, *, recursive: bool = False) -> None:
        real = self._folder(path, follow=False)
        if real == "/":
            raise OSError(errno.EPERM if recursive else errno.EBUSY, "")
        if not recursive and self.wait(self.disk.entries(real)):
            raise OSError(errno.ENOTEMPTY, "")
        self._folders.clear()
        self.wait(self.disk.delete(real))

    def rename(self, path: str | bytes, target: str | bytes) -> None:
        source, moved = self.require_existing(path, follow=False)
        there, replaced = self.resolve(target, follow=False)
        if source == there:
            return
        if there.startswith(source.rstrip("/") + "/"):
            raise OSError(errno.EINVAL, "")
        if source.startswith(there.rstrip("/") + "/"):
            raise OSError(errno.ENOTEMPTY, "")
        if stat.S_ISDIR(moved.mode):
            self._folders.clear()
            if replaced:
                self.rmdir(there)
        elif replaced and stat.S_ISDIR(replaced.mode):
            raise OSError(errno.EISDIR, "")
        self.wait(self.disk.rename(source, there))

    def _folder(self, path: str | bytes, *, follow: bool = True) -> str:
        real, entry = self.require_existing(path, follow=follow)
        if not stat.S_ISDIR(entry.mode):
            raise OSError(errno.ENOTDIR, "")
        return real

    def _lexists(self, path: str | bytes) -> bool:
        try:
            return self.resolve(path, follow=False)[1] is not None
        except OSError:
            return False


class _DirEntry(Generic[AnyStr]):
    """As `os.DirEntry`, for callers that follow no symlinks."""

    def __init__(self, disk_os: DiskOs, folder: AnyStr, real: str, name: str, entry: Entry) -> None:
        self.name: AnyStr = _same_type_as(folder, name)
        self.path: AnyStr = posixpath.join(folder, self.name)
        self.stat = lambda **_: disk_os.status(posixpath.join(real, name), entry)
        self.is_dir = lambda **_: stat.S_ISDIR(entry.mode)
        self.is_file = lambda **_: stat.S_ISREG(entry.mode)


class _ScandirResult(list[Any], contextlib.AbstractContextManager["_ScandirResult"]):
    """As what `os.scandir` returns."""

    def __exit__(self, *_: object) -> None:
        pass

    def close(self) -> None:
        pass


class _DiskReader(io.RawIOBase):
    """A file that is read through `Disk.read`."""

    def __init__(self, disk_os: DiskOs, path: str) -> None:
        self._disk_os = disk_os
        self._path = path
        self._at = 0
        self._end: int | None = None

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (self._at if whence == io.SEEK_CUR else 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._disk_os.checkpoint()
        if self._at == self._end:
            return 0
        length = min(len(buffer), PIECE)
        data = self._disk_os.wait(self._disk_os.disk.read(self._path, self._at, length))[:length]
        buffer[: len(data)] = data
        self._at += len(data)
        self._end = self._at if len(data) < length else None
        return len(data)


def pieces(file: io.BufferedReader, max_bytes: int) -> Iterator[bytes]:
    while max_bytes > 0 and (piece := file.read(min(max_bytes, PIECE))):
        max_bytes -= len(piece)
        yield piece

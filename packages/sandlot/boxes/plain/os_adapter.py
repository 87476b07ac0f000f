"""The part of `os` that the guest's file code uses, on a `Disk`, for one operation in a thread of its own.

Links and `..` are resolved here, so that errors are Linux's whatever the provider's are.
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

from ...base.threads import run_in_own_thread, wait_or_stop
from ...guest.files import require_regular
from .disk import Disk, Entry

T = TypeVar("T")

PIECE = 1 << 20
_MOST_LINKS = 40
_LONGEST_NAME = 255


class Cancelled(BaseException):
    """Unwinds an operation's thread."""


class Status(NamedTuple):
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


def _like(model: AnyStr, text: str) -> AnyStr:
    return text if isinstance(model, str) else as_bytes(text)


class View:
    def __init__(self, disk: Disk, cwd: str) -> None:
        """Made on the I/O thread."""
        self.disk = disk
        self.check: Callable[[], None] = lambda: None
        """Called before each step that is not clearing up. It may raise."""
        self.path = SimpleNamespace(
            **{name: getattr(posixpath, name) for name in ("join", "split", "dirname", "basename")},
            realpath=lambda path: _like(path, self.find(path)[0]),
            lexists=self._lexists,
        )
        self.remembers = False
        """The operation only reads, so the last listing may answer for what it holds."""
        self._listed: dict[str, Entry] = {}
        self._cancelled = False
        self._cwd = cwd
        self._loop = asyncio.get_running_loop()
        self._folders: set[str] = set()

    async def run(self, work: Callable[[], T]) -> T:
        """From the I/O thread. A cancellation waits for `work` to clear up."""
        return await wait_or_stop(run_in_own_thread(work, "sandlot-files"), self.cancel)

    def cancel(self) -> None:
        self._cancelled = True

    def go_on(self) -> None:
        if self._cancelled:
            raise Cancelled
        self.check()

    def wait(self, call: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(call, self._loop).result()

    def find(self, path: str | bytes, *, follow: bool = True) -> tuple[str, Entry | None]:
        """The real path, and what is there. Only its last name may be missing."""
        names = posixpath.join(self._cwd, as_text(path)).split("/")
        pending, here, links = [name for name in reversed(names) if name not in ("", ".")], "/", 0
        while pending:
            if (name := pending.pop()) == "..":
                here = posixpath.dirname(here)
                continue
            if len(as_bytes(name)) > _LONGEST_NAME:
                raise OSError(errno.ENAMETOOLONG, "")
            there = posixpath.join(here, name)
            if pending and there in self._folders:
                here = there
                continue
            entry = self._listed.get(there) or self.wait(self.disk.look(there))
            if entry and stat.S_ISLNK(entry.mode) and (pending or follow):
                if (links := links + 1) > _MOST_LINKS:
                    raise OSError(errno.ELOOP, "")
                target = self.wait(self.disk.read_link(there))
                here = "/" if target.startswith("/") else here
                pending += [name for name in reversed(target.split("/")) if name not in ("", ".")]
            elif not pending:
                return there, entry
            elif entry and stat.S_ISDIR(entry.mode):
                self._folders.add(here := there)
            else:
                raise OSError(errno.ENOTDIR if entry else errno.ENOENT, "")
        return here, self.wait(self.disk.look(here))

    def existing(self, path: str | bytes, *, follow: bool = True) -> tuple[str, Entry]:
        real, entry = self.find(path, follow=follow)
        if entry is None:
            raise OSError(errno.ENOENT, "")
        return real, entry

    def vacant(self, path: str | bytes) -> str:
        real, entry = self.find(path, follow=False)
        if entry is not None:
            raise OSError(errno.EEXIST, "")
        return real

    def status(self, real: str, entry: Entry) -> Any:
        changed = entry.changed or 0
        return Status(entry.mode, entry.size, entry.modified / 1e9, entry.modified, changed, entry.inode)

    def open(self, path: str | bytes) -> tuple[io.BufferedReader, int]:
        """A regular file, and its size."""
        real, entry = self.existing(path)
        require_regular(View.status(self, real, entry))
        return self.reader(real), entry.size

    def reader(self, real: str) -> io.BufferedReader:
        return io.BufferedReader(_Reader(self, real), PIECE // 4)

    def stat(self, path: str | bytes) -> Any:
        return self.status(*self.existing(path))

    def lstat(self, path: str | bytes) -> Any:
        return self.status(*self.existing(path, follow=False))

    def readlink(self, path: AnyStr) -> AnyStr:
        real, entry = self.existing(path, follow=False)
        if not stat.S_ISLNK(entry.mode):
            raise OSError(errno.EINVAL, "")
        return _like(path, self.wait(self.disk.read_link(real)))

    def scandir(self, path: AnyStr) -> "_Listing":
        self.go_on()
        real = self._folder(path)
        found = self.wait(self.disk.entries(real))
        if self.remembers:
            self._listed = {posixpath.join(real, name): entry for name, entry in found.items()}
        return _Listing(_Found(self, path, real, name, entry) for name, entry in found.items())

    def chdir(self, path: str | bytes) -> None:
        self._cwd = self._folder(path)

    def getcwdb(self) -> bytes:
        return as_bytes(self._cwd)

    def umask(self, mask: int) -> None:
        pass

    def mkdir(self, path: str | bytes, mode: int = 0) -> None:
        self.wait(self.disk.make_folder(self.vacant(path)))

    def makedirs(self, path: str | bytes, exist_ok: bool = True) -> None:
        try:
            entry = self.find(path)[1]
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
                if (entry := self.find(path)[1]) is None:
                    raise
        if not stat.S_ISDIR(entry.mode):
            raise OSError(errno.EEXIST, "")
        return None

    def symlink(self, target: str | bytes, path: str | bytes) -> None:
        self.wait(self.disk.link(self.vacant(path), as_text(target)))

    def chmod(self, path: str | bytes, mode: int) -> None:
        self.wait(self.disk.change(self.existing(path)[0], permissions=mode))

    def utime(self, path: str | bytes, *, ns: tuple[int, int]) -> None:
        self.wait(self.disk.change(self.existing(path)[0], modified=ns[1]))

    def unlink(self, path: str | bytes) -> None:
        real, entry = self.existing(path, follow=False)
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
        (source, moved), (there, replaced) = (
            self.existing(path, follow=False),
            self.find(target, follow=False),
        )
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
        real, entry = self.existing(path, follow=follow)
        if not stat.S_ISDIR(entry.mode):
            raise OSError(errno.ENOTDIR, "")
        return real

    def _lexists(self, path: str | bytes) -> bool:
        try:
            return self.find(path, follow=False)[1] is not None
        except OSError:
            return False


class _Found(Generic[AnyStr]):
    """As `os.DirEntry`, for callers that follow no links."""

    def __init__(self, view: View, folder: AnyStr, real: str, name: str, entry: Entry) -> None:
        self.name: AnyStr = _like(folder, name)
        self.path: AnyStr = posixpath.join(folder, self.name)
        self.stat = lambda **_: view.status(posixpath.join(real, name), entry)
        self.is_dir = lambda **_: stat.S_ISDIR(entry.mode)
        self.is_file = lambda **_: stat.S_ISREG(entry.mode)


class _Listing(list[Any], contextlib.AbstractContextManager["_Listing"]):
    def __exit__(self, *_: object) -> None:
        pass

    def close(self) -> None:
        pass


class _Reader(io.RawIOBase):
    def __init__(self, view: View, path: str) -> None:
        self._view = view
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
        self._view.go_on()
        if self._at == self._end:
            return 0
        length = min(len(buffer), PIECE)
        data = self._view.wait(self._view.disk.read(self._path, self._at, length))[:length]
        buffer[: len(data)] = data
        self._at += len(data)
        self._end = self._at if len(data) < length else None
        return len(data)


def pieces(file: io.BufferedReader, most: int) -> Iterator[bytes]:
    while most > 0 and (piece := file.read(min(most, PIECE))):
        most -= len(piece)
        yield piece

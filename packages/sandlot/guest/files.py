"""File operations that reply all at once.

Each takes a path, the request, and whether it runs in a worker. It returns an outcome and a payload.
A request's "most" is the maximum size or count of what it may read or return.
`system` is `os`, or on the host, an adapter for a box that has no guest.
"""

from __future__ import annotations

import errno
import io
import os
import stat

from . import linux, text
from .link import Message, RequestRefused, write_all
from .wire import dumps

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, BinaryIO

Answer = tuple[Message, bytes]
_UNMAPPED = 65534
_QUICK_BYTES = 1 << 20
_QUICK_ENTRIES = 2000
# Counting the lines of a bigger file would make every page of it slow.
_COUNTED_BYTES = 32 << 20
_MAX_SYMLINKS = 40


class NeedsWorker(Exception):
    """The operation would block other calls, and must be run again in a worker process."""


def open_regular(path: str) -> io.BufferedReader:
    """Open for reading. A FIFO or a device is refused: it might never end."""
    require_regular(os.stat(path))
    file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK | os.O_NOCTTY))  # noqa: SIM115
    try:
        require_regular(os.fstat(file.fileno()))
    except Exception:
        file.close()
        raise
    return file


def require_regular(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, "")
    if not stat.S_ISREG(status.st_mode):
        raise RequestRefused("special")


def make_parent(path: str, system: Any = os) -> None:
    try:
        system.makedirs(system.path.dirname(path), exist_ok=True)
    except FileExistsError:
        raise OSError(errno.ENOTDIR, "") from None


def _is_the_hosts(path: str, status: os.stat_result) -> bool:
    """Whether root may replace a file but not write to it, since its owner has no id in the box."""
    if status.st_uid != _UNMAPPED or os.geteuid():
        return False
    return not os.access(path, os.W_OK) and os.access(os.path.dirname(path), os.W_OK)


class Replacement:
    """New content for a file, kept in a temporary file so that `commit` replaces the old content whole."""

    def __init__(self, path: str) -> None:
        self._path = path = os.path.realpath(path) if os.path.islink(path) else path
        folder, name = os.path.dirname(path), f".sandlot-{os.urandom(6).hex()}"
        old = None
        try:
            old = os.stat(path)
        except FileNotFoundError:
            make_parent(path)
        if old:
            require_regular(old)
        the_hosts = old is not None and _is_the_hosts(path, old)
        if old and not the_hosts:
            # A rename alone would get round the file's own permissions.
            os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
            if not os.access(folder, os.W_OK, effective_ids=True) or path.startswith(("/proc/", "/sys/")):
                folder = "/tmp"
        # A rename would split hard links, change the owner, or be refused.
        self._in_place = (
            old is not None
            and not the_hosts
            and (old.st_nlink > 1 or old.st_uid != os.geteuid() or folder != os.path.dirname(path))
        )
        self._temp: str | None = f"{folder}/{name}"
        self._fd = os.open(self._temp, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666)
        if old and not self._in_place:
            os.fchmod(self._fd, stat.S_IMODE(old.st_mode))

    def write(self, data: bytes | bytearray) -> None:
        write_all(self._fd, data)

    def commit(self) -> None:
        if self._temp and not self._in_place:
            try:
                linux.rename(self._temp, self._path)
                self._temp = None
                return
            except OSError as error:
                # The file is a mount.
                if error.errno != errno.EBUSY:
                    raise
        self._copy_over()

    def _copy_over(self) -> None:
        """Overwrite the file in place. The new tail goes first, so a full disk loses nothing."""
        target = os.open(self._path, os.O_WRONLY | os.O_NONBLOCK)
        try:
            old, new = os.fstat(target).st_size, os.fstat(self._fd).st_size
            try:
                self._copy(target, old, new)
            except OSError:
                os.ftruncate(target, old)
                raise
            self._copy(target, 0, min(old, new))
            if new < old:
                os.ftruncate(target, new)
        finally:
            os.close(target)

    def _copy(self, target: int, start: int, end: int) -> None:
        for at in range(start, end, _QUICK_BYTES):
            os.lseek(target, at, os.SEEK_SET)
            write_all(target, os.pread(self._fd, min(_QUICK_BYTES, end - at), at))

    def close(self) -> None:
        os.close(self._fd)
        if self._temp:
            try:
                os.unlink(self._temp)
            except OSError:
                pass


def describe(path: str, system: Any = os) -> list[object]:
    """A path's mode, size, time and symlink target. A symlink is followed if its target exists."""
    status = system.lstat(path)
    target = None
    if stat.S_ISLNK(status.st_mode):
        try:
            target = system.readlink(path)
            status = system.stat(path)
        except OSError:
            target = target or ""
    return [path, status.st_mode, status.st_size, float(status.st_mtime), target]


def stat_path(path: str, request: Message, worker: bool, system: Any = os) -> Answer:
    return {}, dumps([describe(path, system)])


def real_path(path: str, system: Any = os) -> str:
    """As `os.path.realpath`, but a loop of symlinks is an error, on every version of Python."""
    pending, here, links = path.split("/")[::-1], "", 0
    while pending:
        name = pending.pop()
        if name == "..":
            here = here.rpartition("/")[0]
        elif name not in ("", "."):
            try:
                target = system.readlink(f"{here}/{name}")
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOENT, errno.ENOTDIR):
                    raise
                here += "/" + name
                continue
            links += 1
            if links > _MAX_SYMLINKS:
                raise OSError(errno.ELOOP, "")
            here = "" if target.startswith("/") else here
            pending += target.split("/")[::-1]
    return here or "/"


def resolve(path: str, request: Message, worker: bool, system: Any = os) -> Answer:
    return {"real": real_path(path, system)}, b""


def list_folder(path: str, request: Message, worker: bool, system: Any = os) -> Answer:
    found = []
    with system.scandir(path) as entries:
        for entry in entries:
            found.append(entry.path)
            if len(found) > _QUICK_ENTRIES and not worker:
                raise NeedsWorker
            if len(found) > request["most"]:
                raise RequestRefused("too many")
    described = []
    for name in sorted(found):
        try:
            described.append(describe(name, system))
        except FileNotFoundError:
            continue
    return {}, dumps(described)


def read_limit(size: int, request: Message) -> int:
    """How much to read of a file with `size` bytes left. Files in /proc have more than their size."""
    limit: int = request["most"]
    length: int | None = request["length"]
    if (size if length is None else min(size, length)) > limit:
        raise RequestRefused("too large", size=size)
    return limit + 1 if length is None else length


def read_lines(path: str, request: Message, worker: bool) -> Answer:
    with open_regular(path) as file:
        size = os.fstat(file.fileno()).st_size
        if worker:
            return read_page(file, size, request)
        # A file in /proc has more than it says.
        data = b"" if size > _QUICK_BYTES else file.read(size + 1 if size else _QUICK_BYTES + 1)
        if len(data) != size and (size or len(data) > _QUICK_BYTES):
            raise NeedsWorker
        return read_page(io.BytesIO(data), size, request)


def read_page(file: BinaryIO, size: int, request: Message) -> Answer:
    first, room = request["offset"], request["most"]
    last = first + request["limit"]
    encoding = request["encoding"] or text.require_utf8(file, last if size > _COUNTED_BYTES else None)
    lines: list[str] = []
    count, mid_line, clipped = 0, False, False
    for chunk in text.lines_of(file, encoding):
        count += not mid_line
        if first < count <= last and not mid_line:
            line = chunk.removesuffix("\n")
            if len(line) > room:
                # Half a line is only given when not even one whole line fits.
                last, clipped = count, not lines
                lines += [] if lines else [line[:room]]
            else:
                lines.append(line)
                room -= len(line) + 1
        elif count > last and size > _COUNTED_BYTES:
            return {"total": None, "clipped": clipped}, dumps(lines)
        mid_line = not chunk.endswith("\n")
    return {"total": count, "clipped": clipped}, dumps(lines)


def edit(path: str, request: Message, worker: bool) -> Answer:
    # Never in a worker: the guest has one thread, so two edits of one file cannot interleave.
    with open_regular(path) as file:
        data, count = apply_edit(file, os.fstat(file.fileno()).st_size, request)
    replacement = Replacement(path)
    try:
        replacement.write(data)
        replacement.commit()
    finally:
        replacement.close()
    return {"count": count}, b""


def apply_edit(file: BinaryIO, size: int, request: Message) -> tuple[bytearray, int]:
    """A file's content after an `edit` or an `insert`, and how many changes that made."""
    from . import editing

    if size > request["most"]:
        raise RequestRefused("too large", size=size)
    data = file.read(size + 1)
    if len(data) > size:
        # It is growing, or is in /proc.
        data += file.read(request["most"] - size)
    if len(data) > request["most"]:
        raise RequestRefused("too large", size=size)
    return editing.apply(data, request)


def make_folder(path: str, request: Message, worker: bool) -> Answer:
    os.makedirs(path, exist_ok=True)
    return {}, b""


def move(path: str, request: Message, worker: bool) -> Answer:
    target = request["to"]
    os.lstat(path)
    make_parent(target)
    try:
        # A worker's call is held like a command's, so that it can move what is in an overlay's lower layer.
        (os.rename if worker else linux.rename)(path, target)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EOVERFLOW):
            raise
        if not worker:
            raise NeedsWorker from None
        import shutil

        if (_canonical(target) + "/").startswith(_canonical(path) + "/"):
            raise OSError(errno.EINVAL, "") from None
        if os.path.isdir(target):
            os.rmdir(target)
        path, target = _canonical(path), _canonical(target)
        if stat.S_ISDIR(os.lstat(path).st_mode):
            shutil.copytree(path, target, symlinks=True)
            _remove_tree(path)
        else:
            shutil.move(path, target)
    return {}, b""


def remove(path: str, request: Message, worker: bool) -> Answer:
    if path.endswith("/.."):
        raise OSError(errno.EINVAL, "")
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
    elif not request["recursive"]:
        os.rmdir(path)
    elif not worker:
        raise NeedsWorker
    elif os.path.realpath(path) == "/":
        raise OSError(errno.EPERM, "")
    else:
        _remove_tree(_canonical(path))
    return {}, b""


def _canonical(path: str) -> str:
    """Resolve the symlinks and `..` above a path, since those may lie in what is to be deleted."""
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


def _remove_tree(path: str) -> None:
    """Delete a folder by descriptors, since a tree can be deeper than the maximum path length."""
    # For each folder on the way down: its descriptor, and the subfolders that it still has.
    levels: list[tuple[int | None, list[str]]] = [(None, [path])]
    while levels[0][1]:
        parent, left = levels[-1]
        if left:
            if not os.access(left[-1], os.R_OK | os.W_OK | os.X_OK, dir_fd=parent, effective_ids=True):
                os.chmod(left[-1], 0o700, dir_fd=parent)
            folder = os.open(left[-1], os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            levels.append((folder, _remove_files(folder)))
        elif parent is not None:
            os.close(parent)
            levels.pop()
            os.rmdir(levels[-1][1].pop(), dir_fd=levels[-1][0])


def _remove_files(folder: int) -> list[str]:
    """Delete all in a folder but its subfolders, and name those."""
    subfolders = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                subfolders.append(entry.name)
            else:
                os.unlink(entry.name, dir_fd=folder)
    return subfolders

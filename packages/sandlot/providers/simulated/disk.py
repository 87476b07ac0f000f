"""bashkit's files, as a `Disk`. Its calls are copies in memory, and wait for no command."""

import contextlib
import errno
import shlex
import stat
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import bashkit

from ...boxes.plain.disk import Disk, Entry

HOME = "/home/sandbox"
_KINDS = {"file": stat.S_IFREG, "directory": stat.S_IFDIR, "symlink": stat.S_IFLNK, "fifo": stat.S_IFIFO}
# bashkit gives these only as text.
_ERRORS = {
    "unsafe character": errno.EINVAL,
    "file too large": errno.EFBIG,
    "filesystem full": errno.ENOSPC,
    "too many": errno.ENOSPC,
    "too long": errno.ENAMETOOLONG,
    "too deep": errno.ENAMETOOLONG,
    "not found": errno.ENOENT,
    "not a directory": errno.ENOTDIR,
    "is a directory": errno.EISDIR,
    "exists": errno.EEXIST,
}


def entry_of(metadata: Mapping[str, Any]) -> Entry:
    mode = _KINDS.get(metadata["file_type"], stat.S_IFCHR) | metadata["mode"] & 0o7777
    return Entry(mode, metadata["size"], int(metadata["modified"] * 1e9))


def new_shell(files: bashkit.FileSystem, **settings: Any) -> bashkit.Bash:
    shell = bashkit.Bash(profile=bashkit.ExecutionProfile.Interactive, **settings)
    shell.mount("/", files)
    return shell


def set_times(files: bashkit.FileSystem, times: Mapping[str, int]) -> None:
    """Set files' modification times, in seconds. Only bashkit's shell can do that."""
    steps = "\n".join(f"touch -d @{max(0, time)} {shlex.quote(path)}" for path, time in times.items())
    new_shell(files, max_commands=2 * len(times) + 1).execute_sync(steps)


class MemoryDisk(Disk):
    """A bashkit file system. `check` raises once its box has ended."""

    def __init__(self, check: Callable[[], None]) -> None:
        self.files = bashkit.FileSystem()
        self._check = check
        for folder in ("/workspace", HOME):
            self.files.mkdir(folder, recursive=True)

    async def look(self, path: str) -> Entry | None:
        with contextlib.suppress(FileNotFoundError), self._errors():
            return entry_of(self.files.stat(path))
        return None

    async def entries(self, folder: str) -> dict[str, Entry]:
        with self._errors():
            return {each["name"]: entry_of(each["metadata"]) for each in self.files.read_dir(folder)}

    async def read(self, path: str, offset: int, length: int) -> bytes:
        with self._errors():
            return self.files.read_file(path)[offset : offset + length]

    async def write(self, path: str, data: bytes, *, append: bool) -> None:
        with self._errors():
            (self.files.append_file if append else self.files.write_file)(path, data)

    async def make_folder(self, path: str) -> None:
        with self._errors():
            self.files.mkdir(path)

    async def rename(self, path: str, target: str) -> None:
        with self._errors():
            self.files.rename(path, target)

    async def delete(self, path: str) -> None:
        with self._errors():
            self.files.remove(path, recursive=True)

    async def link(self, path: str, target: str) -> None:
        with self._errors():
            self.files.symlink(target, path)

    async def read_link(self, path: str) -> str:
        with self._errors():
            return self.files.read_link(path)

    async def change(self, path: str, *, permissions: int | None = None, modified: int | None = None) -> None:
        with self._errors():
            if permissions is not None:
                self.files.chmod(path, permissions)
            if modified is not None:
                set_times(self.files, {path: modified // 10**9})

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        self._check()
        try:
            yield
        except UnicodeEncodeError:
            raise OSError(errno.EINVAL, "") from None
        except RuntimeError as error:
            code = next((code for words, code in _ERRORS.items() if words in str(error)), errno.EIO)
            raise OSError(code, "") from None

"""The few things that a provider without a guest does to files. All the rest is built on them."""

from abc import ABC, abstractmethod
from typing import NamedTuple


class Entry(NamedTuple):
    """What is at a path. A link is not followed. Times are nanoseconds since the epoch."""

    mode: int
    """The kind and the permissions, as in `st_mode`."""
    size: int
    modified: int
    changed: int | None = None
    """A time that every write moves and nothing sets back. Without it, transfers read every file."""
    inode: int = 0
    in_place: bool = False
    """It must not be replaced by a rename: it has hard links or another owner, or is not writable."""


class Disk(ABC):
    """A box's files. A call raises `OSError` if it fails, and `SandboxGone` once the box has ended.

    Paths are absolute, with no `..`, and their folders exist and are no links. sandlot has made sure that
    each is of the right kind for the call, so only errors such as a full disk need an exact errno.
    """

    @abstractmethod
    async def look(self, path: str) -> Entry | None:
        """None if nothing is there."""

    @abstractmethod
    async def entries(self, folder: str) -> dict[str, Entry]:
        """What is in a folder, by name."""

    @abstractmethod
    async def read(self, path: str, offset: int, length: int) -> bytes:
        """Fewer than `length` bytes only at the file's end."""

    @abstractmethod
    async def write(self, path: str, data: bytes, *, append: bool) -> None:
        """At most 1 MiB. A file that is there keeps its permissions."""

    @abstractmethod
    async def make_folder(self, path: str) -> None: ...

    @abstractmethod
    async def rename(self, path: str, target: str) -> None:
        """`target` is missing, or is a file or link, which is replaced."""

    @abstractmethod
    async def delete(self, path: str) -> None:
        """A file, a link, or a folder with all that it holds."""

    @abstractmethod
    async def link(self, path: str, target: str) -> None:
        """Make a symbolic link at `path`."""

    @abstractmethod
    async def read_link(self, path: str) -> str: ...

    @abstractmethod
    async def change(self, path: str, *, permissions: int | None = None, modified: int | None = None) -> None:
        """Never asked of a link. A time may be rounded down."""

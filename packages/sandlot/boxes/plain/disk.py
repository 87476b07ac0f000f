"""The few things that a provider without a guest does to files. All the rest is built on them."""

from abc import ABC, abstractmethod
from typing import NamedTuple


class Entry(NamedTuple):
    """What is at a path. A symlink is not followed. Times are nanoseconds since the epoch."""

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
    """The ten file operations that a `PlainBox` needs.

    A call raises `OSError` if it fails, and `SandboxGone` once the box has ended.

    Paths are absolute, with no `..` or symlink on the way, and their folders exist. sandlot has made sure
    that each is of the right kind for the call, so only errors such as a full disk need an exact errno.
    """

    @abstractmethod
    async def look(self, path: str) -> Entry | None:
        """Describe what is at `path`, as `lstat` does. Returns None if nothing is there."""

    @abstractmethod
    async def entries(self, folder: str) -> dict[str, Entry]:
        """List what is in a folder, by name."""

    @abstractmethod
    async def read(self, path: str, offset: int, length: int) -> bytes:
        """Read from a file. Returns fewer than `length` bytes only at its end."""

    @abstractmethod
    async def write(self, path: str, data: bytes, *, append: bool) -> None:
        """Create, overwrite or append to a file, at most 1 MiB at once. One that exists keeps its mode."""

    @abstractmethod
    async def make_folder(self, path: str) -> None:
        """Make one folder."""

    @abstractmethod
    async def rename(self, path: str, target: str) -> None:
        """Move `path` to `target`, and replace any file or symlink there."""

    @abstractmethod
    async def delete(self, path: str) -> None:
        """Delete a file, a symlink, or a folder with all that it holds."""

    @abstractmethod
    async def link(self, path: str, target: str) -> None:
        """Make a symlink at `path` that leads to `target`."""

    @abstractmethod
    async def read_link(self, path: str) -> str:
        """Return where a symlink leads."""

    @abstractmethod
    async def change(self, path: str, *, permissions: int | None = None, modified: int | None = None) -> None:
        """Set the permissions or modification time, never of a symlink. A time may be rounded down."""

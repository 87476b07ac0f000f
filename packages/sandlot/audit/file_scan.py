"""Scans, from the host, what a box has written. This blocks.

Untrusted code made these trees, and may be changing them. So no symlink is followed, no file is opened,
and a scan is limited in entries and in time.

It is also run as a script, which can read what an ordinary user can't. So it imports nothing of sandlot.
"""

import contextlib
import json
import os
import stat
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ..boxes.interface import Written

MAX_ENTRIES = 200_000
MAX_SECONDS = 5.0
MAX_DEPTH = 64
_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}


class Entry(NamedTuple):
    """What a scan found at one path."""

    type: str | None
    """None if the box has deleted what the layers below have here."""
    was: str | None
    """What the layers below have here."""
    size: int
    changed: int
    """The inode's ctime, which a box can't set as it can the mtime."""
    inode: int


class FileScan:
    """One scan of a box's writable folders."""

    def __init__(self, trees: Sequence["Written"], first: str) -> None:
        """Scan `trees`. The folder `first` has priority, in case there is too much to scan."""
        self.entries: dict[str, Entry] = {}
        """By path in the box, parents first. The root is "", so that every path has a parent."""
        self.unseen: dict[str, str] = {}
        """The folders that were not looked at in full, and why."""
        self.denied = False
        """Whether this process lacked the permission to see something."""
        self._first = f"{first}/"
        self._deadline = time.monotonic() + MAX_SECONDS
        self._budget = MAX_ENTRIES
        for box_path, folder, below, *_ in trees:
            path = box_path.rstrip("/")
            with contextlib.suppress(OSError):
                self.entries[path] = Entry("folder", "folder", 0, os.lstat(folder).st_ctime_ns, 0)
            self._enter(str(folder), None, path, [str(layer) for layer in below], 0, hidden=False)

    def dump(self) -> str:
        return json.dumps([self.entries, self.unseen])

    def load(self, dumped: bytes) -> None:
        """Replace what this scan found with what another did."""
        entries, self.unseen = json.loads(dumped)
        self.entries = {path: Entry(*fields) for path, fields in entries.items()}

    def gaps(self) -> Iterator[str]:
        """A sentence for each reason why something was not seen."""
        for cause, count in Counter(filter(None, self.unseen.values())).items():
            first = next(path for path, reason in self.unseen.items() if reason == cause)
            others = f" and {count - 1:,} more" if count > 1 else ""
            yield f"File changes may be missing in {first or '/'}{others}: {cause}."

    def _enter(
        self, name: str, parent: int | None, path: str, below: list[str], depth: int, *, hidden: bool
    ) -> None:
        """Scan a folder. `below` is the same folder in lower layers, which may be `hidden` from the box."""
        if depth > MAX_DEPTH:
            self.unseen[path] = f"it is over {MAX_DEPTH} folders deep"
            return
        try:
            fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            try:
                hidden = bool(below) and (hidden or _is_opaque(fd))
                for child, lower in self._list(fd, path, below, hidden=hidden):
                    self._enter(child, fd, f"{path}/{child}", lower, depth + 1, hidden=hidden)
            finally:
                os.close(fd)
        except (FileNotFoundError, NotADirectoryError):
            # Within a tree it has only just gone, and the next scan will show that.
            self.unseen[path] = "" if depth else "it was gone before the host could look"
        except OSError as error:
            self.denied = self.denied or isinstance(error, PermissionError)
            self.unseen[path] = f"the host can't read it ({error.strerror})"

    def _list(self, fd: int, path: str, below: list[str], *, hidden: bool) -> list[tuple[str, list[str]]]:
        """Note a folder's entries, and give the folders among them."""
        folders = []
        with os.scandir(fd) as children:
            for child in children:
                if self._over_budget(path):
                    return []
                try:
                    status = child.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
                kind, (was, lower) = _type(status), self._find(below, child.name)
                if kind or was:
                    entry = Entry(kind, was, status.st_size, status.st_ctime_ns, status.st_ino)
                    self.entries[f"{path}/{child.name}"] = entry
                if kind == "folder":
                    folders.append((child.name, lower))
        # A folder that was deleted and made again has no marks for what used to be in it.
        for name in {name for layer in below for name in os.listdir(layer)} if hidden else ():
            if self._over_budget(path):
                return []
            if f"{path}/{name}" not in self.entries and (was := self._find(below, name)[0]):
                self.entries[f"{path}/{name}"] = Entry(None, was, 0, 0, 0)
        return sorted(folders, key=lambda folder: not self._first.startswith(f"{path}/{folder[0]}/"))

    def _find(self, layers: list[str], name: str) -> tuple[str | None, list[str]]:
        """What an overlay of `layers` has under this name, and for a folder, the layers that it merges."""
        folders: list[str] = []
        for layer in layers:
            path = f"{layer}/{name}"
            try:
                kind = _type(os.lstat(path))
            except OSError as error:
                self.denied = self.denied or isinstance(error, PermissionError)
                continue
            if kind != "folder":
                return ("folder" if folders else kind), folders
            folders.append(path)
            if _is_opaque(path):
                break
        return ("folder" if folders else None), folders

    def _over_budget(self, path: str) -> bool:
        # A long path counts for more, so that memory is bounded too.
        self._budget -= 1 + len(path) // 256
        if self._budget < 0:
            self.unseen[path] = "the box has written too many files to look at"
        elif time.monotonic() > self._deadline:
            self.unseen[path] = f"looking took over {MAX_SECONDS:g} s"
        return path in self.unseen


def _type(status: os.stat_result) -> str | None:
    if stat.S_ISCHR(status.st_mode) and not status.st_rdev:
        # How an overlay marks a deletion.
        return None
    return _TYPES.get(stat.S_IFMT(status.st_mode), "special")


def _is_opaque(folder: int | str) -> bool:
    try:
        return os.getxattr(folder, "user.overlay.opaque") == b"y"
    except OSError:
        return False


if __name__ == "__main__":
    print(FileScan(json.loads(sys.argv[1]), sys.argv[2]).dump())

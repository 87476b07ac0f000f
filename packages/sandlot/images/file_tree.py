"""A box's files as a checked list, with their content in one scratch file. All of this blocks.

Nothing here touches a path that a tar file names. Whoever writes the list out can rely on it: each path is
plain, comes once, and comes after its parent, which is a folder. There are no devices, setuid bits or
extended attributes.
"""

import dataclasses
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ..base.errors import InvalidArgument, SandlotError, TooLarge
from .owners import in_box

WHITEOUT = 0
"""The kind of an entry that deletes its path from the layers below."""
MAX_FILES = 1_000_000
SPARE_DISK = 256 << 20
_MAX_NAMES = 256 << 20
_MAX_EXTENTS = 3_000_000
_BLOCK = 4096
_MAX_PATH = 4000
_MAX_NAME = 255
_CHUNK = 1 << 16
_ZEROS = bytes(_CHUNK)
_CHECK_EVERY = 16 << 20
# A folder's setgid bit only gives its group to new files.
_MODES = {stat.S_IFDIR: 0o3777, stat.S_IFREG: 0o777, stat.S_IFIFO: 0o777, stat.S_IFLNK: 0o777, WHITEOUT: 0}
# Those of the file system, and not of the box.
_OWN_ATTRIBUTES = ("user.overlay.", "user.sandlot.", "user.containers.", "trusted.", "security.selinux")

Extent = tuple[int, int, int]
"""A part of a file that is no hole: its offset in the file, its length, and its offset in the spool."""


@dataclass(slots=True, eq=False)
class Entry:
    """A file, folder, symlink, FIFO or whiteout. Paths that are hard links share one."""

    kind: int
    mode: int = 0o755
    uid: int = 0
    gid: int = 0
    mtime: int | None = None
    """In nanoseconds. None for a folder that is only known as a parent."""
    link: str = ""
    size: int = 0
    extents: list[Extent] | None = None
    children: "dict[str, Entry] | None" = None
    opaque: bool = False
    """For a folder: it hides what the layers below have in it."""
    stripped: bool = False
    """It had a setuid or setgid bit, or extended attributes."""


class Spool:
    """The scratch file that holds the content of files. `check` raises once the work is cancelled."""

    def __init__(self, file: IO[bytes], check: Callable[[], None]) -> None:
        self.file = file
        self.check = check
        self._unchecked = self._extents = 0

    def add(self, read: Callable[[int], bytes], parts: Iterable[tuple[int, int]]) -> list[Extent]:
        """Store a file's `parts`, each an offset and a length, as `read` gives them. Zeros become holes."""
        extents: list[Extent] = []
        for start, length in parts:
            for offset in range(start, start + length, _CHUNK):
                size = min(_CHUNK, start + length - offset)
                if len(data := read(size)) != size:
                    raise EOFError
                self._note(size)
                if data == _ZEROS:
                    continue
                if extents and sum(extents[-1][:2]) == offset:
                    first, so_far, place = extents[-1]
                    extents[-1] = first, so_far + size, place
                else:
                    extents.append((offset, size, self.file.tell()))
                self.file.write(data)
        self._extents += len(extents)
        if self._extents > _MAX_EXTENTS:
            raise TooLarge(f"Its files have over {_MAX_EXTENTS:,} parts between their holes.")
        return extents

    def chunks(self, entry: Entry, parts: Iterable[tuple[int, int]]) -> Iterator[bytes]:
        """Yield a file's `parts`, each a start and an end, in order. Holes in them come as zeros."""
        extents = iter(entry.extents or ())
        offset = length = place = 0
        for start, end in parts:
            at = start
            while at < end:
                self.check()
                while offset + length <= at:
                    offset, length, place = next(extents, (entry.size, 1, 0))
                if at < offset:
                    data = _ZEROS[: min(offset, end) - at]
                else:
                    data = self._read(place + at - offset, min(1 << 20, min(offset + length, end) - at))
                at += len(data)
                yield data

    def _read(self, place: int, size: int) -> bytes:
        self.file.seek(place)
        data = self.file.read(size)
        self.file.seek(0, os.SEEK_END)
        if len(data) != size:
            raise SandlotError("A scratch file in SANDLOT_HOME has been cut short.")
        return data

    def _note(self, size: int) -> None:
        self._unchecked += size
        if self._unchecked > _CHECK_EVERY:
            self._unchecked = 0
            self.check()
            require_room(Path(self.file.name).parent, 0)


class FileTree:
    """A root file system, or with `is_layer`, the changes to one. Paths are relative, and "" is the root."""

    def __init__(self, spool: Spool, *, is_layer: bool) -> None:
        self.spool = spool
        self.root = Entry(stat.S_IFDIR, children={})
        self._is_layer = is_layer
        self._count = self._name_size = 0

    def add(self, path: str, entry: Entry) -> None:
        """Lay an entry over what is there. A folder over a folder keeps its content, unless it is opaque."""
        self.spool.check()
        entry.stripped |= bool(entry.mode & (stat.S_ISUID | stat.S_ISGID) & ~_MODES[entry.kind])
        entry.mode = 0o777 if entry.kind == stat.S_IFLNK else entry.mode & _MODES[entry.kind]
        entry.uid, entry.gid = in_box(entry.uid), in_box(entry.gid)
        if not path:
            if entry.kind != stat.S_IFDIR:
                raise InvalidArgument("Its root is not a folder.")
            self.root = _folder_over(entry, self.root)
            return
        *above, name = _names(path)
        siblings = self._children_of(above)
        self.count(path + entry.link)
        if entry.kind == WHITEOUT and not self._is_layer:
            siblings.pop(name, None)
        else:
            siblings[name] = _folder_over(entry, siblings.get(name)) if entry.kind == stat.S_IFDIR else entry

    def find(self, path: str) -> Entry | None:
        """Return the entry at `path`. No symlink is followed."""
        entry: Entry | None = self.root
        for name in filter(None, path.split("/")):
            entry = (entry.children or {}).get(name) if entry else None
        return entry

    def is_behind_a_file(self, path: str) -> bool:
        """Whether something other than a folder stands where a folder above `path` should be."""
        entry: Entry | None = self.root
        for name in path.split("/")[:-1]:
            entry = (entry.children or {}).get(name) if entry else None
            if entry and entry.kind not in (stat.S_IFDIR, WHITEOUT):
                return True
        return False

    def hides(self, path: str) -> bool:
        """Whether something above `path` hides what the layers below have there."""
        while path := path.rpartition("/")[0]:
            if (entry := self.find(path)) and (entry.opaque or entry.kind != stat.S_IFDIR):
                return True
        return False

    def remove(self, path: str) -> None:
        """Forget `path`, and all below it."""
        above, _, name = path.rpartition("/")
        if (parent := self.find(above)) and parent.children:
            parent.children.pop(name, None)

    def entries(self, top: str = "") -> Iterator[tuple[str, Entry]]:
        """Yield `top` and all below it, each folder before its content."""
        first = self.find(top)
        pending = [(top, first)] if first else []
        while pending:
            self.spool.check()
            path, entry = pending.pop()
            yield path, entry
            below = sorted((entry.children or {}).items(), reverse=True)
            pending += ((f"{path}/{name}" if path else name, child) for name, child in below)

    def trim(self, is_below: Callable[[str], bool]) -> None:
        """Drop the whiteouts and opaque marks that hide nothing. An overlay would list such a whiteout."""
        self.root.opaque = False
        covered: set[str] = set()
        for path, entry in list(self.entries()):
            if entry.kind not in (WHITEOUT, stat.S_IFDIR) or not path:
                continue
            hides = path.rpartition("/")[0] not in covered and is_below(path)
            if entry.kind == WHITEOUT and not hides:
                self.remove(path)
            entry.opaque &= hides
            if entry.opaque or not hides:
                covered.add(path)

    def size(self, *, holes: bool = False) -> int:
        """About how much of a disk it takes, if `holes` are filled in or not."""
        total = 0
        for entry in {entry for _, entry in self.entries()}:
            lengths = [entry.size] if holes else [length for _, length, _ in entry.extents or ()]
            total += sum(length + -length % _BLOCK for length in lengths) or _BLOCK
        return total

    def count(self, names: str) -> None:
        """Count one more entry, with those names, towards the limits."""
        self._count += 1
        self._name_size += len(names)
        if self._count > MAX_FILES or self._name_size > _MAX_NAMES:
            raise TooLarge(f"It has over {MAX_FILES:,} files, or over 256 MiB of their names.")

    def _children_of(self, names: list[str]) -> dict[str, Entry]:
        children = self.root.children
        for depth, name in enumerate(names, 1):
            assert children is not None
            found = children.get(name)
            if found is None or found.kind == WHITEOUT:
                self.count("/".join(names[:depth]))
                found = children[name] = _folder_over(Entry(stat.S_IFDIR), found)
            elif found.kind != stat.S_IFDIR:
                raise InvalidArgument(
                    f"It has a path below {'/'.join(names[:depth])!r:.200}, which is no folder."
                )
            children = found.children
        assert children is not None
        return children


def has_attributes(names: Iterable[str]) -> bool:
    """Whether a box has set any of these extended attributes."""
    return not all(name.startswith(_OWN_ATTRIBUTES) for name in names)


def require_room(folder: Path, size: int) -> None:
    if shutil.disk_usage(folder).free < size + SPARE_DISK:
        raise SandlotError(
            "There is no room for the snapshot's files. Free some space on the disk of SANDLOT_HOME. "
            "`sandlot gc` deletes the images that nothing uses."
        )


def _folder_over(new: Entry, old: Entry | None) -> Entry:
    if old and old.kind == stat.S_IFDIR:
        described = old if new.mtime is None else new
        children = {} if new.opaque else old.children
        return dataclasses.replace(described, children=children, opaque=new.opaque or old.opaque)
    return dataclasses.replace(new, children={}, opaque=new.opaque or old is not None)


def _names(path: str) -> list[str]:
    raw = path.encode("utf-8", "surrogateescape")
    names = raw.split(b"/")
    if len(raw) > _MAX_PATH or max(map(len, names)) > _MAX_NAME:
        raise TooLarge(f"The path {path!r:.200} is too long. It may have {_MAX_PATH} bytes.")
    if b"\0" in raw or not {b"", b".", b".."}.isdisjoint(names):
        raise InvalidArgument(f"It has the path {path!r:.200}, which could lead outside it.")
    if raw.startswith(b".wh.") or b"/.wh." in raw:
        raise InvalidArgument(
            f'The name of {path!r:.200} starts with ".wh.", which in an image is a deletion.'
        )
    # Decoded again, so that no two spellings stand for the same bytes.
    return raw.decode("utf-8", "surrogateescape").split("/")

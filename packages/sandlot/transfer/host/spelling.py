"""Names on disks that ignore letter case or Unicode form, as those of macOS do by default."""

import errno
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from ...base.errors import Conflict
from ...guest import sync_wire as wire
from ..paths import quoted
from .tree import HostTree

# HFS+ takes no notice of these in a name.
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")


def folded(path: bytes) -> bytes:
    """A key that two paths share if any usual file system takes them for the same."""
    if path.isascii():
        path = path.lower()
    else:
        text = unicodedata.normalize("NFD", _INVISIBLE.sub("", path.decode("utf-8", "surrogateescape")))
        path = unicodedata.normalize("NFD", text.upper().casefold()).encode("utf-8", "surrogateescape")
    return b"/".join(name.rstrip(b". ") or name for name in path.split(b"/"))


class Spelling:
    """How a folder on the host spells its paths, before a transfer changes it.

    The disk itself is asked, since two folders on one machine may differ in what they ignore.
    """

    def __init__(self, tree: HostTree) -> None:
        self._tree = tree
        self._stored: dict[bytes, bytes] = {b"": b""}
        self._listings: dict[bytes, set[bytes]] = {}
        self._by_key: dict[bytes, dict[bytes, bytes]] = {}

    def on_disk(self, path: bytes) -> bytes:
        """`path`, with each name that leads to something spelled as its folder lists it."""
        if path not in self._stored:
            parent, _, name = path.rpartition(b"/")
            folder = self.on_disk(parent)
            self._stored[path] = os.path.join(folder, self._name_in(folder, name))
        return self._stored[path]

    def first_alias(self, path: bytes) -> bytes | None:
        """The shortest start of `path` that leads to something with another spelling."""
        starts = reversed([path, *wire.parents(path)]) if self.on_disk(path) != path else ()
        return next((start for start in starts if self.on_disk(start) != start), None)

    def check_distinct(self, paths: Iterable[bytes]) -> None:
        """Raise `Conflict` if this disk can't hold all these paths, and their folders, side by side."""
        alike = defaultdict(list)
        for each in {start for path in paths for start in (path, *wire.parents(path))}:
            folder, _, name = each.rpartition(b"/")
            alike[folder, folded(name)].append(name)
        for (folder, _), names in sorted(alike.items()):
            if len(names) > 1 and not self._tree.distinguishes(folder, names):
                raise self.clash([os.path.join(folder, name) for name in names])

    def clash(self, paths: list[bytes]) -> Conflict:
        # In ASCII, since two Unicode forms of a name look the same.
        both = " and ".join(f"{os.fsdecode(path)!a:.200}" for path in sorted(paths)[:2])
        return Conflict(
            f"{both} are one name on the disk of {quoted([self._tree.root])}, which ignores letter case or "
            "Unicode form. Nothing was written. Rename one of them, or leave it out."
        )

    def _name_in(self, folder: bytes, name: bytes) -> bytes:
        if folder not in self._listings:
            self._listings[folder] = self._list(folder)
        names = self._listings[folder]
        if not names or name in names or not self._tree.status(os.path.join(folder, name)):
            return name
        if folder not in self._by_key:
            self._by_key[folder] = {folded(each): each for each in names}
        return self._by_key[folder].get(folded(name), name)

    def _list(self, folder: bytes) -> set[bytes]:
        try:
            return set(self._tree.names(folder))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
            return set()

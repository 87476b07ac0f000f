"""Checking that a folder on the host is as a set of changes expects, before anything is written."""

import os
import unicodedata
from collections.abc import Mapping
from typing import NamedTuple

from ...base.errors import Conflict
from ...guest import sync_wire as wire
from ..baselines.baseline import Version, same
from ..paths import quoted
from .spelling import Spelling
from .tree import HostTree


class PathChange(NamedTuple):
    """One path's old and new version. None means that it does not exist."""

    old: Version | None
    new: Version | None
    mtime: int

    @property
    def before(self) -> Version | None:
        """The old file or symlink. A folder counts as None, as it does in a patch."""
        return self.old if self.old and self.old.kind != wire.FOLDER else None

    @property
    def after(self) -> Version | None:
        return self.new if self.new and self.new.kind != wire.FOLDER else None


ChangeMap = Mapping[bytes, PathChange]


def new_symlinks(changes: ChangeMap) -> dict[bytes, bytes]:
    """The target of each symlink that `changes` would write."""
    after = {path: change.new for path, change in changes.items()}
    return {path: b"".join(new.chunks()) for path, new in after.items() if new and new.kind == wire.LINK}


class Preflight:
    """Compares a folder on the host with some changes. `todo` has those that it still lacks."""

    def __init__(self, tree: HostTree, changes: ChangeMap) -> None:
        self.spelling = Spelling(tree)
        self._tree = tree
        self._changes = changes
        found = {path: tree.version(path) if self._is_exact_name(path) else None for path in changes}
        self.todo = {path: change for path, change in changes.items() if not same(found[path], change.new)}
        self.found = {path: found[path] for path in self.todo}

    def edited(self) -> list[bytes]:
        """The paths that have neither their old state nor their new one."""
        return [path for path, change in self.todo.items() if not is_expected(self.found[path], change)]

    def check_obstacles(self, advice: str) -> None:
        """Raise `Conflict` if something that is to stay is where a new path must go."""
        tree, todo = self._tree, self.todo
        incoming = [path for path, change in self._changes.items() if change.new]
        self.spelling.check_distinct(incoming)
        blockers = []
        for path in filter(todo.__contains__, incoming):
            obstacle = tree.obstacle(path)
            if obstacle and self.spelling.on_disk(obstacle) not in todo:
                blockers.append(obstacle)
            if not self.found[path]:
                self._check_aliases(path)
            place = self.spelling.on_disk(path)
            if todo[path].after and (found := self.found.get(place)) and found.kind == wire.FOLDER:
                blockers += self._left_in(place)
        if blockers:
            where = f"{quoted(set(blockers))} in {quoted([tree.root])}"
            raise Conflict(f"{where} is in the way, so nothing was written. {advice}")

    def _is_exact_name(self, path: bytes) -> bool:
        """False if the disk would answer for `path` with a file that has another name."""
        stored = self.spelling.on_disk(path)
        if stored == path:
            return True
        # HFS+ decomposes each name that it is given.
        decomposed = stored == os.fsencode(unicodedata.normalize("NFD", os.fsdecode(path)))
        is_new = path in self._changes and self._changes[path].old is None
        return decomposed and not is_new and stored not in self._changes

    def _check_aliases(self, path: bytes) -> None:
        for start in (path, *wire.parents(path)):
            stored = self.spelling.on_disk(start)
            leaving = stored in self.todo and not self.todo[stored].new
            if not self._is_exact_name(start) and not leaving and self._tree.status(start):
                raise self.spelling.clash([start, stored])

    def _left_in(self, folder: bytes) -> list[bytes]:
        left, pending = [], [folder]
        while pending:
            parent = pending.pop()
            for path in (os.path.join(parent, name) for name in self._tree.names(parent)):
                if path not in self.todo:
                    left.append(path)
                elif (found := self.found[path]) and found.kind == wire.FOLDER:
                    pending.append(path)
        return left


def is_expected(found: Version | None, change: PathChange) -> bool:
    # A file and a folder can't swap in one step, so an interrupted transfer may have left neither.
    swap = change.old and change.new and not (change.before and change.after)
    return same(found, change.old) or (found is None and bool(swap))
